"""A fast Walsh-Hadamard transform in registers: one load and one store of each element, and no shuffles.

A CTA takes a tile of whole rows, as vectors of four elements, and transforms it in radix-16 passes. In a pass
a thread holds, in float32, 16 vectors whose indices differ in four adjacent bits, and does the butterflies of
those bits. Between passes the CTA transposes the tile through shared memory. In the first and the last pass,
adjacent threads hold adjacent vectors, so that accesses to global memory coalesce.

Too few wide tiles fit on an SM for one's loads to overlap another's arithmetic. So each CTA prefetches a
later tile into L2. That pays in 16 bits; float32 is memory-bound without it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.transform.kernels.call_spec import HadamardTransformCall, HadamardTransformFwdInterface

_RADIX_BITS = 4
_RADIX = 1 << _RADIX_BITS
_MIN_THREADS = 128
_PREFETCH_MIN_WIDTH = 8192
_CACHE_LINE_BYTES = 128


@dataclass(frozen=True)
class RadixPass:
    """One pass over a tile.

    Attributes:
        low_bit: A thread's vectors are ``1 << low_bit`` apart in the tile.
        butterfly_bits: The bits of the index into a thread's registers that the pass combines.
    """

    low_bit: int
    butterfly_bits: tuple[int, ...]


@dataclass(frozen=True)
class HadamardTile:
    """How a CTA holds rows of ``width`` elements, in at most ``smem_budget`` bytes of shared memory."""

    width: int
    smem_budget: int

    @property
    def vector(self) -> int:
        return min(self.width, 4)

    @property
    def vectors(self) -> int:
        return max(self.width // self.vector, _MIN_THREADS * _RADIX)

    @property
    def padded_vectors(self) -> int:
        """Shared memory has a vector of padding after every 16, so that no transpose has bank conflicts."""
        return self.vectors + self.vectors // _RADIX

    @property
    def smem_vector(self) -> int:
        """How many elements of each vector pass through shared memory at once."""
        fits = self.padded_vectors * self.vector * 4 <= self.smem_budget
        return self.vector if fits else self.vector // 2

    def passes(self) -> tuple[RadixPass, ...]:
        """Return the passes, which together combine each bit of an element's index in its row once."""
        element_bits = self.vector.bit_length() - 1
        row_bits = (self.width // self.vector).bit_length() - 1
        highest_low_bit = self.vectors.bit_length() - 1 - _RADIX_BITS

        # A low bit of 0 does not coalesce, so that pass is neither the first nor the last.
        low_bits = [_RADIX_BITS]
        if row_bits:
            upper = [min(bit, highest_low_bit) for bit in range(2 * _RADIX_BITS, row_bits, _RADIX_BITS)]
            low_bits += [0, *(upper or [_RADIX_BITS])]

        passes: list[RadixPass] = []
        remaining = set(range(row_bits))
        for low_bit in low_bits:
            bits = remaining & set(range(low_bit, low_bit + _RADIX_BITS))
            remaining -= bits
            within_vector = () if passes else range(element_bits)
            across_vectors = sorted(bit - low_bit + element_bits for bit in bits)
            passes.append(RadixPass(low_bit, (*within_vector, *across_vectors)))
        return tuple(passes)


class HadamardTransformKernel(Kernel, HadamardTransformFwdInterface):
    """The kernel for every width."""

    general = True
    replayable = True

    def __init__(
        self, tile: HadamardTile, dtype: torch.dtype, overlap: bool, prefetch_distance: int, scale: float
    ) -> None:
        self._program = hadamard_transform(tile, dtype_name(dtype), overlap, prefetch_distance > 0)
        self._tile = tile
        self._prefetch_distance = prefetch_distance
        self._scale = scale

    @classmethod
    def tile_for(cls, call: HadamardTransformCall) -> HadamardTile:
        return HadamardTile(call.n, call.smem_budget)

    @classmethod
    def overlap_for(cls, call: HadamardTransformCall) -> bool:
        """Return whether to use programmatic dependent launch."""
        return call.arch >= 90

    @classmethod
    def prefetch_distance_for(cls, call: HadamardTransformCall) -> int:
        """Return how many tiles ahead a CTA prefetches, or 0 for none."""
        return call.sm_count if call.n >= _PREFETCH_MIN_WIDTH and call.dtype.itemsize == 2 else 0

    def forward(self, x: Tensor) -> Tensor:
        y = x.new_empty(x.shape)
        num_vectors = x.numel() // self._tile.vector
        grid = ceil_div(num_vectors, self._tile.vectors)
        self._program.on(x)(x, y, grid, num_vectors, self._prefetch_distance, self._scale)
        return y


@program(EXPLICIT_PASSES, by_address=True)
def hadamard_transform(tile: HadamardTile, dtype: str, overlap: bool, prefetches: bool) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        x: T.ptr, y: T.ptr, grid: T.int32, num_vectors: T.int64, prefetch_distance: T.int32, scale: T.float32
    ):
        _schedule(
            tile,
            overlap,
            x=vectors_at(x, tile.vector, dtype),
            y=vectors_at(y, tile.vector, dtype),
            grid=grid,
            num_vectors=num_vectors,
            prefetch_distance=prefetch_distance if prefetches else None,
            scale=scale,
        )

    return main


