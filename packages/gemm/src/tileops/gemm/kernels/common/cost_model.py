"""The cost model that picks a call's tile size on Hopper.

A tiling is bound by its busiest SM, by the power that all its arithmetic draws, or by memory. The constants
are microseconds, fitted on an H100 to rank the tilings of 100 shapes, and not to predict a time.
"""

from collections.abc import Iterable
from math import hypot, sqrt
from typing import NamedTuple

from tileops.tiles import ceil_div

PERSISTENT_BLOCK_M = 128

_MMA_US = 2.15e-7  # For each multiply-add of a tile.
_LOAD_US = 8.5e-6  # For each element that an SM loads.
_WAIT_US = 1.6e-3  # For each element of K.
_STORE_US = 1.24e-4  # For each element of a tile,
_TRANSPOSE_US = 0.4e-4  # more if it passes through shared memory in float32,
_REDUCE_US = 1.6e-4  # and more again if a cluster reduces it.
_PARTIAL_PANEL_US = 0.4  # For a tile whose width is not a multiple of 64.
_CLUSTER_LAUNCH_US = 0.8
_POWER_US = 2.1e-7  # For each multiply-add, on one SM.
_MEMORY_US = 7e-7  # For each element of the operands and the result.

# These are fitted on an H200, to 175 shapes of the sweep.
_NEXT_CTA_US = 2.0  # Between two CTAs on an SM, in a schedule that is not persistent.
# Of loading a row, by what divides its pitch: a cache line, a sector.
_ROW_COSTS = {64: 1.0, 16: 1.6, 1: 2.5}
_OUT_OF_BOUNDS_COST = 4

# These two are estimates, and not fitted.
_SECOND_LAUNCH_US = 2.0
_PARTIAL_US = 1e-6  # For each float32 that the second launch reads from L2.
_MIN_SLICE_K = 256


class Sizes(NamedTuple):
    """All that a tiling depends on. The last two are each operand's `row_cost`."""

    sm_count: int
    batch: int
    m: int
    n: int
    k: int
    a_row_cost: float = 1.0
    b_row_cost: float = 1.0


def row_cost(pitch: int) -> float:
    """Return TMA's time for rows of this many elements, over that for rows that start cache lines."""
    return next(cost for alignment, cost in _ROW_COSTS.items() if pitch % alignment == 0)


def persistent_block_ns(trans_b: bool, gated: bool = False) -> list[range]:
    """Return the values of block N in each persistent program. Tiles wider than one WGMMA need their own."""
    if gated:
        return [range(256, 257)]
    return [range(64, 257, 16), range(272, 289, 16)] if trans_b else [range(64, 257, 64)]


def best_persistent_block_n(sizes: Sizes, block_ns: Iterable[int]) -> tuple[float, int]:
    """Return the least time of the persistent schedule, and the block N that gives it."""
    sm_count, batch, m, n, k, *_ = sizes
    block_m = PERSISTENT_BLOCK_M

    def time(block_n: int) -> float:
        n_tiles = ceil_div(n, block_n)
        waves = ceil_div(batch * ceil_div(m, block_m) * n_tiles, sm_count)
        tile_us = _tile_us(block_m * block_n, _loaded_rows(sizes, block_m, block_n), k, _STORE_US)
        if block_n % 64:
            tile_us += _PARTIAL_PANEL_US
        return _call_us(sizes, waves * tile_us, padded_area=ceil_div(m, 64) * 64 * n_tiles * block_n)

    return min((time(block_n), block_n) for block_n in block_ns)


