"""Sampling each sequence's next token from the last hidden states."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tileops.core import shared_op
from tileops.sampling import SamplingFromLogitsFwdOp
from tileops.transformers.decoder import AttentionOutput, logits_of
from tileops.transformers.weights import Decoder


def sampling_args_for(
    seeds: Tensor, temperature: float = 0, top_k: int = 0, top_p: float = 1, min_p: float = 0
) -> list[Tensor]:
    """Return the seeds, and a tensor like them for each setting. No setting is compiled in."""
    settings = (
        (temperature, torch.float32),
        (top_k, torch.int32),
        (top_p, torch.float32),
        (min_p, torch.float32),
    )
    return [
        seeds,
        *(seeds.new_full(seeds.shape, min(value, 2**31 - 1), dtype=dtype) for value, dtype in settings),
    ]


def sample(sampling_args: Sequence[Tensor], decoder: Decoder, hidden: AttentionOutput) -> Tensor:
    """Return a token for each row. ``sampling_args`` is from `sampling_args_for`."""
    tokens: Tensor = shared_op(SamplingFromLogitsFwdOp)(logits_of(decoder, hidden), *sampling_args)
    return tokens
