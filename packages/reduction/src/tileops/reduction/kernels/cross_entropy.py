"""Cross-entropy, with nothing of the logits' size but the gradient.

The loss is a reduction along the rows, a small launch that picks each row's class, and a merge of the rows.
The gradient is a form of `softmax_rows`, which finds each row's total again as it passes.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels import reduce_launch, softmax_forms
from tileops.reduction.kernels.call_spec import (
    CrossEntropyBwdInterface,
    CrossEntropyCall,
    CrossEntropyFwdInterface,
    Cut,
)
from tileops.reduction.kernels.reduce import Merger, ReduceRowsKernel, new_scratch
from tileops.reduction.kernels.softmax_forms import for_label
from tileops.reduction.kernels.softmax_rows import Residence, RowsLauncher, residences
from tileops.reduction.kernels.states import THREADS
from tileops.reduction.kernels.teams import Effort, blocks_for, row_vector
from tileops.tiles import T, pin
from tileops.tiles.host import dtype_name, row_stride
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import wide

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
        rows = _reducing("smoothed_logits" if smoothing else "logits", dtype, ("float32",) * 2, overlap)
        self._totals = ReduceRowsKernel(rows, Effort(), sm_count, smoothing)
        self._each, self._options = reduction == "none", (ignore_index, smoothing)
        self.kernel = pick_class(
            dtype_name(dtype),
            dtype_name(target_dtype),
            dtype_name(loss_dtype) if self._each else None,
            overlap,
        )
        self._dtype = loss_dtype
        losses = "loss_mean" if reduction == "mean" else "loss_sum"
        self._merger = Merger(_reducing(losses, dtype, (dtype_name(loss_dtype),), overlap), sm_count)

    @classmethod
    def entry_for(cls, call: CrossEntropyCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        return _facts(call), partial(cls, _facts(call))

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        rows, classes = target.numel(), logits.shape[-1]
        loss = logits.new_empty(target.shape if self._each else (), dtype=self._dtype)
        picked = loss if self._each else new_scratch(logits, rows)
        if rows:
            totals = self._totals(logits, [Cut(rows, classes, 1)], (rows,))
            sizes = rows, classes, row_stride(logits, classes)
            self.kernel.on(logits)(logits, target, *totals, picked, *sizes, *self._options)
        if not self._each:
            self._merger.merge(picked, [Cut(1, rows, 1)], [loss], rows)
        return loss


class CrossEntropyBwdKernel(Kernel, CrossEntropyBwdInterface):
    """The gradient."""

    replayable = True

    def __init__(self, facts: Facts, residence: Residence) -> None:
        self.init_config(residence)
        dtype, loss_dtype, target_dtype, reduction, ignore_index, smoothing, sm_count, overlap = facts
        name, labels = dtype_name(dtype), (dtype_name(target_dtype), dtype_name(loss_dtype), reduction)
        variant = softmax_forms.Variant("cross_entropy_bwd", name, name, row_vector(dtype), overlap, labels)
        self._launch, self._options = RowsLauncher(variant, residence, sm_count), (ignore_index, smoothing)
        counting = _reducing("count_other", target_dtype, ("float32",), overlap)._replace(cast="int64")
        self._count = (
            ReduceRowsKernel(counting, Effort(), sm_count, 0.0, ignore_index) if reduction == "mean" else None
        )

    @classmethod
    def candidates(cls, call: CrossEntropyCall) -> Sequence[Residence]:
        return residences(replace(call, cast=call.dtype), 1)

    @classmethod
    def entry_for(cls, call: CrossEntropyCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        identity = _facts(call), config or cls.candidates(call)[0]
        return identity, partial(cls, *identity)

    def forward(self, grad_loss: Tensor, logits: Tensor, target: Tensor) -> Tensor:
        rows = target.numel()
        counted = None if self._count is None else self._count(target, [Cut(1, rows, 1)], ())[0]
        return self._launch([logits], rows, logits.shape[-1], target, grad_loss, counted, *self._options)


@program(EXPLICIT_PASSES, by_address=True)
def pick_class(dtype: str, target_dtype: str, loss_dtype: str | None, overlap: bool) -> Any:
    """From the results of `Logits`, write each row's loss, or with no dtype its state for `Losses`."""
    each, stored = loss_dtype is not None, loss_dtype or "float32"

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        logits: T.ptr, target: T.ptr, peak: T.ptr, rest: T.ptr, picked: T.ptr,
        rows: T.int64, classes: T.int64, stride: T.int64, ignore_index: T.int64, smoothing: T.float32,
    ):
        x, labels = vectors_at(logits, 1, dtype), vectors_at(target, 1, target_dtype)
        peaks, rests = vectors_at(peak, 1, "float32"), vectors_at(rest, 1, "float32")
        losses = vectors_at(picked, 1, stored)
        with T.Kernel(blocks_for(rows, THREADS), threads=THREADS, name="pick_class") as block:
            row = T.cast(block, "int64") * THREADS + T.get_thread_binding()
            wait_for_previous(overlap)
            if row < rows:
                label = pin(T.cast(labels[row, 0], "int64"))
                logit = wide(x[row * stride + T.max(T.min(label, classes - 1), 0), 0])
                loss = (1 - smoothing) * (peaks[row, 0] - logit) + rests[row, 0]
                losses[row, 0] = T.cast(for_label(label, classes, ignore_index, loss), losses.dtype)
                if not each:
                    losses[rows + row, 0] = T.Select(label == ignore_index, T.float32(0), T.float32(1))
    # fmt: on

    return main
