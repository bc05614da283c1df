"""Gated activations: the first half of each row, activated, times the second half."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.elementwise.kernels.call_spec import GatedBwdInterface, GatedCall, GatedFwdInterface
from tileops.elementwise.kernels.gated import GatedBwdKernel, GatedKernel
from tileops.tiles.host import as_rows

Approximation = Literal["none", "tanh"]


class _GatedOp(Op):
    approximate: Approximation | None = None

    def _kernel(self, x: Tensor) -> Kernel:
        activation = {None: "silu", "none": "gelu", "tanh": "gelu_tanh"}[self.approximate]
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

    def __init__(self, approximate: Approximation = "none", *, target: str | None = None) -> None:
        self.approximate = approximate
        super().__init__(target=target)


class GELUAndMulBwdOp(_GatedBwdOp):
    """The gradient of `GELUAndMulFwdOp`."""

    def __init__(self, approximate: Approximation = "none", *, target: str | None = None) -> None:
        self.approximate = approximate
        super().__init__(target=target)
