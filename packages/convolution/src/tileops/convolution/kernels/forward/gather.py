"""The general implicit GEMM: any window, channels and dtype, on Ampere and every later GPU.

A CTA owns a tile of one group's channels by consecutive pixels of one phase. K runs over the taps and the
padded channels as one axis, so a K step of a narrow image holds several taps. A thread keeps the coordinates
of the pixels that it copies in registers, and finds its tap once a step. Several CTAs share an SM, and one's
epilogue overlaps another's mainloop.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from tileops.convolution.kernels.call_spec import ConvCall, Padding
from tileops.convolution.kernels.common.epilogue import STORING_PASSES, ConvVariant, Pixel, Target, store_tile
from tileops.convolution.kernels.common.geometry import (
    Geometry,
    Phase,
    count_phases,
    digits,
    filter_tap,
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
from tileops.convolution.kernels.forward.base import ImplicitGemmKernel, Operands
from tileops.core import program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, round_up, wgmma
from tileops.tiles.arguments import Int32, flatten, prim_func
from tileops.tiles.host import check_count
from tileops.tiles.indexing import ravel
from tileops.tiles.language import vectors_at, wait_for_previous
from tileops.tiles.maths import Divisor
from tileops.tiles.ptxas import once_if, warp_index
from tileops.tiles.tile import SwizzledTile

_TILES = ((128, 128), (64, 128), (64, 64))
_STEM_K_STEPS = 4
_STEM_WAVES = 4


class _Arguments(NamedTuple):
    operands: Operands
    geometry: Geometry
    m_tiles: Divisor
    ctas: Int32


class ConvGatherKernel(GatherKernel, ImplicitGemmKernel):
    """The schedule for any GPU and dtype."""

    @classmethod
    def config_for(cls, call: ConvCall) -> GatherConfig:
        """The largest tile that is not half empty and gives every SM a CTA."""
        for block_m, block_n in _TILES:
            ctas = call.groups * ceil_div(call.target_channels, block_m) * ceil_div(call.pixels, block_n)
            if call.target_channels > block_m - wgmma.M and ctas >= call.sm_count:
                break
        return GatherConfig.of(call, block_m, block_n, cls.use_wgmma)

    @classmethod
    def candidates(cls, call: ConvCall) -> Sequence[GatherConfig]:
        others = (GatherConfig.of(call, *tile, cls.use_wgmma) for tile in _TILES)
        return list(dict.fromkeys([cls.config_for(call), *others]))

    def launch(self, operands: Operands, source: Tensor, target: Tensor, padding: Padding) -> None:
        windows = self.variant.windows
        geometry = Geometry.of(source, target, padding, windows)
        m_tiles = ceil_div(operands.rows, self.config.block_m)
        n_tiles = ceil_div(geometry.batch * geometry.tiles, self.config.block_n)
        ctas = n_tiles * self.groups * m_tiles * count_phases(windows)
        check_count("a convolution", "tiles", ctas)
        arguments = _Arguments(operands, geometry, Divisor.of(m_tiles), ctas)
        conv_gather(self.variant, self.config).on(source)(*flatten(arguments))


class ConvGatherWgmmaKernel(WgmmaGatherKernel, ConvGatherKernel):
    """The schedule for 16 bits on Hopper."""

    @classmethod
    def config_for(cls, call: ConvCall) -> GatherConfig:
        """A stem has so few K steps that a CTA's prologue and epilogue bound it. Fewer, wider tiles help."""
        config = super().config_for(call)
        k_steps = ceil_div(call.taps * round_up(call.source_channels, config.vector), config.block_k)
        fills_gpu = call.pixels >= _STEM_WAVES * call.sm_count * wgmma.MAX_N
        if call.target_channels <= wgmma.M and k_steps <= _STEM_K_STEPS and fills_gpu:
            return replace(config, block_n=wgmma.MAX_N, stages=2)
        return config


@program(STORING_PASSES, by_address=True)
def conv_gather(variant: ConvVariant, config: GatherConfig) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(args, variant, config))


class _Loader(NamedTuple):
    """What a thread needs to copy a K step.

    Attributes:
        corners: For each of its pixels, the coordinates that the first tap reads, and then that one's index.
        first_weight: The vector at which the tile's first row starts.
        rows: How many of the tile's rows the group has, at least.
    """

    args: _Arguments
    config: GatherConfig
    source: Buffer
    weight: Buffer
    phases: list[Phase]
    corners: Buffer
    group: Expr
    first_weight: Expr
    rows: Expr


