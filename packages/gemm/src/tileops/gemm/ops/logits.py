"""A language model's last linear layer with what follows it in training, without ever holding all logits."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tileops.core import Kernel, KernelInterface, Op, shared_op
from tileops.gemm.kernels.call_spec import (
    LinearLossFwdInterface,
    LogitsCall,
    LogProbsBwdInterface,
    LogProbsFwdInterface,
    RescaleBwdInterface,
    RescaleCall,
)
from tileops.gemm.kernels.logits.chunks import LinearLossKernel, LogProbsGradKernel, LogProbsKernel
from tileops.gemm.kernels.logits.rescale import RescaleKernel
from tileops.gemm.ops.base import TensorCoreOp
from tileops.tiles.host import check_count


class _LogitsOp(TensorCoreOp):
    _: KW_ONLY
    ignore_index: int = -100
    softcap: float | None = None

    def _kernel(self, weight: Tensor, labels: Tensor) -> Kernel:
        check_count(self.spec.name, "tokens, inputs or classes", max(labels.numel(), *weight.shape))
        call = LogitsCall(
            classes=weight.shape[0],
            hidden=weight.shape[1],
            dtype=weight.dtype,
            label_dtype=labels.dtype,
            device=weight.device,
            **self.params,
        )
        return self.kernel_for("logits", call)


class LinearCrossEntropyFwdOp(_LogitsOp):
    """Return the summed cross-entropy of ``x @ weight.T``, how many tokens count, and the sum's gradients.

    Autograd does not see those; `tileops.gemm.linear_cross_entropy` hands them to it.

    Args:
        ignore_index: The label of a token that does not count.
        softcap: With one, a logit becomes ``softcap * tanh(logit / softcap)``.
        label_smoothing: The share of the target that is spread evenly over the classes.
        z_loss: The factor of the squared ``logsumexp`` of a token's logits, which is added to its loss.
        chunk_size: For how many tokens the logits are held at once. More are faster, up to a few thousand.
            The weight's gradient is rounded to its dtype after each chunk, so few tokens lose precision.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"linear_loss": LinearLossKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"logits": LinearLossFwdInterface}

    _: KW_ONLY
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    chunk_size: int | None = None
    needs_x: bool = True
    needs_weight: bool = True

    def forward(self, x: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor | None, ...]:
        results: tuple[Tensor | None, ...] = self._kernel(weight, labels)(x, weight, labels)
        return results


class LinearCrossEntropyBwdOp(Op):
    """Multiply a gradient from `LinearCrossEntropyFwdOp` by that of its sum, in place."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"rescale": RescaleKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"rescale": RescaleBwdInterface}

    def forward(self, grad_total: Tensor, grad: Tensor) -> None:
        if grad.numel():
            call = RescaleCall(width=grad.shape[-1], dtype=grad.dtype, device=grad.device)
            self.kernel_for("rescale", call)(grad_total, grad)


class SummedCrossEntropy(torch.autograd.Function):
    """The two ops in autograd. A spec's ``backward`` would hold two more tensors of the weight's size."""

    @staticmethod
    def forward(ctx: Any, op: Op, x: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        total, count, *gradients = op(x, weight, labels)
        ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(count)
        return total, count

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.saved_tensors
        if torch.compiler.is_compiling() or torch._C._autograd._get_current_graph_task_keep_graph():
            gradients = [None if grad is None else grad.clone() for grad in gradients]
        for grad in gradients:
            if grad is not None:
                shared_op(LinearCrossEntropyBwdOp)(grad_total, grad)
        return None, *gradients, None


class LinearLogProbsFwdOp(_LogitsOp):
    """Return the log-probability of each token's label, and its entropy, from the logits ``x @ weight.T``.

    Args:
        ignore_index: The label that gets a log-probability of 0.
        softcap: As in `LinearCrossEntropyFwdOp`.
        temperature: What the logits are then divided by.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"log_probs": LogProbsKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"logits": LogProbsFwdInterface}

    _: KW_ONLY
    temperature: float = 1.0

    def forward(self, x: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        results: tuple[Tensor, Tensor] = self._kernel(weight, labels)(x, weight, labels)
        return results


class LinearLogProbsBwdOp(_LogitsOp):
    """The gradients of `LinearLogProbsFwdOp`; None for one that is not needed. It recomputes the logits."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"log_probs_grad": LogProbsGradKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"logits": LogProbsBwdInterface}

    _: KW_ONLY
    temperature: float = 1.0
    needs_x: bool = True
    needs_weight: bool = True

    def forward(
        self, grad_log_probs: Tensor, grad_entropy: Tensor, x: Tensor, weight: Tensor, labels: Tensor
    ) -> tuple[Tensor | None, ...]:
        kernel = self._kernel(weight, labels)
        gradients: tuple[Tensor | None, ...] = kernel(grad_log_probs, grad_entropy, x, weight, labels)
        return gradients
