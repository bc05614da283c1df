"""The family as plain functions, with torch's names and arguments. They follow ``torch.autocast``."""

from typing import Any

import torch
from torch import Tensor

from tileops.core import shared_op
from tileops.gemm.ops.bmm import BmmFwdOp
from tileops.gemm.ops.gemm import GemmFwdOp
from tileops.gemm.ops.linear import LinearFwdOp

__all__ = ["bmm", "linear", "mm"]

_mm = GemmFwdOp(trans_b=False)
_bmm = BmmFwdOp()


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """``torch.mm``. A transposed operand, such as ``weight.T``, is not copied."""
    return _call(_mm, input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """``torch.bmm``. A transposed or expanded operand is not copied."""
    return _call(_bmm, input, mat2)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """``activation(torch.nn.functional.linear(input, weight, bias)) + residual``; see `LinearFwdOp`."""
    return _call(shared_op(LinearFwdOp, activation), input, weight, bias, residual)


def _call(op: Any, *inputs: Tensor | None) -> Tensor:
    result: Tensor = op(*map(_autocast, inputs)) if torch._C._is_any_autocast_enabled() else op(*inputs)
    return result


def _autocast(tensor: Tensor | None) -> Tensor | None:
    if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        device = tensor.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            return tensor.to(torch.get_autocast_dtype(device))
    return tensor
