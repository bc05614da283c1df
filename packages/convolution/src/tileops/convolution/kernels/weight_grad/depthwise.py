"""Sums over all pixels for each channel: the gradients of a depthwise weight and of a bias.

A CTA takes eight vectors of channels, one span of a row of taps, and a slice of the tiles. Its threads
accumulate in registers, and add up through shuffles and shared memory. `column_sum` then adds the slices.
"""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.convolution.kernels.call_spec import (
    ConvBiasBwdInterface,
    ConvCall,
    ConvWeightBwdInterface,
    Padding,
    Window,
)
from tileops.convolution.kernels.common.geometry import (
    Geometry,
    digits,
    inside,
    phases_of,
    source_coords,
    unravel,
)
from tileops.convolution.kernels.common.kernel import ConvKernel
from tileops.convolution.kernels.common.pack import pack_image, vector_of
from tileops.convolution.kernels.common.thread_tile import (
    ThreadTile,
    depthwise_refusal,
    load_tile,
)
from tileops.convolution.kernels.weight_grad.base import WeightGradVariant
from tileops.core import program
from tileops.core.common_programs import column_sum
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.indexing import ravel
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import Divisor, upcast
from tileops.tiles.strided import View
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

_WARPS = 4
_THREADS = _WARPS * WARP_SIZE
_VECTORS = 8
_TILES = _THREADS // _VECTORS
_CTAS_PER_SM = 8
_POINT = Window(1, 1, 1)


class _Arguments(NamedTuple):
    grad: Pointer
    source: Pointer
    partials: Pointer
    geometry: Geometry
    channels: Int32
    vectors: Int32
    channel_blocks: Divisor
    slices: Int32


class _ChannelSumKernel(ConvKernel):
    def _sum(self, grad: Tensor, source: Tensor | None, padding: Padding, result: Tensor) -> Tensor:
        variant = self.variant
        vector = vector_of(grad.dtype)
        channels = grad.shape[1]
        box = ThreadTile(2, variant.windows[2]).box
        geometry = Geometry.of(grad if source is None else source, grad, padding, variant.windows, box)
        channel_blocks = ceil_div(channels, _VECTORS * vector)
        wanted = ceil_div(_CTAS_PER_SM * self.sm_count, channel_blocks * prod(_spans(variant)))
        slices = min(wanted, ceil_div(geometry.batch * geometry.tiles, _TILES))
        partials = grad.new_empty(slices, channels * variant.taps, dtype=torch.float32)
        arguments = _Arguments(
            grad=pack_image(grad, 1),
            source=None if source is None else pack_image(source, 1),
            partials=partials,
            geometry=geometry,
            channels=channels,
            vectors=ceil_div(channels, vector),
            channel_blocks=Divisor.of(channel_blocks),
            slices=slices,
        )
        conv_channel_sums(variant, vector, source is not None).on(grad)(*flatten(arguments))
        column_sum(variant.dtype, variant.pdl).on(grad)(partials, result, None, None, 1, *partials.shape)
        return result


class WeightGradDepthwiseKernel(_ChannelSumKernel, ConvWeightBwdInterface):
    """The schedule for groups of one channel."""

    @classmethod
    def refusal(cls, call: ConvCall) -> str | None:
        return depthwise_refusal(call)

    @classmethod
    def variant_for(cls, call: ConvCall) -> WeightGradVariant:
        return WeightGradVariant.of(call)

    def forward(self, grad: Tensor, source: Tensor, padding: Padding) -> Tensor:
        result = grad.new_empty(grad.shape[1], 1, *(window.size for window in self.variant.windows))
        return self._sum(grad, source, padding, result)


class BiasGradKernel(_ChannelSumKernel, ConvBiasBwdInterface):
    """The same schedule with one tap, and ones for a source."""

    general = True

    @classmethod
    def variant_for(cls, call: ConvCall) -> WeightGradVariant:
        return WeightGradVariant.of(call)._replace(windows=(_POINT,) * 3)

    def forward(self, grad: Tensor) -> Tensor:
        return self._sum(grad, None, (0, 0, 0), grad.new_empty(grad.shape[1]))


def _spans(variant: WeightGradVariant) -> tuple[int, int, int]:
    """Return how many spans cover the filter along each axis."""
    depth, height, width = variant.windows
    return depth.size, height.size, ceil_div(width.size, ThreadTile(2, width).span)


