"""An image of a few channels would be mostly padding. So the taps along its width count as channels too.

A pixel of the unfolded image holds one window of a row, by channel and then by tap, with zeros up to 16
bytes. The weight is unfolded likewise, and the filter is then one pixel wide.
"""

from typing import Any, NamedTuple

from torch import Tensor

from tileops.convolution.kernels.call_spec import Window
from tileops.convolution.kernels.common.geometry import inside, unravel
from tileops.convolution.kernels.common.pack import vector_of
from tileops.core import program
from tileops.tiles import T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.host import dense, dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import Divisor
from tileops.tiles.strided import Strided, View

_THREADS = 256
_MAX_OVERLAPPING_VECTORS = 8  # Windows that overlap take more scratch memory than the image.


class _Arguments(NamedTuple):
    """The source has ``rows`` of ``width`` in each image, and a row has ``windows``."""

    source: Strided
    packed: Pointer
    channels: Int32
    width: Int32
    taps: Divisor
    stride: Int32
    dilation: Int32
    padding: Int32
    pixels: Int32
    rows: Divisor
    windows: Divisor
    vectors: Divisor


def gains_by_unfolding(image: Tensor, window: Window, padding: int) -> bool:
    """Return whether K gets shorter, for an image of one group that then has no more pixels than now."""
    vector = vector_of(image.dtype)
    if image.shape[1] >= vector or 2 * padding > window.dilation * (window.size - 1):
        return False
    vectors = ceil_div(image.shape[1] * window.size, vector)
    return vectors < window.size and vectors <= max(_MAX_OVERLAPPING_VECTORS, window.stride)


def unfold_image(image: Tensor, window: Window, padding: int, windows: int) -> Tensor:
    """Return the first ``windows`` of each row, as a packed image."""
    if not image.permute(0, 2, 3, 4, 1).is_contiguous():
        image = dense(image)
    batch, channels, depth, height, width = image.shape
    vector = vector_of(image.dtype)
    vectors = ceil_div(channels * window.size, vector)
    packed = image.new_empty(batch, depth, height, windows, vectors * vector)
    arguments = _Arguments(
        Strided.of(image.view(batch, channels, depth * height, width)),
        packed,
        channels,
        width,
        taps=Divisor.of(window.size),
        stride=window.stride,
        dilation=window.dilation,
        padding=padding,
        pixels=batch * depth * height * windows,
        rows=Divisor.of(depth * height),
        windows=Divisor.of(windows),
        vectors=Divisor.of(vectors),
    )
    conv_unfold(dtype_name(image.dtype), vector).on(image)(*flatten(arguments))
    return packed.permute(0, 4, 1, 2, 3)


def unfold_weight(weight: Tensor) -> Tensor:
    return unfold_image(weight, Window(weight.shape[4], 1, 1), padding=0, windows=1)


def fold_weight(unfolded: Tensor, channels: int, taps: int) -> Tensor:
    """Undo `unfold_weight` on a contiguous gradient."""
    outputs, _, depth, height, _ = unfolded.shape
    by_tap = unfolded[:, : channels * taps].view(outputs, channels, taps, depth, height)
    return dense(by_tap.permute(0, 1, 3, 4, 2))


@program(EXPLICIT_PASSES, by_address=True)
def conv_unfold(dtype: str, vector: int) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(args, dtype, vector))


@macro
def _schedule(args: _Arguments, dtype: str, vector: int) -> None:
    """A CTA takes as many pixels as it has threads. Neighbouring threads write neighbouring vectors."""
    source = args.source.elements(dtype, 4)
    packed = View(vectors_at(args.packed, vector, dtype), (args.vectors.value, 1))
    with T.Kernel(ceil_div(args.pixels, _THREADS), threads=_THREADS, name="conv_unfold") as cta:
        values = T.alloc_local((vector,), dtype)
        for iteration in T.serial(args.vectors.value):
            in_cta, at = unravel(iteration * _THREADS + T.get_thread_binding(), (args.vectors,))
            pixel = pin(cta * _THREADS + in_cta)
            image, row, window = unravel(pixel, (args.rows, args.windows))
            start = pin(source.offset((image, 0, row, 0)))
            for i in T.unroll(vector):
                channel, tap = unravel(at * vector + i, (args.taps,))
                column = pin(window * args.stride + tap * args.dilation - args.padding)
                exists = inside((pixel, channel, column), (args.pixels, args.channels, args.width))
                offset = start + source.offset((0, channel, 0, column))
                values[i] = T.if_then_else(exists, source.vectors[offset, 0], T.cast(0, dtype))
            if pixel < args.pixels:
                packed.store((pixel, at), values)
