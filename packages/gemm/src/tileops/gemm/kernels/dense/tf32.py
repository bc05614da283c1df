"""The persistent Hopper GEMM in TF32, for results large enough to give most SMs a tile.

It has the roles of `persistent`: a producer thread loads by TMA, which rounds to TF32 on the way, and two
consumer warpgroups run WGMMA. They store from registers, where four lanes have a whole sector of a row.

In TF32, WGMMA reads only operands whose contiguous axis is K. A ``b`` that is stored as ``(k, n)`` is copied
into that layout first, where enough rows make up for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tileops.core import Program, program
from tileops.gemm.kernels.call_spec import GemmCall
from tileops.gemm.kernels.common import cost_model
from tileops.gemm.kernels.dense.arguments import GemmArgs, GemmVariant, batch_index, gemm_function
from tileops.gemm.kernels.dense.base import MAX_SCRATCH_BYTES, GemmKernel, invariance_refusal
from tileops.gemm.kernels.dense.epilogue import apply_epilogue_at
from tileops.gemm.kernels.dense.persistent import (
    BLOCK_M,
    CONSUMER_REGISTERS,
    CONSUMER_WARPS,
    PRODUCER_REGISTERS,
    THREADS,
    OutputTile,
    count_ctas,
    count_tiles,
    locate_tile,
)
from tileops.gemm.kernels.dense.transpose import transposed_copy
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, tma, wgmma
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.mainloop import Mainloop, make_mainloop
from tileops.tiles.pipeline import usable_smem
from tileops.tiles.ptxas import once_if
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS, OperandTile, address

_BLOCK_K = SWIZZLE_BYTES // 4
_BLOCK_NS = (64, 128, 192, 256)
_VECTOR = 4
_MIN_ROWS_TO_TRANSPOSE = 2048  # The copy takes as long as the GEMM of some 500 rows, at the peak of each.
_ROWS_FOR_A_COLUMN = 16  # Or else it moves an eighth of the bytes that reading `a` does.
_EPILOGUE_REGISTERS = 32  # At a time.


@dataclass(frozen=True)
class TF32Config:
    """Block N is chosen at run time, unless tuning fixes it."""

    smem_bytes: int
    transposes_b: bool
    block_n: int | None = None


class GemmTF32Kernel(GemmKernel):
    """The persistent TMA and WGMMA schedule on float32 operands. `GemmFloat32Kernel` offers its configs."""

    @classmethod
    def refusal(cls, call: GemmCall) -> str | None:
        if not call.tf32 or call.arch != 90:
            return "needs Hopper, and a matmul precision that allows TF32"
        if call.trans_a or call.k == 0 or call.k % _VECTOR:
            return "needs a stored as (M, K), with K a multiple of 4"
        if not call.trans_b and call.m < min(_MIN_ROWS_TO_TRANSPOSE, _ROWS_FOR_A_COLUMN * call.n):
            return f"transposes b only for {_MIN_ROWS_TO_TRANSPOSE} rows or {_ROWS_FOR_A_COLUMN} a column"
        if not call.trans_b and (copied := 4 * call.batch * call.n * call.k) > MAX_SCRATCH_BYTES:
            return f"would copy {copied} bytes, and may take {MAX_SCRATCH_BYTES}"
        tiles = call.batch * ceil_div(call.m, BLOCK_M) * ceil_div(call.n, _BLOCK_NS[0])
        if call.m <= wgmma.M or 2 * tiles < call.sm_count:
            return "would leave half of the tensor cores idle"
        return invariance_refusal()

    @classmethod
    def variant_for(cls, call: GemmCall) -> GemmVariant:
        stores = 1 if call.n % 2 else 2
        return (
            super().variant_for(call)._replace(trans_b=True, load_alignment=_VECTOR, store_alignment=stores)
        )

    @classmethod
    def config_for(cls, call: GemmCall) -> TF32Config:
        return TF32Config(usable_smem(call.smem_budget), transposes_b=not call.trans_b)

    @classmethod
    def candidates(cls, call: GemmCall) -> Sequence[TF32Config]:
        return [replace(cls.config_for(call), block_n=block_n) for block_n in (None, *_BLOCK_NS)]

    @staticmethod
    def program(variant: GemmVariant, config: TF32Config) -> Program:
        return gemm_tf32(variant, config.smem_bytes)

    def dynamic_block(self, sizes: cost_model.Sizes) -> int:
        """An element takes the time and the bytes of two in 16 bits."""
        config: TF32Config = self.config
        return (
            config.block_n or cost_model.best_persistent_block_n(sizes._replace(k=2 * sizes.k), _BLOCK_NS)[1]
        )

    def forward(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        extra: Tensor | None = None,
        further: Sequence[tuple[Tensor, Tensor | None]] = (),
    ) -> Any:
        return super().forward(a, transposed_copy(b) if self.config.transposes_b else b, bias, extra)


@program(EXPLICIT_PASSES, by_address=True)
def gemm_tf32(variant: GemmVariant, smem_bytes: int) -> Any:
    return gemm_function(_schedule, variant, smem_bytes)


@macro
def _schedule(args: GemmArgs, smem_bytes: int) -> None:
    with T.Kernel(count_ctas(args), threads=THREADS, name="gemm_tf32") as cta:
        smem = T.alloc_shared((smem_bytes,), "uint8")
        acc = T.alloc_local((_BLOCK_NS[-1] // 2,), "float32")

        # Prologue. A tile counts its K in 16-bit elements.
        a_tile = OperandTile(args.a, k_major=True, mn=BLOCK_M, k=SWIZZLE_ELEMENTS)
        b_tile = OperandTile(
            args.b, k_major=True, mn=args.dynamic_block, k=SWIZZLE_ELEMENTS, offset=a_tile.end
        )
        mainloop = make_mainloop(smem, smem_bytes, a_tile, b_tile)
        warp = mainloop.warp
        ctas = pin(count_ctas(args))
        k_steps = pin(ceil_div(args.k, _BLOCK_K))
        cta_tiles = pin(ceil_div(count_tiles(args) - cta, ctas))
        T.pdl_sync()  # Wait for the previous kernel.

        if warp >= CONSUMER_WARPS:
            # Producer: one thread loads every K step of every tile.
            T.dec_max_nreg(PRODUCER_REGISTERS)
            if warp == CONSUMER_WARPS and T.shuffle_elect(32):
                for iteration in T.serial(cta_tiles):
                    _load_tile(mainloop, locate_tile(args, cta + iteration * ctas), k_steps)
                T.pdl_trigger()
        else:
            # Consumers: the mainloop and then the epilogue of each tile.
            T.inc_max_nreg(CONSUMER_REGISTERS)
            for iteration in T.serial(cta_tiles):
                tile = locate_tile(args, cta + iteration * ctas)
                mainloop.mma(k_steps, acc, _BLOCK_NS)
                _store_tile(args, tile, acc, warp)


def _tensor_map(tile: OperandTile) -> Expr:
    strides = [4 * stride for stride in tile.tensor.strides]
    return tma.tensor_map(
        tile.tensor.data, "float32", list(tile.tensor.shape), strides, (1, tile.mn, _BLOCK_K)
    )


@macro
def _load_tile(mainloop: Mainloop, tile: OutputTile, k_steps: Expr) -> None:
    pipeline = mainloop.pipeline
    a_at = batch_index(mainloop.a.tensor, tile.batch), tile.row
    b_at = batch_index(mainloop.b.tensor, tile.batch), tile.column
    for step in T.unroll(k_steps, unroll_factor=1):
        pipeline.producer_acquire()
        pipeline.producer_expect(pipeline.stage_bytes)
        _load_box(mainloop, mainloop.a, (*a_at, step * _BLOCK_K))
        _load_box(mainloop, mainloop.b, (*b_at, step * _BLOCK_K))
        pipeline.advance()


def _load_box(mainloop: Mainloop, tile: OperandTile, coords: tuple[Expr, ...]) -> None:
    pipeline = mainloop.pipeline
    pointer = address(mainloop.smem, pipeline.offset + tile.offset)
    tma.issue_load(_tensor_map(tile), coords, pointer, pipeline.full_barrier)


@macro
def _store_tile(args: GemmArgs, tile: OutputTile, acc: Buffer, warp: Expr) -> None:
    """The epilogue of this warp's 16 rows, 64 columns at a time. Its loads are clamped, so none waits."""
    width = args.variant.store_alignment
    results = T.alloc_local((_EPILOGUE_REGISTERS,), "float32")
    for first in tuple(range(0, int(acc.shape[0]), _EPILOGUE_REGISTERS)):
        for _ in once_if(2 * first < args.dynamic_block):
            for r in T.unroll(_EPILOGUE_REGISTERS):
                i, j = wgmma.accumulator_coords(first + r, warp)
                row = T.min(tile.row + i, args.m - 1)
                column = pin(T.min(tile.column + j, args.n - 1))
                results[r] = apply_epilogue_at(args, tile.batch, row, column, acc[first + r])
            for vector in T.unroll(_EPILOGUE_REGISTERS // width):
                i, j = wgmma.accumulator_coords(first + vector * width, warp)
                in_row = pin((tile.column + j) // width)
                if T.And(tile.row + i < args.m, in_row * width < args.n):
                    for v in T.vectorized(width):
                        args.d[tile.batch, tile.row + i, in_row * width + v] = results[vector * width + v]
