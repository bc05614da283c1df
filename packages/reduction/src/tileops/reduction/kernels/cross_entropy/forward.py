"""Cross-entropy in three steps: an online softmax along the rows, each row's loss, and their sum or mean."""

from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, is_batch_invariant, program
from tileops.reduction.kernels.call_spec import CrossEntropyCall, CrossEntropyFwdInterface, Cut
from tileops.reduction.kernels.common.indexing import grid_size
from tileops.reduction.kernels.common.partition import THREADS, PartitionConfig, whole_rows
from tileops.reduction.kernels.cross_entropy.variant import CrossEntropyVariant, mask_by_label
from tileops.reduction.kernels.reduce.kernel import ReduceRowsKernel, StateMerger, new_workspace
from tileops.reduction.kernels.reduce.parameters import ReduceVariant
from tileops.tiles import T, pin
from tileops.tiles.host import row_stride
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import upcast


def _reduction(variant: CrossEntropyVariant, reducer: str, *results: str) -> ReduceVariant:
    return ReduceVariant(reducer, variant.dtype, variant.dtype, results, variant.vector, variant.pdl)


def loss_merger(variant: CrossEntropyVariant, sm_count: int) -> StateMerger:
    """Return what adds up the rows' losses. For a mean, its second result is their total weight."""
    if variant.reduction == "mean":
        return StateMerger(_reduction(variant, "loss_mean", variant.loss_dtype, "float32"), sm_count)
    return StateMerger(_reduction(variant, "loss_sum", variant.loss_dtype), sm_count)


class CrossEntropyKernel(Kernel, CrossEntropyFwdInterface):
    """The loss."""

    replayable = True
    by_bucket = True

    def __init__(
        self,
        variant: CrossEntropyVariant,
        ignore_index: int,
        label_smoothing: float,
        sm_count: int,
        partition: PartitionConfig,
    ) -> None:
        if label_smoothing:
            statistics = _reduction(variant, "smoothed_logits", "float32", "float32", "float32")
        else:
            statistics = _reduction(variant, "logits", "float32", "float32")
        row_loss_dtype = variant.loss_dtype if variant.reduction == "none" else None
        self._statistics = ReduceRowsKernel(statistics, partition, sm_count, 0.0)
        self.kernel = row_losses(variant.dtype, variant.target_dtype, row_loss_dtype, variant.pdl)
        self._merger = loss_merger(variant, sm_count)
        self._loss_dtype: torch.dtype = getattr(torch, variant.loss_dtype)
        self._reduction = variant.reduction
        self._options = ignore_index, label_smoothing

    @classmethod
    def variant_for(cls, call: CrossEntropyCall) -> CrossEntropyVariant:
        return CrossEntropyVariant.of(call)

    @classmethod
    def partition_for(cls, call: CrossEntropyCall) -> PartitionConfig:
        return whole_rows() if is_batch_invariant() else PartitionConfig(min_splits=3)

    def forward(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        rows = target.numel()
        classes = logits.shape[-1]
        reduces = self._reduction != "none"
        loss = logits.new_empty(() if reduces else target.shape, dtype=self._loss_dtype)
        counted = logits.new_empty((), dtype=torch.float32) if self._reduction == "mean" else None
        losses = new_workspace(logits, rows) if reduces else loss
        if rows:
            statistics = self._statistics(logits, [Cut(rows, classes, 1)], target.shape)
            sizes = rows, classes, row_stride(logits, classes)
            self.kernel.on(logits)(logits, target, *(*statistics, None)[:3], losses, *sizes, *self._options)
        else:
            statistics = [logits.new_empty(target.shape, dtype=torch.float32) for _ in range(2)]
        if reduces:
            results = [loss] if counted is None else [loss, counted]
            self._merger.merge(losses, [Cut(1, rows, 1)], results, rows)
        return loss, statistics[0], statistics[1], counted


@program(EXPLICIT_PASSES, by_address=True)
def row_losses(dtype: str, target_dtype: str, loss_dtype: str | None, pdl: bool) -> Any:
    """From `LogitStatistics`, store each row's loss, or without ``loss_dtype`` its state for `LossSum`."""
    stored_dtype = loss_dtype or "float32"

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        logits: T.ptr, target: T.ptr, maximum: T.ptr, log_sum: T.ptr, mean: T.ptr, result: T.ptr,
        rows: T.int64, classes: T.int64, stride: T.int64, ignore_index: T.int64, smoothing: T.float32,
    ):
        x = vectors_at(logits, 1, dtype)
        labels = vectors_at(target, 1, target_dtype)
        maxima, log_sums, means = [vectors_at(address, 1, "float32") for address in (maximum, log_sum, mean)]
        losses = vectors_at(result, 1, stored_dtype)
        with T.Kernel(grid_size(rows, THREADS), threads=THREADS, name="pick_class") as block:
            # Gather the label's logit. That needs no wait: the reduction writes neither tensor, and it let
            # this launch start only after its own wait.
            row = T.cast(block, "int64") * THREADS + T.get_thread_binding()
            clamped_row = T.min(row, rows - 1)
            label = pin(T.cast(labels[clamped_row, 0], "int64"))
            logit = pin(upcast(x[clamped_row * stride + T.max(T.min(label, classes - 1), 0), 0]))
            wait_for_previous(pdl)  # Wait for the reduction's statistics.
            if row < rows:
                smoothed = T.if_then_else(smoothing > 0, smoothing * (maxima[row, 0] - means[row, 0]), 0.0)
                loss = (1 - smoothing) * (maxima[row, 0] - logit) + (log_sums[row, 0] + smoothed)
                losses[row, 0] = T.cast(mask_by_label(loss, label, classes, ignore_index), losses.dtype)
                if loss_dtype is None:  # The state's second word: whether the row counts towards a mean.
                    losses[rows + row, 0] = T.Select(label == ignore_index, T.float32(0), T.float32(1))
    # fmt: on

    return main
