"""The MXFP4 mainloop of the swap-AB GEMM, which reads the weight as a checkpoint has it.

A row's 64 inputs are eight words, and WGMMA's A fragment takes one byte of each from each lane of a quad. So
the quad reads the same words from shared memory, and each lane dequantizes its own bytes.

Rows of scales are too loosely aligned for TMA. The producer prefetches a tile's into L2, and the consumers
load them from there, one K step ahead.
"""

from dataclasses import replace

from tileops.gemm.kernels.common import mxfp4
from tileops.gemm.kernels.swap_ab.arguments import SwapABArgs
from tileops.gemm.kernels.swap_ab.int4 import PANEL_ELEMENTS, tokens_descriptor
from tileops.gemm.kernels.swap_ab.scheduler import WorkTile
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, tma, wgmma
from tileops.tiles.mainloop import Mainloop
from tileops.tiles.tile import SWIZZLE_ELEMENTS, address
from tileops.tiles.warp import WARP_SIZE, lane_id

_FRAGMENT_REGISTERS = 16
_SECTOR_PANELS = 16  # The panels whose scales fill 32 bytes.


def _scales_start(args: SwapABArgs, tile: WorkTile, row: Expr) -> Expr:
    """Return where the scales of a row of the tile start, counted in pairs: one for each panel."""
    weight_row = tile.group * args.n + T.min(tile.first_column + row, args.n - 1)
    return pin(T.cast(weight_row, "int64") * T.cast(args.k // SWIZZLE_ELEMENTS, "int64"))


@macro
def prefetch_scales(args: SwapABArgs, tile: WorkTile) -> None:
    """As the producer's warp, prefetch all scales of a tile into L2."""
    if tile.group < args.groups:
        start = _scales_start(args, tile, 0)
        count = pin(T.min(args.config.block_n, args.n - tile.first_column) * (args.k // SWIZZLE_ELEMENTS))
        for step in T.unroll(ceil_div(count, WARP_SIZE * _SECTOR_PANELS), unroll_factor=1):
            offset = T.min((step * WARP_SIZE + lane_id()) * _SECTOR_PANELS, count - 1)
            T.prefetch_l2(args.weight_scale[start + T.cast(offset, "int64"), 0])


def load_weights(args: SwapABArgs, mainloop: Mainloop, tile: WorkTile, k_step: Expr) -> None:
    """As the producer, start the TMA load of the current stage's weights. Four panels are swizzled."""
    weight = args.weight
    pipeline = mainloop.pipeline
    columns = args.config.panels * PANEL_ELEMENTS
    strides = [2 * stride for stride in weight.strides]
    box = (1, args.config.block_n, columns)
    descriptor = tma.tensor_map(weight.data, args.variant.dtype, list(weight.shape), strides, box)
    coords = (tile.group, tile.first_column, k_step * columns)
    tma.issue_load(descriptor, coords, address(mainloop.smem, pipeline.offset), pipeline.full_barrier)


@macro
def _load_scales(args: SwapABArgs, scales: Buffer, starts: list[Expr], k_step: Expr) -> None:
    """Load a K step's scales for this thread's two rows. Past the end of a row, its last ones repeat."""
    for panel in tuple(range(args.config.panels)):
        offset = pin(T.min(k_step * args.config.panels + panel, args.k // SWIZZLE_ELEMENTS - 1))
        for half in (0, 1):
            pair = args.weight_scale[starts[half] + T.cast(offset, "int64"), 0]
            scales[panel, half] = T.cast(pair, "uint32")


@macro
def mma_loop(
    args: SwapABArgs, tile: WorkTile, mainloop: Mainloop, k_steps: Expr, acc: Buffer, width: int
) -> None:
    """The consumers' loop over K, for a tile of ``width`` tokens."""
    pipeline = mainloop.pipeline
    dtype = args.variant.dtype
    panels = args.config.panels
    registers = tuple(range(_FRAGMENT_REGISTERS))
    smem_words = T.view(mainloop.smem, (mainloop.smem.shape[0] // 4,), "uint32")
    packed = T.alloc_local((2, 8), "uint32")  # For each of this thread's two rows.
    scales = T.alloc_local((panels, 2), "uint32")
    next_scales = T.alloc_local((panels, 2), "uint32")
    fragment = T.alloc_local((_FRAGMENT_REGISTERS,), "uint32")
    rows = [wgmma.accumulator_coords(2 * half, mainloop.warp)[0] for half in (0, 1)]
    starts = [_scales_start(args, tile, row) for row in rows]
    swizzle = lane_id() // 4 if panels * PANEL_ELEMENTS == SWIZZLE_ELEMENTS else 0
    own_byte = pin(0x4440 + lane_id() % 4)
    _load_scales(args, next_scales, starts, 0)
    T.sync_warp()  # This tells ptxas that the warp has converged, so the loop can use uniform registers.
    for step in T.unroll(k_steps, unroll_factor=1):
        for i in T.unroll(2 * panels):
            scales[i // 2, i % 2] = next_scales[i // 2, i % 2]
        _load_scales(args, next_scales, starts, step + 1)
        pipeline.consumer_wait()

        for panel in tuple(range(panels)):
            # From shared memory to registers: the panel's words of this thread's two rows.
            for i in (0, 1, 2, 3):
                vector = pin(
                    pipeline.offset // 16 + rows[i // 2] * 2 * panels + ((2 * panel + i % 2) ^ swizzle)
                )
                for v in T.vectorized(4):
                    packed[i // 2, i % 2 * 4 + v] = smem_words[vector * 4 + v]

            # Dequantize, while the previous panel's WGMMAs run. Registers alternate between the two rows.
            values = [
                _dequantize_byte(dtype, packed[r % 2, r // 2], own_byte, scales[panel, r % 2] >> r // 8 * 8)
                for r in registers
            ]
            if panel > 0:
                T.wait_wgmma(0)  # Wait until those have read the fragment.
            for r in registers:
                fragment[r] = values[r]

            # Issue the WGMMAs.
            T.warpgroup_fence_operand(fragment, num_regs=_FRAGMENT_REGISTERS)
            descriptor = tokens_descriptor(args, mainloop, panel)
            tokens = wgmma.Operand(replace(mainloop.b, mn=width, k=SWIZZLE_ELEMENTS), descriptor)
            wgmma.issue(acc, dtype, fragment, tokens, accumulate=True if panel > 0 else step > 0)

        T.wait_wgmma(0)  # Wait until the tensor cores have read the stage.
        T.warpgroup_fence_operand(acc, num_regs=width // 2)
        pipeline.advance()
        pipeline.consumer_release_previous()


def _dequantize_byte(dtype: str, word: Expr, selector: Expr, scales: Expr) -> Expr:
    """Return the two values of the byte that ``selector`` picks, under the low byte of ``scales``."""
    byte = T.call_pure_extern("uint32", "__byte_perm", word, 0, selector)
    spread = byte * T.uint32(0x1001)  # Its halves are now values 0 and 4.
    return pin(mxfp4.dequantize(dtype, spread, 0, mxfp4.multiplier(dtype, scales & T.uint32(0xFF))))