@macro
def _schedule(
    tile: HadamardTile,
    overlap: bool,
    x: Buffer,
    y: Buffer,
    grid: Expr,
    num_vectors: Expr,
    prefetch_distance: Expr | None,
    scale: Expr,
) -> None:
    passes = tile.passes()
    vector = tile.vector
    with T.Kernel(grid, threads=tile.vectors // _RADIX, name="hadamard_transform") as cta:
        shared = T.alloc_shared((tile.padded_vectors, tile.smem_vector), "float32")
        io_regs = T.alloc_local((_RADIX * vector,), x.dtype)
        values = T.alloc_local((_RADIX * vector,), "float32")
        tile_start = pin(T.cast(cta, "int64") * tile.vectors)
        last_in_tile = pin(T.cast(T.min(num_vectors - tile_start, tile.vectors), "int32") - 1)
        first_loaded = _first_vector(passes[0].low_bit)
        load_stride = 1 << passes[0].low_bit
        wait_for_previous(overlap)  # Wait for the previous kernel of the stream.

        # Prologue: load and upcast. Rows past the end repeat the last vector, and are not stored.
        for k in T.unroll(_RADIX):
            index = pin(tile_start + T.min(first_loaded + k * load_stride, last_in_tile))
            for v in T.vectorized(vector):
                io_regs[k * vector + v] = x[index, v]
        if prefetch_distance is not None:
            _prefetch(tile, x, tile_start + prefetch_distance * tile.vectors, num_vectors)
        for i in T.unroll(_RADIX * vector):
            values[i] = T.cast(io_regs[i], "float32")

        # The passes, with a transpose between each two.
        for p in tuple(range(len(passes))):
            if p:
                _transpose(tile, values, shared, passes[p - 1].low_bit, passes[p].low_bit)
            for bit in passes[p].butterfly_bits:
                _butterflies(values, 1 << bit)

        # Epilogue: scale, round and store.
        for i in T.unroll(_RADIX * vector):
            io_regs[i] = T.cast(values[i] * scale, x.dtype)
        first_stored = _first_vector(passes[-1].low_bit)
        store_stride = 1 << passes[-1].low_bit
        for k in T.unroll(_RADIX):
            if first_stored + k * store_stride <= last_in_tile:
                for v in T.vectorized(vector):
                    y[tile_start + first_stored + k * store_stride, v] = io_regs[k * vector + v]


def _first_vector(low_bit: int) -> Expr:
    """Return the index in the tile of this thread's first vector. The others are ``1 << low_bit`` apart."""
    thread = T.get_thread_binding()
    return pin(thread % (1 << low_bit) + thread // (1 << low_bit) * (_RADIX << low_bit))


@macro
def _prefetch(tile: HadamardTile, x: Buffer, start: Expr, num_vectors: Expr) -> None:
    """Prefetch the tile at ``start`` into L2. In 16 bits it has one cache line for each thread."""
    index = pin(start + T.get_thread_binding() * (_CACHE_LINE_BYTES // (tile.vector * x.dtype.bytes)))
    if index < num_vectors:
        T.prefetch_l2(x[index, 0])


@macro
def _butterflies(values: Buffer, stride: int) -> None:
    for pair in T.unroll(values.shape[0] // 2):
        i = pair // stride * 2 * stride + pair % stride
        low = pin(values[i])
        values[i] = low + values[i + stride]
        values[i + stride] = low - values[i + stride]


@macro
def _transpose(tile: HadamardTile, values: Buffer, shared: Buffer, from_bit: int, to_bit: int) -> None:
    """Exchange the threads' vectors, from the layout of one pass to that of the next.

    A thread writes the locations that it read in the previous transpose, so the first write needs no barrier.
    """
    first_written = _first_vector(from_bit)
    first_read = _first_vector(to_bit)
    for offset in tuple(range(0, tile.vector, tile.smem_vector)):
        if offset:
            T.sync_threads()  # Wait until the whole CTA has read the first half of each vector.
        for k in T.unroll(_RADIX):
            for v in T.vectorized(tile.smem_vector):
                shared[_padded_index(first_written, k, from_bit), v] = values[k * tile.vector + offset + v]
        T.sync_threads()  # Wait for the whole CTA's writes.
        for k in T.unroll(_RADIX):
            for v in T.vectorized(tile.smem_vector):
                values[k * tile.vector + offset + v] = shared[_padded_index(first_read, k, to_bit), v]


def _padded_index(first: Expr, k: Expr, low_bit: int) -> Expr:
    """Return where a thread's vector ``k`` is in shared memory."""
    # The two terms of its index have no bit in common, so their paddings add up.
    return first + (first >> _RADIX_BITS) + k * (1 << low_bit) + k * (1 << low_bit) // _RADIX
