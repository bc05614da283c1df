"""DeepSeek V3 and Kimi K2: latent attention, a shared expert, and sigmoid routing within the best groups."""

from typing import Any

from tileops.transformers.decoder import Block, Decoder, LatentAttention, MoE, Norm, Router
from tileops.transformers.models import read
from transformers import DeepseekV3ForCausalLM

MODELS = (DeepseekV3ForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    interleaved = bool(model.config.rope_interleave)
    return read.decoder(
        model, lambda layer: read.layer(layer, latent_attention(layer.self_attn, interleaved), block)
    )


def latent_attention(module: Any, interleaved: bool = False) -> LatentAttention:
    has_latent_q = module.q_lora_rank is not None
    return LatentAttention(
        down=read.joined(module.q_a_proj if has_latent_q else module.q_proj, module.kv_a_proj_with_mqa),
        q_up=(read.norm(module.q_a_layernorm), read.linear(module.q_b_proj)) if has_latent_q else None,
        kv_norm=read.norm(module.kv_a_layernorm),
        kv_up=read.linear(module.kv_b_proj),
        heads=module.num_heads,
        latent_size=module.kv_lora_rank,
        nope_size=module.qk_nope_head_dim,
        rope_size=module.qk_rope_head_dim,
        scale=module.scaling,
        interleaved=interleaved,
    )


def block(mlp: Any, norm: Norm) -> Block:
    if "experts" not in mlp._modules:
        return read.mlp(mlp, norm)
    return MoE(norm, router(mlp.gate), read.experts(mlp.experts), read.mlp(mlp.shared_experts, norm))


def router(gate: Any) -> Router:
    return read.router(
        gate,
        scoring="sigmoid",
        renormalize=bool(gate.norm_topk_prob),
        bias=gate.e_score_correction_bias,
        scale=float(gate.routed_scaling_factor),
        groups=gate.num_group,
        top_groups=gate.topk_group,
    )
