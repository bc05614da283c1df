"""Gemma 2: norms with a unit offset before and after each part, windows, and softcaps."""

from functools import partial
from typing import Any

from tileops.transformers.decoder import Decoder, Layer, Mixer
from tileops.transformers.models import read
from transformers import Gemma2ForCausalLM

MODELS = (Gemma2ForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    decoder = read.decoder(model, _layer, unit_offset=True)
    return decoder._replace(softcap=model.config.final_logit_softcapping)


def _layer(layer: Any) -> Layer:
    attention = layer.self_attn
    softcap = attention.attn_logit_softcapping
    return layer_with_four_norms(
        layer, read.attention(attention, window=attention.sliding_window, softcap=softcap)
    )


def layer_with_four_norms(layer: Any, mixer: Mixer, *, unit_offset: bool = True) -> Layer:
    norm = partial(read.norm, unit_offset=unit_offset)
    mlp = read.mlp(layer.mlp, norm(layer.pre_feedforward_layernorm), norm(layer.post_feedforward_layernorm))
    out = read.linear(layer.self_attn.o_proj)
    return Layer(norm(layer.input_layernorm), mixer, out, (mlp,), norm(layer.post_attention_layernorm))
