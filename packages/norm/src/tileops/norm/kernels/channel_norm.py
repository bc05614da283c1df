"""Group, instance and batch norm: a cluster reads a set into shared memory, and writes it out normalised.

Each thread sums squares about the first value that it meets, so a mean far above the spread cancels nothing.
The threads' variances are then merged, and then the blocks'.
"""

from collections.abc import Callable, Hashable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.norm.kernels import planes
from tileops.norm.kernels.call_spec import (
    BatchNormTrainFwdInterface,
    ChannelNormCall,
    GroupNormFwdInterface,
)
from tileops.norm.kernels.planes import DEPTH, PlaneConfig
from tileops.norm.kernels.row_values import recentre
from tileops.tiles import T, cluster, macro, pin, rows
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import wide


class Variant(NamedTuple):
    """The facts of a call that a program is compiled for.

    Attributes:
        reports: Whether a set is one channel, whose statistics are returned.
    """

    dtype: str
    param_dtype: str
    weight: bool
    bias: bool
    running: bool
    reports: bool
    overlap: bool


class _ChannelNormKernel(Kernel):
    replayable = True

    def __init__(
        self, variant: Variant, config: PlaneConfig, groups: int | None, momentum: float, eps: float
    ) -> None:
        self.init_config(config)
        self.kernel = channel_norm(variant, config)
        self._groups, self._scalars = groups, (momentum, eps)

    @classmethod
    def entry_for(cls, call: ChannelNormCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        dtypes = dtype_name(call.dtype), dtype_name(call.param_dtype)
        variant = Variant(*dtypes, call.weight, call.bias, call.running, call.groups is None, call.arch >= 90)
        identity = (
            variant,
            config or planes.config_for(call, tensors_kept=1),
            call.groups,
            call.momentum,
            call.eps,
        )
        return identity, partial(cls, *identity)

    def _launch(self, x: Tensor, *others: Tensor | None) -> Tensor:
        y = x.new_empty(x.shape)
        geometry = planes.geometry_of(x.shape, prod(x.shape[2:]) // self.config.vector, self._groups)
        self.kernel.on(x)(x, y, *others, *geometry, *self._scalars)
        return y


class GroupNormKernel(_ChannelNormKernel, GroupNormFwdInterface):
    """The schedule on groups of channels."""

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return self._launch(x, weight, bias, None, None, None, None)


class BatchNormTrainKernel(_ChannelNormKernel, BatchNormTrainFwdInterface):
    """The schedule on channels."""

    def forward(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        mean, rstd = (x.new_empty(x.shape[1], dtype=torch.float32) for _ in "mr")
        return self._launch(x, weight, bias, running_mean, running_var, mean, rstd), mean, rstd


@program(EXPLICIT_PASSES, by_address=True)
def channel_norm(variant: Variant, config: PlaneConfig) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        x: T.ptr,
        y: T.ptr,
        weight: T.ptr,
        bias: T.ptr,
        running_mean: T.ptr,
        running_var: T.ptr,
        mean: T.ptr,
        rstd: T.ptr,
        sets: T.int32,
        set_stride: T.int64,
        count: T.int32,
        plane_stride: T.int64,
        groups: T.int32,
        plane: T.int32,
        plane_factor: T.int64,
        plane_shift: T.int32,
        momentum: T.float32,
        eps: T.float32,
    ):
        _schedule(
            variant,
            config,
            tuple([vectors_at(address, config.vector, variant.dtype) for address in (x, y)]),
            tuple(
                [
                    T.make_tensor(a, (2**31 - 1,), variant.param_dtype)
                    for a in (weight, bias, running_mean, running_var)
                ]
            ),
            tuple([T.make_tensor(address, (sets,), "float32") for address in (mean, rstd)]),
            (sets, set_stride, count, plane_stride, groups, plane, plane_factor, plane_shift),
            (momentum, eps),
        )

    return main


@macro
def _schedule(
    variant: Variant, config: PlaneConfig, data: Any, params: Any, reported: Any, geometry: Any, scalars: Any
) -> None:
    (x, y), (running_mean, running_var), (momentum, eps) = data, params[2:], scalars
    meets = config.split > 1
    with T.Kernel(
        geometry[0] * config.split,
        threads=config.threads,
        cluster_dims=config.split if meets else None,
        prelude=cluster.PRELUDE if meets else None,
        name="channel_norm",
    ) as block:
        walk = planes.start_walk(config, geometry, block)
        kept = planes.keeper(config, variant.dtype)
        values = T.alloc_local((DEPTH, config.vector), variant.dtype)
        mean, variance = (T.alloc_local((1,), "float32") for _ in "mv")
        size = pin(wide(walk.vectors) * config.vector)
        wait_for_previous(variant.overlap)
        planes.fetch(walk, x, kept)
        _measure(walk, x, kept, values, T.max(size, 1), mean, variance)
        scale = pin(T.rsqrt(variance[0] + eps))
        if variant.reports and walk.rank == 0 and T.get_thread_binding() == 0:
            _put(reported[0], walk.index, mean[0])
            _put(reported[1], walk.index, scale)
            if variant.running and size > 0:
                for running, latest in (
                    (running_mean, mean[0]),
                    (running_var, variance[0] * size / (size - 1)),
                ):
                    _put(running, walk.index, wide(running[walk.index]) * (1 - momentum) + latest * momentum)
        first = pin(
            T.truncmod(walk.index, walk.geometry.groups) * (1 if variant.reports else walk.geometry.planes)
        )
        affine = T.alloc_local((2,), "float32")
        if variant.reports:  # The set is one channel.
            _read_affine(variant, params, first, scale, affine)
        for back in T.serial(walk.turns):
            turn = pin(walk.turns - 1 - back)
            planes.read(walk, x, kept, turn, values)
            for step in T.unroll(DEPTH):
                if walk.number(turn, step) < walk.vectors:
                    plane, place = planes.locate(walk, turn, step)
                    if not variant.reports:
                        _read_affine(variant, params, first + plane, scale, affine)
                    for v in T.unroll(config.vector):
                        result = (wide(values[step, v]) - mean[0]) * affine[0] + affine[1]
                        values[step, v] = T.cast(result, variant.dtype)
                    for v in T.vectorized(config.vector):
                        y[place, v] = values[step, v]
        if meets:
            planes.leave()


@macro
def _read_affine(variant: Variant, params: Any, channel: Any, scale: Any, affine: Any) -> None:
    affine[0] = scale * wide(params[0][channel]) if variant.weight else scale
    affine[1] = wide(params[1][channel]) if variant.bias else T.float32(0)


@macro
def _put(target: Any, index: Any, value: Any) -> None:
    target[index] = T.cast(value, target.dtype)


@macro
def _measure(walk: planes.Walk, x: Any, kept: Any, values: Any, size: Any, mean: Any, variance: Any) -> None:
    config = walk.config
    origin, spread = (T.alloc_local((n,), "float32") for n in (1, 2))
    seen, shifted = (T.alloc_local((2,), "float32") for _ in "ss")  # Count and sum; sum and squares.
    for cell in (origin, seen, shifted):
        T.clear(cell)
    for back in T.serial(walk.turns):
        turn = pin(walk.turns - 1 - back)
        planes.read(walk, x, kept, turn, values)
        if seen[0] == 0 and walk.number(turn, 0) < walk.vectors:
            origin[0] = wide(values[0, 0])
        for step in T.unroll(DEPTH):
            if walk.number(turn, step) < walk.vectors:
                seen[0] += config.vector
                seen[1] += sum([wide(values[step, v]) for v in tuple(range(config.vector))])
                for v in T.unroll(config.vector):
                    term = wide(values[step, v]) - origin[0]
                    shifted[0] += term
                    shifted[1] += term * term
    count = pin(seen[0])
    drift = pin(shifted[0] / T.max(count, 1))
    rows.all_reduce(seen, config.threads)
    mean[0] = seen[1] / T.max(seen[0], 1)
    apart = pin(origin[0] - mean[0] + drift)
    spread[0] = shifted[1] - shifted[0] * drift + count * apart * apart
    spread[1] = count * apart
    rows.all_reduce(spread, config.threads)
    recentre(mean, spread, spread[1], T.max(seen[0], 1))
    if config.split > 1:
        mine, theirs = (T.alloc_local((3,), "float32") for _ in "mt")
        mine[0] = seen[0]
        mine[1] = mean[0]
        mine[2] = spread[0]
        planes.gather(config, mine, theirs)
        mean[0] = theirs[0] * theirs[1]
        rows.add_across_lanes(mean, config.split)
        mean[0] = mean[0] / size
        offset = pin(theirs[1] - mean[0])
        spread[0] = theirs[2] + theirs[0] * offset * offset
        spread[1] = theirs[0] * offset
        rows.add_across_lanes(spread, config.split)
        recentre(mean, spread, spread[1], size)
    variance[0] = spread[0] / size
