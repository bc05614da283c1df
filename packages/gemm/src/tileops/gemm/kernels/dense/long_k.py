"""The Hopper GEMM for a small result with a long K, such as the gradient of a LoRA weight.

Such a result has far fewer tiles than the GPU has SMs, and a cluster splits K only a few ways. Here K is cut
into as many slices as give each SM a CTA, which is a run-time number. A CTA has the mainloop of `split_k`,
with A and B swapped, and stores its float32 accumulator straight from registers into a workspace.

The second launch, of `slices`, starts while the first ends. The workspace has at most one tile for each SM,
and stays in L2.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tileops.core import Program, program
from tileops.gemm.kernels.call_spec import Epilogue, GemmCall
from tileops.gemm.kernels.common import cost_model
from tileops.gemm.kernels.common.tile_order import rasterize, tile_start
from tileops.gemm.kernels.dense.arguments import (
    Columns,
    GemmArgs,
    GemmLaunch,
    GemmVariant,
    batch_index,
    make_args,
)
from tileops.gemm.kernels.dense.base import GemmKernel, alignment_refusal, invariance_refusal
from tileops.gemm.kernels.dense.slices import SlicedLaunch, launch_sliced, steps_of_slice, sum_slices
from tileops.gemm.kernels.dense.split_k import GemmSplitKKernel
from tileops.tiles import Expr, T, ceil_div, macro, pin, wgmma
from tileops.tiles.arguments import prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.mainloop import make_mainloop
from tileops.tiles.pipeline import usable_smem
from tileops.tiles.tile import OperandTile

_BLOCK_K = 64
_BLOCK_MS = (16, 32, 64, 128, 192, 256)
_RASTER_SWIZZLE = 8
_SMEM_BYTES = 192 * 1024  # One CTA fits on an SM, and those of the second launch fit beside it.
# The cost model must promise this much over the clusters. Less would be within its error.
_MIN_SPEED_UP = 1.1
_MIN_GAIN_US = 2


@dataclass(frozen=True)
class LongKConfig:
    """A tile has ``block_n`` columns. Its rows are chosen at run time, unless tuning fixes ``block_m``."""

    block_n: int
    smem_bytes: int
    block_m: int | None = None


def _block_ms(trans_a: bool) -> tuple[int, ...]:
    """Along a stored row, a tile has whole panels."""
    return tuple(block_m for block_m in _BLOCK_MS if block_m % 64 == 0 or not trans_a)


class GemmLongKKernel(GemmKernel):
    """The schedule that splits K over all SMs, through a workspace."""

    supported_archs = (90,)
    preferred_over = ("gemm_split_k",)

    def __init__(self, variant: GemmVariant, config: LongKConfig, sm_count: int) -> None:
        super().__init__(variant, config, sm_count)
        self._sum = sum_slices(variant, pdl=True)

    @classmethod
    def refusal(cls, call: GemmCall) -> str | None:
        if call.further or call.epilogue.gated:
            return "takes one weight"
        if call.m == 1 and call.trans_b:
            return "has no use for tensor cores on one row and weights stored as (N, K)"
        if reason := alignment_refusal(call) or invariance_refusal():
            return reason
        block_n = cls.config_for(call).block_n
        long_k_us, block_m = cost_model.best_long_k_block_m(call.sizes, _block_ms(call.trans_a), block_n)
        if cost_model.count_slices(call.sizes, block_m, block_n) == 1:
            return "has too many tiles, or too short a K, to cut it into slices"
        if long_k_us * _MIN_SPEED_UP + _MIN_GAIN_US > GemmSplitKKernel.estimate_us(call):
            return "gains too little over clusters that split K"
        return None

    @classmethod
    def config_for(cls, call: GemmCall) -> LongKConfig:
        return LongKConfig(64 if call.n <= 64 else 128, min(_SMEM_BYTES, usable_smem(call.smem_budget)))

    @classmethod
    def candidates(cls, call: GemmCall) -> Sequence[LongKConfig]:
        default = cls.config_for(call)
        fixed = [
            replace(default, block_n=block_n, block_m=block_m)
            for block_n in range(64, default.block_n + 1, 64)
            for block_m in _block_ms(call.trans_a)
            if block_m < 2 * call.m and cost_model.count_slices(call.sizes, block_m, block_n) > 1
        ]
        return [default, *fixed]

    @staticmethod
    def program(variant: GemmVariant, config: LongKConfig) -> Program:
        # All epilogues share the first launch.
        plain = variant._replace(epilogue=Epilogue(), strided_result=False, scale=1.0)
        return gemm_long_k(plain, replace(config, block_m=None))

    def dynamic_block(self, sizes: cost_model.Sizes) -> int:
        config: LongKConfig = self.config
        block_ms = _block_ms(self.variant.trans_a)
        return config.block_m or cost_model.best_long_k_block_m(sizes, block_ms, config.block_n)[1]

    def launch(self, launch: GemmLaunch, further: Sequence[Columns]) -> None:
        slices = cost_model.count_slices(self.sizes_of(launch), launch.dynamic_block, self.config.block_n)
        launch_sliced(self.kernel, self._sum, launch, slices)


@program(EXPLICIT_PASSES, by_address=True)
def gemm_long_k(variant: GemmVariant, config: LongKConfig) -> Any:
    return prim_func(
        SlicedLaunch,
        lambda launch: _multiply(make_args(variant, launch.gemm), config, launch.partials, launch.slices),
    )


@macro
def _multiply(args: GemmArgs, config: LongKConfig, workspace: Expr, slices: Expr) -> None:
    variant = args.variant
    block_m, block_n = args.dynamic_block, config.block_n
    block_ms = _block_ms(variant.trans_a)
    consumer_warps = block_n // 16
    partials = vectors_at(workspace, 1, "float32")
    m_tiles = ceil_div(args.m, block_m)
    n_tiles = ceil_div(args.n, block_n)
    tiles = args.batch * m_tiles * n_tiles
    with T.Kernel(tiles * slices, threads=32 * (consumer_warps + 1), name="gemm_long_k") as cta:
        smem = T.alloc_shared((config.smem_bytes,), "uint8")
        acc = T.alloc_local((block_ms[-1] // 2,), "float32")
        weights = OperandTile(args.b, k_major=variant.trans_b, mn=block_n, k=_BLOCK_K)
        tokens = OperandTile(args.a, k_major=not variant.trans_a, mn=block_m, k=_BLOCK_K, offset=weights.end)
        mainloop = make_mainloop(smem, config.smem_bytes, weights, tokens)
        warp = mainloop.warp

        # Prologue: find this CTA's tile and slice.
        k_slice = pin(T.truncdiv(cta, tiles))
        batch, m_tile, n_tile = rasterize(
            pin(cta - k_slice * tiles), pin(m_tiles), pin(n_tiles), _RASTER_SWIZZLE
        )
        row = tile_start(m_tile, block_m, args.padded_m)
        column = tile_start(n_tile, block_n, args.padded_n)
        first_step, k_steps = steps_of_slice(k_slice, slices, ceil_div(args.k, _BLOCK_K))
        a_at = batch_index(args.a, batch), row
        b_at = batch_index(args.b, batch), column
        T.pdl_sync()  # Wait for the previous kernel.

        if warp == consumer_warps:
            # Producer: one thread loads every K step.
            if T.shuffle_elect(32):
                for step in T.unroll(k_steps, unroll_factor=1):
                    mainloop.load(b_at, a_at, (first_step + step) * _BLOCK_K)
                T.pdl_trigger()
        else:
            # Consumers: the mainloop, and then stores of which each covers 32 bytes of four rows.
            mainloop.mma(k_steps, acc, block_ms)
            rows = pin(T.min(args.m - row, block_m))
            columns = pin(args.n - column)
            first = pin(((k_slice * args.batch + batch) * args.m + row) * args.n + column)
            for fragment in T.unroll(block_ms[-1] // 16):
                if fragment * 16 < rows:
                    for r in T.unroll(8):
                        j, i = wgmma.accumulator_coords(fragment * 8 + r, warp)
                        if T.And(i < rows, j < columns):
                            partials[first + i * args.n + j, 0] = acc[fragment * 8 + r]
