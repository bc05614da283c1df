"""A reduction along dense rows: a group of 1 to 256 threads reads a row, or its split of a long one.

It loads aligned 16-byte vectors at any length, and peels the few elements before and after them.
"""

from functools import partial
from typing import Any

from tileops.core import program
from tileops.reduction.kernels.common.indexing import (
    ThreadRow,
    grid_size,
    locate_row,
    trip_count,
    unrolled_loop,
)
from tileops.reduction.kernels.common.partition import THREADS
from tileops.reduction.kernels.reduce.parameters import ReduceParams, ReduceVariant, define, store_state
from tileops.tiles import Expr, T, macro, maths, pin
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.reduce import State, cta_merge

_CTAS_PER_SM = 4  # 64 registers a thread.


@program(EXPLICIT_PASSES, by_address=True)
def reduce_rows(variant: ReduceVariant, unroll: int) -> Any:
    return define(variant, unroll, 1, _kernel)


@macro
def _kernel(p: ReduceParams) -> None:
    grid = grid_size(p.outer, THREADS >> p.log_group), p.splits
    with T.Kernel(*grid, threads=THREADS, prelude=maths.PRELUDE, name="reduce_rows") as (block, split):
        # Prologue: find this thread's vectors in its split of its row.
        T.annotate_min_blocks_per_sm(_CTAS_PER_SM)
        row = locate_row(block, p.outer, p.length, p.stride, p.log_group, p.variant.vector)
        state = p.reducer.alloc()
        split_start = pin(T.cast(split, "int64") * p.split_size)
        split_vectors = T.cast(T.min(row.vectors - split_start, p.split_size), "int32")
        own_vectors = trip_count(split_vectors, row.lane, p.log_group)
        first_vector = pin(row.first_vector(p.stride) + split_start + row.lane)
        first_column = pin(row.head + (split_start + row.lane) * p.variant.vector)
        wait_for_previous(p.variant.pdl)

        # Mainloop, in the row's order: the first split has the head, and the last has the tail.
        _accumulate_peeled(p, state, row, 0, T.Select(split == 0, row.head, 0))
        unrolled_loop(
            own_vectors, p.unroll, partial(_accumulate_vectors, p, state, first_vector, first_column)
        )
        _accumulate_peeled(p, state, row, row.head, T.Select(split == p.splits - 1, row.peeled, 0))

        # Epilogue.
        cta_merge(state, THREADS, p.log_group)
        if row.valid and row.lane == 0:
            store_state(p, state, row.index * p.splits + split)


@macro
def _accumulate_vectors(
    p: ReduceParams, state: State, first_vector: Expr, first_column: Expr, done: Expr, count: int
) -> None:
    """Load and accumulate ``count`` of this thread's vectors, after the ``done`` that it has had."""
    vector = p.variant.vector
    steps = tuple(range(count))
    loaded = T.alloc_local((count, vector), p.x.dtype)
    offsets = [pin((done + step) << p.log_group) for step in steps]
    for step in steps:
        for v in T.vectorized(vector):
            loaded[step, v] = p.x[first_vector + offsets[step], v]
    for step in steps:
        column = first_column + T.cast(offsets[step], "int64") * vector
        elements = [p.converted(loaded[step, v]) for v in range(vector)]
        p.reducer.accumulate(state, elements, lambda offset: column + offset)  # noqa: B023


@macro
def _accumulate_peeled(p: ReduceParams, state: State, row: ThreadRow, begin: Expr, end: Expr) -> None:
    for iteration in T.serial(trip_count(end - begin, row.lane, p.log_group)):
        column = row.peeled_column(begin + row.lane + (iteration << p.log_group))
        element = p.converted(p.x[row.element(p.stride, column)])
        p.reducer.accumulate(state, [element], lambda _: column)  # noqa: B023
