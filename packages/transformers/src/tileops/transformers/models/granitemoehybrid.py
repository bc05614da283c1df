"""Granite 4.0: Mamba-2 or attention, experts beside an MLP, and a multiplier of each part's output."""

from typing import Any

from tileops.transformers.decoder import MLP, Block, Decoder, Layer, Mixer, MoE, halves, layouts, scaled
from tileops.transformers.models import read
from transformers import GraniteMoeHybridForCausalLM

MODELS = (GraniteMoeHybridForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    decoder = read.decoder(model, _layer)
    return decoder._replace(
        embedding=decoder.embedding._replace(scale=model.model.embedding_multiplier),
        head=scaled(decoder.head, 1 / model.config.logits_scaling),
    )


def _layer(layer: Any) -> Layer:
    mixer: Mixer
    if (mamba := layer.mamba) is None:
        mixer, out = read.attention(layer.self_attn), layer.self_attn.o_proj
    else:
        gate = read.gated_norm(mamba.norm, gate_first=True)
        mixer, out = read.recurrent(mamba, layouts.mamba2, gate), mamba.out_proj
    out = scaled(read.linear(out), layer.residual_multiplier)
    return Layer(read.norm(layer.input_layernorm), mixer, out, (_block(layer),))


def _block(layer: Any) -> Block:
    shared, norm = layer.shared_mlp, read.norm(layer.post_attention_layernorm)
    down = scaled(read.linear(shared.output_linear), layer.residual_multiplier)
    mlp = MLP(norm, halves(read.linear(shared.input_linear)), down, read.activation(shared, "activation"))
    if not layer.has_experts:
        return mlp
    sparse = layer.block_sparse_moe
    router = read.router(sparse.router, scale=float(layer.residual_multiplier))
    return MoE(norm, router, read.experts(sparse.experts), mlp)
