"""`generate`: from prompts to new tokens."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tileops.core import is_batch_invariant
from tileops.core.tensors import without_autocast
from tileops.transformers.engine import loop
from tileops.transformers.engine.graphs import workspace_on
from tileops.transformers.engine.scheduler import Request
from tileops.transformers.models import decoder_of
from tileops.transformers.settings import DefaultFloat, DefaultInt, settings_for

Prompts = Tensor | Sequence[Tensor | Sequence[int]]

MOST_BATCH = 4096


def generate(
    model: Any,
    input_ids: Prompts,
    attention_mask: Tensor | None = None,
    *,
    max_new_tokens: int | Sequence[int] = DefaultInt(256),
    temperature: float | Sequence[float | None] | None = None,
    top_k: int | Sequence[int] = DefaultInt(0),
    top_p: float | Sequence[float] = DefaultFloat(1),
    min_p: float | Sequence[float] = DefaultFloat(0),
    stop_tokens: Collection[int] | Sequence[Collection[int]] | None = None,
    generator: torch.Generator | None = None,
    streamer: Any = None,
    repetition_penalty: float | Sequence[float] = DefaultFloat(1),
    presence_penalty: float | Sequence[float] = 0.0,
    frequency_penalty: float | Sequence[float] = 0.0,
    generation_config: Any = None,
    logprobs: bool = False,
    max_batch: int = 256,
) -> Any:
    """Return each prompt's new tokens, up to and with its first stop token. The model need not be patched.

    The length, sampling settings, penalties and stop tokens may each be a list, with one a prompt.

    Args:
        input_ids: Prompts of any lengths; or a tensor of them, whose padding ``attention_mask`` marks with 0.
        temperature: 0 is greedy decoding. That is the default, or 1 if a filter is set.
        top_k, top_p, min_p: The filters of `tileops.sampling.sample_from_logits`.
        stop_tokens: By default the ``eos_token_id`` of the model's generation config.
        generator: The source of seeds, if not torch's default one for the model's device.
        streamer: One of transformers' streamers. It is given the prompts, padded on the left with 0, and then
            the next token of every prompt at a time, where a sequence that has stopped repeats its last.
        repetition_penalty, presence_penalty, frequency_penalty: Those of `tileops.sampling.apply_penalties`.
        generation_config: A ``GenerationConfig``, for the settings that are not passed.
        logprobs: Whether to return a pair: the tokens, and the model's log-probability of each, before any
            penalty, temperature or filter.
        max_batch: The most sequences that run at once. The others wait.
    """
    decoder = decoder_of(model)
    if is_batch_invariant() and any(layer.mixer.states for layer in decoder.layers):
        raise ValueError(
            "generate cannot be batch-invariant with recurrent layers or compressed attention; "
            "call set_batch_invariant(False)"
        )
    device = decoder.embedding.weight.device
    prompts = _prompts(input_ids, attention_mask, decoder.vocabulary)
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    if not isinstance(logprobs, bool):
        raise TypeError(f"logprobs must be True or False, got {logprobs!r}")
    if type(max_batch) is not int or not 0 < max_batch <= MOST_BATCH:
        raise ValueError(f"max_batch must be an int from 1 to {MOST_BATCH}, got {max_batch!r}")
    arguments = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "stop_tokens": stop_tokens,
    }
    requests = list(map(Request, prompts, settings_for(model, prompts, arguments, generation_config)))
    longest = max(len(one.prompt) + one.settings.max_new_tokens - 1 for one in requests)
    if decoder.max_length is not None and longest > decoder.max_length:
        raise ValueError(
            f"with this model's RoPE, generate takes up to {decoder.max_length} tokens in all, got {longest}"
        )
    if any(request.settings.temperature for request in requests):
        on = device if generator is None else generator.device
        seeds = torch.randint(2**62, (len(requests),), generator=generator, device=on)
        for request, seed in zip(requests, seeds.tolist(), strict=True):
            request.seed = seed

    stream = None if streamer is None else _Stream(streamer, requests)
    try:
        if unfinished := [request for request in requests if not request.is_finished]:
            with torch.no_grad(), without_autocast(device), workspace_on(device) as workspace:
                for _ in loop.steps(decoder, unfinished, workspace, max_batch, logprobs=logprobs):
                    if stream is not None:
                        stream.catch_up()
    finally:
        if streamer is not None:
            streamer.end()
    tokens = [request.tokens for request in requests]
    return (tokens, [request.logprobs for request in requests]) if logprobs else tokens


class _Stream:
    """Transformers' streamers take a batch in step."""

    def __init__(self, streamer: Any, requests: Sequence[Request]) -> None:
        self._streamer = streamer
        self._requests = requests
        self._sent = 0
        width = max(len(request.prompt) for request in requests)
        padded = [[*[0] * (width - len(request.prompt)), *request.prompt] for request in requests]
        streamer.put(torch.from_numpy(np.array(padded, np.int64)))

    def catch_up(self) -> None:
        while any(has_next := [len(request.tokens) > self._sent for request in self._requests]):
            if not all(has or one.is_finished for has, one in zip(has_next, self._requests, strict=True)):
                return
            tokens = [
                one.tokens[self._sent] if has else (one.tokens or one.prompt)[-1]
                for has, one in zip(has_next, self._requests, strict=True)
            ]
            self._streamer.put(torch.tensor(tokens, device="cpu"))
            self._sent += 1


def _prompts(input_ids: Prompts, mask: Tensor | None, vocabulary: int) -> list[list[int]]:
    def listed(values: Any) -> Any:
        return values.tolist() if hasattr(values, "tolist") else values

    rows = listed(input_ids)
    rows = [listed(row) for row in rows] if isinstance(rows, list | tuple) else [None]
    if not all(isinstance(row, list | tuple) and all(type(token) is int for token in row) for row in rows):
        raise TypeError("input_ids must be a batch of prompts, each a sequence of ints; pass [ids] for one")
    if mask is not None:
        marks = listed(mask)
        marks = [listed(row) for row in marks] if isinstance(marks, list) else [None]
        if [len(row) if isinstance(row, list) else -1 for row in marks] != [len(row) for row in rows]:
            raise ValueError("attention_mask must have the shape of input_ids")
        rows = [
            [token for token, seen in zip(*pair, strict=True) if seen]
            for pair in zip(rows, marks, strict=True)
        ]
    if not (rows and all(rows)):
        raise ValueError("input_ids must have a prompt, and each prompt a token")
    if bad := [token for row in rows for token in (min(row), max(row)) if not 0 <= token < vocabulary]:
        raise ValueError(f"input_ids must be from 0 to {vocabulary - 1}, got {bad[0]}")
    return [list(row) for row in rows]
