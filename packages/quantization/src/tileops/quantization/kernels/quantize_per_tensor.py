"""Quantization with one scale for the whole tensor.

Unless the scale is given, a first launch leaves a partial amax for each of its CTAs. Each CTA of the second
launch reduces those for itself. That launch starts at the tensor's end, which is still in L2.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.quantization.kernels import scaling
from tileops.quantization.kernels.call_spec import QuantizeFwdInterface, ScaledCall
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.host import VECTOR_BYTES, dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import larger, upcast
from tileops.tiles.reduce import MAX_OR_NAN, cta_reduce

_LOADS_PER_THREAD = 4
_THREADS = 256
_TILE_VECTORS = _THREADS * _LOADS_PER_THREAD
_CTAS_PER_SM = 6
_AMAX_THREADS = 1024
_AMAX_TILE_VECTORS = _AMAX_THREADS * _LOADS_PER_THREAD


class PerTensorVariant(NamedTuple):
    """What a program is compiled for. A load has ``vector`` elements."""

    dtype: str
    quant_dtype: str
    vector: int
    fixed_scale: bool
    pdl: bool


class QuantizePerTensorKernel(Kernel, QuantizeFwdInterface):
    """The schedule for any number of elements."""

    replayable = True

    def __init__(self, variant: PerTensorVariant) -> None:
        self.kernel = quantize_per_tensor(variant)
        self._partial_amax = partial_amax(variant.dtype, variant.vector, variant.pdl)
        self._variant = variant

    @classmethod
    def refusal(cls, call: ScaledCall) -> str | None:
        return None if call.per == "tensor" else f"has no scale per {call.per}"

    @classmethod
    def variant_for(cls, call: ScaledCall) -> PerTensorVariant:
        return PerTensorVariant(
            dtype=dtype_name(call.dtype),
            quant_dtype=dtype_name(call.code_dtype),
            vector=VECTOR_BYTES // call.dtype.itemsize if call.whole_vectors else 1,
            fixed_scale=call.fixed,
            pdl=call.arch >= 90,
        )

    def forward(self, x: Tensor, fixed_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        vectors = x.numel() // self._variant.vector
        q = x.new_empty(x.shape, dtype=getattr(torch, self._variant.quant_dtype))
        scale = x.new_empty((), dtype=torch.float32)
        partials = fixed_scale
        if partials is None:  # At most one for each thread of the second launch.
            partials = x.new_empty(min(vectors // _AMAX_TILE_VECTORS + 1, _THREADS), dtype=torch.float32)
            self._partial_amax.on(x)(x, partials, vectors, len(partials))
        ctas = max(1, ceil_div(vectors, _TILE_VECTORS))  # An empty tensor has a scale too.
        self.kernel.on(x)(x, partials, q, scale, vectors, partials.numel(), ctas)
        return q, scale


@program(EXPLICIT_PASSES, by_address=True)
def partial_amax(dtype: str, vector: int, pdl: bool) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(x: T.ptr, partials: T.ptr, vectors: T.int64, ctas: T.int32):  # type: ignore[no-untyped-def]
        _amax_schedule(vectors_at(x, vector, dtype), vectors_at(partials, 1, "float32"), vectors, ctas, pdl)

    return main


@program(EXPLICIT_PASSES, by_address=True)
def quantize_per_tensor(variant: PerTensorVariant) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        x: T.ptr, partials: T.ptr, q: T.ptr, scale: T.ptr,
        vectors: T.int64, partial_count: T.int32, ctas: T.int32,
    ):
        _quantize_schedule(
            variant,
            x=vectors_at(x, variant.vector, variant.dtype),
            q=vectors_at(q, variant.vector, "uint8"),
            partials=vectors_at(partials, 1, "float32"),
            scale_out=vectors_at(scale, 1, "float32"),
            vectors=vectors,
            partial_count=partial_count,
            ctas=ctas,
        )
    # fmt: on

    return main


@macro
def _load(x: Buffer, values: Buffer, start: Expr, threads: int, vectors: Expr) -> None:
    """Load this thread's vectors of a tile. Past the end it repeats the last vector."""
    for step in T.unroll(_LOADS_PER_THREAD):
        offset = pin(T.min(start + step * threads, vectors - 1))
        for v in T.vectorized(values.shape[1]):
            values[step, v] = x[offset, v]


