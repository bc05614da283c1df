"""Qwen3.5: three Gated DeltaNet layers to one of gated attention, and norms with a unit offset."""

from collections.abc import Callable
from typing import Any

from tileops.transformers.decoder import Block, Decoder, Layer, Norm, layouts
from tileops.transformers.models import read
from transformers import Qwen3_5ForCausalLM, Qwen3_5ForConditionalGeneration

MODELS = (
    Qwen3_5ForCausalLM,
    Qwen3_5ForConditionalGeneration,
)


def decoder_of(model: Any) -> Decoder:
    return hybrid(model, layouts.gated_delta_net, read.mlp)


def hybrid(model: Any, layout: Callable[..., layouts.Layout], block: Callable[[Any, Norm], Block]) -> Decoder:
    def layer_of(layer: Any) -> Layer:
        before = read.norm(layer.input_layernorm, unit_offset=True)
        blocks = (block(layer.mlp, read.norm(layer.post_attention_layernorm, unit_offset=True)),)
        if layer.block_type == "full_attention":
            attention = read.attention(layer.self_attn, unit_offset=True, gated=True)
            return Layer(before, attention, read.linear(layer.self_attn.o_proj), blocks)
        module = layer.linear_attn
        mixer = read.recurrent(module, layout, read.gated_norm(module.norm))
        return Layer(before, mixer, read.linear(module.out_proj), blocks)

    return read.decoder(model, layer_of, unit_offset=True)
