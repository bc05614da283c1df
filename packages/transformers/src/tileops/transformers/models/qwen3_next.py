"""Qwen3-Next: Qwen3.5-MoE, but that the projections of a Gated DeltaNet are interleaved by key head."""

from typing import Any

from tileops.transformers.decoder import Decoder, layouts
from tileops.transformers.models.qwen2_moe import block
from tileops.transformers.models.qwen3_5_text import hybrid
from transformers import Qwen3NextForCausalLM

MODELS = (Qwen3NextForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    return hybrid(model, layouts.interleaved_delta_net, block)