@macro
def _amax_schedule(x: Buffer, partials: Buffer, vectors: Expr, ctas: Expr, pdl: bool) -> None:
    vector = int(x.shape[1])
    steps = tuple(range(_LOADS_PER_THREAD))
    with T.Kernel(ctas, threads=_AMAX_THREADS, name="find_peaks", prelude=scaling.PRELUDE) as cta:
        T.annotate_min_blocks_per_sm(2 if x.dtype.bytes == 2 else 1)
        values = T.alloc_local((_LOADS_PER_THREAD, vector), x.dtype)
        amax = T.alloc_local((1,), "float32")
        thread = T.get_thread_binding()
        tiles = pin(T.cast(ceil_div(vectors, _AMAX_TILE_VECTORS), "int32"))
        amax[0] = 0
        wait_for_previous(pdl)

        # A grid-stride loop over the tiles.
        for iteration in T.unroll(pin(T.truncdiv(tiles - cta + ctas - 1, ctas)), unroll_factor=1):
            start = pin(T.cast(iteration * ctas + cta, "int64") * _AMAX_TILE_VECTORS + thread)
            _load(x, values, start, _AMAX_THREADS, vectors)
            loaded = [values[step, v] for step in steps for v in tuple(range(vector))]
            amax[0] = larger(amax[0], scaling.thread_amax(loaded))

        # Reduce over the CTA.
        amax[0] = cta_reduce(amax[0], MAX_OR_NAN, _AMAX_THREADS)
        if thread == 0:
            partials[cta, 0] = amax[0]


@macro
def _quantize_schedule(
    variant: PerTensorVariant,
    x: Buffer,
    q: Buffer,
    partials: Buffer,
    scale_out: Buffer,
    vectors: Expr,
    partial_count: Expr,
    ctas: Expr,
) -> None:
    """With a fixed scale, ``partials`` holds that scale."""
    vector = variant.vector
    with T.Kernel(ctas, threads=_THREADS, name="quantize_tensor", prelude=scaling.PRELUDE) as cta:
        T.annotate_min_blocks_per_sm(_CTAS_PER_SM)
        values = T.alloc_local((_LOADS_PER_THREAD, vector), variant.dtype)
        quantized = T.alloc_local((vector,), "uint8")
        thread = T.get_thread_binding()
        start = pin(T.cast(ctas - 1 - cta, "int64") * _TILE_VECTORS + thread)
        wait_for_previous(variant.pdl)

        # Issue the loads, and reduce the scale while they are in flight.
        partial = pin(partials[T.min(thread, partial_count - 1), 0])
        if vectors > 0:
            _load(x, values, start, _THREADS, vectors)
        scale = _tensor_scale(variant, partial)
        if start == 0:
            scale_out[0, 0] = scale.value

        # Quantize and store.
        for step in T.unroll(_LOADS_PER_THREAD):
            for v in T.unroll(vector):
                quantized[v] = scaling.quantize(
                    upcast(values[step, v]), scale, variant.quant_dtype, may_overflow=variant.fixed_scale
                )
            if start + step * _THREADS < vectors:
                for v in T.vectorized(vector):
                    q[start + step * _THREADS, v] = quantized[v]


def _tensor_scale(variant: PerTensorVariant, partial: Expr) -> scaling.Scale:
    if variant.fixed_scale:
        return scaling.prepare_scale(partial)
    amax = cta_reduce(partial, MAX_OR_NAN, _THREADS)
    return scaling.prepare_scale(scaling.scale_from_amax(amax, variant.quant_dtype))
