"""The gated RMS norm that ends a linear attention or Mamba-2 layer, and its gradients."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import ClassVar, Literal

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.norm.kernels.call_spec import GatedNormBwdInterface, GatedNormCall, GatedNormFwdInterface
from tileops.norm.kernels.row.gated import GatedNormBwdKernel, GatedNormKernel
from tileops.tiles.host import check_count


class _GatedOp(Op):
    eps: float = 1e-6
    _: KW_ONLY
    activation: Literal["silu", "sigmoid"] = "silu"
    norm_before_gate: bool = True
    group_size: int | None = None

    def _kernel(self, x: Tensor, weight: Tensor) -> Kernel:
        width = self.group_size or x.shape[-1]
        check_count(f"{self.spec.name}: x", "rows", x.numel() // width)
        call = GatedNormCall(
            width=width,
            groups=x.shape[-1] // width,
            dtype=x.dtype,
            param_dtype=weight.dtype,
            activation=self.activation,
            norm_before_gate=self.norm_before_gate,
            eps=self.eps,
            device=x.device,
        )
        return self.kernel_for("norm", call)


class GatedRMSNormFwdOp(_GatedOp):
    """``rms_norm(x) * weight * activation(z)`` along the last axis, in float32 up to its one rounding.

    Args:
        activation: SiLU as in Qwen3.5 and Mamba-2, or a sigmoid as in Kimi Linear.
        norm_before_gate: If false, the result is Mamba-2's ``rms_norm(x * activation(z)) * weight``.
        group_size: Each run of this many elements of the last axis is normalised by itself.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"gated_norm": GatedNormKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"norm": GatedNormFwdInterface}
    strided_inputs = ("x", "z")

    def forward(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        y: Tensor = self._kernel(x, weight)(x, z, weight)
        return y


class GatedRMSNormBwdOp(_GatedOp):
    """The gradients of `GatedRMSNormFwdOp`."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"gated_norm_bwd": GatedNormBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"norm": GatedNormBwdInterface}
    strided_inputs = ("grad_y", "x", "z")

    def forward(self, grad_y: Tensor, x: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grads: tuple[Tensor, Tensor, Tensor] = self._kernel(x, weight)(grad_y, x, z, weight)
        return grads
