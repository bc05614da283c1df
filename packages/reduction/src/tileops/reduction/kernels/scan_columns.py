"""A scan down columns, with no transposing: a block takes a strip of them from top to bottom.

The strips are as narrow as it takes to give each SM one. In a turn, each thread scans a few rows of its
vector while the next are on their way, and the threads of a column meet in shared memory. Strips that are
still too few are cut into parts, whose totals are summed and scanned first: that reads the input twice.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels import reduce_launch
from tileops.reduction.kernels.call_spec import Cut, ScanCall, ScanFwdInterface
from tileops.reduction.kernels.reduce_columns import reduce_columns
from tileops.reduction.kernels.reducers import REDUCERS
from tileops.reduction.kernels.scan_rows import Variant
from tileops.reduction.kernels.states import THREADS
from tileops.reduction.kernels.teams import (
    Effort,
    Teams,
    blocks_for,
    ceil_div,
    column_vector,
    log2_up,
    start_column,
)
from tileops.tiles import T, macro, maths, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous

_TURNS_WORTH_TWO_LAUNCHES = 8


class ScanColumnsKernel(Kernel, ScanFwdInterface):
    """The schedule for an outer or a middle axis."""

    replayable = True

    def __init__(self, variant: Variant, effort: Effort, sm_count: int) -> None:
        self.init_config(effort)
        self.kernel = scan_columns(variant, effort.depth)
        self._variant, self._sm_count = variant, sm_count
        reducer, dtype, cast, vector, overlap = variant
        self._wide = maths.arithmetic_type(cast)
        self._totals = reduce_columns(
            reduce_launch.Variant(reducer, dtype, cast, (self._wide,), vector, 4, overlap)
        )
        self._carries = scan_columns(Variant(reducer, self._wide, self._wide, 1, overlap), effort.depth)

    @classmethod
    def refusal(cls, call: ScanCall) -> str | None:
        return "takes no innermost axis" if call.cut.inner == 1 else None

    @classmethod
    def candidates(cls, call: ScanCall) -> Sequence[Effort]:
        return [Effort(depth, 8, lanes) for depth in (8, 4) for lanes in (8, 4, 32)]

    @classmethod
    def entry_for(cls, call: ScanCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        variant = Variant.of(call, column_vector(call.cut.inner, call.dtype, call.cast))
        identity = variant, config or cls.candidates(call)[0], call.sm_count
        return identity, partial(cls, *identity)

    def forward(self, x: Tensor, cut: Cut) -> Tensor:
        y = x.new_empty(x.shape, dtype=getattr(torch, self._variant.cast))
        sizes, carries = (cut.outer, cut.length, cut.inner // self._variant.vector), None
        teams = self._teams(*sizes, self._variant.vector)
        if teams.parts > 1:
            parts = cut.outer, teams.parts, cut.inner
            totals, carries = (x.new_empty(parts, dtype=getattr(torch, self._wide)) for _ in "tc")
            self._totals.on(x)(x, totals, None, None, None, *sizes, sizes[1] * sizes[2], *teams, 1, 0, 0.0)
            self._carries.on(x)(totals, carries, None, *parts, self._teams(*parts, 1).shift, 1, teams.parts)
        self.kernel.on(x)(x, y, carries, *sizes, *teams)
        return y

    def _teams(self, outer: int, length: int, inner: int, vector: int) -> Teams:
        effort, columns, most = self.config, outer * inner, log2_up(THREADS)
        lanes, sector = (effort.lanes, 2) if vector > 1 else (4 * effort.lanes, 16)
        one_each = columns * 10 // (9 * self._sm_count)
        across = max(columns // (effort.waves * self._sm_count), min(lanes, one_each), sector)
        shift = min(across.bit_length() - 1, log2_up(inner), most)
        shift = max(shift, most - log2_up(ceil_div(length, effort.depth)))
        a_turn, strips = effort.depth * THREADS >> shift, ceil_div(columns, 1 << shift)
        turns, parts = ceil_div(length, a_turn), 1
        if 3 * strips < self._sm_count and turns > _TURNS_WORTH_TWO_LAUNCHES:
            parts = min(turns, 4 * self._sm_count // strips)
        span = min(ceil_div(turns, parts) * a_turn, 2**30)
        return Teams(shift, ceil_div(length, span), span)


@program(EXPLICIT_PASSES, by_address=True)
def scan_columns(variant: Variant, depth: int) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        source: T.ptr, result: T.ptr, carried: T.ptr,
        outer: T.int64, length: T.int64, inner: T.int64, shift: T.int32, parts: T.int32, span: T.int32,
    ):
        dtypes = variant.dtype, variant.cast, maths.arithmetic_type(variant.cast)
        typed = zip((source, result, carried), dtypes, strict=True)
        tensors = [vectors_at(address, variant.vector, dtype) for address, dtype in typed]
        _schedule(variant, depth, tensors, (outer, length, inner), (shift, parts, span))
    # fmt: on

    return main


@macro
def _schedule(variant: Variant, depth: int, tensors: Any, sizes: Any, teams: Any) -> None:
    (x, y, carries), (outer, length, inner), (shift, parts, span) = tensors, sizes, teams
    vector, steps, lanes = variant.vector, tuple(range(depth)), tuple(range(variant.vector))
    fold: Any = REDUCERS[variant.reducer](str(carries.dtype))
    with T.Kernel(blocks_for(outer * inner, 1 << shift), parts, threads=THREADS, name="scan_columns") as (
        block,
        part,
    ):
        thread, column = T.get_thread_binding(), start_column(block, outer, inner, shift)
        ahead, results = T.alloc_local((depth, vector), x.dtype), T.alloc_local((vector,), y.dtype)
        values = T.alloc_local((depth, vector), carries.dtype)
        carry, total, lead = (T.alloc_local((vector,), carries.dtype) for _ in "ctl")
        shared = T.alloc_shared((2, vector, THREADS), carries.dtype, scope="shared")
        rows = pin(T.cast(T.min(length - T.cast(part, "int64") * span, span), "int32"))
        start = pin((column.outer * length + T.cast(part, "int64") * span) * inner + column.inner)
        a_turn, levels = pin(column.groups * depth), pin(log2_up(THREADS) - shift)
        wait_for_previous(variant.overlap)
        _read(x, ahead, start, inner, column.group * depth, rows)
        for v in lanes:
            carry[v] = fold.empty()[0]
            if part > 0:
                carry[v] = carries[(column.outer * parts + part - 1) * inner + column.inner, v]
        for turn in T.serial(T.ceildiv(rows, a_turn)):
            first = pin(turn * a_turn + column.group * depth)
            # Rows past the end repeat the last one. They come after all that is written.
            for step in steps:
                for v in lanes:
                    value = maths.rounded(ahead[step, v], variant.cast)
                    values[step, v] = fold.combine(values[step - 1, v], value) if step else value
            if first + a_turn < rows:
                _read(x, ahead, start, inner, first + a_turn, rows)
            for v in lanes:
                total[v] = values[depth - 1, v]
            # Each barrier has the other half of the shared memory than the one before.
            for level in T.serial(levels + 1):
                half = pin((turn * (levels + 1) + level) & 1)
                for v in lanes:
                    shared[half, v, thread] = total[v]
                T.sync_threads()
                if column.group >> level > 0:
                    for v in lanes:
                        total[v] = fold.combine(shared[half, v, thread - (1 << (shift + level))], total[v])
            last = pin((turn * (levels + 1) + levels) & 1)
            for v in lanes:
                lead[v] = carry[v]
                if column.group > 0:
                    lead[v] = fold.combine(carry[v], shared[last, v, thread - (1 << shift)])
                carry[v] = fold.combine(carry[v], shared[last, v, thread | (THREADS - (1 << shift))])
            for step in steps:
                if column.real and first + step < rows:
                    for v in lanes:
                        results[v] = maths.convert(fold.combine(lead[v], values[step, v]), variant.cast)
                    place = pin(start + inner * (first + step))
                    for v in T.vectorized(vector):
                        y[place, v] = results[v]


@macro
def _read(x: Any, held: Any, start: Any, inner: Any, first: Any, rows: Any) -> None:
    for step in tuple(range(int(held.shape[0]))):
        place = pin(start + inner * T.min(first + step, rows - 1))
        for v in T.vectorized(int(held.shape[1])):
            held[step, v] = x[place, v]
