"""Batch norm on running statistics, as an elementwise kernel over 16-byte vectors of the flattened tensor.

A vector lies in one plane or in two, and its thread works out the scale of both. Only where the planes are
smaller than a vector does it do that for every element.
"""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.norm.kernels.call_spec import BatchNormInferFwdInterface, ChannelNormCall
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.host import VECTOR_BYTES, dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import fast_divide, fast_divisor, upcast

_THREADS = 256
_INT32_INDEX_LIMIT = 2**31 - 2**20  # With room for the threads past the end.


class BatchNormInferVariant(NamedTuple):
    """What the kernel is compiled for; see `ChannelNormCall`.

    Attributes:
        tiny_planes: Whether a plane is smaller than a vector.
        pdl: Whether it uses programmatic dependent launch.
    """

    dtype: str
    param_dtype: str
    weight: bool
    bias: bool
    vector: int
    tiny_planes: bool
    index_dtype: str
    pdl: bool


class BatchNormInferKernel(Kernel, BatchNormInferFwdInterface):
    """The kernel for any shape."""

    replayable = True

    def __init__(self, variant: BatchNormInferVariant, eps: float) -> None:
        self.kernel = batch_norm_infer(variant)
        self._eps = eps

    @classmethod
    def variant_for(cls, call: ChannelNormCall) -> BatchNormInferVariant:
        vector = VECTOR_BYTES // call.dtype.itemsize
        largest_index = max(call.batch * call.plane, vector) * call.channels
        return BatchNormInferVariant(
            dtype=dtype_name(call.dtype),
            param_dtype=dtype_name(call.param_dtype),
            weight=call.weight,
            bias=call.bias,
            vector=vector,
            tiny_planes=call.plane < vector,
            index_dtype="int32" if largest_index < _INT32_INDEX_LIMIT else "int64",
            pdl=call.arch >= 90,
        )

    def forward(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        y = x.new_empty(x.shape)
        mean = x.new_empty(x.shape[1], dtype=torch.float32)
        rstd = x.new_empty(x.shape[1], dtype=torch.float32)
        sizes = x.numel(), *fast_divisor(max(prod(x.shape[2:]), 1)), *fast_divisor(x.shape[1])
        self.kernel.on(x)(x, y, running_mean, running_var, weight, bias, mean, rstd, *sizes, self._eps)
        return y, mean, rstd


@dataclass(frozen=True)
class _Params:
    """``plane_size`` and ``channels`` are each a `fast_divisor`."""

    variant: BatchNormInferVariant
    x: Buffer
    y: Buffer
    running_mean: Buffer
    running_var: Buffer
    weight: Buffer
    bias: Buffer
    saved_mean: Buffer
    saved_rstd: Buffer
    numel: Expr
    plane_size: tuple[Expr, Expr, Expr]
    channels: tuple[Expr, Expr, Expr]
    eps: Expr


@program(EXPLICIT_PASSES, by_address=True)
def batch_norm_infer(variant: BatchNormInferVariant) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        x: T.ptr, y: T.ptr, running_mean: T.ptr, running_var: T.ptr, weight: T.ptr, bias: T.ptr,
        mean: T.ptr, rstd: T.ptr, numel: T.int64,
        plane_size: T.int64, plane_multiplier: T.int64, plane_shift: T.int64,
        channels: T.int64, channels_multiplier: T.int64, channels_shift: T.int64, eps: T.float32,
    ):
        _kernel(_Params(
            variant,
            x=vectors_at(x, variant.vector, variant.dtype),
            y=vectors_at(y, variant.vector, variant.dtype),
            running_mean=vectors_at(running_mean, 1, variant.param_dtype),
            running_var=vectors_at(running_var, 1, variant.param_dtype),
            weight=vectors_at(weight, 1, variant.param_dtype),
            bias=vectors_at(bias, 1, variant.param_dtype),
            saved_mean=vectors_at(mean, 1, "float32"),
            saved_rstd=vectors_at(rstd, 1, "float32"),
            numel=numel,
            plane_size=(plane_size, plane_multiplier, plane_shift),
            channels=(channels, channels_multiplier, channels_shift),
            eps=eps,
        ))
    # fmt: on

    return main


@macro
def _kernel(p: _Params) -> None:
    variant = p.variant
    vector = variant.vector
    channels = p.channels[0]
    grid = T.cast(T.ceildiv(T.max(T.ceildiv(p.numel, vector), channels), _THREADS), "int32")
    with T.Kernel(grid, threads=_THREADS, name="batch_norm_infer") as block:
        values = T.alloc_local((vector,), variant.dtype)
        numel = T.cast(p.numel, variant.index_dtype)
        index = pin(T.cast(block, variant.index_dtype) * _THREADS + T.get_thread_binding())
        wait_for_previous(variant.pdl)
        if index * vector < numel:
            # Load a vector. The tensor's last may be partial.
            is_full = (index + 1) * vector <= numel
            plane = fast_divide(pin(index * vector), p.plane_size)
            left_in_plane = pin((plane + 1) * T.cast(p.plane_size[0], variant.index_dtype) - index * vector)
            if is_full:
                for v in T.vectorized(vector):
                    values[v] = p.x[index, v]
            else:
                for v in T.unroll(vector):
                    values[v] = p.x[index, T.min(v, numel - 1 - index * vector)]

            # Normalise and store.
            affines = _affine_of_each_element(p, index, plane, left_in_plane)
            for v in tuple(range(vector)):
                values[v] = T.cast(affines[v].apply(upcast(values[v])), variant.dtype)
            if is_full:
                for v in T.vectorized(vector):
                    p.y[index, v] = values[v]
            else:
                for v in T.unroll(vector):
                    if index * vector + v < numel:
                        p.y[index, v] = values[v]

        # The first threads also store a channel's statistics each, for the backward pass.
        if index < channels:
            p.saved_mean[index, 0] = upcast(p.running_mean[index, 0])
            p.saved_rstd[index, 0] = T.rsqrt(upcast(p.running_var[index, 0]) + p.eps)


class _Affine(NamedTuple):
    mean: Expr
    scale: Expr
    bias: Expr

    def apply(self, x: Expr) -> Expr:
        return (x - self.mean) * self.scale + self.bias


def _affine_of_each_element(p: _Params, index: Expr, plane: Expr, left_in_plane: Expr) -> list[_Affine]:
    """The vector at ``index`` starts in ``plane``, which has ``left_in_plane`` elements from there on."""
    vector = p.variant.vector
    if p.variant.tiny_planes:
        return [_affine_of(p, fast_divide(pin(index * vector + v), p.plane_size)) for v in range(vector)]
    pairs = list(zip(_affine_of(p, plane), _affine_of(p, pin(plane + 1)), strict=True))
    return [_Affine(*[T.Select(left_in_plane > v, *pair) for pair in pairs]) for v in range(vector)]


def _affine_of(p: _Params, plane: Expr) -> _Affine:
    channel = pin(plane - fast_divide(plane, p.channels) * T.cast(p.channels[0], p.variant.index_dtype))
    mean = upcast(p.running_mean[channel, 0])
    rstd = T.rsqrt(upcast(p.running_var[channel, 0]) + p.eps)
    scale = rstd * upcast(p.weight[channel, 0]) if p.variant.weight else rstd
    bias = upcast(p.bias[channel, 0]) if p.variant.bias else T.float32(0)
    return _Affine(pin(mean), pin(scale), pin(bias))
