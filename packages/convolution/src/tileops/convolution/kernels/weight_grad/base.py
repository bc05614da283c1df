"""What the GEMMs for the weight's gradient share. M is a group's channels, N taps by channels, K the pixels.

The result is small and K is long, so K is cut into slices until the SMs are full. Each slice writes float32
partial sums. A second kernel adds them in a fixed order, and writes the weight's layout.
"""

from abc import abstractmethod
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.convolution.kernels.call_spec import ConvCall, ConvWeightBwdInterface, Padding
from tileops.convolution.kernels.common.geometry import Windows, unravel
from tileops.convolution.kernels.common.kernel import ConvKernel
from tileops.convolution.kernels.common.pack import pack_image, vector_of
from tileops.core import program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, wgmma
from tileops.tiles.arguments import Int32, Int64, Pointer, flatten, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import Divisor

_MIN_SLICE_STEPS = 4
_THREADS = 256
_UNROLL = 8


class WeightGradVariant(NamedTuple):
    """What a program is compiled for."""

    dtype: str
    windows: Windows
    pdl: bool

    @classmethod
    def of(cls, call: ConvCall) -> "WeightGradVariant":
        return cls(dtype_name(call.dtype), call.windows, call.arch >= 90)

    @property
    def taps(self) -> int:
        return prod(window.size for window in self.windows)


class Operands(NamedTuple):
    """The packed images, with a group's vectors of channels in each. ``rows`` is without padding."""

    grad: Pointer
    source: Pointer
    grad_vectors: Int32
    source_vectors: Divisor
    groups: Divisor
    rows: Int32


class Slices(NamedTuple):
    """The partial sums, ``[splits, groups * rows, columns]``, and the tiles that cover a group's."""

    partials: Pointer
    splits: Int32
    k_steps: Int32
    columns: Int32
    m_tiles: Divisor
    n_tiles: Divisor

    def ctas(self, operands: Operands) -> Expr:
        return self.splits * operands.groups.value * self.m_tiles.value * self.n_tiles.value

    def locate(self, operands: Operands, cta: Expr) -> list[Expr]:
        """Return a CTA's slice, group, and tile along M and N. Those of one slice run together."""
        return unravel(cta, (operands.groups, self.m_tiles, self.n_tiles))

    def steps_of(self, number: Expr) -> Expr:
        """Return how many K steps a slice has. It takes every ``splits``-th, from its own number on."""
        return pin(ceil_div(self.k_steps - number, self.splits))


class SlicedKernel(ConvKernel, ConvWeightBwdInterface):
    """A kernel that reads packed operands, and writes `Slices`."""

    @classmethod
    def variant_for(cls, call: ConvCall) -> WeightGradVariant:
        return WeightGradVariant.of(call)

    def forward(self, grad: Tensor, source: Tensor, padding: Padding) -> Tensor:
        groups = self.groups
        vector = vector_of(grad.dtype)
        rows = grad.shape[1] // groups
        channels = source.shape[1] // groups
        operands = Operands(
            grad=pack_image(grad, groups),
            source=pack_image(source, groups),
            grad_vectors=ceil_div(rows, vector),
            source_vectors=Divisor.of(ceil_div(channels, vector)),
            groups=Divisor.of(groups),
            rows=rows,
        )
        slices = self.launch(operands, grad, source, padding)
        result = grad.new_empty(groups * rows, channels, *(window.size for window in self.variant.windows))
        taps = self.variant.taps
        sums = _SumArguments(
            slices.partials,
            result,
            slices.splits,
            size=groups * rows * slices.columns,
            channels=channels,
            taps=Divisor.of(taps),
            padded=Divisor.of(slices.columns // taps),
        )
        conv_sum_slices(self.variant.dtype, self.variant.pdl).on(grad)(*flatten(sums))
        return result

    def make_slices(
        self, operands: Operands, columns: int, k_steps: int, tile: tuple[int, int], ctas_per_sm: int
    ) -> Slices:
        """Allocate as many slices as run at once."""
        m_tiles = ceil_div(operands.rows, tile[0])
        n_tiles = ceil_div(columns, tile[1])
        at_once = ctas_per_sm * self.sm_count // (self.groups * m_tiles * n_tiles)
        splits = max(1, min(at_once, k_steps // _MIN_SLICE_STEPS))
        partials = operands.grad.new_empty(splits, self.groups * operands.rows, columns, dtype=torch.float32)
        return Slices(partials, splits, k_steps, columns, Divisor.of(m_tiles), Divisor.of(n_tiles))

    @abstractmethod
    def launch(self, operands: Operands, grad: Tensor, source: Tensor, padding: Padding) -> Slices:
        """Run the GEMM. ``grad`` and ``source`` give the sizes."""


@macro
def store_partials(
    operands: Operands,
    slices: Slices,
    pairs: Buffer,
    acc: Buffer,
    warp: Expr,
    start: tuple[Expr, Expr, Expr, Expr],
    width: Expr,
) -> None:
    """Store a tile of ``width`` columns, whose ``start`` is a slice, a group, a row and a column.

    ``pairs`` is the partial sums as vectors of two.
    """
    number, group, first_row, first_column = start
    columns = pin(T.min(slices.columns - first_column, width))
    first = pin((number * operands.groups.value + group) * operands.rows + first_row)
    for pair in T.unroll(acc.shape[0] // 2):
        row, column = wgmma.accumulator_coords(2 * pair, warp)
        at = pin(T.cast(first + row, "int64") * (slices.columns >> 1) + ((first_column + column) >> 1))
        if T.And(first_row + row < operands.rows, column < columns):
            for v in T.vectorized(2):
                pairs[at, v] = acc[2 * pair + v]


class _SumArguments(NamedTuple):
    partials: Pointer
    result: Pointer
    splits: Int32
    size: Int64
    channels: Int32
    taps: Divisor
    padded: Divisor


@program(EXPLICIT_PASSES, by_address=True)
def conv_sum_slices(dtype: str, pdl: bool) -> Any:
    return prim_func(_SumArguments, lambda args: _sum_slices(args, dtype, pdl))


@macro
def _sum_slices(args: _SumArguments, dtype: str, pdl: bool) -> None:
    partials = vectors_at(args.partials, 1, "float32")
    result = vectors_at(args.result, 1, dtype)
    with T.Kernel(
        T.cast(ceil_div(args.size, _THREADS), "int32"), threads=_THREADS, name="conv_sum_slices"
    ) as cta:
        loaded = T.alloc_local((_UNROLL,), "float32")
        total = T.alloc_local((1,), "float32")
        index = pin(cta * _THREADS + T.get_thread_binding())
        row, tap, channel = unravel(index, (args.taps, args.padded))
        total[0] = 0
        wait_for_previous(pdl)  # Wait for the partial sums.
        if T.And(index < args.size, channel < args.channels):
            for first in T.serial(ceil_div(args.splits, _UNROLL)):
                for i in T.unroll(_UNROLL):
                    number = first * _UNROLL + i
                    at = T.cast(number, "int64") * args.size + index
                    loaded[i] = T.if_then_else(number < args.splits, partials[at, 0], T.float32(0))
                total[0] += sum([loaded[i] for i in tuple(range(_UNROLL))])
            result[(row * args.channels + channel) * args.taps.value + tap, 0] = T.cast(total[0], dtype)
