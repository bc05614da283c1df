"""The gradients of RMS and layer norm, in one read of the rows and one write.

CTAs are persistent. In each iteration a CTA recomputes the statistics of its rows from the registers, while
it prefetches the next rows into L2. A thread accumulates its columns' gradients of weight and bias in
registers, or for a row past 16384 elements in its CTA's row of the workspace. A second launch adds up the
CTAs' partial sums in a fixed order, so the result is deterministic.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.core.common_programs import column_sum
from tileops.norm.kernels.call_spec import RowForm, RowNormBwdCall, RowNormBwdInterface
from tileops.norm.kernels.mean_correction import correct_mean
from tileops.norm.kernels.row.common import RowNormVariant, deviation, weighted
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, rows
from tileops.tiles.host import REGISTERS_PER_SM, row_stride
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.maths import upcast
from tileops.tiles.reduce import SUM, cta_reduce_array
from tileops.tiles.rows import RowLayout

_MAX_WORKSPACE_BYTES = 24 * 2**20
# A rough count of a thread's registers: a fixed part, and a part for each element that it holds.
_BASE_REGISTERS = 32
_REGISTERS_PER_ELEMENT = 4
_REGISTERS_PER_ELEMENT_WITH_BIAS = 6


@dataclass(frozen=True)
class RowNormBwdConfig:
    """The layout of the rows, and the most CTAs to launch."""

    layout: RowLayout
    ctas: int


class RowNormBwdKernel(Kernel, RowNormBwdInterface):
    """The kernel for rows of any width."""

    tuning_name = "tileops.norm.kernels.row_norm_bwd.RowNormBwdKernel"
    replayable = True

    def __init__(
        self, variant: RowNormVariant, needs_weight: bool, config: RowNormBwdConfig, eps: float
    ) -> None:
        self.init_config(config)
        self.kernel = row_norm_bwd(variant, needs_weight, config.layout)
        self._sum = column_sum(variant.param_dtype, variant.pdl)
        self._needs = needs_weight, variant.form.bias
        self._param_dtype: torch.dtype = getattr(torch, variant.param_dtype)
        self._eps = eps

    @classmethod
    def candidates(cls, call: RowNormBwdCall) -> Sequence[RowNormBwdConfig]:
        max_ctas = max(1, _MAX_WORKSPACE_BYTES // (8 * call.width))  # Each has two float32 rows.
        per_element = _REGISTERS_PER_ELEMENT_WITH_BIAS if call.form.bias else _REGISTERS_PER_ELEMENT
        configs = []
        for held_bytes in (32, 16, 64):
            layout = rows.row_layout(call.width, call.dtype.itemsize, held_bytes=held_bytes, most_held=32)
            registers = (_BASE_REGISTERS + layout.held * per_element) * layout.threads * layout.rows
            occupancy = max(1, REGISTERS_PER_SM // registers)
            for ctas_per_sm in (occupancy, max(1, occupancy - 1), occupancy + 1):
                configs.append(RowNormBwdConfig(layout, min(ctas_per_sm * call.sm_count, max_ctas)))
        return list(dict.fromkeys(configs))

    @classmethod
    def variant_for(cls, call: RowNormBwdCall) -> RowNormVariant:
        return RowNormVariant.of(call)

    def forward(
        self, grad_y: Tensor, grad_sum: Tensor | None, x: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        width = self.config.layout.width
        count = x.numel() // width
        ctas = min(self.config.ctas, ceil_div(count, self.config.layout.rows))
        grad_x = x.new_empty(x.shape)
        partials = [x.new_empty((ctas, width), dtype=torch.float32) if need else None for need in self._needs]
        grads = [x.new_empty(width, dtype=self._param_dtype) if need else None for need in self._needs]
        if count:
            strides = (row_stride(tensor, width) for tensor in (grad_y, grad_sum, x))
            self.kernel.on(x)(
                grad_y, grad_sum, x, weight, grad_x, *partials, count, *strides, ctas, self._eps
            )
        to_sum = [(sums, grad) for sums, grad in zip(partials, grads, strict=True) if grad is not None]
        if to_sum:
            self._sum.on(x)(*to_sum[0], *to_sum[-1], len(to_sum), ctas, width)
        return grad_x, grads[0], grads[1]


@dataclass(frozen=True)
class _Params:
    variant: RowNormVariant
    layout: RowLayout
    needs_weight: bool
    grad_y: Buffer
    grad_sum: Buffer
    x: Buffer
    weight: Buffer
    grad_x: Buffer
    weight_partials: Buffer
    bias_partials: Buffer


@program(EXPLICIT_PASSES, by_address=True)
def row_norm_bwd(variant: RowNormVariant, needs_weight: bool, layout: RowLayout) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        grad_y: T.ptr, grad_sum: T.ptr, x: T.ptr, weight: T.ptr,
        grad_x: T.ptr, weight_partials: T.ptr, bias_partials: T.ptr,
        count: T.int32, grad_y_stride: T.int64, grad_sum_stride: T.int64, x_stride: T.int64,
        ctas: T.int32, eps: T.float32,
    ):
        params = _Params(
            variant,
            layout,
            needs_weight,
            grad_y=rows.matrix(grad_y, count, layout, variant.dtype, grad_y_stride),
            grad_sum=rows.matrix(grad_sum, count, layout, variant.dtype, grad_sum_stride),
            x=rows.matrix(x, count, layout, variant.dtype, x_stride),
            weight=rows.matrix(weight, 1, layout, variant.param_dtype),
            grad_x=rows.matrix(grad_x, count, layout, variant.dtype),
            weight_partials=rows.matrix(weight_partials, ctas, layout, "float32"),
            bias_partials=rows.matrix(bias_partials, ctas, layout, "float32"),
        )
        _kernel(params, count, ctas, eps)
    # fmt: on

    return main


@program(EXPLICIT_PASSES, by_address=True)
def row_norm_bwd_by_sample(variant: RowNormVariant, layout: RowLayout) -> Any:
    """Each of the ``samples`` has ``count`` rows, ``ctas`` CTAs, and its own row of weights."""

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        grad_y: T.ptr, x: T.ptr, weight: T.ptr, grad_x: T.ptr, weight_partials: T.ptr, bias_partials: T.ptr,
        samples: T.int32, count: T.int32, grad_y_stride: T.int64, x_stride: T.int64,
        ctas: T.int32, eps: T.float32,
    ):
        params = _Params(
            variant,
            layout,
            needs_weight=True,
            grad_y=rows.matrix(grad_y, samples * count, layout, variant.dtype, grad_y_stride),
            grad_sum=None,
            x=rows.matrix(x, samples * count, layout, variant.dtype, x_stride),
            weight=rows.matrix(weight, samples, layout, variant.param_dtype),
            grad_x=rows.matrix(grad_x, samples * count, layout, variant.dtype),
            weight_partials=rows.matrix(weight_partials, ctas * samples, layout, "float32"),
            bias_partials=rows.matrix(bias_partials, ctas * samples, layout, "float32"),
        )
        _kernel(params, count, ctas, eps, samples)
    # fmt: on

    return main


@dataclass(frozen=True)
class _Share:
    """A CTA's ``sample``, and its ``rank`` among those of that sample."""

    sample: Expr
    rank: Expr

    @classmethod
    def of(cls, block: Expr, samples: Expr | None) -> "_Share":
        if samples is None:
            return cls(0, block)
        return cls(pin(T.truncmod(block, samples)), pin(T.truncdiv(block, samples)))


