"""Any windows, by loops whose bounds are run-time values. A tile is one vector of a target.

In the forward pass a thread group shares a window, and merges its accumulators at the end. With the channels
first, a group's lanes are neighbours, so that they read a row together. With the channels last, neighbours
take neighbouring vectors, and a group grows only to fill the GPU. An input lies in few windows, so the
backward pass has no groups, and a thread takes several tiles.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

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
from tileops.pool.kernels.call_spec import Axis, Extents, Packed, PoolCall, PoolFwdInterface, Sliding
from tileops.pool.kernels.chunks import find_chunk_starts
from tileops.pool.kernels.geometry import Geometry, Place, Range, flat_position
from tileops.pool.kernels.reducers import (
    accumulate_vector,
    alloc_vectors,
    finalize_vector,
    reducer_for,
    store_if,
)
from tileops.tiles import Expr, T, ceil_div, macro, maths, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.reduce import LOG_WARP_SIZE, State, cta_merge, cta_merge_strided

_LOADS_IN_FLIGHT = 4
_BACKWARD_TILES = 4  # For each thread.
_THREADS_PER_SM = 1024  # With that many loads in flight each, enough to saturate memory.


class _Launch(NamedTuple):
    """A thread group has ``1 << log_columns`` lanes along the last axis, and likewise on the one before."""

    pool: Arguments
    chunk_starts: Pointer
    log_rows: Int32 = 0
    log_columns: Int32 = 0


class _Gatherer:
    """A program's tensors, and the steps that both passes take."""

    def __init__(self, variant: Variant, launch: _Launch) -> None:
        self.variant = variant
        self.reducer = reducer_for(variant)
        chunk_starts = vectors_at(launch.chunk_starts, 1, "int64")
        self.geometry = Geometry(variant, launch.pool.axes(variant), chunk_starts)
        self._inner = 1 if variant.planar else variant.as_index(launch.pool.inner.size)
        self._sources, self._targets = (
            as_vectors(some, variant.vector) for some in launch.pool.tensors(variant)
        )
        self._sizes = variant.directed(self.geometry.inputs, self.geometry.outputs)

    def gather(self, tile: Tile, ranges: list[Range], unroll: int) -> State:
        """Return the accumulator of the sources in ``ranges``."""
        target = Place(self.geometry, tile.coordinates)
        state = self.reducer.alloc(target)

        def visit(*at: Expr) -> None:
            source = Place(self.geometry, list(at[-len(ranges) :]))
            offset = pin(self._offset(tile, source, self._sizes[0]))
            loaded = alloc_vectors(self._sources)
            for view, registers in zip(self._sources, loaded, strict=True):
                view.load((offset,), registers)
            accumulate_vector(self.reducer, state, loaded, 0, source, target)

        _nested_loops(*[Range(0, 1)] * (MAX_RANK - len(ranges)), *ranges, unroll, visit)
        return state

    def store(self, tile: Tile, state: State, valid: Expr) -> None:
        target = Place(self.geometry, tile.coordinates)
        results = alloc_vectors(self._targets)
        finalize_vector(self.reducer, state, results, 0, target)
        store_if(valid, self._targets, self._offset(tile, target, self._sizes[1]), results)

    def _offset(self, tile: Tile, place: Place, sizes: list[Expr]) -> Expr:
        return flat_position(place.coordinates, sizes, tile.outer) * self._inner + tile.inner


@macro
def _nested_loops(planes: Range, rows: Range, columns: Range, unroll: int, visit: Any) -> None:
    for d in T.unroll(planes.count, unroll_factor=1):
        for h in T.unroll(rows.count, unroll_factor=1):
            for w in T.unroll(columns.count, unroll_factor=unroll):
                visit(
                    planes.first + d * planes.step,
                    rows.first + h * rows.step,
                    columns.first + w * columns.step,
                )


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
        state = gatherer.gather(tile, _lane_ranges(gatherer.geometry, launch, tile, lane), _LOADS_IN_FLIGHT)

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
        for i in T.unroll(_BACKWARD_TILES):
            tile = locate_tile(variant, launch.pool, pin(first + i * THREADS))
            ranges = [gatherer.geometry.covering(axis, at) for axis, at in enumerate(tile.coordinates)]
            gatherer.store(tile, gatherer.gather(tile, ranges, 1), tile.valid)


def _typical_taps(axis: Axis, inputs: int, outputs: int) -> int:
    if isinstance(axis, Sliding):
        return axis.kernel
    return axis.chunk_size if isinstance(axis, Packed) else ceil_div(inputs, outputs)


def _log_lanes(taps: int, most: int) -> int:
    """The lanes among which ``taps`` leave each enough loads to have in flight."""
    return max(0, min((taps // _LOADS_IN_FLIGHT).bit_length() - 1, most))


def _log_columns(planar: bool, columns: int, log_wanted: int) -> int:
    return _log_lanes(columns, max(log_wanted, LOG_WARP_SIZE if planar else 0))


def _log_rows(rows: int, log_columns: int, log_wanted: int) -> int:
    return max(0, min(rows.bit_length() - 1, log_wanted - log_columns))


def _log_wanted(tiles: int, sm_count: int) -> int:
    """The lanes of a group at which the threads fill the GPU."""
    return min((ceil_div(sm_count * _THREADS_PER_SM, tiles) - 1).bit_length(), LOG_THREADS)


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

    def forward(
        self,
        sources: Sequence[Tensor],
        targets: Sequence[Tensor],
        extents: Extents,
        cu_seqlens: Tensor | None,
    ) -> None:
        variant = self._variant
        chunk_starts = None
        if cu_seqlens is not None:
            chunk_size = _typical_taps(variant.windows.axes[0], *extents.inputs, *extents.outputs)
            chunk_starts = find_chunk_starts(cu_seqlens, chunk_size, *extents.inputs, *extents.outputs)
        tiles = variant.directed(extents.inputs, extents.outputs)[1]
        arguments = Arguments.of(variant, sources, targets, extents, tiles)
        group = () if variant.is_backward else self._group(extents, arguments.tiles)
        self.kernel.on(targets[0])(*flatten(_Launch(arguments, chunk_starts, *group)))

    def _group(self, extents: Extents, tiles: int) -> tuple[int, int]:
        *_, rows, columns = (
            1,
            *map(_typical_taps, self._variant.windows.axes, extents.inputs, extents.outputs),
        )
        log_wanted = at_launch(_log_wanted, tiles, self._sm_count)
        log_columns = at_launch(_log_columns, self._variant.planar, columns, log_wanted)
        return at_launch(_log_rows, rows, log_columns, log_wanted), log_columns
