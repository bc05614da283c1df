"""Qwen3.5-MoE: Qwen3.5 with Qwen2-MoE's experts."""

from typing import Any

from tileops.transformers.decoder import Decoder, layouts
from tileops.transformers.models.qwen2_moe import block
from tileops.transformers.models.qwen3_5_text import hybrid
from transformers import Qwen3_5MoeForCausalLM, Qwen3_5MoeForConditionalGeneration

MODELS = (
    Qwen3_5MoeForCausalLM,
    Qwen3_5MoeForConditionalGeneration,
)


def decoder_of(model: Any) -> Decoder:
    return hybrid(model, layouts.gated_delta_net, block)
