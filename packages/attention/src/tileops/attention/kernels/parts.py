"""The parts that a split over keys leaves in scratch memory, and the launch that merges them.

Each block has a note and two slots. Its second slot holds the first part of a tile that later streams go on
with, in their first slots. The note says how many parts that tile has, if any, and where its rows belong.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tileops.attention.kernels import softmax
from tileops.attention.kernels.problem import Variant
from tileops.attention.kernels.scores import lane
from tileops.attention.kernels.sequences import tiles_of
from tileops.attention.kernels.strips import PRELUDE, pack
from tileops.core import program
from tileops.tiles import T, macro, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import infinity

_WARPS = 4
_AT_ONCE = 9  # Parts whose loads a thread has in flight.


@dataclass(frozen=True)
class Parts:
    """Scratch memory as vectors of four floats. A row is its output, then its mass."""

    vectors: Any
    width: int
    rows: int
    blocks: Any

    def row(self, slot: Any, row: Any) -> Any:
        return pin(self.blocks + (slot * self.rows + row) * (self.width // 4 + 1))


@macro
def note(parts: Parts, block: Any, words: tuple[Any, ...]) -> None:
    for i, word in tuple(enumerate(words)):
        parts.vectors[block, i] = T.reinterpret(T.cast(word, "int32"), "float32")


@macro
def write(parts: Parts, slot: Any, row: Any, vector: Any, values: Any, mass: softmax.Mass) -> None:
    start = parts.row(slot, row)
    for half in T.unroll(2):
        for i in T.vectorized(4):
            parts.vectors[start + 2 * vector + half, i] = values[4 * half + i]
    if vector == 0:
        for i in (0, 1):
            parts.vectors[start + parts.width // 4, i] = mass[i]


class Merger:
    """The host side of the second launch."""

    def __init__(self, variant: Variant, rows: int) -> None:
        self._program = merge_parts(variant.dtype, variant.value_width, rows, variant.overlap)
        self._quads, self._rows = variant.value_width // 4, rows

    def new_scratch(self, beside: Tensor, blocks: int) -> Tensor:
        return beside.new_empty(blocks * (1 + 2 * self._rows * (self._quads + 1)), 4, dtype=torch.float32)

    def merge(self, results: Any, scratch: Tensor, blocks: int, across: int, group: int, likely: int) -> None:
        """``across`` blocks make a stream, and a tile is ``likely`` to have so many parts."""
        spread = min(((likely - 1) // _AT_ONCE).bit_length(), 3)
        chunks, heads = -(-self._quads // (32 >> spread)), results[1].shape[-1]
        self._program.on(scratch)(
            *results, scratch, blocks, across, min(group, self._rows), heads, spread, chunks
        )


@program(EXPLICIT_PASSES, by_address=True)
def merge_parts(dtype: str, width: int, rows: int, overlap: bool) -> Any:
    """A warp takes one of a head's ``chunks`` of columns, and reads ``1 << spread`` parts side by side."""

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        out: T.ptr, lse: T.ptr, scratch: T.ptr,
        blocks: T.int32, across: T.int32, most: T.int32, heads: T.int32, spread: T.int32, chunks: T.int32,
    ):
        results = vectors_at(out, 2, "uint32"), vectors_at(lse, 1, "float32")
        parts = Parts(vectors_at(scratch, 4, "float32"), width, rows, blocks)
        height = tiles_of(most * chunks, _WARPS)
        with T.Kernel(blocks, height, threads=32 * _WARPS, name="merge_parts", prelude=PRELUDE) as (block, y):
            warp = y * _WARPS + T.get_thread_binding() // 32
            head = pin(T.truncdiv(warp, chunks))
            quad = pin((warp - head * chunks << 5 - spread) + (lane() & (32 >> spread) - 1))
            wait_for_previous(overlap)
            noted = [pin(T.reinterpret(parts.vectors[block, i], "int32")) for i in range(4)]
            count, first, tokens, own = noted
            for token in T.serial(T.Select(head < own, tokens, 0)):
                place = T.cast(first + token * heads + head, "int64")
                _merge(dtype, parts, (block, across, count, spread), token * own + head, quad, results, place)
    # fmt: on

    return main


@macro
def _merge(dtype: str, parts: Parts, where: Any, row: Any, quad: Any, results: Any, place: Any) -> None:
    (block, across, count, spread), quads = where, parts.width // 4
    sums, mass = T.alloc_local((4,), "float32"), T.alloc_local((2,), "float32")
    held, masses = T.alloc_local((_AT_ONCE, 4), "float32"), T.alloc_local((_AT_ONCE, 2), "float32")
    member = lane() >> 5 - spread
    mass[0] = -infinity()
    mass[1] = 0
    for i in T.unroll(4):
        sums[i] = 0
    for turn in T.unroll(tiles_of(count, _AT_ONCE << spread), unroll_factor=1):
        for j in T.unroll(_AT_ONCE):
            wanted = (turn * _AT_ONCE + j << spread) + member
            part = pin(T.min(wanted, count - 1))
            start = parts.row(2 * (block + part * across) + T.cast(part == 0, "int32"), row)
            for i in T.vectorized(4):
                held[j, i] = parts.vectors[start + T.min(quad, quads - 1), i]
            for i in T.vectorized(2):
                masses[j, i] = parts.vectors[start + quads, i]
            masses[j, 0] = T.Select(wanted < count, masses[j, 0], -infinity())
        _absorb(mass, sums, masses, held, _AT_ONCE)
    for level in T.unroll(spread, unroll_factor=1):
        for i in T.unroll(4):
            held[0, i] = T.shfl_xor(sums[i], 16 >> level)
        for i in T.unroll(2):
            masses[0, i] = T.shfl_xor(mass[i], 16 >> level)
        _absorb(mass, sums, masses, held, 1)
    if T.And(member == 0, quad < quads):
        words = T.alloc_local((2,), "uint32")
        for i in T.unroll(2):
            words[i] = pack(dtype, sums[2 * i], sums[2 * i + 1])
        for i in T.vectorized(2):
            results[0][place * quads + T.cast(quad, "int64"), i] = words[i]
        if quad == 0:
            results[1][place, 0] = softmax.log_of((mass[0], mass[1]))


@macro
def _absorb(mass: Any, sums: Any, masses: Any, held: Any, count: int) -> None:
    """Merge the first ``count`` parts that are held into the ``mass`` and ``sums`` so far."""
    others = [(masses[j, 0], masses[j, 1]) for j in range(count)]
    joint, shares = softmax.merged([*others, (mass[0], mass[1])])
    for i in T.unroll(4):
        terms = [softmax.weighted(held[j, i], other, shares[j]) for j, other in enumerate(others)]
        sums[i] = sum(terms, sums[i] * shares[-1])
    for i in (0, 1):
        mass[i] = joint[i]
