"""Layer norm: plain or after a residual, and its gradients."""

from dataclasses import KW_ONLY

from torch import Tensor

from tileops.core import Op
from tileops.norm.ops.rows import RowBwdOp, RowFwdOp
from tileops.norm.reference import Shape


class LayerNormFwdOp(RowFwdOp):
    """``torch.nn.functional.layer_norm``, in float32 up to its one rounding."""

    centered = True
    strided_inputs = ("x",)

    normalized_shape: Shape
    eps: float = 1e-5

    def forward(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return self._normalise(x, None, weight, bias)[0]


class FusedAddLayerNormFwdOp(RowFwdOp):
    """`LayerNormFwdOp` of ``x + residual``. It returns that, and the sum."""

    centered = True
    strided_inputs = ("x", "residual")

    normalized_shape: Shape
    eps: float = 1e-5

    def forward(
        self, x: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._normalise(x, residual, weight, bias)


class LayerNormBwdOp(RowBwdOp):
    """The gradients of `LayerNormFwdOp`. ``grad_summed`` is added to that of ``x``."""

    centered = True

    normalized_shape: Shape
    eps: float = 1e-5
    _: KW_ONLY
    needs_weight: bool = True
    needs_bias: bool = True

    def forward(
        self,
        grad_y: Tensor,
        x: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        grad_summed: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        return self._gradients(grad_y, x, weight, bias, grad_summed)


class FusedAddLayerNormBwdOp(Op):
    """The gradients of `FusedAddLayerNormFwdOp`. Those of ``x`` and the residual are one tensor."""

    strided_inputs = ("grad_y", "grad_summed", "summed")

    normalized_shape: Shape
    eps: float = 1e-5
    _: KW_ONLY
    needs_weight: bool = True
    needs_bias: bool = True

    def __post_init__(self) -> None:
        self._gradient = LayerNormBwdOp(**self.params, target=self.target)

    def forward(
        self,
        grad_y: Tensor,
        grad_summed: Tensor,
        summed: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        gradients = self._gradient(grad_y, summed, weight, bias, grad_summed)
        return gradients[0], *gradients
