"""A linear layer with a LoRA adapter. The layer's GEMM adds the adapter's output in its epilogue."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, replace
from typing import ClassVar

from torch import Tensor

from tileops.core import KernelInterface
from tileops.gemm.kernels.call_spec import Epilogue, ScaledGemmFwdInterface
from tileops.gemm.ops.base import DenseGemmOp, TensorCoreOp, as_matrix, prepare_call, with_axes_of
from tileops.gemm.ops.gemm import GemmFwdOp
from tileops.gemm.ops.linear import LinearFwdOp, bias_gradient


class ScaledLinearFwdOp(DenseGemmOp):
    """``scale * x @ weight.T``, in float32 up to its one rounding. Each ``scale`` has its own programs."""

    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemm": ScaledGemmFwdInterface}
    strided_inputs = ("x", "weight")

    scale: float = 1.0

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        call, a, b = prepare_call(as_matrix(x), weight, False, True, Epilogue())
        return with_axes_of(x, self.kernel_for("gemm", replace(call, scale=self.scale))(a, b))


class _LoRAOp(TensorCoreOp):
    strided_inputs = ("x", "weight")

    scale: float = 1.0

    def __post_init__(self) -> None:
        self._to_rank = ScaledLinearFwdOp(self.scale, target=self.target)
        self._linear = LinearFwdOp(target=self.target)


class LoRALinearFwdOp(_LoRAOp):
    """``x @ weight.T + bias + scale * (x @ lora_a.T) @ lora_b.T``."""

    def forward(
        self, x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        y: Tensor = self._linear(x, weight, bias, self._linear(self._to_rank(x, lora_a), lora_b))
        return y


class LoRALinearBwdOp(_LoRAOp):
    """The gradients of `LoRALinearFwdOp`; None for one that is not needed. It recomputes ``x @ lora_a.T``."""

    _: KW_ONLY
    needs_x: bool = True
    needs_weight: bool = False
    needs_lora_a: bool = True
    needs_lora_b: bool = True
    needs_bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._over_tokens = GemmFwdOp(trans_a=True, trans_b=False, target=self.target)

    def forward(
        self, grad_y: Tensor, x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor
    ) -> tuple[Tensor | None, ...]:
        grad, rows = as_matrix(grad_y), as_matrix(x)
        grad_x = grad_low = None
        if self.needs_x or self.needs_lora_a:
            grad_low = self._to_rank(grad, lora_b.T)
        if self.needs_x:
            grad_x = with_axes_of(x, self._linear(grad, weight.T, None, self._linear(grad_low, lora_a.T)))
        return (
            grad_x,
            self._over_tokens(grad, rows) if self.needs_weight else None,
            self._over_tokens(grad_low, rows) if self.needs_lora_a else None,
            self._over_tokens(grad, self._to_rank(rows, lora_a)) if self.needs_lora_b else None,
            bias_gradient(self._over_tokens, grad) if self.needs_bias else None,
        )
