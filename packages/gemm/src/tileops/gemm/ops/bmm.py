"""The batched GEMM, and its gradients."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface
from tileops.gemm.kernels.call_spec import GemmFwdInterface
from tileops.gemm.kernels.dense.small import GemmSmallKernel
from tileops.gemm.ops.base import DenseGemmOp, TensorCoreOp, dense_kernels_without


class BmmFwdOp(DenseGemmOp):
    """``torch.bmm(a, b)``, accumulated in float32. A transposed or expanded operand is read in place."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        **dense_kernels_without("gemv"),
        "gemm_small": GemmSmallKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemm": GemmFwdInterface}
    strided_inputs = ("a", "b")

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self._gemm(a, b, False, False)


class BmmBwdOp(TensorCoreOp):
    """The gradients of `BmmFwdOp`; None for one that is not needed."""

    strided_inputs = ("grad_d", "a", "b")

    _: KW_ONLY
    needs_a: bool = True
    needs_b: bool = True

    def __post_init__(self) -> None:
        self._bmm = BmmFwdOp(target=self.target)

    def forward(self, grad_d: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return (
            self._bmm(grad_d, b.mT) if self.needs_a else None,
            self._bmm(a.mT, grad_d) if self.needs_b else None,
        )
