"""A reduction along dense rows: a team of 1 to 256 threads reads a row, or its part of a long one.

It reads aligned 16-byte vectors at any length, and the few elements before and after them one by one.
"""

from typing import Any

from tileops.core import program
from tileops.reduction.kernels.reduce_launch import Launch, Variant, define, write
from tileops.reduction.kernels.states import THREADS, meet_along, new_states
from tileops.reduction.kernels.teams import blocks_for, shares, start_row
from tileops.tiles import T, macro, maths, pin
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous


@program(EXPLICIT_PASSES, by_address=True)
def reduce_rows(variant: Variant) -> Any:
    return define(variant, 1, _schedule)


@macro
def _schedule(launch: Launch) -> None:
    variant, x, shift, reducer = launch.variant, launch.source, launch.shift, launch.reducer
    vector, steps = variant.vector, tuple(range(variant.depth))
    blocks = blocks_for(launch.outer, THREADS >> shift)
    with T.Kernel(blocks, launch.parts, threads=THREADS, prelude=maths.PRELUDE, name="reduce_rows") as (
        block,
        part,
    ):
        T.annotate_min_blocks_per_sm(5)
        row, states = (
            start_row(block, launch.outer, launch.length, launch.stride, shift, vector),
            new_states(reducer),
        )
        held = T.alloc_local((variant.depth, vector), x.dtype)
        before = pin(T.cast(part, "int64") * launch.span)
        mine = shares(T.cast(T.min(row.vectors - before, launch.span), "int32"), row.lane, shift)
        start = pin(row.first_vector(launch.stride) + before + row.lane)
        column = pin(row.head + (before + row.lane) * vector)
        wait_for_previous(variant.overlap)
        for turn in T.serial(T.ceildiv(mine, variant.depth)):
            # A load past the end repeats the last one: with no branch between them, all start together.
            for step in steps:
                place = pin(start + (T.min(turn * variant.depth + step, mine - 1) << shift))
                for v in T.vectorized(vector):
                    held[step, v] = x[place, v]
            for step in steps:
                if turn * variant.depth + step < mine:
                    first = column + T.cast((turn * variant.depth + step) << shift, "int64") * vector
                    values = [launch.value(held[step, v]) for v in range(vector)]
                    states.set(reducer.absorb(states.get(), values, lambda at: first + at))  # noqa: B023
        if part == 0:
            for turn in T.serial(shares(row.loose, row.lane, shift)):
                loose = row.loose_column(row.lane + (turn << shift))
                value = launch.value(x[row.element(launch.stride, loose)])
                states.set(reducer.absorb(states.get(), [value], lambda at: loose))  # noqa: B023
        meet_along(states, shift)
        if row.real and row.lane == 0:
            write(launch, states, row.index * launch.parts + part)
