"""Dropout."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.elementwise.kernels.call_spec import DropoutCall, DropoutFwdInterface
from tileops.elementwise.kernels.dropout import DropoutKernel
from tileops.manifest import TensorMeta


class DropoutFwdOp(Op):
    """``torch.nn.functional.dropout``. An element's fate follows from ``seed`` and its row-major position."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"dropout": DropoutKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"dropout": DropoutFwdInterface}

    p: float = 0.5

    def forward(self, x: Tensor, seed: Tensor) -> Tensor:
        y: Tensor = self.kernel_for("dropout", DropoutCall(p=self.p, dtype=x.dtype, device=x.device))(x, seed)
        return y

    def backward(
        self, wanted: Mapping[str, TensorMeta], /, grad_y: Tensor, seed: Tensor
    ) -> dict[str, Tensor]:
        return {"x": self(grad_y, seed)}
