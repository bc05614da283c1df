"""Each op in plain torch: the `torch` target, and a peer of the benchmarks."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tileops.core.accuracy import accumulated

Shape = int | tuple[int, ...]
FLOAT32_EPS = torch.finfo(torch.float32).eps
"""The ``eps`` of RMS norm if none is given, which torch takes for 16-bit inputs too."""


def as_shape(normalized_shape: Shape) -> tuple[int, ...]:
    return (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _like_params(x: Tensor, *params: Tensor | None) -> Tensor:
    """Not each of torch's norms takes float32 weights under a 16-bit input."""
    return x.to(next((param.dtype for param in params if param is not None), x.dtype))


def rms_norm_fwd(
    x: Tensor, weight: Tensor | None = None, *, normalized_shape: Shape, eps: float | None, unit_offset: bool
) -> Tensor:
    weight = 1 + _upcast(weight) if unit_offset and weight is not None else weight
    eps = FLOAT32_EPS if eps is None else eps
    return torch.rms_norm(_like_params(x, weight), as_shape(normalized_shape), weight, eps).to(x.dtype)


def layer_norm_fwd(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    normalized_shape: Shape,
    eps: float,
) -> Tensor:
    y = torch.layer_norm(_like_params(x, weight, bias), as_shape(normalized_shape), weight, bias, eps)
    return y.to(x.dtype)


def fused_add_rms_norm_fwd(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    *,
    normalized_shape: Shape,
    eps: float | None,
    unit_offset: bool,
) -> tuple[Tensor, Tensor]:
    summed = x + residual
    y = rms_norm_fwd(summed, weight, normalized_shape=normalized_shape, eps=eps, unit_offset=unit_offset)
    return y, summed


def fused_add_layer_norm_fwd(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    normalized_shape: Shape,
    eps: float,
) -> tuple[Tensor, Tensor]:
    summed = x + residual
    return layer_norm_fwd(summed, weight, bias, normalized_shape=normalized_shape, eps=eps), summed


def ada_layer_norm_fwd(x: Tensor, scale: Tensor, shift: Tensor, *, eps: float) -> Tensor:
    broadcast_shape = (x.shape[0], *[1] * (x.dim() - 2), x.shape[-1])
    x_hat = functional.layer_norm(_upcast(x), x.shape[-1:], eps=eps)
    return (x_hat * (1 + _upcast(scale).reshape(broadcast_shape)) + shift.reshape(broadcast_shape)).to(
        x.dtype
    )


def ada_layer_norm_zero_fwd(x: Tensor, scale: Tensor, shift: Tensor, gate: Tensor, *, eps: float) -> Tensor:
    weight, bias = ((row * gate)[:, None] for row in (1 + _upcast(scale), _upcast(shift)))
    x_hat = functional.layer_norm(_by_sample(x), x.shape[-1:], eps=eps)
    return (x_hat * weight + bias).view(x.shape).to(x.dtype)


def _by_sample(x: Tensor) -> Tensor:
    return _upcast(x).reshape(x.shape[0], prod(x.shape[1:-1]), x.shape[-1])


