"""Group, instance and batch norm: a cluster caches a group in shared memory, and stores it normalised.

Each thread sums squares about the first value that it loads, so that a mean far above the standard deviation
cancels nothing. The threads' variances are then merged across the CTA, and the CTAs' across the cluster.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.norm.kernels.call_spec import (
    BatchNormTrainFwdInterface,
    ChannelNormCall,
    FusedGroupNormFwdInterface,
    GroupNormFwdInterface,
)
from tileops.norm.kernels.channel import common
from tileops.norm.kernels.channel.common import UNROLL, ChannelNormVariant, ClusterConfig, Group, GroupLayout
from tileops.norm.kernels.mean_correction import correct_mean
from tileops.tiles import Buffer, Expr, T, cluster, macro, pin
from tileops.tiles.activations import activate
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import maths_for, upcast
from tileops.tiles.reduce import SUM, cluster_gather_to_lanes, cta_reduce_array, warp_reduce_array


class _ChannelNormKernel(Kernel):
    replayable = True

    def __init__(
        self,
        variant: ChannelNormVariant,
        config: ClusterConfig,
        groups: int | None,
        momentum: float,
        eps: float,
    ) -> None:
        self.init_config(config)
        self.kernel = channel_norm(variant, config)
        self._groups = groups
        self._momentum = momentum
        self._eps = eps

    @classmethod
    def variant_for(cls, call: ChannelNormCall) -> ChannelNormVariant:
        return ChannelNormVariant.of(call)

    @classmethod
    def config_for(cls, call: ChannelNormCall) -> ClusterConfig:
        return common.cluster_config(call, tensors=1)

    def _launch(self, x: Tensor, *per_channel: Tensor | None) -> Tensor:
        y = x.new_empty(x.shape)
        layout = common.layout_arguments(x.shape, prod(x.shape[2:]) // self.config.vector, self._groups)
        self.kernel.on(x)(x, y, *per_channel, *layout, self._momentum, self._eps)
        return y


class GroupNormKernel(_ChannelNormKernel, GroupNormFwdInterface, FusedGroupNormFwdInterface):
    """The kernel for groups of channels."""

    @classmethod
    def refusal(cls, call: ChannelNormCall) -> str | None:
        return "takes the channels first" if call.channels_last else None

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return self._launch(x, weight, bias, None, None, None, None)


class BatchNormTrainKernel(_ChannelNormKernel, BatchNormTrainFwdInterface):
    """The kernel for channels across the batch."""

    def forward(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        mean = x.new_empty(x.shape[1], dtype=torch.float32)
        rstd = x.new_empty(x.shape[1], dtype=torch.float32)
        return self._launch(x, weight, bias, running_mean, running_var, mean, rstd), mean, rstd


@dataclass(frozen=True)
class _Params:
    variant: ChannelNormVariant
    x: Buffer
    y: Buffer
    weight: Buffer
    bias: Buffer
    running_mean: Buffer
    running_var: Buffer
    saved_mean: Buffer
    saved_rstd: Buffer
    momentum: Expr
    eps: Expr


@program(EXPLICIT_PASSES, by_address=True)
def channel_norm(variant: ChannelNormVariant, config: ClusterConfig) -> Any:
    any_length = (2**31 - 1,)

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        x: T.ptr, y: T.ptr, weight: T.ptr, bias: T.ptr,
        running_mean: T.ptr, running_var: T.ptr, mean: T.ptr, rstd: T.ptr,
        groups: T.int32, group_stride: T.int64, planes: T.int32, plane_stride: T.int64,
        groups_per_sample: T.int32, plane_size: T.int32, plane_multiplier: T.int64, plane_shift: T.int32,
        momentum: T.float32, eps: T.float32,
    ):
        params = _Params(
            variant,
            x=vectors_at(x, config.vector, variant.dtype),
            y=vectors_at(y, config.vector, variant.dtype),
            weight=T.make_tensor(weight, any_length, variant.param_dtype),
            bias=T.make_tensor(bias, any_length, variant.param_dtype),
            running_mean=T.make_tensor(running_mean, any_length, variant.param_dtype),
            running_var=T.make_tensor(running_var, any_length, variant.param_dtype),
            saved_mean=T.make_tensor(mean, (groups,), "float32"),
            saved_rstd=T.make_tensor(rstd, (groups,), "float32"),
            momentum=momentum,
            eps=eps,
        )
        plane = plane_size, plane_multiplier, plane_shift
        layout = GroupLayout(groups, group_stride, planes, plane_stride, groups_per_sample, plane)
        _kernel(params, config, layout)
    # fmt: on

    return main


@macro
def _kernel(p: _Params, config: ClusterConfig, layout: GroupLayout) -> None:
    variant = p.variant
    with T.Kernel(
        layout.groups * config.ctas,
        threads=config.threads,
        cluster_dims=config.ctas if config.ctas > 1 else None,
        prelude=cluster.PRELUDE if config.ctas > 1 else None,
        name="channel_norm",
    ) as block:
        # Prologue: start to fill the cache.
        group = common.group_of(config, layout, block)
        cache = common.alloc_cache(config, variant.dtype)
        values = T.alloc_local((UNROLL, config.vector), variant.dtype)
        mean = T.alloc_local((1,), "float32")
        variance = T.alloc_local((1,), "float32")
        affine = T.alloc_local((2,), "float32")  # A channel's scale and bias.
        size = pin(upcast(group.vectors) * config.vector)
        wait_for_previous(variant.pdl)
        common.fill_cache(group, p.x, cache)

        # First pass: the statistics, which batch norm also stores.
        _statistics(group, p.x, cache, values, T.max(size, 1), mean, variance)
        rstd = pin(T.rsqrt(variance[0] + p.eps))
        if variant.batch_norm and group.rank == 0 and T.get_thread_binding() == 0:
            _store(p.saved_mean, group.index, mean[0])
            _store(p.saved_rstd, group.index, rstd)
            if variant.running and size > 0:
                for running, latest in (
                    (p.running_mean, mean[0]),
                    (p.running_var, variance[0] * size / (size - 1)),
                ):
                    average = upcast(running[group.index]) * (1 - p.momentum) + latest * p.momentum
                    _store(running, group.index, average)

        # Second pass: normalise and store.
        channels_per_group = 1 if variant.batch_norm else layout.planes
        first_channel = pin(T.truncmod(group.index, layout.groups_per_sample) * channels_per_group)
        if variant.batch_norm:
            _load_affine(p, first_channel, rstd, affine)
        for from_end in T.serial(group.iterations):
            iteration = pin(group.iterations - 1 - from_end)
            common.load(group, p.x, cache, iteration, values)
            for step in T.unroll(UNROLL):
                if group.contains(iteration, step):
                    plane, index = group.locate(iteration, step)
                    if not variant.batch_norm:
                        _load_affine(p, first_channel + plane, rstd, affine)
                    for v in T.unroll(config.vector):
                        result = (upcast(values[step, v]) - mean[0]) * affine[0] + affine[1]
                        values[step, v] = T.cast(_activated(variant, result), variant.dtype)
                    for v in T.vectorized(config.vector):
                        p.y[index, v] = values[step, v]
        if config.ctas > 1:
            common.wait_before_exit()


def _activated(variant: ChannelNormVariant, value: Expr) -> Expr:
    return activate("silu", value, maths_for(variant.dtype)) if variant.silu else value


@macro
def _load_affine(p: _Params, channel: Expr, rstd: Expr, affine: Buffer) -> None:
    affine[0] = rstd * upcast(p.weight[channel]) if p.variant.weight else rstd
    affine[1] = upcast(p.bias[channel]) if p.variant.bias else T.float32(0)


@macro
def _store(target: Buffer, index: Expr, value: Expr) -> None:
    target[index] = T.cast(value, target.dtype)


@macro
def _statistics(
    group: Group, x: Buffer, cache: Buffer, values: Buffer, size: Expr, mean: Buffer, variance: Buffer
) -> None:
    """Give every thread the mean and the variance of the group, which has ``size`` elements."""
    config = group.config
    pivot = T.alloc_local((1,), "float32")
    totals = T.alloc_local((2,), "float32")  # The count, and the sum.
    shifted = T.alloc_local((2,), "float32")  # About the pivot: the sum, and the sum of squares.
    moments = T.alloc_local((2,), "float32")  # About the mean: the sum of squares, and the sum.
    for accumulator in (pivot, totals, shifted):
        T.clear(accumulator)

    # This thread's sums. It goes backwards, so that the cached iterations have time to arrive.
    for from_end in T.serial(group.iterations):
        iteration = pin(group.iterations - 1 - from_end)
        common.load(group, x, cache, iteration, values)
        if totals[0] == 0 and group.contains(iteration, 0):
            pivot[0] = upcast(values[0, 0])
        for step in T.unroll(UNROLL):
            if group.contains(iteration, step):
                totals[0] += config.vector
                totals[1] += sum([upcast(values[step, v]) for v in tuple(range(config.vector))])
                for v in T.unroll(config.vector):
                    difference = upcast(values[step, v]) - pivot[0]
                    shifted[0] += difference
                    shifted[1] += difference * difference
    count = pin(totals[0])
    shifted_mean = pin(shifted[0] / T.max(count, 1))

    # Across the CTA: first its mean, and then the threads' moments about that.
    cta_reduce_array(totals, SUM, config.threads)
    mean[0] = totals[1] / T.max(totals[0], 1)
    thread_delta = pin(pivot[0] - mean[0] + shifted_mean)
    moments[0] = shifted[1] - shifted[0] * shifted_mean + count * thread_delta * thread_delta
    moments[1] = count * thread_delta
    cta_reduce_array(moments, SUM, config.threads)
    correct_mean(mean, moments, moments[1], T.max(totals[0], 1))

    # The same across the cluster, with a lane for the count, the mean and the sum of squares of each CTA.
    if config.ctas > 1:
        own = T.alloc_local((3,), "float32")
        gathered = T.alloc_local((3,), "float32")
        own[0] = totals[0]
        own[1] = mean[0]
        own[2] = moments[0]
        cluster_gather_to_lanes(own, gathered, config.ctas)
        mean[0] = gathered[0] * gathered[1]
        warp_reduce_array(mean, SUM, config.ctas)
        mean[0] = mean[0] / size
        cta_delta = pin(gathered[1] - mean[0])
        moments[0] = gathered[2] + gathered[0] * cta_delta * cta_delta
        moments[1] = gathered[0] * cta_delta
        warp_reduce_array(moments, SUM, config.ctas)
        correct_mean(mean, moments, moments[1], size)
    variance[0] = moments[0] / size
