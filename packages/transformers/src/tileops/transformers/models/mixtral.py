"""Mixtral: Mistral with experts."""

from typing import Any

from tileops.transformers.decoder import Decoder, Layer
from tileops.transformers.models import read
from transformers import MixtralForCausalLM

MODELS = (MixtralForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    return read.decoder(model, _layer)


def _layer(layer: Any) -> Layer:
    attention = layer.self_attn
    return read.layer(layer, read.attention(attention, window=attention.config.sliding_window), read.moe)
