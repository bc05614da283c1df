"""The FP8 mainloop of the swap-AB GEMM, and the warps that load its scales.

The tensor cores accumulate FP8 with only some 14 bits. So each K step of 128 goes into an accumulator of its
own, which the CUDA cores then promote: they add it to the float32 one, times its scales if it has any. While
one warpgroup promotes, the other runs WGMMA. A lone warpgroup on an unswapped tile has two such
accumulators, and promotes one while its WGMMAs fill the other.

Such scales lie after the stages, a float for each row of a stage. Three warps load them, in rotation.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from tileops.gemm.kernels.call_spec import GROUP
from tileops.gemm.kernels.swap_ab.arguments import SwapABArgs
from tileops.gemm.kernels.swap_ab.scheduler import KRange, WorkTile
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, wgmma
from tileops.tiles.mainloop import Mainloop
from tileops.tiles.pipeline import Pipeline
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS
from tileops.tiles.warp import lane_id

_SCALE_WARPS = 3
_MAX_PROMOTED_TOKENS = 128  # At a time: a wider second accumulator would not fit in the registers.
_OVERLAPPED_STEPS = 4
_WITH_WEIGHT_SCALES = "group", "unswapped_block"
_WITH_TOKEN_SCALES = "group", "block"

# A lane's scale, with the place among the stage's scales at which those of its warp start.
_LaneScale = tuple[int, Expr]


@dataclass(frozen=True)
class StageScales:
    """The scales of all stages, from ``floats[start]`` on. A stage has the weight's, and then the tokens'."""

    floats: Buffer
    start: int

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
    k_steps = k_range.steps_of(args, tile)
    block_n = args.config.block_n
    lane = lane_id()
    # The scales of each 16 tokens are permuted, so that a consumer finds its four side by side.
    permuted_lane = lane // 16 * 16 + lane % 8 // 2 * 4 + lane // 8 % 2 * 2 + lane % 2
    for step in T.unroll(k_steps, unroll_factor=1):
        if countdown[0] == 0:
            loaded = _load_step_scales(args, tile, k_range.first + step)
            pipeline.producer_acquire()  # Wait until the consumers have read the stage's last scales.
            first_vector = scales.first_vector(pipeline)
            for start, scale in tuple(loaded):
                is_of_weight = start < block_n or args.variant.unswapped
                index = start + (lane if is_of_weight else permuted_lane)
                if index < block_n + tile.padded_tokens:
                    scales.floats[4 * first_vector + index] = scale
            T.mbarrier_arrive(pipeline.full_barrier)
            countdown[0] = _SCALE_WARPS - 1
        else:
            countdown[0] -= 1
        pipeline.advance()


def _load_step_scales(args: SwapABArgs, tile: WorkTile, k_step: Expr) -> list[_LaneScale]:
    """Load this lane's scales of a K step. The scale of a block is multiplied into those of the rows."""
    block_n = args.config.block_n
    row_stride = T.cast(args.k // SWIZZLE_ELEMENTS, "int64")
    last_token = tile.first_token + tile.tokens - 1

    if args.variant.unswapped:
        # The tile spans up to two blocks of `x`, and each has its own copy of the weight's scales.
        rows = _load_row_scales(args, args.weight_scale, tile.first_column, args.n - 1, block_n, k_step)
        blocks = {
            offset: pin(args.x_scale[_block_row(args, tile, offset) * row_stride + k_step, 0])
            for offset in range(0, args.config.block_ms[-1], GROUP)
        }
        copies = enumerate(blocks.values())
        return [(copy * block_n + start, scale * block) for copy, block in copies for start, scale in rows]

    tokens = _load_row_scales(
        args, args.x_scale, tile.first_token, last_token, args.config.block_ms[-1], k_step
    )
    if args.variant.scaling == "group":
        rows = _load_row_scales(args, args.weight_scale, tile.first_column, args.n - 1, block_n, k_step)
        return rows + [(block_n + start, scale) for start, scale in tokens]
    block_row = pin(tile.group * ceil_div(args.n, GROUP) + tile.first_column // GROUP)
    block = pin(args.weight_scale[block_row * row_stride + k_step, 0])
    return [(block_n + start, scale * block) for start, scale in tokens]


def _block_row(args: SwapABArgs, tile: WorkTile, offset: int) -> Expr:
    """Return the row of the blocks' scales for what lies ``offset`` rows into an unswapped tile."""
    if args.variant.gated:
        row = tile.first_token + offset // GROUP * (args.m // 2)
    else:
        row = T.min(tile.first_token + offset, tile.first_token + tile.tokens - 1)
    return tile.group * ceil_div(args.m, GROUP) + row // GROUP if args.variant.grouped else row // GROUP


def _load_row_scales(
    args: SwapABArgs, scales: Buffer, first_row: Expr, last_row: Expr, count: int, k_step: Expr
) -> list[_LaneScale]:
    """Load the scales of ``count`` rows, one for each lane at a time. Rows past ``last_row`` repeat it."""
    # In this form no address is kept between K steps, for which these warps have no registers.
    row_stride = args.k // SWIZZLE_ELEMENTS
    base = pin(first_row * T.cast(row_stride, "int64"))
    lane_offset = pin(lane_id() * row_stride + k_step)
    max_offset = pin(T.min(last_row - first_row, count - 1) * row_stride + k_step)
    return [
        (start, pin(scales[base + pin(T.min(lane_offset + start * row_stride, max_offset)), 0]))
        for start in range(0, count, 32)
    ]


@macro
def mma_loop(
    args: SwapABArgs, scales: StageScales, mainloop: Mainloop, k_steps: Expr, acc: Buffer, width: int
) -> None:
    """The consumers' loop over K, for a tile of ``width`` tokens."""
    for r in T.unroll(width // 2):
        acc[r] = 0
    T.sync_warp()  # This tells ptxas that the warp has converged, so the loop can use uniform registers.
    loop = _overlapped_loop if args.config.is_narrow else _serial_loop
    loop(args, scales, mainloop, k_steps, acc, width)


@macro
def _serial_loop(
    args: SwapABArgs, scales: StageScales, mainloop: Mainloop, k_steps: Expr, acc: Buffer, width: int
) -> None:
    """Only the promotion lies between a step's WGMMAs and the next's. All else is done while they run."""
    pipeline = mainloop.pipeline
    last_first = _MAX_PROMOTED_TOKENS if width > _MAX_PROMOTED_TOKENS else 0
    pipeline.consumer_wait()
    for step in T.unroll(k_steps, unroll_factor=1):
        if last_first:
            part = _new_part(0, last_first)
            _issue(args, scales, mainloop, part)
            _promote(args, mainloop, acc, part, in_flight=0, releases=False)
        for _ in _scheduling_fence(args) if last_first else (0,):
            last = _new_part(last_first, width - last_first)
            _issue(args, scales, mainloop, last)
            pipeline.advance()
            if step + 1 < k_steps:
                pipeline.consumer_wait()
            _promote(args, mainloop, acc, last, in_flight=0)


@macro
def _overlapped_loop(
    args: SwapABArgs, scales: StageScales, mainloop: Mainloop, k_steps: Expr, acc: Buffer, width: int
) -> None:
    """ptxas serializes WGMMAs that are in flight across iterations, so each iteration has several steps."""
    pipeline = mainloop.pipeline
    even, odd = _new_part(0, width), _new_part(0, width)
    parts = (even, odd) * (_OVERLAPPED_STEPS // 2)
    for _ in T.unroll(k_steps // len(parts), unroll_factor=1):
        pipeline.consumer_wait()
        _issue(args, scales, mainloop, even)
        for running, following in tuple(pairwise(parts)):
            pipeline.advance()
            pipeline.consumer_wait()
            _issue(args, scales, mainloop, following)
            _promote(args, mainloop, acc, running, in_flight=1)
        pipeline.advance()
        _promote(args, mainloop, acc, odd, in_flight=0)
    for _ in T.unroll(k_steps % len(parts), unroll_factor=1):
        pipeline.consumer_wait()
        _issue(args, scales, mainloop, even)
        pipeline.advance()
        _promote(args, mainloop, acc, even, in_flight=0)


def _scheduling_fence(args: SwapABArgs) -> Any:
    """Return a loop of one iteration whose length ptxas cannot know.

    It does not move a WGMMA out of such a loop. Else it would start the second half of a tile before the
    first has been promoted, and run out of registers.
    """
    return T.unroll(T.min(args.clusters, 1), unroll_factor=1)


@dataclass(frozen=True)
class _Part:
    """The registers for one K step of ``width`` tokens of the tile, from ``first`` on."""

    first: int
    width: int
    step_acc: Buffer
    weight_scales: Buffer
    token_scales: Buffer


def _new_part(first: int, width: int) -> _Part:
    return _Part(first, width, *(T.alloc_local((count,), "float32") for count in (width // 2, 2, width // 4)))


@macro
def _issue(args: SwapABArgs, scales: StageScales, mainloop: Mainloop, part: _Part) -> None:
    """Start a part on the current stage."""
    first, width = part.first, part.width
    lane = lane_id()

    # Issue the WGMMAs.
    descriptors = _stage_descriptors(mainloop, first)
    wgmma.issue_stage(part.step_acc, mainloop.a, replace(mainloop.b, mn=width), descriptors, 0, False)

    # While they run, read the scales of this thread's two rows, and of its four tokens in each 16.
    first_vector: Expr = scales.first_vector(mainloop.pipeline) if args.variant.scales_each_step else None
    if args.variant.scaling in _WITH_WEIGHT_SCALES:
        copy = first // GROUP * args.config.block_n if args.variant.unswapped else 0
        for half in (0, 1):
            row, _ = wgmma.accumulator_coords(2 * half, mainloop.warp)
            part.weight_scales[half] = scales.floats[4 * first_vector + copy + row]
    if args.variant.scaling in _WITH_TOKEN_SCALES:
        for fragment in tuple(range(width // 16)):
            vector = first_vector + (args.config.block_n + first) // 4 + fragment * 4 + lane % 4
            for v in T.vectorized(4):
                part.token_scales[4 * fragment + v] = scales.floats[vector * 4 + v]


@macro
def _promote(
    args: SwapABArgs, mainloop: Mainloop, acc: Buffer, part: _Part, in_flight: int, releases: bool = True
) -> None:
    """Wait for a part, after which ``in_flight`` more were issued, and add it to ``acc``.

    The last part of a K step ``releases`` its stage, which is the one before the current.
    """
    scaling = args.variant.scaling
    pipeline = mainloop.pipeline
    T.wait_wgmma(in_flight)
    T.warpgroup_fence_operand(part.step_acc, num_regs=part.width // 2)
    if releases and args.config.is_narrow:
        # Each lane arrives for itself, which racecheck can follow. A large tile would lose 5% by that.
        T.mbarrier_arrive(pipeline.empty[T.Select(pipeline.stage == 0, pipeline.stages, pipeline.stage) - 1])
    elif releases:
        T.sync_warp()  # The lane that releases the stage waits until the others have read their scales.
        pipeline.consumer_release_previous()
    for r in T.unroll(part.width // 2):
        value = part.step_acc[r]
        by_row = value * part.weight_scales[r // 2 % 2] if scaling in _WITH_WEIGHT_SCALES else value
        scaled = by_row * part.token_scales[r // 4 * 2 + r % 2] if scaling in _WITH_TOKEN_SCALES else by_row
        acc[part.first // 2 + r] += scaled


def _stage_descriptors(mainloop: Mainloop, first_token: int) -> tuple[Expr, Expr]:
    """Return the descriptors of the current stage's weights, and of its tokens from ``first_token`` on."""
    weights, tokens = mainloop.descriptors
    stage_vectors = mainloop.pipeline.offset // 16
    return (
        wgmma.advance_descriptor(weights, stage_vectors, 16),
        wgmma.advance_descriptor(tokens, stage_vectors + first_token * SWIZZLE_BYTES // 16, 16),
    )
