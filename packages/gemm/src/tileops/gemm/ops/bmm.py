"""A batch of matrix products, and its gradients."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface
from tileops.gemm.kernels.call_spec import GemmFwdInterface
from tileops.gemm.ops.product import ProductOp, TensorCoreOp


class BmmFwdOp(ProductOp):
    """``torch.bmm(a, b)``, summed in float32. A transposed or expanded operand is read where it lies."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        key: kernel for key, kernel in ProductOp.kernel_types.items() if key != "gemv"
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemm": GemmFwdInterface}
    strided_inputs = ("a", "b")

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self._multiply(a, b, False, False)


class BmmBwdOp(TensorCoreOp):
    """The gradients of `BmmFwdOp`; None for one that is not needed."""

    strided_inputs = ("grad_d", "a", "b")

    def __init__(self, *, needs_a: bool = True, needs_b: bool = True, target: str | None = None) -> None:
        self.needs_a = needs_a
        self.needs_b = needs_b
        super().__init__(target=target)
        self._bmm = BmmFwdOp(target=target)

    def forward(self, grad_d: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return (
            self._bmm(grad_d, b.mT) if self.needs_a else None,
            self._bmm(a.mT, grad_d) if self.needs_b else None,
        )
