"""The family in plain torch. It rotates in the wider of its inputs' dtypes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool) -> Tensor:
    if positions is None:
        cos, sin = cos[: x.shape[-3]], sin[: x.shape[-3]]
    else:
        cos, sin = _look_up(cos, sin, positions)
    return _rotate_by(x, cos, sin, interleaved)


def _look_up(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    rows = positions.clamp(0, len(cos) - 1)
    return cos[rows].masked_fill((rows != positions)[..., None], math.nan), sin[rows]


def _rotate_by(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    pairs = cos.shape[-1]
    rotary, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    if interleaved:
        a, b = rotary[..., ::2], rotary[..., 1::2]
    else:
        a, b = rotary[..., :pairs], rotary[..., pairs:]
    halves = [(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype)]
    parts = [torch.stack(halves, -1).flatten(-2)] if interleaved else halves
    return torch.cat([*parts, rest], -1) if rest.shape[-1] else torch.cat(parts, -1)


def rope_fwd(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, *, interleaved: bool
) -> tuple[Tensor, Tensor]:
    return _rotate(q, cos, sin, positions, interleaved), _rotate(k, cos, sin, positions, interleaved)


def rope_bwd(
    grad_q: Tensor,
    grad_k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    return rope_fwd(grad_q, grad_k, cos, -sin, positions, interleaved=interleaved)


def m_rope_fwd(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    *,
    sections: tuple[int, ...],
    interleaved_sections: bool,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    pair = torch.arange(cos.shape[1], device=cos.device)
    if interleaved_sections:
        is_height, is_width = ((pair % 3 == axis) & (pair < 3 * sections[axis]) for axis in (1, 2))
    else:
        is_height, is_width = pair >= sections[0], pair >= sections[0] + sections[1]
    cos, sin = (
        torch.where(is_width, width, torch.where(is_height, height, time))
        for time, height, width in _look_up(cos, sin, positions)
    )
    return _rotate_by(q, cos, sin, interleaved), _rotate_by(k, cos, sin, interleaved)


def m_rope_bwd(
    grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, **params: Any
) -> tuple[Tensor, Tensor]:
    return m_rope_fwd(grad_q, grad_k, cos, -sin, positions, **params)


def long_rope_fwd(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    original_length: int,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    if positions is None:
        positions = torch.arange(q.shape[-3], device=q.device)
    is_long = (positions.long() >= original_length).any()
    cos, sin = (torch.where(is_long, long, short) for short, long in (cos, sin))
    return rope_fwd(q, k, cos, sin, positions, interleaved=interleaved)


def long_rope_bwd(
    grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, **params: Any
) -> tuple[Tensor, Tensor]:
    return long_rope_fwd(grad_q, grad_k, cos, -sin, positions, **params)


def fused_qk_norm_rope_fwd(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    eps: float,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    def normalised(x: Tensor, weight: Tensor) -> Tensor:
        if weight.dtype == x.dtype:
            return functional.rms_norm(x, x.shape[-1:], weight, eps)
        return (functional.rms_norm(x, x.shape[-1:], None, eps) * weight).to(x.dtype)

    return rope_fwd(
        normalised(q, q_weight), normalised(k, k_weight), cos, sin, positions, interleaved=interleaved
    )


def fused_qk_norm_rope_bwd(
    grad_q: Tensor,
    grad_k: Tensor,
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    eps: float,
    interleaved: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    def through_norm(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        rstd = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
        x_hat = wide * rstd
        weighted = grad.to(wide.dtype) * weight
        of_x = (weighted - x_hat * (weighted * x_hat).mean(-1, keepdim=True)) * rstd
        return of_x.to(x.dtype), (grad * x_hat).flatten(0, -2).sum(0).to(weight.dtype)

    grad_q, grad_k = rope_bwd(grad_q, grad_k, cos, sin, positions, interleaved=interleaved)
    of_q, of_k = through_norm(grad_q, q, q_weight), through_norm(grad_k, k, k_weight)
    return of_q[0], of_k[0], of_q[1], of_k[1]


def fused_rope_cache_write_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    *,
    eps: float,
    interleaved: bool,
    unit_offset: bool = False,
    normalize_v: bool = False,
) -> Tensor:
    def normalised(x: Tensor, weight: Tensor) -> Tensor:
        if not unit_offset:
            return functional.rms_norm(x, x.shape[-1:], weight, eps)
        wide = torch.promote_types(x.dtype, torch.float32)
        return functional.rms_norm(x.to(wide), x.shape[-1:], 1 + weight.to(wide), eps).to(x.dtype)

    if q_weight is not None and k_weight is not None:
        q, k = normalised(q, q_weight), normalised(k, k_weight)
    if normalize_v:
        v = functional.rms_norm(v, v.shape[-1:], None, eps)
    q, k = rope_fwd(q, k, cos, sin, positions, interleaved=interleaved)
    pages, page_size = k_cache.shape[:2]
    valid = (slot_mapping >= 0) & (slot_mapping < pages * page_size)
    k_cache[slot_mapping[valid] // page_size, slot_mapping[valid] % page_size] = k[valid]
    v_cache[slot_mapping[valid] // page_size, slot_mapping[valid] % page_size] = v[valid]
    return q


def alibi_fwd(positions: Tensor, *, num_heads: int, dtype: torch.dtype) -> Tensor:
    first_heads = 2 ** int(math.log2(num_heads))
    heads = torch.arange(num_heads, dtype=torch.float64, device=positions.device)
    steps = torch.where(heads < first_heads, heads + 1, heads - first_heads + 0.5)
    slopes = torch.exp2(steps * (-8 / first_heads)).float()
    distances = (positions.long()[:, None] - positions).abs()
    return (slopes[:, None, None] * -distances).to(dtype)


def sinusoidal_fwd(positions: Tensor, *, dim: int, base: float, dtype: torch.dtype) -> Tensor:
    columns = torch.arange(0, dim, 2, dtype=torch.float64, device=positions.device)
    angles = positions[..., None] * torch.pow(base, -columns / dim)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2).to(dtype)
