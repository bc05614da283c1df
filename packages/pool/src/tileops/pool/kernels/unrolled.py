"""Small sliding windows, unrolled. A thread loads all that its tile of targets needs, and then reduces.

Which source goes to which target is known at compile time, and the only conditions are the predicates of
loads and stores. With the channels last, a thread has one vector of them. With the channels first, it has a
few rows and columns, so that overlapping windows share their loads and index arithmetic. It then moves
vectors along the rows if their widths allow that, and else single elements, with neighbouring lanes on
neighbouring windows. The program has both paths. Threads share what they load through L1, not shared memory.
"""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple, cast

from tileops.core import Kernel, program
from tileops.pool.kernels.arguments import THREADS, Arguments, Tile, Variant, as_vectors, locate_tile
from tileops.pool.kernels.call_spec import Extents, Operands, PoolCall, PoolFwdInterface, Sliding
from tileops.pool.kernels.geometry import Geometry, Place
from tileops.pool.kernels.reducers import (
    accumulate_vector,
    alloc_vectors,
    finalize_vector,
    load_if,
    reducer_for,
    store_if,
)
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, maths, pin
from tileops.tiles.arguments import Int32, flatten, prim_func
from tileops.tiles.indexing import ravel
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous

MAX_TAPS = 32
_FEW_TAPS = 9
_ROW_VECTOR = 4  # Elements. With 8, rows of 28 would have no vectors.

Offsets = tuple[int, ...]


class Tiling(NamedTuple):
    """A tile's extent along each axis, in sources and in targets; and the columns that move as one vector."""

    sources: Offsets
    targets: Offsets
    source_columns: int = 1
    target_columns: int = 1


def _taps(axes: Sequence[Sliding]) -> int:
    """A window's inputs; or if there are more, those from one window to the next."""
    return max(prod(axis.kernel for axis in axes), prod(axis.stride for axis in axes))


def tilings(variant: Variant) -> list[Tiling]:
    """Return the tiling for any sizes, and then the one for rows of whole vectors if there is such."""
    axes = cast(tuple[Sliding, ...], variant.windows.axes)

    def of_windows(rows: int, columns: int) -> Tiling:
        windows = (1, rows, columns)[-len(axes) :]
        inputs = tuple(count * axis.stride for count, axis in zip(windows, axes, strict=True))
        return Tiling(*variant.directed(inputs, windows))

    if not variant.planar:
        return [of_windows(1, 1)]
    rows = 2 if _taps(axes) <= _FEW_TAPS else 1
    run = _ROW_VECTOR // gcd(axes[-1].stride, _ROW_VECTOR)
    # With two windows a thread, each store of int64 indices would fill half of its sectors.
    in_a_row = 1 if variant.reduction == "argmax" else rows
    narrow = of_windows(2 * rows, 1) if len(axes) > 1 else of_windows(1, in_a_row)
    wide = of_windows(rows, run) if len(axes) > 1 else of_windows(1, rows * run)
    return [narrow, Tiling(*wide[:2], *(gcd(extents[-1], _ROW_VECTOR) for extents in wide[:2]))]


