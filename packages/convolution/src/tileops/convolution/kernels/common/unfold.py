"""Im2col along the width alone, for an image whose few channels would be mostly padding.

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
_MAX_VECTORS = 16
_MAX_OVERLAPPING_VECTORS = 8  # Windows that overlap take more scratch memory than the image.


class _Arguments(NamedTuple):
    """The source has ``rows`` of ``width`` in each image, and a row has ``windows``."""

    source: Strided
    packed: Pointer
    width: Int32
    stride: Int32
    dilation: Int32
    padding: Int32
    pixels: Int32
    rows: Divisor
    windows: Divisor


def gains_by_unfolding(image: Tensor, window: Window, padding: int) -> bool:
    """Return whether K gets shorter, for an image of one group that then has no more pixels than now."""
    vector = vector_of(image.dtype)
    if image.shape[1] >= vector or 2 * padding > window.dilation * (window.size - 1):
        return False
    vectors = ceil_div(image.shape[1] * window.size, vector)
    most = _MAX_VECTORS if window.stride >= window.size else _MAX_OVERLAPPING_VECTORS
    return vectors < window.size and vectors <= most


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
        width,
        stride=window.stride,
        dilation=window.dilation,
        padding=padding,
        pixels=batch * depth * height * windows,
        rows=Divisor.of(depth * height),
        windows=Divisor.of(windows),
    )
    conv_unfold(dtype_name(image.dtype), vector, channels, window.size).on(image)(*flatten(arguments))
    return packed.permute(0, 4, 1, 2, 3)


def unfold_weight(weight: Tensor) -> Tensor:
    return unfold_image(weight, Window(weight.shape[4], 1, 1), padding=0, windows=1)


def fold_weight(unfolded: Tensor, channels: int, taps: int) -> Tensor:
    """Undo `unfold_weight` on a contiguous gradient."""
    outputs, _, depth, height, _ = unfolded.shape
    by_tap = unfolded[:, : channels * taps].view(outputs, channels, taps, depth, height)
    return dense(by_tap.permute(0, 1, 3, 4, 2))


@program(EXPLICIT_PASSES, by_address=True)
def conv_unfold(dtype: str, vector: int, channels: int, taps: int) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(args, dtype, vector, channels, taps))


@macro
def _schedule(args: _Arguments, dtype: str, vector: int, channels: int, taps: int) -> None:
    """A thread copies one window."""
    vectors = ceil_div(channels * taps, vector)
    source = args.source.elements(dtype, 4)
    packed = View(vectors_at(args.packed, vector, dtype), (vectors, 1))
    with T.Kernel(ceil_div(args.pixels, _THREADS), threads=_THREADS, name="conv_unfold") as cta:
        values = T.alloc_local((vectors * vector,), dtype)
        pixel = pin(cta * _THREADS + T.get_thread_binding())
        image, row, window = unravel(T.min(pixel, args.pixels - 1), (args.rows, args.windows))
        for i in T.unroll(vectors * vector):
            values[i] = 0
        for tap in T.unroll(taps):
            column = pin(window * args.stride + tap * args.dilation - args.padding)
            if inside((column,), (args.width,)):
                for channel in T.unroll(channels):
                    values[channel * taps + tap] = source[image, channel, row, column]
        if pixel < args.pixels:
            for at in T.unroll(vectors):
                packed.store((pixel, at), values, at * vector)
