"""The family in plain torch, by sorting, with sums in float64.

A result jumps where a sum meets ``top_p`` or two scores meet. Rounding decides there, so a check takes either
side.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tileops.core.accuracy import at_a_step
from tileops.sampling.kernels.gumbel import FALLBACK_PENALTY, GOLDEN_RATIO, HASH_MULTIPLIERS, MIN_TEMPERATURE

_WORD = 2**32 - 1
_MASS_ERROR = 2e-6
_LOG_ERROR = 1e-5
_SCORE_ERROR = 1e-4


def _hash(word: Tensor) -> Tensor:
    for multiplier in HASH_MULTIPLIERS:
        word = (word ^ word >> 16) * multiplier & _WORD
    return word ^ word >> 16


def _uniform(seeds: Tensor, counters: Tensor) -> Tensor:
    """Return a number in (0, 1) for each seed and counter."""
    low, high = seeds[..., None] & _WORD, seeds[..., None] >> 32 & _WORD
    first = _hash(low ^ _hash(high + GOLDEN_RATIO & _WORD))
    second = _hash(first + high + GOLDEN_RATIO & _WORD)
    return (_hash(_hash(counters + first & _WORD) ^ second).double() + 0.5) / 2**32


def _gumbel_max(log_weights: Tensor, seeds: Tensor, side: int, is_random: Tensor | None = None) -> Tensor:
    """The largest log-weight plus Gumbel noise wins in each row. With ``side``, a near tie loses."""
    counters = torch.arange(log_weights.shape[-1], device=seeds.device)
    noise = -torch.log(-torch.log1p(-_uniform(seeds, counters)))
    scores = _without_nan(log_weights + (noise if is_random is None else noise * is_random))
    winner = scores.argmax(-1, keepdim=True)
    if side:
        lead = _SCORE_ERROR if is_random is None else _SCORE_ERROR * is_random
        winner = scores.scatter(-1, winner, scores.gather(-1, winner) - lead).argmax(-1, keepdim=True)
    return winner[..., 0]


def _without_nan(values: Tensor) -> Tensor:
    return values.masked_fill(values.isnan(), -math.inf)


def _minus_maximum(x: Tensor) -> Tensor:
    maximum = x.amax(-1, keepdim=True)
    return torch.where((x == maximum) & (maximum > -math.inf), 0, _without_nan(x - maximum))


def _threshold(
    x: Tensor,
    side: int,
    temperature: Tensor | float = 1.0,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
) -> Tensor:
    ordered = x.sort(descending=True).values
    log_weights = _minus_maximum(ordered) / temperature
    size = x.shape[-1]
    threshold = torch.full_like(x[..., :1], -math.inf)
    if top_k is not None:
        last = torch.where((top_k > 0) & (top_k < size), top_k, size).long()[..., None] - 1
        threshold = ordered.gather(-1, last)
    if top_p is not None:
        weights = log_weights.exp() * (ordered >= threshold)
        p = top_p.double()[..., None]
        below_p = weights.cumsum(-1) < (p + side * _MASS_ERROR) * weights.sum(-1, keepdim=True)
        boundary = ordered.gather(-1, below_p.sum(-1, keepdim=True).clamp(max=size - 1))
        threshold = torch.where(p < 1, torch.maximum(threshold, boundary), threshold)
    if min_p is not None:
        p = min_p.double()[..., None].clamp(max=1)
        boundary = ordered[..., :1] + (temperature * p.log() + side * _LOG_ERROR).clamp(max=0)
        threshold = torch.where(p > 0, torch.maximum(threshold, boundary), threshold)
    return threshold


def _masked(logits: Tensor, **settings: Tensor) -> Tensor:
    x = _without_nan(logits.double())
    return at_a_step(
        lambda side: logits.masked_fill(logits.double() < _threshold(x, side, **settings), -math.inf)
    )


def top_k_mask_fwd(logits: Tensor, top_k: Tensor) -> Tensor:
    return _masked(logits, top_k=top_k)


def top_p_mask_fwd(logits: Tensor, top_p: Tensor) -> Tensor:
    return _masked(logits, top_p=top_p)


def min_p_mask_fwd(logits: Tensor, min_p: Tensor) -> Tensor:
    return _masked(logits, min_p=min_p)


def top_k_top_p_mask_fwd(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    return _masked(logits, top_k=top_k, top_p=top_p)


def sampling_from_logits_fwd(
    logits: Tensor,
    seeds: Tensor,
    temperature: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
) -> Tensor:
    x = _without_nan(logits.double())
    scale = torch.ones_like(x[..., :1]) if temperature is None else temperature.double()[..., None]
    is_random = scale >= MIN_TEMPERATURE
    scale = torch.where(is_random, scale.clamp(max=1 / MIN_TEMPERATURE), 1)

    def tokens(side: int) -> Tensor:
        dropped = x < _threshold(x, side, scale, top_k, top_p, min_p)
        return _gumbel_max(
            (_minus_maximum(x) / scale).masked_fill(dropped, -math.inf), seeds, side, is_random
        )

    return at_a_step(tokens)


def sampling_from_probs_fwd(probs: Tensor, seeds: Tensor) -> Tensor:
    return at_a_step(lambda side: _gumbel_max(probs.double().log(), seeds, side))


def chain_speculative_sampling_fwd(
    draft_probs: Tensor, draft_tokens: Tensor, target_probs: Tensor, seeds: Tensor
) -> tuple[Tensor, Tensor]:
    batch, drafts, size = draft_probs.shape
    positions = torch.arange(drafts + 1, device=seeds.device)
    rows = torch.arange(batch, device=seeds.device)
    proposed = draft_tokens.long().clamp(0, size - 1)
    draft, target = (
        p[:, :drafts].gather(-1, proposed[..., None])[..., 0] for p in (draft_probs, target_probs)
    )
    passes = _uniform(seeds, size + positions[:-1]).float() * draft.float() < target.float()
    accepted = (passes & (proposed == draft_tokens)).cumprod(1).sum(1)
    target_row = target_probs[rows, accepted].double()
    residual = target_row - functional.pad(draft_probs, (0, 0, 0, 1))[rows, accepted].double()
    log_weights = torch.where(residual > 0, residual.log(), target_row.log() - FALLBACK_PENALTY)
    kept = torch.where(positions < accepted[:, None], functional.pad(proposed, (0, 1)), -1)
    tokens = at_a_step(
        lambda side: kept.scatter(1, accepted[:, None], _gumbel_max(log_weights, seeds, side)[:, None])
    )
    return tokens, accepted


def apply_penalties_fwd(
    logits: Tensor,
    counts: Tensor,
    in_prompt: Tensor,
    rows: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    presence_penalty: Tensor | None = None,
    frequency_penalty: Tensor | None = None,
) -> Tensor:
    result = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if rows is not None:
        if len(counts) == 0:
            return result
        inside = rows.clamp(0, len(counts) - 1)
        has_state = (inside == rows)[:, None]
        counts = counts[inside] * has_state
        in_prompt = in_prompt[inside] & has_state
    if repetition_penalty is not None:
        factor = torch.where(in_prompt | (counts > 0), repetition_penalty[:, None], 1)
        result = torch.where(result < 0, result * factor, result / factor)
    if frequency_penalty is not None:
        result = torch.where(counts > 0, result - frequency_penalty[:, None] * counts, result)
    if presence_penalty is not None:
        result = torch.where(counts > 0, result - presence_penalty[:, None], result)
    return result
