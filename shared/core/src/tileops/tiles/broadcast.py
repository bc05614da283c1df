"""The host side of `pointwise`: it coalesces the axes, and chooses how each operand is loaded."""

from collections.abc import Sequence
from math import prod
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tileops.tiles.host import VECTOR_BYTES, dense, storage_name
from tileops.tiles.maths import fast_divisor

OPERANDS = 3
RANK = 4
"""The most axes that a program indexes, after they are coalesced."""
_INT32_LIMIT = 2**31 - 2**20  # The last CTA computes indices past the end, which must fit too.

Access = Literal["flat", "vector", "repeated", "gathered"]
"""How an operand is loaded for one vector of the output.

- ``flat``: a vector load at the output's own index.
- ``vector``: a vector load at an offset that follows from the strides.
- ``repeated``: one scalar load, broadcast to the vector.
- ``gathered``: a scalar load for each element.
"""


class Pattern(NamedTuple):
    """What a program is compiled for.

    Attributes:
        operands: The dtype and access of each, or None for one that is absent.
        vector: The elements in a vector.
        rank: The axes that remain after coalescing.
        index_type: The dtype of indices and offsets.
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
"""An operand's shape, strides and dtype, and whether its address is aligned."""


def arrange(
    shape: tuple[int, ...], dtype: torch.dtype, operands: Sequence[Tensor | None]
) -> tuple[Arrangement, Sequence[Tensor | None]]:
    """Return how to compute a non-empty output, and the operands. Beyond `RANK` axes, those are copies."""
    layouts = [
        None if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() % VECTOR_BYTES == 0)
        for t in operands
    ]
    if (found := _arrange(shape, dtype.itemsize, *layouts)) is not None:
        return found, operands
    return arrange(shape, dtype, [None if t is None else dense(t.expand(shape)) for t in operands])


def _arrange(shape: tuple[int, ...], itemsize: int, *layouts: _Layout | None) -> Arrangement | None:
    layouts += (None,) * (OPERANDS - len(layouts))
    axes = _coalesce(shape, [_broadcast_strides(shape, layout) for layout in layouts])
    if len(axes) > RANK:
        return None
    sizes = [size for size, _ in axes]
    operand_strides = [[strides[operand] for _, strides in axes] for operand in range(OPERANDS)]
    vector = VECTOR_BYTES // max(itemsize, *(layout[2].itemsize for layout in layouts if layout))
    operands = tuple(
        layout and (storage_name(layout[2]), _access(sizes, strides, vector, aligned=layout[3]))
        for layout, strides in zip(layouts, operand_strides, strict=True)
    )
    numel = prod(sizes)
    spans = [sum(size * stride for size, stride in zip(sizes, s, strict=True)) for s in operand_strides]
    pattern = Pattern(operands, vector, len(axes), "int32" if max(numel, *spans) < _INT32_LIMIT else "int64")
    padding = [1] * (RANK - len(axes))
    divisors = [part for size in (sizes + padding)[:-1] for part in fast_divisor(size)]
    padded_strides = [stride for strides in operand_strides for stride in strides + padding]
    return Arrangement(pattern, (numel, *divisors, *padded_strides))


def _broadcast_strides(shape: tuple[int, ...], layout: _Layout | None) -> list[int]:
    """Return an operand's stride along each axis of the output, which is 0 where it is broadcast."""
    own = [] if layout is None else [0 if n == 1 else stride for n, stride in zip(*layout[:2], strict=True)]
    return [0] * (len(shape) - len(own)) + own


def _coalesce(shape: tuple[int, ...], operand_strides: list[list[int]]) -> list[tuple[int, list[int]]]:
    """Return the fewest axes that describe every operand, the innermost first: their sizes and strides."""
    axes: list[tuple[int, list[int]]] = []
    for size, *strides in reversed(list(zip(shape, *operand_strides, strict=True))):
        if axes:
            inner_size, inner_strides = axes[-1]
            if strides == [inner_size * stride for stride in inner_strides]:
                axes[-1] = inner_size * size, inner_strides
                continue
        if size != 1:
            axes.append((size, strides))
    return axes or [(1, [1] * OPERANDS)]


def _access(sizes: list[int], strides: list[int], vector: int, *, aligned: bool) -> Access:
    if aligned and all(stride == prod(sizes[:axis]) for axis, stride in enumerate(strides)):
        return "flat"
    whole_vectors = sizes[0] % vector == 0
    if not any(strides) or (whole_vectors and strides[0] == 0):
        return "repeated"
    if aligned and whole_vectors and strides[0] == 1 and not any(stride % vector for stride in strides[1:]):
        return "vector"
    return "gathered"
