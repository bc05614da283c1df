"""A call as the programs see it: what is compiled in, the launch arguments, and where a chunk lies."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tileops.tiles import Expr, T, ceil_div, macro, maths, mma, pin
from tileops.tiles.arguments import Float32, Int32, Pointer
from tileops.tiles.indexing import narrow_to_last
from tileops.tiles.language import vectors_at
from tileops.tiles.strided import Strided, View

CHUNK = 64
"""The tokens of a chunk, and the columns of a panel. Every tile is a chunk by a panel."""
TILE_BYTES = CHUNK * CHUNK * 2
THREADS = 128
"""The threads that share a tile: one warpgroup."""

# Gates, betas, offsets and the like are a small part of the data, so their dtypes are not compiled in.
_DTYPE_CODES = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3, torch.int32: 4, torch.int64: 5}
_ACCESSORS = r"""
__device__ __forceinline__ float unpack_float16(unsigned word, int half) {
  return __half2float(__ushort_as_half(half ? word >> 16 : word));
}
__device__ __forceinline__ float unpack_bfloat16(unsigned word, int half) {
  return __uint_as_float(half ? word & 0xffff0000u : word << 16);
}
__device__ __forceinline__ float load_number(const void* data, int code, long long at) {
  unsigned wide = code == 1 ? ((const unsigned*)data)[at] : 0;
  unsigned narrow = code > 1 ? ((const unsigned short*)data)[at] : 0;
  return code == 2 ? unpack_float16(narrow, 0) : __uint_as_float(wide | narrow << 16);
}
__device__ __forceinline__ void store_number(const void* data, int code, long long at, float value) {
  if (code == 1) ((float*)data)[at] = value;
  if (code > 1) ((unsigned short*)data)[at] = code == 2 ? pack_float16(value, 0) : pack_bfloat16(value, 0);
}
__device__ __forceinline__ long long load_index(const void* data, int code, long long at) {
  return code == 4 ? ((const int*)data)[at] : code == 5 ? ((const long long*)data)[at] : 0;
}
"""
PRELUDE = "#include <cuda_fp16.h>\n" + mma.PRELUDE + maths.PRELUDE + _ACCESSORS


class ChunkVariant(NamedTuple):
    """What is compiled in. No length, head count or value size is among it.

    Attributes:
        panels: How many panels cover a key.
        delta, row_gate_dtype: As in `ChunkCall`.
        hopper: Whether GEMMs are WGMMA, and not ``mma.sync``.
        pdl: Whether the kernels use programmatic dependent launch.
    """

    dtype: str
    panels: int
    delta: bool
    row_gate_dtype: str | None
    hopper: bool
    pdl: bool

    @property
    def by_row(self) -> bool:
        """Whether each row of the state has its own decay."""
        return self.row_gate_dtype is not None


class Numbers(NamedTuple):
    """A tensor of any dtype and strides, or none, which a program reads or writes element by element."""

    tensor: Strided
    code: Int32

    @classmethod
    def of(cls, tensor: Tensor | None) -> "Numbers":
        return cls(Strided.of(tensor), 0 if tensor is None else _DTYPE_CODES[tensor.dtype])

    @property
    def present(self) -> Expr:
        return self.code != 0

    def load(self, index: tuple[Expr, ...], wanted: Expr = True) -> Expr:
        """Return an element in float32, or 0 if there is no tensor or it is not ``wanted``."""
        return pin(T.call_extern("float32", "load_number", *self._at(index, wanted)))

    def load_index(self, index: tuple[Expr, ...], wanted: Expr = True) -> Expr:
        """`load` an integer."""
        return pin(T.call_extern("int64", "load_index", *self._at(index, wanted)))

    def store(self, index: tuple[Expr, ...], value: Expr, wanted: Expr) -> None:
        T.evaluate(T.call_extern("handle", "store_number", *self._at(index, wanted), value))

    def _at(self, index: tuple[Expr, ...], wanted: Expr) -> tuple[Expr, Expr, Expr]:
        offset = sum(T.cast(at, "int64") * stride for at, stride in zip(index, self.tensor[1:], strict=False))
        return self.tensor.address, self.code * T.cast(wanted, "int32"), offset


class Sizes(NamedTuple):
    """The sizes of a call.

    Attributes:
        sequences: The rows of the batch, or the sequences that ``offsets`` packs into one row.
        tokens: Of a row.
        slots: How many chunks there may be; see `first_slot`.
        heads, group: The value heads in all, and those of each key head.
    """

    offsets: Numbers
    sequences: Int32
    tokens: Int32
    slots: Int32
    heads: Int32
    group: Int32
    key_size: Int32
    value_size: Int32


class GateArguments(NamedTuple):
    """The fields of `Inputs` from which decays and betas follow. ``kind`` is an index into `Gate`."""

    g: Numbers
    beta: Numbers
    rate: Numbers
    bias: Numbers
    documents: Numbers
    kind: Int32
    softplus: Int32
    low: Float32
    high: Float32
    beta_scale: Float32


class Problem(NamedTuple):
    """What most programs read. ``records`` has a `Record` for each slot and value head."""

    sizes: Sizes
    gates: GateArguments
    q: Strided
    k: Strided
    skip: Numbers
    records: Pointer
    l2norm: Int32
    scale: Float32


def head_vectors(tensor: Strided) -> View:
    """Return a 16-bit tensor of ``(batch, tokens, heads, size)`` as vectors of four words."""
    return View(vectors_at(tensor.address, 4, "uint32"), (*(stride >> 3 for stride in tensor[1:4]), 1))


@dataclass(frozen=True)
class Chunk:
    """Up to 64 tokens, from token ``start`` of row ``batch``.

    Attributes:
        rows: How many tokens of the tensors it covers.
        length: The same, but 0 for the padding after the last sequence, which is not read and gives zeros.
        is_first, is_last: Whether its ``sequence`` starts with it, or ends.
    """

    slot: Expr
    batch: Expr
    start: Expr
    rows: Expr
    length: Expr
    sequence: Expr
    is_first: Expr
    is_last: Expr


@dataclass(frozen=True)
class Sequence:
    """The tokens ``start`` to ``end`` of row ``batch``, whose chunks have consecutive slots."""

    index: Expr
    batch: Expr
    start: Expr
    end: Expr
    first_slot: Expr
    is_padding: Expr

    @property
    def chunks(self) -> Expr:
        return ceil_div(self.end - self.start, CHUNK)

    def chunk(self, index: Expr) -> Chunk:
        start = pin(self.start + index * CHUNK)
        rows = pin(T.max(T.min(self.end - start, CHUNK), 0))
        length = pin(T.Select(self.is_padding, 0, rows))
        slot = pin(self.first_slot + index)
        return Chunk(slot, self.batch, start, rows, length, self.index, index == 0, index == self.chunks - 1)


def count_slots(batch: int, tokens: int, packed_sequences: int | None) -> int:
    """On the host, return a bound on the number of chunks that needs no lengths."""
    if packed_sequences is None:
        return batch * ceil_div(tokens, CHUNK)
    return tokens // CHUNK + packed_sequences + 1


def first_slot(start: Expr, index: Expr) -> Expr:
    """Return the slot of a packed sequence's first chunk. That leaves at most one empty slot before it."""
    return (start >> 6) + index


