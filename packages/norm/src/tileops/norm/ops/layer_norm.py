"""Layer norm: plain, after a residual, or with a scale and shift for each sample; and its gradients."""

from torch import Tensor

from tileops.core import Op
from tileops.norm.ops.rows import RowBwdOp, RowFwdOp
from tileops.norm.reference import Shape


class LayerNormFwdOp(RowFwdOp):
    """``torch.nn.functional.layer_norm``, in float32 up to its one rounding."""

    centered = True
    strided_inputs = ("x",)

    def __init__(self, normalized_shape: Shape, eps: float = 1e-5, *, target: str | None = None) -> None:
        self.normalized_shape = normalized_shape
        self.eps = eps
        super().__init__(target=target)

    def forward(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return self._normalise(x, None, weight, bias)[0]


class FusedAddLayerNormFwdOp(RowFwdOp):
    """`LayerNormFwdOp` of ``x + residual``. It returns that, and the sum."""

    centered = True
    strided_inputs = ("x", "residual")

    def __init__(self, normalized_shape: Shape, eps: float = 1e-5, *, target: str | None = None) -> None:
        self.normalized_shape = normalized_shape
        self.eps = eps
        super().__init__(target=target)

    def forward(
        self, x: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._normalise(x, residual, weight, bias)


class AdaLayerNormFwdOp(RowFwdOp):
    """``layer_norm(x) * (1 + scale) + shift`` over the last axis, with a row of each for each sample."""

    centered = True
    unit_offset = True
    strided_inputs = ("x",)

    def __init__(self, eps: float = 1e-6, *, target: str | None = None) -> None:
        self.eps = eps
        super().__init__(target=target)

    def forward(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return self._normalise(x, None, scale, shift)[0]

    def _width_of(self, x: Tensor) -> int:
        return x.shape[-1]


class LayerNormBwdOp(RowBwdOp):
    """The gradients of `LayerNormFwdOp`. ``grad_summed`` is added to that of ``x``."""

    centered = True

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        needs_weight: bool = True,
        needs_bias: bool = True,
        target: str | None = None,
    ) -> None:
        self.normalized_shape = normalized_shape
        self.eps = eps
        self.needs_weight = needs_weight
        self.needs_bias = needs_bias
        super().__init__(target=target)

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

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        needs_weight: bool = True,
        needs_bias: bool = True,
        target: str | None = None,
    ) -> None:
        self.normalized_shape = normalized_shape
        self.eps = eps
        self.needs_weight = needs_weight
        self.needs_bias = needs_bias
        super().__init__(target=target)
        self._gradient = LayerNormBwdOp(**self.params, target=target)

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
