"""The persistent Hopper GEMM, for results large enough to give every SM a tile.

One block an SM walks over tiles of 128 rows. A warp loads both operands by TMA into a ring; two
warpgroups, of 64 rows each, multiply with WGMMA. The loader runs ahead into the next tile while they
store. Each warp stores its own 16 rows through shared memory and TMA, so the epilogue has no barrier.

Blocks run in pairs on neighbouring tiles, which share a row or a column: that operand is read from L2
once and multicast. The tile's width is chosen to fill the last wave.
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
from tileops.tiles import T, layouts, macro, pin, ring

BLOCK_M = 128
BLOCK_K = 64
_MATH_THREADS = 256
_STRIP = 64


@dataclass(frozen=True)
class TmaConfig:
    """A tile's width, the depth of the ring, and the blocks in a cluster (1 or 2)."""

    block_n: int
    stages: int
    cluster: int
    band: int = 16
    staged: int = 128


@program(ring.EXPLICIT_PASSES)
def gemm_tma(variant: Variant, config: TmaConfig) -> Any:
    return gemm_function(_schedule, variant, config)


def _tiles(x: Operands, config: TmaConfig) -> Any:
    return x.batch * blocks_of(x.m, BLOCK_M) * blocks_of(x.n, config.block_n)


def _grid(x: Operands, config: TmaConfig) -> Any:
    """The fewest blocks that need no more waves than all SMs would."""
    jobs = blocks_of(_tiles(x, config), config.cluster)
    waves = blocks_of(jobs, T.truncdiv(x.sm_count, config.cluster))
    return blocks_of(jobs, waves) * config.cluster


