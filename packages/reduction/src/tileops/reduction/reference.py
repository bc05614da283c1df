"""The family in plain torch, in the dtypes of its inputs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Dims = int | tuple[int, ...] | None


def _axes(dim: Dims, x: Tensor) -> tuple[int, ...]:
    return (dim,) if isinstance(dim, int) else dim or tuple(range(x.dim()))


def _with_dim(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *, dim, **params: function(x, dim, **params)


def _with_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *, dim, **params: function(x, dim=_axes(dim, x), **params)


softmax_fwd = _with_dim(torch.softmax)
log_softmax_fwd = _with_dim(torch.log_softmax)
cumsum_fwd = _with_dim(torch.cumsum)
cumprod_fwd = _with_dim(torch.cumprod)
argmax_fwd = _with_dim(torch.argmax)
argmin_fwd = _with_dim(torch.argmin)

sum_fwd = _with_axes(torch.sum)
mean_fwd = _with_axes(torch.mean)
amax_fwd = _with_axes(torch.amax)
amin_fwd = _with_axes(torch.amin)
all_fwd = _with_dim(torch.all)
any_fwd = _with_dim(torch.any)
var_fwd = _with_axes(torch.var)
std_fwd = _with_axes(torch.std)
count_nonzero_fwd = _with_axes(torch.count_nonzero)
vector_norm_fwd = _with_axes(torch.linalg.vector_norm)


def log_sum_exp_fwd(x: Tensor, *, dim: Dims, keepdim: bool) -> Tensor:
    return torch.logsumexp(x, _axes(dim, x) or 0, keepdim)


def var_mean_fwd(x: Tensor, *, dim: Dims, correction: float, keepdim: bool) -> tuple[Tensor, Tensor]:
    # The mean that torch.var_mean gives beside an infinity depends on the order of the elements.
    return var_fwd(x, dim=dim, correction=correction, keepdim=keepdim), mean_fwd(x, dim=dim, keepdim=keepdim)


def prod_fwd(x: Tensor, *, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    for axis in sorted({d % x.dim() for d in _axes(dim, x)} if x.dim() else {0}, reverse=True):
        x = x.prod(axis, keepdim, dtype=dtype)
    return x


def softmax_bwd(grad_y: Tensor, y: Tensor, *, dim: int) -> Tensor:
    return torch._softmax_backward_data(grad_y, y, dim, y.dtype)


def log_softmax_bwd(grad_y: Tensor, y: Tensor, *, dim: int) -> Tensor:
    return torch._log_softmax_backward_data(grad_y, y, dim, y.dtype)


def log_sum_exp_bwd(grad_y: Tensor, x: Tensor, y: Tensor, *, dim: Dims, keepdim: bool) -> Tensor:
    axes = {d % max(x.dim(), 1) for d in _axes(dim, x)}
    keepdim_shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return grad_y.reshape(keepdim_shape) * (x - y.reshape(keepdim_shape)).exp()


def _is_out_of_range(logits: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    return ((labels < 0) | (labels >= logits.shape[-1])) & (labels != ignore_index)


def cross_entropy_fwd(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    dtype: torch.dtype | None,
) -> Tensor:
    logits = logits if dtype is None else logits.to(dtype)
    out_of_range = _is_out_of_range(logits, labels, ignore_index)
    rows = logits.reshape(-1, logits.shape[-1])
    classes = labels.masked_fill(out_of_range, ignore_index).flatten().long()
    loss = functional.cross_entropy(
        rows, classes, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    if reduction == "none":
        return loss.view(labels.shape).masked_fill(out_of_range, math.nan)
    return loss.masked_fill(out_of_range.any(), math.nan)


def cross_entropy_totals_fwd(logits: Tensor, labels: Tensor, **params: Any) -> tuple[Tensor | None, ...]:
    upcast = logits.detach().to(torch.promote_types(logits.dtype, torch.float32))
    peak = upcast.amax(-1)
    log_total = (upcast - peak.masked_fill(peak == -math.inf, 0)[..., None]).exp().sum(-1).log()
    counted = None
    if params["reduction"] == "mean":
        counted = (labels != params["ignore_index"]).sum().to(upcast.dtype)
    return cross_entropy_fwd(logits, labels, **params), peak, log_total, counted


def cross_entropy_bwd(
    grad_loss: Tensor,
    logits: Tensor,
    labels: Tensor,
    peak: Tensor,
    log_total: Tensor,
    counted: Tensor | None = None,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    dtype: torch.dtype | None,
) -> Tensor:
    classes = logits.shape[-1]
    scale = grad_loss.to(peak.dtype)
    scale = torch.where(labels != ignore_index, scale if counted is None else scale / counted, 0)
    scale = scale.masked_fill(_is_out_of_range(logits, labels, ignore_index), math.nan)
    is_label = torch.arange(classes, device=logits.device) == labels[..., None]
    smoothed_target = is_label.to(peak.dtype) * (1 - label_smoothing) + label_smoothing / classes
    scaled_softmax = (logits - peak[..., None]).exp() * (scale * (-log_total).exp())[..., None]
    return (scaled_softmax - smoothed_target * scale[..., None]).to(logits.dtype)
