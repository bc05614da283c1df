"""The family as plain functions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tileops.core import shared_op
from tileops.rope.ops.additive import AlibiFwdOp, SinusoidalFwdOp
from tileops.rope.ops.rope import (
    FusedQKNormRoPEFwdOp,
    FusedRoPECacheWriteFwdOp,
    LongRoPEFwdOp,
    MRoPEFwdOp,
    RoPEFwdOp,
)


def apply_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return ``q`` and ``k``, of shape ``(..., tokens, heads, head size)``, rotated; see `RoPEFwdOp`."""
    rotated: tuple[Tensor, Tensor] = shared_op(RoPEFwdOp, interleaved)(q, k, cos, sin, positions)
    return rotated


def apply_mrope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    sections: Sequence[int],
    *,
    interleaved_sections: bool = False,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """`apply_rope` with positions of three axes, ``(3, ..., tokens)``; see `MRoPEFwdOp`."""
    op = shared_op(MRoPEFwdOp, tuple(sections), interleaved_sections, interleaved)
    rotated: tuple[Tensor, Tensor] = op(q, k, cos, sin, positions)
    return rotated


def apply_longrope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    original_length: int,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """`apply_rope` with the short or the long of `longrope_tables`; see `LongRoPEFwdOp`."""
    op = shared_op(LongRoPEFwdOp, original_length, interleaved)
    rotated: tuple[Tensor, Tensor] = op(q, k, cos, sin, positions)
    return rotated


def fused_qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    eps: float = 1e-6,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """`apply_rope` after an RMS norm of each head."""
    op = shared_op(FusedQKNormRoPEFwdOp, eps, interleaved)
    rotated: tuple[Tensor, Tensor] = op(q, k, q_weight, k_weight, cos, sin, positions)
    return rotated


def fused_rope_cache_write(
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
    eps: float = 1e-6,
    interleaved: bool = False,
    unit_offset: bool = False,
    normalize_v: bool = False,
) -> Tensor:
    """Return the rotated ``q``, and write ``k`` and ``v`` to a cache; see `FusedRoPECacheWriteFwdOp`."""
    op = shared_op(
        FusedRoPECacheWriteFwdOp, eps, interleaved, unit_offset=unit_offset, normalize_v=normalize_v
    )
    rotated: Tensor = op(q, k, v, k_cache, v_cache, slot_mapping, cos, sin, positions, q_weight, k_weight)
    return rotated


def alibi_bias(positions: Tensor, num_heads: int, *, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the ``(num_heads, tokens, tokens)`` bias of attention scores; see `AlibiFwdOp`."""
    bias: Tensor = shared_op(AlibiFwdOp, num_heads, dtype)(positions)
    return bias


def sinusoidal_embedding(
    positions: Tensor, dim: int, base: float = 10000.0, *, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return a row of ``dim`` sines and cosines for each position; see `SinusoidalFwdOp`."""
    table: Tensor = shared_op(SinusoidalFwdOp, dim, base, dtype)(positions)
    return table
