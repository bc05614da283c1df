"""The host side of `pointwise`: how each operand's elements follow from those of a contiguous result."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tileops.tiles.host import VECTOR_BYTES, dense, storage_name
from tileops.tiles.maths import divider

OPERANDS = 3
RANK = 4
"""The most axes that a program tells apart, once those that it need not are merged."""

Access = Literal["flat", "vector", "repeated", "gathered"]
"""For a vector of the result, an operand has: one at the same place, one elsewhere, one element, or any."""


class Pattern(NamedTuple):
    """What a program is compiled for.

    Attributes:
        operands: The dtype and access of each, or None for one that is absent.
        index_type: The dtype of positions.
    """

    operands: tuple[tuple[str, Access] | None, ...]
    vector: int
    rank: int
    index_type: str


class Arrangement(NamedTuple):
    """A pattern, and the sizes and strides that its program is launched with."""

    pattern: Pattern
    sizes: tuple[int, ...]


_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, bool]


def arrange(
    shape: tuple[int, ...], dtype: torch.dtype, operands: Sequence[Tensor | None]
) -> tuple[Arrangement, Sequence[Tensor | None]]:
    """Return how to compute a result that has elements, and the operands: copies, if it takes many axes."""
    layouts = [
        None if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() % VECTOR_BYTES == 0)
        for t in operands
    ]
    if (found := _arrange(shape, dtype.itemsize, *layouts)) is not None:
        return found, operands
    return arrange(shape, dtype, [None if t is None else dense(t.expand(shape)) for t in operands])


@lru_cache(maxsize=4096)
def _arrange(shape: tuple[int, ...], itemsize: int, *layouts: _Layout | None) -> Arrangement | None:
    layouts += (None,) * (OPERANDS - len(layouts))
    axes = _merged(shape, [_spread(shape, layout) for layout in layouts])
    if len(axes) > RANK:
        return None
    sizes = [size for size, _ in axes]
    strides = [[steps[at] for _, steps in axes] for at in range(OPERANDS)]
    vector = VECTOR_BYTES // max(itemsize, *(layout[2].itemsize for layout in layouts if layout))
    operands = tuple(
        layout and (storage_name(layout[2]), _access(sizes, steps, vector, aligned=layout[3]))
        for layout, steps in zip(layouts, strides, strict=True)
    )
    reach = max(prod(sizes), *(sum(map(int.__mul__, sizes, steps)) for steps in strides))
    pattern = Pattern(operands, vector, len(axes), "int32" if reach < 2**31 - 2**20 else "int64")
    spare = [1] * (RANK - len(axes))
    dividers = [part for size in (sizes + spare)[:-1] for part in divider(size)]
    return Arrangement(pattern, (prod(sizes), *dividers, *(s for steps in strides for s in steps + spare)))


def _spread(shape: tuple[int, ...], layout: _Layout | None) -> list[int]:
    """Return an operand's stride along each axis of the result."""
    own = [] if layout is None else [0 if n == 1 else step for n, step in zip(*layout[:2], strict=True)]
    return [0] * (len(shape) - len(own)) + own


def _merged(shape: tuple[int, ...], strides: list[list[int]]) -> list[tuple[int, list[int]]]:
    """Return the fewest axes that describe every operand, the fastest first: their sizes and strides."""
    axes: list[tuple[int, list[int]]] = []
    for size, *steps in reversed(list(zip(shape, *strides, strict=True))):
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1]]:
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size != 1:
            axes.append((size, steps))
    return axes or [(1, [1] * OPERANDS)]


def _access(sizes: list[int], strides: list[int], vector: int, *, aligned: bool) -> Access:
    if aligned and all(stride == prod(sizes[:at]) for at, stride in enumerate(strides)):
        return "flat"
    whole = sizes[0] % vector == 0
    if not any(strides) or (whole and strides[0] == 0):
        return "repeated"
    if aligned and whole and strides[0] == 1 and not any(stride % vector for stride in strides[1:]):
        return "vector"
    return "gathered"
