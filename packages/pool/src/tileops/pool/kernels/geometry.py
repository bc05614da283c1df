"""In a program: which inputs a window has, and which windows have an input."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from tileops.pool.kernels.arguments import AxisSizes, Variant
from tileops.pool.kernels.call_spec import Packed, Sliding
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.indexing import narrow_to_last, ravel
from tileops.tiles.maths import WideDivisor, fast_divide, upcast


class Range(NamedTuple):
    """``count`` coordinates, all within their axis."""

    first: Expr
    count: Expr
    step: Expr = 1


@dataclass(frozen=True)
class Geometry:
    """The pooled axes. ``chunk_starts`` has the first token of each chunk of a `Packed` one, and the end."""

    variant: Variant
    axes: tuple[AxisSizes, ...]
    chunk_starts: Buffer = None

    @property
    def inputs(self) -> list[Expr]:
        return [self.variant.as_index(axis.inputs.value) for axis in self.axes]

    @property
    def outputs(self) -> list[Expr]:
        return [self.variant.as_index(axis.outputs.value) for axis in self.axes]

    def window(self, axis: int, output: Expr) -> Range:
        """Return the inputs that an output is reduced from."""
        length = self.inputs[axis]
        match self.variant.windows.axes[axis]:
            case Sliding(_, stride, padding, dilation) as sliding:
                start = pin(output * stride - padding)
                first = pin(start + ceil_div(T.max(-start, 0), dilation) * dilation) if padding else start
                end = T.min(start + sliding.span, length)
                return Range(first, pin(ceil_div(end - first, dilation)), dilation)
            case Packed():
                first, end = (pin(self.variant.as_index(self.chunk_starts[output + i, 0])) for i in (0, 1))
                return Range(first, pin(end - first))
            case "adaptive":
                return _scaled(output, length, self.axes[axis].outputs)
            case _:
                return Range(0, length)

    def covering(self, axis: int, input: Expr) -> Range:
        """Return the outputs whose windows span an input. A dilated one may have no tap there."""
        count = self.outputs[axis]
        match self.variant.windows.axes[axis]:
            case Sliding(_, stride, padding, _) as sliding:
                first = pin(ceil_div(T.max(input + (padding - sliding.span + 1), 0), stride))
                return Range(first, pin(T.min(T.truncdiv(input + padding, stride) + 1, count) - first))
            case Packed(chunk_size):
                # Short chunks move a token's chunk on by no more than they add to the count.
                lowest = pin(T.truncdiv(input, chunk_size))
                highest = lowest + count - T.truncdiv(self.inputs[axis], chunk_size)
                chunk = _last_at_most(self.chunk_starts, input, lowest, highest)
                end = self.chunk_starts[T.min(chunk + 1, count), 0]
                return Range(chunk, pin(self.variant.as_index(T.And(chunk < count, input < end))))
            case "adaptive":
                return _scaled(input, count, self.axes[axis].inputs)
            case _:
                return Range(0, 1)

    def counted_taps(self, axis: int, output: Expr) -> Expr:
        """Return this axis's factor of a mean's divisor."""
        sliding = self.variant.windows.axes[axis]
        if self.variant.windows.counts_padding and isinstance(sliding, Sliding):
            # Under ceil_mode, a window may reach past the padding.
            return T.min(self.inputs[axis] + 2 * sliding.padding - output * sliding.stride, sliding.kernel)
        return self.window(axis, output).count


def _scaled(index: Expr, length: Expr, parts: WideDivisor) -> Range:
    """Return what one of ``parts`` equal parts of ``length`` touches."""
    first = fast_divide(pin(index * length), parts)
    end = fast_divide(pin((index + 1) * length + T.cast(parts.value, index.dtype) - 1), parts)
    return Range(first, pin(end - first))


@macro
def _last_at_most(ascending: Buffer, value: Expr, lowest: Expr, highest: Expr) -> Expr:
    """Binary search, between two indices, for the last entry that is at most ``value``."""
    bounds = T.alloc_local((2,), lowest.dtype)
    bounds[0] = lowest
    bounds[1] = highest
    narrow_to_last(bounds, lambda index: ascending[index, 0] <= value)
    return bounds[0]


@dataclass(frozen=True)
class Place:
    """An input or an output, by its coordinates. Each property is computed where it is first asked for."""

    geometry: Geometry
    coordinates: list[Expr]

    @cached_property
    def position(self) -> Expr:
        """Of an input: the index that a maximum has there."""
        return pin(ravel(self.coordinates, self.geometry.inputs))

    @cached_property
    def first_position(self) -> Expr:
        """Of an output: the `position` of its window's first input."""
        firsts = [self.geometry.window(axis, at).first for axis, at in enumerate(self.coordinates)]
        return Place(self.geometry, firsts).position

    @cached_property
    def divisor(self) -> Expr:
        """Of an output: what its sum is divided by. That of an empty window is 1."""
        if (fixed := self.geometry.variant.windows.divisor) is not None:
            return T.float32(fixed)
        taps = (self.geometry.counted_taps(axis, at) for axis, at in enumerate(self.coordinates))
        return pin(prod(upcast(T.max(count, 1)) for count in taps))
