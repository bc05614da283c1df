"""The persistent Hopper GEMM, for results large enough to give every SM a tile.

One block an SM walks over tiles of 128 rows. A thread loads both operands by TMA into a ring; two
warpgroups, of 64 rows each, multiply with WGMMA. The loader runs ahead into the next tile while they
store. Each warp stores its own 16 rows through shared memory and TMA, so the epilogue has no barrier.

The tile's width is a run-time argument, chosen to fill the last wave. One program thus fits every size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from tileops.core import Program, program
from tileops.gemm.kernels import tiling, weights
from tileops.gemm.kernels.call_spec import GemmCall
from tileops.gemm.kernels.launch import GemmKernel, vector_refusal
from tileops.gemm.kernels.operands import (
    Operands,
    Variant,
    blocks_of,
    finish,
    gemm_function,
    item_of,
    locate_tile,
    start_of,
)
from tileops.tiles import T, macro, pin, ring, tma, wgmma
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.tile import ROW_BYTES, STRIP, Tile, address

BLOCK_M = tiling.ROWS
BLOCK_K = 64
_MATH_WARPS = 8
_BAND = 16
_REGISTERS = STRIP // 2  # What a thread holds of a strip.
_STAGING = BLOCK_M * ROW_BYTES


@dataclass(frozen=True)
class TmaConfig:
    """The widths of tile that are compiled in, and the shared memory. Tuning may fix one ``width``."""

    widths: range
    arena_bytes: int
    width: int | None = None


class Depths(Protocol):
    """For a batch whose products differ in K."""

    def steps(self, item: Any) -> Any:
        """Return to a whole warp how many slots a tile of this product takes."""

    def load(self, slots: ring.Ring, item: Any, row: Any, column: Any) -> None:
        """Fill them."""


def _configs(call: GemmCall) -> list[TmaConfig]:
    return [
        TmaConfig(widths, ring.largest_arena(call.smem_budget))
        for widths in tiling.widths_of(call.trans_b, call.epilogue.gated)
    ]


class GemmTMAKernel(GemmKernel):
    """The persistent TMA and WGMMA schedule."""

    supported_archs = (90,)

    @classmethod
    def refusal(cls, call: GemmCall) -> str | None:
        if call.further:
            return "takes no further matrices"
        return vector_refusal(call) or (
            f"needs N to be a multiple of 8, got {call.n}" if call.n % 8 else None
        )

    @classmethod
    def config_for(cls, call: GemmCall) -> TmaConfig:
        return min(_configs(call), key=lambda config: tiling.best_width(call.sizes, config.widths))

    @classmethod
    def candidates(cls, call: GemmCall) -> Sequence[TmaConfig]:
        fixed = [replace(config, width=width) for config in _configs(call) for width in config.widths]
        return [cls.config_for(call), *fixed]

    @staticmethod
    def program(variant: Variant, config: TmaConfig) -> Program:
        return gemm_tma(variant, replace(config, width=None))

    def width_for(self, sizes: tiling.Sizes) -> int:
        config: TmaConfig = self.config
        return config.width or tiling.best_width(sizes, config.widths)[1]


@program(EXPLICIT_PASSES, by_address=True)
def gemm_tma(variant: Variant, config: TmaConfig) -> Any:
    return gemm_function(schedule, variant, config)


def _tiles(x: Operands) -> Any:
    return x.batch * blocks_of(x.m, BLOCK_M) * weights.tiles_across(x, x.width)


@macro
def schedule(x: Operands, config: TmaConfig, depths: Depths | None = None) -> None:
    widths, arena_bytes, gated = tuple(config.widths), config.arena_bytes, x.variant.epilogue.gated
    # The fewest blocks that need no more waves than all SMs would.
    grid = blocks_of(_tiles(x), blocks_of(_tiles(x), x.sm_count))
    with T.Kernel(grid, threads=32 * _MATH_WARPS + 128, name="gemm_tma") as block:
        arena = T.alloc_shared((arena_bytes,), "uint8")
        sums = T.alloc_local((-(-widths[-1] // STRIP) * _REGISTERS,), "float32")
        a_tile = Tile(x.a, not x.variant.trans_a, BLOCK_M, BLOCK_K)
        b_tile = Tile(x.b, x.variant.trans_b, widths[0] if gated else x.width, BLOCK_K, a_tile.end)
        # The end of the arena stages the stores: two strips, unless that would leave fewer than four slots.
        strips = pin(T.Select(4 * b_tile.end + 2 * _STAGING <= arena_bytes, 2, 1))
        slots = ring.make_ring(arena, arena_bytes - strips * _STAGING, a_tile, b_tile)
        warp, blocks, steps = slots.warp, pin(grid), pin(blocks_of(x.k, BLOCK_K))
        turns = pin(blocks_of(_tiles(x) - block, blocks))
        if warp >= _MATH_WARPS:
            T.set_max_nreg(40, 0)
            if warp == _MATH_WARPS and T.shuffle_elect(32):
                for turn in T.serial(turns):
                    item, row, column, _ = _locate(x, block + turn * blocks)
                    a_item, b_item = item_of(x.a, item), item_of(x.b, item)
                    T.pdl_sync()
                    if depths is not None:
                        depths.load(slots, item, row, column)
                    else:
                        for step in T.unroll(steps, unroll_factor=1):
                            if gated:
                                weights.fill_gated(slots, x, "right", STRIP, column, row, step * BLOCK_K)
                            else:
                                ring.fill(slots, (a_item, row), (b_item, column), step * BLOCK_K)
                T.pdl_trigger()
        else:
            T.set_max_nreg(232, 1)
            for turn in T.serial(turns):
                item, row, column, repeated = _locate(x, block + turn * blocks)
                T.pdl_sync()
                top, own = warp // 4 * wgmma.ROWS, steps if depths is None else depths.steps(item)
                # The card runs at its power limit, so work that is left out speeds up the rest.
                if T.any_sync(T.Or(top + wgmma.ROWS <= repeated, top >= x.m)) != 0:
                    ring.skip(slots, own)
                else:
                    if x.variant.epilogue.extra:
                        _prefetch_extra(x, item, row, column)
                    ring.multiply(slots, own, sums, widths)
                    _store_tile(x, sums, arena, strips, warp, (item, row, column))
            T.tma_store_wait(0)


@macro
def _locate(x: Operands, index: Any) -> tuple[Any, Any, Any, Any]:
    """Return a tile's batch item, first row and first column, and how many rows repeat another tile's."""
    row_tiles, column_tiles = pin(blocks_of(x.m, BLOCK_M)), pin(weights.tiles_across(x, x.width))
    item, row, column = locate_tile(pin(index), row_tiles, column_tiles, _BAND)
    top = start_of(row, BLOCK_M, x.ends[0])
    return item, top, start_of(column, x.columns(x.width), x.n), pin(row * BLOCK_M - top)


@macro
def _prefetch_extra(x: Operands, item: Any, row: Any, column: Any) -> None:
    thread = T.get_thread_binding()
    for line in T.serial(blocks_of(x.width, 2 * STRIP)):
        offset = (2 * line + thread % 2) * STRIP
        T.prefetch_l2(x.extra[item, T.min(row + thread // 2, x.m - 1), T.min(column + offset, x.n - 1)])


@macro
def _store_tile(
    x: Operands, sums: Any, arena: Any, strips: Any, warp: Any, corner: tuple[Any, Any, Any]
) -> None:
    """Store this warp's 16 rows, a strip at a time. A last, narrower one goes in plain blocks of 16 by 16."""
    item, row, column = corner
    results = T.alloc_local((_REGISTERS,), x.variant.dtype)
    lane = T.get_thread_binding() % 32
    for part in T.unroll(x.columns(sums.shape[0]) // _REGISTERS):
        left = x.columns(x.width) - part * STRIP
        if left > 0:
            _finish(x, sums, part * _REGISTERS, results, warp, corner)
            if part == 0 or strips == 1:
                T.tma_store_wait(0)
            else:
                T.tma_store_wait(1)
            T.sync_warp()
            place = pin(arena.shape[0] - (1 + part % 2 * (strips - 1)) * _STAGING + warp * 16 * ROW_BYTES)
            for block in T.unroll(STRIP // 16):
                swizzled = lane % 16 * ROW_BYTES + ((2 * block + lane // 16) ^ (lane % 8)) * 16
                plain = block * 512 + lane % 16 * 32 + lane // 16 * 16
                offset = pin(place + T.Select(left >= STRIP, swizzled, plain))
                wgmma.store_block(address(arena, offset), results, block)
            T.fence_proxy_async()
            T.sync_warp()
            if T.shuffle_elect(32):
                top, start = row + warp * 16, column + part * STRIP
                if left >= STRIP:
                    tma.store(x.d, (item, top, start), (16, STRIP), arena, place)
                else:
                    for block in T.unroll(left // 16, unroll_factor=1):
                        tma.store(x.d, (item, top, start + block * 16), (16, 16), arena, place + block * 512)
                T.tma_store_arrive()


@macro
def _finish(x: Operands, sums: Any, first: Any, results: Any, warp: Any, corner: Any) -> None:
    """Set ``results`` from a strip of sums. Past the edge nothing is stored, so any input will do."""
    item, row, column = corner
    bias, extra = T.alloc_local((_REGISTERS,), x.variant.dtype), T.alloc_local((_REGISTERS,), x.variant.dtype)
    for pair in T.unroll(_REGISTERS // 2):
        i, j = wgmma.place_of(first + 2 * pair, warp)
        half = pin(T.min(column + j, x.n - 2) >> 1)
        if x.variant.epilogue.bias:
            for v in T.vectorized(2):
                bias[2 * pair + v] = x.bias[half * 2 + v]
        if x.variant.epilogue.extra:
            for v in T.vectorized(2):
                extra[2 * pair + v] = x.extra[item, T.min(row + i, x.m - 1), half * 2 + v]
    for r in T.unroll(_REGISTERS):
        if x.variant.epilogue.gated:
            results[r] = finish(x, sums[2 * first + r], None, sums[2 * first + _REGISTERS + r])
        else:
            results[r] = finish(x, sums[first + r], bias[r], extra[r])
