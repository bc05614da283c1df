"""Rows of a fixed width, spread over threads: loads, stores and sums along a row.

A thread holds ``chunks`` vectors of a row, and neighbouring threads hold neighbouring vectors. Narrow rows
share a block. A row too wide for the registers is taken in ``segments``, and read again for each pass.
"""

from dataclasses import dataclass
from math import gcd
from typing import Any

from tileops.tiles.language import T, macro

_WARP = 32
_MOST_THREADS = 512


@dataclass(frozen=True)
class RowLayout:
    """How a block of ``threads * rows`` threads holds ``rows`` rows of ``width`` elements."""

    width: int
    vector: int
    threads: int
    rows: int
    chunks: int
    segments: int

    @property
    def held(self) -> int:
        """Elements of a row that a thread holds at once."""
        return self.chunks * self.vector

    @property
    def row_in_block(self) -> Any:
        return T.get_thread_binding() // self.threads

    def column(self, segment: Any, chunk: Any) -> Any:
        """Return the column at which one of this thread's vectors starts."""
        lane = T.get_thread_binding() % self.threads
        return ((segment * self.chunks + chunk) * self.threads + lane) * self.vector

    def holds(self, segment: Any, chunk: Any) -> Any:
        """Return whether that vector lies inside the row."""
        exact = self.segments * self.threads * self.held == self.width
        return True if exact else self.column(segment, chunk) < self.width


def row_layout(
    width: int, itemsize: int, *, held_bytes: int = 32, most_held: int = 64, block: int = 256
) -> RowLayout:
    """Return a layout where a thread holds about ``held_bytes``, and at most ``most_held`` elements."""
    vector = gcd(width, 16 // itemsize)
    vectors, most_chunks = width // vector, min(most_held // vector, 16)
    chunks = min(max(1, held_bytes // (vector * itemsize)), most_chunks, vectors)
    while chunks < most_chunks and vectors > chunks * _MOST_THREADS:
        chunks *= 2
    segments = -(-vectors // (chunks * _MOST_THREADS))
    threads = -(-vectors // (chunks * segments))
    threads = -(-threads // _WARP) * _WARP if threads > _WARP else 1 << (threads - 1).bit_length()
    return RowLayout(width, vector, threads, max(1, block // threads), chunks, segments)


def matrix(address: Any, rows: Any, layout: RowLayout, dtype: str, stride: Any = None) -> Any:
    """Return a tensor of rows at ``address``, contiguous or a ``stride`` of whole vectors apart."""
    shift = layout.vector.bit_length() - 1
    # Restated, so that TileLang can see the multiple, and vectorise.
    apart = T.int64(layout.width) if stride is None else (stride >> shift) * layout.vector
    return T.make_tensor(address, (rows, layout.width), dtype, (apart, 1))


@macro
def load(layout: RowLayout, source: Any, row: Any, segment: Any, target: Any) -> None:
    """Read this thread's part of a segment into the local array ``target``, with zeros past the row's end."""
    for chunk in T.unroll(layout.chunks):
        if layout.holds(segment, chunk):
            for v in T.vectorized(layout.vector):
                target[chunk * layout.vector + v] = source[row, layout.column(segment, chunk) + v]
        else:
            for v in T.unroll(layout.vector):
                target[chunk * layout.vector + v] = 0


@macro
def store(layout: RowLayout, source: Any, target: Any, row: Any, segment: Any) -> None:
    """Write the local array ``source`` as this thread's part of a segment."""
    for chunk in T.unroll(layout.chunks):
        if layout.holds(segment, chunk):
            for v in T.vectorized(layout.vector):
                target[row, layout.column(segment, chunk) + v] = source[chunk * layout.vector + v]


@macro
def prefetch(layout: RowLayout, source: Any, row: Any) -> None:
    """Ask L2 for the first segment of a row."""
    lane, line = T.get_thread_binding() % layout.threads, 128 // source.dtype.bytes
    for turn in T.unroll(-(-layout.held // line)):
        column = (turn * layout.threads + lane) * line
        if column < layout.width:
            T.prefetch_l2(source[row, column])


@macro
def all_reduce(sums: Any, threads: int, groups: int = 1, turn: Any = 0) -> None:
    """Replace each float of the local array ``sums`` with its total over this thread's group.

    All ``threads * groups`` threads of the block must call it. In a loop, pass the iteration as ``turn``.
    """
    count, warps, thread = int(sums.shape[0]), threads // _WARP, T.get_thread_binding()
    add_across_lanes(sums, min(threads, _WARP))
    if warps > 1:
        # Turns alternate between two halves, so that one barrier a turn is enough.
        shared = T.alloc_shared((2, count, groups * warps), "float32", scope="shared")
        if thread % _WARP == 0:
            for i in T.unroll(count):
                shared[turn & 1, i, thread // _WARP] = sums[i]
        T.sync_threads()
        lanes = 1 << (warps - 1).bit_length()
        for i in T.unroll(count):
            theirs = shared[turn & 1, i, thread // threads * warps + T.min(thread % lanes, warps - 1)]
            sums[i] = T.Select(thread % lanes < warps, theirs, T.float32(0))
        add_across_lanes(sums, lanes)


@macro
def add_across_lanes(sums: Any, lanes: int) -> None:
    """Replace each float of ``sums`` with its total over this thread's run of ``lanes``, a power of two."""
    for step in tuple(range(lanes.bit_length() - 1)):
        for i in T.unroll(sums.shape[0]):
            sums[i] += T.shfl_xor(sums[i], 1 << step)
