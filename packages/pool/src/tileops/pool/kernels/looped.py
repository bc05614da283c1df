"""Any windows, by loops whose bounds are run-time values. A tile is one vector of a target.

In the forward pass a thread group shares a window, and merges its accumulators at the end. With the channels
first, a group's lanes are neighbours, so that they read a row together. With the channels last, neighbours
take neighbouring vectors, and a group grows only to fill the GPU. An input lies in few windows, so the
backward pass has no groups, and a thread takes several tiles.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tileops.core import Kernel, program
from tileops.core.symbolic import at_launch
from tileops.pool.kernels.arguments import (
    LOG_THREADS,
    MAX_RANK,
    THREADS,
    Arguments,
    Tile,
    Variant,
    as_vectors,
    locate_tile,
)
from tileops.pool.kernels.call_spec import (
    Axis,
    Extents,
    Operands,
    Packed,
    PoolCall,
    PoolFwdInterface,
    Sliding,
)
from tileops.pool.kernels.chunks import find_chunk_starts
from tileops.pool.kernels.geometry import Geometry, Place, Range
from tileops.pool.kernels.reducers import (
    accumulate_vector,
    alloc_vectors,
    finalize_vector,
    load_if,
    reducer_for,
    store_if,
)
from tileops.pool.kernels.spread import spread_planes, spreads
from tileops.tiles import Expr, T, ceil_div, macro, maths, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.indexing import ravel
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.reduce import LOG_WARP_SIZE, State, cta_merge, cta_merge_strided

_BACKWARD_TILES = 4  # For each thread.


class _Launch(NamedTuple):
    """A thread group has ``1 << log_columns`` lanes along the last axis, and likewise on the one before."""

    pool: Arguments
    chunk_starts: Pointer
    log_rows: Int32 = 0
    log_columns: Int32 = 0


def _loads_in_flight(variant: Variant) -> int:
    """Windows of one axis have long rows. On the short rows of others, more loads would be predicated off."""
    if variant.is_backward:
        return 1
    loads = 8 if variant.vector < 4 else 4
    return 2 * loads if len(variant.windows.axes) == 1 else loads


def _threads_per_sm(variant: Variant) -> int:
    """Return how many saturate memory. More would only narrow what neighbours read of a pixel's channels."""
    return 448 if len(variant.windows.axes) == 1 else 1024


class _Gatherer:
    """A program's tensors, and the steps that both passes take."""

    def __init__(self, variant: Variant, launch: _Launch) -> None:
        self.variant = variant
        self.reducer = reducer_for(variant)
        chunk_starts = vectors_at(launch.chunk_starts, 1, "int64")
        self.geometry = Geometry(variant, launch.pool.axes(variant), chunk_starts)
        self._inner = 1 if variant.planar else variant.as_index(launch.pool.inner.value)
        self._sources, self._targets = (
            as_vectors(some, variant.vector) for some in launch.pool.tensors(variant)
        )
        self._sizes = variant.directed(self.geometry.inputs, self.geometry.outputs)

    def gather(self, tile: Tile, ranges: list[Range]) -> State:
        """Return the accumulator of the sources in ``ranges``."""
        target = Place(self.geometry, tile.coordinates)
        state = self.reducer.alloc(target)
        unroll = _loads_in_flight(self.variant)
        *leading, columns = ranges

        def visit(plane: Expr, row: Expr, done: Expr) -> None:
            """Take the next ``unroll`` columns, of which all but the first may lie past the end."""
            above = [plane, row][2 - len(leading) :]
            first = pin(columns.first + done * columns.step)
            sources = [Place(self.geometry, [*above, first + i * columns.step]) for i in range(unroll)]
            start = pin(self._offset(tile, sources[0], self._sizes[0]))
            left = pin(columns.count - done)
            loaded = [
                load_if(
                    i == 0 or i < left,
                    self._sources,
                    start + i * columns.step * self._inner,
                    self.reducer.padding(),
                )
                for i in range(unroll)
            ]
            for registers, source in zip(loaded, sources, strict=True):
                accumulate_vector(self.reducer, state, registers, 0, source, target)

        _nested_loops(*[Range(0, 1)] * (MAX_RANK - len(ranges)), *leading, columns.count, unroll, visit)
        return state

    def store(self, tile: Tile, state: State, valid: Expr) -> None:
        target = Place(self.geometry, tile.coordinates)
        results = alloc_vectors(self._targets)
        finalize_vector(self.reducer, state, results, 0, target)
        store_if(valid, self._targets, self._offset(tile, target, self._sizes[1]), results)

    def _offset(self, tile: Tile, place: Place, sizes: list[Expr]) -> Expr:
        return ravel(place.coordinates, sizes, tile.outer) * self._inner + tile.inner


@macro
def _nested_loops(planes: Range, rows: Range, columns: Expr, unroll: int, visit: Callable[..., None]) -> None:
    for d in T.unroll(planes.count, unroll_factor=1):
        for h in T.unroll(rows.count, unroll_factor=1):
            for w in T.unroll(ceil_div(columns, unroll), unroll_factor=1):
                visit(planes.first + d * planes.step, rows.first + h * rows.step, w * unroll)


def _share_of(whole: Range, lane: Expr, log_lanes: Expr) -> Range:
    """Return a lane's part of a range, which the lanes take in turn."""
    count = pin((whole.count - lane + ((1 << log_lanes) - 1)) >> log_lanes)
    step = pin(T.cast(whole.step, count.dtype) << log_lanes)
    return Range(pin(whole.first + T.cast(lane, count.dtype) * whole.step), count, step)


