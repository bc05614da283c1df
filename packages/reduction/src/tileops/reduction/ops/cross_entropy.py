"""Cross-entropy of logits against class indices, and its gradient."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.reduction.kernels.call_spec import (
    CrossEntropyBwdInterface,
    CrossEntropyCall,
    CrossEntropyFwdInterface,
)
from tileops.reduction.kernels.cross_entropy.backward import CrossEntropyBwdKernel
from tileops.reduction.kernels.cross_entropy.forward import CrossEntropyKernel
from tileops.reduction.ops.axes import as_aligned_rows, cut_at
from tileops.tiles.host import check_count

Reduction = Literal["mean", "sum", "none"]


class _CrossEntropyOp(Op):
    strided_inputs = ("logits",)

    ignore_index: int = -100
    reduction: Reduction = "mean"
    label_smoothing: float = 0.0
    _: KW_ONLY
    dtype: torch.dtype | None = None

    def _apply(self, logits: Tensor, labels: Tensor, *others: Tensor | None) -> Any:
        cut = cut_at(logits.shape, -1)
        check_count(f"{self.spec.name}: logits", "classes", cut.length)
        call = CrossEntropyCall(
            cut=cut,
            dtype=logits.dtype,
            cast=self.dtype or logits.dtype,
            target_dtype=labels.dtype,
            device=logits.device,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
        return self.kernel_for("cross_entropy", call)(as_aligned_rows(logits, cut), labels, *others)


class CrossEntropyFwdOp(_CrossEntropyOp):
    """``torch.nn.functional.cross_entropy``, with the classes on the last axis.

    A class that is out of range, and not ``ignore_index``, gives its row a loss and a gradient of NaN.

    Args:
        dtype: That of the loss, which may be float32 for 16-bit logits.
    """

    def __post_init__(self) -> None:
        self._with_totals = CrossEntropyTotalsFwdOp(**self.params, target=self.target)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss: Tensor = self._with_totals(logits, labels)[0]
        return loss


class CrossEntropyTotalsFwdOp(_CrossEntropyOp):
    """`CrossEntropyFwdOp`, and what its gradient needs. Those outputs have no gradient themselves.

    They are each row's largest logit, the logarithm of its sum of ``exp(logit - peak)``, and for a mean the
    number of rows that are not ignored.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"cross_entropy": CrossEntropyKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"cross_entropy": CrossEntropyFwdInterface}

    def forward(self, logits: Tensor, labels: Tensor) -> tuple[Tensor | None, ...]:
        results: tuple[Tensor | None, ...] = self._apply(logits, labels)
        return results


class CrossEntropyBwdOp(_CrossEntropyOp):
    """The gradient of `CrossEntropyTotalsFwdOp`."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"cross_entropy_bwd": CrossEntropyBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"cross_entropy": CrossEntropyBwdInterface}

    def forward(
        self,
        grad_loss: Tensor,
        logits: Tensor,
        labels: Tensor,
        peak: Tensor,
        log_total: Tensor,
        counted: Tensor | None = None,
    ) -> Tensor:
        grad_logits: Tensor = self._apply(logits, labels, grad_loss, peak, log_total, counted)
        return grad_logits