@macro
def _schedule(args: _Arguments, variant: ConvVariant, config: GatherConfig) -> None:
    operands = args.operands
    geometry = args.geometry
    source = vectors_at(operands.source, config.vector, variant.dtype)
    weight = operands.weight.vectors(variant.dtype, 4, config.vector)
    target = Target(variant, operands.target, geometry)
    with T.Kernel(args.ctas, threads=config.threads, name="conv_gather") as cta:
        T.annotate_min_blocks_per_sm(config.ctas_per_sm)
        smem = T.alloc_shared((config.smem_bytes,), "uint8")
        acc = T.alloc_local((config.block_n // 2,), "float32")
        corners = T.alloc_local((config.block_n // config.rows_at_once, 4), "int32")

        # Prologue. The CTAs that read the same pixels run together.
        warp = warp_index()
        phases = phases_of(geometry, variant.windows, cta)
        tile = T.truncdiv(cta, count_phases(variant.windows))
        n_tile, group, m_tile = unravel(tile, (operands.groups, args.m_tiles))
        first_row = pin(m_tile * config.block_m)
        rows = pin(operands.rows - first_row)
        for i in T.unroll(corners.shape[0]):
            # A pixel past the batch repeats the last one, and is not stored.
            index = T.min(n_tile * config.block_n + own_row(config, i), geometry.batch * geometry.tiles - 1)
            image, z, y, x = geometry.locate(index)
            corner = source_coords(phases, (z, y, x), (0, 0, 0))
            for axis in (0, 1, 2):
                corners[i, axis] = corner[axis]
            corners[i, 3] = ravel(corner, geometry.source_sizes, image)
        first_weight = pin(weight.offset((group, first_row, 0, 0)))
        loader = _Loader(args, config, source, weight, phases, corners, group, first_weight, rows)
        taps = prod([window.max_taps for window in variant.windows])
        has_taps = inside((0, 0, 0), [phase.taps for phase in phases])
        k_steps = pin(T.Select(has_taps, ceil_div(taps * operands.vectors.value, 8), 0))
        wait_for_previous(variant.pdl)

        gemm(config, source, True, smem, acc, warp, rows, k_steps, partial(_load, loader))

        # Epilogue.
        T.sync_threads()  # Wait until all warps have read the stages, which now serve for staging.
        own_rows = pin(rows - warp // 4 * wgmma.M)
        channel = pin(group * operands.rows + first_row + warp // 4 * wgmma.M)
        for _ in once_if(own_rows > 0):
            locate = partial(_pixel_of, target, phases, n_tile * config.block_n)
            store_tile(target, acc, smem, 0, warp, (channel, own_rows), config.block_n, locate)


@macro
def _load(loader: _Loader, step: Expr, a: SwizzledTile, b: SwizzledTile) -> None:
    args, config, source, weight, phases, corners, group, first_weight, rows = loader
    operands = args.operands
    sizes = args.geometry.source_sizes
    max_taps = [phase.window.max_taps for phase in phases]
    tap, vector = unravel(own_vector(step), (operands.vectors,))
    taps = digits(tap, max_taps)
    is_tap = inside((tap, *taps), (prod(max_taps), *[phase.taps for phase in phases]))

    # The weight's rows.
    in_row = pin(weight.offset((0, 0, filter_tap(phases, taps), vector)))
    for i in T.unroll(config.block_m // config.rows_at_once):
        row = own_row(config, i)
        at = first_weight + weight.offset((0, row, 0, 0)) + in_row
        copy_vector(a, row, 0, weight.vectors, at, T.And(is_tap, row < rows))

    # The source's pixels.
    shifts = [one * phase.window.source_step for one, phase in zip(taps, phases, strict=True)]
    shift = pin(ravel(shifts, sizes))
    pitch = T.cast(operands.groups.value * operands.vectors.value, "int64")
    in_pixel = pin(group * operands.vectors.value + vector)
    for i in T.unroll(corners.shape[0]):
        exists = T.And(is_tap, inside([corners[i, axis] + shifts[axis] for axis in (0, 1, 2)], sizes))
        at = T.cast(pin(corners[i, 3] + shift), "int64") * pitch + in_pixel
        copy_vector(b, own_row(config, i), 0, source, at, exists)


def _pixel_of(target: Target, phases: list[Phase], first: Expr, column: Expr) -> Pixel:
    image, *coords = target.geometry.locate(first + column)
    return target.pixel(phases, image, coords)
