"""Rows of a fixed width, spread over a group of threads: their layout in registers, loads and stores.

A thread holds ``chunks`` vectors of a row, and neighbouring threads hold neighbouring vectors, so accesses
coalesce. Narrow rows share a CTA. A row too wide for the registers is taken in ``segments``, and read again
for each pass. `tileops.tiles.reduce` has the reductions along such a row.
"""

from dataclasses import dataclass
from math import gcd

from tileops.tiles import reduce
from tileops.tiles.host import VECTOR_BYTES
from tileops.tiles.language import Buffer, Expr, T, ceil_div, macro, round_up
from tileops.tiles.warp import WARP_SIZE

_MAX_THREADS = 512
_MAX_CHUNKS = 16
_CACHE_LINE_BYTES = 128


@dataclass(frozen=True)
class RowLayout:
    """How a CTA of ``threads * rows`` threads holds ``rows`` rows of ``width`` elements."""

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
    def row_in_block(self) -> Expr:
        return T.get_thread_binding() // self.threads

    def column(self, segment: Expr, chunk: Expr) -> Expr:
        """Return the column at which one of this thread's vectors starts."""
        lane = T.get_thread_binding() % self.threads
        return ((segment * self.chunks + chunk) * self.threads + lane) * self.vector

    def holds(self, segment: Expr, chunk: Expr) -> Expr:
        """Return whether that vector lies inside the row."""
        exact = self.segments * self.threads * self.held == self.width
        return True if exact else self.column(segment, chunk) < self.width


def row_layout(
    width: int, itemsize: int, *, held_bytes: int = 32, most_held: int = 64, block: int = 256
) -> RowLayout:
    """Return a layout where a thread holds about ``held_bytes``, and at most ``most_held`` elements.

    Narrow rows share a CTA of about ``block`` threads.
    """
    vector = gcd(width, VECTOR_BYTES // itemsize)
    vectors = width // vector
    max_chunks = min(most_held // vector, _MAX_CHUNKS)
    chunks = min(max(1, held_bytes // (vector * itemsize)), max_chunks, vectors)
    while chunks < max_chunks and vectors > chunks * _MAX_THREADS:
        chunks *= 2
    segments = ceil_div(vectors, chunks * _MAX_THREADS)
    threads = ceil_div(vectors, chunks * segments)
    # The reductions take whole warps, or a power of two.
    threads = round_up(threads, WARP_SIZE) if threads > WARP_SIZE else 1 << (threads - 1).bit_length()
    return RowLayout(width, vector, threads, max(1, block // threads), chunks, segments)


def matrix(address: Expr, rows: Expr, layout: RowLayout, dtype: str, stride: Expr = None) -> Buffer:
    """Return a tensor of rows at ``address``, contiguous or a ``stride`` of whole vectors apart."""
    log_vector = layout.vector.bit_length() - 1
    # Restated, so that TileLang can see the multiple, and vectorise.
    row_stride = T.int64(layout.width) if stride is None else (stride >> log_vector) * layout.vector
    return T.make_tensor(address, (rows, layout.width), dtype, (row_stride, 1))


@macro
def load(layout: RowLayout, source: Buffer, row: Expr, segment: Expr, target: Buffer) -> None:
    """Read this thread's part of a segment into the local array ``target``, with zeros past the row's end."""
    for chunk in T.unroll(layout.chunks):
        if layout.holds(segment, chunk):
            for v in T.vectorized(layout.vector):
                target[chunk * layout.vector + v] = source[row, layout.column(segment, chunk) + v]
        else:
            for v in T.unroll(layout.vector):
                target[chunk * layout.vector + v] = 0


@macro
def store(layout: RowLayout, source: Buffer, target: Buffer, row: Expr, segment: Expr) -> None:
    """Write the local array ``source`` as this thread's part of a segment."""
    for chunk in T.unroll(layout.chunks):
        if layout.holds(segment, chunk):
            for v in T.vectorized(layout.vector):
                target[row, layout.column(segment, chunk) + v] = source[chunk * layout.vector + v]


@macro
def prefetch(layout: RowLayout, source: Buffer, row: Expr) -> None:
    """Prefetch the first segment of a row into L2."""
    lane = T.get_thread_binding() % layout.threads
    line = _CACHE_LINE_BYTES // source.dtype.bytes
    for i in T.unroll(ceil_div(layout.held, line)):
        column = (i * layout.threads + lane) * line
        if column < layout.width:
            T.prefetch_l2(source[row, column])


# Compatibility only: older names for reductions of `tileops.tiles.reduce`, which released kernels import.


def all_reduce(sums: Buffer, threads: int, groups: int = 1, turn: Expr = 0) -> None:
    reduce.cta_reduce_array(sums, reduce.SUM, threads, groups, turn)


def add_across_lanes(sums: Buffer, lanes: int) -> None:
    reduce.warp_reduce_array(sums, reduce.SUM, lanes)
