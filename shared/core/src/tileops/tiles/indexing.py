"""Flat positions and binary search, in a program."""

from collections.abc import Callable, Sequence

from tileops.tiles.language import Buffer, Expr, T, macro, pin


def ravel(coords: Sequence[Expr], sizes: Sequence[Expr], outer: Expr = 0) -> Expr:
    """Return the row-major position of ``coords``, in that slice of an outer axis."""
    for coord, size in zip(coords, sizes, strict=True):
        outer = outer * size + coord
    return outer


@macro
def narrow_to_last(bounds: Buffer, holds: Callable[[Expr], Expr]) -> None:
    """Bisect between two ``bounds``, and leave in the first the last index at which ``holds`` is true."""
    while bounds[0] < bounds[1]:
        middle = pin((bounds[0] + bounds[1] + 1) >> 1)
        reached = pin(holds(middle))
        bounds[0] = T.Select(reached, middle, bounds[0])
        bounds[1] = T.Select(reached, bounds[1], middle - 1)
