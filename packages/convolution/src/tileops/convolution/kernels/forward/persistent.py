"""The persistent, warp-specialized implicit GEMM for Hopper.

One CTA on each SM loops over tiles of 128 channels by a box of up to 256 pixels. For each tap and 128 bytes
of source channels, a producer thread loads the weights and the shifted box by TMA. Two consumer warpgroups,
of 64 channels each, run WGMMA. The producer runs ahead into the next tile during their epilogue.

The pixels are on WGMMA's N axis, whose length is a run-time choice. So a box can fit an image of any size and
fill the last wave, and 128 channels already make the widest tile.
"""

from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from tileops.convolution.kernels.call_spec import ConvCall, Padding
from tileops.convolution.kernels.common.epilogue import (
    STAGING_BYTES,
    STORING_PASSES,
    ConvVariant,
    Pixel,
    Target,
    prefetch_tile,
    store_tile,
)
from tileops.convolution.kernels.common.geometry import (
    Geometry,
    count_phases,
    filter_tap,
    phase_sizes,
    phases_of,
    source_coords,
    unravel,
)
from tileops.convolution.kernels.common.tma_loads import (
    BLOCK_M,
    CONSUMER_REGISTERS,
    CONSUMER_WARPS,
    MAX_SIDE,
    PRODUCER_REGISTERS,
    THREADS,
    image_map,
    tma_refusal,
)
from tileops.convolution.kernels.forward.base import ImplicitGemmKernel, Operands
from tileops.core import program
from tileops.core.symbolic import at_launch
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, round_up, tma, wgmma
from tileops.tiles.arguments import Int32, flatten, prim_func
from tileops.tiles.host import VECTOR_BYTES, check_count
from tileops.tiles.language import vectors_at
from tileops.tiles.mainloop import Mainloop, make_mainloop
from tileops.tiles.maths import Divisor
from tileops.tiles.pipeline import usable_smem
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS, OperandTile, address

_BLOCK_NS = tuple(range(16, wgmma.MAX_N + 1, 16))
_TILE_OVERHEAD = 64  # An estimate, in pixels, of what a tile costs besides them: mostly loading the weights.


@dataclass(frozen=True)
class PersistentConfig:
    """The shared memory. The box is chosen at each launch."""

    smem_bytes: int


class _Box(NamedTuple):
    batch: Int32
    depth: Divisor
    height: Divisor
    width: Divisor

    @property
    def sides(self) -> tuple[Expr, ...]:
        return self.batch, self.depth.value, self.height.value, self.width.value


class _Arguments(NamedTuple):
    operands: Operands
    geometry: Geometry
    box: _Box
    block_n: Int32
    m_tiles: Divisor
    phase_tiles: Divisor
    ctas: Int32


