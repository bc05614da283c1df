"""Compiling, in parallel, what a call of `generate` needs, and what prompts of a similar length would."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tileops.core import DeviceFacts
from tileops.core.program import building_together
from tileops.transformers.batches import PAGE_SIZE, PageLayout, padded_sizes_in_bucket
from tileops.transformers.decoder import AttentionOutput, KVCache, hidden_states
from tileops.transformers.weights import Decoder

_built: set[Hashable] = set()


def build(
    decoder: Decoder,
    layout: PageLayout,
    facts: DeviceFacts,
    sample: Callable[[Decoder, AttentionOutput], Tensor],
) -> None:
    """Do a dry run on meta tensors, and compile the programs that it needs. ``sample`` gives the tokens."""
    reduced = with_distinct_layers(decoder)
    buckets = {padded_sizes_in_bucket(sum(len(span) for _, span in parts))[-1] for parts in layout.chunks()}
    # A size of 0 stands for the decode step.
    shapes = _shapes(reduced)
    steps = {(facts, shapes, size, 0 if size else len(layout.prompts)) for size in (0, *buckets)} - _built
    if steps:
        with building_together(facts):
            _dry_run(
                tree_map_only(Tensor, lambda t: t.detach().to("meta"), reduced),
                [s[2:] for s in steps],
                sample,
            )
        _built.update(steps)


def with_distinct_layers(decoder: Decoder) -> Decoder:
    """Return the model with one layer of each kind, and its last."""
    kinds = {_shapes(layer): layer for layer in decoder.layers}
    return decoder._replace(layers=(*kinds.values(), decoder.layers[-1]))


def dummy_cache(decoder: Decoder) -> KVCache:
    like, size = decoder.embedding, decoder.head_size
    pages = like.new_empty(len(decoder.layers), 2, 2, PAGE_SIZE, decoder.kv_heads, size)
    return KVCache(pages, *like.new_empty(2, 1, size // 2, dtype=torch.float32))


def _shapes(weights: Any) -> Hashable:
    if isinstance(weights, tuple):
        return tuple(map(_shapes, weights))
    return (weights.shape, weights.dtype) if isinstance(weights, Tensor) else weights


def _dry_run(
    decoder: Decoder, steps: Collection[tuple[int, int]], sample: Callable[[Decoder, AttentionOutput], Tensor]
) -> None:
    like, cache = decoder.embedding, dummy_cache(decoder)
    for bucket, batch_size in steps:
        if batch_size:
            batch, _ = PageLayout([[0]] * batch_size, 1, like.device).decode(
                like.new_empty(batch_size, dtype=torch.int64)
            )
            sample(decoder, hidden_states(decoder, cache, batch))
        for count in padded_sizes_in_bucket(bucket) if bucket else ():
            layout = PageLayout([[0] * count], 1, like.device)
            hidden_states(decoder, cache, layout.prefill([(0, range(count))])[0])
