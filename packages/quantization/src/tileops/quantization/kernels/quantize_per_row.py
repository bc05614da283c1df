"""Quantization with a scale for each row or each group of 128, alone or fused with the op before it.

A row stays in registers while its amax is reduced. A row too long for that is taken in segments, and each
pass loads them again from L2. A group lies in neighbouring lanes of a warp, so its amax takes only shuffles.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.quantization.kernels import scaling
from tileops.quantization.kernels.call_spec import (
    GROUP,
    FusedQuantizeFwdInterface,
    QuantizeFwdInterface,
    ScaledCall,
)
from tileops.tiles import Buffer, Expr, T, macro, pin, rows
from tileops.tiles.activations import activate
from tileops.tiles.host import REGISTERS_PER_SM, dtype_name, row_stride
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import Precise, larger, upcast
from tileops.tiles.reduce import MAX_OR_NAN, SUM, cta_reduce, cta_reduce_array, warp_reduce
from tileops.tiles.rows import RowLayout

_SPARE_REGISTERS = 24  # What a thread needs beside its part of the row.


class PerRowVariant(NamedTuple):
    """What a program is compiled for. ``source`` is that of `ScaledCall`."""

    dtype: str
    quant_dtype: str
    source: str
    per_group: bool
    pdl: bool

    @property
    def has_norm(self) -> bool:
        return self.source in ("norm", "add_norm")

    @property
    def weight_dtype(self) -> str:
        return "float32" if self.source == "smooth" else self.dtype


class _PerRowKernel(Kernel):
    replayable = True

    def __init__(self, variant: PerRowVariant, config: RowLayout) -> None:
        self.init_config(config)
        self.kernel = quantize_per_row(variant, config)
        self._variant = variant

    @classmethod
    def refusal(cls, call: ScaledCall) -> str | None:
        return None if call.per in ("row", "group") else f"has no scale per {call.per}"

    @classmethod
    def candidates(cls, call: ScaledCall) -> Sequence[RowLayout]:
        # With two inputs, half as many elements have as many bytes in flight.
        thread_bytes = (64, 32, 16, 128) if call.source in ("plain", "norm") else (32, 64, 16)
        layouts = dict.fromkeys(
            rows.row_layout(call.width, call.dtype.itemsize, held_bytes=size, block=128)
            for size in thread_bytes
        )
        return [layout for layout in layouts if call.per == "row" or layout.threads * layout.vector >= GROUP]

    @classmethod
    def variant_for(cls, call: ScaledCall) -> PerRowVariant:
        return PerRowVariant(
            dtype=dtype_name(call.dtype),
            quant_dtype=dtype_name(call.code_dtype),
            source=call.source,
            per_group=call.per == "group",
            pdl=call.arch >= 90,
        )

    def _launch(
        self, x: Tensor, weight: Tensor | None, residual: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        variant = self._variant
        width = self.config.width
        leading = x.shape[:-1]
        q = x.new_empty((*leading, width), dtype=getattr(torch, variant.quant_dtype))
        scales = x.new_empty((*leading, width // GROUP if variant.per_group else 1), dtype=torch.float32)
        summed = None if residual is None else x.new_empty(x.shape)
        second = x[..., width:] if variant.source == "gate" else residual
        strides = row_stride(x, x.shape[-1]), row_stride(second, width)
        self.kernel.on(x)(x, second, weight, q, scales, summed, leading.numel(), *strides, eps)
        return q, scales, summed


class QuantizePerRowKernel(_PerRowKernel, QuantizeFwdInterface):
    """The schedule with nothing fused in."""

    tuning_name = "tileops.quantization.kernels.by_rows.RowsKernel"

    def forward(self, x: Tensor, fixed_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        q, scales, _ = self._launch(x, None, None, 0.0)
        return q, scales


class FusedQuantizePerRowKernel(_PerRowKernel, FusedQuantizeFwdInterface):
    """The schedule with an RMS norm, a SiLU gate or SmoothQuant's division fused in."""

    tuning_name = "tileops.quantization.kernels.by_rows.FusedRowsKernel"

    def forward(
        self, x: Tensor, weight: Tensor | None, residual: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        return self._launch(x, weight, residual, eps)


class _Tensors(NamedTuple):
    """``second`` is the residual, or the up half of a gate's rows."""

    x: Buffer
    second: Buffer
    weight: Buffer
    q: Buffer
    scales: Buffer
    summed: Buffer


@program(EXPLICIT_PASSES, by_address=True)
def quantize_per_row(variant: PerRowVariant, layout: RowLayout) -> Any:
    scales_per_row = layout.width // GROUP if variant.per_group else 1

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        x: T.ptr, second: T.ptr, weight: T.ptr, q: T.ptr, scales: T.ptr, summed: T.ptr,
        row_count: T.int32, x_stride: T.int64, second_stride: T.int64, eps: T.float32,
    ):
        tensors = _Tensors(
            rows.matrix(x, row_count, layout, variant.dtype, x_stride),
            rows.matrix(second, row_count, layout, variant.dtype, second_stride),
            rows.matrix(weight, row_count, layout, variant.weight_dtype),
            rows.matrix(q, row_count, layout, "uint8"),
            T.make_tensor(scales, (row_count, scales_per_row), "float32", (T.int64(scales_per_row), 1)),
            rows.matrix(summed, row_count, layout, variant.dtype),
        )
        _schedule(variant, layout, tensors, eps)
    # fmt: on

    return main


