"""Dense attention in plain torch, and the helpers with which the other references build on it."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tileops.tiles import philox

_MOST_SCORES = 2**26  # At a time, so that long sequences fit.
UNLIMITED: Any = {"is_causal": False, "window_size_left": -1, "window_size_right": -1, "softcap": None}


def upcast(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _by_head(tensor: Tensor, heads: int) -> Tensor:
    """Return ``(batch, tokens, some heads, size)`` as ``(batch, KV heads, group, tokens, size)``."""
    return torch.unflatten(upcast(tensor), 2, (heads, tensor.shape[2] // heads)).permute(0, 2, 3, 1, 4)


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.flatten(1, 2).transpose(1, 2).contiguous()


def row_slices(queries: int, scores_each: int) -> Iterator[slice]:
    step = max(_MOST_SCORES // max(scores_each, 1), 1)
    return (slice(start, start + step) for start in range(0, max(queries, 1), step))


def _scale(q: Tensor, sm_scale: float | None) -> float:
    return sm_scale or float(q.shape[-1] ** -0.5)


def _scores(
    q: Tensor,
    k: Tensor,
    rows: slice,
    mask: Tensor | None,
    *,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    sm_scale: float | None,
    softcap: float | None,
    deterministic: bool = True,
) -> tuple[Tensor, Tensor | float]:
    """Return some rows of the scores, and the softcap's derivative there. Both go `_by_head`."""
    queries, keys = q.shape[-2], k.shape[-2]
    scores = torch.einsum("bgrqd,bgkd->bgrqk", q[..., rows, :], k[:, :, 0]) * _scale(q, sm_scale)
    slope: Tensor | float = 1.0
    if softcap is not None:
        capped = torch.tanh(scores / softcap)
        scores, slope = softcap * capped, 1 - capped.square()
    own = torch.arange(queries, device=q.device)[rows, None] + keys - queries
    ahead = torch.arange(keys, device=q.device) - own
    right = 0 if is_causal else window_size_right
    hidden = (ahead > right) & (right >= 0) | (-ahead > window_size_left) & (window_size_left >= 0)
    if mask is not None:
        mask = mask.expand(-1, q.shape[1] * q.shape[2], queries, -1)[:, :, rows].unflatten(1, q.shape[1:3])
        scores, hidden = (scores, hidden | ~mask) if mask.dtype == torch.bool else (scores + mask, hidden)
    return scores.masked_fill(hidden, -math.inf), slope