@macro
def _kernel(p: _Params, count: Expr, ctas: Expr, eps: Expr, samples: Expr | None = None) -> None:
    """The gradient of ``x`` is ``(g - mean(g) - x_hat * projection) * rstd``. RMS norm has no ``mean(g)``.

    ``x_hat`` is the normalised row, ``g`` is ``grad_y`` times the weight, and ``projection`` is
    ``mean(g * x_hat)``.
    """
    variant = p.variant
    form = variant.form
    layout = p.layout
    in_registers = layout.segments == 1
    with T.Kernel(
        ctas if samples is None else ctas * samples, threads=layout.threads * layout.rows, name="row_norm_bwd"
    ) as block:
        share = _Share.of(block, samples)
        x, grad_y, grad_sum, grad_x = [T.alloc_local((layout.held,), variant.dtype) for _ in range(4)]
        weights = T.alloc_local((layout.held,), variant.param_dtype)
        grad_weight = T.alloc_local((layout.held,), "float32")
        grad_bias = T.alloc_local((layout.held,), "float32")
        accumulators = _needed_accumulators(p, grad_weight, grad_bias)
        g = partial(_weighted_gradient, form, grad_y, weights)
        means = T.alloc_local((2,), "float32")  # Of x and of g.
        # The sums of the deviation's square, of its product with g, and to correct the mean of itself.
        moments = T.alloc_local((3 if variant.corrects_mean else 2,), "float32")

        # Prologue.
        if variant.pdl:
            T.pdl_sync()  # Wait for the stream's previous kernel.
        if in_registers and form.weight:
            rows.load(layout, p.weight, share.sample, 0, weights)
        for accumulator, _partials in accumulators:
            T.clear(accumulator)

        for iteration in T.serial(pin(T.ceildiv(T.ceildiv(count, layout.rows) - share.rank, ctas))):
            # Load this iteration's row, and prefetch the next.
            # Threads past the last row repeat it and store nothing, so that all of them reach each barrier.
            unclamped_row = pin((iteration * ctas + share.rank) * layout.rows + layout.row_in_block)
            row = pin(share.sample * count + T.min(unclamped_row, count - 1))
            if in_registers:
                _load(p, share, row, 0, x, grad_y, None)
                if form.addend:
                    rows.load(layout, p.grad_sum, row, 0, grad_sum)
                if count - unclamped_row > ctas * layout.rows:
                    _prefetch(p, share.sample * count + unclamped_row + ctas * layout.rows)
            T.clear(means)
            T.clear(moments)

            # First pass, for layer norm: the means.
            if form.centered:
                for segment in T.serial(layout.segments):
                    if not in_registers:
                        _load(p, share, row, segment, x, grad_y, weights)
                    for i in T.unroll(layout.held):
                        means[0] += upcast(x[i])
                        means[1] += g(i)
                cta_reduce_array(means, SUM, layout.threads, layout.rows, iteration)
                for i in T.unroll(2):
                    means[i] = means[i] / layout.width

            # Second pass: the moments about the mean.
            first_mean = means[0] if form.centered else None
            for segment in T.serial(layout.segments):
                if not in_registers:
                    _load(p, share, row, segment, x, grad_y, weights)
                for i in T.unroll(layout.held):
                    centered = deviation(layout, segment, x, i, first_mean)
                    moments[0] += centered * centered
                    moments[1] += centered * g(i)
                    if variant.corrects_mean:
                        moments[2] += centered
            cta_reduce_array(moments, SUM, layout.threads, layout.rows, iteration)
            if variant.corrects_mean:
                change = correct_mean(means, moments, moments[2], layout.width)
                moments[1] -= change * means[1] * layout.width
            final_mean = means[0] if form.centered else None
            rstd = pin(T.rsqrt(moments[0] * (1 / layout.width) + eps))
            projection = pin(moments[1] * rstd * (1 / layout.width))

            # Third pass: store the gradient of x, and accumulate those of weight and bias.
            if unclamped_row < count:
                for segment in T.serial(layout.segments):
                    if not in_registers:
                        _load(p, share, row, segment, x, grad_y, weights)
                        if form.addend:
                            rows.load(layout, p.grad_sum, row, segment, grad_sum)
                        for accumulator, partials in accumulators:
                            if iteration == 0:
                                T.clear(accumulator)
                            else:
                                rows.load(layout, partials, block, segment, accumulator)
                    for i in T.unroll(layout.held):
                        x_hat = deviation(layout, segment, x, i, final_mean) * rstd
                        grad = (g(i) - means[1] - x_hat * projection) * rstd
                        grad_x[i] = T.cast(grad + upcast(grad_sum[i]) if form.addend else grad, variant.dtype)
                        if p.needs_weight:
                            _add(grad_weight, i, upcast(grad_y[i]) * x_hat)
                        if form.bias:
                            _add(grad_bias, i, upcast(grad_y[i]))
                    rows.store(layout, grad_x, p.grad_x, row, segment)
                    if not in_registers:
                        for accumulator, partials in accumulators:
                            rows.store(layout, accumulator, partials, block, segment)

        # Epilogue: let `column_sum` start, and store this CTA's partial sums for it.
        if variant.pdl:
            T.pdl_trigger()
        if in_registers:
            for accumulator, partials in accumulators:
                store_partials(layout, accumulator, partials, block)


