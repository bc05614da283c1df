"""For ``tileops precompile --model``: each call that `generate` can make, on meta tensors."""

from typing import Any

import torch

from tileops.transformers.batches import PREFILL_CHUNK, PageLayout, padded_size
from tileops.transformers.decoder import hidden_states
from tileops.transformers.fp8 import quantize_fp8
from tileops.transformers.sampling import sample, sampling_args_for
from tileops.transformers.support import half_dtype_of, load_config
from tileops.transformers.warmup import dummy_cache, with_distinct_layers
from tileops.transformers.weights import decoder_of
from transformers import AutoModelForCausalLM


@torch.no_grad()
def dry_run(name: str, *, max_batch: int, dtype: torch.dtype | None, fp8: bool) -> None:
    """Run every size of a prefill batch, and of a decode step. No weights are read."""
    config = load_config(name)
    meta = torch.device("meta")
    with meta:
        model: Any = AutoModelForCausalLM.from_config(config, dtype=dtype or half_dtype_of(config))
    if fp8:
        quantize_fp8(model)
    decoder = with_distinct_layers(decoder_of(model))
    cache = dummy_cache(decoder)
    # The count of tokens selects the GEMMs, and the count of sequences attention's split-KV combine.
    by_tokens = [[[0] * size] for size in sorted(set(map(padded_size, range(1, PREFILL_CHUNK + 1))))]
    by_sequences = [[[0, 0]] * rows for rows in range(1, max_batch + 1)]
    for prompts in by_tokens + by_sequences:
        layout = PageLayout(prompts, 1, meta)
        for parts in layout.chunks():
            hidden_states(decoder, cache, layout.prefill(parts)[0])
    for prompts in by_sequences:
        tokens = torch.empty(len(prompts), dtype=torch.int64, device=meta)
        batch, _ = PageLayout(prompts, 1, meta).decode(tokens)
        sample(sampling_args_for(tokens), decoder, hidden_states(decoder, cache, batch))


# The entry point of an editable install keeps the name that it had when it was installed.
rehearse = dry_run
