"""The family in plain torch, in the dtypes of its inputs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tileops.core.accuracy import accumulated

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


def reduce_bwd(
    grad_y: Tensor,
    x: Tensor,
    grad_mean: Tensor | None = None,
    *,
    reduction: str,
    dim: Dims,
    correction: float,
    ord: float,
) -> Tensor:
    over: dict[str, Any] = {"dim": _axes(dim, x), "keepdim": True}
    count = x.numel() // max(grad_y.numel(), 1)
    exact = torch.promote_types(x.dtype, torch.float32)
    values, grad = x.to(exact), grad_y.to(exact)
    if not x.numel():
        return torch.empty_like(x, memory_format=torch.contiguous_format)
    if reduction == "mean":
        grad = (grad / count).expand(x.shape)
    elif reduction in ("var", "std"):
        if reduction == "std":
            std = values.std(**over, correction=correction)
            grad = (grad / (2 * std)).masked_fill(std == 0, 0)
        grad = 2 * grad * (values - values.mean(**over)) / max(count - correction, 0)
    elif reduction == "prod":
        is_zero = values == 0
        factors = values.masked_fill(is_zero, 1)
        grad = grad * prod_fwd(factors, dim=dim, keepdim=True, dtype=None) / factors
        grad = grad.masked_fill(is_zero.sum(**over) > is_zero, 0)
    elif reduction != "vector_norm":
        ties = values == getattr(torch, reduction)(values, **over)
        grad = grad / ties.sum(**over) * ties
    else:
        norm = torch.linalg.vector_norm(values, ord, **over)
        if math.isinf(ord):
            ties = values.abs() == norm
            grad = grad / ties.sum(**over) * ties * values.sign()
        else:
            slope = values / norm if ord == 2 else ((values.abs() / norm) ** (ord - 1)).copysign(values)
            grad = (grad * slope).masked_fill((values == 0) & (ord != 2) | (norm == 0) | (ord == 0), 0)
    grad_x = grad.to(x.dtype)
    return (grad_x if grad_mean is None else grad_x + grad_mean.to(exact) / count).to(x.dtype).contiguous()


def cumprod_bwd(grad_y: Tensor, x: Tensor, y: Tensor, *, dim: int) -> Tensor:
    exact = accumulated(x).dtype
    sums, factors, products = (torch.atleast_1d(t).movedim(dim, 0).to(exact) for t in (grad_y, x, y))
    sums = sums.clone()
    for i in reversed(range(len(sums) - 1)):
        sums[i] += factors[i + 1] * sums[i + 1]
    sums[1:] *= products[:-1]
    grad_x: Tensor = sums.movedim(0, dim).reshape(x.shape).to(x.dtype)
    return grad_x.contiguous()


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


def _shares_of_classes(
    log_probs: Tensor, labels: Tensor, weight: Tensor | None, label_smoothing: float
) -> tuple[Tensor, Tensor]:
    """Return each class's weighted share of its row's target, and the weight of each row's label."""
    classes, exact = log_probs.shape[-1], torch.promote_types(log_probs.dtype, torch.float32)
    weights = log_probs.new_ones(classes, dtype=exact) if weight is None else weight.detach().to(exact)
    is_label = torch.arange(classes, device=labels.device) == labels[..., None]
    shares = is_label.to(exact) * (1 - label_smoothing) + label_smoothing / classes
    return (shares * weights).masked_fill(shares == 0, 0), weights[labels.clamp(0, classes - 1)]


def nll_loss_fwd(
    log_probs: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> tuple[Tensor, Tensor | None]:
    shares, row_weights = _shares_of_classes(log_probs, labels, weight, label_smoothing)
    ignored = labels == ignore_index
    losses = -(shares * log_probs.masked_fill(shares == 0, 0)).sum(-1).masked_fill(ignored, 0)
    losses = losses.masked_fill(_is_out_of_range(log_probs, labels, ignore_index), math.nan)
    if reduction != "mean":
        return (losses if reduction == "none" else losses.sum()).to(log_probs.dtype), None
    counted = row_weights.masked_fill(ignored, 0).sum()
    return (losses.sum() / counted).to(log_probs.dtype), counted


def nll_loss_bwd(
    grad_loss: Tensor,
    log_probs: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    counted: Tensor | None = None,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    shares, _ = _shares_of_classes(log_probs, labels, weight, label_smoothing)
    scale = grad_loss.to(shares.dtype) if counted is None else grad_loss.to(shares.dtype) / counted
    grad = (-scale[..., None] * shares).masked_fill((shares == 0) | (labels == ignore_index)[..., None], 0)
    out_of_range = _is_out_of_range(log_probs, labels, ignore_index)[..., None]
    return grad.masked_fill(out_of_range, math.nan).to(log_probs.dtype)
