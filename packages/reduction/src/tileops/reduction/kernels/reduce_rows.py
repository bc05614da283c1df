"""A reduction along dense rows: a team of 1 to 256 threads reads a row, or its part of a long one.

It reads aligned 16-byte vectors at any length, and the few elements before and after them one by one.
"""

from functools import partial
from typing import Any

from tileops.core import program
from tileops.reduction.kernels.reduce_launch import Launch, Variant, define, write
from tileops.reduction.kernels.states import THREADS, States, meet_along, new_states
from tileops.reduction.kernels.teams import Row, blocks_for, in_turns, shares, start_row
from tileops.tiles import T, macro, maths, pin
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous


@program(EXPLICIT_PASSES, by_address=True)
def reduce_rows(variant: Variant) -> Any:
    return define(variant, 1, _schedule)


@macro
def _schedule(launch: Launch) -> None:
    variant, shift, reducer = launch.variant, launch.shift, launch.reducer
    vector, depth = variant.vector, variant.depth
    blocks = blocks_for(launch.outer, THREADS >> shift)
    with T.Kernel(blocks, launch.parts, threads=THREADS, prelude=maths.PRELUDE, name="reduce_rows") as (
        block,
        part,
    ):
        T.annotate_min_blocks_per_sm(4)
        row, states = (
            start_row(block, launch.outer, launch.length, launch.stride, shift, vector),
            new_states(reducer),
        )
        before = pin(T.cast(part, "int64") * launch.span)
        mine = shares(T.cast(T.min(row.vectors - before, launch.span), "int32"), row.lane, shift)
        start = pin(row.first_vector(launch.stride) + before + row.lane)
        column = pin(row.head + (before + row.lane) * vector)
        wait_for_previous(variant.overlap)
        _absorb_loose(launch, states, row, 0, T.Select(part == 0, row.head, 0))
        in_turns(mine, depth, partial(_absorb, launch, states, start, column))
        _absorb_loose(launch, states, row, row.head, T.Select(part == launch.parts - 1, row.loose, 0))
        meet_along(states, shift)
        if row.real and row.lane == 0:
            write(launch, states, row.index * launch.parts + part)


@macro
def _absorb(launch: Launch, states: States, start: Any, column: Any, done: Any, depth: int) -> None:
    x, vector, steps = launch.source, launch.variant.vector, tuple(range(depth))
    held, ahead = (
        T.alloc_local((depth, vector), x.dtype),
        [pin((done + step) << launch.shift) for step in steps],
    )
    for step in steps:
        for v in T.vectorized(vector):
            held[step, v] = x[start + ahead[step], v]
    for step in steps:
        first = column + T.cast(ahead[step], "int64") * vector
        values = [launch.value(held[step, v]) for v in range(vector)]
        states.set(launch.reducer.absorb(states.get(), values, lambda at: first + at))  # noqa: B023


@macro
def _absorb_loose(launch: Launch, states: States, row: Row, begin: Any, end: Any) -> None:
    for turn in T.serial(shares(end - begin, row.lane, launch.shift)):
        column = row.loose_column(begin + row.lane + (turn << launch.shift))
        value = launch.value(launch.source[row.element(launch.stride, column)])
        states.set(launch.reducer.absorb(states.get(), [value], lambda at: column))  # noqa: B023
