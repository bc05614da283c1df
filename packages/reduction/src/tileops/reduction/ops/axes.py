"""From a shape and torch's ``dim`` to the ``(outer, length, inner)`` views, or cuts, that kernels take."""

from collections.abc import Collection, Sequence
from itertools import groupby
from math import prod

from torch import Tensor

from tileops.reduction.kernels.call_spec import Cut
from tileops.tiles.host import VECTOR_BYTES, as_rows, dense

Dims = int | tuple[int, ...] | None


def axes_of(dim: Dims, rank: int) -> frozenset[int]:
    """Return the axes that a valid ``dim`` names. None, or no axis at all, is all of them."""
    dims = (dim,) if isinstance(dim, int) else dim or range(rank)
    return frozenset(d % rank for d in dims) if rank else frozenset()


def keepdim_shape(shape: Sequence[int], axes: frozenset[int]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def cut_at(shape: Sequence[int], dim: int) -> Cut:
    shape = shape or (1,)
    dim %= len(shape)
    return Cut(prod(shape[:dim]), shape[dim], prod(shape[dim + 1 :]))


def cuts_of(shape: tuple[int, ...], axes: frozenset[int]) -> tuple[Cut, ...]:
    """Return a cut for each run of reduced axes. The longest comes first, and leaves the others least."""
    if 0 in shape or all(shape[axis] == 1 for axis in axes):
        kept = prod(size for axis, size in enumerate(shape) if axis not in axes)
        return (Cut(kept, prod(shape[axis] for axis in axes), 1),)
    # Merge neighbouring axes that are all reduced or all kept.
    nontrivial = [axis for axis, size in enumerate(shape) if size != 1]
    runs = [
        (reduced, prod(shape[axis] for axis in run))
        for reduced, run in groupby(nontrivial, axes.__contains__)
    ]
    sizes = [size for _, size in runs]
    reduced_runs = [index for index, (reduced, _) in enumerate(runs) if reduced]
    cuts = []
    for index in sorted(reduced_runs, key=lambda index: (sizes[index], index), reverse=True):
        cuts.append(cut_at(sizes, index))
        sizes[index] = 1
    return tuple(cuts)


def as_stored(x: Tensor, axes: frozenset[int]) -> tuple[Tensor, frozenset[int]]:
    """Undo a permutation of a contiguous tensor, if the axes that are kept stay in their order."""
    if not x.is_contiguous():
        order = sorted(range(x.dim()), key=x.stride, reverse=True)
        if _in_order([axis for axis in order if axis not in axes]) and x.permute(order).is_contiguous():
            return x.permute(order), frozenset(map(order.index, axes))
    return x, axes


def _in_order(axes: Collection[int]) -> bool:
    return list(axes) == sorted(axes)


def as_aligned_rows(x: Tensor, cut: Cut) -> Tensor:
    """Return ``x`` if each row starts at the same offset in a vector as the result's, and else a copy."""
    whole_vectors = cut.inner == 1 and cut.length * x.element_size() % VECTOR_BYTES == 0
    return as_rows(x, cut.length) if whole_vectors else dense(x)
