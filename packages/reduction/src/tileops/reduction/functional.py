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
from tileops.reduction.ops.nll_loss import NLLLossFwdOp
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
        and x.dtype != torch.float64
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


def _classes_last(input: Tensor) -> Tensor:
    return input.movedim(1, -1) if isinstance(input, Tensor) and input.dim() > 2 else input


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """``torch.nn.functional.cross_entropy`` with classes on axis 1. ``dtype`` is that of the loss."""
    logits = _classes_last(input)
    dtype = _autocast(input, dtype, ("cuda", "cpu"))
    if weight is not None:
        if isinstance(input, Tensor) and dtype not in (None, input.dtype, torch.float32):
            raise ValueError(f"cross_entropy: dtype must be that of the input or float32, got {dtype}")
        nll = shared_op(NLLLossFwdOp, ignore_index, reduction, label_smoothing)
        log_probs = _call(LogSoftmaxFwdOp, logits, -1, dtype=torch.float32)
        weighted: Tensor = nll(log_probs, target, _as_dtype(weight, torch.float32))[0]
        return weighted.to(dtype or input.dtype)
    loss: Tensor = shared_op(CrossEntropyFwdOp, ignore_index, reduction, label_smoothing, dtype=dtype)(
        logits, target
    )
    return loss


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """``torch.nn.functional.nll_loss``, with classes on axis 1."""
    dtype = _autocast(input, None, ("cuda", "cpu"))
    op = shared_op(NLLLossFwdOp, ignore_index, reduction)
    loss: Tensor = op(_as_dtype(_classes_last(input), dtype), target, _as_dtype(weight, dtype))[0]
    return loss


def _as_dtype(tensor: Any, dtype: torch.dtype | None) -> Any:
    return tensor.to(dtype) if dtype is not None and isinstance(tensor, Tensor) else tensor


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


def _variance_op(
    op_type: type[Op], dim: Dims | bool, unbiased: bool | None, keepdim: bool, correction: float | None
) -> Op:
    if isinstance(dim, bool) and unbiased is None:  # As in `torch.var(x, False)`.
        dim, unbiased = None, dim
    if unbiased is not None and correction not in (None, 1):
        raise TypeError(f"{op_type.spec.name}: give unbiased or correction, not both")
    if not isinstance(unbiased, bool | None):
        raise TypeError(f"{op_type.spec.name}: unbiased must be a bool, got {unbiased!r}")
    correction = 0 if unbiased is False else 1 if correction is None else correction
    return shared_op(op_type, dim, correction=correction, keepdim=keepdim)


def var(
    input: Tensor,
    dim: Dims | bool = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = 1,
) -> Tensor:
    y: Tensor = _variance_op(reduce.VarFwdOp, dim, unbiased, keepdim, correction)(input)
    return y


def std(
    input: Tensor,
    dim: Dims | bool = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = 1,
) -> Tensor:
    y: Tensor = _variance_op(reduce.StdFwdOp, dim, unbiased, keepdim, correction)(input)
    return y


def var_mean(
    input: Tensor,
    dim: Dims | bool = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = 1,
) -> tuple[Tensor, Tensor]:
    variance, average = _variance_op(reduce.VarMeanFwdOp, dim, unbiased, keepdim, correction)(input)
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
