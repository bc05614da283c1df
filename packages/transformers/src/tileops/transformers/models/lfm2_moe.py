"""LFM2-MoE: LFM2 with experts after its first layers, and sigmoid routing with a bias."""

from typing import Any

from tileops.transformers.decoder import Block, Decoder, Norm
from tileops.transformers.models import lfm2, read
from transformers import Lfm2MoeForCausalLM

MODELS = (Lfm2MoeForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    return lfm2.decoder_of(model, _block)


def _block(module: Any, norm: Norm) -> Block:
    if "experts" not in module._modules:
        return lfm2.mlp(module, norm)
    return read.moe(
        module,
        norm,
        scoring="sigmoid",
        renormalize=bool(module.gate.norm_topk_prob),
        bias=module.expert_bias if module.use_expert_bias else None,
        scale=float(module.gate.routed_scaling_factor),
    )
