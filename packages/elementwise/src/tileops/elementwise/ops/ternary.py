"""Pointwise functions of three operands. One that is a number is a param, and its input is left out."""

from math import isinf
from typing import Any

import torch
from torch import Tensor

from tileops.elementwise.ops.pointwise import Number, PointwiseOp, either


def _check_fit(op: PointwiseOp, *numbers: Number | None, floats_too: bool = False) -> None:
    """Raise, as torch does, for a number that would be stored and that the result cannot hold."""
    result: Any = op.last_call.binding.outputs["y"]
    dtype = result.dtype
    if dtype == torch.bool or (dtype.is_floating_point and not floats_too):
        return
    most = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    for number in numbers:
        if number is not None and not (
            -most - 1 <= number <= most or (dtype.is_floating_point and isinf(number))
        ):
            raise ValueError(f"{op.spec.name}: a number must fit in {dtype}, got {number}")


class WhereFwdOp(PointwiseOp):
    """``torch.where``. ``if_true`` and ``if_false`` stand in for ``x`` and ``other``."""

    strided_inputs = ("condition", "x", "other")

    def __init__(
        self, *, if_true: Number | None = None, if_false: Number | None = None, target: str | None = None
    ) -> None:
        self.if_true = if_true
        self.if_false = if_false
        super().__init__(target=target)

    def forward(self, condition: Tensor, x: Tensor | None = None, other: Tensor | None = None) -> Tensor:
        _check_fit(self, self.if_true, self.if_false)
        return self._apply("where", condition, either(x, self.if_true), either(other, self.if_false))


class ClampFwdOp(PointwiseOp):
    """``torch.clamp``, between the numbers ``min`` and ``max`` or the tensors ``low`` and ``high``."""

    strided_inputs = ("x", "low", "high")

    def __init__(
        self, min: float | None = None, max: float | None = None, *, target: str | None = None
    ) -> None:
        self.min = min
        self.max = max
        super().__init__(target=target)

    def forward(self, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
        _check_fit(self, self.min, self.max)
        return self._apply("clamp", x, either(low, self.min), either(high, self.max))


class LerpFwdOp(PointwiseOp):
    """``torch.lerp``. ``scalar`` stands in for ``weight``."""

    strided_inputs = ("x", "end", "weight")

    def __init__(self, *, scalar: float | None = None, target: str | None = None) -> None:
        self.scalar = scalar
        super().__init__(target=target)

    def forward(self, x: Tensor, end: Tensor, weight: Tensor | None = None) -> Tensor:
        return self._apply("lerp", x, end, either(weight, self.scalar))


class MaskedFillFwdOp(PointwiseOp):
    """``torch.masked_fill``, with a number."""

    strided_inputs = ("x", "mask")

    def __init__(self, value: Number, *, target: str | None = None) -> None:
        self.value = value
        super().__init__(target=target)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        _check_fit(self, self.value, floats_too=True)
        return self._apply("where", mask, bool(self.value) if x.dtype == torch.bool else self.value, x)