@program(EXPLICIT_PASSES, by_address=True)
def looped_pool(variant: Variant) -> Any:
    return prim_func(_Launch, partial(_backward if variant.is_backward else _forward, variant))


@macro
def _forward(variant: Variant, launch: _Launch) -> None:
    gatherer = _Gatherer(variant, launch)
    log_lanes = launch.log_rows + launch.log_columns
    log_groups = LOG_THREADS - log_lanes
    grid = T.cast((launch.pool.tiles + ((1 << log_groups) - 1)) >> log_groups, "int32")
    with T.Kernel(grid, threads=THREADS, prelude=maths.PRELUDE, name="looped_pool") as cta:
        # Prologue: find this thread's group, and its lane in that.
        thread = T.get_thread_binding()
        group = pin(thread >> log_lanes if variant.planar else thread & ((1 << log_groups) - 1))
        lane = pin(thread & ((1 << log_lanes) - 1) if variant.planar else thread >> log_groups)
        tile = locate_tile(variant, launch.pool, pin((variant.as_index(cta) << log_groups) + group))
        wait_for_previous(variant.pdl)

        # Mainloop.
        state = gatherer.gather(tile, _lane_ranges(gatherer.geometry, launch, tile, lane))

        # Epilogue: the first lane gets the group's result.
        if variant.planar:
            cta_merge(state, THREADS, log_lanes)
        else:
            cta_merge_strided(state, THREADS, log_groups, broadcast=False)
        gatherer.store(tile, state, T.And(tile.valid, lane == 0))


def _lane_ranges(geometry: Geometry, launch: _Launch, tile: Tile, lane: Expr) -> list[Range]:
    ranges = [geometry.window(axis, at) for axis, at in enumerate(tile.coordinates)]
    ranges[-1] = _share_of(ranges[-1], lane & ((1 << launch.log_columns) - 1), launch.log_columns)
    if len(ranges) > 1:
        ranges[-2] = _share_of(ranges[-2], lane >> launch.log_columns, launch.log_rows)
    return ranges


@macro
def _backward(variant: Variant, launch: _Launch) -> None:
    gatherer = _Gatherer(variant, launch)
    grid = T.cast(ceil_div(launch.pool.tiles, THREADS * _BACKWARD_TILES), "int32")
    with T.Kernel(grid, threads=THREADS, name="looped_pool_bwd") as cta:
        first = pin(variant.as_index(cta) * (THREADS * _BACKWARD_TILES) + T.get_thread_binding())
        wait_for_previous(variant.pdl)
        _gather_gradients(gatherer, launch, [first + i * THREADS for i in range(_BACKWARD_TILES)])


def _gather_gradients(gatherer: _Gatherer, launch: _Launch, numbers: list[Expr]) -> None:
    """All stores come last, since no load can be moved ahead of one."""
    tiles = [locate_tile(gatherer.variant, launch.pool, pin(number)) for number in numbers]
    states = []
    for tile in tiles:
        ranges = [gatherer.geometry.covering(axis, at) for axis, at in enumerate(tile.coordinates)]
        states.append(gatherer.gather(tile, ranges))
    for tile, state in zip(tiles, states, strict=True):
        gatherer.store(tile, state, tile.valid)


def _typical_taps(axis: Axis, inputs: int, outputs: int) -> int:
    if isinstance(axis, Sliding):
        return axis.kernel
    return axis.chunk_size if isinstance(axis, Packed) else ceil_div(inputs, outputs)


def _log_lanes(work: int, per_lane: int, *limits: int) -> int:
    """Return the log of the lanes that leave each ``per_lane`` of the work, up to the largest limit."""
    return min((ceil_div(work, per_lane) - 1).bit_length(), max(*limits, 0))


class LoopedPoolKernel(Kernel, PoolFwdInterface):
    """Any windows; see `looped_pool`."""

    general = True
    replayable = True

    def __init__(self, variant: Variant, sm_count: int) -> None:
        self.kernel = looped_pool(variant)
        self._variant = variant
        self._sm_count = sm_count

    @classmethod
    def variant_for(cls, call: PoolCall) -> Variant:
        return Variant.of(call)

    def forward(self, operands: Operands, extents: Extents) -> None:
        variant = self._variant
        chunk_starts = None
        if operands.cu_seqlens is not None and isinstance(axis := variant.windows.axes[0], Packed):
            chunk_starts = find_chunk_starts(
                operands.cu_seqlens, axis.chunk_size, *extents.inputs, *extents.outputs
            )
        tiles = variant.directed(extents.inputs, extents.outputs)[1]
        arguments = Arguments.of(variant, operands, extents, tiles)
        if spreads(variant, extents):
            spread_planes(variant).on(operands.target)(*flatten(arguments))
            return
        group = () if variant.is_backward else self._group(extents, arguments.tiles)
        self.kernel.on(operands.target)(*flatten(_Launch(arguments, chunk_starts, *group)))

    def _group(self, extents: Extents, tiles: int) -> tuple[int, int]:
        variant = self._variant
        *_, rows, columns = 1, *map(_typical_taps, variant.windows.axes, extents.inputs, extents.outputs)
        filling = at_launch(_log_lanes, self._sm_count * _threads_per_sm(variant), tiles, LOG_THREADS)
        # With the channels first, up to a warp reads a row together, or several rows that are adjacent.
        in_a_row = LOG_WARP_SIZE if variant.planar else 0
        in_rows = in_a_row if extents.outputs[-1] == 1 else 0
        log_columns = at_launch(_log_lanes, columns, _loads_in_flight(variant), filling, in_a_row)
        return at_launch(_log_lanes, rows, 1, filling - log_columns, in_rows - log_columns), log_columns
