"""What both schedules are compiled for and launched with, and how a thread finds its part of the targets."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from tileops.pool.kernels.call_spec import Extents, Operands, PoolCall, Reduction, Windows
from tileops.tiles import Buffer, Expr, T, pin
from tileops.tiles.arguments import Int64, Pointer
from tileops.tiles.host import VECTOR_BYTES, dtype_name
from tileops.tiles.language import vectors_at
from tileops.tiles.maths import WideDivisor, fast_divide
from tileops.tiles.strided import View

LOG_THREADS = 8
THREADS = 1 << LOG_THREADS
MAX_RANK = 3
_INDEXED = ("argmax", "max_bwd")
_MAX_INDEX_VECTOR = 4  # A longer vector of int64 would leave each access a part of many sectors.


class Variant(NamedTuple):
    """What a program is compiled for; see `PoolCall`.

    Attributes:
        vector: The neighbouring elements of ``inner`` that a thread takes.
        pdl: Whether it uses programmatic dependent launch.
    """

    reduction: Reduction
    windows: Windows
    dtype: str
    planar: bool
    vector: int
    index_dtype: str
    pdl: bool

    @classmethod
    def of(cls, call: PoolCall) -> "Variant":
        widest = _MAX_INDEX_VECTOR if call.reduction in _INDEXED else VECTOR_BYTES // call.dtype.itemsize
        return cls(
            reduction=call.reduction,
            windows=call.windows,
            dtype=dtype_name(call.dtype),
            planar=call.planar,
            vector=min(call.alignment, widest),
            index_dtype=call.index_dtype,
            pdl=call.arch >= 90,
        )

    @property
    def is_backward(self) -> bool:
        return self.reduction.endswith("_bwd")

    @property
    def has_indices(self) -> bool:
        return self.reduction in _INDEXED

    def directed(self, inputs: Any, outputs: Any) -> tuple[Any, Any]:
        """Return which of the two belongs to the sources, and which to the targets."""
        return (outputs, inputs) if self.is_backward else (inputs, outputs)

    def as_index(self, value: Expr) -> Expr:
        return T.cast(value, self.index_dtype)


class AxisSizes(NamedTuple):
    """A pooled axis. ``tiles`` counts the threads' parts of a target along it."""

    inputs: WideDivisor = WideDivisor()
    outputs: WideDivisor = WideDivisor()
    tiles: WideDivisor = WideDivisor()


class Arguments(NamedTuple):
    """The launch arguments of both schedules.

    Attributes:
        tiles: Their count over all axes, ``outer`` and ``inner`` included.
        inner: In vectors.
    """

    source: Pointer
    target: Pointer
    indices: Pointer
    tiles: Int64
    inner: WideDivisor
    axis0: AxisSizes = AxisSizes()
    axis1: AxisSizes = AxisSizes()
    axis2: AxisSizes = AxisSizes()

    @classmethod
    def of(cls, variant: Variant, operands: Operands, extents: Extents, tiles: Sequence[int]) -> "Arguments":
        """On the host. ``tiles`` has their count along each pooled axis."""
        inner = extents.inner // variant.vector
        axes = []
        for axis, *sizes, count in zip(variant.windows.axes, *extents[1:3], tiles, strict=True):
            inputs, outputs = map(WideDivisor.of if axis == "adaptive" else WideDivisor, sizes)
            axes.append(AxisSizes(inputs, outputs, WideDivisor.of(count)))
        total = extents.outer * prod(tiles) * inner
        return cls(operands.source, operands.target, operands.indices, total, WideDivisor.of(inner), *axes)

    def axes(self, variant: Variant) -> tuple[AxisSizes, ...]:
        return (self.axis0, self.axis1, self.axis2)[: len(variant.windows.axes)]

    def tensors(self, variant: Variant) -> tuple[list[Buffer], list[Buffer]]:
        """In the program, before its kernel: the sources and the targets, for `as_vectors`."""
        sources, targets = ([vectors_at(at, 1, variant.dtype)] for at in (self.source, self.target))
        if variant.has_indices:
            (sources if variant.is_backward else targets).append(vectors_at(self.indices, 1, "int64"))
        return sources, targets


def as_vectors(tensors: Sequence[Buffer], vector: int) -> list[View]:
    """Return the tensors as runs of ``vector`` elements."""
    return [View(T.view(tensor, (tensor.shape[0] // vector, vector)), (1,)) for tensor in tensors]


class Tile(NamedTuple):
    """A thread's part of the targets. Threads past the last tile repeat it, and are not ``valid``."""

    outer: Expr
    coordinates: list[Expr]
    inner: Expr
    valid: Expr


def locate_tile(variant: Variant, arguments: Arguments, number: Expr) -> Tile:
    """Return the tile of that number, counting along ``inner`` first."""
    total = variant.as_index(arguments.tiles)
    rest = pin(T.min(number, total - 1))
    divisors = [axis.tiles for axis in arguments.axes(variant)]
    found = [0] if variant.planar else []
    for divisor in reversed(divisors if variant.planar else [*divisors, arguments.inner]):
        quotient = fast_divide(rest, divisor)
        found.insert(0, pin(rest - quotient * variant.as_index(divisor.value)))
        rest = quotient
    return Tile(rest, found[:-1], found[-1], pin(number < total))
