"""The product of two matrices, and its gradients."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tileops.core import KernelInterface
from tileops.gemm.kernels.call_spec import GemmFwdInterface
from tileops.gemm.ops.product import ProductOp, TensorCoreOp


class GemmFwdOp(ProductOp):
    """``a @ b``, summed in float32, where each operand may be stored transposed.

    Args:
        trans_a: Whether ``a`` is ``(K, M)``, and not ``(M, K)``.
        trans_b: Whether ``b`` is ``(N, K)``, as a linear layer's weight is, and not ``(K, N)``.
    """

    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemm": GemmFwdInterface}
    strided_inputs = ("a", "b")

    def __init__(self, trans_a: bool = False, trans_b: bool = True, *, target: str | None = None) -> None:
        self.trans_a = trans_a
        self.trans_b = trans_b
        super().__init__(target=target)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self._multiply(a, b, self.trans_a, self.trans_b)


class GemmBwdOp(TensorCoreOp):
    """The gradients of `GemmFwdOp`; None for one that is not needed."""

    strided_inputs = ("grad_d", "a", "b")

    def __init__(
        self,
        trans_a: bool = False,
        trans_b: bool = True,
        *,
        needs_a: bool = True,
        needs_b: bool = True,
        target: str | None = None,
    ) -> None:
        self.trans_a = trans_a
        self.trans_b = trans_b
        self.needs_a = needs_a
        self.needs_b = needs_b
        super().__init__(target=target)
        # The gradient of an operand that is stored transposed is the transposed product.
        self._for_a = GemmFwdOp(*((trans_b, True) if trans_a else (False, not trans_b)), target=target)
        self._for_b = GemmFwdOp(*((True, trans_a) if trans_b else (not trans_a, False)), target=target)

    def forward(self, grad_d: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return (
            self._for_a(*((b, grad_d) if self.trans_a else (grad_d, b))) if self.needs_a else None,
            self._for_b(*((grad_d, a) if self.trans_b else (a, grad_d))) if self.needs_b else None,
        )
