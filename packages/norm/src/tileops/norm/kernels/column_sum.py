"""The column sums of one or two small float32 matrices, which are still in L2.

A block takes 32 columns. Its warps stride down the rows, and meet in shared memory.
"""

from typing import Any

from tileops.core import program
from tileops.tiles import T, macro
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous

_COLUMNS = 32
_WARPS = 16


@program(EXPLICIT_PASSES, by_address=True)
def column_sum(dtype: str, overlap: bool) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        first: T.ptr,
        first_total: T.ptr,
        second: T.ptr,
        second_total: T.ptr,
        count: T.int32,
        rows: T.int32,
        width: T.int32,
    ):
        matrices = tuple([T.make_tensor(address, (rows, width), "float32") for address in (first, second)])
        totals = tuple([T.make_tensor(address, (width,), dtype) for address in (first_total, second_total)])
        with T.Kernel(T.ceildiv(width, _COLUMNS), count, threads=_COLUMNS * _WARPS, name="column_sum") as (
            block,
            which,
        ):
            shared = T.alloc_shared((_WARPS, _COLUMNS), "float32")
            wait_for_previous(overlap)
            if which == 0:
                _sum(matrices[0], totals[0], block, shared)
            else:
                _sum(matrices[1], totals[1], block, shared)

    return main


@macro
def _sum(matrix: Any, total: Any, block: Any, shared: Any) -> None:
    rows, width = matrix.shape[0], matrix.shape[1]
    warp, lane = T.get_thread_binding() // _COLUMNS, T.get_thread_binding() % _COLUMNS
    column = block * _COLUMNS + lane
    terms, value = T.alloc_local((8,), "float32"), T.alloc_local((1,), "float32")
    value[0] = 0
    if column < width:
        for turn in T.serial(T.ceildiv(rows, 8 * _WARPS)):
            for i in T.unroll(8):
                row = (turn * 8 + i) * _WARPS + warp
                terms[i] = T.if_then_else(row < rows, matrix[row, column], T.float32(0))
            value[0] += sum([terms[i] for i in tuple(range(8))])
    shared[warp, lane] = value[0]
    T.sync_threads()
    if warp == 0 and column < width:
        total[column] = T.cast(sum([shared[i, lane] for i in tuple(range(_WARPS))]), total.dtype)
