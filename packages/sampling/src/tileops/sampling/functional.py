"""The family as plain functions. A setting is a number, or a tensor with a value for each row."""

import math

import torch
from torch import Generator, Tensor

from tileops.core import shared_op
from tileops.sampling.ops.draws import (
    ChainSpeculativeSamplingFwdOp,
    SamplingFromLogitsFwdOp,
    SamplingFromProbsFwdOp,
)
from tileops.sampling.ops.masks import MinPMaskFwdOp, TopKMaskFwdOp, TopKTopPMaskFwdOp, TopPMaskFwdOp
from tileops.sampling.ops.penalties import ApplyPenaltiesFwdOp

_FLOAT32 = torch.finfo(torch.float32)
_RANGES = {
    "temperature": (0, math.inf),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (_FLOAT32.tiny, _FLOAT32.max),
    "presence_penalty": (_FLOAT32.min, _FLOAT32.max),
    "frequency_penalty": (_FLOAT32.min, _FLOAT32.max),
}


def _rows_of(name: str, values: Tensor, axes: int = 1) -> torch.Size:
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(values).__name__}")
    return values.shape[:-axes]


def _per_row(logits: Tensor, **settings: float | Tensor | None) -> list[Tensor | None]:
    rows = _rows_of("logits", logits)
    for name, value in settings.items():
        if value is not None and not isinstance(value, Tensor):
            if isinstance(value, bool) or not isinstance(value, int if name == "top_k" else (int, float)):
                kind = "an int" if name == "top_k" else "a number"
                raise TypeError(f"{name} must be {kind} or a tensor, got {type(value).__name__}")
            least, most = _RANGES[name]
            if not least <= value <= most:
                raise ValueError(f"{name} must be from {least:g} to {most:g}, got {value}")
    return [
        value
        if value is None or isinstance(value, Tensor)
        else logits.new_full(
            rows, min(value, 2**31 - 1), dtype=torch.int32 if name == "top_k" else torch.float32
        )
        for name, value in settings.items()
    ]


def _seeds(values: Tensor, rows: torch.Size, generator: Generator | None) -> Tensor:
    # Torch's own kernel knows how to move a generator on at each replay of a graph.
    blank = values.new_empty(rows, dtype=torch.int64)
    if generator is None:
        return torch.randint_like(blank, 2**63 - 1)
    if hasattr(values, "device_mesh"):
        raise ValueError("generator must be None for a DTensor, whose seeds come from its mesh's generator")
    return torch.randint_like(blank, 2**63 - 1, generator=generator)


def apply_penalties(
    logits: Tensor,
    counts: Tensor,
    in_prompt: Tensor,
    rows: Tensor | None = None,
    *,
    repetition_penalty: float | Tensor | None = None,
    presence_penalty: float | Tensor | None = None,
    frequency_penalty: float | Tensor | None = None,
) -> Tensor:
    """Return float32 logits; see `ApplyPenaltiesFwdOp`."""
    penalties = _per_row(
        logits,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
    )
    penalized: Tensor = shared_op(ApplyPenaltiesFwdOp)(logits, counts, in_prompt, rows, *penalties)
    return penalized


def top_k_mask(logits: Tensor, top_k: int | Tensor) -> Tensor:
    """See `TopKMaskFwdOp`."""
    masked: Tensor = shared_op(TopKMaskFwdOp)(logits, *_per_row(logits, top_k=top_k))
    return masked


def top_p_mask(logits: Tensor, top_p: float | Tensor) -> Tensor:
    """See `TopPMaskFwdOp`."""
    masked: Tensor = shared_op(TopPMaskFwdOp)(logits, *_per_row(logits, top_p=top_p))
    return masked


def min_p_mask(logits: Tensor, min_p: float | Tensor) -> Tensor:
    """See `MinPMaskFwdOp`."""
    masked: Tensor = shared_op(MinPMaskFwdOp)(logits, *_per_row(logits, min_p=min_p))
    return masked


def top_k_top_p_mask(logits: Tensor, top_k: int | Tensor, top_p: float | Tensor) -> Tensor:
    """See `TopKTopPMaskFwdOp`."""
    masked: Tensor = shared_op(TopKTopPMaskFwdOp)(logits, *_per_row(logits, top_k=top_k, top_p=top_p))
    return masked


def sample_from_logits(
    logits: Tensor,
    *,
    temperature: float | Tensor | None = None,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Return a token for each row; see `SamplingFromLogitsFwdOp`."""
    settings = _per_row(logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    seeds = _seeds(logits, logits.shape[:-1], generator)
    tokens: Tensor = shared_op(SamplingFromLogitsFwdOp)(logits, seeds, *settings)
    return tokens


def sample_from_probs(probs: Tensor, *, generator: Generator | None = None) -> Tensor:
    """Return a token for each row; see `SamplingFromProbsFwdOp`."""
    seeds = _seeds(probs, _rows_of("probs", probs), generator)
    tokens: Tensor = shared_op(SamplingFromProbsFwdOp)(probs, seeds)
    return tokens


def chain_speculative_sampling(
    draft_probs: Tensor, draft_tokens: Tensor, target_probs: Tensor, *, generator: Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Return the tokens, and how many drafts were accepted; see `ChainSpeculativeSamplingFwdOp`."""
    seeds = _seeds(target_probs, _rows_of("target_probs", target_probs, 2), generator)
    op = shared_op(ChainSpeculativeSamplingFwdOp)
    results: tuple[Tensor, Tensor] = op(draft_probs, draft_tokens, target_probs, seeds)
    return results
