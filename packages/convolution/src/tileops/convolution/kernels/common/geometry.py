"""From an index to a pixel of the target, and from there to the source's pixels and the filter's taps."""

from collections.abc import Sequence
from functools import reduce
from math import gcd, prod
from typing import NamedTuple

from torch import Tensor

from tileops.convolution.kernels.call_spec import Window
from tileops.tiles import Expr, T, ceil_div, pin
from tileops.tiles.arguments import Int32
from tileops.tiles.indexing import ravel
from tileops.tiles.maths import Divisor, fast_divide

Windows = tuple[Window, ...]


class Axis(NamedTuple):
    """The sizes of a spatial axis, and how many ``tiles`` cover the target's pixels of one phase."""

    source: Int32
    target: Int32
    padding: Int32
    tiles: Divisor


class Geometry(NamedTuple):
    """The sizes of a call, as launch arguments. A box is the pixels that one index stands for."""

    batch: Int32
    depth: Axis
    height: Axis
    width: Axis

    @classmethod
    def of(
        cls,
        source: Tensor,
        target: Tensor,
        padding: Sequence[int],
        windows: Windows,
        box: Sequence[int] = (1, 1, 1),
    ) -> "Geometry":
        counts = (Divisor.of(ceil_div(*both)) for both in zip(phase_sizes(target, windows), box, strict=True))
        return cls(source.shape[0], *map(Axis, source.shape[2:], target.shape[2:], padding, counts))

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.depth, self.height, self.width

    @property
    def tiles(self) -> Expr:
        """How many tiles cover one phase of one image."""
        return prod(axis.tiles.value for axis in self.axes)

    @property
    def source_sizes(self) -> list[Expr]:
        return [axis.source for axis in self.axes]

    @property
    def target_sizes(self) -> list[Expr]:
        return [axis.target for axis in self.axes]

    def locate(self, index: Expr) -> list[Expr]:
        """Return the image of box number ``index``, and which box it is along each axis."""
        return unravel(index, [axis.tiles for axis in self.axes])


class Phase(NamedTuple):
    """One phase along one axis: its ``taps``, from ``first_tap`` on. The first reads at ``origin``."""

    window: Window
    number: Expr
    first_tap: Expr
    taps: Expr
    origin: Expr


def phase_sizes(target: Tensor, windows: Windows) -> list[int]:
    """On the host, return the most pixels that a phase has along each axis."""
    return [ceil_div(size, window.phases) for size, window in zip(target.shape[2:], windows, strict=True)]


def count_phases(windows: Sequence[Window]) -> int:
    return prod(window.phases for window in windows)


def phases_of(geometry: Geometry, windows: Windows, index: Expr = 0) -> list[Phase]:
    """Return phase number ``index`` along each axis."""
    numbers = digits(index, [window.phases for window in windows])
    return [_phase(*parts) for parts in zip(windows, geometry.axes, numbers, strict=True)]


def _phase(window: Window, axis: Axis, number: Expr) -> Phase:
    if window.phases == 1:
        return Phase(window, 0, 0, window.size, axis.padding if window.transposed else -axis.padding)
    # A tap belongs to this phase if `tap * dilation` equals `number + padding` modulo the stride.
    common = gcd(window.stride, window.dilation)
    inverse = pow(window.dilation // common, -1, window.tap_step)
    shifted = pin(number + axis.padding)
    residue = pin(T.truncmod(shifted, window.stride))
    first_tap = pin(T.truncmod(T.truncdiv(residue, common) * inverse, window.tap_step))
    count = T.Select(T.truncmod(residue, common) == 0, ceil_div(window.size - first_tap, window.tap_step), 0)
    origin = T.truncdiv(shifted - first_tap * window.dilation, window.stride)
    return Phase(window, number, first_tap, pin(count), pin(origin))


def source_coords(phases: Sequence[Phase], pixel: Sequence[Expr], taps: Sequence[Expr]) -> list[Expr]:
    """Return where in the source a phase's tap reads for one of its pixels."""
    return [
        pin(at * phase.window.source_stride + phase.origin + tap * phase.window.source_step)
        for phase, at, tap in zip(phases, pixel, taps, strict=True)
    ]


def filter_tap(phases: Sequence[Phase], taps: Sequence[Expr]) -> Expr:
    """Return the index in the flattened filter of a phase's tap."""
    coords = [phase.first_tap + tap * phase.window.tap_step for phase, tap in zip(phases, taps, strict=True)]
    return ravel(coords, [phase.window.size for phase in phases])


def unravel(index: Expr, sizes: Sequence[Divisor]) -> list[Expr]:
    """Return what is left of ``index`` above these axes, and then its coordinate on each."""
    coords: list[Expr] = []
    rest = pin(index)
    for size in reversed(sizes):
        quotient = fast_divide(rest, size)
        coords.insert(0, pin(T.cast(rest - quotient * size.value, "int32")))
        rest = quotient
    return [rest, *coords]


def digits(index: Expr, sizes: Sequence[int]) -> list[Expr]:
    """Return the coordinates of ``index`` on axes of constant sizes."""
    strides = [prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return [
        0 if size == 1 else pin(T.truncmod(T.truncdiv(index, stride), size))
        for size, stride in zip(sizes, strides, strict=True)
    ]


def inside(coords: Sequence[Expr], sizes: Sequence[Expr]) -> Expr:
    """Return whether each coordinate is at least 0 and below its size."""
    return reduce(T.And, [_unsigned(at) < _unsigned(size) for at, size in zip(coords, sizes, strict=True)])


def _unsigned(value: Expr) -> Expr:
    # TileLang would distribute a cast over a difference, as if no value were negative.
    return T.uint32(value) if isinstance(value, int) else T.reinterpret(pin(value), "uint32")
