"""Qwen2-MoE: experts, beside a shared one that has a gate of its own."""

from typing import Any

from tileops.transformers.decoder import Block, Decoder, Layer, Norm
from tileops.transformers.models import read
from transformers import Qwen2MoeForCausalLM

MODELS = (Qwen2MoeForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    return read.decoder(model, _layer)


def _layer(layer: Any) -> Layer:
    attention = layer.self_attn
    config = attention.config
    slides = config.layer_types[attention.layer_idx] == "sliding_attention"
    return read.layer(
        layer, read.attention(attention, window=config.sliding_window if slides else None), block
    )


def block(mlp: Any, norm: Norm) -> Block:
    if "experts" not in mlp._modules:
        return read.mlp(mlp, norm)
    renormalize = bool(getattr(mlp.gate, "norm_topk_prob", True))
    moe = read.moe(mlp, norm, shared=mlp.shared_expert, renormalize=renormalize)
    return moe._replace(shared_gate=read.linear(mlp.shared_expert_gate))
