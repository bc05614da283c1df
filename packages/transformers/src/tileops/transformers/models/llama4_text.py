"""Llama 4: chunked attention with RoPE, global attention without, and routing weights on experts' inputs."""

from typing import Any

from torch import Tensor

from tileops.transformers.decoder import Block, Decoder, Layer, MoE, Norm, PositionTables
from tileops.transformers.models import read
from transformers import Llama4ForCausalLM, Llama4ForConditionalGeneration

MODELS = (
    Llama4ForCausalLM,
    Llama4ForConditionalGeneration,
)


def decoder_of(model: Any) -> Decoder:
    text = read.text_model(model)
    config = text.config
    # The model normalizes Q and K after RoPE, and the decoder before. A pure rotation keeps their norms.
    if config.use_qk_norm and text.rotary_emb.attention_scaling != 1:
        raise read.UnsupportedError(text.rotary_emb, "an attention_scaling of 1")

    def tables(positions: Tensor) -> dict[str, PositionTables]:
        rotations = read.rotary_tables(text.rotary_emb, positions)[0]
        scale = 1 + config.attn_scale * ((positions + 1) // config.floor_scale).float().log1p()
        return {
            "rope": PositionTables(rotations.real, rotations.imag),
            "nope": PositionTables(query_scale=scale if config.attn_temperature_tuning else None),
        }

    chunk = config.attention_chunk_size if "chunked_attention" in config.layer_types else None
    return read.decoder(model, _layer)._replace(tables=tables, chunk=chunk)


def _layer(layer: Any) -> Layer:
    attention = layer.self_attn
    qk_norm = read.norm(attention.qk_norm) if "qk_norm" in attention._modules else None
    chunked = attention.config.layer_types[attention.layer_idx] == "chunked_attention"
    return Layer(
        read.norm(layer.input_layernorm),
        read.attention(attention, chunked=chunked, q_norm=qk_norm, k_norm=qk_norm, interleaved=True),
        read.linear(attention.o_proj),
        (_block(layer.feed_forward, read.norm(layer.post_attention_layernorm)),),
        kind="rope" if attention.use_rope else "nope",
    )


def _block(mlp: Any, norm: Norm) -> Block:
    if "experts" not in mlp._modules:
        return read.mlp(mlp, norm)
    router = read.router(mlp.router, scoring="sigmoid", renormalize=False)
    return MoE(norm, router, read.experts(mlp.experts), read.mlp(mlp.shared_expert, norm), weight_input=True)
