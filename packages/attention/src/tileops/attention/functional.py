"""The family as plain functions."""

from functools import partial
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from tileops.attention.ops.dense import GQADenseFwdOp, GQADenseLseFwdOp
from tileops.attention.ops.dropout import GQADenseDropoutFwdOp
from tileops.attention.ops.merge import MergeAttentionStatesFwdOp
from tileops.attention.ops.nsa import NSACompressedVarlenFwdOp, NSATopKVarlenFwdOp, NSAVarlenFwdOp
from tileops.attention.ops.paged import (
    GQAPagedFP8FwdOp,
    GQAPagedFwdOp,
    GQAPagedLseFwdOp,
    GQAPagedOutFwdOp,
    MLAKVCacheWriteFP8FwdOp,
    MLAKVCacheWriteFwdOp,
    MLAPagedFwdOp,
    MLAPagedOutFwdOp,
    PagedKVCacheGatherFwdOp,
    PagedKVCacheWriteFP8FwdOp,
    PagedKVCacheWriteFwdOp,
)
from tileops.attention.ops.sdpa import SDPAFwdOp, in_torch_layout
from tileops.attention.ops.sparse import (
    DSADenseFwdOp,
    DSAPagedFwdOp,
    FP8LightningIndexerFwdOp,
    FP8LightningIndexerPagedFwdOp,
    IndexerKCacheWriteFwdOp,
    KVCompressFwdOp,
    TopKSelectFwdOp,
)
from tileops.attention.ops.varlen import GQAVarlenFwdOp, GQAVarlenLseFwdOp
from tileops.core import shared_op
from tileops.core.tensors import autocast
from tileops.tiles import philox

_SDPA = "scaled_dot_product_attention"


class _Params(TypedDict, total=False):
    is_causal: bool
    window_size_left: int
    window_size_right: int
    sm_scale: float | None
    softcap: float | None


class _TrainingParams(_Params, total=False):
    deterministic: bool


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    return_lse: bool = False,
    dropout_p: float = 0.0,
    **params: Unpack[_TrainingParams],
) -> Any:
    """Attention over ``(batch, tokens, heads, head size)``; see `GQADenseFwdOp`.

    With ``dropout_p`` it is `GQADenseDropoutFwdOp`, for a seed that it draws from torch's generator.
    """
    if dropout_p != 0:
        params.pop("deterministic", None)  # Its gradients always are.
        op = shared_op(GQADenseDropoutFwdOp, **params, dropout_p=dropout_p)
        results = op(q, k, v, philox.new_seed(q) if isinstance(q, Tensor) else None, mask, sinks)
        return results if return_lse else results[0]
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
    **params: Unpack[_TrainingParams],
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
    out: Tensor | None = None,
    **params: Unpack[_Params],
) -> Any:
    """Attention over a paged cache; see `GQAPagedFwdOp`, or with ``cache_scales`` `GQAPagedFP8FwdOp`.

    With ``out`` it writes the output there, and the batch may be padded; see `GQAPagedOutFwdOp`.
    """
    places = block_table, cache_seqlens, cu_seqlens_q
    if out is not None:
        lse = shared_op(GQAPagedOutFwdOp, **params)(q, k_cache, v_cache, *places, out, cache_scales, sinks)
        return (out, lse) if return_lse else out
    if cache_scales is not None:
        results = shared_op(GQAPagedFP8FwdOp, **params)(q, k_cache, v_cache, *places, cache_scales, sinks)
        return results if return_lse else results[0]
    op = shared_op(GQAPagedLseFwdOp if return_lse else GQAPagedFwdOp, **params)
    return op(q, k_cache, v_cache, *places, sinks)


