"""A warp's accumulator of 16 rows, in the layout of `mma`: clearing it, and storing it from registers."""

from tileops.attention.kernels.common.arguments import VECTOR
from tileops.attention.kernels.common.problem import HeadTensor
from tileops.tiles import Buffer, Expr, T, macro, mma
from tileops.tiles.warp import lane_id


@macro
def zeros(count: int) -> Buffer:
    """Allocate an accumulator, and clear it."""
    acc = T.alloc_local((count,), "float32")
    for r in T.unroll(count):
        acc[r] = 0
    return acc


@macro
def store_row(dtype: str, tensor: HeadTensor, start: Expr, acc: Buffer, half: int, factor: Expr) -> None:
    """Store this thread's part of one of its two rows, times ``factor``, to the head at vector ``start``."""
    for vector in T.unroll(tensor.dim // VECTOR):
        low = acc[4 * vector + 2 * half] * factor
        high = acc[4 * vector + 2 * half + 1] * factor
        tensor.vectors[start + T.cast(vector, "int64"), lane_id() % 4] = mma.pack(dtype, low, high)
