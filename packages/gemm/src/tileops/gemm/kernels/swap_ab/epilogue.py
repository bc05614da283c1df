"""The epilogue of the swap-AB GEMM: from the transposed accumulator to rows of the result.

A warpgroup has 64 columns of the result. It transposes 64 tokens at a time in shared memory, and stores whole
cache lines. Unlike TMA, such stores can stop at the end of a group.
"""

from tileops.gemm.kernels.common import mxfp4
from tileops.gemm.kernels.swap_ab.arguments import SwapABArgs
from tileops.gemm.kernels.swap_ab.config import SwapABConfig
from tileops.gemm.kernels.swap_ab.scheduler import WorkTile
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, wgmma
from tileops.tiles.maths import upcast
from tileops.tiles.reduce import SUM, cluster_reduce_to_first
from tileops.tiles.tile import SWIZZLE_BYTES, address
from tileops.tiles.warp import lane_id

_WARPGROUP_THREADS = 128
_CHUNK_TOKENS = 64
_TRANSPOSE_BYTES = _CHUNK_TOKENS * SWIZZLE_BYTES
_WARPGROUP_BYTES = _TRANSPOSE_BYTES + 256 * 4  # The transpose buffer, and then the scales of a tile's tokens.
_PARTIAL_TILE_BYTES = _CHUNK_TOKENS * wgmma.M * 4  # For split-K on small tiles, which have one chunk.

# The rows of what `load_inputs` returns.
_TOKEN_SCALE, _WEIGHT_SCALE, _BIAS = range(3)


def smem_bytes(config: SwapABConfig) -> int:
    """Return the shared memory that the epilogue takes."""
    partial_bytes = _PARTIAL_TILE_BYTES if config.splits > 1 and not config.scatters else 0
    return config.consumer_warpgroups * _WARPGROUP_BYTES + partial_bytes


@macro
def load_inputs(args: SwapABArgs, tile: WorkTile, warp: Expr) -> Buffer:
    """Load two each of token scales, weight scales and biases. They land during the mainloop."""
    inputs = T.alloc_local((3, 2), "float32")
    thread = T.get_thread_binding() % _WARPGROUP_THREADS
    for half in T.unroll(2):
        token = tile.first_token + T.min(half * _WARPGROUP_THREADS + thread, tile.tokens - 1)
        acc_row, _ = wgmma.accumulator_coords(2 * half, warp)
        column = T.min(tile.first_column + acc_row, args.n - 1)
        weight_row = tile.group * args.n + column if args.variant.grouped else column
        if args.variant.w4a8:
            inputs[_TOKEN_SCALE, half] = args.x_scale[token, 0]
            inputs[_WEIGHT_SCALE, half] = args.y_scale[column, 0]
        elif args.variant.scaling == "epilogue":
            inputs[_TOKEN_SCALE, half] = args.x_scale[token * args.scale_stride, 0]
            inputs[_WEIGHT_SCALE, half] = args.weight_scale[weight_row * args.scale_stride, 0]
        if args.variant.has_bias:
            inputs[_BIAS, half] = upcast(args.bias[weight_row, 0])
    return inputs


