"""Kimi Linear: Kimi Delta Attention, latent attention without RoPE, and DeepSeek V3's experts."""

from typing import Any

from tileops.transformers.decoder import Decoder, Layer, layouts
from tileops.transformers.models import read
from tileops.transformers.models.deepseek_v3 import block, latent_attention
from transformers import KimiLinearForCausalLM

MODELS = (KimiLinearForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    return read.decoder(model, _layer)


def _layer(layer: Any) -> Layer:
    module = layer.self_attn
    if layer.block_type == "full_attention":
        return read.layer(layer, latent_attention(module), block)
    mixer = read.recurrent(module, layouts.delta_attention, read.gated_norm(module.o_norm))
    return read.layer(layer, mixer, block)
