"""The column sums of one or two small float32 matrices of partial sums, which are still in L2.

A CTA takes 32 columns. Its warps take interleaved rows, and add up their sums through shared memory.
"""

from typing import Any

from tileops.tiles.language import Buffer, Expr, T, macro, wait_for_previous
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

_WARPS = 16
_UNROLL = 8


def define(dtype: str, pdl: bool) -> Any:
    """Return the ``T.prim_func`` of `tileops.core.common_programs.column_sum`."""

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        first: T.ptr, first_total: T.ptr, second: T.ptr, second_total: T.ptr,
        count: T.int32, rows: T.int32, width: T.int32,
    ):
        matrices = [T.make_tensor(address, (rows, width), "float32") for address in (first, second)]
        totals = [T.make_tensor(address, (width,), dtype) for address in (first_total, second_total)]
        grid = T.ceildiv(width, WARP_SIZE), count
        with T.Kernel(*grid, threads=WARP_SIZE * _WARPS, name="column_sum") as (block, matrix):
            warp_sums = T.alloc_shared((_WARPS, WARP_SIZE), "float32")
            wait_for_previous(pdl)  # Wait for the partial sums.
            if matrix == 0:
                _sum_columns(matrices[0], totals[0], block, warp_sums)
            else:
                _sum_columns(matrices[1], totals[1], block, warp_sums)
    # fmt: on

    return main


@macro
def _sum_columns(matrix: Buffer, total: Buffer, block: Expr, warp_sums: Buffer) -> None:
    rows, width = matrix.shape[0], matrix.shape[1]
    warp = warp_id()
    lane = lane_id()
    column = block * WARP_SIZE + lane
    loaded = T.alloc_local((_UNROLL,), "float32")
    accumulator = T.alloc_local((1,), "float32")
    accumulator[0] = 0
    if column < width:
        for iteration in T.serial(T.ceildiv(rows, _UNROLL * _WARPS)):
            for i in T.unroll(_UNROLL):
                row = (iteration * _UNROLL + i) * _WARPS + warp
                loaded[i] = T.if_then_else(row < rows, matrix[row, column], T.float32(0))
            accumulator[0] += sum([loaded[i] for i in tuple(range(_UNROLL))])
    warp_sums[warp, lane] = accumulator[0]
    T.sync_threads()  # The first warp waits for the others.
    if warp == 0 and column < width:
        total[column] = T.cast(sum([warp_sums[i, lane] for i in tuple(range(_WARPS))]), total.dtype)
