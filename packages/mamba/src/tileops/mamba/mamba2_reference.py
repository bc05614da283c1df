"""Mamba-2 in torch, as linear attention: C is the query, B the key, x the value, and the step its weight."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from tileops.linear_attention.recurrence import Tokens, scan, scan_backward, wide, without_padding


def _tokens(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    dt_bias: Tensor | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
    *,
    dt_softplus: bool,
    dt_min: float,
    dt_max: float | None,
) -> tuple[Tokens, Tensor]:
    """Return the recurrence's tokens, and the slope of the step in ``dt``."""
    dt = _packed(dt, cu_seqlens)
    biased = (dt if dt_bias is None else dt + dt_bias)[..., None]
    free = softplus(biased) if dt_softplus else biased
    step = free.clamp(dt_min, dt_max)
    slope = (step == free) * (biased.sigmoid() if dt_softplus else 1.0)
    g = step * A[:, None]
    if seq_idx is not None:
        restarts = seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], 1)
        if cu_seqlens is not None:  # A sequence keeps its initial state.
            restarts &= ~torch.isin(torch.arange(x.shape[1], device=x.device), cu_seqlens)
        g = g.masked_fill(restarts[..., None, None], -math.inf)
    q, k = (wide(tensor).repeat_interleave(x.shape[2] // B.shape[2], 2) for tensor in (C, B))
    return Tokens(q, k, wide(x), g, step), slope


def _packed(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    return without_padding(wide(x), cu_seqlens)


def _transposed(states: Tensor | None) -> Tensor | None:
    return None if states is None else states.mT.contiguous()


def mamba2_fwd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    D: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    *,
    output_final_states: bool,
    **params: Any,
) -> tuple[Tensor, Tensor | None]:
    tokens, _ = _tokens(x, dt, A, B, C, dt_bias, cu_seqlens, seq_idx, **params)
    y, states = scan(tokens, _transposed(initial_states), cu_seqlens, delta=False, dtype=x.dtype)
    if D is not None:
        y = y + _packed(x, cu_seqlens) * D[:, None]
    return y.to(x.dtype), _transposed(states if output_final_states else None)


def mamba2_bwd(
    grad_y: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    D: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    grad_final_states: Tensor | None = None,
    **params: Any,
) -> tuple[Tensor | None, ...]:
    tokens, slope = _tokens(x, dt, A, B, C, dt_bias, cu_seqlens, seq_idx, **params)
    grad_y = _packed(grad_y, cu_seqlens)
    first = _transposed(initial_states)
    grad_last = _transposed(grad_final_states)
    grads, grad_first = scan_backward(
        tokens, first, cu_seqlens, grad_y, grad_last, delta=False, dtype=x.dtype
    )
    grad_dt = ((grads.beta + grads.g * A[:, None]) * slope)[..., 0]
    groups = (B.shape[2], x.shape[2] // B.shape[2])
    return (
        (grads.v if D is None else grads.v + grad_y * D[:, None]).to(x.dtype),
        grad_dt.to(dt.dtype),
        (grads.g * tokens.beta).sum((0, 1, 3)).to(A.dtype),
        grads.k.unflatten(2, groups).sum(3).to(B.dtype),
        grads.q.unflatten(2, groups).sum(3).to(C.dtype),
        None if dt_bias is None else grad_dt.sum((0, 1)).to(dt_bias.dtype),
        None if initial_states is None else _transposed(grad_first),
        None if D is None else (grad_y * _packed(x, cu_seqlens)).sum((0, 1, 3)).to(D.dtype),
    )
