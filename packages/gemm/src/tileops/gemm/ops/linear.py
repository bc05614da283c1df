"""A linear layer with its bias, activation and residual in one kernel, and its gradients."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import ClassVar

from torch import Tensor

from tileops.core import KernelInterface
from tileops.gemm.kernels.call_spec import Epilogue, FusedGemmFwdInterface
from tileops.gemm.ops.base import DenseGemmOp, TensorCoreOp, as_matrix, with_axes_of
from tileops.gemm.ops.gemm import GemmFwdOp


class LinearFwdOp(DenseGemmOp):
    """``activation(x @ weight.T + bias) + residual``, in float32 up to its one rounding.

    Args:
        activation: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"silu"`` or None.
    """

    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemm": FusedGemmFwdInterface}
    strided_inputs = ("x", "weight")

    activation: str | None = None

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        epilogue = Epilogue(bias is not None, self.activation, residual is not None)
        return with_axes_of(x, self._gemm(as_matrix(x), weight, False, True, epilogue, bias, residual))


class LinearActBwdOp(DenseGemmOp):
    """The gradient of ``z = x @ weight.T + bias``, given that of ``activation(z)``. It recomputes ``z``."""

    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemm": FusedGemmFwdInterface}
    strided_inputs = ("x", "weight")

    activation: str

    def forward(self, grad_y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        epilogue = Epilogue(bias is not None, self.activation, extra=True, derivative=True)
        return with_axes_of(x, self._gemm(as_matrix(x), weight, False, True, epilogue, bias, grad_y))


def bias_gradient(over_tokens: GemmFwdOp, grad: Tensor) -> Tensor:
    """Return the sum of the rows of ``grad``, by a GEMM whose operands both have the tokens first."""
    # Eight columns of ones keep the rows aligned, whatever the number of tokens.
    total: Tensor = over_tokens(grad.new_ones(grad.shape[0], 8), grad)[0]
    return total


class LinearBwdOp(TensorCoreOp):
    """The gradients of `LinearFwdOp`; None for one that is not needed. The residual's is ``grad_y``."""

    strided_inputs = ("x", "weight")

    activation: str | None = None
    _: KW_ONLY
    needs_x: bool = True
    needs_weight: bool = True
    needs_bias: bool = False
    needs_residual: bool = False

    def __post_init__(self) -> None:
        self._through_activation = None
        if self.activation and (self.needs_x or self.needs_weight or self.needs_bias):
            self._through_activation = LinearActBwdOp(self.activation, target=self.target)
        self._over_features = GemmFwdOp(trans_b=False, target=self.target)
        self._over_tokens = GemmFwdOp(trans_a=True, trans_b=False, target=self.target)

    def forward(
        self, grad_y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        through = self._through_activation
        grad_z = as_matrix(grad_y if through is None else through(grad_y, x, weight, bias))
        return (
            with_axes_of(x, self._over_features(grad_z, weight)) if self.needs_x else None,
            self._over_tokens(grad_z, as_matrix(x)) if self.needs_weight else None,
            bias_gradient(self._over_tokens, grad_z) if self.needs_bias else None,
            grad_y if self.needs_residual else None,
        )
