"""Between a weight and its 4-bit codes.

A thread holds eight rows by eight columns, which is eight words in either layout, and so transposes in its
registers. Sixteen neighbouring threads lie along a row. Where each column has a group of its own, only four
do: a warp then spans 64 rows, whose scales of one group are one line of the cache.
"""

from collections.abc import Callable, Hashable
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.quantization.kernels import codes
from tileops.quantization.kernels.call_spec import (
    LEAST_STEP,
    LEAST_ZERO,
    NIBBLES,
    DequantizeInt4FwdInterface,
    Int4Call,
    QuantizeInt4FwdInterface,
)
from tileops.tiles import T, macro, pin
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import cuda, infinity, larger, not_a_number, wide

_EIGHT = tuple(range(8))
_LANES, _BANDS = 16, 8
_INDEXED_LANES = 4
_ROUNDER = 1.5 * 2**23  # Adding it leaves a float32 no fraction, and the integer in its low bits.
_ROUNDER_BITS = 0x4B400000


class Variant(NamedTuple):
    """The facts of a call that a program is compiled for. Without a ``group_size``, it unpacks."""

    layout: str
    dtype: str
    scale_dtype: str
    group_size: int
    indexed: bool
    overlap: bool


class _Int4Kernel(Kernel):
    replayable = True

    def __init__(self, variant: Variant) -> None:
        self.kernel = int4(variant)
        self._variant = variant

    @classmethod
    def entry_for(cls, call: Int4Call, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        dtypes = dtype_name(call.dtype), dtype_name(call.scale_dtype)
        variant = Variant(call.layout, *dtypes, call.group_size, call.indexed, call.arch >= 90)
        return variant, partial(cls, variant)

    def _launch(self, weight: Tensor, qweight: Tensor, scales: Tensor, *others: Tensor | None) -> None:
        height, width = (size // 8 for size in weight.shape)
        self.kernel.on(weight)(weight, qweight, scales, *others, height, width, len(scales))


class PackKernel(_Int4Kernel, QuantizeInt4FwdInterface):
    """To codes."""

    def forward(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        variant, (outputs, inputs) = self._variant, weight.shape
        words = (inputs // 8, outputs) if variant.layout == "gptq" else (inputs, outputs // 8)
        groups = inputs // variant.group_size
        qweight, qzeros = (
            weight.new_empty(shape, dtype=torch.int32) for shape in (words, (groups, outputs // 8))
        )
        scales = weight.new_empty((groups, outputs), dtype=getattr(torch, variant.scale_dtype))
        self._launch(weight, qweight, scales, qzeros, None)
        return qweight, scales, qzeros


class UnpackKernel(_Int4Kernel, DequantizeInt4FwdInterface):
    """From codes."""

    def forward(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, g_idx: Tensor | None) -> Tensor:
        weight = scales.new_empty((scales.shape[1], qweight.numel() * 8 // scales.shape[1]))
        self._launch(weight, qweight, scales, qzeros, g_idx)
        return weight


class _Tensors(NamedTuple):
    """Each as vectors. ``height`` and ``width`` count the eights of a weight's rows and columns."""

    weight: Any
    words: Any
    scales: Any
    zeros: Any
    g_idx: Any
    height: Any
    width: Any
    groups: Any


@program(EXPLICIT_PASSES, by_address=True)
def int4(variant: Variant) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        weight: T.ptr, qweight: T.ptr, scales: T.ptr, qzeros: T.ptr, g_idx: T.ptr,
        height: T.int32, width: T.int32, groups: T.int32,
    ):
        tensors = _Tensors(
            vectors_at(weight, 8, variant.dtype),
            vectors_at(qweight, 4 if variant.layout == "gptq" else 1, "uint32"),
            vectors_at(scales, 8, variant.scale_dtype),
            vectors_at(qzeros, 1, "uint32"),
            vectors_at(g_idx, 4, "int32"),
            height, width, groups,
        )
        _schedule(variant, tensors)
    # fmt: on

    return main


@macro
def _schedule(variant: Variant, t: _Tensors) -> None:
    across = T.ceildiv(t.width, _LANES)
    blocks = across * T.ceildiv(t.height, _BANDS)
    with T.Kernel(blocks, threads=_LANES * _BANDS, name="four_bits", prelude=codes.PRELUDE) as block:
        thread, down = T.get_thread_binding(), pin(T.truncdiv(block, across))
        side = _INDEXED_LANES if variant.indexed else _LANES
        wanted = (
            pin(down * _BANDS + thread // side % _BANDS),
            pin((block - down * across) * _LANES + thread // (side * _BANDS) * side + thread % side),
        )
        band, column = pin(T.min(wanted[0], t.height - 1)), pin(T.min(wanted[1], t.width - 1))
        inside = T.And(wanted[0] < t.height, wanted[1] < t.width)
        wait_for_previous(variant.overlap)
        if variant.group_size:
            _pack(variant, t, (band, column), wanted, inside)
        elif inside:
            _unpack(variant, t, band, column)


def _at(row: Any, length: Any, column: Any) -> Any:
    return pin(T.cast(row, "int64") * length + column)


def _word_at(variant: Variant, t: _Tensors, band: Any, column: Any, number: int) -> Any:
    """Return the place in ``t.words`` of the vector that starts with this thread's word ``number``."""
    if variant.layout == "gptq":
        return _at(column, 2 * t.height, 2 * band + number // 4)
    return _at(8 * column + number, t.height, band)


def _nibble_of(variant: Variant, row: int, column: int) -> tuple[int, int]:
    """Return the word that has a code of the thread's eight by eight, and the code's shift in it."""
    word, along = (row, column) if variant.layout == "gptq" else (column, row)
    return word, 4 * NIBBLES[variant.layout][along]


def _whole(value: Any, least: Any, most: Any) -> Any:
    """Return the nearest integer in a range, as bits that end in it. NaN gives the least."""
    return T.reinterpret(
        cuda("__fadd_rn", cuda("fminf", cuda("fmaxf", value, least), most), _ROUNDER), "uint32"
    )


def _code_row(variant: Variant, values: list[Any]) -> tuple[Any, Any, list[Any]]:
    """Return the scale and stored zero point of a row's group, and the codes of this thread's values."""
    lanes, least = variant.group_size // 8, LEAST_ZERO[variant.layout]
    values = [pin(wide(value)) for value in values]
    high, low = (
        codes.across_lanes(reduce(larger, side, T.float32(0)), lanes)
        for side in (values, [-v for v in values])
    )
    low = pin(larger(low, high * (1 / 14))) if least else low
    scale = pin(
        T.cast(larger(cuda("__fadd_rn", high, low) * (1 / 15), T.float32(LEAST_STEP)), variant.scale_dtype)
    )
    by = codes.divisor_of(T.Select(wide(scale) < infinity(), wide(scale), not_a_number()))
    zero = pin(_whole(codes.quotient(low, by), least, 15) - _ROUNDER_BITS)
    below, offset = pin(-wide(zero)), pin(zero - T.uint32(_ROUNDER_BITS))
    return scale, zero - least, [_whole(codes.quotient(v, by), below, below + 15) + offset for v in values]


def _coded(variant: Variant, values: Any) -> tuple[list[Any], Any, list[Any]]:
    """Return the scales of eight rows, their word of zero points, and their words of codes."""
    scales, zeros, words = [], [], [T.uint32(0)] * 8
    for row in _EIGHT:
        scale, zero, own = _code_row(variant, [values[row, column] for column in _EIGHT])
        scales.append(scale)
        zeros.append(zero << 4 * NIBBLES[variant.layout][row])
        for column, code in enumerate(own):
            word, shift = _nibble_of(variant, row, column)
            words[word] = pin(words[word] + (pin(code) << shift))
    return scales, reduce(or_, zeros), words


@macro
def _pack(variant: Variant, t: _Tensors, place: Any, wanted: Any, inside: Any) -> None:
    band, column = place
    vector, lanes = int(t.words.shape[1]), variant.group_size // 8
    values = T.alloc_local((8, 8), variant.dtype)
    scales, words = T.alloc_local((8,), variant.scale_dtype), T.alloc_local((8,), "uint32")
    for row in _EIGHT:
        at = _at(8 * band + row, t.width, column)
        for v in T.vectorized(8):
            values[row, v] = t.weight[at, v]
    coded = _coded(variant, values)
    for i in _EIGHT:
        scales[i] = coded[0][i]
        words[i] = coded[2][i]
    if variant.layout == "awq":
        _store_across(t, words, wanted)
    if inside:
        for number in _EIGHT[::vector] if variant.layout == "gptq" else ():
            to = _word_at(variant, t, band, column, number)
            for v in T.vectorized(vector):
                t.words[to, v] = words[number + v]
        if column % lanes == 0:
            group = _at(column // lanes, t.height, band)
            t.zeros[group, 0] = coded[1]
            for v in T.vectorized(8):
                t.scales[group, v] = scales[v]


@macro
def _store_across(t: _Tensors, words: Any, wanted: Any) -> None:
    """AWQ's words lie along the bands. They change hands in shared memory, so that a store fills sectors."""
    turned, thread = T.alloc_shared((_LANES, 8 * _BANDS + 2), "uint32"), T.get_thread_binding()
    for number in _EIGHT:
        turned[thread % _LANES, number * _BANDS + thread // _LANES] = words[number]
    T.sync_threads()
    band = pin(wanted[0] - thread // _LANES + thread % _BANDS)
    for turn in _EIGHT:
        lane = 2 * turn + thread // 64
        column = pin(wanted[1] - thread % _LANES + lane)
        if T.And(band < t.height, column < t.width):
            t.words[_at(8 * column + thread // _BANDS % 8, t.height, band), 0] = turned[lane, thread % 64]


def _as_float(word: Any, shift: int) -> Any:
    """Return a nibble plus `_ROUNDER`, without a conversion."""
    return T.reinterpret(word >> shift & 15 | T.uint32(_ROUNDER_BITS), "float32")


@macro
def _unpack(variant: Variant, t: _Tensors, band: Any, column: Any) -> None:
    vector, sets = int(t.words.shape[1]), 8 if variant.indexed else 1
    words, zeros = T.alloc_local((8,), "uint32"), T.alloc_local((sets,), "uint32")
    scales, result = T.alloc_local((sets, 8), variant.dtype), T.alloc_local((8,), variant.dtype)
    for number in _EIGHT[::vector]:
        at = _word_at(variant, t, band, column, number)
        for v in T.vectorized(vector):
            words[number + v] = t.words[at, v]
    groups = T.alloc_local((8,), "int32")
    for half in (0, 1) if variant.indexed else ():
        for v in T.vectorized(4):
            groups[4 * half + v] = t.g_idx[2 * column + half, v]
    for own in _EIGHT[:sets]:
        if variant.indexed:
            group = _at(T.max(T.min(groups[own], t.groups - 1), 0), t.height, band)
        else:
            group = _at(T.truncdiv(column, T.truncdiv(t.width, t.groups)), t.height, band)
        zeros[own] = t.zeros[group, 0]
        for v in T.vectorized(8):
            scales[own, v] = t.scales[group, v]
    for row in _EIGHT:
        for i in _EIGHT:
            word, shift = _nibble_of(variant, row, i)
            zero = _as_float(zeros[i % sets], 4 * NIBBLES[variant.layout][row]) + LEAST_ZERO[variant.layout]
            steps = cuda("__fadd_rn", _as_float(words[word], shift), -zero)
            result[i] = T.cast(steps * wide(scales[i % sets, row]), variant.dtype)
        to = _at(8 * band + row, t.width, column)
        for v in T.vectorized(8):
            t.weight[to, v] = result[v]
