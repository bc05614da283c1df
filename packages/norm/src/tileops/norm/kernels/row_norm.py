"""RMS and layer norm: one read and one write of each row, which waits in registers for its sums.

Narrow rows share a block, and a block takes one turn, so many blocks an SM hide each other's barriers. The
variance is summed about the mean, in a second pass over the registers. A row past 32768 elements does not
fit there, and is read again from L2. A launch begins while the previous kernel ends.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from tileops.core import Kernel, program
from tileops.norm.kernels.call_spec import RowNormCall, RowNormFwdInterface
from tileops.norm.kernels.row_values import Variant, deviation, recentre, scaled, variant_of
from tileops.tiles import T, macro, pin, rows
from tileops.tiles.host import row_stride
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import wide
from tileops.tiles.rows import RowLayout


class RowNormKernel(Kernel, RowNormFwdInterface):
    """The schedule for rows of any width."""

    replayable = True

    def __init__(self, variant: Variant, layout: RowLayout, eps: float) -> None:
        self.init_config(layout)
        self.kernel = row_norm(variant, layout)
        self._eps = eps

    @classmethod
    def candidates(cls, call: RowNormCall) -> Sequence[RowLayout]:
        layouts = (
            rows.row_layout(call.width, call.dtype.itemsize, held_bytes=held, block=block)
            for held in (32, 16, 64, 128)
            for block in (128, 256)
        )
        return list(dict.fromkeys(layouts))

    @classmethod
    def entry_for(cls, call: RowNormCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        identity = variant_of(call), config or cls.candidates(call)[0], call.eps
        return identity, partial(cls, *identity)

    def forward(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        width = self.config.width
        y, summed = x.new_empty(x.shape), None if residual is None else x.new_empty(x.shape)
        count = x.numel() // width
        sharing = count if weight is None else x.numel() // weight.numel()
        strides = row_stride(x, width), row_stride(residual, width)
        self.kernel.on(x)(x, residual, weight, bias, y, summed, count, sharing, *strides, self._eps)
        return y, summed


@program(EXPLICIT_PASSES, by_address=True)
def row_norm(variant: Variant, layout: RowLayout) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        x: T.ptr,
        residual: T.ptr,
        weight: T.ptr,
        bias: T.ptr,
        y: T.ptr,
        summed: T.ptr,
        count: T.int32,
        sharing: T.int32,
        x_stride: T.int64,
        residual_stride: T.int64,
        eps: T.float32,
    ):
        _schedule(
            variant,
            layout,
            (
                rows.matrix(x, count, layout, variant.dtype, x_stride),
                rows.matrix(residual, count, layout, variant.dtype, residual_stride),
            ),
            (
                rows.matrix(weight, count, layout, variant.param_dtype),
                rows.matrix(bias, count, layout, variant.param_dtype),
            ),
            (rows.matrix(y, count, layout, variant.dtype), rows.matrix(summed, count, layout, variant.dtype)),
            sharing,
            eps,
        )

    return main


@macro
def _schedule(
    variant: Variant, layout: RowLayout, inputs: Any, params: Any, outputs: Any, sharing: Any, eps: Any
) -> None:
    form, count, resident = variant.form, inputs[0].shape[0], layout.segments == 1
    # Weights that are read before the sums arrive with the row. Many of them would crowd the registers.
    early = resident and layout.held <= 32
    with T.Kernel(
        T.ceildiv(count, layout.rows), threads=layout.threads * layout.rows, name="row_norm"
    ) as block:
        values, results = (T.alloc_local((layout.held,), variant.dtype) for _ in "vr")
        weights, biases = (T.alloc_local((layout.held,), variant.param_dtype) for _ in "wb")
        mean, square = (T.alloc_local((n,), "float32") for n in (1, 1 + variant.recentres))
        # Threads past the last row repeat it and store nothing, so that all of them reach each barrier.
        wanted = block * layout.rows + layout.row_in_block
        row = pin(T.min(wanted, count - 1))
        group = pin(T.if_then_else(row < sharing, 0, T.truncdiv(row, sharing)))
        if variant.overlap and block == 0:
            _prefetch_params(variant, layout, params)
        wait_for_previous(variant.overlap)
        if early:
            _load_params(variant, layout, params, group, 0, weights, biases)
        if resident:
            _load_row(variant, layout, inputs, row, 0, values)
        mean[0] = 0
        T.clear(square)
        if form.centered:
            for segment in T.serial(layout.segments):
                if not resident:
                    _load_row(variant, layout, inputs, row, segment, values)
                for i in T.unroll(layout.held):
                    mean[0] += wide(values[i])
            rows.all_reduce(mean, layout.threads, layout.rows)
            mean[0] = mean[0] / layout.width
        centre = mean[0] if form.centered else None
        for segment in T.serial(layout.segments):
            if not resident:
                _load_row(variant, layout, inputs, row, segment, values)
            for i in T.unroll(layout.held):
                term = deviation(layout, segment, values, i, centre)
                square[0] += term * term
                if variant.recentres:
                    square[1] += term
        rows.all_reduce(square, layout.threads, layout.rows)
        if variant.recentres:
            recentre(mean, square, square[1], layout.width)
        middle = mean[0] if form.centered else None
        scale = pin(T.rsqrt(square[0] * (1 / layout.width) + eps))
        if wanted < count:
            for segment in T.serial(layout.segments):
                if not early:
                    _load_params(variant, layout, params, group, segment, weights, biases)
                if not resident:
                    _load_row(variant, layout, inputs, row, segment, values)
                if form.addend:
                    rows.store(layout, values, outputs[1], row, segment)
                for i in T.unroll(layout.held):
                    result = scaled(form, deviation(layout, segment, values, i, middle) * scale, weights, i)
                    results[i] = T.cast(result + wide(biases[i]) if form.bias else result, variant.dtype)
                rows.store(layout, results, outputs[0], row, segment)


@macro
def _load_row(variant: Variant, layout: RowLayout, inputs: Any, row: Any, segment: Any, values: Any) -> None:
    rows.load(layout, inputs[0], row, segment, values)
    if variant.form.addend:
        residual = T.alloc_local((layout.held,), variant.dtype)
        rows.load(layout, inputs[1], row, segment, residual)
        for i in T.unroll(layout.held):
            values[i] = T.cast(wide(values[i]) + wide(residual[i]), variant.dtype)


@macro
def _load_params(
    variant: Variant, layout: RowLayout, params: Any, group: Any, segment: Any, weights: Any, biases: Any
) -> None:
    if variant.form.weight:
        rows.load(layout, params[0], group, segment, weights)
    if variant.form.bias:
        rows.load(layout, params[1], group, segment, biases)


@macro
def _prefetch_params(variant: Variant, layout: RowLayout, params: Any) -> None:
    if variant.form.weight:
        rows.prefetch(layout, params[0], 0)
    if variant.form.bias:
        rows.prefetch(layout, params[1], 0)
