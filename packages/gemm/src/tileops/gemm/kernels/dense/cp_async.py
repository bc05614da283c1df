"""The general 16-bit GEMM: any size and alignment, on Ampere and every later GPU.

A CTA owns one tile. All its threads fill a multistage pipeline, by ``cp.async`` as wide as the rows'
alignment allows (rows of odd length need plain loads), and all run ``mma.sync``. The epilogue passes through
shared memory, so that stores are whole cache lines.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tileops.core import Program, program
from tileops.gemm.kernels.call_spec import GemmCall
from tileops.gemm.kernels.common.tile_order import rasterize
from tileops.gemm.kernels.dense.arguments import GemmArgs, GemmVariant, batch_index, gemm_function
from tileops.gemm.kernels.dense.base import GemmKernel, dtype_refusal
from tileops.gemm.kernels.dense.epilogue import apply_epilogue_at
from tileops.tiles import Buffer, Expr, T, ceil_div, macro

_RASTER_SWIZZLE = 8


@dataclass(frozen=True)
class CpAsyncConfig:
    """A tile of ``block_m`` by ``block_n``, with K steps of ``block_k`` in a pipeline of ``stages``."""

    block_m: int
    block_n: int
    block_k: int
    stages: int
    threads: int


_SMALL = CpAsyncConfig(64, 64, 64, 3, 128)
# By alignment. Narrow copies are bound by their instructions, of which several small CTAs an SM hide most.
_LARGE = {8: CpAsyncConfig(128, 128, 32, 4, 128), 1: CpAsyncConfig(128, 128, 32, 3, 256)}


class GemmCpAsyncKernel(GemmKernel):
    """The schedule that takes every call in 16 bits."""

    general = True
    tuning_name = "tileops.gemm.kernels.cp_async.GemmCpAsyncKernel"

    @classmethod
    def refusal(cls, call: GemmCall) -> str | None:
        return dtype_refusal(call)

    @classmethod
    def config_for(cls, call: GemmCall) -> CpAsyncConfig:
        fills_gpu = call.batch * ceil_div(call.m, 128) * ceil_div(call.n, 128) >= call.sm_count
        if fills_gpu and min(call.m, call.n) > 64 and not call.epilogue.gated:
            return _LARGE.get(call.alignment, _SMALL)
        return _SMALL

    @classmethod
    def candidates(cls, call: GemmCall) -> Sequence[CpAsyncConfig]:
        others = [CpAsyncConfig(128, 64, 64, 3, 128), CpAsyncConfig(64, 64, 32, 3, 128)]
        large = () if call.epilogue.gated else _LARGE.values()  # A gate has two accumulators to hold.
        return list(dict.fromkeys([cls.config_for(call), _SMALL, *large, *others]))

    @staticmethod
    def program(variant: GemmVariant, config: CpAsyncConfig) -> Program:
        return gemm_cp_async(variant, config)


# The same instructions on every GPU, so that a test on one covers the others.
@program({"tl.disable_warp_specialized": True, "tl.disable_wgmma": True}, by_address=True)
def gemm_cp_async(variant: GemmVariant, config: CpAsyncConfig) -> Any:
    return gemm_function(_schedule, variant, config)


@macro
def _schedule(args: GemmArgs, config: CpAsyncConfig) -> None:
    variant = args.variant
    gated = variant.epilogue.gated
    block_m, block_n, block_k = config.block_m, config.block_n, config.block_k
    m_tiles = ceil_div(args.m, block_m)
    n_tiles = ceil_div(args.n, block_n)
    with T.Kernel(args.batch * m_tiles * n_tiles, threads=config.threads, name="gemm_cp_async") as cta:
        a_tile = T.alloc_shared((block_k, block_m) if variant.trans_a else (block_m, block_k), variant.dtype)
        b_tile = T.alloc_shared((block_n, block_k) if variant.trans_b else (block_k, block_n), variant.dtype)
        d_tile = T.alloc_shared((block_m, block_n + 8), variant.dtype)  # The padding avoids bank conflicts.
        acc = T.alloc_fragment((block_m, block_n), "float32")

        # Prologue.
        batch, m_tile, n_tile = rasterize(cta, m_tiles, n_tiles, _RASTER_SWIZZLE)
        row = m_tile * block_m
        column = n_tile * block_n
        a_batch = batch_index(args.a, batch)
        b_batch = batch_index(args.b, batch)
        T.clear(acc)
        if gated:
            up_tile = T.alloc_shared(b_tile.shape, variant.dtype)
            up_acc = T.alloc_fragment(acc.shape, "float32")
            T.clear(up_acc)

        # Mainloop. TileLang adds the pipeline, its barriers and the bounds checks.
        for step in T.Pipelined(ceil_div(args.k, block_k), num_stages=config.stages):
            k = step * block_k
            _load(a_tile, args.a, a_batch, (k, row) if variant.trans_a else (row, k))
            _load(b_tile, args.b, b_batch, (column, k) if variant.trans_b else (k, column))
            T.gemm(a_tile, b_tile, acc, transpose_A=variant.trans_a, transpose_B=variant.trans_b)
            if gated:
                _load(up_tile, args.up, 0, (column, k))
                T.gemm(a_tile, up_tile, up_acc, transpose_A=variant.trans_a, transpose_B=True)

        # Epilogue.
        for i, j in T.Parallel(block_m, block_n):
            d_tile[i, j] = apply_epilogue_at(
                args, batch, row + i, column + j, acc[i, j], up_acc[i, j] if gated else None
            )
        for i, j in T.Parallel(block_m, block_n):
            args.d[batch, row + i, column + j] = d_tile[i, j]


@macro
def _load(tile: Buffer, operand: Buffer, batch: Expr, start: tuple[Expr, Expr]) -> None:
    row, column = start
    T.copy(operand[batch, row : row + tile.shape[0], column : column + tile.shape[1]], tile, disable_tma=True)
