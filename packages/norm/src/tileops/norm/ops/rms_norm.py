"""RMS norm, with or without a residual added first, and its gradients."""

from dataclasses import KW_ONLY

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

    normalized_shape: Shape
    eps: float | None = None
    _: KW_ONLY
    unit_offset: bool = False

    def forward(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        return self._normalise(x, None, weight, None)[0]


class FusedAddRMSNormFwdOp(RowFwdOp):
    """`RMSNormFwdOp` of ``x + residual``. It returns that, and the sum."""

    centered = False
    strided_inputs = ("x", "residual")

    normalized_shape: Shape
    eps: float | None = None
    _: KW_ONLY
    unit_offset: bool = False

    def forward(self, x: Tensor, residual: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._normalise(x, residual, weight, None)


class RMSNormBwdOp(RowBwdOp):
    """The gradients of `RMSNormFwdOp`. ``grad_summed`` is added to that of ``x``."""

    centered = False

    normalized_shape: Shape
    eps: float | None = None
    _: KW_ONLY
    unit_offset: bool = False
    needs_weight: bool = True

    def forward(
        self, grad_y: Tensor, x: Tensor, weight: Tensor | None = None, grad_summed: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        return self._gradients(grad_y, x, weight, None, grad_summed)[:2]


class FusedAddRMSNormBwdOp(Op):
    """The gradients of `FusedAddRMSNormFwdOp`. Those of ``x`` and the residual are one tensor."""

    strided_inputs = ("grad_y", "grad_summed", "summed")

    normalized_shape: Shape
    eps: float | None = None
    _: KW_ONLY
    unit_offset: bool = False
    needs_weight: bool = True

    def __post_init__(self) -> None:
        self._gradient = RMSNormBwdOp(**self.params, target=self.target)

    def forward(
        self, grad_y: Tensor, grad_summed: Tensor, summed: Tensor, weight: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        gradients = self._gradient(grad_y, summed, weight, grad_summed)
        return gradients[0], *gradients
