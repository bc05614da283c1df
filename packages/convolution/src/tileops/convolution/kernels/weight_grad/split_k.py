"""The warp-specialized GEMM for the weight's gradient on Hopper.

A CTA owns one slice of a tile of 128 channels by up to four panels, each of which is 64 source channels of
one tap. A K step is a box of 64 pixels. A producer thread loads that box of the gradient by TMA, and for each
panel the shifted box of the source. Two consumer warpgroups run WGMMA, with both operands transposed.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from tileops.convolution.kernels.call_spec import ConvCall, Padding
from tileops.convolution.kernels.common.geometry import (
    Geometry,
    digits,
    phases_of,
    source_coords,
    unravel,
)
from tileops.convolution.kernels.common.tma_loads import (
    BLOCK_M,
    CONSUMER_REGISTERS,
    CONSUMER_WARPS,
    PRODUCER_REGISTERS,
    THREADS,
    image_map,
    tma_refusal,
)
from tileops.convolution.kernels.weight_grad.base import (
    Operands,
    SlicedKernel,
    Slices,
    WeightGradVariant,
    store_partials,
)
from tileops.core import program
from tileops.core.symbolic import at_launch
from tileops.tiles import Expr, T, ceil_div, macro, pin, tma, wgmma
from tileops.tiles.arguments import Int32, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.mainloop import Mainloop, make_mainloop
from tileops.tiles.maths import Divisor
from tileops.tiles.pipeline import usable_smem
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS, OperandTile, address

_VECTOR = 8
_BLOCK_K = 64
_PANEL = SWIZZLE_ELEMENTS
_PANEL_BYTES = _BLOCK_K * SWIZZLE_BYTES
_BOXES = [box for box in product((1, 2, 4, 8, 16, 32, 64), repeat=4) if prod(box) == _BLOCK_K]


@dataclass(frozen=True)
class SplitKConfig:
    """The panels of a tile, and the shared memory."""

    panels: int
    smem_bytes: int


class _Box(NamedTuple):
    batch: Int32
    depth: Int32
    height: Int32
    width: Int32


class _Arguments(NamedTuple):
    operands: Operands
    geometry: Geometry
    slices: Slices
    box: _Box
    tap_panels: Divisor


class WeightGradTMAKernel(SlicedKernel):
    """The TMA and WGMMA schedule."""

    supported_archs = (90,)
    preferred_over = ("weight_grad_gather_wgmma",)

    @classmethod
    def refusal(cls, call: ConvCall) -> str | None:
        return tma_refusal(call)

    @classmethod
    def config_for(cls, call: ConvCall) -> SplitKConfig:
        """The width that is done soonest, if each tile costs one panel more than it has."""
        total = call.taps * ceil_div(call.source_channels, _PANEL)
        tiles_a_column = call.groups * ceil_div(call.target_channels, BLOCK_M)

        def cost(panels: int) -> float:
            tiles = tiles_a_column * ceil_div(total, panels)
            return (panels + 1) * ceil_div(tiles, call.sm_count) / max(1, call.sm_count // tiles)

        return SplitKConfig(min((4, 3, 2, 1), key=cost), usable_smem(call.smem_budget))

    def launch(self, operands: Operands, grad: Tensor, source: Tensor, padding: Padding) -> Slices:
        box = _Box(*(at_launch(_box_side, axis, grad.shape[0], *grad.shape[2:]) for axis in range(4)))
        geometry = Geometry.of(source, grad, padding, self.variant.windows, box[1:])
        tap_panels = ceil_div(operands.source_vectors.value, _PANEL // _VECTOR)
        columns = self.variant.taps * tap_panels * _PANEL
        k_steps = ceil_div(geometry.batch, box.batch) * geometry.tiles
        slices = self.make_slices(operands, columns, k_steps, (BLOCK_M, self.config.panels * _PANEL), 1)
        arguments = _Arguments(operands, geometry, slices, box, Divisor.of(tap_panels))
        conv_weight_grad_tma(self.variant, self.config).on(grad)(*flatten(arguments))
        return slices


@lru_cache(maxsize=1024)
def _box_side(axis: int, *sizes: int) -> int:
    """Return a side of the box that covers these sizes in the fewest steps; the wider of equals."""
    return min(_BOXES, key=lambda box: prod(map(ceil_div, sizes, box)))[axis]


@program(EXPLICIT_PASSES, by_address=True)
def conv_weight_grad_tma(variant: WeightGradVariant, config: SplitKConfig) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(args, variant, config))


@macro
def _schedule(args: _Arguments, variant: WeightGradVariant, config: SplitKConfig) -> None:
    operands = args.operands
    slices = args.slices
    grad = vectors_at(operands.grad, _VECTOR, variant.dtype)
    source = vectors_at(operands.source, _VECTOR, variant.dtype)
    pairs = vectors_at(slices.partials, 2, "float32")
    block_n = config.panels * _PANEL
    with T.Kernel(slices.ctas(operands), threads=THREADS, name="conv_weight_grad_tma") as cta:
        smem = T.alloc_shared((config.smem_bytes,), "uint8")
        acc = T.alloc_local((block_n // 2,), "float32")

        # Prologue.
        a = OperandTile(grad, k_major=False, mn=BLOCK_M, k=_BLOCK_K)
        b = OperandTile(source, k_major=False, mn=block_n, k=_BLOCK_K, offset=a.end)
        mainloop = make_mainloop(smem, config.smem_bytes, a, b)
        warp = mainloop.warp
        number, group, m_tile, n_tile = slices.locate(operands, cta)
        first_row = pin(m_tile * BLOCK_M)
        k_steps = slices.steps_of(number)
        T.pdl_sync()  # Wait for the previous kernel, which may write the operands.

        if warp >= CONSUMER_WARPS:
            T.dec_max_nreg(PRODUCER_REGISTERS)
            if warp == CONSUMER_WARPS and T.shuffle_elect(32):
                _produce(args, variant, mainloop, (number, group, first_row, n_tile * config.panels), k_steps)
                T.pdl_trigger()
        else:
            T.inc_max_nreg(CONSUMER_REGISTERS)
            if T.any_sync(first_row + warp // 4 * wgmma.M >= operands.rows) != 0:
                mainloop.skip(k_steps)
            else:
                mainloop.mma(k_steps, acc, (block_n,))
                store_partials(
                    operands, slices, pairs, acc, warp, (number, group, first_row, n_tile * block_n), block_n
                )


@macro
def _produce(
    args: _Arguments, variant: WeightGradVariant, mainloop: Mainloop, start: tuple[Expr, ...], k_steps: Expr
) -> None:
    """Load all K steps. A panel that lies past the result is not loaded, and its results are not stored."""
    operands, geometry, slices, box, tap_panels = args
    number, group, first_row, first_panel = start
    pipeline = mainloop.pipeline
    panels = mainloop.b.mn // _PANEL
    phases = phases_of(geometry, variant.windows)
    grad_channels = operands.grad_vectors * _VECTOR
    source_channels = operands.source_vectors.value * _VECTOR
    grad_shape = geometry.batch, *geometry.target_sizes, operands.groups.value * grad_channels
    source_shape = geometry.batch, *geometry.source_sizes, operands.groups.value * source_channels
    grad_map = image_map(mainloop.a.tensor, grad_shape, box)
    source_map = image_map(
        mainloop.b.tensor, source_shape, box, [window.stride for window in variant.windows]
    )
    a_panels = pin(T.min(ceil_div(operands.rows - first_row, _PANEL), BLOCK_M // _PANEL))
    b_panels = pin(T.min(slices.columns // _PANEL - first_panel, panels))

    # Each panel's tap on the three axes, and its first channel.
    columns = T.alloc_local((panels, 4), "int32")
    for panel in T.unroll(panels):
        tap, in_tap = unravel(first_panel + panel, (tap_panels,))
        taps = digits(tap, [window.size for window in variant.windows])
        for axis in (0, 1, 2):
            columns[panel, axis] = taps[axis]
        columns[panel, 3] = group * source_channels + in_tap * _PANEL

    for step in T.unroll(k_steps, unroll_factor=1):
        boxes = geometry.locate(step * slices.splits + number)
        corner = [pin(at * side) for at, side in zip(boxes, box, strict=True)]
        pipeline.producer_acquire()
        pipeline.producer_expect((a_panels + b_panels) * _PANEL_BYTES)
        for panel in T.unroll(BLOCK_M // _PANEL):
            if panel < a_panels:
                coords = *corner, group * grad_channels + first_row + panel * _PANEL
                pointer = address(mainloop.smem, pipeline.offset + panel * _PANEL_BYTES)
                tma.issue_load(grad_map, coords, pointer, pipeline.full_barrier)
        for panel in T.unroll(panels):
            if panel < b_panels:
                shifted = source_coords(phases, corner[1:], [columns[panel, axis] for axis in (0, 1, 2)])
                pointer = address(mainloop.smem, pipeline.offset + mainloop.b.offset + panel * _PANEL_BYTES)
                tma.issue_load(
                    source_map, (corner[0], *shifted, columns[panel, 3]), pointer, pipeline.full_barrier
                )
        pipeline.advance()
