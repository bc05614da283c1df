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
    start_of,
)
from tileops.tiles import T, cluster, macro, pin, ring, wgmma
from tileops.tiles.tile import Tile


_PADDING = 4  # Floats after each row of sums, which spread a warp over the banks.


@dataclass(frozen=True)
class SplitKConfig:
    """A tile has ``block_n`` columns and up to ``max_rows`` rows. It is summed by ``split`` blocks."""

    max_rows: int
    block_n: int
    block_k: int
    split: int
    arena: int = 226
    prefetch: int = 256
    evict: int = 1
    only: int = 0
    trigger: int = 0

    @property
    def math_threads(self) -> int:
        return 2 * self.block_n


def heights_of(max_rows: int, trans_a: bool) -> tuple[int, ...]:
    """Return the numbers of rows that a tile may have."""
    step = 64 if trans_a else 16
    return tuple(range(step, max_rows + 1, step))


@program(ring.EXPLICIT_PASSES)
def gemm_split_k(variant: Variant, config: SplitKConfig) -> Any:
    return gemm_function(_schedule, variant, config)


@macro
def _schedule(x: Operands, config: SplitKConfig) -> None:
    split, block_n, block_k, math_warps = config.split, config.block_n, config.block_k, config.math_threads // 32
    row_tiles, column_tiles = blocks_of(x.m, x.width), blocks_of(x.n, block_n)
    with T.Kernel(
        x.batch * row_tiles * column_tiles * split,
        threads=config.math_threads + 32,
        cluster_dims=split if split > 1 else None,
        prelude=cluster.PRELUDE,
        name="gemm_split_k",
    ) as block:
        arena = T.alloc_shared((config.arena * 1024,), "uint8")
        partial = T.view(arena, (config.arena * 256,), "float32")
        sums = T.alloc_local((config.max_rows // 2,), "float32")
        b_tile = Tile(x.b, x.variant.trans_b, block_n, block_k)
        a_tile = Tile(x.a, not x.variant.trans_a, x.width, block_k, b_tile.end)
        slots = ring.make_ring(arena, config.arena * 1024, b_tile, a_tile)
        warp, rank = slots.warp, block % split
        item, tile_row, tile_column = locate_tile(pin(block // split), pin(row_tiles), pin(column_tiles), 8)
        row, column = start_of(tile_row, x.width, x.m), start_of(tile_column, block_n, x.n)
        # A block whose share of K is empty takes one step past the end, which TMA fills with zeros.
        share = pin(blocks_of(blocks_of(x.k, block_k), split))
        steps = pin(T.max(T.min(share, blocks_of(x.k, block_k) - rank * share), 1))
        first = pin(rank * share * block_k)
        a_item, b_item = item_of(x.a, item), item_of(x.b, item)
        if config.prefetch:
            _prefetch(x, config, b_item, column, first)
        T.pdl_sync()
        if config.trigger == 1:
            T.pdl_trigger()
        if warp == math_warps:
            if T.shuffle_elect(32):
                for step in T.unroll(steps, unroll_factor=1):
                    ring.fill(slots, (b_item, column), (a_item, row), first + step * block_k, config.evict)
                if config.trigger == 0:
                    T.pdl_trigger()
            T.sync_warp()
        else:
            ring.multiply(slots, steps, sums, (config.only,) if config.only else heights_of(config.max_rows, x.variant.trans_a))
        T.sync_threads()
        if warp < math_warps:
            for group in T.unroll(config.max_rows // 16):
                if group * 16 < x.width:
                    for r in T.unroll(8):
                        j, i = wgmma.place_of(group * 8 + r, warp)
                        partial[i * (block_n + _PADDING) + j] = sums[group * 8 + r]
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
    group = max(1, min(16 // split, 8, -(-config.max_rows * pieces_a_row // (split * threads))))
    terms = T.alloc_local((group, split, width), "float32")
    result = T.alloc_local((width,), x.variant.dtype)
    pieces = pin(T.min(x.m, x.width) * pieces_a_row)
    columns = pin(x.n - column)
    for turn in T.serial(blocks_of(pieces, group * split * threads)):
        start = pin((turn * group * split + rank) * threads + T.get_thread_binding())
        for g in T.unroll(group):
            piece = start + g * split * threads
            i, j = piece // pieces_a_row, piece % pieces_a_row * width
            # Only what will be stored is read: a read that nothing waits for could outlive the other block.
            if piece < pieces and j < columns:
                if split == 1:
                    for v in T.vectorized(width):
                        terms[g, 0, v] = partial[i * (config.block_n + _PADDING) + j + v]
                else:
                    for source in T.unroll(split):
                        cluster.read_from_block(terms[g, source, 0], partial[i * (config.block_n + _PADDING) + j], source, width)
        for g in T.unroll(group):
            piece = start + g * split * threads
            i, j = row + piece // pieces_a_row, piece % pieces_a_row
            if piece < pieces and j * width < columns:
                for v in T.unroll(width):
                    total = sum([terms[g, source, v] for source in tuple(range(1, split))], terms[g, 0, v])
                    result[v] = finish_at(x, total, item, i, column + j * width + v)
                for v in T.vectorized(width):
                    x.d[item, i, (column // width + j) * width + v] = result[v]
