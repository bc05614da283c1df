"""The persistent, warp-specialized Hopper GEMM, for results large enough to give every SM a tile.

One CTA on each SM loops over tiles of 128 rows. A producer thread loads both operands by TMA into the
pipeline. Two consumer warpgroups, of 64 rows each, run WGMMA into accumulators in registers. The producer
runs ahead into the next tile during their epilogue. There each warp stores its own 16 rows through shared
memory and TMA, so the epilogue has no barrier between warps.

Block N is a run-time argument, chosen to fill the last wave. One program thus fits every size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from tileops.core import Program, program
from tileops.gemm.kernels.call_spec import GemmCall
from tileops.gemm.kernels.common import cost_model
from tileops.gemm.kernels.common.tile_order import rasterize, tile_start
from tileops.gemm.kernels.dense.arguments import GemmArgs, GemmVariant, batch_index, gemm_function
from tileops.gemm.kernels.dense.base import GemmKernel, alignment_refusal
from tileops.gemm.kernels.dense.epilogue import apply_epilogue
from tileops.gemm.kernels.dense.fused_weights import count_n_tiles, load_gated
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, tma, wgmma
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.mainloop import Mainloop, make_mainloop
from tileops.tiles.pipeline import usable_smem
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS, OperandTile, address
from tileops.tiles.warp import lane_id

BLOCK_M = cost_model.PERSISTENT_BLOCK_M
BLOCK_K = 64
_RASTER_SWIZZLE = 16
CONSUMER_WARPS = 8
THREADS = 32 * CONSUMER_WARPS + 128  # The producer is a whole warpgroup, so that it can give up registers.
PRODUCER_REGISTERS = 40
CONSUMER_REGISTERS = 232

# The epilogue takes a tile in panels of 64 columns, each of which passes through a store buffer.
_PANEL = SWIZZLE_ELEMENTS
_PANEL_REGISTERS = _PANEL // 2
_STORE_BUFFER_BYTES = BLOCK_M * SWIZZLE_BYTES
_FRAGMENT_BYTES = 16 * 16 * 2


@dataclass(frozen=True)
class PersistentConfig:
    """The values of block N that are compiled in, and the shared memory. Tuning may fix one ``block_n``."""

    block_ns: range
    smem_bytes: int
    block_n: int | None = None


class VariableK(Protocol):
    """For a batch of GEMMs that differ in K, or a K that spans several tensors."""

    def k_steps(self, batch: Expr) -> Expr:
        """Return to a whole warp how many K steps a tile of that GEMM takes."""

    def load(self, mainloop: Mainloop, batch: Expr, row: Expr, column: Expr) -> None:
        """As the producer, load all of them."""


def _configs(call: GemmCall) -> list[PersistentConfig]:
    return [
        PersistentConfig(block_ns, usable_smem(call.smem_budget))
        for block_ns in cost_model.persistent_block_ns(call.trans_b, call.epilogue.gated)
    ]


class GemmTMAKernel(GemmKernel):
    """The persistent TMA and WGMMA schedule."""

    supported_archs = (90,)
    tuning_name = "tileops.gemm.kernels.tma.GemmTMAKernel"

    @classmethod
    def refusal(cls, call: GemmCall) -> str | None:
        if call.further:
            return "takes no further matrices"
        if reason := alignment_refusal(call):
            return reason
        return f"needs N to be a multiple of 8, got {call.n}" if call.n % 8 else None

    @classmethod
    def config_for(cls, call: GemmCall) -> PersistentConfig:
        return min(
            _configs(call), key=lambda config: cost_model.best_persistent_block_n(call.sizes, config.block_ns)
        )

    @classmethod
    def candidates(cls, call: GemmCall) -> Sequence[PersistentConfig]:
        fixed = [replace(config, block_n=block_n) for config in _configs(call) for block_n in config.block_ns]
        return [cls.config_for(call), *fixed]

    @staticmethod
    def program(variant: GemmVariant, config: PersistentConfig) -> Program:
        return gemm_tma(variant, replace(config, block_n=None))

    def dynamic_block(self, sizes: cost_model.Sizes) -> int:
        config: PersistentConfig = self.config
        return config.block_n or cost_model.best_persistent_block_n(sizes, config.block_ns)[1]


@program(EXPLICIT_PASSES, by_address=True)
def gemm_tma(variant: GemmVariant, config: PersistentConfig) -> Any:
    return gemm_function(schedule, variant, config)


@dataclass(frozen=True)
class OutputTile:
    """Where a tile starts, and how many of its first rows the tile before it has too; see `tile_start`."""

    batch: Expr
    row: Expr
    column: Expr
    repeated_rows: Expr


def count_tiles(args: GemmArgs) -> Expr:
    return args.batch * ceil_div(args.m, BLOCK_M) * count_n_tiles(args, args.dynamic_block)


def count_ctas(args: GemmArgs) -> Expr:
    """Return the fewest CTAs that need no more waves than all SMs would."""
    return ceil_div(count_tiles(args), ceil_div(count_tiles(args), args.sm_count))


def locate_tile(args: GemmArgs, index: Expr) -> OutputTile:
    m_tiles = pin(ceil_div(args.m, BLOCK_M))
    n_tiles = pin(count_n_tiles(args, args.dynamic_block))
    batch, m_tile, n_tile = rasterize(pin(index), m_tiles, n_tiles, _RASTER_SWIZZLE)
    if args.variant.in_place:  # Tiles that overlap would add to the same elements twice.
        return OutputTile(batch, pin(m_tile * BLOCK_M), pin(n_tile * args.dynamic_block), repeated_rows=0)
    row = tile_start(m_tile, BLOCK_M, args.padded_m)
    column = tile_start(n_tile, args.output_columns(args.dynamic_block), args.n)
    return OutputTile(batch, row, column, repeated_rows=pin(m_tile * BLOCK_M - row))


@macro
def schedule(args: GemmArgs, config: PersistentConfig, variable_k: VariableK | None = None) -> None:
    variant = args.variant
    block_ns = tuple(config.block_ns)
    block_n = block_ns[0] if variant.epilogue.gated else args.dynamic_block
    grid = count_ctas(args)
    with T.Kernel(grid, threads=THREADS, name="gemm_tma") as cta:
        smem = T.alloc_shared((config.smem_bytes,), "uint8")
        acc = T.alloc_local((ceil_div(block_ns[-1], _PANEL) * _PANEL_REGISTERS,), "float32")

        # Prologue. Shared memory ends with two store buffers, or one if two would leave under four stages.
        a_tile = OperandTile(args.a, k_major=not variant.trans_a, mn=BLOCK_M, k=BLOCK_K)
        b_tile = OperandTile(args.b, k_major=variant.trans_b, mn=block_n, k=BLOCK_K, offset=a_tile.end)
        store_buffers = pin(T.Select(4 * b_tile.end + 2 * _STORE_BUFFER_BYTES <= config.smem_bytes, 2, 1))
        mainloop = make_mainloop(
            smem, config.smem_bytes - store_buffers * _STORE_BUFFER_BYTES, a_tile, b_tile
        )
        warp = mainloop.warp
        ctas = pin(grid)
        k_steps = pin(ceil_div(args.k, BLOCK_K))
        cta_tiles = pin(ceil_div(count_tiles(args) - cta, ctas))

        if warp >= CONSUMER_WARPS:
            # Producer: one thread loads every K step of every tile.
            T.dec_max_nreg(PRODUCER_REGISTERS)
            if warp == CONSUMER_WARPS and T.shuffle_elect(32):
                for iteration in T.serial(cta_tiles):
                    _load_tile(args, mainloop, locate_tile(args, cta + iteration * ctas), k_steps, variable_k)
                T.pdl_trigger()
        else:
            # Consumers: the mainloop and then the epilogue of each tile.
            T.inc_max_nreg(CONSUMER_REGISTERS)
            for iteration in T.serial(cta_tiles):
                tile = locate_tile(args, cta + iteration * ctas)
                T.pdl_sync()  # Wait for the previous kernel, which may still read where this one stores.
                tile_k_steps = k_steps if variable_k is None else variable_k.k_steps(tile.batch)
                # The GPU runs at its power limit, so a warpgroup that skips needless rows speeds up the rest.
                first_row = warp // 4 * wgmma.M
                if T.any_sync(T.Or(first_row + wgmma.M <= tile.repeated_rows, first_row >= args.m)) != 0:
                    mainloop.skip(tile_k_steps)
                else:
                    if variant.epilogue.extra:
                        _prefetch_extra(args, tile)
                    mainloop.mma(tile_k_steps, acc, block_ns)
                    _store_tile(args, tile, acc, smem, store_buffers, warp)
            T.tma_store_wait(0)  # Shared memory must outlive this warp's last TMA stores.


@macro
def _load_tile(
    args: GemmArgs, mainloop: Mainloop, tile: OutputTile, k_steps: Expr, variable_k: VariableK | None
) -> None:
    a_batch = batch_index(args.a, tile.batch)
    b_batch = batch_index(args.b, tile.batch)
    T.pdl_sync()  # Wait for the previous kernel, which may write the operands.
    if variable_k is not None:
        variable_k.load(mainloop, tile.batch, tile.row, tile.column)
    else:
        for step in T.unroll(k_steps, unroll_factor=1):
            k = step * BLOCK_K
            if args.variant.epilogue.gated:
                load_gated(mainloop, args, tile.row, tile.column, k, interleave=_PANEL, swap_ab=False)
            else:
                mainloop.load((a_batch, tile.row), (b_batch, tile.column), k)


@macro
def _prefetch_extra(args: GemmArgs, tile: OutputTile) -> None:
    """Prefetch the tile of ``extra`` into L2, with two threads to a row, so that it lands in the mainloop."""
    thread = T.get_thread_binding()
    extra: Buffer = args.extra
    for step in T.serial(ceil_div(args.dynamic_block, 2 * _PANEL)):
        row = T.min(tile.row + thread // 2, args.m - 1)
        column = T.min(tile.column + (2 * step + thread % 2) * _PANEL, args.n - 1)
        T.prefetch_l2(extra[tile.batch, row, column])


@macro
def _store_tile(
    args: GemmArgs, tile: OutputTile, acc: Buffer, smem: Buffer, store_buffers: Expr, warp: Expr
) -> None:
    """The epilogue of this warp's 16 rows, a panel at a time.

    A whole panel is swizzled, and takes one TMA store. A last, narrower one takes one for each 16 columns.
    """
    results = T.alloc_local((_PANEL_REGISTERS,), args.variant.dtype)
    lane = lane_id()
    for panel in T.unroll(args.output_columns(acc.shape[0]) // _PANEL_REGISTERS):
        columns_left = args.output_columns(args.dynamic_block) - panel * _PANEL
        if columns_left > 0:
            _panel_epilogue(args, tile, acc, panel * _PANEL_REGISTERS, results, warp)

            # Wait until this warp's earlier TMA store from the same buffer has read it.
            if panel == 0 or store_buffers == 1:
                T.tma_store_wait(0)
            else:
                T.tma_store_wait(1)
            T.sync_warp()

            # From registers to shared memory.
            buffer = panel % 2 * (store_buffers - 1)
            start = pin(smem.shape[0] - (1 + buffer) * _STORE_BUFFER_BYTES + warp * 16 * SWIZZLE_BYTES)
            for fragment in T.unroll(_PANEL // 16):
                swizzled = lane % 16 * SWIZZLE_BYTES + ((2 * fragment + lane // 16) ^ (lane % 8)) * 16
                row_major = fragment * _FRAGMENT_BYTES + lane % 16 * 32 + lane // 16 * 16
                offset = pin(start + T.Select(columns_left >= _PANEL, swizzled, row_major))
                wgmma.stmatrix(address(smem, offset), results, fragment)
            T.fence_proxy_async()
            T.sync_warp()  # The elected lane waits for the writes of the others.

            # From shared to global memory.
            if T.shuffle_elect(32):
                row = tile.row + warp * 16
                column = tile.column + panel * _PANEL
                store = partial(tma.store_tile, args.d, add=args.variant.in_place)
                if columns_left >= _PANEL:
                    store((tile.batch, row, column), (16, _PANEL), smem, start)
                else:
                    for fragment in T.unroll(columns_left // 16, unroll_factor=1):
                        coords = tile.batch, row, column + fragment * 16
                        store(coords, (16, 16), smem, start + fragment * _FRAGMENT_BYTES)
                T.tma_store_arrive()


@macro
def _panel_epilogue(
    args: GemmArgs, tile: OutputTile, acc: Buffer, first: Expr, results: Buffer, warp: Expr
) -> None:
    """Set ``results`` to the panel whose accumulator starts at register ``first``."""
    variant = args.variant
    bias = T.alloc_local((_PANEL_REGISTERS,), variant.dtype)
    extra = T.alloc_local((_PANEL_REGISTERS,), variant.dtype)
    # Nothing is stored out of bounds, so these loads are only clamped.
    for pair in T.unroll(_PANEL_REGISTERS // 2):
        row, column = wgmma.accumulator_coords(first + 2 * pair, warp)
        column_pair = pin(T.min(tile.column + column, args.n - 2) >> 1)
        if args.bias is not None:
            for v in T.vectorized(2):
                bias[2 * pair + v] = args.bias[column_pair * 2 + v]
        if args.extra is not None:
            for v in T.vectorized(2):
                extra[2 * pair + v] = args.extra[
                    tile.batch, T.min(tile.row + row, args.m - 1), column_pair * 2 + v
                ]
    for r in T.unroll(_PANEL_REGISTERS):
        if variant.epilogue.gated:  # The accumulator alternates panels of the gate and of the up projection.
            results[r] = apply_epilogue(
                variant, acc[2 * first + r], None, acc[2 * first + _PANEL_REGISTERS + r]
            )
        else:
            results[r] = apply_epilogue(variant, acc[first + r], bias[r], extra[r])
