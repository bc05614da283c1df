"""A model's weights as the decode loop reads them, if that computes what the model itself would."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tileops.transformers import fp8
from tileops.transformers.fp8 import FP8Linear, FP8Weights
from tileops.transformers.support import (
    HALF_DTYPES,
    WITH_QK_NORM,
    activation_of,
    architecture_of,
    has_hooks,
    is_plain,
    window_of,
)
from transformers.models.qwen3_moe import modeling_qwen3_moe as sparse

Linear = tuple[Tensor, Tensor | None]


class DenseMLP(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear


class FP8MLP(NamedTuple):
    gate_up: FP8Weights
    down: FP8Weights


class MoEMLP(NamedTuple):
    router: Tensor
    gate_up: Tensor
    down: Tensor
    top_k: int
    renormalize: bool


class Layer(NamedTuple):
    """The weights of one layer. ``window_left`` is how many keys before its own a query sees, or -1."""

    norms: tuple[Tensor, Tensor]
    qkv: tuple[Linear, ...] | FP8Weights
    qk_norms: tuple[Tensor, ...]
    out: Linear | FP8Weights
    mlp: DenseMLP | FP8MLP | MoEMLP
    scale: float
    window_left: int


class Decoder(NamedTuple):
    """The weights of a model."""

    embedding: Tensor
    layers: tuple[Layer, ...]
    norm: Tensor
    head: Linear
    head_size: int
    kv_heads: int
    eps: float


def decoder_of(model: Any) -> Decoder:
    """Return the weights of a model that this module computes as the model itself would."""
    classes, config = architecture_of(model), model.config
    if type(model).forward is not classes.ForCausalLM.forward or not getattr(config, "is_causal", True):
        raise ValueError(
            f"generate needs a causal {classes.ForCausalLM.__name__}, got a {type(model).__name__}"
        )
    if has_hooks(model):
        raise ValueError(
            "generate does not call the model itself, so that must have no hooks; use model.generate"
        )
    inner, first = model.base_model, model.lm_head.weight
    if first.dtype not in HALF_DTYPES and (first.dtype, first.device.type) != (torch.float32, "cpu"):
        raise ValueError(
            f"generate needs a model in bfloat16 or float16 on {first.device}, got {first.dtype}"
        )
    wanted = nn.Parameter, first.device, first.dtype

    def name_of(module: Any) -> str:
        return next(str(name) for name, other in model.named_modules() if other is module)

    def plain(module: Any, kind: type[nn.Module]) -> Any:
        if not is_plain(module, kind):
            raise ValueError(
                f"generate does not call {name_of(module)}, so that must be a plain {kind.__name__} "
                "without hooks; merge any adapters, or use model.generate"
            )
        for weight in module._parameters.values():
            if weight is not None and (type(weight), weight.device, weight.dtype) != wanted:
                raise ValueError(
                    f"generate needs all of {name_of(module)} on {first.device}, in {first.dtype}"
                )
        return module

    def linear_of(module: Any) -> Linear:
        own = plain(module, nn.Linear)._parameters  # The first token waits for this, and attributes are slow.
        return own["weight"], own.get("bias")

    def norm_weights(*modules: Any) -> Any:
        return tuple(plain(module, classes.RMSNorm).weight for module in modules)

    def fp8_weights_of(*modules: Any) -> FP8Weights:
        found = fp8.concatenate([plain(module, FP8Linear) for module in modules])
        if (found.weight.device, found.weight.dtype) != (first.device, torch.float8_e4m3fn):
            raise ValueError(f"generate needs {name_of(modules[0])} on {first.device}, and still in FP8")
        return found

    def silu_gated(module: Any, kind: type[nn.Module]) -> Any:
        if activation_of(plain(module, kind).act_fn) != "silu":
            raise ValueError(f"generate needs a plain SiLU in {name_of(module)}")
        return module

    def mlp_of(mlp: Any, quantized: bool) -> DenseMLP | FP8MLP | MoEMLP:
        if isinstance(mlp, sparse.Qwen3MoeSparseMoeBlock):
            router = plain(plain(mlp, sparse.Qwen3MoeSparseMoeBlock).gate, sparse.Qwen3MoeTopKRouter)
            experts = silu_gated(mlp.experts, sparse.Qwen3MoeExperts)
            matrices = router.weight, experts.gate_up_proj, experts.down_proj
            return MoEMLP(*matrices, router.top_k, bool(router.norm_topk_prob))
        gate, up, down = silu_gated(mlp, classes.MLP).gate_proj, mlp.up_proj, mlp.down_proj
        return (
            FP8MLP(fp8_weights_of(gate, up), fp8_weights_of(down))
            if quantized
            else DenseMLP(linear_of(gate), linear_of(up), linear_of(down))
        )

    def layer_of(layer: Any) -> Layer:
        attention = plain(plain(layer, classes.DecoderLayer).self_attn, classes.Attention)
        if not attention.is_causal:
            raise ValueError(f"generate needs causal attention in {name_of(layer)}")
        qkv, out = (attention.q_proj, attention.k_proj, attention.v_proj), attention.o_proj
        quantized = isinstance(out, FP8Linear)
        return Layer(
            norm_weights(layer.input_layernorm, layer.post_attention_layernorm),
            fp8_weights_of(*qkv) if quantized else tuple(map(linear_of, qkv)),
            norm_weights(attention.q_norm, attention.k_norm) if config.model_type in WITH_QK_NORM else (),
            fp8_weights_of(out) if quantized else linear_of(out),
            mlp_of(layer.mlp, quantized),
            attention.scaling,
            (window_of(attention) or 0) - 1,
        )

    plain(inner.rotary_emb, classes.RotaryEmbedding)
    first_attention = inner.layers[0].self_attn
    return Decoder(
        plain(plain(inner, classes.Model).embed_tokens, nn.Embedding).weight,
        tuple(map(layer_of, inner.layers[: config.num_hidden_layers])),
        norm_weights(inner.norm)[0],
        linear_of(model.lm_head),
        first_attention.head_dim,
        len(first_attention.k_proj.weight) // first_attention.head_dim,
        config.rms_norm_eps,
    )
