"""Pools that fit their windows to the output's size, and their gradient."""

from dataclasses import KW_ONLY
from typing import Any

from torch import Tensor

from tileops.core import shared_op
from tileops.pool.kernels.call_spec import Windows
from tileops.pool.ops.windowed import Wanted, WindowedOp, shaped_like

_WINDOWS = Windows(("adaptive", "adaptive"))


class AdaptivePool2dBwdOp(WindowedOp):
    """The gradient of an adaptive max pool that gave ``indices``, or without those, of an average pool.

    Of ``x`` it reads only the shape.
    """

    _: KW_ONLY
    channels_last: bool = False

    def forward(self, grad_y: Tensor, x: Tensor, indices: Tensor | None = None) -> Tensor:
        return self._unpool(_WINDOWS, grad_y, x, indices, self.channels_last)


class _AdaptiveOp(WindowedOp):
    output_size: int | tuple[int, int]
    _: KW_ONLY
    channels_last: bool = False

    def backward(
        self, wanted: Wanted, /, grad_y: Tensor, indices: Tensor | None = None, **_: Any
    ) -> dict[str, Tensor]:
        op = shared_op(AdaptivePool2dBwdOp, channels_last=self.channels_last, target=self.target)
        return {"x": op(grad_y, shaped_like(wanted["x"].shape, grad_y), indices)}


class AdaptiveAvgPool2dFwdOp(_AdaptiveOp):
    """The mean of each of ``output_size`` windows, which cover two axes and may overlap."""

    def forward(self, x: Tensor) -> Tensor:
        return self._pool("mean", _WINDOWS, x, self.channels_last)[0]


class AdaptiveMaxPool2dIndicesFwdOp(_AdaptiveOp):
    """The maximum of each of ``output_size`` windows, and its position in the channel."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y, indices = self._pool("argmax", _WINDOWS, x, self.channels_last)
        return y, indices


class AdaptiveMaxPool2dFwdOp(_AdaptiveOp):
    """The maximum of each of ``output_size`` windows, which cover two axes and may overlap."""

    def forward(self, x: Tensor) -> Tensor:
        return self._pool("max", _WINDOWS, x, self.channels_last)[0]

    def backward(self, wanted: Wanted, /, grad_y: Tensor, x: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        _, indices = shared_op(AdaptiveMaxPool2dIndicesFwdOp, **self.params, target=self.target)(x.detach())
        return super().backward(wanted, grad_y, indices)
