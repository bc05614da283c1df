"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases."""

from typing import Any

from torch import Tensor

from tileops.transformers.decoder import (
    FULL_ATTENTION,
    Block,
    Decoder,
    Layer,
    MoE,
    Norm,
    PositionTables,
)
from tileops.transformers.models import read
from transformers import GptOssForCausalLM

MODELS = (GptOssForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    def tables(positions: Tensor) -> dict[str, PositionTables]:
        cos, sin = read.rotary_tables(model.model.rotary_emb, positions)  # Each angle is there once.
        return {FULL_ATTENTION: PositionTables(cos[0], sin[0])}

    return read.decoder(model, _layer)._replace(tables=tables)


def _layer(layer: Any) -> Layer:
    attention = layer.self_attn
    mixer = read.attention(attention, window=attention.sliding_window, sinks=attention.sinks)
    return read.layer(layer, mixer, _block)


def _block(mlp: Any, norm: Norm) -> Block:
    return MoE(norm, read.router(mlp.router), read.experts(mlp.experts))
