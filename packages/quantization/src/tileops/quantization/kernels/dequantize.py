"""Dequantization from FP8 or int8.

Threads are numbered over the vectors of all rows, and each works out which scale its vectors have.
"""

from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.quantization.kernels import scaling
from tileops.quantization.kernels.call_spec import GROUP, DequantizeFwdInterface, ScaledCall
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.host import VECTOR_BYTES, dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import fast_divide, fast_divisor, upcast

_THREADS = 128
_LOADS_PER_THREAD = 4
_TILE_VECTORS = _THREADS * _LOADS_PER_THREAD

_FastDivisor = tuple[Expr, Expr, Expr]


class DequantizeVariant(NamedTuple):
    """What a program is compiled for. A store has ``vector`` elements."""

    dtype: str
    quant_dtype: str
    scale_dtype: str
    per: str
    width: int
    vector: int
    pdl: bool


class DequantizeKernel(Kernel, DequantizeFwdInterface):
    """The schedule for every granularity of scales."""

    replayable = True

    def __init__(self, variant: DequantizeVariant) -> None:
        self.kernel = dequantize(variant)
        self._variant = variant

    @classmethod
    def variant_for(cls, call: ScaledCall) -> DequantizeVariant:
        return DequantizeVariant(
            dtype=dtype_name(call.dtype),
            quant_dtype=dtype_name(call.code_dtype),
            scale_dtype=dtype_name(call.scale_dtype),
            per=call.per,
            width=call.width,
            vector=gcd(call.width, VECTOR_BYTES // call.dtype.itemsize),
            pdl=call.arch >= 90,
        )

    def forward(self, q: Tensor, scale: Tensor) -> Tensor:
        x = q.new_empty(q.shape, dtype=getattr(torch, self._variant.dtype))
        self.kernel.on(q)(q, scale, x, q.numel() // self._variant.vector, *fast_divisor(q.shape[-2]))
        return x


@program(EXPLICIT_PASSES, by_address=True)
def dequantize(variant: DequantizeVariant) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        q: T.ptr, scales: T.ptr, x: T.ptr, vectors: T.int64, height: T.int32, magic: T.int64, shift: T.int32
    ):
        _schedule(
            variant,
            q=vectors_at(q, variant.vector, "uint8"),
            x=vectors_at(x, variant.vector, variant.dtype),
            scales=vectors_at(scales, 1, variant.scale_dtype),
            vectors=vectors,
            by_height=(height, magic, shift),
        )

    return main


@macro
def _schedule(
    variant: DequantizeVariant, q: Buffer, x: Buffer, scales: Buffer, vectors: Expr, by_height: _FastDivisor
) -> None:
    vector = variant.vector
    steps = tuple(range(_LOADS_PER_THREAD))
    ctas = T.cast(T.ceildiv(vectors, _TILE_VECTORS), "int32")
    with T.Kernel(ctas, threads=_THREADS, name="dequantize", prelude=scaling.PRELUDE) as cta:
        quantized = T.alloc_local((_LOADS_PER_THREAD, vector), "uint8")
        result = T.alloc_local((vector,), variant.dtype)
        start = pin(T.cast(cta, "int64") * _TILE_VECTORS + T.get_thread_binding())
        # Past the end a thread stores the last vector again, so that no load is under a branch.
        offsets = [pin(T.min(start + step * _THREADS, vectors - 1)) for step in steps]
        wait_for_previous(variant.pdl)

        # Issue all loads.
        for step in steps:
            for v in T.vectorized(vector):
                quantized[step, v] = q[offsets[step], v]
        scale = [pin(upcast(scales[_scale_index(variant, offset, by_height), 0])) for offset in offsets]

        # Upcast, scale and store.
        for step in steps:
            for v in T.unroll(vector):
                result[v] = T.cast(
                    scaling.to_float(quantized[step, v], variant.quant_dtype) * scale[step], variant.dtype
                )
            for v in T.vectorized(vector):
                x[offsets[step], v] = result[v]


def _scale_index(variant: DequantizeVariant, offset: Expr, by_height: _FastDivisor) -> Expr:
    """Return which scale the vector at ``offset`` has. ``by_height`` divides by a matrix's rows."""
    if variant.per == "tensor":
        return 0
    span = (GROUP if variant.per == "group" else variant.width) // variant.vector
    row_or_group = pin(T.cast(T.cast(offset, "uint64") // span, "int64"))
    if variant.per != "block":
        return row_or_group
    height = by_height[0]
    row = pin(T.cast(row_or_group, "int32"))
    column = pin(T.cast(offset - row_or_group * span, "int32"))
    matrix = fast_divide(row, by_height)
    block_row = matrix * ((height + (GROUP - 1)) // GROUP) + (row - matrix * height) // GROUP
    block_column = column // (GROUP // variant.vector)
    return pin(T.cast(block_row, "int64") * ceil_div(variant.width, GROUP) + block_column)
