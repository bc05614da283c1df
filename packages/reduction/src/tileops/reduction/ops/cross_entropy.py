"""Cross-entropy of logits against the numbers of classes, and its gradient."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.reduction.kernels.call_spec import (
    CrossEntropyBwdInterface,
    CrossEntropyCall,
    CrossEntropyFwdInterface,
)
from tileops.reduction.kernels.cross_entropy import CrossEntropyKernel
from tileops.reduction.kernels.cross_entropy_bwd import CrossEntropyBwdKernel
from tileops.reduction.ops.axes import as_aligned_rows, cut_at
from tileops.tiles.host import check_count

Reduction = Literal["mean", "sum", "none"]


class _CrossEntropyOp(Op):
    strided_inputs = ("logits",)

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        *,
        dtype: torch.dtype | None = None,
        target: str | None = None,
    ) -> None:
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.dtype = dtype
        super().__init__(target=target)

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

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        *,
        dtype: torch.dtype | None = None,
        target: str | None = None,
    ) -> None:
        super().__init__(ignore_index, reduction, label_smoothing, dtype=dtype, target=target)
        self._with_totals = CrossEntropyTotalsFwdOp(**self.params, target=target)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss: Tensor = self._with_totals(logits, labels)[0]
        return loss


class CrossEntropyTotalsFwdOp(_CrossEntropyOp):
    """`CrossEntropyFwdOp`, and what its gradient needs. Those outputs have no gradient themselves.

    They are each row's largest logit, the logarithm of its sum of ``exp(logit - peak)``, and for a mean the
    number of rows that count.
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
