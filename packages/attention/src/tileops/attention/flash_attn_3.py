"""The functions of FlashAttention-3's ``flash_attn_interface``, with its arguments and results.

An argument that asks for what the ops cannot do raises a ``ValueError`` that names it. Those that only steer
FlashAttention's schedule are ignored: the longest lengths, ``num_splits``, ``pack_gqa``, ``sm_margin`` and
``scheduler_metadata``. So is ``deterministic``, since gradients always are.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileops.attention._flash import KVCache, check_axes, heads_first, params_of, refuse
from tileops.attention.functional import dense_attention, paged_attention, varlen_attention

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`dense_attention`. With ``return_attn_probs``, also the log-sum-exp as ``(batch, heads, queries)``."""
    descales = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    refuse("flash_attn_func", qv=qv, attention_chunk=attention_chunk, **descales)
    params = params_of(softmax_scale, causal, window_size, softcap)
    out, lse = dense_attention(q, k, v, return_lse=True, **params)
    return (out, heads_first(lse)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`varlen_attention`. With ``return_attn_probs``, also the log-sum-exp as ``(heads, tokens)``."""
    name = "flash_attn_varlen_func"
    refuse(name, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    refuse(name, seqused_q=seqused_q, seqused_k=seqused_k, qv=qv, attention_chunk=attention_chunk)
    params = params_of(softmax_scale, causal, window_size, softcap)
    out, lse = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, return_lse=True, **params)
    return (out, heads_first(lse)) if return_attn_probs else out


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append any ``k`` and ``v`` to the ``cache_seqlens`` tokens of each sequence, and attend to them all.

    With ``return_softmax_lse`` the results are the output, the log-sum-exp with its heads before its tokens,
    and two empty tensors in the place of FlashAttention's partial results.
    """
    name = "flash_attn_with_kvcache"
    refuse(name, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, qv=qv)
    refuse(name, rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_seqlens=rotary_seqlens)
    refuse(name, cache_leftpad=cache_leftpad, attention_chunk=attention_chunk)
    params = params_of(softmax_scale, causal, window_size, softcap)
    check_axes("q", q, 4 if cu_seqlens_q is None else 3)
    if cu_seqlens_q is not None:
        check_axes("cu_seqlens_q", cu_seqlens_q, 1)
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    cache = KVCache.of(k_cache, v_cache, batch, cache_seqlens, cache_batch_idx, page_table)
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError(f"{name}: k and v must be given together, and with cache_seqlens")
    out = q.new_empty(*q.shape[:-1], v_cache.shape[-1])
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    if batch:
        if cu_seqlens_q is None:
            cu_seqlens_q = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * q.shape[1]
        packed_q, packed_out = q.flatten(0, -3), out.flatten(0, -3)
        if k is not None and v is not None:
            # A call of no queries launches nothing, and finds any bad argument before the cache is written.
            paged_attention(packed_q[:0], *cache, cu_seqlens_q[:1].expand_as(cu_seqlens_q), **params)
            cache = cache.append(k, v, cu_seqlens_k_new)
        _, packed_lse = paged_attention(
            packed_q, *cache, cu_seqlens_q, out=packed_out, return_lse=True, **params
        )
        lse = packed_lse.view_as(lse)
    return (out, heads_first(lse), lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out
