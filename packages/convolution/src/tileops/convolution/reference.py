"""The ops in plain torch, in the dtype of their inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tileops.convolution.window import PerAxis, paddings

_aten = torch.ops.aten
# Each activation, and its derivative times a gradient.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "relu": (F.relu, partial(_aten.threshold_backward, threshold=0)),
    "silu": (F.silu, _aten.silu_backward),
    "gelu": (F.gelu, _aten.gelu_backward),
    "gelu_tanh": (partial(F.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh")),
}


def conv3d_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
    activation: str | None,
) -> Tensor:
    """It pads by itself, since torch's backends differ in whether a padded zero meets an infinite weight."""
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3]
    z = convolve(
        _padded(x, paddings(padding, weight.shape[2:], dilation)), weight, bias, stride, 0, dilation, groups
    )
    z = z if residual is None else z + residual
    return z if activation is None else _ACTIVATIONS[activation][0](z)


conv1d_fwd = conv2d_fwd = conv3d_fwd


def conv_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    channels_last: bool,
    **params: Any,
) -> Tensor:
    axis = 4 if channels_last else 1
    residual = None if residual is None else residual.movedim(axis, 1)
    return conv3d_fwd(x.movedim(axis, 1), weight, bias, residual, **params).movedim(1, axis)


def conv_bwd(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str | None,
    channels_last: bool,
    needs_x: bool,
    needs_weight: bool,
    needs_bias: bool,
    **window: Any,
) -> tuple[Tensor | None, ...]:
    grad_z = grad_y
    if activation is not None:
        z = conv_fwd(x, weight, bias, residual, activation=None, channels_last=channels_last, **window)
        grad_z = _ACTIVATIONS[activation][1](grad_y, z)
    axis = 4 if channels_last else 1
    grad = grad_z.movedim(axis, 1)
    pads = paddings(window["padding"], weight.shape[2:], window["dilation"])
    padded = _padded(x.movedim(axis, 1), pads)
    grad_x, grad_weight, _ = _aten.convolution_backward(
        *(grad, padded, weight, None, window["stride"], (0, 0, 0), window["dilation"]),
        *(False, (0, 0, 0), window["groups"], (needs_x, needs_weight, False)),
    )
    return (
        _padded(grad_x, [(-before, -after) for before, after in pads]).movedim(1, axis) if needs_x else None,
        grad_weight if needs_weight else None,
        grad.sum((0, 2, 3, 4)) if needs_bias else None,
        None if activation is None else grad_z,
    )


def _padded(x: Tensor, pads: list[tuple[int, int]]) -> Tensor:
    return F.pad(x, [pad for both in reversed(pads) for pad in both])
