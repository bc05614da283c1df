"""Pointwise functions of three operands. One that is a scalar is a param, and its input is left out."""

from dataclasses import KW_ONLY
from math import inf, isinf
from typing import Any

import torch
from torch import Tensor

from tileops.elementwise.ops.pointwise import Application, Operand, PointwiseOp, Scalar, tensor_or_scalar


def _check_range(op: PointwiseOp, *scalars: Scalar | None, floats_too: bool = False) -> None:
    """Raise, as torch does, for a scalar that would be stored and that the output cannot hold."""
    output: Any = op.last_call.binding.outputs["y"]
    dtype = output.dtype
    if dtype == torch.bool or (dtype.is_floating_point and not floats_too):
        return
    largest = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    for scalar in scalars:
        if scalar is None or (dtype.is_floating_point and isinf(scalar)):
            continue
        if not -largest - 1 <= scalar <= largest:
            raise ValueError(f"{op.spec.name}: a scalar must fit in {dtype}, got {scalar}")


class WhereFwdOp(PointwiseOp):
    """``torch.where``. ``if_true`` and ``if_false`` stand in for ``x`` and ``other``."""

    strided_inputs = ("condition", "x", "other")

    _: KW_ONLY
    if_true: Scalar | None = None
    if_false: Scalar | None = None

    def forward(self, condition: Tensor, x: Tensor | None = None, other: Tensor | None = None) -> Tensor:
        _check_range(self, self.if_true, self.if_false)
        return self._apply(*self._application(condition, x, other))

    def _application(self, condition: Tensor, x: Tensor | None, other: Tensor | None) -> Application:
        return "where", condition, tensor_or_scalar(x, self.if_true), tensor_or_scalar(other, self.if_false)


class ClampFwdOp(PointwiseOp):
    """``torch.clamp``, between the scalars ``min`` and ``max`` or the tensors ``low`` and ``high``."""

    strided_inputs = ("x", "low", "high")

    min: float | None = None
    max: float | None = None

    def forward(self, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
        _check_range(self, self.min, self.max)
        return self._apply(*self._application(x, low, high))

    def _application(self, x: Tensor, low: Tensor | None, high: Tensor | None) -> Application:
        return "clamp", x, tensor_or_scalar(low, self.min), tensor_or_scalar(high, self.max)

    def _gradient(self, grad_y: Tensor, formula: str, argument: int, arguments: list[Operand]) -> Tensor:
        x, low, high = arguments
        bounded = [x, -inf if low is None else low, inf if high is None else high]
        return super()._gradient(grad_y, formula, argument, bounded)


class LerpFwdOp(PointwiseOp):
    """``torch.lerp``. ``scalar`` stands in for ``weight``."""

    strided_inputs = ("x", "end", "weight")

    _: KW_ONLY
    scalar: float | None = None

    def forward(self, x: Tensor, end: Tensor, weight: Tensor | None = None) -> Tensor:
        return self._apply(*self._application(x, end, weight))

    def _application(self, x: Tensor, end: Tensor, weight: Tensor | None) -> Application:
        return "lerp", x, end, tensor_or_scalar(weight, self.scalar)


class MaskedFillFwdOp(PointwiseOp):
    """``torch.masked_fill``, with a scalar."""

    strided_inputs = ("x", "mask")

    value: Scalar

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        _check_range(self, self.value, floats_too=True)
        return self._apply("where", mask, bool(self.value) if x.dtype == torch.bool else self.value, x)

    def _application(self, x: Tensor, mask: Tensor) -> Application:
        return "where", mask, self.value, x

    def _argument_of(self, name: str) -> int:
        return 2 if name == "x" else 0


class MaskedFillTensorFwdOp(PointwiseOp):
    """``torch.masked_fill``, with a tensor without axes as the value."""

    strided_inputs = ("x", "mask", "value")

    def forward(self, x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
        return self._apply(*self._application(x, mask, value))

    def _application(self, x: Tensor, mask: Tensor, value: Tensor) -> Application:
        return "where", mask, value, x

    def _argument_of(self, name: str) -> int:
        return ("mask", "value", "x").index(name)
