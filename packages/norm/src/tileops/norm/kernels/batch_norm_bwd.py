"""The gradients of batch norm: a cluster reads a channel and its gradient into shared memory, sums them, and
writes the gradient of the input from there."""

from collections.abc import Callable, Hashable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.norm.kernels import planes
from tileops.norm.kernels.call_spec import BatchNormBwdInterface, ChannelNormCall
from tileops.norm.kernels.planes import DEPTH, PlaneConfig
from tileops.tiles import T, cluster, macro, pin, rows
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import wide


class Variant(NamedTuple):
    """The facts of a call that a program is compiled for; see `ChannelNormCall`."""

    dtype: str
    param_dtype: str
    weight: bool
    bias: bool
    running: bool
    overlap: bool


class BatchNormBwdKernel(Kernel, BatchNormBwdInterface):
    """The schedule on channels."""

    replayable = True

    def __init__(self, variant: Variant, config: PlaneConfig) -> None:
        self.init_config(config)
        self.kernel = batch_norm_bwd(variant, config)
        self._wanted = variant.weight, variant.bias
        self._param_dtype: torch.dtype = getattr(torch, variant.param_dtype)

    @classmethod
    def entry_for(cls, call: ChannelNormCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        variant = Variant(
            dtype_name(call.dtype),
            dtype_name(call.param_dtype),
            call.weight,
            call.bias,
            call.running,
            call.arch >= 90,
        )
        identity = variant, config or planes.config_for(call, tensors_kept=2)
        return identity, partial(cls, *identity)

    def forward(
        self, grad_y: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        grad_x = x.new_empty(x.shape)
        totals = [x.new_empty(x.shape[1], dtype=self._param_dtype) if w else None for w in self._wanted]
        geometry = planes.geometry_of(x.shape, prod(x.shape[2:]) // self.config.vector, None)
        self.kernel.on(x)(grad_y, x, grad_x, mean, rstd, weight, *totals, *geometry)
        return grad_x, totals[0], totals[1]


@program(EXPLICIT_PASSES, by_address=True)
def batch_norm_bwd(variant: Variant, config: PlaneConfig) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        grad_y: T.ptr,
        x: T.ptr,
        grad_x: T.ptr,
        mean: T.ptr,
        rstd: T.ptr,
        weight: T.ptr,
        grad_weight: T.ptr,
        grad_bias: T.ptr,
        sets: T.int32,
        set_stride: T.int64,
        count: T.int32,
        plane_stride: T.int64,
        groups: T.int32,
        plane: T.int32,
        plane_factor: T.int64,
        plane_shift: T.int32,
    ):
        _schedule(
            variant,
            config,
            tuple([vectors_at(address, config.vector, variant.dtype) for address in (grad_y, x, grad_x)]),
            tuple([T.make_tensor(address, (sets,), "float32") for address in (mean, rstd)]),
            tuple([T.make_tensor(a, (sets,), variant.param_dtype) for a in (weight, grad_weight, grad_bias)]),
            (sets, set_stride, count, plane_stride, groups, plane, plane_factor, plane_shift),
        )

    return main


@macro
def _schedule(
    variant: Variant, config: PlaneConfig, data: Any, statistics: Any, params: Any, geometry: Any
) -> None:
    (grad_y, x, grad_x), (weight, grad_weight, grad_bias) = data, params
    with T.Kernel(
        geometry[0] * config.split,
        threads=config.threads,
        cluster_dims=config.split if config.split > 1 else None,
        prelude=cluster.PRELUDE if config.split > 1 else None,
        name="batch_norm_bwd",
    ) as block:
        walk = planes.start_walk(config, geometry, block)
        kept_g, kept_x = (planes.keeper(config, variant.dtype) for _ in "gx")
        g, values = (T.alloc_local((DEPTH, config.vector), variant.dtype) for _ in "gx")
        sums = T.alloc_local((2,), "float32")
        wait_for_previous(variant.overlap)
        mean, rstd = pin(statistics[0][walk.index]), pin(statistics[1][walk.index])
        T.clear(sums)
        planes.fetch(walk, grad_y, kept_g)
        planes.fetch(walk, x, kept_x)
        for back in T.serial(walk.turns):
            turn = pin(walk.turns - 1 - back)
            planes.read(walk, grad_y, kept_g, turn, g)
            planes.read(walk, x, kept_x, turn, values)
            for step in T.unroll(DEPTH):
                if walk.number(turn, step) < walk.vectors:
                    lanes = tuple(range(config.vector))
                    sums[0] += sum([wide(g[step, v]) * (wide(values[step, v]) - mean) for v in lanes]) * rstd
                    sums[1] += sum([wide(g[step, v]) for v in lanes])
        rows.all_reduce(sums, config.threads)
        if config.split > 1:
            planes.gather(config, sums, sums)
            rows.add_across_lanes(sums, config.split)
        if walk.rank == 0 and T.get_thread_binding() == 0:
            if variant.weight:
                grad_weight[walk.index] = T.cast(sums[0], variant.param_dtype)
            if variant.bias:
                grad_bias[walk.index] = T.cast(sums[1], variant.param_dtype)
        size = wide(walk.vectors) * config.vector
        along, level = pin(sums[0] / size), pin(sums[1] / size)
        factor = pin(rstd * wide(weight[walk.index]) if variant.weight else rstd)
        for back in T.serial(walk.turns):
            turn = pin(walk.turns - 1 - back)
            planes.read(walk, grad_y, kept_g, turn, g)
            if not variant.running:
                planes.read(walk, x, kept_x, turn, values)
            for step in T.unroll(DEPTH):
                if walk.number(turn, step) < walk.vectors:
                    _, place = planes.locate(walk, turn, step)
                    for v in T.unroll(config.vector):
                        # Running statistics do not depend on the batch, so no gradient passes through them.
                        through = (
                            0 if variant.running else level + (wide(values[step, v]) - mean) * rstd * along
                        )
                        g[step, v] = T.cast((wide(g[step, v]) - through) * factor, variant.dtype)
                    for v in T.vectorized(config.vector):
                        grad_x[place, v] = g[step, v]
        if config.split > 1:
            planes.leave()
