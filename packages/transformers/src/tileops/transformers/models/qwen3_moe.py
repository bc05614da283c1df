"""Qwen3-MoE: Qwen3 with experts in some layers or all."""

from typing import Any

from tileops.transformers.decoder import Block, Decoder, Layer, Norm
from tileops.transformers.models import read
from transformers import Qwen3MoeForCausalLM

MODELS = (Qwen3MoeForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    return read.decoder(model, _layer)


def _layer(layer: Any) -> Layer:
    attention = layer.self_attn
    return read.layer(layer, read.attention(attention, window=attention.sliding_window), _block)


def _block(mlp: Any, norm: Norm) -> Block:
    if "experts" not in mlp._modules:
        return read.mlp(mlp, norm)
    return read.moe(mlp, norm, renormalize=bool(mlp.gate.norm_topk_prob))