def best_split_k_block_m(sizes: Sizes, block_ms: range, block_n: int, splits: int) -> tuple[float, int]:
    """Return the least time of the split-K schedule, and the block M that gives it."""
    sm_count, batch, m, n, k, *_ = sizes
    n_tiles = ceil_div(n, block_n)
    tiles_across = batch * n_tiles
    wave = resident_clusters(sm_count, splits)
    store_us = _STORE_US + _TRANSPOSE_US + (_REDUCE_US if splits > 1 else 0)
    launch_us = _CLUSTER_LAUNCH_US if splits > 1 else 0

    def time(block_m: int) -> float:
        m_tiles = ceil_div(m, block_m)
        rows = _loaded_rows(sizes, block_m, block_n)
        tile_us = _tile_us(block_m * block_n, rows, ceil_div(k, splits), store_us)
        waves = ceil_div(m_tiles * tiles_across, wave)
        busiest_us = waves * tile_us + (waves - 1) * _NEXT_CTA_US
        return launch_us + _call_us(sizes, busiest_us, padded_area=m_tiles * block_m * n_tiles * block_n)

    # More tiles along M read the weights again, which pays only where K is not split.
    fewest = ceil_div(m, block_ms[-1])
    most_in_same_waves = ceil_div(fewest * tiles_across, wave) * wave // tiles_across
    m_tile_counts = [fewest] if splits > 1 else [fewest, fewest + 1, min(most_in_same_waves, ceil_div(m, 64))]
    choices = {ceil_div(ceil_div(m, count), block_ms.step) * block_ms.step for count in m_tile_counts}
    return min((time(block_m), block_m) for block_m in choices)


def count_slices(sizes: Sizes, block_m: int, block_n: int) -> int:
    """Return into how many slices the long-K schedule cuts K: as many as give each SM one CTA."""
    sm_count, batch, m, n, k, *_ = sizes
    tiles = batch * ceil_div(m, block_m) * ceil_div(n, block_n)
    return max(min(sm_count // tiles, k // _MIN_SLICE_K), 1)


def best_long_k_block_m(sizes: Sizes, block_ms: Iterable[int], block_n: int) -> tuple[float, int]:
    """Return the least time of the long-K schedule, and the block M that gives it."""
    sm_count, batch, m, n, k, *_ = sizes
    n_tiles = ceil_div(n, block_n)

    def time(block_m: int) -> float:
        m_tiles = ceil_div(m, block_m)
        slices = count_slices(sizes, block_m, block_n)
        rows = _loaded_rows(sizes, block_m, block_n)
        tile_us = _tile_us(block_m * block_n, rows, ceil_div(k, slices), _STORE_US)
        waves = ceil_div(batch * m_tiles * n_tiles, sm_count)
        gemm_us = _call_us(sizes, waves * tile_us, padded_area=m_tiles * block_m * n_tiles * block_n)
        return gemm_us + _SECOND_LAUNCH_US + slices * batch * m * n * _PARTIAL_US

    return min((time(block_m), block_m) for block_m in block_ms)


def resident_clusters(sm_count: int, cluster_size: int) -> int:
    """Return how many clusters the GPU runs at once. A cluster cannot span two GPCs, so some SMs idle."""
    usable_sms = sm_count if cluster_size <= 2 else sm_count * 4 // 5
    return max(1, usable_sms // cluster_size)


def _loaded_rows(sizes: Sizes, block_m: int, block_n: int) -> float:
    """Return the rows that a tile loads in a K step, weighted by what each costs TMA."""
    sides = (block_m, sizes.m, sizes.a_row_cost), (block_n, sizes.n, sizes.b_row_cost)
    return sum(
        min(block, size) * cost + max(block - size, 0) * _OUT_OF_BOUNDS_COST for block, size, cost in sides
    )


def _tile_us(area: int, loaded_rows: float, k: int, store_us: float) -> float:
    return k * (hypot(area * _MMA_US, loaded_rows * _LOAD_US) + _WAIT_US) + area * store_us


def _call_us(sizes: Sizes, busiest_sm_us: float, padded_area: int) -> float:
    """Return a smooth maximum of the three bounds."""
    sm_count, batch, m, n, k, *_ = sizes
    power_us = batch * padded_area * k * _POWER_US / sm_count
    memory_us = batch * (m * k + n * k + m * n) * _MEMORY_US
    return sqrt(hypot(busiest_sm_us**2, power_us**2, memory_us**2))
