"""What the row kernels share: what is compiled in, and the arithmetic on a thread's part of a row."""

from typing import Any, NamedTuple

from tileops.norm.kernels.call_spec import RowForm, RowNormCall
from tileops.tiles import T, macro, pin
from tileops.tiles.host import dtype_name
from tileops.tiles.maths import wide
from tileops.tiles.rows import RowLayout


class Variant(NamedTuple):
    """The facts of a call that a program is compiled for, apart from the width."""

    dtype: str
    param_dtype: str
    form: RowForm
    overlap: bool

    @property
    def recentres(self) -> bool:
        """Whether a float32 sum is too coarse for the mean. For 16-bit values it is not."""
        return self.form.centered and self.dtype == "float32"


def variant_of(call: RowNormCall) -> Variant:
    return Variant(dtype_name(call.dtype), dtype_name(call.param_dtype), call.form, overlap=call.arch >= 90)


def deviation(layout: RowLayout, segment: Any, values: Any, i: Any, mean: Any) -> Any:
    """Return a held value less ``mean``, if there is one; 0 past the row's end."""
    if mean is None:
        return wide(values[i])
    inside = layout.holds(segment, i // layout.vector)
    return (
        wide(values[i]) - mean if inside is True else T.Select(inside, wide(values[i]) - mean, T.float32(0))
    )


@macro
def recentre(mean: Any, squares: Any, residue: Any, count: Any) -> Any:
    """Correct ``mean[0]`` and the ``squares[0]`` about it by the sum of the deviations; return the change.

    The rounding of a sum leaves a mean some steps off, which a spread as small as that would magnify.
    A mean below the spread is left, since the deviations are then rounded more than it is.
    """
    change = pin(T.Select(mean[0] * mean[0] * count > squares[0], residue / count, T.float32(0)))
    mean[0] += change
    squares[0] -= residue * change
    squares[0] = T.Select(squares[0] < 0, T.float32(0), squares[0])
    return change


def scaled(form: RowForm, value: Any, weights: Any, i: Any) -> Any:
    """Return ``value`` times a held weight."""
    if not form.weight:
        return value
    return value * (wide(weights[i]) + form.offset if form.offset else wide(weights[i]))
