"""The gradients of batch norm, in two passes over a channel that a cluster caches in shared memory.

The first sums the gradients of weight and bias, and the second stores that of the input.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.norm.kernels.call_spec import BatchNormBwdInterface, ChannelNormCall
from tileops.norm.kernels.channel import common
from tileops.norm.kernels.channel.common import UNROLL, ChannelNormVariant, ClusterConfig, GroupLayout
from tileops.tiles import Buffer, T, cluster, macro, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import upcast
from tileops.tiles.reduce import SUM, cluster_gather_to_lanes, cta_reduce_array, warp_reduce_array


class BatchNormBwdKernel(Kernel, BatchNormBwdInterface):
    """The kernel for any shape."""

    replayable = True

    def __init__(self, variant: ChannelNormVariant, config: ClusterConfig) -> None:
        self.init_config(config)
        self.kernel = batch_norm_bwd(variant, config)
        self._needs = variant.weight, variant.bias
        self._param_dtype: torch.dtype = getattr(torch, variant.param_dtype)

    @classmethod
    def variant_for(cls, call: ChannelNormCall) -> ChannelNormVariant:
        return ChannelNormVariant.of(call)

    @classmethod
    def config_for(cls, call: ChannelNormCall) -> ClusterConfig:
        return common.cluster_config(call, tensors=2)

    def forward(
        self, grad_y: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        grad_x = x.new_empty(x.shape)
        grad_weight, grad_bias = [
            x.new_empty(x.shape[1], dtype=self._param_dtype) if need else None for need in self._needs
        ]
        layout = common.layout_arguments(x.shape, prod(x.shape[2:]) // self.config.vector, None)
        self.kernel.on(x)(grad_y, x, grad_x, mean, rstd, weight, grad_weight, grad_bias, *layout)
        return grad_x, grad_weight, grad_bias


@dataclass(frozen=True)
class _Params:
    variant: ChannelNormVariant
    grad_y: Buffer
    x: Buffer
    grad_x: Buffer
    mean: Buffer
    rstd: Buffer
    weight: Buffer
    grad_weight: Buffer
    grad_bias: Buffer


@program(EXPLICIT_PASSES, by_address=True)
def batch_norm_bwd(variant: ChannelNormVariant, config: ClusterConfig) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        grad_y: T.ptr, x: T.ptr, grad_x: T.ptr, mean: T.ptr, rstd: T.ptr,
        weight: T.ptr, grad_weight: T.ptr, grad_bias: T.ptr,
        groups: T.int32, group_stride: T.int64, planes: T.int32, plane_stride: T.int64,
        groups_per_sample: T.int32, plane_size: T.int32, plane_multiplier: T.int64, plane_shift: T.int32,
    ):
        params = _Params(
            variant,
            grad_y=vectors_at(grad_y, config.vector, variant.dtype),
            x=vectors_at(x, config.vector, variant.dtype),
            grad_x=vectors_at(grad_x, config.vector, variant.dtype),
            mean=T.make_tensor(mean, (groups,), "float32"),
            rstd=T.make_tensor(rstd, (groups,), "float32"),
            weight=T.make_tensor(weight, (groups,), variant.param_dtype),
            grad_weight=T.make_tensor(grad_weight, (groups,), variant.param_dtype),
            grad_bias=T.make_tensor(grad_bias, (groups,), variant.param_dtype),
        )
        plane = plane_size, plane_multiplier, plane_shift
        layout = GroupLayout(groups, group_stride, planes, plane_stride, groups_per_sample, plane)
        _kernel(params, config, layout)
    # fmt: on

    return main


@macro
def _kernel(p: _Params, config: ClusterConfig, layout: GroupLayout) -> None:
    variant = p.variant
    elements = tuple(range(config.vector))
    with T.Kernel(
        layout.groups * config.ctas,
        threads=config.threads,
        cluster_dims=config.ctas if config.ctas > 1 else None,
        prelude=cluster.PRELUDE if config.ctas > 1 else None,
        name="batch_norm_bwd",
    ) as block:
        # Prologue: start to fill the caches.
        channel = common.group_of(config, layout, block)
        grad_cache = common.alloc_cache(config, variant.dtype)
        x_cache = common.alloc_cache(config, variant.dtype)
        grad = T.alloc_local((UNROLL, config.vector), variant.dtype)
        x = T.alloc_local((UNROLL, config.vector), variant.dtype)
        totals = T.alloc_local((2,), "float32")  # The gradients of the weight and of the bias.
        wait_for_previous(variant.pdl)
        mean = pin(p.mean[channel.index])
        rstd = pin(p.rstd[channel.index])
        T.clear(totals)
        common.fill_cache(channel, p.grad_y, grad_cache)
        common.fill_cache(channel, p.x, x_cache)

        # First pass: the totals. It goes backwards, so that the cached iterations have time to arrive.
        for from_end in T.serial(channel.iterations):
            iteration = pin(channel.iterations - 1 - from_end)
            common.load(channel, p.grad_y, grad_cache, iteration, grad)
            common.load(channel, p.x, x_cache, iteration, x)
            for step in T.unroll(UNROLL):
                if channel.contains(iteration, step):
                    grads = [upcast(grad[step, v]) for v in elements]
                    totals[0] += sum([grads[v] * (upcast(x[step, v]) - mean) for v in elements]) * rstd
                    totals[1] += sum(grads)
        cta_reduce_array(totals, SUM, config.threads)
        if config.ctas > 1:
            cluster_gather_to_lanes(totals, totals, config.ctas)
            warp_reduce_array(totals, SUM, config.ctas)
        if channel.rank == 0 and T.get_thread_binding() == 0:
            if variant.weight:
                p.grad_weight[channel.index] = T.cast(totals[0], variant.param_dtype)
            if variant.bias:
                p.grad_bias[channel.index] = T.cast(totals[1], variant.param_dtype)

        # Second pass: the gradient of x.
        size = upcast(channel.vectors) * config.vector
        mean_grad_x_hat = pin(totals[0] / size)
        mean_grad = pin(totals[1] / size)
        scale = pin(rstd * upcast(p.weight[channel.index]) if variant.weight else rstd)
        for from_end in T.serial(channel.iterations):
            iteration = pin(channel.iterations - 1 - from_end)
            common.load(channel, p.grad_y, grad_cache, iteration, grad)
            if not variant.running:
                common.load(channel, p.x, x_cache, iteration, x)
            for step in T.unroll(UNROLL):
                if channel.contains(iteration, step):
                    _, index = channel.locate(iteration, step)
                    for v in T.unroll(config.vector):
                        if variant.running:  # These do not depend on the batch, so they pass no gradient.
                            via_statistics = 0
                        else:
                            via_statistics = mean_grad + (upcast(x[step, v]) - mean) * rstd * mean_grad_x_hat
                        grad[step, v] = T.cast(
                            (upcast(grad[step, v]) - via_statistics) * scale, variant.dtype
                        )
                    for v in T.vectorized(config.vector):
                        p.grad_x[index, v] = grad[step, v]
        if config.ctas > 1:
            common.wait_before_exit()
