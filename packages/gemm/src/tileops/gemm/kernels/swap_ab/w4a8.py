"""FP8 tokens times an int4 weight, in two launches.

The first upcasts the tokens to 16 bits, which is exact, with a vector for each thread. The second is the
W4A16 GEMM, whose epilogue applies the scales of the tokens and of the outputs.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tileops.core import Kernel, program
from tileops.gemm.kernels.call_spec import GemmW4A8FwdInterface, QuantizedGemmCall
from tileops.gemm.kernels.swap_ab.config import SwapABConfig, SwapABVariant
from tileops.gemm.kernels.swap_ab.kernel import SwapABKernel
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import convert

_THREADS = 256
_VECTOR = 8


class GemmW4A8Kernel(Kernel, GemmW4A8FwdInterface):
    """It allocates the upcast tokens as scratch."""

    supported_archs = (90,)
    replayable = True
    by_bucket = True

    def __init__(self, variant: SwapABVariant, config: SwapABConfig, sm_count: int) -> None:
        self.init_config(config)
        self._gemm = SwapABKernel(variant, config, sm_count)
        self._upcast = upcast_fp8(variant.dtype)

    @classmethod
    def candidates(cls, call: QuantizedGemmCall) -> Sequence[SwapABConfig]:
        return SwapABKernel.candidates(call)

    @classmethod
    def variant_for(cls, call: QuantizedGemmCall) -> SwapABVariant:
        return SwapABKernel.variant_for(call)

    def forward(
        self,
        x: Tensor,
        packed: Tensor,
        factors: Tensor,
        x_scale: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        tokens = x.new_empty(x.shape, dtype=factors.dtype)
        self._upcast.on(x)(x, tokens, x.numel() // _VECTOR)
        return self._gemm.launch(tokens, packed, None, x_scale, factors, bias, weight_scale)


@program(EXPLICIT_PASSES, by_address=True)
def upcast_fp8(dtype: str) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(source: T.ptr, target: T.ptr, vectors: T.int64):  # type: ignore[no-untyped-def]
        _upcast(vectors_at(source, _VECTOR, "float8_e4m3fn"), vectors_at(target, _VECTOR, dtype), vectors)

    return main


@macro
def _upcast(source: Buffer, target: Buffer, vectors: Expr) -> None:
    with T.Kernel(T.cast(ceil_div(vectors, _THREADS), "int32"), threads=_THREADS, name="upcast_fp8") as cta:
        quantized = T.alloc_local((_VECTOR,), source.dtype)
        values = T.alloc_local((_VECTOR,), target.dtype)
        index = pin(T.cast(cta, "int64") * _THREADS + T.get_thread_binding())
        wait_for_previous(True)
        if index < vectors:
            for v in T.vectorized(_VECTOR):
                quantized[v] = source[index, v]
            for v in T.unroll(_VECTOR):
                values[v] = convert(quantized[v], str(target.dtype))
            for v in T.vectorized(_VECTOR):
                target[index, v] = values[v]