def sequence_at(sizes: Sizes, index: Expr) -> Sequence:
    """Return a sequence. In a packed batch, the one after the last is the padding."""
    packed = sizes.offsets.present
    is_padding = index == sizes.sequences
    start = _offset(sizes, index, True)
    following = _offset(sizes, index + 1, T.Not(is_padding))
    end = pin(T.Select(T.And(packed, T.Not(is_padding)), T.max(following, start), sizes.tokens))
    slot = pin(T.Select(packed, first_slot(start, index), index * ceil_div(sizes.tokens, CHUNK)))
    return Sequence(index, pin(T.Select(packed, 0, index)), start, end, slot, is_padding)


@macro
def chunk_at(sizes: Sizes, slot: Expr) -> Chunk:
    """Return the chunk in a slot, which has no rows if the slot is empty."""
    bounds = T.alloc_local((2,), "int32")
    bounds[0] = T.Select(sizes.offsets.present, 0, T.truncdiv(slot, T.max(ceil_div(sizes.tokens, CHUNK), 1)))
    bounds[1] = T.Select(sizes.offsets.present, sizes.sequences, bounds[0])
    narrow_to_last(bounds, lambda index: first_slot(_offset(sizes, index, True), index) <= slot)
    sequence = sequence_at(sizes, pin(bounds[0]))
    return sequence.chunk(pin(T.max(slot - sequence.first_slot, 0)))


def split(index: Expr, size: Expr) -> tuple[Expr, Expr]:
    """Return the quotient and the remainder."""
    quotient = pin(T.truncdiv(index, size))
    return quotient, pin(index - quotient * size)


def _offset(sizes: Sizes, index: Expr, wanted: Expr) -> Expr:
    """Offsets are clamped, so that wrong ones cannot lead outside a tensor."""
    offset = sizes.offsets.load_index((index,), wanted)
    return pin(T.cast(T.max(T.min(offset, T.cast(sizes.tokens, "int64")), T.int64(0)), "int32"))
