"""Each op in plain torch: the `torch` target, and a peer of the benchmarks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tileops.core.accuracy import accumulated
from tileops.sequence_modeling.kernels.call_spec import ROOT_FLOOR


def _rstd(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _dot(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    return (a * b).sum(dim, keepdim=True)


# Hyper-connections.


def _per_logit(scale: Tensor, n: int) -> Tensor:
    return torch.cat([scale[0].expand(n), scale[1].expand(n), scale[2].expand(n * n)])


def _activate(logits: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sigmoids behind ``pre`` and ``post``, and the softmax behind ``mix``."""
    pre, post, mix = logits.split([n, n, n * n], -1)
    return pre.sigmoid(), post.sigmoid(), mix.unflatten(-1, (n, n)).softmax(-1)


def _sinkhorn(softmax: Tensor, iters: int, eps: float) -> list[tuple[int, Tensor, Tensor]]:
    """Return each normalisation's axis, divisor and result. The softmax stands for the first of the rows."""
    mix = softmax + eps
    steps = []
    for dim in [-2, -1] * (iters - 1) + [-2]:
        divisor = mix.sum(dim, keepdim=True) + eps
        mix = mix / divisor
        steps.append((dim, divisor, mix))
    return steps


def mhc_pre_fwd(
    streams: Tensor,
    weight: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    sinkhorn_iters: int,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    n = streams.shape[-2]
    x = accumulated(streams)
    flat = x.flatten(-2)
    projected = flat @ accumulated(weight).T * _rstd(flat, norm_eps)
    pre, post, softmax = _activate(projected * _per_logit(scale, n) + base, n)
    _, _, mix = _sinkhorn(softmax, sinkhorn_iters, eps)[-1]
    layer_input = ((pre[..., None] + eps) * x).sum(-2)
    dtype = torch.promote_types(streams.dtype, torch.float32)
    return (2 * post).to(dtype), mix.to(dtype), layer_input.to(streams.dtype)


def mhc_pre_bwd(
    grad_post: Tensor,
    grad_mix: Tensor,
    grad_layer_input: Tensor,
    streams: Tensor,
    weight: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    sinkhorn_iters: int,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    n, channels = streams.shape[-2:]
    x = accumulated(streams).reshape(-1, n, channels)
    flat = x.flatten(1)
    rstd = _rstd(flat, norm_eps)
    projected = flat @ accumulated(weight).T * rstd
    pre, post, softmax = _activate(projected * _per_logit(scale, n) + base, n)

    grad = grad_mix.reshape(-1, n, n)
    for dim, divisor, mix in reversed(_sinkhorn(softmax, sinkhorn_iters, eps)):
        grad = (grad - _dot(grad, mix, dim)) / divisor
    grad_layer = grad_layer_input.reshape(-1, 1, channels)
    parts = [
        (grad_layer * x).sum(-1) * (pre * (1 - pre)),
        2 * grad_post.reshape(-1, n) * (post * (1 - post)),
        (softmax * (grad - _dot(grad, softmax))).flatten(1),
    ]
    grad_logits = torch.cat(parts, 1)
    grad_scale = torch.stack([part.sum() for part in (grad_logits * projected).split([n, n, n * n], 1)])

    grad_projected = grad_logits * _per_logit(scale, n)
    grad_weight = (grad_projected * rstd).T @ flat
    through_norm = _dot(grad_projected, projected) * rstd.square() / (n * channels)
    grad_flat = (grad_projected * rstd) @ accumulated(weight) - through_norm * flat
    grad_streams = grad_flat.view_as(x) + (pre[..., None] + eps) * grad_layer
    return (
        grad_streams.view(streams.shape).to(streams.dtype),
        grad_weight.to(weight.dtype),
        grad_scale.to(scale.dtype),
        grad_logits.sum(0).to(base.dtype),
    )


# The products over streams are written as sums, which torch.compile fuses, as it does not a batched GEMM.


def mhc_post_fwd(layer_output: Tensor, streams: Tensor, post: Tensor, mix: Tensor) -> Tensor:
    total = post[..., None] * layer_output[..., None, :]
    for i in range(streams.shape[-2]):
        total = total + mix[..., i, :, None] * streams[..., i, None, :]
    return total.to(streams.dtype)


def mhc_post_bwd(
    grad_new_streams: Tensor, layer_output: Tensor, streams: Tensor, post: Tensor, mix: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad = accumulated(grad_new_streams)
    grad_output = (post[..., None] * grad).sum(-2)
    grad_streams = (mix[..., None] * grad[..., None, :, :]).sum(-2)
    grad_post = (layer_output[..., None, :] * grad).sum(-1)
    grad_mix = (streams[..., None, :] * grad[..., None, :, :]).sum(-1)
    return (
        grad_output.to(streams.dtype),
        grad_streams.to(streams.dtype),
        grad_post.to(post.dtype),
        grad_mix.to(mix.dtype),
    )


# Engram.


class _Gated(NamedTuple):
    """All that comes before the convolution. Nothing here has the weight of a norm applied."""

    query: Tensor
    query_rstd: Tensor
    key: Tensor
    key_rstd: Tensor
    value: Tensor
    score: Tensor
    gate: Tensor
    gated: Tensor
    gated_rstd: Tensor


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else torch.where(mask[:, :, None, None], x, 0)


def _weights(unit_offset: bool, *norms: Tensor) -> list[Tensor]:
    return [accumulated(norm) + 1 if unit_offset else accumulated(norm) for norm in norms]


def _gate(
    inputs: tuple[Tensor, Tensor, Tensor], weight: Tensor, mask: Tensor | None, eps: float, signed_sqrt: bool
) -> _Gated:
    streams, key, value = inputs
    query, key, value = (_masked(accumulated(x), mask) for x in (streams, key, value[:, :, None]))
    query_rstd = _rstd(query, eps)
    key_rstd = _rstd(key, eps)
    score = _dot(query * key, weight) * query_rstd * key_rstd * value.shape[-1] ** -0.5
    gate = torch.sigmoid(score.abs().clamp_min(ROOT_FLOOR).sqrt() * score.sign() if signed_sqrt else score)
    gated_rstd = torch.rsqrt(gate.square() * value.square().mean(-1, keepdim=True) + eps)
    return _Gated(query, query_rstd, key, key_rstd, value, score, gate, gate * value, gated_rstd)


def _taps(padded: Tensor, taps: int, dilation: int) -> list[Tensor]:
    """Return what each tap sees of a sequence that has ``(taps - 1) * dilation`` tokens more."""
    length = padded.shape[1] - (taps - 1) * dilation
    return [padded[:, tap * dilation : tap * dilation + length] for tap in range(taps)]


def _convolve(taps: list[Tensor], weight: Tensor) -> Tensor:
    total = taps[0] * weight[..., 0]
    for at, tap in enumerate(taps[1:], 1):
        total = total + tap * weight[..., at]
    return total


def engram_gate_conv_update_fwd(
    streams: Tensor,
    key: Tensor,
    value: Tensor,
    query_norm: Tensor,
    key_norm: Tensor,
    conv_norm: Tensor,
    conv_weight: Tensor,
    conv_state: Tensor | None,
    mask: Tensor | None = None,
    *,
    dilation: int,
    eps: float,
    signed_sqrt: bool,
    unit_offset: bool,
) -> Tensor:
    taps = conv_weight.shape[-1]
    for_query, for_key, for_conv = _weights(unit_offset, query_norm, key_norm, conv_norm)
    found = _gate((streams, key, value), for_query * for_key, mask, eps, signed_sqrt)
    normed = found.gated * found.gated_rstd * for_conv
    if conv_state is None:
        padded = functional.pad(normed, (0, 0, 0, 0, (taps - 1) * dilation, 0))
    else:
        padded = torch.cat([conv_state.movedim(-1, 1), normed], 1)
        conv_state.copy_(padded[:, streams.shape[1] :].movedim(1, -1))
    y = found.gated + functional.silu(_convolve(_taps(padded, taps, dilation), conv_weight))
    return y.to(streams.dtype)


def engram_gate_conv_fwd(
    streams: Tensor,
    key: Tensor,
    value: Tensor,
    query_norm: Tensor,
    key_norm: Tensor,
    conv_norm: Tensor,
    conv_weight: Tensor,
    mask: Tensor | None = None,
    **params: Any,
) -> Tensor:
    norms = query_norm, key_norm, conv_norm
    return engram_gate_conv_update_fwd(streams, key, value, *norms, conv_weight, None, mask, **params)


def engram_decode_fwd(
    streams: Tensor,
    embeddings: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    query_norm: Tensor,
    key_norm: Tensor,
    conv_norm: Tensor,
    conv_weight: Tensor,
    conv_state: Tensor,
    mask: Tensor | None = None,
    **params: Any,
) -> Tensor:
    key = functional.linear(embeddings, key_weight).view(streams.shape)
    value = functional.linear(embeddings, value_weight)
    norms = query_norm, key_norm, conv_norm
    return engram_gate_conv_update_fwd(streams, key, value, *norms, conv_weight, conv_state, mask, **params)


def engram_gate_conv_bwd(
    grad_y: Tensor,
    streams: Tensor,
    key: Tensor,
    value: Tensor,
    query_norm: Tensor,
    key_norm: Tensor,
    conv_norm: Tensor,
    conv_weight: Tensor,
    mask: Tensor | None = None,
    *,
    dilation: int,
    eps: float,
    signed_sqrt: bool,
    unit_offset: bool,
) -> tuple[Tensor, ...]:
    channels, width = conv_weight.shape[1:]
    span = (width - 1) * dilation
    for_query, for_key, for_conv = _weights(unit_offset, query_norm, key_norm, conv_norm)
    found = _gate((streams, key, value), for_query * for_key, mask, eps, signed_sqrt)
    factor = found.gate * found.gated_rstd  # The normalised gated value is the value times this.

    # The convolution. Its input's gradient is the same filter on the gradients of the tokens that follow.
    taps = _taps(functional.pad(factor * found.value * for_conv, (0, 0, 0, 0, span, 0)), width, dilation)
    convolved = _convolve(taps, conv_weight)
    sigmoid = convolved.sigmoid()
    grad_convolved = grad_y * (sigmoid + convolved * (sigmoid * (1 - sigmoid)))
    grad_conv_weight = torch.stack([(grad_convolved * tap).sum((0, 1)) for tap in taps], -1)
    later = _taps(functional.pad(grad_convolved, (0, 0, 0, 0, 0, span)), width, dilation)
    grad_normed = _convolve(later[::-1], conv_weight)
    grad_conv_norm = (grad_normed * (factor * found.value)).sum((0, 1))

    # The gate. Only through eps does the normalised value depend on it.
    grad_factor = _dot(grad_normed * for_conv, found.value)
    grad_gate = _dot(grad_y, found.value) + grad_factor * eps * found.gated_rstd**3
    grad_value = (found.gate * grad_y + factor * (grad_normed * for_conv)).sum(2, keepdim=True)
    grad_value = grad_value - (grad_factor * factor**3).sum(2, keepdim=True) / channels * found.value
    grad_score = grad_gate * (found.gate * (1 - found.gate))
    if signed_sqrt:
        size = found.score.abs()
        grad_score = torch.where(size < ROOT_FLOOR, 0, 0.5 * grad_score * size.rsqrt())

    # The score.
    grad_dot = grad_score * found.query_rstd * found.key_rstd * channels**-0.5
    through_norms = grad_score * found.score / channels
    weighted = grad_dot * (for_query * for_key)
    grad_streams = weighted * found.key - through_norms * found.query_rstd.square() * found.query
    grad_key = weighted * found.query - through_norms * found.key_rstd.square() * found.key
    grad_product = (grad_dot * (found.query * found.key)).sum((0, 1))
    grads = (
        _masked(grad_streams, mask),
        _masked(grad_key, mask),
        _masked(grad_value, mask).squeeze(2),
        grad_product * for_key,
        grad_product * for_query,
        grad_conv_norm,
        grad_conv_weight,
    )
    return tuple(grad.to(streams.dtype) for grad in grads)
