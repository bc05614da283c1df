"""The gradient of cross-entropy, from the statistics that the forward pass saved: one read and one write.

Short rows share a CTA, and a long one is split over several. No size is compiled in.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels.call_spec import CrossEntropyBwdInterface, CrossEntropyCall
from tileops.reduction.kernels.common.indexing import grid_size, locate_row, trip_count
from tileops.reduction.kernels.common.partition import (
    LOG_THREADS,
    THREADS,
    THREADS_PER_SM,
    PartitionConfig,
    ceil_log2,
    row_vector,
)
from tileops.reduction.kernels.cross_entropy.variant import CrossEntropyVariant, mask_by_label
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, maths, pin
from tileops.tiles.host import row_stride
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous

_VECTORS_PER_SM = 4 * THREADS_PER_SM  # In one wave, at four a thread.


class CrossEntropyBwdKernel(Kernel, CrossEntropyBwdInterface):
    """The gradient. Of its config it uses only ``unroll``, the vectors that a thread takes."""

    tuning_name = "tileops.reduction.kernels.cross_entropy_bwd.CrossEntropyBwdKernel"
    replayable = True
    by_bucket = True

    def __init__(
        self, variant: CrossEntropyVariant, config: PartitionConfig, ignore_index: int, label_smoothing: float
    ) -> None:
        self.init_config(config)
        self.kernel = cross_entropy_bwd(variant, config.unroll)
        self._vector = variant.vector
        self._options = ignore_index, label_smoothing

    @classmethod
    def candidates(cls, call: CrossEntropyCall) -> Sequence[PartitionConfig]:
        # The CTAs of a single wave would all load together, and then all leave memory idle together.
        vectors = call.cut.outer * call.cut.length // row_vector(call.dtype)
        unrolls = (1, 2, 4) if vectors <= call.sm_count * _VECTORS_PER_SM else (4, 2, 1)
        return [PartitionConfig(unroll) for unroll in unrolls]

    @classmethod
    def variant_for(cls, call: CrossEntropyCall) -> CrossEntropyVariant:
        return CrossEntropyVariant.of(call)

    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        grad_loss: Tensor,
        peak: Tensor,
        log_total: Tensor,
        counted: Tensor | None,
    ) -> Tensor:
        grad = logits.new_empty(logits.shape)
        classes = logits.shape[-1]
        sizes = target.numel(), classes, row_stride(logits, classes)
        threads_per_row = max(ceil_div(classes // self._vector, self.config.unroll), 1)
        log_group = min(ceil_log2(threads_per_row), LOG_THREADS)
        splits = ceil_div(threads_per_row, THREADS)
        self.kernel.on(logits)(
            logits,
            grad,
            target,
            grad_loss,
            peak,
            log_total,
            counted,
            *sizes,
            log_group,
            splits,
            *self._options,
        )
        return grad


@dataclass(frozen=True)
class _Params:
    variant: CrossEntropyVariant
    logits: Buffer
    grad: Buffer
    labels: Buffer
    grad_loss: Buffer
    maxima: Buffer
    log_sums: Buffer
    counted: Buffer
    rows: Expr
    classes: Expr
    stride: Expr
    log_group: Expr
    splits: Expr
    ignore_index: Expr
    smoothing: Expr


@program(EXPLICIT_PASSES, by_address=True)
def cross_entropy_bwd(variant: CrossEntropyVariant, unroll: int) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        logits: T.ptr, grad: T.ptr,
        target: T.ptr, grad_loss: T.ptr, maximum: T.ptr, log_sum: T.ptr, counted: T.ptr,
        rows: T.int64, classes: T.int64, stride: T.int64, log_group: T.int32, splits: T.int32,
        ignore_index: T.int64, smoothing: T.float32,
    ):
        params = _Params(
            variant,
            vectors_at(logits, variant.vector, variant.dtype),
            vectors_at(grad, variant.vector, variant.dtype),
            vectors_at(target, 1, variant.target_dtype),
            vectors_at(grad_loss, 1, variant.loss_dtype),
            vectors_at(maximum, 1, "float32"),
            vectors_at(log_sum, 1, "float32"),
            vectors_at(counted, 1, "float32"),
            rows, classes, stride, log_group, splits, ignore_index, smoothing,
        )
        _kernel(params, unroll)
    # fmt: on

    return main


@macro
def _kernel(p: _Params, unroll: int) -> None:
    vector = p.variant.vector
    steps = tuple(range(unroll))
    grid = grid_size(p.rows, THREADS >> p.log_group) * p.splits
    with T.Kernel(grid, threads=THREADS, prelude=maths.PRELUDE, name="cross_entropy_bwd") as block:
        # Prologue: find this thread's vectors in its split of its row.
        values = T.alloc_local((unroll, vector), p.variant.dtype)
        row_block = pin(T.truncdiv(block, p.splits))
        row = locate_row(row_block, p.rows, p.classes, p.classes, p.log_group, vector)
        split = pin(block - row_block * p.splits)
        vectors = pin(T.cast(row.vectors, "int32"))
        logits_start = row.first_vector(p.stride)
        grad_start = row.first_vector(p.classes)
        offsets = [pin(((split * unroll + step) << p.log_group) + row.lane) for step in steps]
        wait_for_previous(p.variant.pdl)

        # Load the logits. A vector past the end repeats the last, so that no load has a condition.
        if vectors > 0:
            for step in steps:
                index = pin(logits_start + T.cast(T.min(offsets[step], vectors - 1), "int64"))
                for v in T.vectorized(vector):
                    values[step, v] = p.logits[index, v]

        # Replace each with its gradient, and store.
        gradient = _gradient_of_row(p, row.index)
        for step in steps:
            for v in tuple(range(vector)):
                values[step, v] = gradient(values[step, v], row.head + offsets[step] * vector, v)
            if T.And(row.valid, offsets[step] < vectors):
                for v in T.vectorized(vector):
                    p.grad[grad_start + T.cast(offsets[step], "int64"), v] = values[step, v]

        # The first split also takes the row's unaligned head and tail.
        own_peeled = T.Select(T.And(row.valid, split == 0), trip_count(row.peeled, row.lane, p.log_group), 0)
        for iteration in T.serial(own_peeled):
            column = row.peeled_column(row.lane + (iteration << p.log_group))
            element = row.element(p.classes, column)
            p.grad[element[0], element[1]] = gradient(p.logits[row.element(p.stride, column)], column, 0)


def _gradient_of_row(p: _Params, row: Expr) -> Callable[[Expr, Expr, int], Expr]:
    """Return the function from a logit, which lies ``v`` columns after ``first_column``, to its gradient.

    That is the row's scale times the difference of the softmax and the smoothed one-hot target.
    """
    variant = p.variant
    label = pin(T.cast(p.labels[row, 0], "int64"))
    maximum = pin(p.maxima[row, 0])
    scale = maths.upcast(p.grad_loss[row if variant.reduction == "none" else 0, 0])
    if variant.reduction == "mean":
        scale = maths.QUICK.divide(scale, p.counted[0, 0])
    scale = pin(mask_by_label(scale, label, p.classes, p.ignore_index))
    softmax_scale = pin(scale * maths.maths_for(variant.dtype).exp(-p.log_sums[row, 0]))
    other_target = pin(scale * maths.QUICK.divide(p.smoothing, maths.upcast(T.cast(p.classes, "int32"))))
    label_target = pin(other_target + scale * (1 - p.smoothing))

    def gradient(logit: Expr, first_column: Expr, v: int) -> Expr:
        # In 32 bits, which tell apart as many classes as the op admits.
        is_label = pin(T.cast(label, "int32") - T.cast(first_column, "int32")) == v
        softmax = maths.exp_flushed(maths.upcast(logit) - maximum) * softmax_scale
        return T.cast(softmax - T.Select(is_label, label_target, other_target), variant.dtype)

    return gradient
