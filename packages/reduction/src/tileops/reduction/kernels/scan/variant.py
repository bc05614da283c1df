"""What the row and column scans are compiled for."""

from typing import NamedTuple

from tileops.reduction.kernels.call_spec import ScanCall
from tileops.reduction.kernels.common.reducers import REDUCERS, TransformReduce
from tileops.tiles.host import dtype_name, storage_name
from tileops.tiles.maths import arithmetic_type


class ScanVariant(NamedTuple):
    """The facts of a `ScanCall` that a program depends on.

    Attributes:
        vector: The elements that a thread loads at once.
        pdl: Whether it uses programmatic dependent launch.
    """

    reducer: str
    dtype: str
    cast: str
    vector: int
    pdl: bool

    @classmethod
    def of(cls, call: ScanCall, vector: int) -> "ScanVariant":
        return cls(call.reducer, storage_name(call.dtype), dtype_name(call.cast), vector, pdl=call.arch >= 90)

    @property
    def accumulator_dtype(self) -> str:
        return arithmetic_type(self.cast)

    @property
    def op(self) -> TransformReduce:
        """The sum or the product."""
        reducer = REDUCERS[self.reducer](self.accumulator_dtype)
        assert isinstance(reducer, TransformReduce)
        return reducer
