"""The Hopper GEMM for few rows, where the time goes into reading ``b`` and tiles are too few for the SMs.

It computes the transposed product: columns of the result (weight rows) lie on WGMMA's fixed M axis, and rows
(tokens) on its N axis, whose width is a run-time multiple of 16. The blocks of a cluster split K. In each, a
thread loads by TMA into a ring and one or two warpgroups multiply. They then leave their float32 sums in
shared memory, where the ring was, and each block adds up a share of the tile from all of them, in a fixed
order. So there is no scratch memory, no second launch, and the same bits every time.

A block starts while the previous kernel ends. Until that one is done it may not read, but it does ask L2
for its first weights, so memory stays busy between the two.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from tileops.core import Program, program
from tileops.gemm.kernels import tiling, weights
from tileops.gemm.kernels.call_spec import GemmCall
from tileops.gemm.kernels.launch import GemmKernel, vector_refusal
from tileops.gemm.kernels.operands import (
    Operands,
    Variant,
    blocks_of,
    finish_at,
    item_of,
    joint_function,
    locate_tile,
    start_of,
)
from tileops.tiles import T, cluster, macro, pin, ring, wgmma
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.tile import Tile

_FEW_ROWS = 64
_MANY_ROWS = 256
_SHORT_K = 512
_SHARED_ARENA = 72 * 1024  # Three blocks fit on an SM, and hide each other's start and end.
_PADDING = 4  # Floats after each row of sums, which spread a warp over the banks.


@dataclass(frozen=True)
class SplitKConfig:
    """A tile has ``block_n`` columns and one of ``heights`` rows, and is summed by ``split`` blocks.

    Tuning may fix one ``height``.
    """

    heights: range
    block_n: int
    block_k: int
    split: int
    arena_bytes: int
    height: int | None = None

    @property
    def math_threads(self) -> int:
        return 2 * self.block_n


def _for_few_rows(call: GemmCall, block_n: int, split: int) -> SplitKConfig:
    short = call.k <= _SHORT_K and block_n == 64
    arena = _SHARED_ARENA if short else ring.largest_arena(call.smem_budget)
    return SplitKConfig(range(16, _FEW_ROWS + 1, 16), block_n, 128, split, arena)


def _config_for_few_rows(call: GemmCall) -> SplitKConfig:
    """One tile holds all rows, so only the reading of ``b`` counts: it should keep most SMs busy."""
    tiles, sm_count = call.batch * tiling.count(call.sizes.n, 64), call.sm_count
    for split, share in ((8, 0.4), (4, 0.4), (3, 0.8), (2, 1)):
        if tiles * split <= share * sm_count and call.k >= split * _SHORT_K:
            return _for_few_rows(call, 64, split)
    if tiles > sm_count:
        wider = tiling.count(tiles, sm_count) % 2 == 0
    else:  # Half of the SMs can draw all of the bandwidth, while the next kernel starts on the others.
        wider = 0.5 < tiles / sm_count <= 0.8 and call.m <= 32
    return _for_few_rows(call, 128 if wider and call.k > _SHORT_K else 64, 1)


def _configs_for_many_rows(call: GemmCall) -> list[SplitKConfig]:
    """With those for few rows and the other kernels', these make at most 12 programs for one N and K."""
    step = 64 if call.trans_a else 16
    shapes = [(128, 1), (128, 2), (128, 3)] + ([] if call.trans_a else [(64, 1), (64, 2), (64, 3), (64, 4)])
    heights, arena = range(step, _MANY_ROWS + 1, step), ring.largest_arena(call.smem_budget)
    return [SplitKConfig(heights, block_n, 64, split, arena) for block_n, split in shapes]


def _has_few_rows(call: GemmCall) -> bool:
    return call.m <= _FEW_ROWS and not call.trans_a


def _best_height(sizes: tiling.Sizes, config: SplitKConfig) -> tuple[float, int]:
    return tiling.best_height(sizes, config.heights, config.block_n, config.split)


