"""A thread's tile in the depthwise kernels: a few pixels along one axis, whose windows overlap."""

from collections.abc import Sequence
from typing import NamedTuple

from tileops.convolution.kernels.call_spec import ConvCall, Window
from tileops.convolution.kernels.common.geometry import inside
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.indexing import ravel
from tileops.tiles.strided import View

_MAX_SPAN = 7


def depthwise_refusal(call: ConvCall) -> str | None:
    if call.is_depthwise:
        return None
    return f"takes groups of one channel, got {call.source_channels} to {call.target_channels}"


class ThreadTile(NamedTuple):
    """A tile of ``pixels`` along ``axis``, whose filter is ``window``."""

    axis: int
    window: Window
    pixels: int = 4

    @property
    def box(self) -> tuple[int, ...]:
        return tuple(self.pixels if axis == self.axis else 1 for axis in range(3))

    @property
    def span(self) -> int:
        """How many taps are taken at a time. A longer filter takes a loop."""
        return min(self.window.max_taps, _MAX_SPAN)

    @property
    def offsets(self) -> tuple[int, ...]:
        """Where on the axis the tile reads for one span, each place once."""
        return tuple(
            sorted({self._offset(pixel, tap) for pixel in range(self.pixels) for tap in range(self.span)})
        )

    def slot(self, pixel: int, tap: int) -> int:
        """Return which of the `offsets` a pixel reads at a tap."""
        return self.offsets.index(self._offset(pixel, tap))

    def moved(self, coords: Sequence[Expr], by: Expr) -> list[Expr]:
        return [coord + by if axis == self.axis else coord for axis, coord in enumerate(coords)]

    def _offset(self, pixel: int, tap: int) -> int:
        return pixel * self.window.source_stride + tap * self.window.source_step


@macro
def load_tile(
    tile: ThreadTile, image: View, sizes: Sequence[Expr], batch: Expr, coords: Sequence[Expr], channel: Expr
) -> Buffer:
    """Return a vector of channels for each of the tile's offsets from ``coords``, with zeros for padding.

    ``image`` has the axes batch, pixel and channel.
    """
    vector = int(image.vectors.shape[1])
    values = T.alloc_local((len(tile.offsets) * vector,), str(image.vectors.dtype))
    for slot, offset in tuple(enumerate(tile.offsets)):
        at = tile.moved(coords, offset)
        for v in T.vectorized(vector):
            values[slot * vector + v] = 0
        pixel = pin(ravel(at, sizes))
        if inside(at, sizes):
            image.load((batch, pixel, channel), values, slot * vector)
    return values
