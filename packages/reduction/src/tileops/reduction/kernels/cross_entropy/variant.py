"""What both passes of cross-entropy share: what is compiled in, and the rule for ignored or bad labels."""

from typing import NamedTuple

from tileops.reduction.kernels.call_spec import CrossEntropyCall
from tileops.reduction.kernels.common.partition import row_vector
from tileops.tiles import Expr, T
from tileops.tiles.host import dtype_name
from tileops.tiles.maths import not_a_number


class CrossEntropyVariant(NamedTuple):
    """The facts of a `CrossEntropyCall` that the programs depend on.

    Attributes:
        vector: The logits that a thread loads at once.
        pdl: Whether they use programmatic dependent launch.
    """

    dtype: str
    loss_dtype: str
    target_dtype: str
    reduction: str
    vector: int
    pdl: bool

    @classmethod
    def of(cls, call: CrossEntropyCall) -> "CrossEntropyVariant":
        return cls(
            dtype=dtype_name(call.dtype),
            loss_dtype=dtype_name(call.cast),
            target_dtype=dtype_name(call.target_dtype),
            reduction=call.reduction,
            vector=row_vector(call.dtype),
            pdl=call.arch >= 90,
        )


def mask_by_label(value: Expr, label: Expr, classes: Expr, ignore_index: Expr) -> Expr:
    """Return ``value``; but 0 for a row that is ignored, and NaN for one whose class is out of range."""
    checked = T.Select(T.And(label >= 0, label < classes), value, not_a_number())
    return T.Select(label == ignore_index, T.float32(0), checked)
