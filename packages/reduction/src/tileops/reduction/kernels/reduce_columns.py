"""A reduction down columns, with no transposing: a thread keeps a state for each column of its vector.

A block's threads lie across neighbouring columns, and in groups down the rows; the groups meet in shared
memory. With states as its source, the same schedule merges what earlier launches left.
"""

from functools import partial
from typing import Any

from tileops.core import program
from tileops.reduction.kernels.reduce_launch import Launch, Variant, define, write
from tileops.reduction.kernels.states import THREADS, States, meet_down, new_states
from tileops.reduction.kernels.teams import blocks_for, in_turns, log2_up, shares, start_column
from tileops.tiles import T, macro, maths, pin
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous


@program(EXPLICIT_PASSES, by_address=True)
def reduce_columns(variant: Variant) -> Any:
    return define(variant, variant.vector, _schedule)


@macro
def _schedule(launch: Launch) -> None:
    variant, shift = launch.variant, launch.shift
    blocks = blocks_for(launch.outer * launch.inner, 1 << shift)
    name = "merge_states" if variant.dtype is None else "reduce_columns"
    with T.Kernel(blocks, launch.parts, threads=THREADS, prelude=maths.PRELUDE, name=name) as (block, part):
        column = start_column(block, launch.outer, launch.inner, shift)
        states = new_states(launch.reducer, variant.vector)
        before = pin(T.cast(part, "int64") * launch.span)
        rows = T.cast(T.min(launch.length - before, launch.span), "int32")
        mine = shares(rows, column.group, log2_up(THREADS) - shift)
        first = pin(before + column.group)
        start = pin(column.outer * launch.stride + first * launch.inner + column.inner)
        walk = (start, pin(launch.inner * column.groups), first, T.cast(column.groups, "int64"))
        T.annotate_min_blocks_per_sm(4 if len(states.words) * variant.vector <= 16 else 3)
        wait_for_previous(variant.overlap)
        in_turns(
            mine, variant.depth, partial(_merge if variant.dtype is None else _absorb, launch, states, walk)
        )
        meet_down(states, shift, False)
        if column.real and column.group == 0:
            write(launch, states, (column.outer * launch.parts + part) * launch.inner + column.inner)


@macro
def _absorb(launch: Launch, states: States, walk: Any, done: Any, depth: int) -> None:
    (start, apart, first, groups), x = walk, launch.source
    held = T.alloc_local((depth, len(states.columns)), x.dtype)
    for step in tuple(range(depth)):
        place = pin(start + apart * (done + step))
        for v in T.vectorized(len(states.columns)):
            held[step, v] = x[place, v]
    for column in states.columns:
        values = [launch.value(held[step, column]) for step in range(depth)]
        states.set(
            launch.reducer.absorb(states.get(column), values, lambda at: first + groups * (done + at)), column
        )


def _merge(launch: Launch, states: States, walk: Any, done: Any, depth: int) -> None:
    array, places = (
        launch.outer * launch.stride,
        [pin(walk[0] + walk[1] * (done + step)) for step in range(depth)],
    )
    for words in [[pin(launch.source[array * word + place, 0]) for word in states.words] for place in places]:
        states.merge(words.__getitem__)
