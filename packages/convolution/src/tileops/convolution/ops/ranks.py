"""The convolutions with torch's shapes. They view their tensors as those of `ConvFwdOp` and `ConvBwdOp`.

The outputs of an op with kernels are contiguous. So these are compositions, whose output can be a view.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import torch
from torch import Tensor

from tileops.convolution.ops.conv import ConvBwdOp, ConvFwdOp, ConvolutionOp
from tileops.convolution.window import per_axis
from tileops.core import shared_op
from tileops.manifest import TensorMeta


class _RankedConvOp(ConvolutionOp):
    strided_inputs = ("x", "weight", "residual")

    stride: int | tuple[int, ...] = 1
    padding: int | tuple[int, ...] | str = 0
    dilation: int | tuple[int, ...] = 1
    groups: int = 1
    _: KW_ONLY
    activation: str | None = None

    def __post_init__(self) -> None:
        self._by_format = {last: ConvFwdOp(**self._stage_params(last)) for last in (False, True)}

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        last = _is_channels_last(x)
        y = self._by_format[last](_in_memory(x, last), _as_5d(weight), bias, _in_memory(residual, last))
        y = _like(x, y, last)
        # Autograd forbids an in-place op, such as a ReLU, on a view that was made inside its node.
        is_in_node = not torch.is_grad_enabled() and any(
            tensor is not None and tensor.requires_grad for tensor in (x, weight, bias, residual)
        )
        return y.detach() if is_in_node else y

    def backward(
        self,
        wanted: Mapping[str, TensorMeta],
        /,
        grad_y: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
    ) -> Mapping[str, Tensor | None]:
        last = _is_channels_last(x)
        needs = {f"needs_{name}": name in wanted for name in ("x", "weight", "bias")}
        if self.activation is None:
            bias = residual = None
        grad_x, grad_weight, grad_bias, grad_z = shared_op(ConvBwdOp, **self._stage_params(last), **needs)(
            _in_memory(grad_y, last), _in_memory(x, last), _as_5d(weight), bias, _in_memory(residual, last)
        )
        return {
            "x": None if grad_x is None else _like(x, grad_x, last),
            "weight": None if grad_weight is None else grad_weight.view(weight.shape),
            "bias": grad_bias,
            "residual": grad_y if grad_z is None else _like(x, grad_z, last),
        }

    def _stage_params(self, channels_last: bool) -> dict[str, Any]:
        rank = len(self.spec.inputs[0].shape.choose({}).terms) - 2

        def three(value: int | tuple[int, ...], neutral: int) -> tuple[int, ...]:
            return (neutral,) * (3 - rank) + per_axis(value, rank)

        padding = 0 if self.padding == "valid" else self.padding
        return {
            "stride": three(self.stride, 1),
            "padding": padding if isinstance(padding, str) else three(padding, 0),
            "dilation": three(self.dilation, 1),
            "groups": self.groups,
            "activation": self.activation,
            "channels_last": channels_last,
            "target": self.target,
        }


class Conv1dFwdOp(_RankedConvOp):
    """``activation(conv1d(x, weight, bias) + residual)``, in float32 up to its one rounding.

    If the channels of ``x`` are its innermost axis in memory, so are those of the result.

    Args:
        padding: The zeros at each end, or ``"valid"`` for none, or ``"same"`` to keep the length.
        activation: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"silu"`` or None.
    """


class Conv2dFwdOp(_RankedConvOp):
    """`Conv1dFwdOp` over height and width. It keeps ``torch.channels_last``."""


class Conv3dFwdOp(_RankedConvOp):
    """`Conv1dFwdOp` over depth, height and width. It keeps ``torch.channels_last_3d``."""


def _is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.stride(1) == 1


def _as_5d(tensor: Tensor) -> Tensor:
    return tensor[(slice(None), slice(None), *[None] * (5 - tensor.dim()))]


def _in_memory(image: Tensor | None, channels_last: bool) -> Tensor | None:
    if image is None:
        return None
    return _as_5d(image).permute(0, 2, 3, 4, 1) if channels_last else _as_5d(image)


def _like(x: Tensor, image: Tensor, channels_last: bool) -> Tensor:
    """Undo `_in_memory`, for an image with as many axes as ``x``."""
    rank = x.dim() - 2
    if channels_last:
        return image.view(image.shape[0], *image.shape[4 - rank :]).permute(0, rank + 1, *range(1, rank + 1))
    return image.view(*image.shape[:2], *image.shape[5 - rank :])
