"""Dense attention with dropout."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import ClassVar

from torch import Tensor

from tileops.attention.kernels.backward.dropout import BackwardDropoutKernel
from tileops.attention.kernels.call_spec import DropoutBwdInterface, DropoutFwdInterface, Gradients
from tileops.attention.kernels.forward.dropout import ForwardDropoutKernel
from tileops.attention.ops.base import AttentionOp
from tileops.core import Kernel, KernelInterface


class _DropoutOp(AttentionOp):
    strided_inputs = ("q", "k", "v", "mask")

    _: KW_ONLY
    dropout_p: float = 0.1


class GQADenseDropoutFwdOp(_DropoutOp):
    """`GQADenseLseFwdOp`, with each probability dropped at the rate ``dropout_p``, and the others scaled up.

    Which are dropped follows from ``seed``, and from the numbers of the sequence, head, query and key.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"forward_dropout": ForwardDropoutKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"attention": DropoutFwdInterface}

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        seed: Tensor,
        mask: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        call, inputs = self._prepare("dense", q, k, v, mask, sinks=sinks)
        results: tuple[Tensor, Tensor] = self.kernel_for("attention", call)(inputs, seed, self.dropout_p)
        return results


class GQADenseDropoutBwdOp(_DropoutOp):
    """The gradients of `GQADenseDropoutFwdOp` for q, k, v and any sinks."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"backward_dropout": BackwardDropoutKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"attention": DropoutBwdInterface}

    def forward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        seed: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_lse: Tensor | None = None,
        mask: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Gradients:
        call, inputs = self._prepare("dense", q, k, v, mask, sinks=sinks)
        kernel = self.kernel_for("attention", call)
        gradients: Gradients = kernel(inputs, seed, self.dropout_p, grad_out, grad_lse, out, lse)
        return gradients
