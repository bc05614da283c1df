"""The FP8 mainloop of the swap-AB GEMM, and the warps that load its scales.

The tensor cores accumulate FP8 with only some 14 bits. So each K step of 128 goes into an accumulator of its
own, which the CUDA cores then promote: they add it to the float32 one, times its scales if it has any. While
one warpgroup promotes, the other runs WGMMA.

Such scales lie after the stages, a float for each row of a stage. Three warps fill them in rotation, by
``cp.async``: a load into registers would queue behind the TMA loads of all stages, and set the pace.
"""

from dataclasses import dataclass, replace
from typing import Any

from tileops.gemm.kernels.call_spec import GROUP
from tileops.gemm.kernels.swap_ab.arguments import SwapABArgs
from tileops.gemm.kernels.swap_ab.scheduler import KRange, WorkTile
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, wgmma
from tileops.tiles.mainloop import Mainloop
from tileops.tiles.pipeline import Pipeline
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS
from tileops.tiles.warp import lane_id

PRELUDE = r"""
__device__ __forceinline__ void copy_scale(const void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
               :: "r"((unsigned)__cvta_generic_to_shared(target)), "l"(source) : "memory");
}
"""
_SCALE_WARPS = 3
_MAX_PROMOTED_TOKENS = 128  # At a time: a wider second accumulator would not fit in the registers.


