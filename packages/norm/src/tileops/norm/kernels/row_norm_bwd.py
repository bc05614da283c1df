"""The gradients of RMS and layer norm, in one read of the rows and one write.

Blocks are persistent. Each takes rows in turn, recomputes their statistics from the registers, and asks L2
for the next ones meanwhile. A thread keeps its columns' sums for the weight and the bias in registers, or
for a row past 16384 elements in its block's row of scratch. A second launch adds up the blocks' sums in a
fixed order, so the bits are the same every time.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.norm.kernels.call_spec import RowNormBwdCall, RowNormBwdInterface
from tileops.norm.kernels.column_sum import column_sum
from tileops.norm.kernels.row_values import Variant, deviation, recentre, scaled, variant_of
from tileops.tiles import T, macro, pin, rows
from tileops.tiles.host import row_stride
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.maths import wide
from tileops.tiles.rows import RowLayout

_MOST_SCRATCH = 24 * 2**20


@dataclass(frozen=True)
class RowBwdConfig:
    """The layout of the rows, and the most blocks to launch."""

    layout: RowLayout
    blocks: int


class RowNormBwdKernel(Kernel, RowNormBwdInterface):
    """The schedule for rows of any width."""

    replayable = True

    def __init__(self, variant: Variant, needs_weight: bool, config: RowBwdConfig, eps: float) -> None:
        self.init_config(config)
        self.kernel = row_norm_bwd(variant, needs_weight, config.layout)
        self._sum = column_sum(variant.param_dtype, variant.overlap)
        self._wanted = needs_weight, variant.form.bias
        self._param_dtype: torch.dtype = getattr(torch, variant.param_dtype)
        self._eps = eps

    @classmethod
    def candidates(cls, call: RowNormBwdCall) -> Sequence[RowBwdConfig]:
        configs = []
        for held in (32, 16, 64):
            layout = rows.row_layout(call.width, call.dtype.itemsize, held_bytes=held, most_held=32)
            # As many blocks as an SM's registers hold, by a rough count of what a thread needs.
            registers = 32 + layout.held * (4 + 2 * call.form.bias)
            resident = max(1, 65536 // (registers * layout.threads * layout.rows))
            for share in (resident, max(1, resident - 1), resident + 1):
                affordable = max(1, _MOST_SCRATCH // (8 * call.width))
                configs.append(RowBwdConfig(layout, min(share * call.sm_count, affordable)))
        return list(dict.fromkeys(configs))

    @classmethod
    def entry_for(cls, call: RowNormBwdCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        identity = variant_of(call), call.needs_weight, config or cls.candidates(call)[0], call.eps
        return identity, partial(cls, *identity)

    def forward(
        self, grad_y: Tensor, grad_sum: Tensor | None, x: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        width, grad_x = self.config.layout.width, x.new_empty(x.shape)
        count = x.numel() // width
        blocks = min(self.config.blocks, -(-count // self.config.layout.rows))
        partials = [x.new_empty((blocks, width), dtype=torch.float32) if w else None for w in self._wanted]
        totals = [x.new_empty(width, dtype=self._param_dtype) if w else None for w in self._wanted]
        if count:
            strides = (row_stride(tensor, width) for tensor in (grad_y, grad_sum, x))
            self.kernel.on(x)(
                grad_y, grad_sum, x, weight, grad_x, *partials, count, *strides, blocks, self._eps
            )
        if pairs := [pair for pair in zip(partials, totals, strict=True) if pair[0] is not None]:
            self._sum.on(x)(*pairs[0], *pairs[-1], len(pairs), blocks, width)
        return grad_x, totals[0], totals[1]


@dataclass(frozen=True)
class _Tensors:
    grad_y: Any
    grad_sum: Any
    x: Any
    weight: Any
    grad_x: Any
    partials: tuple[Any, Any]


@program(EXPLICIT_PASSES, by_address=True)
def row_norm_bwd(variant: Variant, needs_weight: bool, layout: RowLayout) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        grad_y: T.ptr,
        grad_sum: T.ptr,
        x: T.ptr,
        weight: T.ptr,
        grad_x: T.ptr,
        weight_sums: T.ptr,
        bias_sums: T.ptr,
        count: T.int32,
        grad_y_stride: T.int64,
        grad_sum_stride: T.int64,
        x_stride: T.int64,
        blocks: T.int32,
        eps: T.float32,
    ):
        tensors = _Tensors(
            rows.matrix(grad_y, count, layout, variant.dtype, grad_y_stride),
            rows.matrix(grad_sum, count, layout, variant.dtype, grad_sum_stride),
            rows.matrix(x, count, layout, variant.dtype, x_stride),
            rows.matrix(weight, 1, layout, variant.param_dtype),
            rows.matrix(grad_x, count, layout, variant.dtype),
            (
                rows.matrix(weight_sums, blocks, layout, "float32"),
                rows.matrix(bias_sums, blocks, layout, "float32"),
            ),
        )
        _schedule(variant, (needs_weight, variant.form.bias), layout, tensors, blocks, eps)

    return main


@macro
def _schedule(
    variant: Variant, wanted: tuple[bool, bool], layout: RowLayout, t: _Tensors, blocks: Any, eps: Any
) -> None:
    form, count, resident = variant.form, t.x.shape[0], layout.segments == 1
    summed = tuple([which for which in (0, 1) if wanted[which]])
    with T.Kernel(blocks, threads=layout.threads * layout.rows, name="row_norm_bwd") as block:
        x, g, other, results = (T.alloc_local((layout.held,), variant.dtype) for _ in "xgor")
        weights = T.alloc_local((layout.held,), variant.param_dtype)
        columns = tuple([T.alloc_local((layout.held,), "float32") for _ in "wb"])
        means, moments = (T.alloc_local((n,), "float32") for n in (2, 2 + variant.recentres))
        if variant.overlap:
            T.pdl_sync()
        if resident and form.weight:
            rows.load(layout, t.weight, 0, 0, weights)
        for which in summed:
            T.clear(columns[which])
        for turn in T.serial(pin(T.ceildiv(T.ceildiv(count, layout.rows) - block, blocks))):
            # Threads past the last row repeat it and keep nothing, so that all of them reach each barrier.
            place = pin((turn * blocks + block) * layout.rows + layout.row_in_block)
            row = pin(T.min(place, count - 1))
            if resident:
                _load(variant, layout, t, row, 0, x, g, None)
                if form.addend:
                    rows.load(layout, t.grad_sum, row, 0, other)
                if count - place > blocks * layout.rows:
                    for source in (t.x, t.grad_y, t.grad_sum)[: 2 + form.addend]:
                        rows.prefetch(layout, source, place + blocks * layout.rows)
            T.clear(means)
            T.clear(moments)
            if form.centered:
                for segment in T.serial(layout.segments):
                    if not resident:
                        _load(variant, layout, t, row, segment, x, g, weights)
                    for i in T.unroll(layout.held):
                        means[0] += wide(x[i])
                        means[1] += scaled(form, wide(g[i]), weights, i)
                rows.all_reduce(means, layout.threads, layout.rows, turn)
                for i in T.unroll(2):
                    means[i] = means[i] / layout.width
            centre = means[0] if form.centered else None
            for segment in T.serial(layout.segments):
                if not resident:
                    _load(variant, layout, t, row, segment, x, g, weights)
                for i in T.unroll(layout.held):
                    term = deviation(layout, segment, x, i, centre)
                    moments[0] += term * term
                    moments[1] += term * scaled(form, wide(g[i]), weights, i)
                    if variant.recentres:
                        moments[2] += term
            rows.all_reduce(moments, layout.threads, layout.rows, turn)
            if variant.recentres:
                change = recentre(means, moments, moments[2], layout.width)
                moments[1] -= change * means[1] * layout.width
            middle = means[0] if form.centered else None
            scale = pin(T.rsqrt(moments[0] * (1 / layout.width) + eps))
            along = pin(moments[1] * scale * (1 / layout.width))
            if place < count:
                for segment in T.serial(layout.segments):
                    if not resident:
                        _load(variant, layout, t, row, segment, x, g, weights)
                        if form.addend:
                            rows.load(layout, t.grad_sum, row, segment, other)
                        for which in summed:
                            if turn == 0:
                                T.clear(columns[which])
                            else:
                                rows.load(layout, t.partials[which], block, segment, columns[which])
                    for i in T.unroll(layout.held):
                        unit = deviation(layout, segment, x, i, middle) * scale
                        result = (scaled(form, wide(g[i]), weights, i) - means[1] - unit * along) * scale
                        results[i] = T.cast(result + wide(other[i]) if form.addend else result, variant.dtype)
                        for which in summed:
                            _add(columns[which], i, wide(g[i]) if which else wide(g[i]) * unit)
                    rows.store(layout, results, t.grad_x, row, segment)
                    if not resident:
                        for which in summed:
                            rows.store(layout, columns[which], t.partials[which], block, segment)
        if variant.overlap:
            T.pdl_trigger()
        if resident:
            for which in summed:
                _store_columns(layout, columns[which], t.partials[which], block)


@macro
def _add(sums: Any, i: Any, term: Any) -> None:
    sums[i] += term


@macro
def _load(
    variant: Variant, layout: RowLayout, t: _Tensors, row: Any, segment: Any, x: Any, g: Any, weights: Any
) -> None:
    rows.load(layout, t.x, row, segment, x)
    rows.load(layout, t.grad_y, row, segment, g)
    if weights is not None and variant.form.weight:
        rows.load(layout, t.weight, 0, segment, weights)


@macro
def _store_columns(layout: RowLayout, sums: Any, partials: Any, block: Any) -> None:
    """Store the block's sums, after adding up those of the rows that share it."""
    if layout.rows == 1:
        rows.store(layout, sums, partials, block, 0)
    else:
        shared = T.alloc_shared((layout.rows, layout.width), "float32")
        total = T.alloc_local((1,), "float32")
        threads = layout.threads * layout.rows
        rows.store(layout, sums, shared, layout.row_in_block, 0)
        T.sync_threads()
        for turn in T.serial(-(-layout.width // threads)):
            column = turn * threads + T.get_thread_binding()
            if column < layout.width:
                total[0] = 0
                for row in T.serial(layout.rows):
                    total[0] += shared[row, column]
                partials[block, column] = total[0]
        T.sync_threads()