def _sample_gradients(grad_y: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradient of ``x``, and those of each sample's weight and bias before their rounding."""
    grad, values = _by_sample(grad_y), _by_sample(x)
    grad_x = _row_gradients(grad * weight[:, None], values, None, None, x.shape[-1:], eps, True)[0]
    grad_weight = (grad * functional.layer_norm(values, x.shape[-1:], eps=eps)).sum(1)
    return grad_x.view(x.shape).to(x.dtype), grad_weight, grad.sum(1)


def ada_layer_norm_bwd(grad_y: Tensor, x: Tensor, scale: Tensor, *, eps: float) -> tuple[Tensor, ...]:
    grad_x, *grads = _sample_gradients(grad_y, x, 1 + _upcast(scale), eps)
    return grad_x, *(grad.to(scale.dtype) for grad in grads)


def ada_layer_norm_zero_bwd(
    grad_y: Tensor, x: Tensor, scale: Tensor, shift: Tensor, gate: Tensor, *, eps: float
) -> tuple[Tensor, ...]:
    factor = 1 + _upcast(scale)
    grad_x, grad_weight, grad_bias = _sample_gradients(grad_y, x, factor * gate, eps)
    grads = grad_weight * gate, grad_bias * gate, grad_weight * factor + grad_bias * shift
    return grad_x, *(grad.to(scale.dtype) for grad in grads)


def _row_gradients(
    grad_y: Tensor,
    x: Tensor,
    factor: Tensor | None,
    grad_summed: Tensor | None,
    shape: tuple[int, ...],
    eps: float,
    centered: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradient of ``x``, and those of weight and bias before their rounding."""
    rows = prod(x.shape[: x.dim() - len(shape)]), prod(shape)
    values = _upcast(x).reshape(rows)
    grad = _upcast(grad_y).reshape(rows)
    if centered:
        values = values - values.mean(1, keepdim=True)
    rstd = torch.rsqrt(values.square().mean(1, keepdim=True) + eps)
    x_hat = values * rstd
    weighted = grad if factor is None else grad * factor.flatten()
    grad_x = weighted - x_hat * (weighted * x_hat).mean(1, keepdim=True)
    if centered:
        grad_x = grad_x - weighted.mean(1, keepdim=True)
    grad_x = (grad_x * rstd).reshape(x.shape)
    if grad_summed is not None:
        grad_x = grad_x + grad_summed
    return grad_x.to(x.dtype), (grad * x_hat).sum(0).reshape(shape), grad.sum(0).reshape(shape)


def _gradient_of(param: Tensor | None, gradient: Tensor, needed: bool = True) -> Tensor | None:
    return gradient.to(param.dtype) if needed and param is not None else None


def rms_norm_bwd(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    grad_summed: Tensor | None = None,
    *,
    normalized_shape: Shape,
    eps: float | None,
    unit_offset: bool,
    needs_weight: bool,
) -> tuple[Tensor, Tensor | None]:
    factor = 1 + _upcast(weight) if unit_offset and weight is not None else weight
    eps = FLOAT32_EPS if eps is None else eps
    grad_x, grad_weight, _ = _row_gradients(
        grad_y, x, factor, grad_summed, as_shape(normalized_shape), eps, False
    )
    return grad_x, _gradient_of(weight, grad_weight, needs_weight)


def layer_norm_bwd(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    grad_summed: Tensor | None = None,
    *,
    normalized_shape: Shape,
    eps: float,
    needs_weight: bool,
    needs_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    grad_x, grad_weight, grad_bias = _row_gradients(
        grad_y, x, weight, grad_summed, as_shape(normalized_shape), eps, True
    )
    return grad_x, _gradient_of(weight, grad_weight, needs_weight), _gradient_of(bias, grad_bias, needs_bias)


def fused_add_rms_norm_bwd(
    grad_y: Tensor, grad_summed: Tensor, summed: Tensor, weight: Tensor | None = None, **params: Any
) -> tuple[Tensor | None, ...]:
    gradients = rms_norm_bwd(grad_y, summed, weight, grad_summed, **params)
    return gradients[0], *gradients


def fused_add_layer_norm_bwd(
    grad_y: Tensor,
    grad_summed: Tensor,
    summed: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    **params: Any,
) -> tuple[Tensor | None, ...]:
    gradients = layer_norm_bwd(grad_y, summed, weight, bias, grad_summed, **params)
    return gradients[0], *gradients


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return _upcast(values).reshape(-1, *[1] * (x.dim() - 2))


def _affine(x_hat: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    x_hat = x_hat if weight is None else x_hat * _by_channel(weight, x_hat)
    return (x_hat if bias is None else x_hat + _by_channel(bias, x_hat)).to(dtype)


def _normalised_groups(x: Tensor, num_groups: int, eps: float) -> tuple[Tensor, Tensor]:
    """Return ``x_hat`` as ``(batch, groups, elements)``, and each group's ``rstd``."""
    groups = _upcast(x).reshape(x.shape[0], num_groups, prod(x.shape[1:]) // max(num_groups, 1))
    if not x.numel():
        return groups, groups
    rstd = torch.rsqrt(groups.var(2, correction=0, keepdim=True) + eps)
    return (groups - groups.mean(2, keepdim=True)) * rstd, rstd


def group_norm_fwd(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_groups: int,
    eps: float,
    activation: str | None = None,
    channels_last: bool = False,
) -> Tensor:
    x = x.movedim(-1, 1) if channels_last else x
    x_hat = _normalised_groups(x, num_groups, eps)[0].reshape(x.shape)
    y = _affine(x_hat, weight, bias, x_hat.dtype)
    y = (functional.silu(y) if activation else y).to(x.dtype)
    return (y.movedim(1, -1) if channels_last else y).contiguous()


def group_norm_bwd(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_groups: int,
    eps: float,
    activation: str | None = None,
    channels_last: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    # Under a constant gradient, the weight's is a sum of normalized values, which cancel.
    grad, x = (tensor.movedim(-1, 1) if channels_last else tensor for tensor in (accumulated(grad_y), x))
    groups, rstd = _normalised_groups(accumulated(x), num_groups, eps)
    x_hat = groups.reshape(x.shape)
    if activation:
        grad = grad * _slope(_affine(x_hat, weight, bias, x_hat.dtype), activation)
    # As in torch, a group's means come from the sums of each of its channels.
    planes = *x.shape[:2], prod(x.shape[2:])
    sums = [terms.reshape(planes).sum(2) for terms in (grad * x_hat, grad)]
    by_group = *groups.shape[:2], x.shape[1] // max(num_groups, 1)
    projection, mean = (
        _affine(one, weight, None, one.dtype).view(by_group).sum(2, keepdim=True) / groups.shape[2]
        for one in sums
    )
    weighted = _affine(grad, weight, None, grad.dtype).reshape(groups.shape)
    grad_x = ((weighted - mean - groups * projection) * rstd).reshape(x.shape)
    return (
        (grad_x.movedim(1, -1) if channels_last else grad_x).to(x.dtype).contiguous(),
        _gradient_of(weight, sums[0].sum(0)),
        _gradient_of(bias, sums[1].sum(0)),
    )


def instance_norm_fwd(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float
) -> Tensor:
    return group_norm_fwd(x, weight, bias, num_groups=x.shape[1], eps=eps)


def instance_norm_bwd(
    grad_y: Tensor, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return group_norm_bwd(grad_y, x, weight, bias, num_groups=x.shape[1], eps=eps)


def batch_norm_fwd(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    values = _upcast(x)
    axes = (0, *range(2, x.dim()))
    size = prod([x.shape[axis] for axis in axes])
    if not training:
        assert running_mean is not None
        assert running_var is not None
        mean, variance = _upcast(running_mean).clone(), _upcast(running_var)
    elif not x.numel():
        mean = variance = values.new_zeros(x.shape[1])
    else:
        mean, variance = values.mean(axes), values.var(axes, correction=0)
        for running, new in ((running_mean, mean), (running_var, variance * (size / (size - 1)))):
            if running is not None:
                running.copy_(_upcast(running) * (1 - momentum) + new.detach() * momentum)
    rstd = torch.rsqrt(variance + eps)
    return _affine((values - _by_channel(mean, x)) * _by_channel(rstd, x), weight, bias, x.dtype), mean, rstd


def batch_norm_bwd(
    grad_y: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    training: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    grad = _upcast(grad_y)
    axes = (0, *range(2, x.dim()))
    x_hat = (_upcast(x) - _by_channel(mean, x)) * _by_channel(rstd, x)
    grad_weight, grad_bias = (grad * x_hat).sum(axes), grad.sum(axes)
    if training:
        size = prod([x.shape[axis] for axis in axes])
        grad = grad - (_by_channel(grad_bias, x) + x_hat * _by_channel(grad_weight, x)) / size
    return (
        _affine(grad * _by_channel(rstd, x), weight, None, x.dtype),
        _gradient_of(weight, grad_weight),
        _gradient_of(bias, grad_bias),
    )


def _gate(z: Tensor, activation: str) -> Tensor:
    return functional.silu(_upcast(z)) if activation == "silu" else torch.sigmoid(_upcast(z))


def _slope(z: Tensor, activation: str) -> Tensor:
    sigmoid = torch.sigmoid(_upcast(z))
    return sigmoid * (1 + z * (1 - sigmoid) if activation == "silu" else 1 - sigmoid)


def _in_groups(tensor: Tensor, group_size: int | None) -> Tensor:
    width = tensor.shape[-1]
    groups = (1, width) if group_size is None else (width // group_size, group_size)
    return torch.unflatten(tensor, -1, groups)


def gated_rms_norm_fwd(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    *,
    eps: float,
    activation: str,
    norm_before_gate: bool,
    group_size: int | None,
) -> Tensor:
    gate = _gate(z, activation)
    values = _in_groups(_upcast(x) if norm_before_gate else x * gate, group_size)
    y = (values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)).flatten(-2) * weight
    return (y * gate if norm_before_gate else y).to(x.dtype)


def gated_rms_norm_bwd(
    grad_y: Tensor,
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    *,
    eps: float,
    activation: str,
    norm_before_gate: bool,
    group_size: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    gate = _gate(z, activation)
    values = _in_groups(_upcast(x) if norm_before_gate else x * gate, group_size)
    grad = grad_y * gate if norm_before_gate else _upcast(grad_y)
    rstd = torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    x_hat = values * rstd
    weighted = _in_groups(grad * weight, group_size)
    grad_values = ((weighted - x_hat * (weighted * x_hat).mean(-1, keepdim=True)) * rstd).flatten(-2)
    x_hat = x_hat.flatten(-2)
    grad_x = grad_values if norm_before_gate else grad_values * gate
    grad_z = (x_hat * weight * grad_y if norm_before_gate else grad_values * x) * _slope(z, activation)
    grad_weight = (grad * x_hat).reshape(prod(x.shape[:-1]), x.shape[-1]).sum(0)
    return grad_x.to(x.dtype), grad_z.to(x.dtype), grad_weight.to(weight.dtype)
