"""The static tile scheduler of prefill and of the backward pass.

CTAs take units of work round-robin, through one sequence after another. A unit is one tile. Under a causal
mask or a window it may be a pair, a late tile of one head with the mirrored early tile of the next, so that
all units of a sequence cost about the same. The order depends on nothing but the lengths, so several warps of
a CTA can each follow it without talking to each other.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tileops.attention.kernels.call_spec import UNBOUNDED, Inputs
from tileops.attention.kernels.common.arguments import batch_of
from tileops.attention.kernels.common.problem import Problem
from tileops.attention.kernels.common.sequences import SeqInfo, sequence_at
from tileops.tiles import Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32


class SchedulerArguments(NamedTuple):
    """How a launch shares out its tiles.

    Attributes:
        ctas: The size of the grid.
        paired: 1 if a unit is a pair of tiles, and else 0.
        skip_up_to: Sequences of at most this many rows get no tile, as the decode kernel serves them.
    """

    ctas: Int32
    paired: Int32
    skip_up_to: Int32


def scheduler_arguments(
    inputs: Inputs, tiled: Tensor, tile_rows: int, max_ctas: int, skip_up_to: int = 0, pack: int = 1
) -> SchedulerArguments:
    """On the host, return the arguments for going over the tiles of ``tiled``, which is Q or K.

    A tile's rows are those of ``pack`` heads.
    """
    tokens, heads, _ = tiled.shape[-3:]
    heads //= pack
    tile_rows //= pack
    batch = batch_of(inputs)
    if tiled.dim() == 4:
        max_tiles = heads * batch * ceil_div(tokens, tile_rows)
    else:  # The lengths are on the device, and each sequence may end in a partial tile.
        max_tiles = heads * (tokens // tile_rows + batch)
    paired = min(inputs.left, inputs.right) < UNBOUNDED and max_tiles > max_ctas
    return SchedulerArguments(max(min(max_tiles, max_ctas), 1), int(paired), skip_up_to)


@macro
def for_each_tile(
    problem: Problem,
    scheduler: SchedulerArguments,
    cta_index: Expr,
    tile_rows: Expr,
    visit: Callable[[SeqInfo, SeqInfo, Expr, Expr], None],
    rows_are_keys: bool = False,
) -> None:
    """Call ``visit(queries, keys, head, first_row)`` for each of this CTA's tiles."""
    dense = problem.variant.layout == "dense"
    paired = scheduler.paired
    heads = problem.key_heads if rows_are_keys else problem.query_heads
    # Dense sequences are all alike, so the batch counts as one sequence with the heads of all.
    all_heads = heads * problem.batch if dense else heads
    unit = T.alloc_local((1,), "int32")  # This CTA's next unit, counted from the current sequence's first.
    unit[0] = cta_index
    for index in T.serial(1 if dense else problem.batch):
        queries, keys = sequence_at(problem, index)
        length = keys.length if rows_are_keys else queries.length
        tiles = pin(T.Select(length > scheduler.skip_up_to, ceil_div(length, tile_rows), 0))
        units = pin(tiles * ((all_heads + paired) >> paired))
        while unit[0] < units:
            head_group = pin(T.truncdiv(unit[0], tiles))  # One head, or a pair of them.
            position = pin(unit[0] - head_group * tiles)
            first_head = head_group << paired
            for member in T.unroll(T.min(1 + paired, all_heads - first_head), unroll_factor=1):
                flat_head = pin(first_head + member)
                batch_index = pin(T.truncdiv(flat_head, heads)) if dense else 0
                # The first member starts with the costliest tile: the last of queries, or the first of keys.
                tile = pin(T.Select(member == int(rows_are_keys), tiles - 1 - position, position))
                sequence = sequence_at(problem, batch_index) if dense else (queries, keys)
                visit(*sequence, pin(flat_head - batch_index * heads), pin(tile * tile_rows))
            unit[0] += scheduler.ctas
        unit[0] -= units
