"""`HadamardTransformFwdOp`."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.transform.kernels.call_spec import HadamardTransformCall, HadamardTransformFwdInterface
from tileops.transform.kernels.hadamard_transform import HadamardTransformKernel


class HadamardTransformFwdOp(Op):
    """``scale * x @ H`` for Sylvester's matrix of the last axis's size, accumulated in float32."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"hadamard_transform": HadamardTransformKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {
        "hadamard_transform": HadamardTransformFwdInterface
    }

    scale: float = 1.0

    def forward(self, x: Tensor) -> Tensor:
        call = HadamardTransformCall(n=x.shape[-1], dtype=x.dtype, scale=self.scale, device=x.device)
        outputs: Tensor = self.kernel_for("hadamard_transform", call)(x)
        return outputs
