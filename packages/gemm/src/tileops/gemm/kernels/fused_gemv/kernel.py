"""A linear layer of one token, in one launch with its norm, quantization, and gate or residual.

It is bound by memory, and a decoder runs several in a row, so the aim is that DRAM never rests between them.
An SM gets one CTA, which prefetches its first weights into L2 while the previous kernel ends, and prepares
the input while its pipelines fill. A CTA takes a few tiles of 16 rows. Its warps split K, and each streams
its part through a ``cp.async`` pipeline of its own into ``mma.sync``. One barrier at the end adds them up.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tileops.core import Kernel, program
from tileops.gemm.kernels.call_spec import FusedGemvCall, FusedGemvFwdInterface, FusedGemvVariant, GemvWeight
from tileops.gemm.kernels.fused_gemv import prologue, weights
from tileops.gemm.kernels.fused_gemv.arguments import (
    MAX_TILES,
    TILE_ROWS,
    Arguments,
    FusedGemvConfig,
    Layout,
    WeightArgs,
)
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, maths, pin
from tileops.tiles.activations import activate
from tileops.tiles.arguments import flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import upcast
from tileops.tiles.ptxas import warp_index
from tileops.tiles.warp import lane_id

# Over half of an SM's shared memory. Under PDL, two CTAs that fit one SM often share it while others are
# idle, and an int4 layer then takes half as long again.
_MIN_SMEM_WORDS = 116 * 1024 // 4
_BYTE_CONFIG = FusedGemvConfig(warps=8, stages=5, prefetched=2, early=4)
_INT4_CONFIG = FusedGemvConfig(warps=16, stages=4, prefetched=2, early=2)


class FusedGemvKernel(Kernel, FusedGemvFwdInterface):
    """The only schedule of the fused GEMVs."""

    supported_archs = (90,)
    replayable = True

    def __init__(self, variant: FusedGemvVariant, config: FusedGemvConfig, sm_count: int) -> None:
        self.config = config
        self._program = fused_gemv(variant, config)
        self._halves = 2 if variant.gated else 1
        self._sm_count = sm_count

    @classmethod
    def config_for(cls, call: FusedGemvCall) -> FusedGemvConfig:
        return _INT4_CONFIG if call.variant.format == "int4" else _BYTE_CONFIG

    def forward(
        self,
        x: Tensor,
        matrices: Sequence[GemvWeight],
        norm_weight: Tensor | None,
        x_residual: Tensor | None,
        residual: Tensor | None,
        eps: float,
    ) -> tuple[Tensor, Tensor | None]:
        given = [WeightArgs(one.values, one.scales, one.bias, one.rows // TILE_ROWS) for one in matrices]
        y_tiles = sum(one.tiles for one in given) // self._halves
        y = x.new_empty(1, y_tiles * TILE_ROWS)
        summed = None if x_residual is None else x.new_empty(x.shape)
        waves = ceil_div(y_tiles, self._sm_count * MAX_TILES // self._halves)
        ctas = ceil_div(y_tiles, ceil_div(y_tiles, waves * self._sm_count))
        first, second, third, *_ = *given, *[WeightArgs(None, None, None, 0)] * 2
        arguments = Arguments(
            x, x_residual, norm_weight, residual, y, summed, first, second, third, y_tiles, ctas, eps
        )
        self._program.on(x)(*flatten(arguments))
        return y, summed


@program(EXPLICIT_PASSES, by_address=True)
def fused_gemv(variant: FusedGemvVariant, config: FusedGemvConfig) -> Any:
    return prim_func(
        Arguments, lambda args: _schedule(Layout(variant, config), args.with_tensors(variant.dtype))
    )


@macro
def _schedule(layout: Layout, args: Arguments) -> None:
    variant = layout.variant
    config = layout.config
    halves = 2 if variant.gated else 1
    prelude = maths.PRELUDE + weights.PRELUDE + prologue.PRELUDE
    with T.Kernel(args.ctas, threads=layout.threads, name="fused_gemv", prelude=prelude) as cta:
        smem = T.alloc_shared((max(layout.words, _MIN_SMEM_WORDS),), "uint32")
        acc = T.alloc_local((2,), "float32")
        stage = T.alloc_local((1,), "int32")
        row_scales = T.alloc_local((halves,), "float32")
        biases = T.alloc_local((halves,), variant.dtype)
        residual = T.alloc_local((1,), variant.dtype)
        warp = warp_index()
        lane = lane_id()
        thread = T.get_thread_binding()

        # CTAs take the output's tiles in turn. Lane i holds the addresses of this CTA's tile i of weights.
        y_tiles = pin(ceil_div(args.y_tiles - cta, args.ctas))
        steps = pin(y_tiles * (halves * layout.k_steps))
        index = pin(cta + T.min(lane // halves, y_tiles - 1) * args.ctas + lane % halves * args.y_tiles)
        tiles = weights.locate(layout, args, index)

        # The output that this thread finishes. Spare threads repeat one, and store nothing.
        own_tile = pin(T.min(thread // TILE_ROWS, y_tiles - 1))
        row = thread % TILE_ROWS
        column = pin((cta + own_tile * args.ctas) * TILE_ROWS + row)
        own = [
            tiles._replace(values=None, rows=None).of_lane(own_tile * halves + half) for half in range(halves)
        ]

        # Until the previous kernel has ended, only prefetch.
        if variant.norm:
            prologue.prefetch_norm_weight(layout, args)
        for half in tuple(range(halves)):
            weights.prefetch_scales(layout, own[half])
        for step in T.serial(T.min(config.prefetched, steps)):
            _prefetch(layout, tiles, warp, step)
        wait_for_previous(True)

        # Prologue. The input's loads go ahead of the weights', since everything waits for them.
        x = prologue.load_row(layout, args.x)
        x_residual = prologue.load_row(layout, args.x_residual) if variant.x_residual else None
        norm_weight = prologue.load_row(layout, args.norm_weight) if variant.norm else None
        for half in tuple(range(halves)):
            if variant.format == "row":
                row_scales[half] = T.make_tensor_from_addr(own[half].scales, (TILE_ROWS,), "float32")[row]
            if variant.bias:
                biases[half] = T.make_tensor_from_addr(own[half].bias, (TILE_ROWS,), variant.dtype)[row]
        if variant.residual:
            residual[0] = args.residual[column, 0]
        scaled = own if variant.format == "block" else []
        block_scales = [weights.load_block_scales(layout, tile) for tile in scaled]
        T.sync_threads()  # Without a barrier, ptxas moves those loads down to their first use.
        for step in tuple(range(config.early)):
            _load(layout, smem, tiles, warp, step, steps, step)
        if variant.x_residual:
            prologue.add_residual(layout, args, x, x_residual, cta)
        factor = prologue.store_input(layout, args, smem, x, norm_weight)
        for half, scales in tuple(enumerate(block_scales)):
            weights.store_block_scales(layout, smem, own_tile * halves + half, scales)
        for step in tuple(range(config.early, config.stages)):
            _load(layout, smem, tiles, warp, step, steps, step)
        T.sync_threads()  # Wait for the whole input.

        # Mainloop.
        stage[0] = 0
        for tile in T.serial(y_tiles * halves):
            acc[0] = 0
            acc[1] = 0
            for k_step in T.unroll(layout.k_steps, unroll_factor=2 if layout.k_steps % 2 == 0 else 1):
                k_block = pin(k_step * config.warps + warp)
                current = pin(tile * layout.k_steps + k_step)
                T.ptx_wait_group(config.stages - 1)
                T.sync_warp()  # Wait for every lane's copies of this stage.
                if _is_inside(layout, k_block):
                    weights.multiply(layout, smem, _stage_word(layout, stage[0], warp), tile, k_block, acc)
                T.sync_warp()  # Wait until every lane has read it.
                _load(layout, smem, tiles, warp, current + config.stages, steps, stage[0])
                stage[0] = T.Select(stage[0] == config.stages - 1, 0, stage[0] + 1)
            partials = layout.partials_start + (tile * config.warps + warp) * TILE_ROWS
            if lane % 4 == 0:
                for i in (0, 1):
                    smem[partials + i * 8 + lane // 4] = T.reinterpret(acc[i], "uint32")
        T.sync_threads()  # Wait for every warp's partial sums.

        # Epilogue.
        for half in tuple(range(halves)):
            acc[half] = _total(layout, smem, own_tile * halves + half, row) * factor
            if variant.format == "row":
                acc[half] *= row_scales[half]
            if variant.bias:
                acc[half] += upcast(biases[half])
        if variant.gated:
            acc[0] = activate(str(variant.activation), acc[0]) * acc[1]
        if variant.residual:
            acc[0] += upcast(residual[0])
        if thread < y_tiles * TILE_ROWS:
            args.y[column, 0] = T.cast(acc[0], variant.dtype)


def _is_inside(layout: Layout, k_block: Expr) -> Expr:
    """Return whether a warp has a block of K, which in the last K step not all may."""
    return True if layout.k_blocks % layout.config.warps == 0 else k_block < layout.k_blocks


def _stage_word(layout: Layout, stage: Expr, warp: Expr) -> Expr:
    return pin((stage * layout.config.warps + warp) * layout.stage_words)


def _place(layout: Layout, tiles: weights.Tile, warp: Expr, step: Expr) -> tuple[weights.Tile, Expr]:
    """Return the tile and the block of K that a warp takes in one of the CTA's steps."""
    tile = pin(T.cast(T.cast(step, "uint32") // layout.k_steps, "int32"))
    is_int4 = layout.variant.format == "int4"
    needed = tiles._replace(bias=None) if is_int4 else weights.Tile(tiles.values, None, None, None)
    return needed.of_lane(tile), pin((step - tile * layout.k_steps) * layout.config.warps + warp)


@macro
def _load(
    layout: Layout, smem: Buffer, tiles: weights.Tile, warp: Expr, step: Expr, steps: Expr, stage: Expr
) -> None:
    """Start a step's copies. Past the last step the group is empty, so that the waits count alike."""
    place = _place(layout, tiles, warp, step)
    if step < steps and _is_inside(layout, place[1]):
        weights.load_stage(layout, smem, _stage_word(layout, stage, warp), place[0], place[1])
    T.ptx_commit_group()


@macro
def _prefetch(layout: Layout, tiles: weights.Tile, warp: Expr, step: Expr) -> None:
    place = _place(layout, tiles, warp, step)
    if _is_inside(layout, place[1]):
        weights.prefetch_stage(layout, place[0], place[1])


def _total(layout: Layout, smem: Buffer, tile: Expr, row: Expr) -> Expr:
    warps = layout.config.warps
    first = pin(layout.partials_start + tile * warps * TILE_ROWS + row)
    return sum(T.reinterpret(smem[first + warp * TILE_ROWS], "float32") for warp in range(warps))
