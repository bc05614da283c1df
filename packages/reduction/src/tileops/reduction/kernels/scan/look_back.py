"""Decoupled look-back: how the CTAs that share a row pass on their tiles' totals within one launch.

Each tile has a descriptor in global memory. Tiles form windows of 256. A tile publishes its total in the next
tile's descriptor, and the last of a window publishes the inclusive prefix there instead. A tile then reduces
its window's descriptors up to its own, a thread for each. Unlike a look-back that stops at the first prefix
it finds, this fixes the order of the sums, and so the bits. It relies on CTAs starting in their order.
"""

from typing import Any

from tileops.core import program
from tileops.reduction.kernels.common.indexing import grid_size
from tileops.reduction.kernels.common.partition import LOG_THREADS, THREADS
from tileops.reduction.kernels.common.reducers import TransformReduce
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.reduce import cta_merge, to_words

# A word and its ready flag share one 64-bit access, so neither needs a fence.
PRELUDE = r"""
__device__ __forceinline__ void post_word(uint64_t* slot, unsigned word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" : : "l"(slot), "l"(1ull << 32 | word) : "memory");
}
__device__ __forceinline__ unsigned await_word(const uint64_t* slot) {
  uint64_t posted;
  do asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(posted) : "l"(slot) : "memory");
  while (posted >> 32 == 0);
  return posted;
}
"""
DESCRIPTOR_WORDS = 2
"""The flagged words of a descriptor, enough for an int64 total."""
_WINDOW = THREADS


@program(EXPLICIT_PASSES, by_address=True)
def clear_descriptors(pdl: bool) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(descriptors: T.ptr, count: T.int64):  # type: ignore[no-untyped-def]
        words = vectors_at(descriptors, 1, "uint64")
        with T.Kernel(grid_size(count, THREADS), threads=THREADS, name="clear_slots") as block:
            index = T.cast(block, "int64") * THREADS + T.get_thread_binding()
            wait_for_previous(pdl)
            if index < count:
                words[index, 0] = 0

    return main


@macro
def look_back(
    op: TransformReduce,
    descriptors: Buffer,
    block: Expr,
    tile: Expr,
    tiles: Expr,
    total: Expr,
    prefix: Buffer,
) -> None:
    """Publish the ``total`` of this ``tile`` of its row, and set ``prefix[0]`` to that of those before it."""
    thread = T.get_thread_binding()
    in_window = tile % _WINDOW
    state = op.alloc()
    publishes = thread == 0 and tile + 1 < tiles
    if publishes and in_window < _WINDOW - 1:
        _publish(descriptors, block + 1, total)
    # Wait for the window's earlier tiles, and for the window before. Nothing precedes a row's first tile.
    if thread <= in_window and (tile - in_window + thread) > 0:
        index = block - in_window + thread
        state.set(state.unpack(lambda word: _await_word(descriptors, index, word)))
    cta_merge(state, THREADS, LOG_THREADS)
    prefix[0] = state.get()[0]
    if publishes and in_window == _WINDOW - 1:
        _publish(descriptors, block + 1, pin(op.combine(prefix[0], total)))


@macro
def _publish(descriptors: Buffer, index: Expr, value: Expr) -> None:
    words = to_words(value)
    for word in tuple(range(len(words))):
        T.call_extern("void", "post_word", T.access_ptr(descriptors[index, word], "w", 1), words[word])


def _await_word(descriptors: Buffer, index: Expr, word: int) -> Expr:
    return T.call_extern("uint32", "await_word", T.access_ptr(descriptors[index, word], "r", 1))
