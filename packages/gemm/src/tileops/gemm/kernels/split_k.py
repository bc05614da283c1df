"""The Hopper GEMM for few rows, where the time goes into reading ``b`` and tiles are too few for the SMs.

It computes the transposed product: columns of the result (weight rows) lie on WGMMA's fixed M axis and
rows (tokens) on its N axis, which can be as narrow as 16. The blocks of a cluster split K. In each, a warp
loads by TMA into a ring and one or two warpgroups multiply. They then leave their float32 sums in shared
memory, where the ring was, and each block adds up a share of the tile from all of them, in a fixed order.
So there is no scratch memory, no second launch, and the same bits every time.

A block starts while the previous kernel ends. Until that one is done it may not read, but it does ask L2
for its first weights, so memory stays busy between the two.
"""

from dataclasses import dataclass
from typing import Any

from tileops.core.program import program
from tileops.gemm.kernels.operands import (
    Operands,
    Variant,
    blocks_of,
    finish_at,
    gemm_function,
    item_of,
    locate_tile,
)
from tileops.tiles import T, cluster, layouts, macro, pin, ring


@dataclass(frozen=True)
class SplitKConfig:
    """A tile of ``block_m`` by ``block_n``, summed by ``split`` blocks over a ring of ``stages`` slots."""

    block_m: int
    block_n: int
    block_k: int
    stages: int
    split: int
    prefetch: int = 256
    evict: bool = True

    @property
    def math_threads(self) -> int:
        return 2 * self.block_n


@program(ring.EXPLICIT_PASSES)
def gemm_split_k(variant: Variant, config: SplitKConfig) -> Any:
    return gemm_function(_schedule, variant, config)


@macro
def _schedule(x: Operands, config: SplitKConfig) -> None:
    variant, split = x.variant, config.split
    block_m, block_n, block_k = config.block_m, config.block_n, config.block_k
    row_tiles, column_tiles = blocks_of(x.m, block_m), blocks_of(x.n, block_n)
    with T.Kernel(
        x.batch * row_tiles * column_tiles * split,
        threads=config.math_threads + 32,
        cluster_dims=split if split > 1 else None,
        prelude=cluster.PRELUDE,
        name="gemm_split_k",
    ) as block:
        a_slots = T.alloc_shared((config.stages, block_m, block_k), variant.dtype)
        b_tile = (block_n, block_k) if variant.trans_b else (block_k, block_n)
        b_slots = T.alloc_shared((config.stages, *b_tile), variant.dtype)
        product = T.alloc_fragment((block_n, block_m), "float32")
        partial = T.alloc_shared(
            (block_m, block_n + 4), "float32"
        )  # The padding spreads a warp over the banks.
        T.annotate_layout({tiles: layouts.swizzled(tiles) for tiles in (a_slots, b_slots)})
        slots = ring.make_ring(config.stages, config.math_threads // 32)
        thread, rank = T.get_thread_binding(), block % split
        item, tile_row, tile_column = locate_tile(pin(block // split), row_tiles, column_tiles, 8)
        row, column = tile_row * block_m, tile_column * block_n
        # A block whose share of K is empty takes one step past the end, which TMA fills with zeros.
        share = pin(blocks_of(blocks_of(x.k, block_k), split))
        steps = pin(T.max(T.min(share, blocks_of(x.k, block_k) - rank * share), 1))
        first = pin(rank * share * block_k)
        a_item, b_item = item_of(x.a, item), item_of(x.b, item)
        if config.prefetch:
            _prefetch(x, config, b_item, column, first)
        T.pdl_sync()
        if T.get_warp_idx_sync() == config.math_threads // 32:
            if T.shuffle_elect(32):
                for step in T.serial(steps):
                    depth = first + step * block_k
                    corner = (b_item, column, depth) if variant.trans_b else (b_item, depth, column)
                    ring.claim(slots, a_slots, b_slots)
                    ring.load(slots, x.b, corner, b_slots, read_once=config.evict)
                    ring.load(slots, x.a, (a_item, row, depth), a_slots)
                    ring.advance(slots)
                T.pdl_trigger()
            T.sync_warp()
        elif thread < config.math_threads:
            ring.multiply_slots(
                slots, steps, b_slots, a_slots, product, transpose_A=not variant.trans_b, transpose_B=True
            )
        T.sync_threads()
        if thread < config.math_threads:
            for j, i in T.Parallel(block_n, block_m):
                partial[i, j] = product[j, i]
        if split > 1:
            T.cluster_sync()
        else:
            T.sync_threads()
        _reduce(x, config, partial, rank, item, row, column)
        if split > 1:  # Shared memory must outlive its readers.
            T.cluster_arrive_relaxed()
            T.cluster_wait()


@macro
def _prefetch(x: Operands, config: SplitKConfig, item: Any, column: Any, first: Any) -> None:
    """Ask L2 for the start of this block's part of ``b``, a 128-byte line at a time."""
    trans_b, thread = x.variant.trans_b, T.get_thread_binding()
    lines_a_row = (config.prefetch if trans_b else config.block_n) // 64
    lines = config.block_n * config.prefetch // 64
    for turn in T.unroll(-(-lines // config.math_threads)):
        line = turn * config.math_threads + thread
        i = (column if trans_b else first) + line // lines_a_row
        j = (first if trans_b else column) + line % lines_a_row * 64
        if thread < config.math_threads and line < lines and i < x.b.shape[1] and j < x.b.shape[2]:
            T.prefetch_l2(x.b[item, i, j])


@macro
def _reduce(
    x: Operands, config: SplitKConfig, partial: Any, rank: Any, item: Any, row: Any, column: Any
) -> None:
    """Add up this block's share of the tile and store it, in pieces of ``width`` neighbouring columns."""
    split, width = config.split, min(x.variant.store_width, 4)
    threads, pieces_a_row = config.math_threads + 32, config.block_n // width
    # Several pieces are read before the first is used, to hide the distance to the other blocks.
    group = max(1, min(8 // split, -(-config.block_m * pieces_a_row // (split * threads))))
    sums = T.alloc_local((group, width), "float32")
    result = T.alloc_local((width,), x.variant.dtype)
    pieces = pin(T.min(x.m - row, config.block_m) * pieces_a_row)
    for turn in T.serial(blocks_of(pieces, group * split * threads)):
        start = (turn * group * split + rank) * threads + T.get_thread_binding()
        for g in T.unroll(group):
            piece = start + g * split * threads
            i, j = piece // pieces_a_row, piece % pieces_a_row * width
            # Only what will be stored is read: a read that nothing waits for could outlive the other block.
            if piece < pieces and column + j < x.n:
                if split == 1:
                    for v in T.vectorized(width):
                        sums[g, v] = partial[i, j + v]
                else:
                    for v in T.unroll(width):
                        sums[g, v] = 0
                    for source in T.unroll(split):
                        cluster.add_from_block(sums[g, 0], partial[i, j], source, width)
        for g in T.unroll(group):
            piece = start + g * split * threads
            i, j = row + piece // pieces_a_row, column + piece % pieces_a_row * width
            if piece < pieces and j < x.n:
                for v in T.unroll(width):
                    result[v] = finish_at(x, sums[g, v], item, i, j + v)
                for v in T.vectorized(width):
                    x.d[item, i, j + v] = result[v]