@dataclass(frozen=True)
class StageScales:
    """The scales of all stages, from ``floats[start]`` on. A stage has the weight's, and then the tokens'.

    An operand with scales for blocks has those at the start of its part. ``full`` has a barrier for each
    stage, at which each lane of a scale warp arrives once its copies have landed.
    """

    floats: Buffer
    start: Expr
    full: Buffer

    def first_vector(self, pipeline: Pipeline) -> Expr:
        """Return where those of the current stage start, in vectors of four, so that loads vectorize."""
        return pin((self.start + pipeline.offset // SWIZZLE_BYTES) // 4)


@macro
def load_scales(
    args: SwapABArgs,
    pipeline: Pipeline,
    scales: StageScales,
    countdown: Buffer,
    k_range: KRange,
    tile: WorkTile,
) -> None:
    """A scale warp's loop over K. It fills every third stage; ``countdown`` has the stages until its next."""
    for step in T.unroll(k_range.steps_of(args, tile), unroll_factor=1):
        if countdown[0] == 0:
            pipeline.producer_acquire()  # Wait until the consumers have read the stage's last scales.
            stage = replace(scales, start=4 * scales.first_vector(pipeline))
            _copy_step_scales(args, stage, tile, pin(k_range.first + step))
            T.cp_async_barrier_noinc(scales.full[pipeline.stage])
            countdown[0] = _SCALE_WARPS - 1
        else:
            countdown[0] -= 1
        pipeline.advance()


@macro
def _copy_step_scales(args: SwapABArgs, stage: StageScales, tile: WorkTile, k_step: Expr) -> None:
    block_n = args.config.block_n
    row_stride = T.cast(args.k // SWIZZLE_ELEMENTS, "int64")
    lane = lane_id()
    if args.variant.scaling == "block":
        block_row = pin(tile.group * ceil_div(args.n, GROUP) + tile.first_column // GROUP)
        if lane == 0:
            _copy_scale(stage, 0, args.weight_scale, block_row * row_stride + k_step)
    else:
        rows = pin(args.n - tile.first_column)
        _copy_row_scales(args, stage, args.weight_scale, tile.first_column, rows, k_step, of_tokens=False)
    if args.variant.unswapped:  # The tile spans up to two blocks of `x`.
        if lane < 2:
            block_row = pin(_block_row(args, tile, lane * GROUP))
            _copy_scale(stage, block_n + lane, args.x_scale, block_row * row_stride + k_step)
    else:
        _copy_row_scales(args, stage, args.x_scale, tile.first_token, tile.tokens, k_step, of_tokens=True)


def _block_row(args: SwapABArgs, tile: WorkTile, offset: Expr) -> Expr:
    """Return the row of the blocks' scales for what lies ``offset`` rows into an unswapped tile."""
    if args.variant.gated:
        row = tile.first_token + offset // GROUP * (args.m // 2)
    else:
        row = T.min(tile.first_token + offset, tile.first_token + tile.tokens - 1)
    return tile.group * ceil_div(args.m, GROUP) + row // GROUP if args.variant.grouped else row // GROUP


@macro
def _copy_row_scales(
    args: SwapABArgs,
    stage: StageScales,
    source: Buffer,
    first_row: Expr,
    rows: Expr,
    k_step: Expr,
    of_tokens: bool,
) -> None:
    """Copy the scales of up to ``rows`` rows, one for each lane at a time. No later row is stored."""
    config = args.config
    lane = lane_id()
    row_stride = T.cast(args.k // SWIZZLE_ELEMENTS, "int64")
    first = pin(T.cast(first_row + lane, "int64") * row_stride + T.cast(k_step, "int64"))
    # The scales of each 16 tokens are permuted, so that a consumer finds its four side by side.
    permuted_lane = lane // 16 * 16 + lane % 8 // 2 * 4 + lane // 8 % 2 * 2 + lane % 2
    place = pin(config.block_n + permuted_lane if of_tokens else lane)
    for start in tuple(range(0, config.block_ms[-1] if of_tokens else config.block_n, 32)):
        if start + lane < rows:
            _copy_scale(stage, place + start, source, first + start * row_stride)


def _copy_scale(stage: StageScales, place: Expr, source: Buffer, index: Expr) -> None:
    pointers = T.access_ptr(stage.floats[stage.start + place], "r"), T.access_ptr(source[pin(index), 0], "r")
    T.evaluate(T.call_extern("handle", "copy_scale", *pointers))


@macro
def mma_loop(
    args: SwapABArgs, scales: StageScales, mainloop: Mainloop, k_steps: Expr, acc: Buffer, width: int
) -> None:
    """The consumers' loop over K, for a tile of ``width`` tokens."""
    for r in T.unroll(width // 2):
        acc[r] = 0
    T.sync_warp()  # This tells ptxas that the warp has converged, so the loop can use uniform registers.
    if args.config.exp & 1:
        _wait_for_stage(args, scales, mainloop.pipeline)
    for step in T.unroll(k_steps, unroll_factor=1):
        has_next = step + 1 < k_steps
        if not args.config.exp & 1:
            _wait_for_stage(args, scales, mainloop.pipeline)
        if width > _MAX_PROMOTED_TOKENS:
            _mma_and_promote(args, scales, mainloop, acc, 0, _MAX_PROMOTED_TOKENS)
            for _ in _scheduling_fence(args):
                rest = width - _MAX_PROMOTED_TOKENS
                _mma_and_promote(args, scales, mainloop, acc, _MAX_PROMOTED_TOKENS, rest, has_next)
        else:
            _mma_and_promote(args, scales, mainloop, acc, 0, width, has_next)


@macro
def _wait_for_stage(args: SwapABArgs, scales: StageScales, pipeline: Pipeline) -> None:
    pipeline.consumer_wait()
    if args.variant.scales_each_step:
        T.mbarrier_wait_parity(scales.full[pipeline.stage], pipeline.phase)


def _scheduling_fence(args: SwapABArgs) -> Any:
    """Return a loop of one iteration whose length ptxas cannot know.

    It does not move a WGMMA out of such a loop. Else it would start the second half of a tile before the
    first has been promoted, and run out of registers.
    """
    return T.unroll(T.min(args.clusters, 1), unroll_factor=1)


@macro
def _mma_and_promote(
    args: SwapABArgs,
    scales: StageScales,
    mainloop: Mainloop,
    acc: Buffer,
    first: int,
    width: int,
    has_next: Expr = None,
) -> None:
    """Add the current K step to ``acc``, for ``width`` tokens of the tile from ``first`` on.

    The step's last part is told whether it ``has_next`` step, and moves on to that one's stage.
    """
    pipeline = mainloop.pipeline
    scaling = args.variant.scaling
    has_weight_scales = scaling in ("group", "unswapped_block")
    has_token_scales = scaling in ("group", "block")
    step_acc = T.alloc_local((width // 2,), "float32")
    weight_scales = T.alloc_local((2,), "float32")
    token_scales = T.alloc_local((width // 4,), "float32")
    lane = lane_id()

    # Issue the WGMMAs.
    descriptors = _stage_descriptors(mainloop, first)
    wgmma.issue_stage(step_acc, mainloop.a, replace(mainloop.b, mn=width), descriptors, 0, False)

    # While they run, read the scales of this thread's two rows, and of its four tokens in each 16.
    first_vector: Expr = scales.first_vector(mainloop.pipeline) if args.variant.scales_each_step else None
    if has_weight_scales:
        for half in (0, 1):
            row, _ = wgmma.accumulator_coords(2 * half, mainloop.warp)
            weight_scales[half] = scales.floats[4 * first_vector + row]
    if has_token_scales:
        for fragment in tuple(range(width // 16)):
            vector = first_vector + (args.config.block_n + first) // 4 + fragment * 4 + lane % 4
            for v in T.vectorized(4):
                token_scales[4 * fragment + v] = scales.floats[vector * 4 + v]
    if scaling in ("block", "unswapped_block"):
        place = args.config.block_n + first // GROUP if args.variant.unswapped else 0
        block_scale = pin(scales.floats[4 * first_vector + place])
        row_scales = weight_scales if args.variant.unswapped else token_scales
        for i in T.unroll(row_scales.shape[0]):
            row_scales[i] *= block_scale
    if has_next is not None:
        pipeline.advance()
        if args.config.exp & 1:
            if has_next:
                _wait_for_stage(args, scales, pipeline)

    # Wait for the tensor cores, and promote.
    T.wait_wgmma(0)
    T.warpgroup_fence_operand(step_acc, num_regs=width // 2)
    if has_next is not None:
        T.sync_warp()  # The lane that releases the stage waits until the others have read their scales.
        pipeline.consumer_release_previous()
    for r in T.unroll(width // 2):
        value = step_acc[r] * weight_scales[r // 2 % 2] if has_weight_scales else step_acc[r]
        acc[first // 2 + r] += value * token_scales[r // 4 * 2 + r % 2] if has_token_scales else value


def _stage_descriptors(mainloop: Mainloop, first_token: int) -> tuple[Expr, Expr]:
    """Return the descriptors of the current stage's weights, and of its tokens from ``first_token`` on."""
    weights, tokens = mainloop.descriptors
    stage_vectors = mainloop.pipeline.offset // 16
    return (
        wgmma.advance_descriptor(weights, stage_vectors, 16),
        wgmma.advance_descriptor(tokens, stage_vectors + first_token * SWIZZLE_BYTES // 16, 16),
    )
