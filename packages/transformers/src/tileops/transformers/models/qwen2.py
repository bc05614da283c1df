"""Qwen2 and Qwen2.5: Llama, with a sliding window in some layers."""

from typing import Any

from tileops.transformers.decoder import Decoder, Layer
from tileops.transformers.models import read
from transformers import Qwen2ForCausalLM

MODELS = (Qwen2ForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    return read.decoder(model, _layer)


def _layer(layer: Any) -> Layer:
    attention = layer.self_attn
    return read.layer(layer, read.attention(attention, window=attention.sliding_window))