class ConvTMAKernel(ImplicitGemmKernel):
    """The persistent TMA and WGMMA schedule."""

    supported_archs = (90,)
    preferred_over = ("conv_gather_wgmma",)

    @classmethod
    def refusal(cls, call: ConvCall) -> str | None:
        if call.groups > 1 and call.source_channels % SWIZZLE_ELEMENTS:
            return f"needs groups of a multiple of 64 channels, got {call.source_channels}"
        return tma_refusal(call, takes_tf32=True)

    @classmethod
    def config_for(cls, call: ConvCall) -> PersistentConfig:
        return PersistentConfig(usable_smem(call.smem_budget))

    def launch(self, operands: Operands, source: Tensor, target: Tensor, padding: Padding) -> None:
        windows = self.variant.windows
        phases = count_phases(windows)
        m_tiles = ceil_div(operands.rows, BLOCK_M)
        longest = (MAX_SIDE, *(MAX_SIDE // window.source_stride for window in windows))
        sizes = source.shape[0], *phase_sizes(target, windows)
        problem = self.sm_count, phases * self.groups * m_tiles, longest, *sizes
        batch, *box = (at_launch(_box_side, axis, *problem) for axis in range(4))
        geometry = Geometry.of(source, target, padding, windows, box)
        phase_tiles = ceil_div(geometry.batch, batch) * geometry.tiles * self.groups * m_tiles
        tiles = phases * phase_tiles
        check_count("a convolution", "tiles", tiles)
        arguments = _Arguments(
            operands,
            geometry,
            _Box(batch, *map(Divisor.of, box)),
            block_n=round_up(batch * prod(box), _BLOCK_NS[0]),
            m_tiles=Divisor.of(m_tiles),
            phase_tiles=Divisor.of(phase_tiles),
            ctas=ceil_div(tiles, ceil_div(tiles, self.sm_count)),  # The fewest that need no more waves.
        )
        conv_tma(self.variant, self.config).on(source)(*flatten(arguments))


@lru_cache(maxsize=1024)
def choose_box(sm_count: int, tiles_a_box: int, longest: tuple[int, ...], *sizes: int) -> tuple[int, ...]:
    """Return the sides of the box that covers batch, depth, height and width soonest; the wider of equals."""

    def cost(box: tuple[int, ...]) -> tuple[int, int]:
        waves = ceil_div(tiles_a_box * prod(map(ceil_div, sizes, box)), sm_count)
        return waves * (round_up(prod(box), _BLOCK_NS[0]) + _TILE_OVERHEAD), -box[-1]

    def filled(pixels: int, width: int) -> tuple[int, ...]:
        box: tuple[int, ...] = ()
        for size, limit in zip(reversed(sizes), reversed(longest), strict=True):
            most = min(limit, pixels // prod(box) if box else min(width, pixels))
            box = (ceil_div(size, ceil_div(size, most)), *box)  # The shortest side that needs no more boxes.
        return box

    return min({filled(pixels, 2**power) for pixels in _BLOCK_NS for power in range(3, 9)}, key=cost)


def _box_side(axis: int, *problem: Any) -> int:
    return choose_box(*problem)[axis]


@program(STORING_PASSES, by_address=True)
def conv_tma(variant: ConvVariant, config: PersistentConfig) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(args, variant, config))


class _Tile:
    """Tile number ``index``. The phases come one after another, since their tiles differ in length.

    Attributes:
        corner: The first image of its box, and then the first pixel on each axis.
        row: Its first channel in the group. TMA is slow out of bounds, so a last tile is shifted back.
        repeated_rows: How many of its rows the tile before it then has too.
    """

    def __init__(self, args: _Arguments, variant: ConvVariant, index: Expr) -> None:
        operands = args.operands
        phase, in_phase = (
            unravel(index, (args.phase_tiles,)) if count_phases(variant.windows) > 1 else (0, index)
        )
        box, self.group, m_tile = unravel(in_phase, (operands.groups, args.m_tiles))
        self.phases = phases_of(args.geometry, variant.windows, phase)
        self.corner = [
            pin(at * side) for at, side in zip(args.geometry.locate(box), args.box.sides, strict=True)
        ]
        self.row = pin(T.min(m_tile * BLOCK_M, operands.rows - _box_rows(operands)))
        self.repeated_rows = m_tile * BLOCK_M - self.row
        self.taps = prod(phase.taps for phase in self.phases)


def _box_rows(operands: Operands) -> Expr:
    return T.min(operands.rows, BLOCK_M)


def _channel_steps(operands: Operands) -> Expr:
    return ceil_div(operands.vectors.value, SWIZZLE_BYTES // VECTOR_BYTES)


@macro
def _schedule(args: _Arguments, variant: ConvVariant, config: PersistentConfig) -> None:
    operands = args.operands
    vector = VECTOR_BYTES // T.dtype(variant.dtype).bytes
    source = vectors_at(operands.source, vector, variant.dtype)
    weight = vectors_at(operands.weight.address, vector, variant.dtype)
    target = Target(variant, operands.target, args.geometry)
    staging = config.smem_bytes - 2 * STAGING_BYTES
    with T.Kernel(args.ctas, threads=THREADS, name="conv_tma") as cta:
        smem = T.alloc_shared((config.smem_bytes,), "uint8")
        acc = T.alloc_local((wgmma.MAX_N // 2,), "float32")

        # Prologue.
        a = OperandTile(weight, k_major=True, mn=BLOCK_M, k=SWIZZLE_ELEMENTS)
        b = OperandTile(source, k_major=True, mn=args.block_n, k=SWIZZLE_ELEMENTS, offset=a.end)
        mainloop = make_mainloop(smem, staging, a, b)
        warp = mainloop.warp
        cta_tiles = pin(ceil_div(count_phases(variant.windows) * args.phase_tiles.value - cta, args.ctas))
        T.pdl_sync()  # Wait for the previous kernel, which may write the operands or read the target.

        if warp >= CONSUMER_WARPS:
            # Producer: one thread loads every K step of every tile.
            T.dec_max_nreg(PRODUCER_REGISTERS)
            if warp == CONSUMER_WARPS and T.shuffle_elect(32):
                for iteration in T.serial(cta_tiles):
                    _load_tile(args, mainloop, _Tile(args, variant, cta + iteration * args.ctas))
                T.pdl_trigger()
        else:
            # Consumers: the mainloop and then the epilogue of each tile.
            T.inc_max_nreg(CONSUMER_REGISTERS)
            for iteration in T.serial(cta_tiles):
                _consume(
                    args, mainloop, target, acc, staging, _Tile(args, variant, cta + iteration * args.ctas)
                )


@macro
def _load_tile(args: _Arguments, mainloop: Mainloop, tile: _Tile) -> None:
    """A box fills only as many rows as it has. The others keep stale values, whose results are not stored."""
    operands = args.operands
    depth, height, width = tile.phases
    itemsize = mainloop.a.tensor.dtype.bytes
    vector = VECTOR_BYTES // itemsize
    step_channels = SWIZZLE_BYTES // itemsize
    channels = operands.vectors.value * vector
    weight_map = tma.tensor_map(
        mainloop.a.tensor.data,
        mainloop.a.dtype,
        (operands.groups.value, operands.rows, prod([phase.window.size for phase in tile.phases]), channels),
        # TMA takes no stride of 0.
        [*[T.max(stride, vector) * itemsize for stride in operands.weight[1:4]], itemsize],
        (1, _box_rows(operands), 1, step_channels),
    )
    shape = args.geometry.batch, *args.geometry.source_sizes, operands.groups.value * channels
    source_map = image_map(
        mainloop.b.tensor, shape, args.box.sides, [phase.window.source_stride for phase in tile.phases]
    )
    nbytes = pin((_box_rows(operands) + prod(args.box.sides)) * SWIZZLE_BYTES)
    load = partial(_load_step, mainloop, nbytes, weight_map, source_map)
    for z in T.unroll(depth.taps, unroll_factor=1):
        for y in T.unroll(height.taps, unroll_factor=1):
            for x in T.unroll(width.taps, unroll_factor=1):
                tap = pin(filter_tap(tile.phases, (z, y, x)))
                shifted = source_coords(tile.phases, tile.corner[1:], (z, y, x))
                for step in T.unroll(_channel_steps(operands), unroll_factor=1):
                    channel = step * step_channels
                    load(
                        (tile.group, tile.row, tap, channel),
                        (tile.corner[0], *shifted, tile.group * channels + channel),
                    )
    if count_phases([phase.window for phase in tile.phases]) > 1 and tile.taps == 0:
        # No tap reaches this phase. One step of zeros, from out of bounds, clears the accumulator.
        load((-1, 0, 0, 0), (0, 0, 0, 0, -SWIZZLE_ELEMENTS))


@macro
def _load_step(
    mainloop: Mainloop,
    nbytes: Expr,
    weight_map: Expr,
    source_map: Expr,
    weight_at: tuple[Expr, ...],
    source_at: tuple[Expr, ...],
) -> None:
    pipeline = mainloop.pipeline
    pipeline.producer_acquire()
    pipeline.producer_expect(nbytes)
    tma.issue_load(weight_map, weight_at, address(mainloop.smem, pipeline.offset), pipeline.full_barrier)
    pointer = address(mainloop.smem, pipeline.offset + mainloop.b.offset)
    tma.issue_load(source_map, source_at, pointer, pipeline.full_barrier)
    pipeline.advance()


@macro
def _consume(
    args: _Arguments, mainloop: Mainloop, target: Target, acc: Buffer, staging: int, tile: _Tile
) -> None:
    operands = args.operands
    k_steps = pin(T.max(tile.taps * _channel_steps(operands), 1))
    first_row = mainloop.warp // 4 * wgmma.M
    rows = pin(operands.rows - tile.row - first_row)
    if T.any_sync(T.Or(first_row + wgmma.M <= tile.repeated_rows, rows <= 0)) != 0:
        mainloop.skip(k_steps)
    else:
        channel = pin(tile.group * operands.rows + tile.row + first_row)
        columns = pin(prod(args.box.sides))
        locate = partial(_pixel_of, args, target, tile)
        if target.residual is not None:
            prefetch_tile(target.residual, (channel, rows), columns, locate)
        mainloop.mma(k_steps, acc, _BLOCK_NS)
        store_tile(target, acc, mainloop.smem, staging, mainloop.warp, (channel, rows), columns, locate)


def _pixel_of(args: _Arguments, target: Target, tile: _Tile, column: Expr) -> Pixel:
    image, *coords = (
        first + at for first, at in zip(tile.corner, unravel(column, args.box[1:]), strict=True)
    )
    return target.pixel(tile.phases, image, coords)