def _weighted_gradient(form: RowForm, grad_y: Buffer, weights: Buffer, i: Expr) -> Expr:
    return weighted(form, upcast(grad_y[i]), weights, i)


def _needed_accumulators(p: _Params, grad_weight: Buffer, grad_bias: Buffer) -> list[tuple[Buffer, Buffer]]:
    """Return the accumulator of each gradient that the call needs, with the workspace that it goes to."""
    needed = []
    if p.needs_weight:
        needed.append((grad_weight, p.weight_partials))
    if p.variant.form.bias:
        needed.append((grad_bias, p.bias_partials))
    return needed


@macro
def _add(accumulator: Buffer, i: Expr, term: Expr) -> None:
    accumulator[i] += term


@macro
def _load(
    p: _Params, share: _Share, row: Expr, segment: Expr, x: Buffer, grad_y: Buffer, weights: Buffer | None
) -> None:
    rows.load(p.layout, p.x, row, segment, x)
    rows.load(p.layout, p.grad_y, row, segment, grad_y)
    if weights is not None and p.variant.form.weight:
        rows.load(p.layout, p.weight, share.sample, segment, weights)


def _prefetch(p: _Params, row: Expr) -> None:
    rows.prefetch(p.layout, p.x, row)
    rows.prefetch(p.layout, p.grad_y, row)
    if p.variant.form.addend:
        rows.prefetch(p.layout, p.grad_sum, row)


@macro
def store_partials(layout: RowLayout, accumulator: Buffer, partials: Buffer, block: Expr) -> None:
    """Store the CTA's partial sums, after adding up those of the rows that share the CTA."""
    if layout.rows == 1:
        rows.store(layout, accumulator, partials, block, 0)
    else:
        shared = T.alloc_shared((layout.rows, layout.width), "float32")
        total = T.alloc_local((1,), "float32")
        threads = layout.threads * layout.rows
        rows.store(layout, accumulator, shared, layout.row_in_block, 0)
        T.sync_threads()  # Wait for the threads of every row.
        for iteration in T.serial(ceil_div(layout.width, threads)):
            column = iteration * threads + T.get_thread_binding()
            if column < layout.width:
                total[0] = 0
                for row in T.serial(layout.rows):
                    total[0] += shared[row, column]
                partials[block, column] = total[0]
        T.sync_threads()  # Wait for the readers, before the other gradient can reuse the shared memory.
