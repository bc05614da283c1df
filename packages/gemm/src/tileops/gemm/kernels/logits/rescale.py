"""A gradient times a float32 factor that lies on the device, in place. A thread takes one vector."""

from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.gemm.kernels.call_spec import RescaleBwdInterface, RescaleCall
from tileops.tiles import T, ceil_div, macro, pin
from tileops.tiles.arguments import Int64, Pointer, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import upcast

_THREADS = 256
_VECTOR = 8


class _Arguments(NamedTuple):
    factor: Pointer
    grad: Pointer
    vectors: Int64


class RescaleKernel(Kernel, RescaleBwdInterface):
    """The schedule for every size."""

    replayable = True

    def __init__(self, variant: tuple[str, int]) -> None:
        self.kernel = rescale(*variant)
        self._vector = variant[1]

    @classmethod
    def variant_for(cls, call: RescaleCall) -> tuple[str, int]:
        return dtype_name(call.dtype), 1 if call.width % _VECTOR else _VECTOR

    def forward(self, factor: Tensor, grad: Tensor) -> None:
        self.kernel.on(grad)(factor, grad, grad.numel() // self._vector)


@program(EXPLICIT_PASSES, by_address=True)
def rescale(dtype: str, vector: int) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(dtype, vector, args))


@macro
def _schedule(dtype: str, vector: int, args: _Arguments) -> None:
    factor = vectors_at(args.factor, 1, "float32")
    grad = vectors_at(args.grad, vector, dtype)
    with T.Kernel(T.cast(ceil_div(args.vectors, _THREADS), "int32"), threads=_THREADS, name="rescale") as cta:
        values = T.alloc_local((vector,), dtype)
        index = pin(T.cast(cta, "int64") * _THREADS + T.get_thread_binding())
        scale = pin(factor[0, 0])
        if index < args.vectors:
            for v in T.vectorized(vector):
                values[v] = grad[index, v]
            for v in T.unroll(vector):
                values[v] = T.cast(upcast(values[v]) * scale, dtype)
            for v in T.vectorized(vector):
                grad[index, v] = values[v]
