"""Cross-entropy: a reduction along the rows, a small launch that picks each row's class, and a merge."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels import reduce_launch
from tileops.reduction.kernels.call_spec import (
    CrossEntropyCall,
    CrossEntropyFwdInterface,
    Cut,
)
from tileops.reduction.kernels.reduce import Merger, ReduceRowsKernel, new_scratch
from tileops.reduction.kernels.states import THREADS
from tileops.reduction.kernels.teams import Effort, blocks_for, row_vector
from tileops.tiles import T, pin
from tileops.tiles.host import dtype_name, row_stride
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import not_a_number, wide

Facts = tuple[torch.dtype, torch.dtype, torch.dtype, str, int, float, int, bool]


def _facts(call: CrossEntropyCall) -> Facts:
    options = call.reduction, call.ignore_index, call.label_smoothing
    return call.dtype, call.cast, call.target_dtype, *options, call.sm_count, call.arch >= 90


def _reducing(
    reducer: str, dtype: torch.dtype, results: tuple[str, ...], overlap: bool
) -> reduce_launch.Variant:
    name = dtype_name(dtype)
    return reduce_launch.Variant(reducer, name, name, results, row_vector(dtype), Effort().depth, overlap)


class CrossEntropyKernel(Kernel, CrossEntropyFwdInterface):
    """The loss."""

    replayable = True

    def __init__(self, facts: Facts) -> None:
        dtype, loss_dtype, target_dtype, reduction, ignore_index, smoothing, sm_count, overlap = facts
        reducer, results = ("smoothed_logits", 3) if smoothing else ("logits", 2)
        rows = _reducing(reducer, dtype, ("float32",) * results, overlap)
        self._totals = ReduceRowsKernel(rows, Effort(least_parts=3), sm_count, 0.0)
        self._each, self._options = reduction == "none", (ignore_index, smoothing)
        self.kernel = pick_class(
            dtype_name(dtype),
            dtype_name(target_dtype),
            dtype_name(loss_dtype) if self._each else None,
            overlap,
        )
        self._dtype, self._averages = loss_dtype, reduction == "mean"
        losses, kinds = ("loss_mean", ("float32",)) if self._averages else ("loss_sum", ())
        self._merger = Merger(_reducing(losses, dtype, (dtype_name(loss_dtype), *kinds), overlap), sm_count)

    @classmethod
    def entry_for(cls, call: CrossEntropyCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        return _facts(call), partial(cls, _facts(call))

    def forward(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        rows, classes = target.numel(), logits.shape[-1]
        loss = logits.new_empty(target.shape if self._each else (), dtype=self._dtype)
        counted = logits.new_empty((), dtype=torch.float32) if self._averages else None
        picked = loss if self._each else new_scratch(logits, rows)
        if rows:
            totals = self._totals(logits, [Cut(rows, classes, 1)], target.shape)
            sizes = rows, classes, row_stride(logits, classes)
            self.kernel.on(logits)(logits, target, *(*totals, None)[:3], picked, *sizes, *self._options)
        else:
            totals = [logits.new_empty(target.shape, dtype=torch.float32) for _ in range(2)]
        if not self._each:
            self._merger.merge(
                picked, [Cut(1, rows, 1)], [loss] if counted is None else [loss, counted], rows
            )
        return loss, totals[0], totals[1], counted


def for_label(label: Any, classes: Any, ignore_index: Any, value: Any) -> Any:
    """Return ``value``; but 0 for a row that is ignored, and NaN for one whose class is out of range."""
    known = T.Select(T.And(label >= 0, label < classes), value, not_a_number())
    return T.Select(label == ignore_index, T.float32(0), known)


@program(EXPLICIT_PASSES, by_address=True)
def pick_class(dtype: str, target_dtype: str, loss_dtype: str | None, overlap: bool) -> Any:
    """From the results of `Logits`, write each row's loss, or with no dtype its state for `Losses`."""
    each, stored = loss_dtype is not None, loss_dtype or "float32"

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        logits: T.ptr, target: T.ptr, peak: T.ptr, log_total: T.ptr, mean: T.ptr, picked: T.ptr,
        rows: T.int64, classes: T.int64, stride: T.int64, ignore_index: T.int64, smoothing: T.float32,
    ):
        x, labels = vectors_at(logits, 1, dtype), vectors_at(target, 1, target_dtype)
        peaks, log_totals, means = [vectors_at(at, 1, "float32") for at in (peak, log_total, mean)]
        losses = vectors_at(picked, 1, stored)
        with T.Kernel(blocks_for(rows, THREADS), threads=THREADS, name="pick_class") as block:
            row = T.cast(block, "int64") * THREADS + T.get_thread_binding()
            # These need no wait: the reduction let this launch begin only after its own, and writes neither.
            label = pin(T.cast(labels[T.min(row, rows - 1), 0], "int64"))
            logit = pin(wide(x[T.min(row, rows - 1) * stride + T.max(T.min(label, classes - 1), 0), 0]))
            wait_for_previous(overlap)
            if row < rows:
                spread = T.if_then_else(smoothing > 0, smoothing * (peaks[row, 0] - means[row, 0]), 0.0)
                loss = (1 - smoothing) * (peaks[row, 0] - logit) + (log_totals[row, 0] + spread)
                losses[row, 0] = T.cast(for_label(label, classes, ignore_index, loss), losses.dtype)
                if not each:
                    losses[rows + row, 0] = T.Select(label == ignore_index, T.float32(0), T.float32(1))
    # fmt: on

    return main