def softmax_parts(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return weights, their total and the log-sum-exp. A row of -inf gets zeros, a total of 1, and -inf."""
    top = torch.nn.functional.pad(scores.detach(), (0, 1), value=-math.inf).amax(-1, keepdim=True)
    blind = top == -math.inf
    weights = (scores - top.masked_fill(blind, 0)).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(blind, 1)
    return weights, total, (top + total.log()).masked_fill(blind, -math.inf)


def _dropped(values: Tensor, rows: slice, dropout: tuple[Tensor, float] | None) -> Tensor:
    """Apply the dropout of a seed and a rate to these ``rows`` of a tensor like the scores."""
    if dropout is None:
        return values
    batch, heads, group, queries, keys = values.shape
    sequence, head, query, key = (
        torch.arange(size, device=values.device).view(-1, *[1] * later)
        for size, later in ((batch, 3), (heads * group, 2), (queries, 1), (keys, 0))
    )
    query = query + rows.start
    counter = [query // 16 * 8 + query % 8, key // 16 * 8 + key % 8, head, sequence]
    words = philox.words_in_torch(counter, dropout[0])
    first, second = (torch.where(key % 16 < 8, words[at], words[at + 1]) for at in (0, 2))
    threshold, scale = philox.threshold_and_scale(dropout[1])
    return values * (torch.where(query % 16 < 8, first, second) >> 16 >= threshold).view(values.shape) * scale


def gqa_dense_lse_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: tuple[Tensor, float] | None = None,
    **params: Any,
) -> tuple[Tensor, Tensor]:
    queries, keys, values = (_by_head(tensor, k.shape[2]) for tensor in (q, k, v))
    outs, lses = [], []
    for rows in row_slices(q.shape[1], q.shape[0] * q.shape[2] * k.shape[1]):
        scores, _ = _scores(queries, keys, rows, mask, **params)
        if sinks is not None:
            sink = sinks.to(scores.dtype).view(*scores.shape[1:3], 1, 1)
            scores = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
        weights, total, lse = softmax_parts(scores)
        rounded = upcast(_dropped(weights[..., : k.shape[1]] / total, rows, dropout).to(q.dtype))
        out = torch.einsum("bgrqk,bgkd->bgrqd", rounded, values[:, :, 0])
        if scores.requires_grad:
            # This adds 0, and has autograd see the rounded output, as torch's fused backward passes do.
            out = out + (out - out.to(q.dtype)).detach() * (total.log() - total.detach().log())
        outs.append(out)
        lses.append(lse[..., 0])
    return _by_token(torch.cat(outs, 3)).to(q.dtype), _by_token(torch.cat(lses, 3))


def gqa_dense_fwd(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, sinks: Tensor | None = None, **params: Any
) -> Tensor:
    return gqa_dense_lse_fwd(q, k, v, mask, sinks, **params)[0]


def gqa_dense_dropout_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seed: Tensor,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    dropout_p: float,
    **params: Any,
) -> tuple[Tensor, Tensor]:
    return gqa_dense_lse_fwd(q, k, v, mask, sinks, (seed, dropout_p), **params)


def sdpa_fwd(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if is_causal:
        seen = torch.ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
        unseen = False if attn_mask is None or attn_mask.dtype == torch.bool else -math.inf
        attn_mask = seen if attn_mask is None else torch.where(seen, attn_mask, unseen)
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return gqa_dense_fwd(q, k, v, attn_mask, sm_scale=scale, **UNLIMITED).transpose(1, 2)


def gqa_dense_bwd(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_lse: Tensor | None = None,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: tuple[Tensor, float] | None = None,
    **params: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    shared = (upcast(grad_out) * upcast(out)).sum(-1) - (0 if grad_lse is None else grad_lse)
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    tensors = (q, k, v, grad_out, shared[..., None], lse[..., None])
    queries, keys, values, grads, means, shifts = (_by_head(tensor, k.shape[2]) for tensor in tensors)
    grad_q, grad_k, grad_v = [], torch.zeros_like(keys), torch.zeros_like(values)
    for rows in row_slices(q.shape[1], q.shape[0] * q.shape[2] * k.shape[1]):
        scores, slope = _scores(queries, keys, rows, mask, **params)
        weights = (scores - shifts[..., rows, :]).exp().to(scores.dtype)
        of_weights = torch.einsum("bgrqd,bgkd->bgrqk", grads[..., rows, :], values[:, :, 0])
        of_weights = _dropped(of_weights, rows, dropout)
        # Rounded before the scale, as in a flash kernel: a row of dK that cancels is mostly this error.
        of_scores = upcast((weights * (of_weights - means[..., rows, :]) * slope).to(q.dtype))
        of_scores = of_scores * _scale(q, params["sm_scale"])
        grad_q.append(torch.einsum("bgrqk,bgkd->bgrqd", of_scores, keys[:, :, 0]))
        grad_k[:, :, 0] += torch.einsum("bgrqk,bgrqd->bgkd", of_scores, queries[..., rows, :])
        grad_v[:, :, 0] += torch.einsum(
            "bgrqk,bgrqd->bgkd", upcast(_dropped(weights, rows, dropout).to(q.dtype)), grads[..., rows, :]
        )
    grad_sinks = None if sinks is None else -((sinks - lse).exp() * shared).sum((0, 1)).to(sinks.dtype)
    of_q, of_k, of_v = (_by_token(grad).to(q.dtype) for grad in (torch.cat(grad_q, 3), grad_k, grad_v))
    return of_q, of_k, of_v, grad_sinks


def gqa_dense_dropout_bwd(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seed: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_lse: Tensor | None = None,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    dropout_p: float,
    **params: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    return gqa_dense_bwd(grad_out, q, k, v, out, lse, grad_lse, mask, sinks, (seed, dropout_p), **params)


def gathered(cache: Tensor, block_table: Tensor, lengths: Tensor) -> Tensor:
    size = cache.shape[1]
    used = torch.arange(block_table.shape[1] * size, device=cache.device) < lengths[:, None]
    sequence, token = used.nonzero(as_tuple=True)
    return cache[block_table[sequence, token // size], token % size]
