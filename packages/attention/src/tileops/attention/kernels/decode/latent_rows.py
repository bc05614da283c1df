"""How `latent_wgmma` gets rows of 576 values into shared memory: by ``cp.async``, so from pages of any size.

Eight threads take a row. A vector of FP8 is copied to the place of one of the two 16-bit vectors that it
becomes, and the same thread later upcasts it there. That needs no barrier, and no further shared memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tileops.attention.kernels.common import fp8
from tileops.attention.kernels.common.arguments import VECTOR
from tileops.attention.kernels.common.mma_attention import QueryTile
from tileops.attention.kernels.common.problem import ForwardProblem, HeadTensor
from tileops.tiles import Buffer, Expr, T, macro, pin, round_up
from tileops.tiles.tile import SwizzledTile

# After TileLang's own cp.async it adds a proxy fence, for which the next P V would wait.
PRELUDE = r"""
__device__ __forceinline__ void copy_vector(const void* target, const void* source, bool in_bounds) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :: "r"((unsigned)__cvta_generic_to_shared(target)), "l"(source), "r"(in_bounds ? 16 : 0));
}
"""
ROW_THREADS = 8


@dataclass(frozen=True)
class LatentKeys:
    """The keys of a paged cache. Sparse attention has others."""

    problem: ForwardProblem

    @property
    def upcasts(self) -> bool:
        """Whether a row that has landed still needs `upcast_row`."""
        return self.problem.variant.fp8_cache

    def find(self, tile: QueryTile, numbers: list[Expr]) -> list[tuple[Expr, Expr]]:
        """Return the first vector of each of a tile's keys, and whether there is such a key."""
        keys = tile.keys
        places = [keys.locate(pin(T.min(number, keys.length - 1))) for number in numbers]
        pairs = zip(places, numbers, strict=True)
        return [(self.problem.k.index(*place, 0), number < keys.length) for place, number in pairs]

    def key_mask(self, tile: QueryTile, first_key: Expr) -> Callable[[Buffer], None]:
        """Return what hides a block's missing keys in its scores, where the window does not."""
        return lambda scores: None

    def copy_row(self, k: SwizzledTile, row: Expr, start: Expr, has_key: Expr) -> None:
        """Start to copy this thread's part of a key, or zeros."""
        if self.upcasts:
            for vector in own_vectors(self.problem.k.dim // VECTOR):
                self._copy_fp8(k, row, start, has_key, vector)
        else:
            copy_head(k, row, self.problem.k, start, has_key)

    @macro
    def upcast_row(self, k: SwizzledTile, row: Expr) -> None:
        """Bring what this thread has copied to 16 bits."""
        vectors = self.problem.k.dim // VECTOR
        for vector in tuple(own_vectors(vectors)):
            if vector < vectors:
                upcast_vector(k, row, vector, partial(fp8.upcast_adjacent, self.problem.variant.dtype))

    @macro
    def _copy_fp8(self, k: SwizzledTile, row: Expr, start: Expr, has_key: Expr, vector: Expr) -> None:
        if vector < self.problem.k.dim // VECTOR:
            copy_vector(k, row, self.problem.k, start, has_key, vector, place_of_fp8(vector))


def own_vectors(count: int) -> list[Expr]:
    """Return those that this thread takes of a row of ``count`` vectors. The last may lie past its end."""
    own = T.get_thread_binding() % ROW_THREADS
    return [first + own for first in range(0, round_up(count, ROW_THREADS), ROW_THREADS)]


def place_of_fp8(vector: Expr) -> Expr:
    """Return the one of its two 16-bit vectors in which an FP8 vector lands, free of bank conflicts."""
    return 2 * vector + T.get_thread_binding() % ROW_THREADS // 4


def copy_head(tile: SwizzledTile, row: Expr, tensor: HeadTensor, start: Expr, in_bounds: Expr) -> None:
    """Start to copy this thread's part of a 16-bit head, with zeros to the end of its last panel."""
    vectors = tensor.dim // VECTOR
    for vector in own_vectors(vectors):
        copy_vector(
            tile, row, tensor, start, T.And(in_bounds, vector < vectors), T.min(vector, vectors - 1), vector
        )


def copy_vector(
    tile: SwizzledTile, row: Expr, tensor: HeadTensor, start: Expr, in_bounds: Expr, vector: Expr, place: Expr
) -> None:
    """Start to copy a ``vector`` of the head at ``start``, or zeros, to a ``place`` in a row of the tile."""
    target = T.access_ptr(tile.smem[pin(_byte(tile, row, place))], "r")
    source = T.access_ptr(tensor.vectors[start + T.cast(vector, "int64"), 0], "r")
    T.evaluate(T.call_extern("handle", "copy_vector", target, source, in_bounds))


@macro
def read_vector(tile: SwizzledTile, row: Expr, place: Expr) -> Buffer:
    """Return the four words at a place in a row."""
    words = T.alloc_local((4,), "uint32")
    source = pin(_byte(tile, row, place) // 16)
    vectors = _vectors_of(tile)
    for i in T.vectorized(4):
        words[i] = vectors[source, i]
    return words


@macro
def upcast_vector(tile: SwizzledTile, row: Expr, vector: Expr, upcast: Callable[[Expr, int], Expr]) -> None:
    """Replace an FP8 vector by two of 16 bits. ``upcast`` makes a word of the given half of a word."""
    quantized = read_vector(tile, row, place_of_fp8(vector))
    values = T.alloc_local((4,), "uint32")
    vectors = _vectors_of(tile)
    for half in (0, 1):
        for i in (0, 1, 2, 3):
            values[i] = upcast(quantized[2 * half + i // 2], i % 2)
        target = pin(_byte(tile, row, 2 * vector + half) // 16)
        for i in T.vectorized(4):
            vectors[target, i] = values[i]


def _vectors_of(tile: SwizzledTile) -> Buffer:
    return T.view(tile.smem, (tile.smem.shape[0] // 16, 4), "uint32")


def _byte(tile: SwizzledTile, row: Expr, place: Expr) -> Expr:
    return tile.byte(row, place, T.get_thread_binding() // ROW_THREADS % 8)
