"""One pass over memory of a Stockham FFT, which needs no bit reversal.

A thread holds some 16 points in registers. In each stage it multiplies them by twiddle factors and takes
their DFT; between stages, the CTA exchanges points through padded shared memory. The first stage reads global
memory and the last writes it, both coalesced, so a row that fits shared memory makes one trip.

A longer row is a matrix, and takes the same steps one level up: a pass transforms the columns. A CTA then
takes neighbouring columns, and its lanes lie across those, so that they read whole sectors.
"""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from tileops.core import program
from tileops.fft.kernels.boundaries import Boundary, Source, Target
from tileops.fft.kernels.butterflies import Complex, dft, load, store, twiddled
from tileops.fft.kernels.factors import balanced_factors
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int64, Pointer, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous

_LINE_BYTES = 128  # A cache line, and one row of shared memory's banks.
_MIN_THREADS = 128
_MAX_TILE_BYTES = 64 * 1024  # Of a CTA that takes columns, so that two of them share an SM.
_REGISTER_BYTES = 128 * 1024  # For points: half of an SM's registers.


class Pass(NamedTuple):
    """DFTs of ``points`` in rows of ``length``. Those of the earlier passes multiply to ``done``."""

    dtype: str
    length: int
    points: int
    done: int
    source: Boundary
    target: Boundary
    pdl: bool

    @property
    def columns(self) -> int:
        """The DFTs in a row."""
        return self.length // self.points


class Launch(NamedTuple):
    source: Pointer
    target: Pointer
    spectrum: Pointer
    rows: Int64


class _Layout(NamedTuple):
    """How a CTA is laid out: it takes ``dfts``, with ``lanes`` threads for each.

    Attributes:
        log_padding: In shared memory, a point is left out after each ``1 << log_padding``.
        pitch: The points in shared memory from one DFT to the next.
    """

    radices: list[int]
    lanes: int
    dfts: int
    log_padding: int
    pitch: int
    ctas_per_sm: int


def _points_per_thread(points: int, dtype: str) -> int:
    """A short row needs enough lanes to fill a sector. Otherwise more than 16 points may save a stage."""
    if points < 128:
        return 4 if points < 32 else 8
    if dtype == "float64":
        return 16
    if points.bit_count() > 1:
        return 20
    return 32 if points > 4096 else 16


