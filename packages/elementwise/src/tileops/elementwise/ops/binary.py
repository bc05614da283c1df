"""Pointwise functions of two operands. The second is the input ``other``, or else the param ``scalar``."""

from dataclasses import KW_ONLY
from typing import ClassVar, Literal

from torch import Tensor

from tileops.elementwise.ops.pointwise import Application, Operand, PointwiseOp, Scalar, tensor_or_scalar

# Torch special-cases these exponents too, which decides what -0 and -inf give.
_POWERS: dict[object, str] = {2: "square", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
_DIVISIONS = {None: "div", "trunc": "trunc_divide", "floor": "floor_divide"}


class _BinaryOp(PointwiseOp):
    formula: ClassVar[str]
    strided_inputs = ("x", "other")

    _: KW_ONLY
    scalar: Scalar | None = None

    def forward(self, x: Tensor, other: Tensor | None = None) -> Tensor:
        return self._apply(*self._application(x, other))

    def _application(self, x: Tensor, other: Tensor | None) -> Application:
        return self.formula, x, tensor_or_scalar(other, self.scalar)


class _ScaledOp(_BinaryOp):
    alpha: float = 1

    def _application(self, x: Tensor, other: Tensor | None) -> Application:
        return self.formula, x, tensor_or_scalar(other, self.scalar), self.alpha


class AddFwdOp(_ScaledOp):
    """``torch.add``."""

    formula = "add"

    def _gradient(self, grad_y: Tensor, formula: str, argument: int, arguments: list[Operand]) -> Tensor:
        return grad_y if self.alpha == 1 else super()._gradient(grad_y, formula, argument, arguments)


class SubFwdOp(_ScaledOp):
    """``torch.sub``."""

    formula = "sub"


class MulFwdOp(_BinaryOp):
    """``torch.mul``."""

    formula = "mul"


class DivFwdOp(_BinaryOp):
    """``torch.div``."""

    rounding_mode: Literal["trunc", "floor"] | None = None

    def _application(self, x: Tensor, other: Tensor | None) -> Application:
        return _DIVISIONS[self.rounding_mode], x, tensor_or_scalar(other, self.scalar)


class PowFwdOp(_BinaryOp):
    """``torch.pow``, for a floating-point result."""

    def _application(self, x: Tensor, other: Tensor | None) -> Application:
        if self.scalar in _POWERS:
            return _POWERS[self.scalar], x
        return "pow", x, tensor_or_scalar(other, self.scalar)


class RemainderFwdOp(_BinaryOp):
    """``torch.remainder``."""

    formula = "remainder"


class FloorDivideFwdOp(_BinaryOp):
    """``torch.floor_divide``."""

    formula = "floor_divide"


class MaximumFwdOp(_BinaryOp):
    """``torch.maximum``."""

    formula = "maximum"


class MinimumFwdOp(_BinaryOp):
    """``torch.minimum``."""

    formula = "minimum"


class EqFwdOp(_BinaryOp):
    """``torch.eq``."""

    formula = "eq"


class NeFwdOp(_BinaryOp):
    """``torch.ne``."""

    formula = "ne"


class LtFwdOp(_BinaryOp):
    """``torch.lt``."""

    formula = "lt"


class LeFwdOp(_BinaryOp):
    """``torch.le``."""

    formula = "le"


class GtFwdOp(_BinaryOp):
    """``torch.gt``."""

    formula = "gt"


class GeFwdOp(_BinaryOp):
    """``torch.ge``."""

    formula = "ge"


class LogicalAndFwdOp(_BinaryOp):
    """``torch.logical_and``."""

    formula = "logical_and"


class LogicalOrFwdOp(_BinaryOp):
    """``torch.logical_or``."""

    formula = "logical_or"


class LogicalXorFwdOp(_BinaryOp):
    """``torch.logical_xor``."""

    formula = "logical_xor"


class BitwiseAndFwdOp(_BinaryOp):
    """``torch.bitwise_and``."""

    formula = "bitwise_and"


class BitwiseOrFwdOp(_BinaryOp):
    """``torch.bitwise_or``."""

    formula = "bitwise_or"


class BitwiseXorFwdOp(_BinaryOp):
    """``torch.bitwise_xor``."""

    formula = "bitwise_xor"


class PReLUFwdOp(PointwiseOp):
    """``torch.nn.functional.prelu``: a leaky ReLU with one slope, or one for each channel of axis 1."""

    strided_inputs = ("x", "weight")

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._apply(*self._application(x, weight))

    def _application(self, x: Tensor, weight: Tensor) -> Application:
        shape = [weight.shape[0] if axis == 1 else 1 for axis in range(x.dim())]
        return "leaky_relu", x, weight.view(shape)

    def _gradient(self, grad_y: Tensor, formula: str, argument: int, arguments: list[Operand]) -> Tensor:
        gradient = super()._gradient(grad_y, formula, argument, arguments)
        if argument == 0:
            return gradient
        # Autograd sums over the leading axes, so the channels go last.
        return gradient.movedim(1, -1) if gradient.dim() > 1 else gradient.unsqueeze(-1)
