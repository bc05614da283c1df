"""The family in plain torch. Scores are in float32 or wider, and weights are rounded to the inputs' dtype."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tileops.core import accuracy

_LATENT = 512
_MOST_SCORES = 2**26  # At a time, so that long sequences fit.


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _by_head(tensor: Tensor, heads: int) -> Tensor:
    """Return ``(batch, tokens, some heads, size)`` as ``(batch, KV heads, group, tokens, size)``."""
    return torch.unflatten(_wide(tensor), 2, (heads, tensor.shape[2] // heads)).permute(0, 2, 3, 1, 4)


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.flatten(1, 2).transpose(1, 2).contiguous()


def _blocks(queries: int, scores_each: int) -> Iterator[slice]:
    step = max(_MOST_SCORES // max(scores_each, 1), 1)
    return (slice(start, start + step) for start in range(0, max(queries, 1), step))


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
    """Return some rows of the scores, and their slope against the plain products. Both go `_by_head`."""
    queries, keys = q.shape[-2], k.shape[-2]
    slope: Tensor | float = sm_scale or q.shape[-1] ** -0.5
    scores = torch.einsum("bgrqd,bgkd->bgrqk", q[..., rows, :], k[:, :, 0]) * slope
    if softcap is not None:
        capped = torch.tanh(scores / softcap)
        scores, slope = softcap * capped, slope * (1 - capped.square())
    own = torch.arange(queries, device=q.device)[rows, None] + keys - queries
    ahead = torch.arange(keys, device=q.device) - own
    right = 0 if is_causal else window_size_right
    hidden = (ahead > right) & (right >= 0) | (-ahead > window_size_left) & (window_size_left >= 0)
    if mask is not None:
        mask = mask.expand(-1, q.shape[1] * q.shape[2], queries, -1)[:, :, rows].unflatten(1, q.shape[1:3])
        scores, hidden = (scores, hidden | ~mask) if mask.dtype == torch.bool else (scores + mask, hidden)
    return scores.masked_fill(hidden, -math.inf), slope


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return weights, their total and the log-sum-exp. A row of -inf gets zeros, a total of 1, and -inf."""
    top = torch.nn.functional.pad(scores.detach(), (0, 1), value=-math.inf).amax(-1, keepdim=True)
    blind = top == -math.inf
    weights = (scores - top.masked_fill(blind, 0)).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(blind, 1)
    return weights, total, (top + total.log()).masked_fill(blind, -math.inf)


def gqa_dense_lse_fwd(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, sinks: Tensor | None = None, **params: Any
) -> tuple[Tensor, Tensor]:
    queries, keys, values = (_by_head(tensor, k.shape[2]) for tensor in (q, k, v))
    outs, lses = [], []
    for rows in _blocks(q.shape[1], q.shape[0] * q.shape[2] * k.shape[1]):
        scores, _ = _scores(queries, keys, rows, mask, **params)
        if sinks is not None:
            sink = sinks.to(scores.dtype).view(*scores.shape[1:3], 1, 1)
            scores = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
        weights, total, lse = _softmax(scores)
        rounded = _wide((weights[..., : k.shape[1]] / total).to(q.dtype))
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
    unlimited: Any = {"is_causal": False, "window_size_left": -1, "window_size_right": -1, "softcap": None}
    return gqa_dense_fwd(q, k, v, attn_mask, sm_scale=scale, **unlimited).transpose(1, 2)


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
    **params: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    shared = (_wide(grad_out) * _wide(out)).sum(-1) - (0 if grad_lse is None else grad_lse)
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    tensors = (q, k, v, grad_out, shared[..., None], lse[..., None])
    queries, keys, values, grads, means, shifts = (_by_head(tensor, k.shape[2]) for tensor in tensors)
    grad_q, grad_k, grad_v = [], torch.zeros_like(keys), torch.zeros_like(values)
    for rows in _blocks(q.shape[1], q.shape[0] * q.shape[2] * k.shape[1]):
        scores, slope = _scores(queries, keys, rows, mask, **params)
        weights = (scores - shifts[..., rows, :]).exp().to(scores.dtype)
        of_weights = torch.einsum("bgrqd,bgkd->bgrqk", grads[..., rows, :], values[:, :, 0])
        of_scores = _wide((weights * (of_weights - means[..., rows, :]) * slope).to(q.dtype))
        grad_q.append(torch.einsum("bgrqk,bgkd->bgrqd", of_scores, keys[:, :, 0]))
        grad_k[:, :, 0] += torch.einsum("bgrqk,bgrqd->bgkd", of_scores, queries[..., rows, :])
        grad_v[:, :, 0] += torch.einsum("bgrqk,bgrqd->bgkd", _wide(weights.to(q.dtype)), grads[..., rows, :])
    grad_sinks = None if sinks is None else -((sinks - lse).exp() * shared).sum((0, 1)).to(sinks.dtype)
    of_q, of_k, of_v = (_by_token(grad).to(q.dtype) for grad in (torch.cat(grad_q, 3), grad_k, grad_v))
    return of_q, of_k, of_v, grad_sinks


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
    wide, found = None if sinks is None else _wide(sinks), []
    padding = (None, slice(int(cu_seqlens_q[-1]), None)), (None, slice(0))  # Those queries have no keys.
    for own, other in [*_sequences(cu_seqlens_q, cu_seqlens_k, every_key=True), padding]:
        saved = out[own], lse[own], None if grad_lse is None else grad_lse[own]
        found.append(gqa_dense_bwd(grad_out[own], q[own], k[other], v[other], *saved, None, wide, **params))
    *grads, of_sinks = zip(*found, strict=True)
    grad_q, grad_k, grad_v = (
        _padded(_packed(grad), len(of), 0) for grad, of in zip(grads, (q, k, v), strict=True)
    )
    return grad_q, grad_k, grad_v, None if sinks is None else torch.stack(of_sinks).sum(0).to(sinks.dtype)


