"""Quantization with a scale for each block of 128 by 128.

A CTA loads one block into registers, reduces its amax, and quantizes from the registers. So the input is
read once.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.quantization.kernels import scaling
from tileops.quantization.kernels.call_spec import GROUP, QuantizeFwdInterface, ScaledCall
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.host import VECTOR_BYTES, dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import upcast
from tileops.tiles.reduce import MAX_OR_NAN, cta_reduce


class PerBlockVariant(NamedTuple):
    """What a program is compiled for. A load has ``vector`` elements."""

    dtype: str
    quant_dtype: str
    vector: int
    pdl: bool


class QuantizePerBlockKernel(Kernel, QuantizeFwdInterface):
    """The schedule for matrices of any size. Its config is the number of threads in a CTA."""

    replayable = True
    tuning_name = "tileops.quantization.kernels.by_blocks.BlocksKernel"

    def __init__(self, variant: PerBlockVariant, config: int) -> None:
        self.init_config(config)
        self.kernel = quantize_per_block(variant, threads=config)
        self._variant = variant

    @classmethod
    def refusal(cls, call: ScaledCall) -> str | None:
        return None if call.per == "block" else f"has no scale per {call.per}"

    @classmethod
    def candidates(cls, call: ScaledCall) -> Sequence[int]:
        return 512, 256, 1024

    @classmethod
    def variant_for(cls, call: ScaledCall) -> PerBlockVariant:
        return PerBlockVariant(
            dtype=dtype_name(call.dtype),
            quant_dtype=dtype_name(call.code_dtype),
            vector=gcd(call.width, VECTOR_BYTES // call.dtype.itemsize),
            pdl=call.arch >= 90,
        )

    def forward(self, x: Tensor, fixed_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        *leading, height, width = x.shape
        q = x.new_empty(x.shape, dtype=getattr(torch, self._variant.quant_dtype))
        scales = x.new_empty((*leading, ceil_div(height, GROUP), ceil_div(width, GROUP)), dtype=torch.float32)
        self.kernel.on(x)(x, q, scales, scales.numel(), height, width // self._variant.vector)
        return q, scales


@program(EXPLICIT_PASSES, by_address=True)
def quantize_per_block(variant: PerBlockVariant, threads: int) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(x: T.ptr, q: T.ptr, scales: T.ptr, ctas: T.int32, height: T.int32, row_vectors: T.int32):  # type: ignore[no-untyped-def]
        _schedule(
            variant,
            threads,
            x=vectors_at(x, variant.vector, variant.dtype),
            q=vectors_at(q, variant.vector, "uint8"),
            scales=vectors_at(scales, 1, "float32"),
            ctas=ctas,
            height=height,
            row_vectors=row_vectors,
        )

    return main


@macro
def _schedule(
    variant: PerBlockVariant,
    threads: int,
    x: Buffer,
    q: Buffer,
    scales: Buffer,
    ctas: Expr,
    height: Expr,
    row_vectors: Expr,
) -> None:
    vector = variant.vector
    threads_per_row = GROUP // vector
    rows_per_step = threads // threads_per_row
    steps = tuple(range(GROUP // rows_per_step))
    with T.Kernel(ctas, threads=threads, name="quantize_blocks", prelude=scaling.PRELUDE) as cta:
        T.annotate_min_blocks_per_sm(2 if vector == 8 else 1)
        values = T.alloc_local((len(steps), vector), variant.dtype)
        quantized = T.alloc_local((vector,), "uint8")
        thread = T.get_thread_binding()

        # Prologue: find this thread's vectors. Past an edge it repeats the last ones, and stores nothing.
        blocks_across = pin(ceil_div(row_vectors, threads_per_row))
        blocks_down = pin(ceil_div(height, GROUP))
        block_row = pin(T.truncdiv(cta, blocks_across))  # Counted over all matrices.
        matrix = pin(T.truncdiv(block_row, blocks_down))
        first_row = pin((block_row - matrix * blocks_down) * GROUP + thread // threads_per_row)
        column = pin((cta - block_row * blocks_across) * threads_per_row + thread % threads_per_row)
        base = pin(T.cast(matrix, "int64") * height * row_vectors + T.min(column, row_vectors - 1))
        rows = [first_row + step * rows_per_step for step in steps]
        offsets = [pin(base + T.cast(T.min(row, height - 1), "int64") * row_vectors) for row in rows]
        wait_for_previous(variant.pdl)

        # Load the block, and reduce its amax over the CTA.
        for step in steps:
            for v in T.vectorized(vector):
                values[step, v] = x[offsets[step], v]
        amax = scaling.thread_amax([values[step, v] for step in steps for v in tuple(range(vector))])
        scale = scaling.prepare_scale(
            scaling.scale_from_amax(cta_reduce(amax, MAX_OR_NAN, threads), variant.quant_dtype)
        )
        if thread == 0:
            scales[cta, 0] = scale.value

        # Quantize and store.
        for step in steps:
            for v in T.unroll(vector):
                quantized[v] = scaling.quantize(upcast(values[step, v]), scale, variant.quant_dtype)
            if T.And(rows[step] < height, column < row_vectors):
                for v in T.vectorized(vector):
                    q[offsets[step], v] = quantized[v]
