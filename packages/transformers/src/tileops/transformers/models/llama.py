"""Llama, and the many models that take its classes, such as SmolLM2."""

from typing import Any

from tileops.transformers.decoder import Decoder
from tileops.transformers.models import read
from transformers import LlamaForCausalLM

MODELS = (LlamaForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    return read.decoder(model, lambda layer: read.layer(layer, read.attention(layer.self_attn)))
