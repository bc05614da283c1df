"""Falcon-H1: Mamba-2 beside attention in each layer, and a multiplier on most inputs and outputs."""

from typing import Any

from tileops.transformers.decoder import Decoder, Gate, Layer, SideBySide, join, layouts, scaled
from tileops.transformers.models import read
from transformers import FalconH1ForCausalLM

MODELS = (FalconH1ForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    text = read.text_model(model)
    decoder = read.decoder_over(model, tuple(map(_layer, text.layers)), read.norm(text.final_layernorm))
    return decoder._replace(
        embedding=decoder.embedding._replace(scale=text.embedding_multiplier),
        head=scaled(decoder.head, text.lm_head_multiplier),
    )


def _layer(layer: Any) -> Layer:
    mamba, module, mlp = layer.mamba, layer.self_attn, layer.feed_forward
    gate: Any = Gate(has_silu=True)
    if mamba.mamba_rms_norm:
        gate = read.gated_norm(mamba.norm, gate_first=not mamba.norm.norm_before_gate)
    qkv = map(read.linear, (module.q_proj, module.k_proj, module.v_proj))
    attention = read.attention(module)._replace(
        qkv=join(*qkv, input_scale=layer.attention_in_multiplier),
        scale=module.scaling * module.key_multiplier,
    )
    mixer = SideBySide(
        read.recurrent(mamba, layouts.mamba2, gate),
        scaled(read.linear(mamba.out_proj), layer.ssm_out_multiplier),
        attention,
    )
    block = read.mlp(mlp, read.norm(layer.pre_ff_layernorm))
    block = block._replace(
        gate_up=join(scaled(read.linear(mlp.gate_proj), mlp.gate_multiplier), read.linear(mlp.up_proj)),
        down=scaled(block.down, mlp.down_multiplier),
    )
    out = scaled(read.linear(module.o_proj), layer.attn_out_multiplier)
    return Layer(read.norm(layer.input_layernorm), mixer, out, (block,))
