"""A reduction down columns, with no transpose: a thread has an accumulator for each column of its vector.

A thread group lies across neighbouring columns, so its loads coalesce. A CTA's groups take interleaved rows,
and merge through shared memory. With partial states as its input, the same kernel merges what an earlier
launch has left.
"""

from functools import partial
from typing import Any

from tileops.core import program
from tileops.reduction.kernels.common.indexing import (
    Strided,
    grid_size,
    locate_column,
    trip_count,
    unrolled_loop,
)
from tileops.reduction.kernels.common.partition import LOG_THREADS, THREADS
from tileops.reduction.kernels.reduce.parameters import ReduceParams, ReduceVariant, define, store_state
from tileops.tiles import Expr, T, macro, maths, pin
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.reduce import State, cta_merge_strided


@program(EXPLICIT_PASSES, by_address=True)
def reduce_columns(variant: ReduceVariant, unroll: int) -> Any:
    return define(variant, unroll, variant.vector, _kernel)


def _ctas_per_sm(state: State) -> int:
    """Four CTAs leave a thread 64 registers. A large accumulator needs the 80 that three leave."""
    return 4 if len(state.words) * len(state.columns) <= 16 else 3


@macro
def _kernel(p: ReduceParams) -> None:
    merges_states = p.variant.dtype is None
    grid = grid_size(p.outer * p.inner, 1 << p.log_group), p.splits
    name = "merge_states" if merges_states else "reduce_columns"
    with T.Kernel(*grid, threads=THREADS, prelude=maths.PRELUDE, name=name) as (block, split):
        # Prologue: find this thread's rows in its split of its columns.
        column = locate_column(block, p.outer, p.inner, p.log_group)
        state = p.reducer.alloc(p.variant.vector)
        split_start = pin(T.cast(split, "int64") * p.split_size)
        split_rows = T.cast(T.min(p.length - split_start, p.split_size), "int32")
        own_rows = trip_count(split_rows, column.group, LOG_THREADS - p.log_group)
        rows = Strided(pin(split_start + column.group), T.cast(column.groups, "int64"))
        first_vector = pin(column.outer * p.stride + rows.start * p.inner + column.inner)
        vectors = Strided(first_vector, pin(p.inner * column.groups))
        T.annotate_min_blocks_per_sm(_ctas_per_sm(state))
        wait_for_previous(p.variant.pdl)

        # Mainloop.
        if merges_states:
            unrolled_loop(own_rows, p.unroll, partial(_merge_states, p, state, vectors))
        else:
            unrolled_loop(own_rows, p.unroll, partial(_accumulate_rows, p, state, vectors, rows))

        # Epilogue: the first thread group gets the CTA's result.
        cta_merge_strided(state, THREADS, p.log_group, broadcast=False)
        if column.valid and column.group == 0:
            store_state(p, state, (column.outer * p.splits + split) * p.inner + column.inner)


@macro
def _accumulate_rows(
    p: ReduceParams, state: State, vectors: Strided, rows: Strided, done: Expr, count: int
) -> None:
    """Load and accumulate ``count`` of this thread's rows, after the ``done`` that it has had."""
    loaded = T.alloc_local((count, p.variant.vector), p.x.dtype)
    for step in tuple(range(count)):
        index = pin(vectors.at(done + step))
        for v in T.vectorized(p.variant.vector):
            loaded[step, v] = p.x[index, v]
    for column in state.columns:
        elements = [p.converted(loaded[step, column]) for step in range(count)]
        p.reducer.accumulate(state, elements, lambda step: rows.at(done + step), column)


def _merge_states(p: ReduceParams, state: State, vectors: Strided, done: Expr, count: int) -> None:
    """The same for partial states, which have an array for each of their words."""
    array_size = p.outer * p.stride
    indices = [pin(vectors.at(done + step)) for step in range(count)]
    loaded = [[pin(p.x[array_size * word + index, 0]) for word in state.words] for index in indices]
    for words in loaded:
        state.merge_words(words.__getitem__)
