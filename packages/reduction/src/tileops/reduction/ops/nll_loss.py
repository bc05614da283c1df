"""The negative log-likelihood of class indices, with class weights, and its gradient."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.reduction.kernels.call_spec import CrossEntropyCall, NLLLossBwdInterface, NLLLossFwdInterface
from tileops.reduction.kernels.cross_entropy.nll import NLLLossBwdKernel, NLLLossKernel
from tileops.reduction.ops.axes import cut_at
from tileops.reduction.ops.cross_entropy import Reduction
from tileops.tiles.host import check_count


class _NLLLossOp(Op):
    ignore_index: int = -100
    reduction: Reduction = "mean"
    label_smoothing: float = 0.0

    def _apply(self, log_probs: Tensor, labels: Tensor, *others: Tensor | None) -> Any:
        cut = cut_at(log_probs.shape, -1)
        check_count(f"{self.spec.name}: log_probs", "classes", cut.length)
        call = CrossEntropyCall(
            cut=cut,
            dtype=log_probs.dtype,
            cast=log_probs.dtype,
            target_dtype=labels.dtype,
            device=log_probs.device,
            **self.params,
        )
        return self.kernel_for("nll_loss", call)(log_probs, labels, *others)


class NLLLossFwdOp(_NLLLossOp):
    """``torch.nn.functional.nll_loss``, with the classes on the last axis, and smoothing as in cross-entropy.

    For a mean it also returns the sum of the rows' weights. A class that is out of range, and not
    ``ignore_index``, gives its row a loss and a gradient of NaN.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"nll_loss": NLLLossKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"nll_loss": NLLLossFwdInterface}

    def forward(
        self, log_probs: Tensor, labels: Tensor, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        results: tuple[Tensor, Tensor | None] = self._apply(log_probs, labels, weight)
        return results


class NLLLossBwdOp(_NLLLossOp):
    """The gradient of `NLLLossFwdOp`. The weights have none."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"nll_loss_bwd": NLLLossBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"nll_loss": NLLLossBwdInterface}

    def forward(
        self,
        grad_loss: Tensor,
        log_probs: Tensor,
        labels: Tensor,
        weight: Tensor | None = None,
        counted: Tensor | None = None,
    ) -> Tensor:
        grad_log_probs: Tensor = self._apply(log_probs, labels, weight, grad_loss, counted)
        return grad_log_probs
