"""Dropout of the probabilities. No mask is stored: each backward pass draws the same bits again.

One Philox counter serves the four pairs of two queries and two keys that are 8 apart in a block of 16 by 16.
A thread holds all four, in an accumulator of Q K^T and in one of K Q^T alike.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from torch import Tensor

from tileops.tiles import Buffer, Expr, T, macro, philox, pin
from tileops.tiles.arguments import Float32, Int32, Pointer
from tileops.tiles.language import vectors_at
from tileops.tiles.warp import lane_id


class DropoutArguments(NamedTuple):
    """A probability is dropped if its 16 random bits are below ``threshold``, and else scaled."""

    seed: Pointer
    threshold: Int32
    scale: Float32


def dropout_arguments(seed: Tensor, p: float) -> DropoutArguments:
    return DropoutArguments(seed, *philox.threshold_and_scale(p))


@dataclass(frozen=True)
class Dropout:
    """That of one head of one sequence."""

    args: DropoutArguments
    seq_index: Expr
    head: Expr
    rows_are_keys: bool = False

    @macro
    def factors(self, like: Buffer, first_row: Expr, first_column: Expr, kept: Expr) -> Buffer:
        """Return 0 or ``kept`` for each register of an accumulator, which starts at multiples of 16."""
        factors = T.alloc_local(like.shape, "float32")
        key = philox.split(pin(vectors_at(self.args.seed, 1, "int64")[0, 0]))
        row = pin((first_row >> 1) + lane_id() // 4)
        for block, i in tuple(product(range(int(like.shape[0]) // 8), (0, 1))):
            column = (first_column >> 1) + 8 * block + lane_id() % 4 * 2 + i
            query_and_key = (column, row) if self.rows_are_keys else (row, column)
            counter = [T.cast(index, "uint32") for index in (*query_and_key, self.head, self.seq_index)]
            words = philox.words(counter, key)
            for down, across in tuple(product((0, 1), (0, 1))):
                word = words[2 * across + down if self.rows_are_keys else 2 * down + across]
                is_kept = T.cast(word >> 16, "int32") >= self.args.threshold
                factors[8 * block + 4 * across + 2 * down + i] = T.Select(is_kept, kept, T.float32(0))
        return factors


@macro
def multiply(acc: Buffer, factors: Buffer) -> None:
    for r in T.unroll(acc.shape[0]):
        acc[r] *= factors[r]
