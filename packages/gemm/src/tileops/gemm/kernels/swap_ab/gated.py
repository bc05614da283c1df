"""The epilogue of a gated FP8 GEMM: the activation, and its quantization for the GEMM that follows.

The tile is unswapped, and has a block of the gate and the same block of the up projection. So a thread holds
both for each of its elements, and four lanes hold a token's whole group of 128 results, which share a scale.
Each warp passes its own 16 tokens through shared memory, and stores whole cache lines.
"""

from tileops.gemm.kernels.call_spec import GROUP
from tileops.gemm.kernels.swap_ab.arguments import SwapABArgs
from tileops.gemm.kernels.swap_ab.scheduler import WorkTile
from tileops.tiles import Buffer, Expr, T, macro, maths, pin
from tileops.tiles.activations import activate
from tileops.tiles.maths import FP8_MAX, MIN_AMAX
from tileops.tiles.reduce import MAX_OR_NAN, warp_reduce
from tileops.tiles.warp import lane_id

PRELUDE = (
    maths.PRELUDE
    + r"""
__device__ __forceinline__ unsigned short pack_fp8(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
"""
)

_GROUP_REGISTERS = GROUP // 2
_WARP_TOKENS = 16
_ROW_VECTORS = GROUP // 16
_STORES = _WARP_TOKENS * _ROW_VECTORS // 32


@macro
def store(args: SwapABArgs, smem: Buffer, start: int, tile: WorkTile, warp: Expr, acc: Buffer) -> None:
    """Activate, quantize and store this warp's tokens. The epilogue's memory begins at ``start``."""
    activation = str(args.variant.activation)
    pairs = T.view(smem, (smem.shape[0] // 2,), "uint16")
    elements = T.view(smem, (smem.shape[0] // 2,), args.variant.dtype)
    vectors = T.alloc_local((_STORES, 8), args.variant.dtype)
    amax = T.alloc_local((2,), "float32")
    lane = lane_id()
    first_vector = pin(start // 16 + warp * _WARP_TOKENS * _ROW_VECTORS)

    # The activation overwrites the gate.
    for half in (0, 1):
        amax[half] = MIN_AMAX
    for r in T.unroll(_GROUP_REGISTERS):
        acc[r] = activate(activation, acc[r]) * acc[_GROUP_REGISTERS + r]
        amax[r // 2 % 2] = maths.larger(amax[r // 2 % 2], T.abs(acc[r]))

    # From registers to shared memory, for each of this thread's two tokens.
    T.sync_warp()  # Wait until the previous tile has been read.
    for half in (0, 1):
        row = 8 * half + lane // 4
        scale = pin(warp_reduce(amax[half], MAX_OR_NAN, 4) * (1 / FP8_MAX))
        reciprocal = pin(maths.cuda("__frcp_rn", scale))
        if lane % 4 == 0:
            _store_scale(args, tile, warp * _WARP_TOKENS + row, scale)
        for eighth in tuple(range(GROUP // 8)):
            low, high = (acc[4 * eighth + 2 * half + i] * reciprocal for i in (0, 1))
            vector = pin(first_vector + row * _ROW_VECTORS + (eighth // 2 ^ lane // 4))
            pairs[vector * 8 + eighth % 2 * 4 + lane % 4] = T.call_pure_extern(
                "uint16", "pack_fp8", low, high
            )
    T.sync_warp()  # Wait for the writes of the other lanes.

    # From shared to global memory, with eight lanes to a token.
    for step in T.unroll(_STORES):
        row = 4 * step + lane // 8
        source = pin(first_vector + row * _ROW_VECTORS + (lane % 8 ^ row % 8))
        for v in T.vectorized(8):
            vectors[step, v] = elements[source * 8 + v]
    for step in T.unroll(_STORES):
        _store_vector(args, tile, warp * _WARP_TOKENS + 4 * step + lane // 8, vectors, step)


@macro
def store_zeros(args: SwapABArgs, tile: WorkTile, warp: Expr) -> None:
    """The epilogue of the tokens after the last group."""
    zeros = T.alloc_local((1, 8), args.variant.dtype)
    for v in T.unroll(8):
        zeros[0, v] = 0
    if lane_id() < _WARP_TOKENS:
        _store_scale(args, tile, warp * _WARP_TOKENS + lane_id(), T.float32(MIN_AMAX / FP8_MAX))
    for step in T.unroll(_STORES):
        _store_vector(args, tile, warp * _WARP_TOKENS + 4 * step + lane_id() // 8, zeros, 0)


@macro
def _store_scale(args: SwapABArgs, tile: WorkTile, row: Expr, scale: Expr) -> None:
    if tile.first_column + row < tile.column_end:
        args.y_scale[_group_index(args, tile, row), 0] = scale


@macro
def _store_vector(args: SwapABArgs, tile: WorkTile, row: Expr, vectors: Buffer, index: Expr) -> None:
    if tile.first_column + row < tile.column_end:
        target = pin(_group_index(args, tile, row) * _ROW_VECTORS + lane_id() % 8)
        for v in T.vectorized(8):
            args.y[target, v] = vectors[index, v]


def _group_index(args: SwapABArgs, tile: WorkTile, row: Expr) -> Expr:
    """Return which group of the whole result a row of the tile is."""
    return T.cast(tile.first_column + row, "int64") * (args.m // (2 * GROUP)) + tile.first_token // GROUP
