"""The family as plain functions, with torch's names and arguments.

Under ``torch.autocast``, those that take a ``dtype`` give float32 where torch's do.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileops.core import Op, shared_op
from tileops.reduction.ops import reduce, scan
from tileops.reduction.ops.cross_entropy import CrossEntropyFwdOp, Reduction
from tileops.reduction.ops.softmax import LogSoftmaxFwdOp, LogSumExpFwdOp, SoftmaxFwdOp

Dims = int | Sequence[int] | None


def _call(op_type: type[Op], x: Tensor, *params: Any, **named: Any) -> Tensor:
    y: Tensor = shared_op(op_type, *params, **named)(x)
    return y


def _autocast(
    x: Tensor, dtype: torch.dtype | None, devices: tuple[str, ...] = ("cuda",)
) -> torch.dtype | None:
    if (
        dtype is None
        and torch._C._is_any_autocast_enabled()
        and isinstance(x, Tensor)
        and x.is_floating_point()
    ):
        return (
            torch.float32 if x.device.type in devices and torch.is_autocast_enabled(x.device.type) else None
        )
    return dtype


def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _call(SoftmaxFwdOp, input, dim, dtype=_autocast(input, dtype))


def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _call(LogSoftmaxFwdOp, input, dim, dtype=_autocast(input, dtype))


def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    return _call(LogSumExpFwdOp, input, dim, keepdim)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """``torch.nn.functional.cross_entropy`` with classes on axis 1. ``dtype`` is that of the loss."""
    logits = input.movedim(1, -1) if isinstance(input, Tensor) and input.dim() > 2 else input
    dtype = _autocast(input, dtype, ("cuda", "cpu"))
    loss: Tensor = shared_op(CrossEntropyFwdOp, ignore_index, reduction, label_smoothing, dtype=dtype)(
        logits, target
    )
    return loss


def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return _call(reduce.SumFwdOp, input, dim, keepdim, dtype=_autocast(input, dtype))


def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return _call(reduce.MeanFwdOp, input, dim, keepdim, dtype=dtype)


def prod(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return _call(reduce.ProdFwdOp, input, dim, keepdim, dtype=_autocast(input, dtype))


def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _call(reduce.AmaxFwdOp, input, dim, keepdim)


def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _call(reduce.AminFwdOp, input, dim, keepdim)


def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _call(reduce.AllFwdOp, input, dim, keepdim)


def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _call(reduce.AnyFwdOp, input, dim, keepdim)


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _call(reduce.ArgmaxFwdOp, input, dim, keepdim)


def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _call(reduce.ArgminFwdOp, input, dim, keepdim)


def var(input: Tensor, dim: Dims = None, *, correction: float = 1, keepdim: bool = False) -> Tensor:
    return _call(reduce.VarFwdOp, input, dim, correction=correction, keepdim=keepdim)


def std(input: Tensor, dim: Dims = None, *, correction: float = 1, keepdim: bool = False) -> Tensor:
    return _call(reduce.StdFwdOp, input, dim, correction=correction, keepdim=keepdim)


def var_mean(
    input: Tensor, dim: Dims = None, *, correction: float = 1, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    variance, average = shared_op(reduce.VarMeanFwdOp, dim, correction=correction, keepdim=keepdim)(input)
    return variance, average


def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    return _call(reduce.CountNonzeroFwdOp, input, dim)


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return _call(reduce.VectorNormFwdOp, x, ord, dim, keepdim, dtype=_autocast(x, dtype))


def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _call(scan.CumsumFwdOp, input, dim, dtype=_autocast(input, dtype))


def cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _call(scan.CumprodFwdOp, input, dim, dtype=_autocast(input, dtype))