def _sources_of(variant: Variant, target: Offsets) -> list[Offsets]:
    """Return the sources of a target in row-major order, all as offsets from their tile's corner."""
    along = []
    for axis, at in zip(cast(tuple[Sliding, ...], variant.windows.axes), target, strict=True):
        taps = range(-axis.padding, axis.span - axis.padding, axis.dilation)
        if variant.is_backward:
            along.append(sorted((at - tap) // axis.stride for tap in taps if (at - tap) % axis.stride == 0))
        else:
            along.append([at * axis.stride + tap for tap in taps])
    return list(product(*along))


class _Patch:
    """The sources or the targets around a tile, by their offsets from its corner."""

    def __init__(
        self, geometry: Geometry, tile: Tile, inner: Expr, sizes: list[Expr], extents: Offsets, columns: int
    ) -> None:
        self._geometry = geometry
        self._sizes = sizes
        self._columns = columns
        self._corner = [pin(at * extent) for at, extent in zip(tile.coordinates, extents, strict=True)]
        self._places: dict[Offsets, Place] = {}
        # Offsets in memory count vectors.
        self._shift = columns.bit_length() - 1
        self._inner = inner
        self._start = pin((ravel(self._corner, sizes, tile.outer) >> self._shift) * inner + tile.inner)
        self._widths = [*sizes[:-1], pin(sizes[-1] >> self._shift)]

    def place(self, offsets: Offsets) -> Place:
        coordinates = [start + offset for start, offset in zip(self._corner, offsets, strict=True)]
        return self._places.setdefault(offsets, Place(self._geometry, coordinates))

    def split(self, offsets: Offsets) -> tuple[Offsets, int]:
        """Return the offsets at which an element's vector starts, and its column in that."""
        column = offsets[-1] % self._columns
        return (*offsets[:-1], offsets[-1] - column), column

    def contains(self, vector: Offsets) -> Expr:
        axes = zip(self.place(vector).coordinates, vector, self._sizes, strict=True)
        return reduce(T.And, [T.And(at >= 0, at < size) if by < 0 else at < size for at, by, size in axes])

    def address(self, vector: Offsets) -> Expr:
        steps = [*vector[:-1], vector[-1] >> self._shift]
        return self._start + ravel(steps, self._widths) * self._inner


class _Launch(NamedTuple):
    pool: Arguments
    tiling: Int32


@program(EXPLICIT_PASSES, by_address=True)
def unrolled_pool(variant: Variant) -> Any:
    return prim_func(_Launch, partial(_kernel, variant))


@macro
def _kernel(variant: Variant, launch: _Launch) -> None:
    reduce_tile = partial(_reduce_tile, variant, launch.pool, launch.pool.tensors(variant))
    grid = T.cast(ceil_div(launch.pool.tiles, THREADS), "int32")
    with T.Kernel(grid, threads=THREADS, prelude=maths.PRELUDE, name="unrolled_pool") as cta:
        tile = locate_tile(
            variant, launch.pool, pin(variant.as_index(cta) * THREADS + T.get_thread_binding())
        )
        wait_for_previous(variant.pdl)
        if not variant.planar or launch.tiling == 0:
            reduce_tile(tile, tilings(variant)[0])
        else:
            reduce_tile(tile, tilings(variant)[1])


def _reduce_tile(
    variant: Variant, arguments: Arguments, tensors: Sequence[list[Buffer]], tile: Tile, tiling: Tiling
) -> None:
    sources = as_vectors(tensors[0], variant.vector * tiling.source_columns)
    targets = as_vectors(tensors[1], variant.vector * tiling.target_columns)
    geometry = Geometry(variant, arguments.axes(variant))
    reducer = reducer_for(variant)
    inner = 1 if variant.planar else variant.as_index(arguments.inner.value)
    source_sizes, target_sizes = variant.directed(geometry.inputs, geometry.outputs)
    reading = _Patch(geometry, tile, inner, source_sizes, tiling.sources, tiling.source_columns)
    writing = _Patch(geometry, tile, inner, target_sizes, tiling.targets, tiling.target_columns)
    gathered = {target: _sources_of(variant, target) for target in product(*map(range, tiling.targets))}

    # Issue every load.
    vectors = sorted({reading.split(source)[0] for some in gathered.values() for source in some})
    loaded = {
        at: load_if(reading.contains(at), sources, reading.address(at), reducer.padding()) for at in vectors
    }

    # Reduce the targets one by one, and store each vector of them once it is complete.
    results = alloc_vectors(targets)
    for target, its_sources in gathered.items():
        place = writing.place(target)
        state = reducer.alloc(place)
        for source in its_sources:
            vector, column = reading.split(source)
            accumulate_vector(reducer, state, loaded[vector], column, reading.place(source), place)
        vector, column = writing.split(target)
        finalize_vector(reducer, state, results, column, place)
        if column == tiling.target_columns - 1:
            store_if(T.And(tile.valid, writing.contains(vector)), targets, writing.address(vector), results)


class UnrolledPoolKernel(Kernel, PoolFwdInterface):
    """Small sliding windows; see `unrolled_pool`."""

    replayable = True

    def __init__(self, variant: Variant) -> None:
        self.kernel = unrolled_pool(variant)
        self._variant = variant
        self._tilings = tilings(variant)

    @classmethod
    def refusal(cls, call: PoolCall) -> str | None:
        sliding = [axis for axis in call.windows.axes if isinstance(axis, Sliding)]
        if len(sliding) < len(call.windows.axes):
            return "takes only windows at a fixed stride"
        if (taps := _taps(sliding)) > MAX_TAPS:
            return f"takes windows and strides of at most {MAX_TAPS} elements, got {taps}"
        return None

    @classmethod
    def variant_for(cls, call: PoolCall) -> Variant:
        return Variant.of(call)

    def forward(self, operands: Operands, extents: Extents) -> None:
        source_sizes, target_sizes = self._variant.directed(extents.inputs, extents.outputs)
        wide = self._tilings[-1]
        fits = source_sizes[-1] % wide.source_columns + target_sizes[-1] % wide.target_columns == 0
        chosen = len(self._tilings) - 1 if fits else 0
        tiles = list(map(ceil_div, target_sizes, self._tilings[chosen].targets))
        arguments = Arguments.of(self._variant, operands, extents, tiles)
        self.kernel.on(operands.target)(*flatten(_Launch(arguments, chosen)))