class GemmSplitKKernel(GemmKernel):
    """The transposed, split-K schedule."""

    supported_archs = (90,)
    preferred_over = ("gemm_tma",)
    joins = True

    @classmethod
    def refusal(cls, call: GemmCall) -> str | None:
        if (reason := vector_refusal(call)) or _has_few_rows(call) or call.n % 8 or call.further:
            return reason
        own, _ = _best_height(call.sizes, cls.config_for(call))
        plain, width = tiling.best_width(
            call.sizes, chain(*tiling.widths_of(call.trans_b, call.epilogue.gated))
        )
        if own >= plain:
            return f"gains nothing where tiles of {tiling.ROWS} by {width} keep the SMs busy"
        return None

    @classmethod
    def config_for(cls, call: GemmCall) -> SplitKConfig:
        if _has_few_rows(call):
            return _config_for_few_rows(call)
        return min(_configs_for_many_rows(call), key=lambda config: _best_height(call.sizes, config))

    @classmethod
    def candidates(cls, call: GemmCall) -> Sequence[SplitKConfig]:
        if _has_few_rows(call):
            others = [_for_few_rows(call, block_n, split) for block_n in (64, 128) for split in (1, 2, 3, 4)]
        else:
            others = [
                replace(config, height=height)
                for config in _configs_for_many_rows(call)
                for height in config.heights
                if height >= _FEW_ROWS and tiling.count(call.m, height) < tiling.count(call.m, height - 16)
            ]
        return list(dict.fromkeys([cls.config_for(call), *others]))

    @staticmethod
    def program(variant: Variant, config: SplitKConfig) -> Program:
        return gemm_split_k(variant, replace(config, height=None))

    def width_for(self, sizes: tiling.Sizes) -> int:
        config: SplitKConfig = self.config
        if config.heights[-1] == _FEW_ROWS:
            return tiling.count(sizes.m, 16) * 16
        return config.height or _best_height(sizes, config)[1]


@program(EXPLICIT_PASSES, by_address=True)
def gemm_split_k(variant: Variant, config: SplitKConfig) -> Any:
    return joint_function(_schedule, variant, config)


