"""The convolutions as plain functions, with torch's names and arguments. They follow autocast."""

from collections.abc import Sequence

from torch import Tensor

from tileops.convolution.ops.ranks import Conv1dFwdOp, Conv2dFwdOp, Conv3dFwdOp
from tileops.core import Op, shared_op
from tileops.core.tensors import autocast

_Ints = int | Sequence[int]


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Ints = 1,
    padding: _Ints | str = 0,
    dilation: _Ints = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """``activation(torch.nn.functional.conv1d(...) + residual)``, in the memory format of ``input``."""
    op = shared_op(Conv1dFwdOp, *map(_param, (stride, padding, dilation)), groups, activation=activation)
    return _call(op, 1, input, weight, bias, residual)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Ints = 1,
    padding: _Ints | str = 0,
    dilation: _Ints = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """``activation(torch.nn.functional.conv2d(...) + residual)``, in the memory format of ``input``."""
    op = shared_op(Conv2dFwdOp, *map(_param, (stride, padding, dilation)), groups, activation=activation)
    return _call(op, 2, input, weight, bias, residual)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Ints = 1,
    padding: _Ints | str = 0,
    dilation: _Ints = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """``activation(torch.nn.functional.conv3d(...) + residual)``, in the memory format of ``input``."""
    op = shared_op(Conv3dFwdOp, *map(_param, (stride, padding, dilation)), groups, activation=activation)
    return _call(op, 3, input, weight, bias, residual)


def _param(value: _Ints | str) -> _Ints | str:
    """To torch, a sequence of one number stands for every axis."""
    return value[0] if isinstance(value, tuple | list) and len(value) == 1 else value


def _call(
    op: Op, rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    if isinstance(x, Tensor) and x.dim() == rank + 1:  # It has no batch axis.
        return _call(
            op, rank, x[None], weight, bias, residual[None] if isinstance(residual, Tensor) else residual
        )[0]
    y: Tensor = op(*autocast(x, weight, bias, residual))
    return y
