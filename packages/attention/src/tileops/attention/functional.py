"""The family as plain functions."""

from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from tileops.attention.ops.dense import GQADenseFwdOp, GQADenseLseFwdOp
from tileops.attention.ops.merge import MergeAttentionStatesFwdOp
from tileops.attention.ops.paged import (
    GQAPagedFP8FwdOp,
    GQAPagedFwdOp,
    GQAPagedLseFwdOp,
    MLAKVCacheWriteFwdOp,
    MLAPagedFwdOp,
    PagedKVCacheGatherFwdOp,
    PagedKVCacheWriteFP8FwdOp,
    PagedKVCacheWriteFwdOp,
)
from tileops.attention.ops.sdpa import SDPAFwdOp
from tileops.attention.ops.varlen import GQAVarlenFwdOp, GQAVarlenLseFwdOp
from tileops.core import shared_op

_SDPA = "scaled_dot_product_attention"


class _Params(TypedDict, total=False):
    is_causal: bool
    window_size_left: int
    window_size_right: int
    sm_scale: float | None
    softcap: float | None


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    return_lse: bool = False,
    **params: Unpack[_Params],
) -> Any:
    """Attention over ``(batch, tokens, heads, head size)``; see `GQADenseFwdOp`."""
    return shared_op(GQADenseLseFwdOp if return_lse else GQADenseFwdOp, **params)(q, k, v, mask, sinks)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    sinks: Tensor | None = None,
    *,
    return_lse: bool = False,
    **params: Unpack[_Params],
) -> Any:
    """Attention over packed sequences; see `GQAVarlenFwdOp`."""
    op = shared_op(GQAVarlenLseFwdOp if return_lse else GQAVarlenFwdOp, **params)
    return op(q, k, v, cu_seqlens_q, cu_seqlens_k, sinks)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    sinks: Tensor | None = None,
    *,
    return_lse: bool = False,
    cache_scales: Tensor | None = None,
    **params: Unpack[_Params],
) -> Any:
    """Attention over a paged cache; see `GQAPagedFwdOp`, or with ``cache_scales`` `GQAPagedFP8FwdOp`."""
    if cache_scales is not None:
        places = block_table, cache_seqlens, cu_seqlens_q
        results = shared_op(GQAPagedFP8FwdOp, **params)(q, k_cache, v_cache, *places, cache_scales, sinks)
        return results if return_lse else results[0]
    op = shared_op(GQAPagedLseFwdOp if return_lse else GQAPagedFwdOp, **params)
    return op(q, k_cache, v_cache, block_table, cache_seqlens, cu_seqlens_q, sinks)


def mla_paged_attention(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    sm_scale: float | None = None,
    latent_size: int = 512,
) -> Tensor:
    """DeepSeek's latent attention over a paged cache; see `MLAPagedFwdOp`."""
    out: Tensor = shared_op(MLAPagedFwdOp, sm_scale, latent_size)(
        q, kv_cache, block_table, cache_seqlens, cu_seqlens_q
    )
    return out


def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_scales: Tensor | None = None,
) -> None:
    """Copy new keys and values into a paged cache, or with ``cache_scales`` quantize them to FP8."""
    if cache_scales is None:
        shared_op(PagedKVCacheWriteFwdOp)(k, v, k_cache, v_cache, slot_mapping)
    else:
        shared_op(PagedKVCacheWriteFP8FwdOp)(k, v, k_cache, v_cache, slot_mapping, cache_scales)


def write_mla_cache(latent: Tensor, k_rope: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    """Copy new tokens into the cache of `mla_paged_attention`; see `MLAKVCacheWriteFwdOp`."""
    shared_op(MLAKVCacheWriteFwdOp)(latent, k_rope, kv_cache, slot_mapping)


def gather_kv_cache(cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Return the sequences of a paged cache, packed into ``tokens`` rows; see `PagedKVCacheGatherFwdOp`."""
    if not isinstance(cache, Tensor):
        raise TypeError(f"gather_kv_cache: cache must be a tensor, got {type(cache).__name__}")
    if not isinstance(tokens, int | torch.SymInt):
        raise TypeError(f"gather_kv_cache: tokens must be an int, got {type(tokens).__name__}")
    if tokens < 0:
        raise ValueError(f"gather_kv_cache: tokens must not be negative, got {tokens}")
    out = cache.new_empty(tokens, *cache.shape[2:])
    shared_op(PagedKVCacheGatherFwdOp)(cache, block_table, cu_seqlens, out)
    return out


def merge_attention_states(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the output and log-sum-exp over two sets of keys, from those over each."""
    merged: tuple[Tensor, Tensor] = shared_op(MergeAttentionStatesFwdOp)(out_a, lse_a, out_b, lse_b)
    return merged


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch's function of this name, on ``(..., heads, tokens, head size)``; see `SDPAFwdOp`."""
    if dropout_p != 0:
        raise ValueError(f"{_SDPA}: dropout_p must be 0, got {dropout_p}")
    op = shared_op(SDPAFwdOp, is_causal, scale, enable_gqa)
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        raise TypeError(f"{_SDPA}: query, key and value must be tensors")
    if (
        torch._C._is_any_autocast_enabled()
        and not query.is_meta
        and torch.is_autocast_enabled(query.device.type)
    ):
        query, key, value = (t.to(torch.get_autocast_dtype(query.device.type)) for t in (query, key, value))
    if attn_mask is not None:
        attn_mask = _batched_mask(attn_mask, (*query.shape[:-1], *key.shape[-2:-1]))
    if query.dim() == 4:
        out: Tensor = op(query, key, value, attn_mask)
        return out
    if not (
        query.dim() == key.dim() == value.dim() >= 2
        and query.shape[:-3] == key.shape[:-3] == value.shape[:-3]
    ):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
        raise ValueError(f"{_SDPA}: query, key and value must have the same batch axes, got {shapes}")
    out = op(_batched(query), _batched(key), _batched(value), attn_mask)
    return torch.reshape(out, (*query.shape[:-1], out.shape[-1]))


def _batched(tensor: Tensor) -> Tensor:
    return tensor[(None,) * (4 - tensor.dim())] if tensor.dim() <= 4 else torch.flatten(tensor, 0, -4)


def _batched_mask(mask: Tensor, full: tuple[int, ...]) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"{_SDPA}: attn_mask must be a tensor, got {type(mask).__name__}")
    if mask.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{_SDPA}: attn_mask must not require grad")
    if mask.dim() == len(full) == 4 and mask.shape[3] == full[3]:
        return mask
    if mask.dim() > len(full) or any(
        a != 1 and a != b for a, b in zip(mask.shape[::-1], full[::-1], strict=False)
    ):
        raise ValueError(f"{_SDPA}: attn_mask must broadcast to {full}, got {tuple(mask.shape)}")
    mask = mask[(None,) * (len(full) - mask.dim())]
    return _batched(mask.expand(*full[:-3], *mask.shape[-3:-1], full[-1]))