@macro
def _schedule(variant: PerRowVariant, layout: RowLayout, tensors: _Tensors, eps: Expr) -> None:
    quant_dtype = variant.quant_dtype
    vector = layout.vector
    in_registers = layout.segments == 1
    row_count = tensors.x.shape[0]
    threads = layout.threads * layout.rows
    registers = layout.held * (2 if variant.source == "smooth" else 1) + _SPARE_REGISTERS
    ctas = T.ceildiv(row_count, layout.rows)
    with T.Kernel(ctas, threads=threads, name="quantize_rows", prelude=scaling.PRELUDE) as cta:
        T.annotate_min_blocks_per_sm(max(1, REGISTERS_PER_SM // (threads * registers)))
        values = T.alloc_local((layout.held,), "float32")
        weights = T.alloc_local((layout.held,), variant.weight_dtype)
        quantized = T.alloc_local((layout.held,), "uint8")
        statistic = T.alloc_local((1,), "float32")  # The row's sum of squares, and then its amax.

        # Threads past the last row repeat it and store nothing, so that all of them reach each barrier.
        own_row = cta * layout.rows + layout.row_in_block
        in_bounds = own_row < row_count
        row = pin(T.min(own_row, row_count - 1))
        thread_in_row = T.get_thread_binding() % layout.threads
        wait_for_previous(variant.pdl)

        # Under a norm, a first pass sums the squares.
        statistic[0] = 0
        if variant.has_norm:
            for segment in T.serial(layout.segments):
                if in_registers:
                    rows.load(layout, tensors.weight, 0, segment, weights)
                _load_inputs(variant, layout, tensors, row, segment, values, store_sum=in_bounds)
                for i in T.unroll(layout.held):
                    statistic[0] += values[i] * values[i]
            cta_reduce_array(statistic, SUM, layout.threads, layout.rows)
        rstd = pin(T.rsqrt(statistic[0] * (1 / layout.width) + eps))
        compute_values = partial(_compute_values, variant, layout, tensors, row, values, weights, rstd)

        # With a scale for each row, another pass finds the amax.
        statistic[0] = 0
        if not variant.per_group:
            for segment in T.serial(layout.segments):
                compute_values(segment)
                amax = scaling.thread_amax([values[i] for i in tuple(range(layout.held))])
                statistic[0] = larger(statistic[0], amax)
            statistic[0] = cta_reduce(statistic[0], MAX_OR_NAN, layout.threads, layout.rows)
            if T.And(in_bounds, thread_in_row == 0):
                tensors.scales[row, 0] = scaling.scale_from_amax(statistic[0], quant_dtype)
        row_scale = scaling.prepare_scale(scaling.scale_from_amax(statistic[0], quant_dtype))

        # The last pass quantizes and stores.
        for segment in T.serial(layout.segments):
            if variant.per_group or not in_registers:
                compute_values(segment)
            for chunk in tuple(range(layout.chunks)):
                first = chunk * vector
                scale = _group_scale(values, first, vector, quant_dtype) if variant.per_group else row_scale
                for v in T.unroll(vector):
                    quantized[first + v] = scaling.quantize(values[first + v], scale, quant_dtype)
                if variant.per_group:
                    column = layout.column(segment, chunk)
                    starts_group = thread_in_row % (GROUP // vector) == 0
                    if T.And(T.And(in_bounds, column < layout.width), starts_group):
                        tensors.scales[row, column // GROUP] = scale.value
            if in_bounds:
                rows.store(layout, quantized, tensors.q, row, segment)


def _group_scale(values: Buffer, first: int, vector: int, quant_dtype: str) -> scaling.Scale:
    """Return the scale of the group that this thread's vector at ``first`` belongs to."""
    amax = scaling.thread_amax([values[first + v] for v in range(vector)])
    amax = warp_reduce(pin(amax), MAX_OR_NAN, GROUP // vector)
    return scaling.prepare_scale(scaling.scale_from_amax(amax, quant_dtype))


@macro
def _compute_values(
    variant: PerRowVariant,
    layout: RowLayout,
    tensors: _Tensors,
    row: Expr,
    values: Buffer,
    weights: Buffer,
    rstd: Expr,
    segment: Expr,
) -> None:
    """Leave in ``values`` what is to be quantized. A norm's first pass has loaded a row of one segment."""
    if layout.segments > 1 or not variant.has_norm:
        _load_inputs(variant, layout, tensors, row, segment, values)
    if variant.has_norm:
        if layout.segments > 1:
            rows.load(layout, tensors.weight, 0, segment, weights)
        for i in T.unroll(layout.held):
            # Padding is set to zero again, since the rstd of a row of zeros may be infinite.
            in_row = layout.holds(segment, i // layout.vector)
            values[i] = T.Select(in_row, values[i] * rstd * upcast(weights[i]), T.float32(0))
    if variant.source == "smooth":
        rows.load(layout, tensors.weight, 0, segment, weights)
        for i in T.unroll(layout.held):
            in_row = layout.holds(segment, i // layout.vector)  # Padding would be 0 / 0.
            values[i] = Precise().divide(values[i], T.Select(in_row, weights[i], T.float32(1)))


@macro
def _load_inputs(
    variant: PerRowVariant,
    layout: RowLayout,
    tensors: _Tensors,
    row: Expr,
    segment: Expr,
    values: Buffer,
    store_sum: Expr = False,
) -> None:
    """Load a segment into ``values``, with the residual added or the gate applied."""
    first = T.alloc_local((layout.held,), variant.dtype)
    second = T.alloc_local((layout.held,), variant.dtype)
    rows.load(layout, tensors.x, row, segment, first)
    if variant.source in ("gate", "add_norm"):
        rows.load(layout, tensors.second, row, segment, second)
    for i in T.unroll(layout.held):
        if variant.source == "add_norm":
            first[i] = T.cast(upcast(first[i]) + upcast(second[i]), variant.dtype)
        values[i] = upcast(first[i])
        if variant.source == "gate":
            values[i] = activate("silu", values[i]) * upcast(second[i])
    if variant.source == "add_norm":  # noqa: SIM102  (this one is decided while tracing)
        if store_sum:
            rows.store(layout, first, tensors.summed, row, segment)
