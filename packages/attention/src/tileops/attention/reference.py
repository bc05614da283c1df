"""The family in plain torch. Scores are in float32 or wider, and weights are rounded to the inputs' dtype."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tileops.attention.reference_dense import gathered, softmax_parts, upcast
from tileops.attention.reference_dense import gqa_dense_bwd as gqa_dense_bwd
from tileops.attention.reference_dense import gqa_dense_dropout_bwd as gqa_dense_dropout_bwd
from tileops.attention.reference_dense import gqa_dense_dropout_fwd as gqa_dense_dropout_fwd
from tileops.attention.reference_dense import gqa_dense_fwd as gqa_dense_fwd
from tileops.attention.reference_dense import gqa_dense_lse_fwd as gqa_dense_lse_fwd
from tileops.attention.reference_dense import sdpa_fwd as sdpa_fwd
from tileops.attention.reference_nsa import nsa_compressed_varlen_bwd as nsa_compressed_varlen_bwd
from tileops.attention.reference_nsa import nsa_compressed_varlen_fwd as nsa_compressed_varlen_fwd
from tileops.attention.reference_nsa import nsa_top_k_varlen_fwd as nsa_top_k_varlen_fwd
from tileops.attention.reference_nsa import nsa_varlen_bwd as nsa_varlen_bwd
from tileops.attention.reference_nsa import nsa_varlen_fwd as nsa_varlen_fwd
from tileops.attention.reference_sparse import dsa_dense_bwd as dsa_dense_bwd
from tileops.attention.reference_sparse import dsa_dense_fwd as dsa_dense_fwd
from tileops.attention.reference_sparse import dsa_paged_fwd as dsa_paged_fwd
from tileops.attention.reference_sparse import fp8_lightning_indexer_fwd as fp8_lightning_indexer_fwd
from tileops.attention.reference_sparse import (
    fp8_lightning_indexer_paged_fwd as fp8_lightning_indexer_paged_fwd,
)
from tileops.attention.reference_sparse import kv_compress_fwd as kv_compress_fwd
from tileops.attention.reference_sparse import top_k_select_fwd as top_k_select_fwd


def _sequences(q_offsets: Tensor, k_offsets: Tensor, *, every_key: bool) -> list[tuple[Any, Any]]:
    """Return the indices that take each sequence's queries and keys as a batch of one, but for idle ones."""
    spans = zip(pairwise(q_offsets.tolist()), pairwise(k_offsets.tolist()), strict=True)
    busy = [(q, k) for q, k in spans if q[0] < q[1] or (every_key and k[0] < k[1])] or [((0, 0), (0, 0))]
    return [((None, slice(*q)), (None, slice(*k))) for q, k in busy]


def _packed(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([part[0] for part in parts])


def _padded(packed: Tensor, tokens: int, value: float) -> Tensor:
    return torch.cat([packed, packed.new_full((tokens - len(packed), *packed.shape[1:]), value)])


def gqa_varlen_lse_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    sinks: Tensor | None = None,
    **params: Any,
) -> tuple[Tensor, Tensor]:
    found = [
        gqa_dense_lse_fwd(q[own], k[other], v[other], None, sinks, **params)
        for own, other in _sequences(cu_seqlens_q, cu_seqlens_k, every_key=False)
    ]
    out, lse = map(_packed, zip(*found, strict=True))
    return _padded(out, len(q), 0), _padded(lse, len(q), -math.inf)


def gqa_varlen_fwd(*inputs: Any, **params: Any) -> Tensor:
    return gqa_varlen_lse_fwd(*inputs, **params)[0]


