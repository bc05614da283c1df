"""Sparse attention in plain torch."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from tileops.attention.reference_dense import UNLIMITED, gathered, gqa_dense_lse_fwd, row_slices, upcast
from tileops.core import accuracy

_LATENT = 512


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
        for rows in row_slices(queries, batch * heads * keys)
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
        k, scale = (gathered(cache, *places)[None, :, None] for cache in (k_cache, k_scale_cache))
        q, factors, limits = (tensor[None, start:end] for tensor in (index_q, weights, ends))
        scores = fp8_lightning_indexer_fwd(q, k, factors, torch.zeros_like(limits), limits, scale)
        logits[start:end, : k.shape[1]] = scores[0, ..., 0]
    return logits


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
    queries = q.flatten(0, 1)[:, None]
    outer, token, seen = (t.flatten(0, 2) for t in (*places, listed))
    found = []
    for rows in row_slices(len(queries), seen.shape[1] * q.shape[-1]):
        stored = cache.new_zeros(*seen[rows].shape, cache.shape[-1])
        if cache.numel():
            stored = cache[outer[rows], token[rows]].masked_fill(~seen[rows, :, None], 0)
        keys = (_dequantized_rows(stored) if stored.dtype == torch.uint8 else stored).to(q.dtype)[:, :, None]
        inputs = queries[rows], keys, keys[..., :_LATENT], seen[rows, None, None], sinks
        found.append(gqa_dense_lse_fwd(*inputs, sm_scale=scale, **UNLIMITED))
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


def dsa_dense_bwd(
    grad_out: Tensor,
    q: Tensor,
    kv: Tensor,
    out: Tensor,
    lse: Tensor,
    indices: Tensor,
    grad_lse: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    sm_scale: float | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    scale, length = sm_scale or q.shape[-1] ** -0.5, kv.shape[1]
    shared = (upcast(grad_out) * upcast(out)).sum(-1) - (0 if grad_lse is None else grad_lse)
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    # An entry that names no key takes one more, of zeros.
    padded = torch.nn.functional.pad(upcast(kv[:, :, 0]), (0, 0, 0, 1))
    positions = indices[:, :, 0].long().masked_fill(indices[:, :, 0] < 0, length).clamp(max=length)
    sequences = torch.arange(len(q), device=q.device).view(-1, 1, 1)
    grad_q, grad_kv = torch.empty_like(q, memory_format=torch.contiguous_format), torch.zeros_like(padded)
    for rows in row_slices(q.shape[1], len(q) * indices.shape[-1] * q.shape[-1]):
        places = sequences, positions[:, rows]
        keys, queries, grads = padded[places], upcast(q[:, rows]), upcast(grad_out[:, rows])
        is_skipped = positions[:, rows, None] == length
        weights = (queries @ keys.mT * scale - lse[:, rows, :, None]).exp().to(keys.dtype)
        of_scores = weights * (grads @ keys[..., :_LATENT].mT - shared[:, rows, :, None]) * scale
        p, ds = (upcast(t.masked_fill(is_skipped, 0).to(q.dtype)) for t in (weights, of_scores))
        grad_q[:, rows], of_keys = ds @ keys, ds.mT @ queries
        of_keys[..., :_LATENT] += p.mT @ grads
        grad_kv.index_put_(places, of_keys, accumulate=True)
    grad_sinks = None if sinks is None else -((sinks - lse).exp() * shared).sum((0, 1)).to(sinks.dtype)
    return grad_q, grad_kv[:, :length, None].to(kv.dtype).contiguous(), grad_sinks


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


def kv_compress_fwd(kv: Tensor, gate: Tensor, position_bias: Tensor, *, overlap: bool) -> Tensor:
    ratio = len(position_bias)
    entries = kv.shape[1] // ratio
    values, scores = (t[:, : entries * ratio].unflatten(1, (entries, ratio)) for t in (kv, gate))
    scores = upcast(scores) + position_bias
    if overlap:
        values, scores = _with_previous_window(values, 0), _with_previous_window(scores, -math.inf)
    return (upcast(values) * upcast(scores.softmax(2).to(kv.dtype))).sum(2).to(kv.dtype)


def _with_previous_window(windows: Tensor, missing: float) -> Tensor:
    for_next, own = windows.tensor_split(2, -1)
    previous = torch.cat([torch.full_like(for_next[:, :1], missing), for_next[:, :-1]], 1)
    return torch.cat([previous, own], 2)