@macro
def reduce_splits(args: SwapABArgs, smem: Buffer, start: int, acc: Buffer, rank: Expr) -> Buffer:
    """Return the sum of the cluster's accumulators to its first CTA. This passes two cluster barriers."""
    floats = T.view(smem, (smem.shape[0] // 4,), "float32")
    total = T.alloc_local(acc.shape, "float32")
    for r in T.unroll(acc.shape[0]):
        total[r] = upcast(acc[r])
    cluster_reduce_to_first(
        total,
        SUM,
        floats,
        start=(start + _WARPGROUP_BYTES) // 4,
        threads=_WARPGROUP_THREADS,
        ctas=args.config.splits,
        rank=rank,
        is_used=lambda vector: vector * 8 < args.block_m,  # Four registers are eight tokens.
    )
    return total


@macro
def store(
    args: SwapABArgs, smem: Buffer, start: int, tile: WorkTile, warp: Expr, acc: Buffer, inputs: Buffer
) -> None:
    """Scale, round and store this warpgroup's part of a tile. The epilogue's memory begins at ``start``."""
    variant = args.variant
    max_block_m = 2 * int(acc.shape[0])
    fragments = min(max_block_m, _CHUNK_TOKENS) // 16
    thread = T.get_thread_binding() % _WARPGROUP_THREADS
    lane = lane_id()
    warpgroup = warp // 4 if args.config.consumer_warpgroups > 1 else 0
    floats = T.view(smem, (smem.shape[0] // 4,), "float32")
    elements = T.view(smem, (smem.shape[0] // 2,), variant.dtype)
    token_scales = T.alloc_local((4,), "float32")
    results = T.alloc_local((8,), variant.dtype)
    vectors = T.alloc_local((_CHUNK_TOKENS // 16, 8), variant.dtype)
    buffer_start = start + warpgroup * _WARPGROUP_BYTES
    scales_start = (buffer_start + _TRANSPOSE_BYTES) // 4

    # Every thread needs the scales of other tokens than it has loaded, so they pass through shared memory.
    if variant.scaling == "epilogue":
        for half in T.unroll(2):
            floats[scales_start + half * _WARPGROUP_THREADS + thread] = inputs[_TOKEN_SCALE, half]

    for chunk in T.unroll(ceil_div(max_block_m, _CHUNK_TOKENS)):
        if chunk * _CHUNK_TOKENS < tile.tokens:
            _sync_warpgroup(warpgroup)  # Wait for the scales, and until the previous chunk has been read.

            # From registers to shared memory, 16 tokens at a time.
            for fragment in T.unroll(fragments):
                first = chunk * _CHUNK_TOKENS + fragment * 16
                if variant.scaling == "epilogue":
                    for half in T.unroll(2):
                        for v in T.vectorized(2):
                            token_scales[half * 2 + v] = floats[
                                scales_start + first + half * 8 + lane % 4 * 2 + v
                            ]
                for r in T.unroll(8):
                    results[r] = _scale_and_round(
                        args, acc[first // 2 + r], token_scales[r // 4 * 2 + r % 2], inputs, r // 2 % 2
                    )
                row = fragment * 16 + lane // 16 * 8 + lane % 8
                vector = warp % 4 * 2 + lane // 8 % 2
                offset = pin(buffer_start + row * SWIZZLE_BYTES + (vector ^ (lane % 8)) * 16)
                wgmma.stmatrix(address(smem, offset), results, 0, transposed=True)
            _sync_warpgroup(warpgroup)  # Wait until all four warps have written the chunk.

            # From shared to global memory, with eight threads to a row.
            source = pin(buffer_start // 16 + thread // 8 * 8 + ((thread % 8) ^ (thread // 8 % 8)))
            for step in T.unroll(fragments):
                for v in T.vectorized(8):
                    vectors[step, v] = elements[(source + step * _WARPGROUP_THREADS) * 8 + v]
            for step in T.unroll(fragments):
                _store_rows(args, tile, chunk * _CHUNK_TOKENS, step, vectors, step)


@macro
def store_zeros(args: SwapABArgs, tile: WorkTile) -> None:
    """The epilogue of the rows after the last group."""
    zeros = T.alloc_local((1, 8), args.variant.dtype)
    for v in T.unroll(8):
        zeros[0, v] = 0
    if args.variant.unswapped:
        for step in T.serial(tile.padded_tokens // 16):
            _store_rows(args, tile, step // 4 * _CHUNK_TOKENS, step % 4, zeros, 0)
    else:
        for step in T.serial(tile.padded_tokens // 16):
            _store_rows(args, tile, 0, step, zeros, 0)


@macro
def _store_rows(
    args: SwapABArgs, tile: WorkTile, chunk_start: Expr, step: Expr, vectors: Buffer, index: Expr
) -> None:
    """Store the ``step``-th 16 rows of a warpgroup's chunk, of which this thread has ``vectors[index]``."""
    thread = T.get_thread_binding()
    first_token = tile.first_token + chunk_start
    first_column = tile.first_column + thread // _WARPGROUP_THREADS * wgmma.M
    token_end = tile.first_token + tile.tokens
    if args.variant.unswapped:  # What the program takes for tokens are the columns of the result.
        y_row, y_column = first_column, first_token
        row_end, column_end = tile.column_end, token_end
        row_length = args.m
    else:
        y_row, y_column = first_token, first_column
        row_end, column_end = token_end, args.n
        row_length = args.n
    row = y_row + step * 16 + thread % _WARPGROUP_THREADS // 8
    vector = y_column // 8 + thread % 8
    if T.And(row < row_end, vector < column_end >> 3):
        row_in_batch = tile.group * args.m + row if args.variant.batched else row
        target = pin(T.cast(row_in_batch, "int64") * (row_length >> 3) + vector)
        for v in T.vectorized(8):
            args.y[target, v] = vectors[index, v]


def _scale_and_round(args: SwapABArgs, acc: Expr, token_scale: Expr, inputs: Buffer, half: Expr) -> Expr:
    value = upcast(acc)
    if args.variant.mxfp4:
        value = mxfp4.rescale(args.variant.dtype, value)
    if args.variant.scaling == "epilogue":
        value = value * token_scale * inputs[_WEIGHT_SCALE, half]
    if args.variant.has_bias:
        value = value + inputs[_BIAS, half]
    return T.cast(value, args.variant.dtype)


def _sync_warpgroup(warpgroup: Expr) -> Expr:
    """A named barrier for each consumer warpgroup. Barrier 0 is the CTA's."""
    return T.call_extern("void", "__barrier_sync_count", warpgroup + 1, _WARPGROUP_THREADS)
