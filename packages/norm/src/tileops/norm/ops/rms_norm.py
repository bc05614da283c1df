"""RMS norm, with or without a residual added first, and its gradients."""

from torch import Tensor

from tileops.core import Op
from tileops.norm.ops.rows import RowBwdOp, RowFwdOp
from tileops.norm.reference import Shape


class RMSNormFwdOp(RowFwdOp):
    """``torch.nn.functional.rms_norm``, in float32 up to its one rounding.

    Args:
        unit_offset: Multiply by ``1 + weight``, as Gemma does.
    """

    centered = False
    strided_inputs = ("x",)

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float | None = None,
        *,
        unit_offset: bool = False,
        target: str | None = None,
    ) -> None:
        self.normalized_shape = normalized_shape
        self.eps = eps
        self.unit_offset = unit_offset
        super().__init__(target=target)

    def forward(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        return self._normalise(x, None, weight, None)[0]


class FusedAddRMSNormFwdOp(RowFwdOp):
    """`RMSNormFwdOp` of ``x + residual``. It returns that, and the sum."""

    centered = False
    strided_inputs = ("x", "residual")

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float | None = None,
        *,
        unit_offset: bool = False,
        target: str | None = None,
    ) -> None:
        self.normalized_shape = normalized_shape
        self.eps = eps
        self.unit_offset = unit_offset
        super().__init__(target=target)

    def forward(self, x: Tensor, residual: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._normalise(x, residual, weight, None)


class RMSNormBwdOp(RowBwdOp):
    """The gradients of `RMSNormFwdOp`. ``grad_summed`` is added to that of ``x``."""

    centered = False

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float | None = None,
        *,
        unit_offset: bool = False,
        needs_weight: bool = True,
        target: str | None = None,
    ) -> None:
        self.normalized_shape = normalized_shape
        self.eps = eps
        self.unit_offset = unit_offset
        self.needs_weight = needs_weight
        super().__init__(target=target)

    def forward(
        self, grad_y: Tensor, x: Tensor, weight: Tensor | None = None, grad_summed: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        return self._gradients(grad_y, x, weight, None, grad_summed)[:2]


class FusedAddRMSNormBwdOp(Op):
    """The gradients of `FusedAddRMSNormFwdOp`. Those of ``x`` and the residual are one tensor."""

    strided_inputs = ("grad_y", "grad_summed", "summed")

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float | None = None,
        *,
        unit_offset: bool = False,
        needs_weight: bool = True,
        target: str | None = None,
    ) -> None:
        self.normalized_shape = normalized_shape
        self.eps = eps
        self.unit_offset = unit_offset
        self.needs_weight = needs_weight
        super().__init__(target=target)
        self._gradient = RMSNormBwdOp(**self.params, target=target)

    def forward(
        self, grad_y: Tensor, grad_summed: Tensor, summed: Tensor, weight: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        gradients = self._gradient(grad_y, summed, weight, grad_summed)
        return gradients[0], *gradients
