"""Butterflies in registers: one read and one write of each element, and no shuffles.

A block takes a tile of whole rows, as vectors of four elements. A thread holds 16 vectors in float32, whose
numbers differ in four adjacent bits, and does the butterflies of those bits. The block then deals the tile
out anew through shared memory, for the next four. In the first and the last deal, neighbouring threads hold
neighbouring vectors, for global memory.

An SM holds too few wide tiles for one's loads to overlap another's arithmetic. So each asks L2 for a later
tile, which pays in 16 bits; float32 is bound by memory as it is.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from tileops.core import Kernel, program
from tileops.tiles import T, macro, pin
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.transform.kernels.call_spec import HadamardTransformCall, HadamardTransformFwdInterface

_BITS = 4
_HELD = 1 << _BITS
_LEAST_TILE = 128 * _HELD
_WIDE = 8192
_LINE_BYTES = 128


@dataclass(frozen=True)
class Tile:
    """How a block holds rows of ``width`` elements, in at most ``room`` bytes of shared memory."""

    width: int
    room: int

    @property
    def vector(self) -> int:
        return min(self.width, 4)

    @property
    def vectors(self) -> int:
        return max(self.width // self.vector, _LEAST_TILE)

    @property
    def slots(self) -> int:
        """Shared memory has a gap after every 16 vectors, which keeps each deal free of bank conflicts."""
        return self.vectors + self.vectors // _HELD

    @property
    def piece(self) -> int:
        """How many elements of each vector pass through shared memory at once."""
        return self.vector if self.slots * self.vector * 4 <= self.room else self.vector // 2

    def deals(self) -> tuple[tuple[int, tuple[int, ...]], ...]:
        """Return, for each, the lowest bit that a thread holds, and the bits of its array to combine."""
        inside, row = self.vector.bit_length() - 1, (self.width // self.vector).bit_length() - 1
        highest = self.vectors.bit_length() - 1 - _BITS
        lowest = [_BITS, 0, *(min(bit, highest) for bit in range(2 * _BITS, row, _BITS))] if row else [_BITS]
        lowest += [_BITS] * (lowest[-1] == 0)
        found: list[tuple[int, tuple[int, ...]]] = []
        left = set(range(row))
        for low in lowest:
            bits = left & set(range(low, low + _BITS))
            found.append((low, (*range(0 if found else inside), *sorted(bit - low + inside for bit in bits))))
            left -= bits
        return tuple(found)


class HadamardTransformKernel(Kernel, HadamardTransformFwdInterface):
    """The schedule for every width."""

    general = True
    replayable = True

    def __init__(self, tile: Tile, dtype: str, overlap: bool, ahead: int, scale: float) -> None:
        self._program = hadamard_transform(tile, dtype, overlap, ahead > 0)
        self._tile, self._ahead, self._scale = tile, ahead, scale

    @classmethod
    def entry_for(
        cls, call: HadamardTransformCall, config: Any = None
    ) -> tuple[Hashable, Callable[[], Kernel]]:
        ahead = call.sm_count if call.n >= _WIDE and call.dtype.itemsize == 2 else 0
        identity = Tile(call.n, call.smem_budget), dtype_name(call.dtype), call.arch >= 90, ahead, call.scale
        return identity, partial(cls, *identity)

    def forward(self, x: Tensor) -> Tensor:
        y, count = x.new_empty(x.shape), x.numel() // self._tile.vector
        self._program.on(x)(x, y, -(-count // self._tile.vectors), count, self._ahead, self._scale)
        return y


@program(EXPLICIT_PASSES, by_address=True)
def hadamard_transform(tile: Tile, dtype: str, overlap: bool, prefetches: bool) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(x: T.ptr, y: T.ptr, blocks: T.int32, count: T.int64, ahead: T.int32, scale: T.float32):  # type: ignore[no-untyped-def]
        tensors = vectors_at(x, tile.vector, dtype), vectors_at(y, tile.vector, dtype)
        _schedule(tile, overlap, tensors, (blocks, count, ahead if prefetches else None), scale)

    return main


def _first_held(low: int) -> Any:
    """Return the number of this thread's first vector. The others follow at steps of ``1 << low``."""
    thread = T.get_thread_binding()
    return pin(thread % (1 << low) + thread // (1 << low) * (_HELD << low))


@macro
def _schedule(
    tile: Tile, overlap: bool, tensors: tuple[Any, Any], sizes: tuple[Any, ...], scale: Any
) -> None:
    (x, y), (blocks, count, ahead), deals, vector = tensors, sizes, tile.deals(), tile.vector
    with T.Kernel(blocks, threads=tile.vectors // _HELD, name="hadamard_transform") as block:
        shared = T.alloc_shared((tile.slots, tile.piece), "float32")
        stored, values = (
            T.alloc_local((_HELD * vector,), x.dtype),
            T.alloc_local((_HELD * vector,), "float32"),
        )
        start = pin(T.cast(block, "int64") * tile.vectors)
        last = pin(T.cast(T.min(count - start, tile.vectors), "int32") - 1)
        first = _first_held(deals[0][0])
        wait_for_previous(overlap)
        # Rows past the end take the last vector, and are not stored.
        for k in T.unroll(_HELD):
            place = pin(start + T.min(first + k * (1 << deals[0][0]), last))
            for v in T.vectorized(vector):
                stored[k * vector + v] = x[place, v]
        if ahead is not None:
            _prefetch(tile, x, start + ahead * tile.vectors, count)
        for i in T.unroll(_HELD * vector):
            values[i] = T.cast(stored[i], "float32")
        for turn in tuple(range(len(deals))):
            if turn:
                _deal(tile, values, shared, deals[turn - 1][0], deals[turn][0])
            for bit in deals[turn][1]:
                _butterflies(values, 1 << bit)
        for i in T.unroll(_HELD * vector):
            stored[i] = T.cast(values[i] * scale, x.dtype)
        kept, step = _first_held(deals[-1][0]), 1 << deals[-1][0]
        for k in T.unroll(_HELD):
            if kept + k * step <= last:
                for v in T.vectorized(vector):
                    y[start + kept + k * step, v] = stored[k * vector + v]


@macro
def _prefetch(tile: Tile, x: Any, start: Any, count: Any) -> None:
    """Ask L2 for the tile at ``start``. In 16 bits it has a line for each thread."""
    place = pin(start + T.get_thread_binding() * (_LINE_BYTES // (tile.vector * x.dtype.bytes)))
    if place < count:
        T.prefetch_l2(x[place, 0])


@macro
def _butterflies(values: Any, apart: int) -> None:
    for pair in T.unroll(values.shape[0] // 2):
        at = pair // apart * 2 * apart + pair % apart
        low = pin(values[at])
        values[at] = low + values[at + apart]
        values[at + apart] = low - values[at + apart]


@macro
def _deal(tile: Tile, values: Any, shared: Any, before: int, after: int) -> None:
    """A thread writes the slots that it read last, so only a second piece has to wait for the others."""
    giving, taking = _first_held(before), _first_held(after)
    for offset in tuple(range(0, tile.vector, tile.piece)):
        if offset:
            T.sync_threads()
        for k in T.unroll(_HELD):
            for v in T.vectorized(tile.piece):
                shared[_slot(giving, k, before), v] = values[k * tile.vector + offset + v]
        T.sync_threads()
        for k in T.unroll(_HELD):
            for v in T.vectorized(tile.piece):
                values[k * tile.vector + offset + v] = shared[_slot(taking, k, after), v]


def _slot(first: Any, k: Any, low: int) -> Any:
    # The two numbers have no bit in common, so their gaps add up.
    return first + (first >> _BITS) + k * (1 << low) + k * (1 << low) // _HELD