def _gathered(cache: Tensor, block_table: Tensor, lengths: Tensor) -> Tensor:
    size = cache.shape[1]
    used = torch.arange(block_table.shape[1] * size, device=cache.device) < lengths[:, None]
    sequence, token = used.nonzero(as_tuple=True)
    return cache[block_table[sequence, token // size], token % size]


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
        k, v = (_gathered(cache, *places)[None] for cache in (k_cache, v_cache))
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


def paged_kv_cache_gather_fwd(cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, out: Tensor) -> None:
    rows = _gathered(cache, block_table, cu_seqlens.diff())
    out[: len(rows)] = rows
    out[len(rows) :] = 0


def merge_attention_states_fwd(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    lses = torch.stack([lse_a, lse_b], -1)
    weights, total, lse = _softmax(lses)
    outs = _wide(torch.stack([out_a, out_b], -2)).masked_fill((lses == -math.inf)[..., None], 0)
    return ((weights / total)[..., None] * outs).sum(-2).to(out_a.dtype), lse[..., 0]


def _in_range(starts: Tensor, ends: Tensor, keys: int) -> Tensor:
    positions = torch.arange(keys, device=starts.device)
    return (positions >= starts[..., None]) & (positions < ends[..., None])


def fp8_lightning_indexer_fwd(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    index_k_scale: Tensor | None = None,
) -> Tensor:
    batch, queries, heads = weights.shape
    _, keys, groups, _ = index_k.shape
    q, factors = (t.to(weights.dtype).unflatten(2, (groups, heads // groups)) for t in (index_q, weights))
    k = index_k.to(weights.dtype)
    parts = [
        (torch.einsum("bsgrd,bngd->bsngr", q[:, rows], k).relu() * factors[:, rows, None]).sum(-1)
        for rows in _blocks(queries, batch * heads * keys)
    ]
    logits = torch.cat(parts, 1) * (1 if index_k_scale is None else index_k_scale[:, None])
    logits = logits.masked_fill(~_in_range(starts, ends, keys)[..., None], -math.inf)
    return accuracy.no_finer_than(torch.bfloat16, logits.contiguous())


def fp8_lightning_indexer_paged_fwd(
    index_q: Tensor,
    k_cache: Tensor,
    k_scale_cache: Tensor,
    weights: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    ends: Tensor,
    cu_seqlens_q: Tensor | None = None,
) -> Tensor:
    logits = weights.new_full((len(weights), block_table.shape[1] * k_cache.shape[1]), -math.inf)
    offsets = range(len(weights) + 1) if cu_seqlens_q is None else cu_seqlens_q.tolist()
    for at, (start, end) in enumerate(pairwise(offsets)):
        places = block_table[at : at + 1], cache_seqlens[at : at + 1]
        k, scale = (_gathered(cache, *places)[None, :, None] for cache in (k_cache, k_scale_cache))
        q, factors, limits = (tensor[None, start:end] for tensor in (index_q, weights, ends))
        scores = fp8_lightning_indexer_fwd(q, k, factors, torch.zeros_like(limits), limits, scale)
        logits[start:end, : k.shape[1]] = scores[0, ..., 0]
    return logits


def indexer_k_cache_write_fwd(
    index_k: Tensor, k_cache: Tensor, k_scale_cache: Tensor, slot_mapping: Tensor
) -> None:
    scale = index_k.float().abs().amax(-1).clamp(min=2.0**-100) * (1 / 448)
    k = (index_k.float() / scale[:, None]).clamp(-448, 448).to(k_cache.dtype)
    paged_kv_cache_write_fwd(k, scale.to(k_scale_cache.dtype), k_cache, k_scale_cache, slot_mapping)


def top_k_select_fwd(logits: Tensor, starts: Tensor, ends: Tensor, *, top_k: int) -> Tensor:
    keys = logits.shape[2]
    rows = logits.mT
    # A sort may tell the signs of NaN and of zero apart.
    by_value = (
        (rows.masked_fill(rows.isnan(), math.nan) + 0).sort(dim=-1, descending=True, stable=True).indices
    )
    is_inside = _in_range(starts, ends, keys)[:, :, None].expand_as(rows).gather(-1, by_value)
    taken = by_value.masked_fill(~is_inside | (is_inside.cumsum(-1) > top_k), keys)
    ascending = torch.nn.functional.pad(taken, (0, top_k), value=keys).sort(-1).values[..., :top_k]
    return ascending.masked_fill(ascending == keys, -1).int().contiguous()


def _over_rows(
    q: Tensor,
    cache: Tensor,
    places: tuple[Tensor, Tensor],
    listed: Tensor,
    sinks: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Attend to the rows of ``cache`` at ``places``, where those are ``listed``."""
    unlimited: Any = {"is_causal": False, "window_size_left": -1, "window_size_right": -1, "softcap": None}
    queries = q.flatten(0, 1)[:, None]
    outer, token, seen = (t.flatten(0, 2) for t in (*places, listed))
    found = []
    for rows in _blocks(len(queries), seen.shape[1] * q.shape[-1]):
        stored = cache.new_zeros(*seen[rows].shape, cache.shape[-1])
        if cache.numel():
            stored = cache[outer[rows], token[rows]].masked_fill(~seen[rows, :, None], 0)
        keys = (_dequantized_rows(stored) if stored.dtype == torch.uint8 else stored).to(q.dtype)[:, :, None]
        inputs = queries[rows], keys, keys[..., :_LATENT], seen[rows, None, None], sinks
        found.append(gqa_dense_lse_fwd(*inputs, sm_scale=scale, **unlimited))
    out, lse = (torch.cat(parts)[:, 0].unflatten(0, q.shape[:2]) for parts in zip(*found, strict=True))
    return out, lse


def _dequantized_rows(rows: Tensor) -> Tensor:
    latent, scales, rope = (part.contiguous() for part in rows.split([_LATENT, 16, 128], -1))
    factors = scales.view(torch.float32).repeat_interleave(128, -1)
    return torch.cat(
        [latent.view(torch.float8_e4m3fn).float() * factors, rope.view(torch.bfloat16).float()], -1
    )


def dsa_dense_fwd(
    q: Tensor, kv: Tensor, indices: Tensor, sinks: Tensor | None = None, *, sm_scale: float | None
) -> tuple[Tensor, Tensor]:
    listed = (indices >= 0) & (indices < kv.shape[1])
    sequences = torch.arange(len(q), device=q.device).view(-1, 1, 1, 1).expand_as(indices)
    return _over_rows(q, kv[:, :, 0], (sequences, indices * listed), listed, sinks, sm_scale)


def dsa_paged_fwd(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    indices: Tensor,
    sinks: Tensor | None = None,
    *,
    sm_scale: float | None,
) -> tuple[Tensor, Tensor]:
    listed = (indices >= 0) & (indices < cache_seqlens.view(-1, 1, 1, 1))
    positions, size = indices.long() * listed, kv_cache.shape[1]
    table = torch.nn.functional.pad(block_table, (0, 1))  # It may have no columns.
    pages = table.gather(1, (positions // size).flatten(1)).view_as(indices) * listed
    return _over_rows(q, kv_cache, (pages, positions % size), listed, sinks, sm_scale)
