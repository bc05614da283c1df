"""How a few lanes of a warp hold a head, in chunks of two vectors that have whole rotary pairs."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import torch

from tileops.rope.kernels.call_spec import RotateCall
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.host import VECTOR_BYTES, dtype_name
from tileops.tiles.maths import not_a_number, upcast

Tables = tuple[Buffer, Buffer]
"""The cosines and the sines, in vectors of `RotateVariant.table_vector`."""


class RotateVariant(NamedTuple):
    """What a program is compiled for; see `RotateCall`."""

    head_dim: int
    rotary_pairs: int
    interleaved: bool
    inverse: bool
    dtype: str
    table_dtype: str
    position_dtype: str | None
    weight_dtype: str | None
    slot_dtype: str | None
    vector: int
    index_type: str
    overlap: bool
    unit_offset: bool = False
    normalize_v: bool = False
    sections: tuple[int, ...] | None = None
    interleaved_sections: bool = False
    strided_cache: bool = False

    @property
    def has_norm(self) -> bool:
        return self.weight_dtype is not None

    @property
    def has_cache(self) -> bool:
        return self.slot_dtype is not None

    @property
    def head_vectors(self) -> int:
        return self.head_dim // self.vector

    @property
    def chunks(self) -> int:
        """A chunk is the two vectors that a thread holds at a time. A head's last chunk may have only one."""
        return ceil_div(self.head_vectors, 2)

    @property
    def rotary_chunks(self) -> int:
        """How many chunks of a head are rotated. They come first."""
        return self.rotary_pairs // self.vector

    @property
    def lanes(self) -> int:
        """The threads of one head: a power of two, up to a warp."""
        return min(1 << (self.chunks - 1).bit_length(), 32)

    @property
    def pairs_in_vector(self) -> bool:
        """Whether a rotary pair lies in one vector. If not, it has the same place in both of a chunk's."""
        return self.interleaved and self.vector > 1

    @property
    def table_vector(self) -> int:
        """The elements in one load of cosines or sines."""
        return self.vector // 2 if self.pairs_in_vector else self.vector

    @property
    def chunk_has_one_axis(self) -> bool:
        """In M-RoPE, whether a chunk's pairs all go by one position, and it loads one row, not three."""
        is_aligned = not any(size % self.vector for size in self.sections or ())
        return is_aligned and not self.interleaved_sections and not self.pairs_in_vector


def variant_of(call: RotateCall) -> RotateVariant:
    def optional_name(dtype: torch.dtype | None) -> str | None:
        return None if dtype is None else dtype_name(dtype)

    return RotateVariant(
        head_dim=call.width,
        rotary_pairs=call.angles,
        interleaved=call.interleaved,
        inverse=call.inverse,
        dtype=dtype_name(call.dtype),
        table_dtype=dtype_name(call.table_dtype),
        position_dtype=optional_name(call.position_dtype),
        weight_dtype=optional_name(call.weight_dtype),
        slot_dtype=optional_name(call.slot_dtype),
        vector=gcd(call.width, call.angles, VECTOR_BYTES // call.dtype.itemsize),
        index_type="int64" if call.large else "int32",
        overlap=call.arch >= 90,
        unit_offset=call.unit_offset,
        normalize_v=call.normalize_v,
        sections=call.sections,
        interleaved_sections=call.interleaved_sections,
        strided_cache=call.strided_cache,
    )


def chunk_vectors(variant: RotateVariant, chunk: Expr) -> list[Expr]:
    """Return the indices in the head of a chunk's two vectors. They are clamped to the head's last."""
    if variant.interleaved and variant.vector == 1:
        indices = [2 * chunk, 2 * chunk + 1]
    else:  # Accesses coalesce, in the rotated part and in the rest: adjacent lanes take adjacent vectors.
        rotary = variant.rotary_chunks
        first = T.Select(chunk < rotary, chunk, chunk + rotary)
        indices = [first, first + T.Select(chunk < rotary, rotary, variant.chunks - rotary)]
    return [pin(T.min(index, variant.head_vectors - 1)) for index in indices]


@macro
def load_chunk(source: Buffer, offset: Expr, vectors: Sequence[Expr], registers: Buffer) -> None:
    for i in tuple(range(2)):
        for v in T.vectorized(registers.shape[1]):
            registers[i, v] = source[offset + vectors[i], v]


@macro
def accumulate_squares(variant: RotateVariant, chunk: Expr, x_regs: Buffer, sum_squares: Buffer) -> None:
    for i in tuple(range(2)):
        if 2 * chunk + i < variant.head_vectors:
            for v in T.unroll(variant.vector):
                sum_squares[0] += upcast(x_regs[i, v]) * upcast(x_regs[i, v])


@macro
def load_cos_sin(
    variant: RotateVariant, tables: Tables, row: Expr, chunk: Expr, cos_regs: Buffer, sin_regs: Buffer
) -> None:
    """Load a cosine and a sine for each rotary pair of the chunk."""
    vector = variant.table_vector
    first = pin(row * (variant.rotary_pairs // vector) + chunk)
    for table, registers in ((tables[0], cos_regs), (tables[1], sin_regs)):
        for i in tuple(range(variant.vector // vector)):
            for v in T.vectorized(vector):
                registers[i * vector + v] = table[first + i * variant.rotary_chunks, v]


@macro
def rotate_pairs(
    variant: RotateVariant, values: Buffer, cos: Buffer, sin: Buffer, valid_position: Expr
) -> None:
    """Rotate a chunk in place. Without a valid position, the results are NaN."""
    for pair in tuple(range(variant.vector)):
        i, v = divmod(2 * pair, variant.vector)
        first, second = ((i, v), (i, v + 1)) if variant.pairs_in_vector else ((0, pair), (1, pair))
        x, y = pin(values[first]), pin(values[second])
        c = pin(T.Select(valid_position, upcast(cos[pair]), not_a_number()))
        s = upcast(sin[pair])
        values[first[0], first[1]] = x * c + y * s if variant.inverse else x * c - y * s
        values[second[0], second[1]] = y * c - x * s if variant.inverse else y * c + x * s
