"""The GEMM of two matrices, and its gradients."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface
from tileops.gemm.kernels.call_spec import GemmFwdInterface
from tileops.gemm.kernels.dense.small import GemmSmallKernel
from tileops.gemm.ops.base import DenseGemmOp, TensorCoreOp


class GemmFwdOp(DenseGemmOp):
    """``a @ b``, accumulated in float32, where each operand may be stored transposed.

    Args:
        trans_a: Whether ``a`` is ``(K, M)``, and not ``(M, K)``.
        trans_b: Whether ``b`` is ``(N, K)``, as a linear layer's weight is, and not ``(K, N)``.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        **DenseGemmOp.kernel_types,
        "gemm_small": GemmSmallKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemm": GemmFwdInterface}
    strided_inputs = ("a", "b")

    trans_a: bool = False
    trans_b: bool = True

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self._gemm(a, b, self.trans_a, self.trans_b)


class GemmBwdOp(TensorCoreOp):
    """The gradients of `GemmFwdOp`; None for one that is not needed."""

    strided_inputs = ("grad_d", "a", "b")

    trans_a: bool = False
    trans_b: bool = True
    _: KW_ONLY
    needs_a: bool = True
    needs_b: bool = True

    def __post_init__(self) -> None:
        # The gradient of an operand that is stored transposed is the transposed GEMM.
        if self.trans_a:
            self._for_a = GemmFwdOp(trans_a=self.trans_b, trans_b=True, target=self.target)
        else:
            self._for_a = GemmFwdOp(trans_a=False, trans_b=not self.trans_b, target=self.target)
        if self.trans_b:
            self._for_b = GemmFwdOp(trans_a=True, trans_b=self.trans_a, target=self.target)
        else:
            self._for_b = GemmFwdOp(trans_a=not self.trans_a, trans_b=False, target=self.target)

    def forward(self, grad_d: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor | None, Tensor | None]:
        grad_a = grad_b = None
        if self.needs_a:
            grad_a = self._for_a(b, grad_d) if self.trans_a else self._for_a(grad_d, b)
        if self.needs_b:
            grad_b = self._for_b(grad_d, a) if self.trans_b else self._for_b(a, grad_d)
        return grad_a, grad_b