def gqa_varlen_bwd(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    grad_lse: Tensor | None = None,
    sinks: Tensor | None = None,
    **params: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    wide, found = None if sinks is None else upcast(sinks), []
    padding = (None, slice(int(cu_seqlens_q[-1]), None)), (None, slice(0))  # Those queries have no keys.
    for own, other in [*_sequences(cu_seqlens_q, cu_seqlens_k, every_key=True), padding]:
        saved = out[own], lse[own], None if grad_lse is None else grad_lse[own]
        found.append(gqa_dense_bwd(grad_out[own], q[own], k[other], v[other], *saved, None, wide, **params))
    *grads, of_sinks = zip(*found, strict=True)
    grad_q, grad_k, grad_v = (
        _padded(_packed(grad), len(of), 0) for grad, of in zip(grads, (q, k, v), strict=True)
    )
    return grad_q, grad_k, grad_v, None if sinks is None else torch.stack(of_sinks).sum(0).to(sinks.dtype)


def gqa_paged_lse_fwd(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    sinks: Tensor | None = None,
    **params: Any,
) -> tuple[Tensor, Tensor]:
    def attend(at: int, queries: Tensor) -> tuple[Tensor, Tensor]:
        """One sequence at a time, since all their keys may be far more than the cache that they share."""
        places = block_table[at : at + 1], cache_seqlens[at : at + 1]
        k, v = (gathered(cache, *places)[None] for cache in (k_cache, v_cache))
        return gqa_dense_lse_fwd(queries[None], k, v, None, sinks, **params)

    spans = enumerate(pairwise(cu_seqlens_q.tolist()))
    found = [attend(at, q[start:end]) for at, (start, end) in spans if start < end] or [attend(0, q[:0])]
    out, lse = map(_packed, zip(*found, strict=True))
    return _padded(out, len(q), 0), _padded(lse, len(q), -math.inf)


def gqa_paged_fwd(*inputs: Any, **params: Any) -> Tensor:
    return gqa_paged_lse_fwd(*inputs, **params)[0]


def gqa_paged_fp8_fwd(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    cache_scales: Tensor,
    sinks: Tensor | None = None,
    **params: Any,
) -> tuple[Tensor, Tensor]:
    k, v = (_dequantized(cache, cache_scales[at], q) for at, cache in enumerate((k_cache, v_cache)))
    return gqa_paged_lse_fwd(q, k, v, block_table, cache_seqlens, cu_seqlens_q, sinks, **params)


def _dequantized(cache: Tensor, scale: Tensor, like: Tensor) -> Tensor:
    return (cache.float() * scale).to(like.dtype)


def gqa_paged_out_fwd(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    out: Tensor,
    cache_scales: Tensor | None = None,
    sinks: Tensor | None = None,
    **params: Any,
) -> Tensor:
    inputs = q, k_cache, v_cache, block_table, cache_seqlens, cu_seqlens_q
    if cache_scales is None:
        result, lse = gqa_paged_lse_fwd(*inputs, sinks, **params)
    else:
        result, lse = gqa_paged_fp8_fwd(*inputs, cache_scales, sinks, **params)
    out.copy_(result)
    return lse


def mla_paged_out_fwd(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cache_scale: Tensor | None = None,
    *,
    sm_scale: float | None,
    latent_size: int,
) -> Tensor:
    keys = (kv_cache if cache_scale is None else _dequantized(kv_cache, cache_scale, q)).unsqueeze(2)
    offsets = torch.arange(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q
    return gqa_paged_out_fwd(
        *(q, keys, keys[..., :latent_size], block_table, cache_seqlens, offsets, out),
        is_causal=True,
        window_size_left=-1,
        window_size_right=-1,
        sm_scale=sm_scale,
        softcap=None,
    )


def mla_paged_fwd(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    sm_scale: float | None,
    latent_size: int,
) -> Tensor:
    out = q.new_empty(*q.shape[:2], latent_size)
    inputs = q, kv_cache, block_table, cache_seqlens, out, cu_seqlens_q
    mla_paged_out_fwd(*inputs, sm_scale=sm_scale, latent_size=latent_size)
    return out


def paged_kv_cache_write_fwd(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slot_mapping: Tensor
) -> None:
    pages, size = k_cache.shape[:2]
    kept = (slot_mapping >= 0) & (slot_mapping < pages * size)
    for new, cache in ((k, k_cache), (v, v_cache)):
        cache[slot_mapping[kept] // size, slot_mapping[kept] % size] = new[kept]


def paged_kv_cache_write_fp8_fwd(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slot_mapping: Tensor, cache_scales: Tensor
) -> None:
    k, v = (
        (new.float() / cache_scales[at].float()).clamp(-448, 448).to(k_cache.dtype)
        for at, new in enumerate((k, v))
    )
    paged_kv_cache_write_fwd(k, v, k_cache, v_cache, slot_mapping)


def mla_kv_cache_write_fwd(latent: Tensor, k_rope: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    size = latent.shape[1]
    paged_kv_cache_write_fwd(latent, k_rope, kv_cache[..., :size], kv_cache[..., size:], slot_mapping)


def mla_kv_cache_write_fp8_fwd(
    latent: Tensor, k_rope: Tensor, kv_cache: Tensor, slot_mapping: Tensor, cache_scale: Tensor
) -> None:
    parts = kv_cache[..., : latent.shape[1]], kv_cache[..., latent.shape[1] :]
    paged_kv_cache_write_fp8_fwd(latent, k_rope, *parts, slot_mapping, cache_scale.expand(2))


def indexer_k_cache_write_fwd(
    index_k: Tensor, k_cache: Tensor, k_scale_cache: Tensor, slot_mapping: Tensor
) -> None:
    scale = index_k.float().abs().amax(-1).clamp(min=2.0**-100) * (1 / 448)
    k = (index_k.float() / scale[:, None]).clamp(-448, 448).to(k_cache.dtype)
    paged_kv_cache_write_fwd(k, scale.to(k_scale_cache.dtype), k_cache, k_scale_cache, slot_mapping)


def paged_kv_cache_gather_fwd(cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, out: Tensor) -> None:
    rows = gathered(cache, block_table, cu_seqlens.diff())
    out[: len(rows)] = rows
    out[len(rows) :] = 0


def merge_attention_states_fwd(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    lses = torch.stack([lse_a, lse_b], -1)
    weights, total, lse = softmax_parts(lses)
    outs = upcast(torch.stack([out_a, out_b], -2)).masked_fill((lses == -math.inf)[..., None], 0)
    return ((weights / total)[..., None] * outs).sum(-2).to(out_a.dtype), lse[..., 0]