def _layout(step: Pass) -> _Layout:
    points = step.points
    point_bytes = 8 if step.dtype == "float32" else 16
    held = _points_per_thread(points, step.dtype)
    radices = balanced_factors(points, held)
    lanes = ceil_div(points, max(held // radices[0], 1) * radices[0])
    line = _LINE_BYTES // point_bytes
    dfts = max(_MIN_THREADS // lanes, 1)
    if step.columns > 1:
        dfts = max(dfts // line, 1) * line if points * _LINE_BYTES <= _MAX_TILE_BYTES else line // 2
    # The DFTs whose points one access reaches start in different banks.
    log_padding = 5 if radices[0] == 32 else 4
    padded = points + (points >> log_padding)
    skew = max(line // dfts, 1) if step.columns > 1 else min(lanes, line)
    in_registers = lanes * dfts * max(held, 16) * point_bytes
    # At other lengths a thread may have half as many points again in some stage.
    ctas_per_sm = _REGISTER_BYTES // (in_registers if points.bit_count() == 1 else 2 * in_registers)
    return _Layout(radices, lanes, dfts, log_padding, padded + (skew - padded) % line, max(ctas_per_sm, 1))


class _Butterfly(NamedTuple):
    """One of a thread's small DFTs in a stage, which is number ``index`` of the CTA's DFT ``slot``.

    A thread past the last butterfly repeats it, and stores nothing: only one that ``exists`` is written to
    shared memory. One past the last row repeats that row, and only a ``valid`` one reaches global memory.
    """

    slot: Expr
    index: Expr
    exists: Expr
    valid: Expr
    row: Expr
    column: Expr


class _Tile:
    """A CTA's DFTs on their way through the stages."""

    def __init__(self, step: Pass, launch: Launch) -> None:
        self.step = step
        self.layout = _layout(step)
        self.total = launch.rows * step.columns
        self.source = Source(step.source, launch.source, step.dtype, launch.spectrum, step.length)
        self.target = Target(step.target, launch.target, step.dtype)

    def transform(self, cta: Expr, shared: Buffer) -> None:
        step, radices = self.step, self.layout.radices
        for stage, radix in enumerate(radices):
            done = prod(radices[:stage])
            count = step.points // radix
            is_last = stage == len(radices) - 1
            # The first pass writes each column's results side by side.
            butterflies = self._butterflies(cta, count, step.columns > 1 and not (is_last and step.done == 1))

            # Load and multiply by the twiddle factors, and take the DFTs.
            results = []
            for one in butterflies:
                if stage == 0:
                    values = self._read(one, radix)
                else:
                    places = self._places(one, one.index, range(0, step.points, count))
                    values = [load(shared, place) for place in places]
                    values = twiddled(values, pin(T.truncmod(one.index, done)), done * radix)
                results.append(dft(values))

            if not is_last or step.target.form == "packed":
                self._exchange(shared, butterflies, results, done)

        # Epilogue.
        for one, values in zip(butterflies, results, strict=True):
            self._write(shared, one, values)

    def _butterflies(self, cta: Expr, count: int, across: bool) -> list[_Butterfly]:
        """Return this thread's among a DFT's ``count``. Neighbours lie ``across`` DFTs, or in one."""
        lanes, dfts = self.layout.lanes, self.layout.dfts
        thread = T.get_thread_binding()
        slot = pin(thread % dfts if across else thread // lanes)
        lane = pin(thread // dfts if across else thread % lanes)
        unclamped = pin(T.cast(cta, "int64") * dfts + slot)
        number = pin(T.cast(T.min(unclamped, self.total - 1), "uint64"))
        columns = T.uint64(self.step.columns)
        row = pin(T.cast(T.truncdiv(number, columns), "int64"))
        column = pin(T.cast(T.truncmod(number, columns), "int32"))
        found = []
        for first in range(0, count, lanes):
            is_whole = first + lanes <= count
            index = pin(lane + first if is_whole else T.min(lane + first, count - 1))
            exists = is_whole or lane + first < count
            found.append(_Butterfly(slot, index, exists, T.And(exists, unclamped < self.total), row, column))
        return found

    def _read(self, one: _Butterfly, radix: int) -> list[Complex]:
        step = self.step
        first = pin(one.index * step.columns + one.column)
        values = self.source.read(one.row, first, range(0, step.length, step.length // radix))
        if step.done == 1:
            return values
        phase = pin(T.truncmod(one.column, step.done))
        return twiddled(values, phase * (step.points // radix), step.done * step.points, phase * one.index)

    def _places(self, one: _Butterfly, first: Expr, offsets: Sequence[int]) -> list[Expr]:
        """Return where in shared memory the points at ``offsets`` from ``first`` are."""
        shift = self.layout.log_padding
        start = pin(one.slot * self.layout.pitch + first)
        # Whole periods of the padding are split off, so that most addresses differ by a constant.
        parts = (divmod(offset, 1 << shift) for offset in offsets)
        return [
            start + ((first + rest) >> shift) + (offset + periods)
            for offset, (periods, rest) in zip(offsets, parts, strict=True)
        ]

    def _exchange(
        self, shared: Buffer, butterflies: list[_Butterfly], results: list[list[Complex]], done: int
    ) -> None:
        if done > 1:
            _barrier()  # Wait until all threads have read the last stage's points.
        for one, values in zip(butterflies, results, strict=True):
            first = _sorted_index(one.index, done, len(values))
            places = self._places(one, first, range(0, done * len(values), done))
            for place, value in zip(places, values, strict=True):
                store(shared, place, value, one.exists)
        _barrier()  # Wait for all threads' points.

    def _write(self, shared: Buffer, one: _Butterfly, values: list[Complex]) -> None:
        step = self.step
        offsets = range(0, step.points * step.done, step.points // len(values) * step.done)
        points = dict(zip(offsets, values, strict=True))
        if step.target.form == "packed":
            opposite = pin(step.points - one.index)
            places = self._places(one, pin(T.Select(one.index == 0, 0, opposite)), [0])
            places += self._places(one, opposite, [-offset for offset in offsets[1:]])
            self.target.write_packed(
                one.row, one.index, points, [load(shared, at) for at in places], one.valid
            )
        else:
            first = pin(_sorted_index(one.column, step.done, step.points) + one.index * step.done)
            self.target.write(one.row, first, points, one.valid)


def _sorted_index(index: Expr, done: int, radix: int) -> Expr:
    """Return where a DFT's first result goes. The others follow it ``done`` apart."""
    phase = pin(T.truncmod(index, done))
    return pin((index - phase) * radix + phase)


@macro
def _barrier() -> None:
    T.sync_threads()


@program(EXPLICIT_PASSES, by_address=True)
def stockham_pass(step: Pass) -> Any:
    return prim_func(Launch, partial(_kernel, step))


@macro
def _kernel(step: Pass, launch: Launch) -> None:
    tile = _Tile(step, launch)
    layout = tile.layout
    grid = T.cast(ceil_div(tile.total, layout.dfts), "int32")
    with T.Kernel(grid, threads=layout.lanes * layout.dfts, name="stockham_pass") as cta:
        shared = T.alloc_shared((layout.dfts * layout.pitch, 2), step.dtype)
        T.annotate_min_blocks_per_sm(layout.ctas_per_sm)
        wait_for_previous(step.pdl)
        tile.transform(cta, shared)
