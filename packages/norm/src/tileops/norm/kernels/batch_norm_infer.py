"""Batch norm on running statistics: a thread takes 16-byte vectors of the whole tensor, whatever its planes.

A vector lies in one plane, or in two, and the thread works out the scale of each. Only where the planes are
smaller than a vector does it do that for every element.
"""

from collections.abc import Callable, Hashable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.norm.kernels.call_spec import BatchNormInferFwdInterface, ChannelNormCall
from tileops.tiles import T, macro, pin
from tileops.tiles.host import VECTOR_BYTES, dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import divider, quotient, wide

_THREADS = 256


class Variant(NamedTuple):
    """The facts of a call that a program is compiled for.

    Attributes:
        tiny: Whether a plane is smaller than a vector.
        index_type: The dtype of positions.
    """

    dtype: str
    param_dtype: str
    weight: bool
    bias: bool
    vector: int
    tiny: bool
    index_type: str
    overlap: bool


class BatchNormInferKernel(Kernel, BatchNormInferFwdInterface):
    """The schedule for any shape."""

    replayable = True

    def __init__(self, variant: Variant, eps: float) -> None:
        self.kernel = batch_norm_infer(variant)
        self._eps = eps

    @classmethod
    def entry_for(cls, call: ChannelNormCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        dtypes, vector = (
            (dtype_name(call.dtype), dtype_name(call.param_dtype)),
            VECTOR_BYTES // call.dtype.itemsize,
        )
        index = "int32" if max(call.batch * call.plane, vector) * call.channels < 2**31 - 2**20 else "int64"
        variant = Variant(
            *dtypes, call.weight, call.bias, vector, call.plane < vector, index, call.arch >= 90
        )
        return (variant, call.eps), partial(cls, variant, call.eps)

    def forward(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        y, mean, rstd = x.new_empty(x.shape), *(x.new_empty(x.shape[1], dtype=torch.float32) for _ in "mr")
        sizes = x.numel(), *divider(max(prod(x.shape[2:]), 1)), *divider(x.shape[1])
        self.kernel.on(x)(x, y, running_mean, running_var, weight, bias, mean, rstd, *sizes, self._eps)
        return y, mean, rstd


@program(EXPLICIT_PASSES, by_address=True)
def batch_norm_infer(variant: Variant) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        x: T.ptr, y: T.ptr, running_mean: T.ptr, running_var: T.ptr, weight: T.ptr, bias: T.ptr,
        mean: T.ptr, rstd: T.ptr, count: T.int64,
        plane: T.int64, plane_factor: T.int64, plane_shift: T.int64,
        channels: T.int64, channels_factor: T.int64, channels_shift: T.int64, eps: T.float32,
    ):
        _schedule(
            variant,
            [vectors_at(address, variant.vector, variant.dtype) for address in (x, y)],
            [vectors_at(at, 1, variant.param_dtype) for at in (running_mean, running_var, weight, bias)],
            [vectors_at(address, 1, "float32") for address in (mean, rstd)],
            (count, (plane, plane_factor, plane_shift), (channels, channels_factor, channels_shift)),
            eps,
        )
    # fmt: on

    return main


def _affine(variant: Variant, params: Any, channels: Any, eps: Any, plane: Any) -> list[Any]:
    """Return the mean, the scale and the bias of the plane with that number."""
    channel = pin(plane - quotient(plane, channels) * T.cast(channels[0], variant.index_type))
    mean, variance, weight, bias = (wide(param[channel, 0]) for param in params)
    scale = T.rsqrt(variance + eps) * weight if variant.weight else T.rsqrt(variance + eps)
    return [pin(value) for value in (mean, scale, bias if variant.bias else T.float32(0))]


@macro
def _schedule(variant: Variant, data: Any, params: Any, reported: Any, sizes: Any, eps: Any) -> None:
    (x, y), (total, plane, channels), vector = data, sizes, variant.vector
    affine_of, lanes = partial(_affine, variant, params, channels, eps), tuple(range(vector))
    blocks = T.cast(T.ceildiv(T.max(T.ceildiv(total, vector), channels[0]), _THREADS), "int32")
    with T.Kernel(blocks, threads=_THREADS, name="batch_norm_infer") as block:
        held, count = T.alloc_local((vector,), variant.dtype), T.cast(total, variant.index_type)
        place = pin(T.cast(block, variant.index_type) * _THREADS + T.get_thread_binding())
        wait_for_previous(variant.overlap)
        if place * vector < count:
            whole, first = (place + 1) * vector <= count, quotient(pin(place * vector), plane)
            left = pin((first + 1) * T.cast(plane[0], variant.index_type) - place * vector)
            if whole:
                for v in T.vectorized(vector):
                    held[v] = x[place, v]
            else:
                for v in T.unroll(vector):
                    held[v] = x[place, T.min(v, count - 1 - place * vector)]
            if variant.tiny:
                affines = [affine_of(quotient(pin(place * vector + v), plane)) for v in lanes]
            else:
                pairs = list(zip(affine_of(first), affine_of(pin(first + 1)), strict=True))
                affines = [[T.Select(left > v, *pair) for pair in pairs] for v in lanes]
            for v in lanes:
                held[v] = T.cast(
                    (wide(held[v]) - affines[v][0]) * affines[v][1] + affines[v][2], variant.dtype
                )
            if whole:
                for v in T.vectorized(vector):
                    y[place, v] = held[v]
            else:
                for v in T.unroll(vector):
                    if place * vector + v < count:
                        y[place, v] = held[v]
        if place < channels[0]:
            reported[0][place, 0] = wide(params[0][place, 0])
            reported[1][place, 0] = T.rsqrt(wide(params[1][place, 0]) + eps)
