"""MiniMax-M2: norms of Q and K over all heads, and sigmoid routing with a bias."""

from typing import Any

from tileops.transformers.decoder import Block, Decoder, Norm
from tileops.transformers.models import read
from transformers import MiniMaxM2ForCausalLM

MODELS = (MiniMaxM2ForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    return read.decoder(model, lambda layer: read.layer(layer, read.attention(layer.self_attn), _block))


def _block(mlp: Any, norm: Norm) -> Block:
    return read.moe(mlp, norm, scoring="sigmoid", bias=mlp.e_score_correction_bias)
