"""Softmax and its gradients down columns: a block reads them for their totals, and again to write them.

The threads lie as in `reduce_columns`. The second read comes from the caches as far as they reach. Short
columns stay in registers, and are read once.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels.call_spec import Cut, SoftmaxCall, SoftmaxFwdInterface
from tileops.reduction.kernels.softmax_forms import FORMS, Form, Variant
from tileops.reduction.kernels.states import THREADS, States, meet_down, new_states
from tileops.reduction.kernels.teams import (
    Effort,
    blocks_for,
    ceil_div,
    column_vector,
    down_columns,
    in_turns,
    log2_up,
    shares,
    start_column,
)
from tileops.tiles import T, macro, maths, pin
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous

_MOST_HELD = 128  # Rows. More would leave a row of the block less than a cache line.


@dataclass(frozen=True)
class ColumnsConfig:
    """With ``held``, a column has enough threads that none takes more than ``effort.depth`` rows.

    A thread takes at most so many ``columns``.
    """

    effort: Effort
    held: bool = False
    columns: int = 8


class SoftmaxColumnsKernel(Kernel, SoftmaxFwdInterface):
    """The schedule for an outer or a middle axis."""

    replayable = True

    def __init__(self, variant: Variant, config: ColumnsConfig, sm_count: int) -> None:
        self.init_config(config)
        self.kernel = softmax_columns(variant, config.effort.depth, config.held)
        self._variant, self._sm_count = variant, sm_count

    @classmethod
    def refusal(cls, call: SoftmaxCall) -> str | None:
        return "takes no innermost axis" if call.cut.inner == 1 else None

    @classmethod
    def candidates(cls, call: SoftmaxCall) -> Sequence[ColumnsConfig]:
        depth = 8 if column_vector(call.cut.inner, call.dtype, call.cast) == 1 else 4
        held = (
            ColumnsConfig(Effort(8), True, 4)
            if FORMS[call.form].inputs == 1
            else ColumnsConfig(Effort(4), True)
        )
        twice = [ColumnsConfig(Effort(depth, waves, lanes)) for waves in (8, 4) for lanes in (8, 4, 32)]
        return [held, *twice] if held.effort.depth < call.cut.length <= _MOST_HELD else twice

    @classmethod
    def entry_for(cls, call: SoftmaxCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        dtypes = dtype_name(call.dtype), dtype_name(call.cast)
        config = config or cls.candidates(call)[0]
        vector = min(column_vector(call.cut.inner, call.dtype, call.cast), config.columns)
        identity = Variant(call.form, *dtypes, vector, overlap=call.arch >= 90), config, call.sm_count
        return identity, partial(cls, *identity)

    def forward(self, inputs: Sequence[Tensor], cut: Cut) -> Tensor:
        x, vector = inputs[0], self._variant.vector
        y = x.new_empty(x.shape, dtype=getattr(torch, self._variant.cast))
        if self.config.held:
            shift = log2_up(THREADS) - log2_up(ceil_div(cut.length, self.config.effort.depth))
        else:
            shift = down_columns(cut, vector, self.config.effort, self._sm_count).shift
        self.kernel.on(x)(*(*inputs, None)[:2], y, cut.outer, cut.length, cut.inner // vector, shift)
        return y


@program(EXPLICIT_PASSES, by_address=True)
def softmax_columns(variant: Variant, depth: int, held: bool) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        first: T.ptr,
        second: T.ptr,
        result: T.ptr,
        outer: T.int64,
        length: T.int64,
        inner: T.int64,
        shift: T.int32,
    ):
        sources = [vectors_at(a, variant.vector, variant.dtype) for a in (first, second)[: variant.inputs]]
        target = vectors_at(result, variant.vector, variant.cast)
        _schedule(FORMS[variant.form](variant), depth, held, sources, target, (outer, length, inner, shift))

    return main


@macro
def _schedule(form: Form, depth: int, held: bool, sources: Any, result: Any, sizes: Any) -> None:
    (outer, length, inner, shift), variant = sizes, form.variant
    blocks = blocks_for(outer * inner, 1 << shift)
    with T.Kernel(blocks, threads=THREADS, prelude=maths.PRELUDE, name=f"{variant.form}_columns") as block:
        column, states = start_column(block, outer, inner, shift), new_states(form.reducer, variant.vector)
        mine = shares(length, column.group, log2_up(THREADS) - shift)
        start, apart = (
            pin((column.outer * length + column.group) * inner + column.inner),
            pin(inner * column.groups),
        )
        T.annotate_min_blocks_per_sm(4 if held and variant.inputs == 1 else 3)
        wait_for_previous(variant.overlap)
        if held:
            # A row past the end repeats the last, so that no load has a condition.
            places = [pin(start + apart * T.min(step, mine - 1)) for step in range(depth)]
            rows = _read(form, sources, places)
            _absorb(form, states, rows, mine)
        else:
            in_turns(mine, depth, partial(_read_and_absorb, form, states, sources, (start, apart)))
        meet_down(states, shift, True)
        if column.real:
            constants = [form.constants(states.get(v)) for v in states.columns]
            if held:
                _write(form, constants, rows, result, places)
            else:
                # Backwards, since the rows that were read last are the likeliest to be cached.
                walk = (start + apart * (mine - 1), -apart)
                in_turns(mine, depth, partial(_read_and_write, form, constants, sources, result, walk))


def _places(walk: Any, done: Any, depth: int) -> list[Any]:
    return [pin(walk[0] + walk[1] * (done + step)) for step in range(depth)]


@macro
def _read(form: Form, sources: Any, places: Any) -> Any:
    """Return, for each place and column, its value in each input."""
    vector, inputs, steps = form.variant.vector, tuple(range(len(sources))), tuple(range(len(places)))
    held = T.alloc_local((len(sources), len(places), vector), form.variant.dtype)
    for step in steps:
        for at in inputs:
            for v in T.vectorized(vector):
                held[at, step, v] = sources[at][places[step], v]
    return [[[held[at, step, v] for at in inputs] for v in range(vector)] for step in steps]


def _absorb(form: Form, states: States, rows: Any, count: Any = None) -> None:
    """Add the rows to the totals; with a ``count``, only so many."""
    for v in states.columns:
        terms = [form.term(form.values(row[v])) for row in rows]
        if count is not None:
            terms = [
                pin(T.Select(at < count, term, form.reducer.empty()[0])) for at, term in enumerate(terms)
            ]
        states.set(form.reducer.absorb(states.get(v), terms, int), v)


def _read_and_absorb(form: Form, states: States, sources: Any, walk: Any, done: Any, depth: int) -> None:
    _absorb(form, states, _read(form, sources, _places(walk, done, depth)))


def _read_and_write(
    form: Form, constants: Any, sources: Any, result: Any, walk: Any, done: Any, depth: int
) -> None:
    places = _places(walk, done, depth)
    _write(form, constants, _read(form, sources, places), result, places)


@macro
def _write(form: Form, constants: Any, rows: Any, result: Any, places: Any) -> None:
    vector = form.variant.vector
    results = T.alloc_local((vector,), result.dtype)
    for step in tuple(range(len(places))):
        for v in tuple(range(vector)):
            results[v] = T.cast(form.element(form.values(rows[step][v]), constants[v]), result.dtype)
        for v in T.vectorized(vector):
            result[places[step], v] = results[v]
