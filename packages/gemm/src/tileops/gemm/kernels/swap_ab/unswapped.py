"""The epilogue of an unswapped tile, whose accumulator has the rows of the result.

Each warp passes its own 16 tokens through shared memory of its own, which holds all their columns. So it
waits for no other warp, and TMA stores the tile during the next one's mainloop.
"""

from tileops.gemm.kernels.swap_ab.arguments import SwapABArgs
from tileops.gemm.kernels.swap_ab.config import SwapABConfig
from tileops.gemm.kernels.swap_ab.scheduler import WorkTile
from tileops.tiles import Buffer, Expr, T, macro, mma, pin, tma, wgmma
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS, SwizzledTile, address, tile_bytes
from tileops.tiles.warp import lane_id

_WARP_TOKENS = 16


def smem_bytes(config: SwapABConfig) -> int:
    """Return the shared memory that the epilogue takes."""
    return tile_bytes(config.block_n, config.block_ms[-1])


@macro
def store(args: SwapABArgs, smem: Buffer, start: int, tile: WorkTile, warp: Expr, acc: Buffer) -> None:
    """Round and store this warp's tokens. The epilogue's memory begins at ``start``."""
    dtype = args.variant.dtype
    most_columns = 2 * int(acc.shape[0])
    own = SwizzledTile(smem, pin(start + warp * tile_bytes(_WARP_TOKENS, most_columns)), _WARP_TOKENS)
    lane = lane_id()
    first_row = pin(tile.first_column + warp * _WARP_TOKENS)

    # From registers to shared memory.
    T.tma_store_wait(0)  # Wait until the warp's previous tile has been read.
    T.sync_warp()
    for block in tuple(range(most_columns // 16)):
        words = [mma.pack(dtype, acc[r], acc[r + 1]) for r in range(8 * block, 8 * block + 8, 2)]
        wgmma.stmatrix_packed(
            address(smem, pin(own.byte(lane % 16, 2 * block + lane // 16, lane % 8))), words
        )
    T.fence_proxy_async()
    T.sync_warp()  # Wait for the writes of the other lanes.

    # From shared to global memory. TMA stops at the end of the result, but not at that of a group.
    if args.variant.grouped and first_row + _WARP_TOKENS > tile.column_end:
        _store_rows(args, own, tile, first_row)
    elif T.shuffle_elect(32):
        strides = [2 * T.cast(args.m, "int64"), 2]
        descriptor = tma.tensor_map(args.y.data, dtype, [args.n, args.m], strides, (16, SWIZZLE_ELEMENTS))
        for panel in T.unroll(T.ceildiv(tile.tokens, SWIZZLE_ELEMENTS), unroll_factor=1):
            source = T.access_ptr(smem[own.offset + panel * _WARP_TOKENS * SWIZZLE_BYTES], "r")
            tma.issue_store(descriptor, (first_row, tile.first_token + panel * SWIZZLE_ELEMENTS), source)
        T.tma_store_arrive()


@macro
def _store_rows(args: SwapABArgs, own: SwizzledTile, tile: WorkTile, first_row: Expr) -> None:
    """Store those of the warp's rows that its group has. A tile has at most a vector for each lane."""
    elements = T.view(own.smem, (own.smem.shape[0] // 2,), args.variant.dtype)
    values = T.alloc_local((8,), args.variant.dtype)
    if 8 * lane_id() < tile.tokens:
        for row in T.unroll(tile.column_end - first_row, unroll_factor=1):
            source = pin(own.byte(row, lane_id(), row % 8) // 16)
            target = pin(
                T.cast(first_row + row, "int64") * (args.m >> 3) + (tile.first_token >> 3) + lane_id()
            )
            for v in T.vectorized(8):
                values[v] = elements[source * 8 + v]
            for v in T.vectorized(8):
                args.y[target, v] = values[v]