@macro
def _schedule(given: Operands, config: SplitKConfig) -> None:
    split, block_n, block_k, heights = config.split, config.block_n, config.block_k, tuple(config.heights)
    math_warps = config.math_threads // 32
    row_tiles, column_tiles = blocks_of(given.m, given.width), weights.tiles_across(given, block_n)
    with T.Kernel(
        given.batch * row_tiles * column_tiles * split,
        threads=config.math_threads + 32,
        cluster_dims=split if split > 1 else None,
        prelude=cluster.PRELUDE,
        name="gemm_split_k",
    ) as block:
        arena = T.alloc_shared((config.arena_bytes,), "uint8")
        partial = T.view(arena, (config.arena_bytes // 4,), "float32")
        sums = T.alloc_local((heights[-1] // 2,), "float32")
        b_tile = Tile(given.b, given.variant.trans_b, block_n, block_k)
        a_tile = Tile(given.a, not given.variant.trans_a, given.width, block_k, b_tile.end)
        slots = ring.make_ring(arena, config.arena_bytes, b_tile, a_tile)
        warp, rank = slots.warp, block % split
        item, tile_row, tile_column = locate_tile(pin(block // split), pin(row_tiles), pin(column_tiles), 8)
        x, tile, number = weights.product_at(given, tile_column, block_n)
        row, column = start_of(tile_row, x.width, x.ends[0]), start_of(tile, x.columns(block_n), x.ends[1])
        # A block whose share of K is empty takes one step past the end, which TMA fills with zeros.
        share = pin(blocks_of(blocks_of(x.k, block_k), split))
        steps = pin(T.max(T.min(share, blocks_of(x.k, block_k) - rank * share), 1))
        first = pin(rank * share * block_k)
        a_item, b_item = item_of(x.a, item), item_of(x.b, item)
        if x.m <= _MANY_ROWS:
            for matrix in (x.b,) if x.up is None else (x.b, x.up):
                _prefetch(x, matrix, config, b_item, column, first)
        T.pdl_sync()
        if warp == math_warps:
            if T.shuffle_elect(32):
                for step in T.unroll(steps, unroll_factor=1):
                    k, places = first + step * block_k, ((b_item, column), (a_item, row))
                    if x.variant.epilogue.gated:
                        weights.fill_gated(slots, x, "left", block_n // 2, column, row, k)
                    elif x.variant.joint:
                        weights.fill_joint(slots, given, number, places, k)
                    else:
                        ring.fill(slots, *places, k)
                T.pdl_trigger()
            T.sync_warp()
        else:
            ring.multiply(slots, steps, sums, heights)
        T.sync_threads()
        if warp < math_warps:
            for group in T.unroll(heights[-1] // 16):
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
def _prefetch(x: Operands, matrix: Any, config: SplitKConfig, item: Any, column: Any, first: Any) -> None:
    """Ask L2 for the start of this block's part of a ``matrix`` of weights, a 128-byte line at a time."""
    trans_b, thread, depth = x.variant.trans_b, T.get_thread_binding(), 4 * config.block_k
    lines_a_row = (depth if trans_b else config.block_n) // 64
    lines = x.columns(config.block_n) * depth // 64
    for turn in T.unroll(-(-lines // config.math_threads)):
        line = turn * config.math_threads + thread
        i = (column if trans_b else first) + line // lines_a_row
        j = (first if trans_b else column) + line % lines_a_row * 64
        if thread < config.math_threads and line < lines and i < matrix.shape[1] and j < matrix.shape[2]:
            T.prefetch_l2(matrix[item, i, j])


@macro
def _reduce(
    x: Operands, config: SplitKConfig, partial: Any, rank: Any, item: Any, row: Any, column: Any
) -> None:
    """Add up this block's share of the tile and store it, in pieces of ``width`` neighbouring columns."""
    split, width = config.split, min(x.variant.store_width, 4)
    threads, pieces_a_row = config.math_threads + 32, x.columns(config.block_n) // width
    sides = 1 + x.variant.epilogue.gated
    # Several pieces are read before the first is used, to hide the distance to the other blocks.
    group = max(1, min(16 // (split * sides), 8, -(-config.heights[-1] * pieces_a_row // (split * threads))))
    terms = T.alloc_local((group, sides, split, width), "float32")
    result = T.alloc_local((width,), x.variant.dtype)
    pieces = pin(T.min(x.m - row, x.width) * pieces_a_row)
    columns = pin(x.n - column)
    for turn in T.serial(blocks_of(pieces, group * split * threads)):
        start = pin((turn * group * split + rank) * threads + T.get_thread_binding())
        for g in T.unroll(group):
            piece = start + g * split * threads
            i, j = piece // pieces_a_row, piece % pieces_a_row * width
            # Only what will be stored is read: a read that nothing waits for could outlive the other block.
            if piece < pieces and j < columns:
                for side in T.unroll(sides):
                    at = i * (config.block_n + _PADDING) + side * (config.block_n // 2) + j
                    if split == 1:
                        for v in T.vectorized(width):
                            terms[g, side, 0, v] = partial[at + v]
                    else:
                        for source in T.unroll(split):
                            cluster.read_from_block(terms[g, side, source, 0], partial[at], source, width)
        for g in T.unroll(group):
            piece = start + g * split * threads
            i, j = row + piece // pieces_a_row, piece % pieces_a_row
            if piece < pieces and j * width < columns:
                for v in T.unroll(width):
                    totals = [
                        sum([terms[g, side, source, v] for source in range(1, split)], terms[g, side, 0, v])
                        for side in range(sides)
                    ]
                    result[v] = finish_at(x, totals[0], item, i, column + j * width + v, *totals[1:])
                for v in T.vectorized(width):
                    x.d[item, i, (column // width + j) * width + v] = result[v]
