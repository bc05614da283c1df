"""What both passes of the row norms share: what is compiled in, and the arithmetic on one element."""

from typing import NamedTuple

from tileops.norm.kernels.call_spec import RowForm, RowNormCall
from tileops.tiles import Buffer, Expr, T
from tileops.tiles.host import dtype_name
from tileops.tiles.maths import upcast
from tileops.tiles.rows import RowLayout


class RowNormVariant(NamedTuple):
    """What a row norm is compiled for, apart from its layout. ``pdl`` is programmatic dependent launch."""

    dtype: str
    param_dtype: str
    form: RowForm
    pdl: bool

    @classmethod
    def of(cls, call: RowNormCall) -> "RowNormVariant":
        return cls(dtype_name(call.dtype), dtype_name(call.param_dtype), call.form, pdl=call.arch >= 90)

    @property
    def corrects_mean(self) -> bool:
        """Whether a float32 sum is too coarse for the mean. For 16-bit values it is not."""
        return self.form.centered and self.dtype == "float32"


def deviation(layout: RowLayout, segment: Expr, values: Buffer, i: Expr, mean: Expr | None) -> Expr:
    """Return element ``i`` of a thread's values, less ``mean`` if there is one; 0 past the row's end."""
    if mean is None:
        return upcast(values[i])
    inside = layout.holds(segment, i // layout.vector)
    difference = upcast(values[i]) - mean
    return difference if inside is True else T.Select(inside, difference, T.float32(0))


def weighted(form: RowForm, value: Expr, weights: Buffer, i: Expr) -> Expr:
    """Return ``value`` times element ``i`` of a thread's weights, if the norm has any."""
    if not form.weight:
        return value
    weight = upcast(weights[i])
    return value * (weight + form.offset if form.offset else weight)
