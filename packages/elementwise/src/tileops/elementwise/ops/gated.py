"""Gated activations: the first half of each row, activated, times the second half."""

from collections.abc import Mapping
from typing import ClassVar, Literal, cast

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.elementwise.kernels.call_spec import (
    GatedBwdInterface,
    GatedCall,
    GatedFwdInterface,
    GatedPairBwdInterface,
    GatedPairFwdInterface,
)
from tileops.elementwise.kernels.gated import GatedBwdKernel, GatedKernel, GatedPairBwdKernel, GatedPairKernel
from tileops.tiles.host import as_rows

Approximation = Literal["none", "tanh"]

_ACTIVATIONS = {None: "silu", "none": "gelu", "tanh": "gelu_tanh"}


class _GatedOp(Op):
    approximate = cast(Approximation | None, None)  # Not annotated, as it is a param of the GELU ops alone.

    def _kernel(self, x: Tensor) -> Kernel:
        activation = _ACTIVATIONS[self.approximate]
        call = GatedCall(activation=activation, width=x.shape[-1] // 2, dtype=x.dtype, device=x.device)
        return self.kernel_for("gated", call)


class _GatedFwdOp(_GatedOp):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"gated": GatedKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gated": GatedFwdInterface}
    strided_inputs = ("x",)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self._kernel(x)(as_rows(x, x.shape[-1]))
        return y


class _GatedBwdOp(_GatedOp):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"gated_bwd": GatedBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gated": GatedBwdInterface}
    strided_inputs = ("grad_y", "x")

    def forward(self, grad_y: Tensor, x: Tensor) -> Tensor:
        grad_x: Tensor = self._kernel(x)(*(as_rows(t, t.shape[-1]) for t in (grad_y, x)))
        return grad_x


class SiLUAndMulFwdOp(_GatedFwdOp):
    """``silu(x[..., :N]) * x[..., N:]``."""


class SiLUAndMulBwdOp(_GatedBwdOp):
    """The gradient of `SiLUAndMulFwdOp`."""


class GELUAndMulFwdOp(_GatedFwdOp):
    """``gelu(x[..., :N], approximate) * x[..., N:]``."""

    approximate: Approximation = "none"


class GELUAndMulBwdOp(_GatedBwdOp):
    """The gradient of `GELUAndMulFwdOp`."""

    approximate: Approximation = "none"


class _SwiGLUOp(Op):
    def _kernel(self, gate: Tensor) -> Kernel:
        call = GatedCall(
            activation="silu", width=gate.shape[-1], dtype=gate.dtype, apart=True, device=gate.device
        )
        return self.kernel_for("gated", call)


class SwiGLUFwdOp(_SwiGLUOp):
    """``silu(gate) * up``, for a gate and an ``up`` that come from two layers."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"gated_pair": GatedPairKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gated": GatedPairFwdInterface}

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        y: Tensor = self._kernel(gate)(gate, up)
        return y


class SwiGLUBwdOp(_SwiGLUOp):
    """The gradients of `SwiGLUFwdOp`."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"gated_pair_bwd": GatedPairBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gated": GatedPairBwdInterface}

    def forward(self, grad_y: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        grads: tuple[Tensor, Tensor] = self._kernel(gate)(grad_y, gate, up)
        return grads
