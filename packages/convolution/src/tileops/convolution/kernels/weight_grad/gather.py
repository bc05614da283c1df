"""The general GEMM for the weight's gradient: any window, channels and dtype, from Ampere on.

A CTA owns a tile of one slice. A row of either operand in shared memory is a pixel. A thread copies the same
channels of the same taps in every K step, and locates its pixels anew.
"""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tileops.convolution.kernels.call_spec import ConvCall, Padding
from tileops.convolution.kernels.common.geometry import (
    Geometry,
    Phase,
    digits,
    inside,
    phases_of,
    source_coords,
    unravel,
)
from tileops.convolution.kernels.common.multistage import (
    GatherConfig,
    GatherKernel,
    WgmmaGatherKernel,
    copy_vector,
    gemm,
    own_row,
    own_vector,
)
from tileops.convolution.kernels.weight_grad.base import (
    Operands,
    SlicedKernel,
    Slices,
    WeightGradVariant,
    store_partials,
)
from tileops.core import program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, wgmma
from tileops.tiles.arguments import flatten, prim_func
from tileops.tiles.indexing import ravel
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.ptxas import warp_index
from tileops.tiles.tile import SwizzledTile


class _Arguments(NamedTuple):
    operands: Operands
    geometry: Geometry
    slices: Slices


class WeightGradGatherKernel(GatherKernel, SlicedKernel):
    """The schedule for any GPU and dtype."""

    @classmethod
    def config_for(cls, call: ConvCall) -> GatherConfig:
        return GatherConfig.of(call, 128 if call.target_channels > wgmma.M else 64, 128, cls.use_wgmma)

    def launch(self, operands: Operands, grad: Tensor, source: Tensor, padding: Padding) -> Slices:
        config: GatherConfig = self.config
        geometry = Geometry.of(source, grad, padding, self.variant.windows)
        columns = self.variant.taps * operands.source_vectors.value * config.vector
        k_steps = ceil_div(geometry.batch * geometry.tiles, config.block_k)
        slices = self.make_slices(
            operands, columns, k_steps, (config.block_m, config.block_n), config.ctas_per_sm
        )
        conv_weight_grad_gather(self.variant, config).on(grad)(
            *flatten(_Arguments(operands, geometry, slices))
        )
        return slices


class WeightGradGatherWgmmaKernel(WgmmaGatherKernel, WeightGradGatherKernel):
    """The schedule for 16 bits on Hopper."""


@program(EXPLICIT_PASSES, by_address=True)
def conv_weight_grad_gather(variant: WeightGradVariant, config: GatherConfig) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(args, variant, config))


class _Loader(NamedTuple):
    """What a thread needs to copy a K step.

    Attributes:
        columns: For each panel of the source's tile, the thread's tap on each axis, and its vector.
        first_vector: The vector of the group's channels at which the gradient's tile starts.
    """

    args: _Arguments
    config: GatherConfig
    grad: Buffer
    source: Buffer
    phases: list[Phase]
    columns: Buffer
    number: Expr
    group: Expr
    first_vector: Expr


@macro
def _schedule(args: _Arguments, variant: WeightGradVariant, config: GatherConfig) -> None:
    operands, geometry, slices = args
    grad = vectors_at(operands.grad, config.vector, variant.dtype)
    source = vectors_at(operands.source, config.vector, variant.dtype)
    pairs = vectors_at(slices.partials, 2, "float32")
    with T.Kernel(slices.ctas(operands), threads=config.threads, name="conv_weight_grad_gather") as cta:
        T.annotate_min_blocks_per_sm(config.ctas_per_sm)
        smem = T.alloc_shared((config.smem_bytes,), "uint8")
        acc = T.alloc_local((config.block_n // 2,), "float32")
        columns = T.alloc_local((config.block_n // config.block_k, 4), "int32")

        # Prologue. A column past the last tap repeats an earlier one, and is not stored.
        warp = warp_index()
        number, group, m_tile, n_tile = slices.locate(operands, cta)
        first_row = pin(m_tile * config.block_m)
        for panel in T.unroll(columns.shape[0]):
            column = n_tile * (config.block_n // config.vector) + own_vector(panel)
            tap, vector = unravel(column, (operands.source_vectors,))
            taps = digits(tap, [window.size for window in variant.windows])
            for axis in (0, 1, 2):
                columns[panel, axis] = taps[axis]
            columns[panel, 3] = group * operands.source_vectors.value + vector
        phases = phases_of(geometry, variant.windows)
        first_vector = m_tile * (config.block_m // config.vector)
        load = partial(
            _load, _Loader(args, config, grad, source, phases, columns, number, group, first_vector)
        )
        wait_for_previous(variant.pdl)

        gemm(config, source, False, smem, acc, warp, operands.rows - first_row, slices.steps_of(number), load)

        start = number, group, first_row, n_tile * config.block_n
        store_partials(operands, slices, pairs, acc, warp, start, config.block_n)


@macro
def _load(loader: _Loader, step: Expr, a: SwizzledTile, b: SwizzledTile) -> None:
    args, config, grad, source, phases, columns, number, group, first_vector = loader
    operands, geometry, slices = args
    grad_pitch = T.cast(operands.groups.value * operands.grad_vectors, "int64")
    source_pitch = T.cast(operands.groups.value * operands.source_vectors.value, "int64")
    for i in T.unroll(config.block_k // config.rows_at_once):
        row = own_row(config, i)
        pixel = pin((step * slices.splits + number) * config.block_k + row)
        image, z, y, x = geometry.locate(pixel)
        is_pixel = image < geometry.batch
        for panel in T.unroll(config.block_m // config.block_k):
            vector = first_vector + own_vector(panel)
            at = T.cast(pixel, "int64") * grad_pitch + (group * operands.grad_vectors + vector)
            copy_vector(a, row, panel, grad, at, T.And(is_pixel, vector < operands.grad_vectors))
        for panel in T.unroll(columns.shape[0]):
            coords = source_coords(phases, (z, y, x), [columns[panel, axis] for axis in (0, 1, 2)])
            at = (
                T.cast(pin(ravel(coords, geometry.source_sizes, image)), "int64") * source_pitch
                + columns[panel, 3]
            )
            copy_vector(b, row, panel, source, at, T.And(is_pixel, inside(coords, geometry.source_sizes)))
