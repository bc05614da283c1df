"""For ``tileops precompile --model``: each call that `generate` or training can make, on meta tensors."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch

from tileops.transformers.building import Unpadded
from tileops.transformers.checkpoint import load_config
from tileops.transformers.engine.batches import padded_rows, padded_size
from tileops.transformers.engine.graphs import Workspace
from tileops.transformers.engine.loop import layout_for
from tileops.transformers.engine.sampler import Sampler
from tileops.transformers.engine.scheduler import PREFILL_CHUNK
from tileops.transformers.engine.warmup import DryRun
from tileops.transformers.fp8 import quantize_fp8
from tileops.transformers.models import decoder_of
from tileops.transformers.patching import patch
from tileops.transformers.quantized import loading


@torch.no_grad()
def dry_run(
    name: str, *, max_batch: int, dtype: torch.dtype | None, fp8: bool, train: Sequence[tuple[int, int]] = ()
) -> None:
    """Run every size of a prefill batch, and of a decode step. No weights are read.

    With ``train``, run training steps of those batch sizes and lengths instead.
    """
    config = load_config(name)
    if train and loading.is_quantized(config):
        raise ValueError(f"--train needs a model that is not quantized, got {name}")
    dtype = dtype or loading.half_dtype_of(config)
    meta = torch.device("meta")
    with meta:
        if loading.is_quantized(config):
            model: Any = loading.from_config(config, dtype)
        else:
            model = loading.auto_class_of(config).from_config(config, dtype=dtype)
    if train:
        patch(model)
        for batch, tokens in train:
            _training_steps(model, torch.zeros(batch, tokens, dtype=torch.int64, device=meta))
        return
    if fp8:
        quantize_fp8(model)
    decoder = decoder_of(model)
    layout = layout_for(decoder, PREFILL_CHUNK, max_batch)
    plain, penalized = (
        DryRun(
            decoder, layout, Sampler.create(Workspace(meta), decoder, layout, logprobs=True, penalties=wanted)
        )
        for wanted in (False, True)
    )
    # The count of tokens selects the GEMMs, and the count of sequences attention's split-KV combine.
    plain.prefills([(size,) for size in sorted(set(map(padded_size, range(1, PREFILL_CHUNK + 1))))])
    plain.prefills([(2,) * rows for rows in range(1, max_batch + 1)])
    # Latent attention also has GEMMs over all of a batch's keys.
    cached = PREFILL_CHUNK
    while cached < 2 * config.get_text_config().max_position_embeddings:
        plain.prefills([(2,)], start=cached)
        cached *= 2
    for run in (plain, penalized):
        run.decodes(set(map(padded_rows, range(1, max_batch + 1))))


def _training_steps(model: Any, ids: torch.Tensor) -> None:
    """Run a batch plain, padded and packed, and also without gradients, as evaluation does."""
    offsets = ids.new_zeros(len(ids) + 1, dtype=torch.int32)
    batches: list[dict[str, Any]] = [
        {"input_ids": ids, "skip_logits": True},
        {"input_ids": ids, "use_cache": True},
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)},
        {"input_ids": ids.view(1, -1), "cu_seq_lens_q": offsets},
    ]
    for batch, is_training in product(batches, (True, False)):
        with torch.set_grad_enabled(is_training):
            with Unpadded("attention_mask" not in batch):
                loss = model.train(is_training)(
                    **{"use_cache": False} | batch, labels=batch["input_ids"]
                ).loss
            if is_training:
                loss.backward()


# Compatibility only: the older name, which the entry point of an editable install may still have.
rehearse = dry_run
