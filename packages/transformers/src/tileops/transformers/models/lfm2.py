"""LFM2: a short convolution between two gates in most layers, and attention in the rest."""

from collections.abc import Callable
from typing import Any

from tileops.transformers.decoder import MLP, Block, Decoder, Gate, Layer, Mixer, Norm, layouts
from tileops.transformers.models import read
from transformers import Lfm2ForCausalLM

MODELS = (Lfm2ForCausalLM,)


def mlp(module: Any, norm: Norm) -> Block:
    return MLP(norm, read.joined(module.w1, module.w3), read.linear(module.w2), "silu")


def decoder_of(model: Any, block: Callable[[Any, Norm], Block] = mlp) -> Decoder:
    text = read.text_model(model)
    layers = tuple(_layer(layer, block) for layer in read.layers(text))
    return read.decoder_over(model, layers, read.norm(text.embedding_norm))


def _layer(layer: Any, block: Callable[[Any, Norm], Block]) -> Layer:
    mixer: Mixer
    if layer.is_attention_layer:
        module = layer.self_attn
        mixer = read.attention(
            module, q_norm=read.norm(module.q_layernorm), k_norm=read.norm(module.k_layernorm)
        )
    else:
        module = layer.conv
        mixer = read.recurrent(module, layouts.short_conv, Gate(has_silu=False))
    blocks = (block(layer.feed_forward, read.norm(layer.ffn_norm)),)
    return Layer(read.norm(layer.operator_norm), mixer, read.linear(module.out_proj), blocks)
