"""Round-to-nearest quantization of a weight to int4, with a scale and a zero point for each group.

A thread quantizes and packs a tile of 8 by 8; see `int4_layout`. A group lies in neighbouring lanes of a
warp, so its range takes only shuffles.
"""

from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.quantization.kernels import int4_layout, scaling
from tileops.quantization.kernels.call_spec import (
    MIN_INT4_SCALE,
    PACK_ORDER,
    ZERO_POINT_OFFSET,
    Int4Call,
    QuantizeInt4FwdInterface,
)
from tileops.quantization.kernels.int4_layout import (
    CTA_TILES_ACROSS,
    CTA_TILES_DOWN,
    EIGHT,
    MAGIC,
    MAGIC_BITS,
    THREADS,
    Int4Tensors,
    ThreadTile,
    offset_of,
)
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import cuda, infinity, larger, not_a_number, upcast
from tileops.tiles.reduce import MAX_OR_NAN, warp_reduce

_UINT4_MAX = 15


class QuantizeInt4Variant(NamedTuple):
    """What a program is compiled for."""

    layout: str
    dtype: str
    scale_dtype: str
    group_size: int
    pdl: bool

    @property
    def lanes_per_group(self) -> int:
        return self.group_size // 8


class QuantizeInt4Kernel(Kernel, QuantizeInt4FwdInterface):
    """The schedule for both layouts."""

    replayable = True

    def __init__(self, variant: QuantizeInt4Variant) -> None:
        self.kernel = quantize_int4(variant)
        self._variant = variant

    @classmethod
    def variant_for(cls, call: Int4Call) -> QuantizeInt4Variant:
        return QuantizeInt4Variant(
            layout=call.layout,
            dtype=dtype_name(call.dtype),
            scale_dtype=dtype_name(call.scale_dtype),
            group_size=call.group_size,
            pdl=call.arch >= 90,
        )

    def forward(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        variant = self._variant
        outputs, inputs = weight.shape
        groups = inputs // variant.group_size
        packed_shape = (inputs // 8, outputs) if variant.layout == "gptq" else (inputs, outputs // 8)
        qweight = weight.new_empty(packed_shape, dtype=torch.int32)
        qzeros = weight.new_empty((groups, outputs // 8), dtype=torch.int32)
        scales = weight.new_empty((groups, outputs), dtype=getattr(torch, variant.scale_dtype))
        self.kernel.on(weight)(weight, qweight, scales, qzeros, outputs // 8, inputs // 8)
        return qweight, scales, qzeros


@program(EXPLICIT_PASSES, by_address=True)
def quantize_int4(variant: QuantizeInt4Variant) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        weight: T.ptr,
        qweight: T.ptr,
        scales: T.ptr,
        qzeros: T.ptr,
        tiles_down: T.int32,
        tiles_across: T.int32,
    ):
        tensors = Int4Tensors(
            variant.layout,
            vectors_at(weight, 8, variant.dtype),
            int4_layout.qweight_at(qweight, variant.layout),
            vectors_at(scales, 8, variant.scale_dtype),
            vectors_at(qzeros, 1, "uint32"),
            tiles_down,
            tiles_across,
        )
        _schedule(variant, tensors)

    return main


@macro
def _schedule(variant: QuantizeInt4Variant, tensors: Int4Tensors) -> None:
    with T.Kernel(tensors.ctas, threads=THREADS, name="four_bits", prelude=scaling.PRELUDE) as cta:
        values = T.alloc_local((8, 8), variant.dtype)
        scales = T.alloc_local((8,), variant.scale_dtype)
        words = T.alloc_local((8,), "uint32")
        tile = int4_layout.thread_tile(tensors, cta, CTA_TILES_ACROSS)
        wait_for_previous(variant.pdl)

        # Load the tile. Threads past an edge do so too, since they take part in shuffles and a barrier.
        for row in EIGHT:
            source = offset_of(8 * tile.row + row, tensors.tiles_across, tile.column)
            for v in T.vectorized(8):
                values[row, v] = tensors.weight[source, v]

        # Quantize and pack.
        packed = _quantize_tile(variant, values)
        for i in EIGHT:
            scales[i] = packed.scales[i]
            words[i] = packed.words[i]

        # Store. The first thread of each group has its scales and zero points.
        if variant.layout == "awq":
            _store_awq(tensors, tile, words)
        if tile.in_bounds:
            if variant.layout == "gptq":
                _store_gptq(tensors, tile, words)
            if tile.column % variant.lanes_per_group == 0:
                group = offset_of(tile.column // variant.lanes_per_group, tensors.tiles_down, tile.row)
                tensors.qzeros[group, 0] = packed.zero_points
                for v in T.vectorized(8):
                    tensors.scales[group, v] = scales[v]


class _PackedTile(NamedTuple):
    """The scales of a tile's eight rows, the word with their zero points, and its words of int4 values."""

    scales: list[Expr]
    zero_points: Expr
    words: list[Expr]


def _quantize_tile(variant: QuantizeInt4Variant, values: Buffer) -> _PackedTile:
    scales = []
    zero_points = []
    words = [T.uint32(0)] * 8
    for row in EIGHT:
        scale, zero_point, quantized = _quantize_row(variant, [values[row, column] for column in EIGHT])
        scales.append(scale)
        zero_points.append(zero_point << 4 * PACK_ORDER[variant.layout][row])
        for column, value in enumerate(quantized):
            word, shift = int4_layout.word_and_shift(variant.layout, row, column)
            words[word] = pin(words[word] + (pin(value) << shift))
    return _PackedTile(scales, reduce(or_, zero_points), words)


def _quantize_row(variant: QuantizeInt4Variant, values: list[Expr]) -> tuple[Expr, Expr, list[Expr]]:
    """Return the scale and the stored zero point of a row's group, and this thread's quantized values."""
    min_zero_point = ZERO_POINT_OFFSET[variant.layout]
    values = [pin(upcast(value)) for value in values]

    # How far the group reaches above and below zero.
    above = _group_max(variant, values)
    below = _group_max(variant, [-value for value in values])
    if min_zero_point:  # Leave one step below zero, since not all readers agree on a zero point of 0.
        below = pin(larger(below, above * (1 / (_UINT4_MAX - 1))))
    step = larger(cuda("__fadd_rn", above, below) * (1 / _UINT4_MAX), T.float32(MIN_INT4_SCALE))

    # Values are divided by the scale as it is stored. If that is not finite, NaN makes them all 0.
    stored_scale = pin(T.cast(step, variant.scale_dtype))
    scale = scaling.prepare_scale(
        T.Select(upcast(stored_scale) < infinity(), upcast(stored_scale), not_a_number())
    )
    zero_point = pin(_clamp_and_round(scaling.divide(below, scale), min_zero_point, _UINT4_MAX) - MAGIC_BITS)
    lowest = pin(-upcast(zero_point))
    bias = pin(zero_point - T.uint32(MAGIC_BITS))
    quantized = [
        _clamp_and_round(scaling.divide(value, scale), lowest, lowest + _UINT4_MAX) + bias for value in values
    ]
    return stored_scale, zero_point - min_zero_point, quantized


def _group_max(variant: QuantizeInt4Variant, values: list[Expr]) -> Expr:
    """Return the largest of 0 and the values of all lanes in the group."""
    return warp_reduce(reduce(larger, values, T.float32(0)), MAX_OR_NAN, variant.lanes_per_group)


def _clamp_and_round(value: Expr, low: Expr, high: Expr) -> Expr:
    """Return `MAGIC_BITS` plus the nearest integer from ``low`` to ``high``. NaN gives ``low``."""
    clamped = cuda("fminf", cuda("fmaxf", value, low), high)
    return T.reinterpret(cuda("__fadd_rn", clamped, MAGIC), "uint32")


@macro
def _store_gptq(tensors: Int4Tensors, tile: ThreadTile, words: Buffer) -> None:
    for first in (0, 4):
        target = int4_layout.qweight_offset(tensors, tile, first)
        for v in T.vectorized(4):
            tensors.qweight[target, v] = words[first + v]


@macro
def _store_awq(tensors: Int4Tensors, tile: ThreadTile, words: Buffer) -> None:
    """AWQ's words run down the tiles. They are transposed in shared memory, so that a store fills sectors."""
    column_words = 8 * CTA_TILES_DOWN
    transposed = T.alloc_shared((CTA_TILES_ACROSS, column_words + 2), "uint32")  # Padded for the banks.
    thread = T.get_thread_binding()
    row_in_cta = thread // CTA_TILES_ACROSS
    column_in_cta = thread % CTA_TILES_ACROSS
    for word in EIGHT:
        transposed[column_in_cta, word * CTA_TILES_DOWN + row_in_cta] = words[word]
    T.sync_threads()  # Wait for the words of the whole CTA.

    # Each step stores two columns of tiles.
    row = pin(tile.unclamped_row - row_in_cta + thread % CTA_TILES_DOWN)
    for step in EIGHT:
        source = 2 * step + thread // column_words
        column = pin(tile.unclamped_column - column_in_cta + source)
        if T.And(row < tensors.tiles_down, column < tensors.tiles_across):
            target = offset_of(8 * column + thread // CTA_TILES_DOWN % 8, tensors.tiles_down, row)
            tensors.qweight[target, 0] = transposed[source, thread % column_words]
