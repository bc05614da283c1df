"""Native sparse attention in plain torch: dense attention under a mask, for each sequence and KV head."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tileops.attention.reference_dense import UNLIMITED, gqa_dense_bwd, gqa_dense_lse_fwd, row_slices, upcast
from tileops.attention.reference_sparse import top_k_select_fwd
from tileops.core import accuracy

# Above any float32 sum of probabilities, in this order.
_INFINITE, _NAN, _ALWAYS = 1e100, 1e101, 1e102

_Mask = Callable[[slice, int, int], Tensor]
"""Takes a sequence's tokens, a KV head and the number of keys, and returns which of those each token sees."""
_Parts = Iterator[tuple[Any, Any, Tensor]]


def _parts(q: Tensor, k: Tensor, q_offsets: Tensor, k_offsets: Tensor, mask: _Mask) -> _Parts:
    """Yield the indices that take a sequence's queries and keys of a KV head as a batch, and its mask."""
    group = q.shape[1] // k.shape[1]
    for queries, keys in zip(pairwise(q_offsets.tolist()), pairwise(k_offsets.tolist()), strict=True):
        for head in range(k.shape[1] if queries[0] < queries[1] else 0):
            own = None, slice(*queries), slice(head * group, (head + 1) * group)
            other = None, slice(*keys), slice(head, head + 1)
            yield own, other, mask(slice(*queries), head, keys[1] - keys[0])[None, None]


def _finished(device: torch.device, block_size: int, tokens: slice, head: int, keys: int) -> Tensor:
    seen = torch.arange(1, tokens.stop - tokens.start + 1, device=device) // block_size
    return torch.arange(keys, device=device) < seen[:, None]


