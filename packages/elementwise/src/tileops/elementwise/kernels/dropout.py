"""Dropout that stores no mask: the backward pass draws the same bits again.

A thread takes eight consecutive elements. One Philox4x32-10 call, keyed by the seed and counted by the
thread's index, gives each of them 16 random bits. No size is compiled in.
"""

from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.elementwise.kernels.call_spec import DropoutCall, DropoutFwdInterface
from tileops.tiles import Expr, T, ceil_div, philox, pin
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import upcast

_THREADS = 256
_VECTOR = philox.DRAWS


class DropoutKernel(Kernel, DropoutFwdInterface):
    """The kernel for any shape."""

    replayable = True

    def __init__(self, dtype: torch.dtype, p: float, pdl: bool) -> None:
        self.kernel = dropout(dtype_name(dtype), pdl)
        self._threshold, self._scale = philox.threshold_and_scale(p)

    @classmethod
    def pdl_for(cls, call: DropoutCall) -> bool:
        return call.arch >= 90

    def forward(self, x: Tensor, seed: Tensor) -> Tensor:
        y = x.new_empty(x.shape)
        self.kernel.on(x)(x, y, seed, x.numel(), self._threshold, self._scale)
        return y


@program(EXPLICIT_PASSES, by_address=True)
def dropout(dtype: str, pdl: bool) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        source: T.ptr, result: T.ptr, seed: T.ptr, numel: T.int64, threshold: T.int32, scale: T.float32,
    ):
        x = vectors_at(source, _VECTOR, dtype)
        y = vectors_at(result, _VECTOR, dtype)
        seeds = vectors_at(seed, 1, "int64")
        grid = T.cast(ceil_div(numel, _THREADS * _VECTOR), "int32")
        with T.Kernel(grid, threads=_THREADS, name="dropout") as cta:
            values = T.alloc_local((_VECTOR,), dtype)
            index = pin(T.cast(cta, "int64") * _THREADS + T.get_thread_binding())
            left = pin(T.cast(T.min(numel - index * _VECTOR, _VECTOR), "int32"))
            wait_for_previous(pdl)  # Wait for the kernel that draws the seed.

            # Load. The last vector may be partial.
            if left == _VECTOR:
                for v in T.vectorized(_VECTOR):
                    values[v] = x[index, v]
            else:
                for v in T.unroll(_VECTOR):
                    values[v] = T.if_then_else(v < left, x[index, v], T.cast(0, dtype))

            # Multiply by the mask, so that a NaN stays one, as in torch.
            draws = _draws(index, pin(seeds[0, 0]))
            for v in tuple(range(_VECTOR)):
                factor = T.Select(T.cast(draws[v], "int32") >= threshold, scale, T.float32(0))
                values[v] = T.cast(upcast(values[v]) * factor, dtype)

            # Store.
            if left == _VECTOR:
                for v in T.vectorized(_VECTOR):
                    y[index, v] = values[v]
            else:
                for v in T.unroll(_VECTOR):
                    if v < left:
                        y[index, v] = values[v]
    # fmt: on

    return main


def _draws(counter: Expr, seed: Expr) -> list[Expr]:
    zero = T.uint32(0)
    return philox.halves(philox.words([*philox.split(counter), zero, zero], philox.split(seed)))