@program(EXPLICIT_PASSES, by_address=True)
def conv_channel_sums(variant: WeightGradVariant, vector: int, has_source: bool) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(args, variant, vector, has_source))


def _packed(args: _Arguments, address: Expr, sizes: list[Expr], dtype: str, vector: int) -> View:
    pitch = T.cast(args.vectors, "int64")
    return View(vectors_at(address, vector, dtype), (pitch * prod(sizes), pitch, 1))


@macro
def _schedule(args: _Arguments, variant: WeightGradVariant, vector: int, has_source: bool) -> None:
    geometry = args.geometry
    tile = ThreadTile(2, variant.windows[2])
    grad = _packed(args, args.grad, geometry.target_sizes, variant.dtype, vector)
    source = _packed(args, args.source, geometry.source_sizes, variant.dtype, vector) if has_source else None
    partials = vectors_at(args.partials, 1, "float32")
    spans = prod(_spans(variant))
    ctas = args.slices * args.channel_blocks.value * spans
    with T.Kernel(ctas, threads=_THREADS, name="conv_channel_sums") as cta:
        T.annotate_min_blocks_per_sm(2)
        acc = T.alloc_local((tile.span, vector), "float32")

        # Prologue. The CTAs that read the same pixels run together. Spare threads repeat a channel.
        thread = T.get_thread_binding()
        z, y, span = digits(cta, _spans(variant))
        taps = z, y, span * tile.span
        number, block = unravel(T.truncdiv(cta, spans), (args.channel_blocks,))
        channel = pin(T.min(block * _VECTORS + thread % _VECTORS, args.vectors - 1))
        phases = phases_of(geometry, variant.windows)
        first = pin(number * _TILES + thread // _VECTORS)
        for tap in T.unroll(tile.span):
            for v in T.unroll(vector):
                acc[tap, v] = 0
        wait_for_previous(variant.pdl)

        # Mainloop.
        for step in T.serial(ceil_div(geometry.batch * geometry.tiles - first, args.slices * _TILES)):
            image, depth, height, box = geometry.locate(first + step * args.slices * _TILES)
            coords = depth, height, box * tile.pixels
            grads = load_tile(ThreadTile(2, _POINT), grad, geometry.target_sizes, image, coords, channel)
            if has_source:
                corner = source_coords(phases, coords, taps)
                values = load_tile(tile, source, geometry.source_sizes, image, corner, channel)
            for tap in tuple(range(tile.span)):
                for pixel in tuple(range(tile.pixels)):
                    for v in T.unroll(vector):
                        factor = upcast(values[tile.slot(pixel, tap) * vector + v]) if has_source else 1
                        acc[tap, v] += upcast(grads[pixel * vector + v]) * factor

        _store_sums(args, variant, partials, acc, number, block * (_VECTORS * vector), taps)


@macro
def _store_sums(
    args: _Arguments,
    variant: WeightGradVariant,
    partials: Buffer,
    acc: Buffer,
    number: Expr,
    first_channel: Expr,
    taps: tuple[Expr, Expr, Expr],
) -> None:
    """Add up the CTA's accumulators, into slice ``number`` of the partial sums, in the weight's layout."""
    span, vector = int(acc.shape[0]), int(acc.shape[1])
    sizes = [window.size for window in variant.windows]
    warp_sums = T.alloc_shared((_WARPS, span, _VECTORS * vector), "float32")
    for tap in T.unroll(span):
        for v in T.unroll(vector):
            for distance in (_VECTORS, 2 * _VECTORS):
                acc[tap, v] += T.shfl_xor(acc[tap, v], distance)
            if lane_id() < _VECTORS:
                warp_sums[warp_id(), tap, lane_id() * vector + v] = acc[tap, v]
    T.sync_threads()  # Wait for the other warps' sums.
    thread = T.get_thread_binding()
    for tap in T.unroll(span):
        if inside(
            (thread, first_channel + thread, taps[2] + tap), (_VECTORS * vector, args.channels, sizes[2])
        ):
            row = T.cast(number, "int64") * args.channels + first_channel + thread
            at = row * variant.taps + ravel(taps, sizes) + tap
            partials[at, 0] = sum([warp_sums[warp, tap, thread] for warp in tuple(range(_WARPS))])
