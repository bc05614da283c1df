"""Gemma 3: Gemma 2, with norms of Q and K in place of attention's softcap, and two rotary bases."""

from typing import Any

from tileops.transformers.decoder import Decoder, Layer
from tileops.transformers.models import read
from tileops.transformers.models.gemma2 import layer_with_four_norms
from transformers import Gemma3ForCausalLM, Gemma3ForConditionalGeneration

MODELS = (
    Gemma3ForCausalLM,
    Gemma3ForConditionalGeneration,
)


def decoder_of(model: Any) -> Decoder:
    # The multimodal model leaves its logits as they are, and its own config has no such setting.
    softcap = getattr(model.config, "final_logit_softcapping", None)
    return read.decoder(model, _layer, unit_offset=True)._replace(softcap=softcap)


def _layer(layer: Any) -> Layer:
    attention = layer.self_attn
    mixer = read.attention(attention, unit_offset=True, window=attention.sliding_window)
    return layer_with_four_norms(layer, mixer)._replace(kind=attention.layer_type)
