"""Ways to write a value or a branch for which TileLang and ptxas spend fewer registers."""

from typing import Any

from tileops.tiles.language import Expr, T, pin
from tileops.tiles.warp import warp_id


def warp_uniform(value: Expr) -> Expr:
    """Return ``value``, on which the whole warp agrees, in a form that proves this to ptxas.

    The proof is a shuffle from lane 0. What is computed from the result can live in uniform registers.
    """
    return pin(T.shfl_sync(value, 0))


def warp_index() -> Expr:
    """Return the index of this thread's warp in its CTA, as a `warp_uniform` value."""
    return warp_uniform(warp_id())


def once_if(condition: Expr) -> Any:
    """Return a loop of one iteration or none, to be used as ``for _ in once_if(condition):``.

    TileLang splits an ``if`` without ``else`` into one for each statement. A value that one statement hands
    to the next then holds its register outside the branch too. A loop stays in one piece.
    """
    return T.unroll(T.cast(condition, "int32"), unroll_factor=1)
