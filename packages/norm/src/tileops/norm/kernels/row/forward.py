"""RMS and layer norm: one read and one write of each row, which stays in registers between them.

Narrow rows share a CTA, and a CTA is not persistent, so the many CTAs of an SM hide each other's barriers.
The variance is summed about the mean, in a second pass over the registers. A row past 32768 elements does not
fit there, and is read again from L2 for each pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tileops.core import Kernel, program
from tileops.norm.kernels.call_spec import RowNormCall, RowNormFwdInterface
from tileops.norm.kernels.mean_correction import correct_mean
from tileops.norm.kernels.row.common import RowNormVariant, deviation, weighted
from tileops.tiles import Buffer, Expr, T, macro, pin, rows
from tileops.tiles.host import row_stride
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import upcast
from tileops.tiles.reduce import SUM, cta_reduce_array
from tileops.tiles.rows import RowLayout

# Weights that are loaded before the reductions arrive with the row. More than this would crowd the registers.
_MAX_EARLY_WEIGHTS = 32


class RowNormKernel(Kernel, RowNormFwdInterface):
    """The kernel for rows of any width."""

    tuning_name = "tileops.norm.kernels.row_norm.RowNormKernel"
    replayable = True

    def __init__(self, variant: RowNormVariant, config: RowLayout, eps: float) -> None:
        self.init_config(config)
        self.kernel = row_norm(variant, config)
        self._eps = eps

    @classmethod
    def candidates(cls, call: RowNormCall) -> Sequence[RowLayout]:
        layouts = (
            rows.row_layout(call.width, call.dtype.itemsize, held_bytes=held_bytes, block=threads)
            for held_bytes in (32, 16, 64, 128)
            for threads in (128, 256)
        )
        return list(dict.fromkeys(layouts))

    @classmethod
    def variant_for(cls, call: RowNormCall) -> RowNormVariant:
        return RowNormVariant.of(call)

    def forward(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        width = self.config.width
        y = x.new_empty(x.shape)
        summed = None if residual is None else x.new_empty(x.shape)
        count = x.numel() // width
        rows_per_weight = count if weight is None else x.numel() // weight.numel()
        strides = row_stride(x, width), row_stride(residual, width)
        self.kernel.on(x)(x, residual, weight, bias, y, summed, count, rows_per_weight, *strides, self._eps)
        return y, summed


@dataclass(frozen=True)
class _Params:
    variant: RowNormVariant
    layout: RowLayout
    x: Buffer
    residual: Buffer
    weight: Buffer
    bias: Buffer
    y: Buffer
    summed: Buffer


@program(EXPLICIT_PASSES, by_address=True)
def row_norm(variant: RowNormVariant, layout: RowLayout) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        x: T.ptr, residual: T.ptr, weight: T.ptr, bias: T.ptr, y: T.ptr, summed: T.ptr,
        count: T.int32, rows_per_weight: T.int32, x_stride: T.int64, residual_stride: T.int64, eps: T.float32,
    ):
        params = _Params(
            variant,
            layout,
            x=rows.matrix(x, count, layout, variant.dtype, x_stride),
            residual=rows.matrix(residual, count, layout, variant.dtype, residual_stride),
            weight=rows.matrix(weight, count, layout, variant.param_dtype),
            bias=rows.matrix(bias, count, layout, variant.param_dtype),
            y=rows.matrix(y, count, layout, variant.dtype),
            summed=rows.matrix(summed, count, layout, variant.dtype),
        )
        _kernel(params, count, rows_per_weight, eps)
    # fmt: on

    return main


@macro
def _kernel(p: _Params, count: Expr, rows_per_weight: Expr, eps: Expr) -> None:
    variant = p.variant
    form = variant.form
    layout = p.layout
    in_registers = layout.segments == 1
    early_weights = in_registers and layout.held <= _MAX_EARLY_WEIGHTS
    grid = T.ceildiv(count, layout.rows)
    with T.Kernel(grid, threads=layout.threads * layout.rows, name="row_norm") as block:
        values = T.alloc_local((layout.held,), variant.dtype)
        results = T.alloc_local((layout.held,), variant.dtype)
        weights = T.alloc_local((layout.held,), variant.param_dtype)
        biases = T.alloc_local((layout.held,), variant.param_dtype)
        mean = T.alloc_local((1,), "float32")
        # The sum of the squared deviations, and to correct the mean that of the deviations.
        moments = T.alloc_local((2 if variant.corrects_mean else 1,), "float32")

        # Prologue: load the row.
        # Threads past the last row repeat it and store nothing, so that all of them reach each barrier.
        unclamped_row = block * layout.rows + layout.row_in_block
        row = pin(T.min(unclamped_row, count - 1))
        weight_row = pin(T.if_then_else(row < rows_per_weight, 0, T.truncdiv(row, rows_per_weight)))
        if variant.pdl and block == 0:
            _prefetch_weights(p)
        wait_for_previous(variant.pdl)
        if early_weights:
            _load_weights(p, weight_row, 0, weights, biases)
        if in_registers:
            _load_row(p, row, 0, values)
        mean[0] = 0
        T.clear(moments)

        # First pass, for layer norm: the mean.
        if form.centered:
            for segment in T.serial(layout.segments):
                if not in_registers:
                    _load_row(p, row, segment, values)
                for i in T.unroll(layout.held):
                    mean[0] += upcast(values[i])
            cta_reduce_array(mean, SUM, layout.threads, layout.rows)
            mean[0] = mean[0] / layout.width

        # Second pass: the variance.
        first_mean = mean[0] if form.centered else None
        for segment in T.serial(layout.segments):
            if not in_registers:
                _load_row(p, row, segment, values)
            for i in T.unroll(layout.held):
                centered = deviation(layout, segment, values, i, first_mean)
                moments[0] += centered * centered
                if variant.corrects_mean:
                    moments[1] += centered
        cta_reduce_array(moments, SUM, layout.threads, layout.rows)
        if variant.corrects_mean:
            correct_mean(mean, moments, moments[1], layout.width)
        final_mean = mean[0] if form.centered else None
        rstd = pin(T.rsqrt(moments[0] * (1 / layout.width) + eps))

        # Epilogue: normalise, apply weight and bias, and store.
        if unclamped_row < count:
            for segment in T.serial(layout.segments):
                if not early_weights:
                    _load_weights(p, weight_row, segment, weights, biases)
                if not in_registers:
                    _load_row(p, row, segment, values)
                if form.addend:
                    rows.store(layout, values, p.summed, row, segment)
                for i in T.unroll(layout.held):
                    y = weighted(form, deviation(layout, segment, values, i, final_mean) * rstd, weights, i)
                    results[i] = T.cast(y + upcast(biases[i]) if form.bias else y, variant.dtype)
                rows.store(layout, results, p.y, row, segment)


@macro
def _load_row(p: _Params, row: Expr, segment: Expr, values: Buffer) -> None:
    """Load a segment of ``x``, and add the residual if there is one."""
    rows.load(p.layout, p.x, row, segment, values)
    if p.variant.form.addend:
        residual = T.alloc_local((p.layout.held,), p.variant.dtype)
        rows.load(p.layout, p.residual, row, segment, residual)
        for i in T.unroll(p.layout.held):
            values[i] = T.cast(upcast(values[i]) + upcast(residual[i]), p.variant.dtype)


@macro
def _load_weights(p: _Params, row: Expr, segment: Expr, weights: Buffer, biases: Buffer) -> None:
    if p.variant.form.weight:
        rows.load(p.layout, p.weight, row, segment, weights)
    if p.variant.form.bias:
        rows.load(p.layout, p.bias, row, segment, biases)


@macro
def _prefetch_weights(p: _Params) -> None:
    """Prefetch into L2, which is safe while the previous kernel still runs."""
    if p.variant.form.weight:
        rows.prefetch(p.layout, p.weight, 0)
    if p.variant.form.bias:
        rows.prefetch(p.layout, p.bias, 0)