def mla_paged_attention(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    sm_scale: float | None = None,
    latent_size: int = 512,
    return_lse: bool = False,
    cache_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """DeepSeek's latent attention over a paged cache; see `MLAPagedFwdOp`.

    The log-sum-exp, an FP8 cache with its ``cache_scale``, and ``out`` are those of `MLAPagedOutFwdOp`.
    """
    inputs = q, kv_cache, block_table, cache_seqlens
    if out is None and cache_scale is None and not return_lse:
        return shared_op(MLAPagedFwdOp, sm_scale, latent_size)(*inputs, cu_seqlens_q)
    op = shared_op(MLAPagedOutFwdOp, sm_scale, latent_size)
    if out is None and isinstance(q, Tensor):
        out = q.new_empty(*q.shape[:-1], max(latent_size, 0))
    lse = op(*inputs, out, cu_seqlens_q, cache_scale)
    return (out, lse) if return_lse else out


def lightning_indexer(
    q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, k_scale: Tensor | None = None
) -> Tensor:
    """Score the keys in each query's range for sparse attention; see `FP8LightningIndexerFwdOp`."""
    logits: Tensor = shared_op(FP8LightningIndexerFwdOp)(q, k, weights, starts, ends, k_scale)
    return logits


def paged_lightning_indexer(
    q: Tensor,
    k_cache: Tensor,
    k_scale_cache: Tensor,
    weights: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    ends: Tensor,
    cu_seqlens_q: Tensor | None = None,
) -> Tensor:
    """Score the keys of a paged cache for packed queries; see `FP8LightningIndexerPagedFwdOp`."""
    op = shared_op(FP8LightningIndexerPagedFwdOp)
    logits: Tensor = op(q, k_cache, k_scale_cache, weights, block_table, cache_seqlens, ends, cu_seqlens_q)
    return logits


def write_indexer_cache(k: Tensor, k_cache: Tensor, k_scale_cache: Tensor, slot_mapping: Tensor) -> None:
    """Quantize new keys into the cache of `paged_lightning_indexer`; see `IndexerKCacheWriteFwdOp`."""
    shared_op(IndexerKCacheWriteFwdOp)(k, k_cache, k_scale_cache, slot_mapping)


def top_k_select(logits: Tensor, starts: Tensor, ends: Tensor, top_k: int) -> Tensor:
    """Return the positions of the best keys in each query's range; see `TopKSelectFwdOp`."""
    indices: Tensor = shared_op(TopKSelectFwdOp, top_k)(logits, starts, ends)
    return indices


def sparse_mla_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None = None,
    *,
    block_table: Tensor | None = None,
    cache_seqlens: Tensor | None = None,
    sm_scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Latent attention over listed keys; see `DSADenseFwdOp`, or with a ``block_table`` `DSAPagedFwdOp`."""
    if block_table is None and cache_seqlens is None:
        results = shared_op(DSADenseFwdOp, sm_scale)(q, kv, indices, sinks)
    else:
        results = shared_op(DSAPagedFwdOp, sm_scale)(q, kv, block_table, cache_seqlens, indices, sinks)
    return results if return_lse else results[0]


def compress_kv(kv: Tensor, gate: Tensor, position_bias: Tensor, *, overlap: bool = False) -> Tensor:
    """Pool windows of tokens into DeepSeek V4's compressed entries; see `KVCompressFwdOp`."""
    entries: Tensor = shared_op(KVCompressFwdOp, overlap)(kv, gate, position_bias)
    return entries


def nsa_compressed_attention(
    q: Tensor,
    k_cmp: Tensor,
    v_cmp: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_cmp: Tensor,
    *,
    block_size: int = 64,
    sm_scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention over one key and value for each finished block; see `NSACompressedVarlenFwdOp`."""
    op = shared_op(NSACompressedVarlenFwdOp, block_size, sm_scale)
    results = op(q, k_cmp, v_cmp, cu_seqlens, cu_seqlens_cmp)
    return results if return_lse else results[0]


def nsa_top_k(
    q: Tensor,
    k_cmp: Tensor,
    lse: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_cmp: Tensor,
    *,
    top_k: int = 16,
    block_size: int = 64,
    sm_scale: float | None = None,
) -> Tensor:
    """Return the likeliest blocks under `nsa_compressed_attention`; see `NSATopKVarlenFwdOp`."""
    op = shared_op(NSATopKVarlenFwdOp, top_k, block_size, sm_scale)
    block_indices: Tensor = op(q, k_cmp, lse, cu_seqlens, cu_seqlens_cmp)
    return block_indices


def nsa_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    cu_seqlens: Tensor,
    block_counts: Tensor | None = None,
    *,
    block_size: int = 64,
    sm_scale: float | None = None,
    is_causal: bool = True,
    return_lse: bool = False,
) -> Any:
    """Block-sparse attention, with a list of blocks for each token and KV head; see `NSAVarlenFwdOp`."""
    op = shared_op(NSAVarlenFwdOp, block_size, sm_scale, is_causal)
    results = op(q, k, v, block_indices, cu_seqlens, block_counts)
    return results if return_lse else results[0]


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


def write_mla_cache(
    latent: Tensor,
    k_rope: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_scale: Tensor | None = None,
) -> None:
    """Copy new tokens into the cache of `mla_paged_attention`, as FP8 if it has a ``cache_scale``."""
    if cache_scale is None:
        shared_op(MLAKVCacheWriteFwdOp)(latent, k_rope, kv_cache, slot_mapping)
    else:
        shared_op(MLAKVCacheWriteFP8FwdOp)(latent, k_rope, kv_cache, slot_mapping, cache_scale)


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
    op: Any = shared_op(SDPAFwdOp, is_causal, scale, enable_gqa)
    if dropout_p != 0:
        op = partial(_with_dropout, dropout_p, is_causal, scale, enable_gqa)
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        raise TypeError(f"{_SDPA}: query, key and value must be tensors")
    query, key, value = autocast(query, key, value)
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


def _with_dropout(
    p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
) -> Tensor:
    if not key.dim() == value.dim() == 4:
        raise ValueError(f"{_SDPA}: key and value must have 4 axes, got {key.dim()} and {value.dim()}")
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise ValueError(f"{_SDPA}: {key.shape[1]} KV heads for {query.shape[1]} need enable_gqa")
    attend = partial(dense_attention, return_lse=True, dropout_p=p, sm_scale=scale)
    return in_torch_layout(partial(attend, is_causal=is_causal), attend, is_causal, query, key, value, mask)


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