def _listed(
    indices: Tensor,
    counts: Tensor | None,
    block_size: int,
    is_causal: bool,
    tokens: slice,
    head: int,
    keys: int,
) -> Tensor:
    lists, blocks = indices[tokens, head].long(), math.ceil(keys / block_size)
    is_skipped = (lists < 0) | (lists >= blocks)
    if counts is not None:
        is_skipped |= torch.arange(lists.shape[1], device=lists.device) >= counts[tokens, head, None]
    has_block = lists.new_zeros(keys, blocks + 1, dtype=torch.bool)
    has_block.scatter_(1, lists.masked_fill(is_skipped, blocks), True)
    seen = has_block[:, torch.arange(keys, device=lists.device) // block_size]
    return seen.tril() if is_causal else seen


def _forward(q: Tensor, k: Tensor, v: Tensor, parts: _Parts, scale: float | None) -> tuple[Tensor, Tensor]:
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    lse = upcast(q.new_empty(q.shape[:2])).fill_(-math.inf)
    for own, other, mask in parts:
        out[own], lse[own] = gqa_dense_lse_fwd(q[own], k[other], v[other], mask, sm_scale=scale, **UNLIMITED)
    return out, lse


def _backward(
    inputs: tuple[Tensor, ...], grad_lse: Tensor | None, parts: _Parts, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    grad_out, q, k, v, out, lse = inputs
    grad_q, grad_k, grad_v = (tensor.new_zeros(tensor.shape) for tensor in (q, k, v))
    for own, other, mask in parts:
        saved = out[own], lse[own], None if grad_lse is None else grad_lse[own]
        found = gqa_dense_bwd(
            grad_out[own], q[own], k[other], v[other], *saved, mask, sm_scale=scale, **UNLIMITED
        )
        grad_q[own], grad_k[other], grad_v[other], _ = found
    return grad_q, grad_k, grad_v


def nsa_compressed_varlen_fwd(
    q: Tensor,
    k_cmp: Tensor,
    v_cmp: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_cmp: Tensor,
    *,
    block_size: int,
    sm_scale: float | None,
) -> tuple[Tensor, Tensor]:
    parts = _parts(q, k_cmp, cu_seqlens, cu_seqlens_cmp, partial(_finished, q.device, block_size))
    return _forward(q, k_cmp, v_cmp, parts, sm_scale)


def nsa_compressed_varlen_bwd(
    grad_out: Tensor,
    q: Tensor,
    k_cmp: Tensor,
    v_cmp: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_cmp: Tensor,
    grad_lse: Tensor | None = None,
    *,
    block_size: int,
    sm_scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    parts = _parts(q, k_cmp, cu_seqlens, cu_seqlens_cmp, partial(_finished, q.device, block_size))
    return _backward((grad_out, q, k_cmp, v_cmp, out, lse), grad_lse, parts, sm_scale)


def nsa_varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    cu_seqlens: Tensor,
    block_counts: Tensor | None = None,
    *,
    block_size: int,
    sm_scale: float | None,
    is_causal: bool,
) -> tuple[Tensor, Tensor]:
    mask = partial(_listed, block_indices, block_counts, block_size, is_causal)
    return _forward(q, k, v, _parts(q, k, cu_seqlens, cu_seqlens, mask), sm_scale)


def nsa_varlen_bwd(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    block_indices: Tensor,
    cu_seqlens: Tensor,
    grad_lse: Tensor | None = None,
    block_counts: Tensor | None = None,
    *,
    block_size: int,
    sm_scale: float | None,
    is_causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    mask = partial(_listed, block_indices, block_counts, block_size, is_causal)
    parts = _parts(q, k, cu_seqlens, cu_seqlens, mask)
    return _backward((grad_out, q, k, v, out, lse), grad_lse, parts, sm_scale)


def nsa_top_k_varlen_fwd(
    q: Tensor,
    k_cmp: Tensor,
    lse: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_cmp: Tensor,
    *,
    top_k: int,
    block_size: int,
    sm_scale: float | None,
) -> Tensor:
    scale = sm_scale or q.shape[-1] ** -0.5

    def choose(tip: int) -> Tensor:
        chosen = cu_seqlens.new_full((len(q), k_cmp.shape[1], top_k), -1)
        finished = partial(_finished, q.device, block_size)
        for own, other, mask in _parts(q, k_cmp, cu_seqlens, cu_seqlens_cmp, finished):
            queries, shifts, keys = upcast(q[own][0]), lse[own][0], upcast(k_cmp[other][0, :, 0])
            own_blocks = torch.arange(len(queries), device=q.device) // block_size
            for rows in row_slices(len(queries), queries.shape[1] * len(keys)):
                logits = queries[rows] @ keys.T * scale - shifts[rows, :, None]
                best = _best_blocks(logits, mask[0, 0, rows], own_blocks[rows], top_k, tip)
                chosen[own[1], other[2]][rows] = best
        return chosen

    return accuracy.at_a_step(choose)


def _best_blocks(logits: Tensor, seen: Tensor, own_blocks: Tensor, top_k: int, tip: int) -> Tensor:
    """Choose by log-probabilities. A ``tip`` gives a close call to the earlier or later block."""
    probabilities = logits.exp()
    # A GPU's fast exponential flushes subnormals to zero.
    probabilities = probabilities.masked_fill(probabilities < 2.0**-126, 0)
    sums = probabilities.sum(1).masked_fill(~seen, 0).double().nan_to_num(_NAN, _INFINITE)
    blocks = torch.arange(max(int(own_blocks[-1]) + 1, top_k), device=sums.device)
    sums = torch.nn.functional.pad(sums, (0, len(blocks)))[:, : len(blocks)]
    sums = sums.masked_fill((blocks == 0) | (blocks >= own_blocks[:, None] - 1), _ALWAYS)
    if tip:
        last_taken = sums.masked_fill(blocks > own_blocks[:, None], 0).topk(top_k).values[:, -1:]
        size = torch.nn.functional.pad(logits.flatten(1).nan_to_num(0, 0, 0).abs(), (0, 1), value=1).amax(
            1, True
        )
        is_close = ((sums - last_taken).abs() <= 2.0**-20 * size * last_taken) & (sums < _INFINITE)
        sums = torch.where(is_close, last_taken * (1 + tip * 2.0**-50 * blocks.double()), sums)
    ends = own_blocks[None] + 1
    return top_k_select_fwd(sums[None, ..., None], torch.zeros_like(ends), ends, top_k=top_k)[0]
