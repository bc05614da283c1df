"""Dequantization of an int4 weight. A thread unpacks a tile of 8 by 8; see `int4_layout`."""

from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.quantization.kernels import int4_layout, scaling
from tileops.quantization.kernels.call_spec import (
    PACK_ORDER,
    ZERO_POINT_OFFSET,
    DequantizeInt4FwdInterface,
    Int4Call,
)
from tileops.quantization.kernels.int4_layout import (
    CTA_TILES_ACROSS,
    EIGHT,
    MAGIC_BITS,
    THREADS,
    Int4Tensors,
    ThreadTile,
    offset_of,
)
from tileops.tiles import Buffer, Expr, T, macro
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import cuda, upcast

# With g_idx each column has a group of its own, so only this many threads lie along a row. A warp then spans
# 64 rows, whose scales of one group are one cache line.
_INDEXED_LANES_ACROSS = 4


class DequantizeInt4Variant(NamedTuple):
    """What a program is compiled for."""

    layout: str
    dtype: str
    has_g_idx: bool
    pdl: bool


class DequantizeInt4Kernel(Kernel, DequantizeInt4FwdInterface):
    """The schedule for both layouts and any size of group."""

    replayable = True

    def __init__(self, variant: DequantizeInt4Variant) -> None:
        self.kernel = dequantize_int4(variant)

    @classmethod
    def variant_for(cls, call: Int4Call) -> DequantizeInt4Variant:
        return DequantizeInt4Variant(
            layout=call.layout, dtype=dtype_name(call.dtype), has_g_idx=call.indexed, pdl=call.arch >= 90
        )

    def forward(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, g_idx: Tensor | None) -> Tensor:
        groups, outputs = scales.shape
        inputs = qweight.numel() * 8 // outputs
        weight = scales.new_empty((outputs, inputs))
        self.kernel.on(weight)(weight, qweight, scales, qzeros, g_idx, outputs // 8, inputs // 8, groups)
        return weight


@program(EXPLICIT_PASSES, by_address=True)
def dequantize_int4(variant: DequantizeInt4Variant) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        weight: T.ptr, qweight: T.ptr, scales: T.ptr, qzeros: T.ptr, g_idx: T.ptr,
        tiles_down: T.int32, tiles_across: T.int32, groups: T.int32,
    ):
        tensors = Int4Tensors(
            variant.layout,
            vectors_at(weight, 8, variant.dtype),
            int4_layout.qweight_at(qweight, variant.layout),
            vectors_at(scales, 8, variant.dtype),
            vectors_at(qzeros, 1, "uint32"),
            tiles_down,
            tiles_across,
        )
        _schedule(variant, tensors, vectors_at(g_idx, 4, "int32"), groups)
    # fmt: on

    return main


@macro
def _schedule(variant: DequantizeInt4Variant, tensors: Int4Tensors, g_idx: Buffer, groups: Expr) -> None:
    lanes_across = _INDEXED_LANES_ACROSS if variant.has_g_idx else CTA_TILES_ACROSS
    with T.Kernel(tensors.ctas, threads=THREADS, name="four_bits", prelude=scaling.PRELUDE) as cta:
        tile = int4_layout.thread_tile(tensors, cta, lanes_across)
        wait_for_previous(variant.pdl)
        if tile.in_bounds:
            _dequantize_tile(variant, tensors, g_idx, groups, tile)


@macro
def _dequantize_tile(
    variant: DequantizeInt4Variant, tensors: Int4Tensors, g_idx: Buffer, groups: Expr, tile: ThreadTile
) -> None:
    layout = variant.layout
    vector = int(tensors.qweight.shape[1])
    tile_groups = 8 if variant.has_g_idx else 1
    words = T.alloc_local((8,), "uint32")
    column_groups = T.alloc_local((8,), "int32")
    zero_points = T.alloc_local((tile_groups,), "uint32")
    scales = T.alloc_local((tile_groups, 8), variant.dtype)
    result = T.alloc_local((8,), variant.dtype)

    # Load the packed values.
    for first in EIGHT[::vector]:
        source = int4_layout.qweight_offset(tensors, tile, first)
        for v in T.vectorized(vector):
            words[first + v] = tensors.qweight[source, v]

    # Load the scales and zero points of the tile's one group, or of each column's.
    if variant.has_g_idx:
        for half in (0, 1):
            for v in T.vectorized(4):
                column_groups[4 * half + v] = g_idx[2 * tile.column + half, v]
    for i in EIGHT[:tile_groups]:
        if variant.has_g_idx:
            source = offset_of(T.max(T.min(column_groups[i], groups - 1), 0), tensors.tiles_down, tile.row)
        else:
            tiles_per_group = T.truncdiv(tensors.tiles_across, groups)
            source = offset_of(T.truncdiv(tile.column, tiles_per_group), tensors.tiles_down, tile.row)
        zero_points[i] = tensors.qzeros[source, 0] + T.uint32(0x11111111 * ZERO_POINT_OFFSET[layout])
        for v in T.vectorized(8):
            scales[i, v] = tensors.scales[source, v]

    # Dequantize and store, a row at a time. The magic number cancels in the subtraction.
    for row in EIGHT:
        for column in EIGHT:
            group = column % tile_groups
            word, shift = int4_layout.word_and_shift(layout, row, column)
            zero = _plus_magic(zero_points[group], 4 * PACK_ORDER[layout][row])
            centred = cuda("__fadd_rn", _plus_magic(words[word], shift), -zero)
            result[column] = T.cast(centred * upcast(scales[group, row]), variant.dtype)
        target = offset_of(8 * tile.row + row, tensors.tiles_across, tile.column)
        for v in T.vectorized(8):
            tensors.weight[target, v] = result[v]


def _plus_magic(word: Expr, shift: int) -> Expr:
    """Return the int4 value at that bit plus `int4_layout.MAGIC`, as a float, without a conversion."""
    return T.reinterpret(word >> shift & 15 | T.uint32(MAGIC_BITS), "float32")
