"""The depthwise convolution, on the CUDA cores. It reads the source where it lies, without shared memory.

A thread owns a tile of pixels, and loads each source pixel of a row of taps once for all of them. With
channels last it takes a vector of channels, and a warp lies along those. With channels first a warp lies
along the width, and the tile along the height if the filter has one.
"""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from tileops.convolution.kernels.call_spec import ConvCall, ConvFwdInterface, Fused, Padding
from tileops.convolution.kernels.common.epilogue import ConvVariant, Target, TargetArguments
from tileops.convolution.kernels.common.geometry import (
    Geometry,
    count_phases,
    filter_tap,
    phases_of,
    source_coords,
    unravel,
)
from tileops.convolution.kernels.common.kernel import ConvKernel
from tileops.convolution.kernels.common.pack import pack
from tileops.convolution.kernels.common.thread_tile import (
    ThreadTile,
    depthwise_refusal,
    load_tile,
)
from tileops.core import program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int64, flatten, prim_func
from tileops.tiles.host import check_count, dense
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import Divisor, upcast
from tileops.tiles.ptxas import once_if
from tileops.tiles.strided import Strided, View

_THREADS = 128
_MAX_INT32_THREADS = 2**30


@dataclass(frozen=True)
class DepthwiseConfig:
    """What follows from the memory format."""

    channels_last: bool
    tile: ThreadTile


class _Arguments(NamedTuple):
    source: Strided
    weight: Strided
    target: TargetArguments
    geometry: Geometry
    vectors: Divisor
    threads: Int64


class ConvDepthwiseKernel(ConvKernel, ConvFwdInterface):
    """The schedule for groups of one channel."""

    @classmethod
    def refusal(cls, call: ConvCall) -> str | None:
        return depthwise_refusal(call)

    @classmethod
    def variant_for(cls, call: ConvCall) -> ConvVariant:
        return ConvVariant.of(call, call.groups)

    @classmethod
    def config_for(cls, call: ConvCall) -> DepthwiseConfig:
        axis = 2 if call.channels_last or call.windows[1].max_taps == 1 else 1
        window = call.windows[axis]
        # Only where neighbouring pixels share nearly all their loads do the registers hold a long tile.
        pixels = 8 if window.source_stride == abs(window.source_step) == 1 else 4
        return DepthwiseConfig(call.channels_last, ThreadTile(axis, window, pixels))

    def forward(self, source: Tensor, weight: Tensor, target: Tensor, padding: Padding, fused: Fused) -> None:
        variant = self.variant
        batch, channels, *sizes = source.shape
        filters = dense(weight).view(1, 1, channels, -1)
        filters = filters[0, 0].mT if variant.store_vector == 1 else pack(filters).view(-1, channels)
        geometry = Geometry.of(source, target, padding, variant.windows, self.config.tile.box)
        vectors = channels // variant.store_vector
        threads = batch * geometry.tiles * vectors
        check_count("a convolution", "tiles", ceil_div(threads, _THREADS) * count_phases(variant.windows))
        pixels = source.view(batch, channels, prod(sizes)).mT
        arguments = _Arguments(
            Strided.of(pixels),
            Strided.of(filters),
            TargetArguments.of(variant, target, fused),
            geometry,
            Divisor.of(vectors),
            threads,
        )
        index_type = "int32" if threads <= _MAX_INT32_THREADS else "int64"
        conv_depthwise(variant, self.config, index_type).on(source)(*flatten(arguments))


@program(EXPLICIT_PASSES, by_address=True)
def conv_depthwise(variant: ConvVariant, config: DepthwiseConfig, index_type: str) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(args, variant, config, index_type))


def _view(tensor: Strided, variant: ConvVariant, rank: int) -> View:
    vector = variant.store_vector
    return (
        tensor.elements(variant.dtype, rank) if vector == 1 else tensor.vectors(variant.dtype, rank, vector)
    )


def _locate(args: _Arguments, config: DepthwiseConfig, index: Expr) -> tuple[Expr, Expr, list[Expr]]:
    """Return a thread's image, its vector of channels, and the first pixel of its tile."""
    if config.channels_last:
        box, channel = unravel(index, (args.vectors,))
        image, *coords = args.geometry.locate(box)
    else:
        plane, *coords = args.geometry.locate(index)
        image, channel = unravel(plane, (args.vectors,))
    return (
        T.cast(image, "int32"),
        channel,
        [coord * side for coord, side in zip(coords, config.tile.box, strict=True)],
    )


@macro
def _schedule(args: _Arguments, variant: ConvVariant, config: DepthwiseConfig, index_type: str) -> None:
    vector = variant.store_vector
    tile = config.tile
    source = _view(args.source, variant, 3)
    weight = _view(args.weight, variant, 2)
    target = Target(variant, args.target, args.geometry)
    phase_count = count_phases(variant.windows)
    ctas = T.cast(ceil_div(args.threads, _THREADS) * phase_count, "int32")
    with T.Kernel(ctas, threads=_THREADS, name="conv_depthwise") as cta:
        T.annotate_min_blocks_per_sm(3)
        acc = T.alloc_local((tile.pixels, vector), "float32")
        filters = T.alloc_local((vector,), variant.dtype)

        # Prologue.
        phases = phases_of(args.geometry, variant.windows, cta)
        index = pin(T.cast(T.truncdiv(cta, phase_count), index_type) * _THREADS + T.get_thread_binding())
        image, channel, coords = _locate(args, config, index)
        wait_for_previous(variant.pdl)
        for _ in once_if(index < args.threads):
            for v in T.unroll(vector):
                bias = target.bias(channel * vector + v)
                for pixel in T.unroll(tile.pixels):
                    acc[pixel, v] = bias

            # Mainloop: over the rows of taps, and the spans of each.
            along = phases[tile.axis]
            for z in T.serial(phases[0].taps):
                for across in T.serial(phases[3 - tile.axis].taps):
                    for span in T.serial(ceil_div(along.taps, tile.span)):
                        first_tap = span * tile.span
                        taps = (z, across, first_tap) if tile.axis == 2 else (z, first_tap, across)
                        corner = source_coords(phases, coords, taps)
                        values = load_tile(tile, source, args.geometry.source_sizes, image, corner, channel)
                        for tap in tuple(range(tile.span)):
                            for _ in once_if(first_tap + tap < along.taps):
                                weight.load((filter_tap(phases, tile.moved(taps, tap)), channel), filters)
                                for pixel in tuple(range(tile.pixels)):
                                    for v in T.unroll(vector):
                                        value = values[tile.slot(pixel, tap) * vector + v]
                                        acc[pixel, v] += upcast(value) * upcast(filters[v])

            # Epilogue.
            for pixel in T.unroll(tile.pixels):
                exists, offset = target.pixel(phases, image, tile.moved(coords, pixel))
                for _ in once_if(exists):
                    _store(target, (offset, channel), acc, pixel)


@macro
def _store(target: Target, index: tuple[Expr, Expr], acc: Buffer, pixel: Expr) -> None:
    vector = target.variant.store_vector
    residual = T.alloc_local((vector,), target.variant.dtype)
    grad = T.alloc_local((vector,), target.variant.dtype)
    results = T.alloc_local((vector,), target.variant.dtype)
    target.load_inputs(index, residual, grad, 0)
    for v in T.unroll(vector):
        results[v] = target.finish(acc[pixel, v], residual[v], grad[v])
    target.result.store(index, results)
