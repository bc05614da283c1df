"""The negative log-likelihood with class weights and label smoothing, and its gradient.

Forward, a warp takes a row: it gathers the label's log-probability, and with smoothing sums the weighted row.
The merger of cross-entropy then adds up the rows. Backward, a thread writes one element.
"""

from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels.call_spec import (
    CrossEntropyCall,
    Cut,
    NLLLossBwdInterface,
    NLLLossFwdInterface,
)
from tileops.reduction.kernels.common.indexing import grid_size
from tileops.reduction.kernels.common.partition import THREADS
from tileops.reduction.kernels.cross_entropy.forward import loss_merger
from tileops.reduction.kernels.cross_entropy.variant import CrossEntropyVariant, mask_by_label
from tileops.reduction.kernels.reduce.kernel import new_workspace
from tileops.tiles import Buffer, Expr, T, ceil_div, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import Precise, upcast
from tileops.tiles.reduce import SUM, warp_reduce
from tileops.tiles.warp import WARP_SIZE

_divide = Precise().divide


class _NLLKernel(Kernel):
    replayable = True
    by_bucket = True

    @classmethod
    def variant_for(cls, call: CrossEntropyCall) -> CrossEntropyVariant:
        return CrossEntropyVariant.of(call)


class NLLLossKernel(_NLLKernel, NLLLossFwdInterface):
    """The loss."""

    def __init__(
        self, variant: CrossEntropyVariant, ignore_index: int, label_smoothing: float, sm_count: int
    ) -> None:
        self.kernel = nll_loss(variant.dtype, variant.target_dtype, variant.reduction != "none")
        self._merger = loss_merger(variant, sm_count)
        self._reduction = variant.reduction
        self._options = ignore_index, label_smoothing

    def forward(
        self, log_probs: Tensor, target: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        rows = target.numel()
        reduces = self._reduction != "none"
        loss = log_probs.new_empty(() if reduces else target.shape)
        counted = log_probs.new_empty((), dtype=torch.float32) if self._reduction == "mean" else None
        losses = new_workspace(log_probs, rows) if reduces else loss
        if rows:
            sizes = rows, log_probs.shape[-1], int(weight is not None)
            self.kernel.on(loss)(log_probs, target, weight, losses, *sizes, *self._options)
        if reduces:
            self._merger.merge(
                losses, [Cut(1, rows, 1)], [loss] if counted is None else [loss, counted], rows
            )
        return loss, counted


class NLLLossBwdKernel(_NLLKernel, NLLLossBwdInterface):
    """The gradient."""

    def __init__(self, variant: CrossEntropyVariant, ignore_index: int, label_smoothing: float) -> None:
        self.kernel = nll_loss_bwd(variant.dtype, variant.target_dtype, variant.reduction)
        self._options = ignore_index, label_smoothing

    def forward(
        self,
        log_probs: Tensor,
        target: Tensor,
        weight: Tensor | None,
        grad_loss: Tensor,
        counted: Tensor | None,
    ) -> Tensor:
        grad = log_probs.new_empty(log_probs.shape)
        sizes = target.numel(), grad.shape[-1], int(weight is not None)
        self.kernel.on(grad)(grad, target, weight, grad_loss, counted, *sizes, *self._options)
        return grad


def _weight_of(weights: Buffer, weighted: Expr, column: Expr) -> Expr:
    return T.if_then_else(weighted != 0, upcast(weights[column, 0]), 1.0)


def _in_range(label: Expr, classes: Expr) -> Expr:
    return pin(T.max(T.min(label, classes - 1), 0))


@program(EXPLICIT_PASSES, by_address=True)
def nll_loss(dtype: str, target_dtype: str, reduces: bool) -> Any:
    """Store each row's loss, or if it ``reduces``, that and the row's weight as a state of `LossSum`."""

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        log_probs: T.ptr, target: T.ptr, weight: T.ptr, result: T.ptr,
        rows: T.int64, classes: T.int64, weighted: T.int32, ignore_index: T.int64, smoothing: T.float32,
    ):
        x, weights = [vectors_at(address, 1, dtype) for address in (log_probs, weight)]
        labels = vectors_at(target, 1, target_dtype)
        losses = vectors_at(result, 1, "float32" if reduces else dtype)
        with T.Kernel(grid_size(rows, THREADS // WARP_SIZE), threads=THREADS, name="nll_loss") as block:
            # Prologue. Warps past the last row repeat it and store nothing.
            total = T.alloc_local((1,), "float32")
            lane = pin(T.get_thread_binding() % WARP_SIZE)
            own_row = pin((T.cast(block, "int64") * THREADS + T.get_thread_binding()) // WARP_SIZE)
            row = pin(T.min(own_row, rows - 1))
            label = pin(T.cast(labels[row, 0], "int64"))

            # The weighted sum of the row, which only smoothing needs.
            total[0] = 0.0
            if smoothing > 0:
                for step in T.serial(ceil_div(classes, WARP_SIZE)):
                    column = pin(step * WARP_SIZE + lane)
                    if column < classes:
                        log_prob = upcast(x[row * classes + column, 0])
                        total[0] += _weight_of(weights, weighted, column) * log_prob
            row_sum = pin(warp_reduce(total[0], SUM))

            # Epilogue.
            if T.And(lane == 0, own_row < rows):
                picked = _in_range(label, classes)
                label_weight = pin(_weight_of(weights, weighted, picked))
                loss = -(1 - smoothing) * label_weight * upcast(x[row * classes + picked, 0])
                smoothed = loss - _divide(smoothing, upcast(T.cast(classes, "int32"))) * row_sum
                losses[row, 0] = T.cast(mask_by_label(smoothed, label, classes, ignore_index), losses.dtype)
                if reduces:
                    losses[rows + row, 0] = T.Select(label == ignore_index, T.float32(0), label_weight)
    # fmt: on

    return main


@program(EXPLICIT_PASSES, by_address=True)
def nll_loss_bwd(dtype: str, target_dtype: str, reduction: str) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        result: T.ptr, target: T.ptr, weight: T.ptr, incoming: T.ptr, total_weight: T.ptr,
        rows: T.int64, classes: T.int64, weighted: T.int32, ignore_index: T.int64, smoothing: T.float32,
    ):
        grad, weights, grad_loss = [vectors_at(address, 1, dtype) for address in (result, weight, incoming)]
        labels = vectors_at(target, 1, target_dtype)
        counted = vectors_at(total_weight, 1, "float32")
        with T.Kernel(grid_size(rows * classes, THREADS), threads=THREADS, name="nll_loss_bwd") as block:
            index = pin(T.cast(block, "int64") * THREADS + T.get_thread_binding())
            if index < rows * classes:
                row = pin(T.truncdiv(index, classes))
                column = pin(index - row * classes)
                label = pin(T.cast(labels[row, 0], "int64"))
                given = upcast(grad_loss[row if reduction == "none" else 0, 0])
                scale = _divide(given, counted[0, 0]) if reduction == "mean" else given
                uniform = _divide(smoothing, upcast(T.cast(classes, "int32")))
                share = pin(T.Select(column == label, 1 - smoothing + uniform, uniform))
                value = T.Select(share == 0, share, -scale * share * _weight_of(weights, weighted, column))
                grad[index, 0] = T.cast(mask_by_label(value, label, classes, ignore_index), dtype)
    # fmt: on

    return main
