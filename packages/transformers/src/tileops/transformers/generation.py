"""`generate`: from prompts to new tokens."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tileops.core.device import facts_of
from tileops.core.tensors import without_autocast
from tileops.transformers import decode_loop, warmup
from tileops.transformers.batches import PAGE_SIZE, PageLayout
from tileops.transformers.decoder import AttentionOutput, KVCache, hidden_states
from tileops.transformers.layers import tables
from tileops.transformers.sampling import sample, sampling_args_for
from tileops.transformers.weights import Decoder, decoder_of

Prompts = Tensor | Sequence[Tensor | Sequence[int]]


def generate(
    model: Any,
    input_ids: Prompts,
    attention_mask: Tensor | None = None,
    *,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    stop_tokens: Collection[int] | None = None,
    generator: torch.Generator | None = None,
    streamer: Any = None,
) -> list[list[int]]:
    """Return each prompt's new tokens, up to and with its first stop token. The model need not be patched.

    Args:
        input_ids: Prompts of any lengths; or a tensor of them, whose padding ``attention_mask`` marks with 0.
        temperature: 0 is greedy decoding. That is the default, or 1 if a filter is set.
        top_k, top_p, min_p: The filters of `tileops.sampling.sample_from_logits`.
        stop_tokens: By default the ``eos_token_id`` of the model's generation config.
        generator: The source of seeds, if not torch's default one for the model's device.
        streamer: One of transformers' streamers. It is given the prompts, padded on the left with 0, and then
            each step's tokens, where a sequence that has stopped repeats its last.
    """
    decoder = decoder_of(model)
    prompts = _prompts(input_ids, attention_mask, len(decoder.embedding))
    device = decoder.embedding.device
    if temperature is None:
        temperature = float((top_k, top_p, min_p) != (0, 1, 0))
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    _check_numbers(max_new_tokens=max_new_tokens, **settings)
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    stops = _stops(model, stop_tokens)
    layout = PageLayout(prompts, max_new_tokens, device)
    _check_length(model.base_model.rotary_emb, layout.longest - 1)
    if streamer is not None:
        width = layout.longest - max_new_tokens
        streamer.put(torch.from_numpy(np.array([[0] * (width - len(p)) + p for p in prompts], np.int64)))
    results: list[list[int]] = [[] for _ in prompts]
    try:
        with (
            torch.no_grad(),
            without_autocast(device),
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        ):
            for tokens in (
                _tokens(model, decoder, layout, max_new_tokens, settings, generator) if max_new_tokens else ()
            ):
                for result, token in zip(results, tokens, strict=True):
                    if not (result and result[-1] in stops):
                        result.append(token)
                if streamer is not None:
                    streamer.put(torch.tensor([result[-1] for result in results], device="cpu"))
                if all(result[-1] in stops for result in results):
                    break
    finally:
        if streamer is not None:
            streamer.end()
    return results


def _tokens(
    model: Any,
    decoder: Decoder,
    layout: PageLayout,
    count: int,
    settings: dict[str, Any],
    generator: torch.Generator | None,
) -> Iterator[list[int]]:
    like = decoder.embedding
    rows = len(layout.prompts)
    # Each step adds 1 to the seeds, so the graph needs no generator.
    seeds = like.new_zeros(rows, dtype=torch.int64)
    if settings["temperature"]:
        with decode_loop.capture_lock:
            seeds = torch.randint(2**62, (rows,), generator=generator, device=(generator or like).device)
        seeds = seeds.to(like.device)
    sampling_args = sampling_args_for(seeds, **settings)
    if like.is_cuda:
        warmup.build(
            decoder, layout, facts_of(like.device), partial(sample, [t.to("meta") for t in sampling_args])
        )
    pages = like.new_empty(
        len(decoder.layers), 2, layout.pages, PAGE_SIZE, decoder.kv_heads, decoder.head_size
    )
    positions = torch.arange(layout.longest - 1, device=like.device)[None]
    cache = KVCache(pages, *tables(model.base_model.rotary_emb, like, positions))

    # Chunked prefill, which keeps the hidden states of each prompt's last token.
    ends = []
    for parts in layout.chunks():
        batch, last_tokens = layout.prefill(parts)
        ends.append([part.index_select(0, last_tokens) for part in hidden_states(decoder, cache, batch)])
    hidden = AttentionOutput(*map(torch.cat, zip(*ends, strict=True)))
    batch, counters = layout.decode(sample(sampling_args, decoder, hidden))

    def step() -> None:
        seeds.add_(1)
        batch.tokens.copy_(sample(sampling_args, decoder, hidden_states(decoder, cache, batch)))
        counters.add_(1)

    return decode_loop.steps(batch.tokens, step, count)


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


def _check_numbers(**numbers: float) -> None:
    for name, value in numbers.items():
        whole, most = name in ("max_new_tokens", "top_k"), 1 if name.endswith("_p") else math.inf
        if isinstance(value, bool) or not isinstance(value, int if whole else int | float):
            raise TypeError(f"{name} must be {'an int' if whole else 'a number'}, got {type(value).__name__}")
        if not 0 <= value <= most:
            raise ValueError(f"{name} must be from 0 to {most}, got {value}")


def _stops(model: Any, given: Collection[int] | None) -> set[int]:
    if given is None:
        found = model.generation_config.eos_token_id
        given = [] if found is None else [found] if isinstance(found, int) else found
    if not isinstance(given, Collection) or not all(type(token) is int for token in given):
        raise TypeError(f"stop_tokens must be a collection of ints, got {given!r}")
    return set(given)


def _check_length(rotary: Any, length: int) -> None:
    """Some kinds of rotary embedding change their angles as a sequence grows, and a cache cannot follow."""
    limit = rotary.original_max_seq_len
    if rotary.rope_type == "longrope":
        limit = rotary.config.rope_parameters["original_max_position_embeddings"]
    if rotary.rope_type in ("dynamic", "longrope") and length > limit:
        raise ValueError(
            f"with {rotary.rope_type} RoPE, generate takes up to {limit} tokens in all, got {length}"
        )
