"""Tensors of up to four axes whose strides are launch arguments, so that a view is read where it lies.

Offsets have 64 bits. Nothing checks an index.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tileops.tiles.arguments import Int64, Pointer
from tileops.tiles.host import VECTOR_BYTES, dense
from tileops.tiles.language import Buffer, Expr, T, macro, vectors_at


def vectorizable(tensor: Tensor, vector: int) -> Tensor:
    """Return the tensor if its last axis can be read in aligned runs of ``vector``, and else a copy."""
    *others, (width, step) = zip(tensor.shape, tensor.stride(), strict=True)
    fits = (
        (step == 1 or width == 1)
        and all(stride % vector == 0 or size == 1 for size, stride in others)
        and tensor.data_ptr() % min(VECTOR_BYTES, vector * tensor.itemsize) == 0
    )
    return tensor if fits else dense(tensor)


@dataclass(frozen=True)
class View:
    """A tensor in a program, as vectors. Its strides count those, and so does the last item of an index."""

    vectors: Buffer
    strides: tuple[Expr, ...]

    def __getitem__(self, index: tuple[Expr, ...]) -> Expr:
        """Return an element, if vectors have one."""
        return self.vectors[self.offset(index), 0]

    def offset(self, index: tuple[Expr, ...]) -> Expr:
        return sum(T.cast(at, "int64") * stride for at, stride in zip(index, self.strides, strict=True))

    def load(self, index: tuple[Expr, ...], target: Buffer, start: Expr = 0) -> None:
        """Read one vector into the local array ``target``, from ``start`` on."""
        _copy(self.vectors, self.offset(index), target, start, store=False)

    def store(self, index: tuple[Expr, ...], source: Buffer, start: Expr = 0) -> None:
        """Write one vector from the local array ``source``, from ``start`` on."""
        _copy(self.vectors, self.offset(index), source, start, store=True)


class Strided(NamedTuple):
    """A tensor among a program's `tileops.tiles.arguments`."""

    address: Pointer
    stride0: Int64 = 0
    stride1: Int64 = 0
    stride2: Int64 = 0
    stride3: Int64 = 0

    @classmethod
    def of(cls, tensor: Tensor | None) -> "Strided":
        """On the host. An axis that has one element, or that the tensor lacks at its end, broadcasts."""
        axes = () if tensor is None else zip(tensor.shape, tensor.stride(), strict=True)
        return cls(tensor, *(0 if size == 1 else stride for size, stride in axes))

    def elements(self, dtype: str, rank: int) -> View:
        """In the program, before its kernel: the view by elements, for any strides."""
        return View(vectors_at(self.address, 1, dtype), tuple(self[1 : 1 + rank]))

    def vectors(self, dtype: str, rank: int, vector: int) -> View:
        """Likewise, the view of a `vectorizable` tensor. ``vector`` is a power of two."""
        strides = (stride >> (vector.bit_length() - 1) for stride in self[1:rank])
        return View(vectors_at(self.address, vector, dtype), (*strides, 1))


@macro
def _copy(vectors: Buffer, offset: Expr, registers: Buffer, start: Expr, store: bool) -> None:
    vector = int(vectors.shape[1])
    access = min(vector, VECTOR_BYTES // vectors.dtype.bytes)
    for first in tuple(range(0, vector, access)):
        for v in T.vectorized(access):
            if store:
                vectors[offset, first + v] = registers[start + first + v]
            else:
                registers[start + first + v] = vectors[offset, first + v]