@macro
def _schedule(x: Operands, config: TmaConfig) -> None:
    variant, block_n = x.variant, config.block_n
    grid, cluster = _grid(x, config), config.cluster if config.cluster > 1 else None
    with T.Kernel(grid, threads=_MATH_THREADS + 128, cluster_dims=cluster, name="gemm_tma") as block:
        a_tile = (BLOCK_K, BLOCK_M) if variant.trans_a else (BLOCK_M, BLOCK_K)
        b_tile = (block_n, BLOCK_K) if variant.trans_b else (BLOCK_K, block_n)
        a_slots = T.alloc_shared((config.stages, *a_tile), variant.dtype)
        b_slots = T.alloc_shared((config.stages, *b_tile), variant.dtype)
        staging = T.alloc_shared((config.staged // _STRIP * BLOCK_M, _STRIP), variant.dtype)
        product = T.alloc_fragment((BLOCK_M, block_n), "float32")
        T.annotate_layout({tiles: layouts.swizzled(tiles) for tiles in (a_slots, b_slots, staging)})
        slots = ring.make_ring(config.stages, _MATH_THREADS // 32, config.cluster)
        # Both blocks of a pair take the same number of turns; one left without a tile repeats the other's.
        blocks = pin(grid)
        turns = pin(blocks_of(_tiles(x, config) - (block & -config.cluster), blocks))
        warp = pin(T.get_warp_idx_sync())
        if warp >= _MATH_THREADS // 32:
            T.set_max_nreg(40, 0)
            if warp == _MATH_THREADS // 32 and T.shuffle_elect(32):
                for turn in T.serial(turns):
                    _load_tile(x, config, slots, a_slots, b_slots, block + turn * blocks)
                T.pdl_trigger()
                if cluster:
                    ring.drain(slots)
        elif T.get_thread_binding() < _MATH_THREADS:
            T.set_max_nreg(232, 1)
            for turn in T.serial(turns):
                index = block + turn * blocks
                item, row, column = _locate(x, config, index)
                T.pdl_sync()
                if variant.epilogue.extra:
                    _prefetch_extra(x, block_n, item, row, column)
                ring.multiply_slots(
                    slots, blocks_of(x.k, BLOCK_K), a_slots, b_slots, product,
                    transpose_A=variant.trans_a, transpose_B=variant.trans_b,
                )  # fmt: skip
                if index < _tiles(x, config):
                    _store_tile(x, product, staging, item, row, column)
            T.tma_store_wait(0)


@macro
def _locate(x: Operands, config: TmaConfig, index: Any) -> tuple[Any, Any, Any]:
    last = _tiles(x, config) - 1
    item, row, column = locate_tile(
        pin(T.min(index, last)), blocks_of(x.m, BLOCK_M), blocks_of(x.n, config.block_n), config.band
    )
    return item, row * BLOCK_M, column * config.block_n


@macro
def _load_tile(
    x: Operands, config: TmaConfig, slots: ring.Ring, a_slots: Any, b_slots: Any, index: Any
) -> None:
    item, row, column = _locate(x, config, index)
    other_item, other_row, other_column = _locate(x, config, index ^ (config.cluster - 1))
    a_item, b_item = item_of(x.a, item), item_of(x.b, item)
    a_shared = pin(T.cast(T.And(item == other_item, row == other_row), "int32"))
    b_shared = pin(T.cast(T.And(item == other_item, column == other_column), "int32"))
    T.pdl_sync()
    for step in T.serial(blocks_of(x.k, BLOCK_K)):
        depth, my_turn = step * BLOCK_K, ((step ^ index) & 1) == 0
        a_corner = (a_item, depth, row) if x.variant.trans_a else (a_item, row, depth)
        b_corner = (b_item, column, depth) if x.variant.trans_b else (b_item, depth, column)
        ring.claim(slots, a_slots, b_slots)
        _load(slots, x.a, a_corner, a_slots, a_shared, my_turn)
        _load(slots, x.b, b_corner, b_slots, b_shared, my_turn)
        ring.advance(slots)


@macro
def _load(slots: ring.Ring, operand: Any, corner: Any, tiles: Any, shared: Any, my_turn: Any) -> None:
    if slots.blocks == 1 or shared == 0:
        ring.load(slots, operand, corner, tiles)
    elif my_turn:
        ring.load(slots, operand, corner, tiles, blocks=2)


@macro
def _prefetch_extra(x: Operands, block_n: int, item: Any, row: Any, column: Any) -> None:
    thread = T.get_thread_binding()
    for line in T.unroll(-(-block_n // 128)):
        offset = (2 * line + thread % 2) * 64
        T.prefetch_l2(x.extra[item, T.min(row + thread // 2, x.m - 1), T.min(column + offset, x.n - 1)])


@macro
def _store_tile(x: Operands, product: Any, staging: Any, item: Any, row: Any, column: Any) -> None:
    strip, block_n, buffers = _STRIP, int(product.shape[1]), int(staging.shape[0]) // BLOCK_M
    warp_row = T.get_thread_binding() // 32 * 16
    for part in tuple(range(-(-block_n // strip))):
        piece = T.alloc_fragment((BLOCK_M, strip), x.variant.dtype)
        T.annotate_layout({piece: layouts.accumulator(piece)})
        # A last strip that would stick out overlaps the one before, and stores some values again.
        left, top = min(part * strip, block_n - strip), part % buffers * BLOCK_M
        for i, j in T.Parallel(BLOCK_M, strip):
            # TMA drops what lies past the result's edge, so there any element of the inputs will do.
            piece[i, j] = finish_at(
                x,
                product[i, left + j],
                item,
                T.min(row + i, x.m - 1),
                T.min(column + left + j // 2 * 2, x.n - 2) + j % 2,
            )
        if part == 0 or part >= buffers:
            T.tma_store_wait(0 if part == 0 else buffers - 1)
            T.sync_warp()
        T.copy(piece, staging[top : top + BLOCK_M, :])
        T.fence_proxy_async()
        T.sync_warp()
        T.tma_copy(
            staging[top + warp_row : top + warp_row + 16, :],
            x.d[item, row + warp_row : row + warp_row + 16, column + left : column + left + strip],
            leader_scope_threads=32,
        )
