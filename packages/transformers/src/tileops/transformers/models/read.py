"""The decoder's parts, from modules that have transformers' usual names. The architectures build on these."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tileops.transformers.decoder import (
    FULL_ATTENTION,
    MLP,
    Attention,
    Block,
    Decoder,
    Embedding,
    Layer,
    Linear,
    Mixer,
    MoE,
    Norm,
    PositionTables,
    Router,
)
from tileops.transformers.decoder.experts import Experts, experts_of
from tileops.transformers.decoder.linear import DenseWeights, Joined, join
from tileops.transformers.layers import first_halves
from tileops.transformers.quantized import QuantizedModule
from tileops.transformers.support import activation_of, original_class

__all__ = [
    "UnsupportedError",
    "attention",
    "decoder",
    "embedding",
    "experts",
    "joined",
    "layer",
    "linear",
    "mlp",
    "moe",
    "norm",
    "rotary_tables",
    "router",
    "text_model",
]


class UnsupportedError(ValueError):
    """``generate`` needs something else of a module. The user's message gets the module's name."""

    def __init__(self, module: nn.Module, need: str) -> None:
        super().__init__(need)
        self.module = module


def text_model(model: Any) -> Any:
    """Return the module that has the embedding and the layers."""
    return next(module for module in model.modules() if module._modules.keys() >= {"embed_tokens", "layers"})


def linear(module: Any) -> Linear:
    """Return a linear layer of any kind."""
    if isinstance(module, QuantizedModule):
        weights: Any = module.weights()
        return weights  # type: ignore[no-any-return]
    return _dense(module)


def router(module: Any, **fields: Any) -> Router:
    """Return a router with a ``weight``, a ``top_k`` and perhaps a ``bias``. ``fields`` are `Router`'s."""
    return Router(_dense(module), module.top_k, **fields)


def _dense(module: Any) -> DenseWeights:
    own = module._parameters  # The first token waits for this, and attributes are slow.
    return DenseWeights(own["weight"], own.get("bias"))


def joined(*modules: Any) -> Joined:
    """Return linear layers that share an input. Any that is None is left out."""
    return join(*[linear(module) for module in modules if module is not None])


def norm(module: Any, *, unit_offset: bool = False) -> Norm:
    own = vars(module)
    eps = own["variance_epsilon"] if "variance_epsilon" in own else own["eps"]
    return Norm(module._parameters.get("weight"), eps, unit_offset)


def embedding(module: Any) -> Embedding:
    return Embedding(module.weight, module._buffers.get("embed_scale"))


def attention(module: Any, *, unit_offset: bool = False, **fields: Any) -> Attention:
    """Return the mixer, with any ``q_norm`` and ``k_norm`` of the module. ``fields`` are `Attention`'s."""
    if not module.is_causal:
        raise UnsupportedError(module, "causal attention")
    own = module._modules
    if own.get("k_proj") is None:
        kv_heads = 0
    else:
        kv_heads = own["q_proj"].out_features // module.head_dim // module.num_key_value_groups
    for name in own.keys() & {"q_norm", "k_norm"}:
        fields.setdefault(name, norm(own[name], unit_offset=unit_offset))
    qkv = joined(own["q_proj"], own.get("k_proj"), own.get("v_proj"))
    return Attention(qkv, module.head_dim, kv_heads, module.scaling, **fields)


def mlp(module: Any, before: Norm, after: Norm | None = None) -> MLP:
    """Return a gated MLP, with the norms around it."""
    own = module._modules
    activation = activation_of(own["act_fn"] if "act_fn" in own else own["activation_fn"])
    if activation is None:
        raise UnsupportedError(module, "a plain GELU or SiLU")
    return MLP(before, joined(own["gate_proj"], own["up_proj"]), linear(own["down_proj"]), activation, after)


def experts(module: Any) -> Experts:
    try:
        return experts_of(module)
    except ValueError as error:
        raise UnsupportedError(module, f"other experts ({error})") from None


def moe(module: Any, before: Norm, *, shared: Any = None, **routing: Any) -> MoE:
    """Return a block that has a ``gate`` and ``experts``. ``routing`` has more fields of `Router`."""
    shared_expert = None if shared is None else mlp(shared, before)
    return MoE(before, router(module.gate, **routing), experts(module.experts), shared_expert)


def layer(module: Any, mixer: Mixer, block: Callable[[Any, Norm], Block] = mlp) -> Layer:
    """Return a layer with Llama's two norms. ``block`` is given its ``mlp``, and the norm before that."""
    own = module._modules
    feed_forward = block(own["mlp"], norm(own["post_attention_layernorm"]))
    return Layer(norm(own["input_layernorm"]), mixer, linear(own["self_attn"].o_proj), (feed_forward,))


def decoder(model: Any, layer_of: Callable[[Any], Layer], *, unit_offset: bool = False) -> Decoder:
    """Return a model whose layers ``layer_of`` reads, and whose rotary embedding is like Llama's."""
    text = text_model(model)
    layers = tuple(map(layer_of, list(text.layers)[: text.config.num_hidden_layers]))
    return Decoder(
        embedding(text.embed_tokens),
        layers,
        norm(text.norm, unit_offset=unit_offset),
        linear(model.get_output_embeddings()),
        partial(_tables, text.rotary_emb),
        _max_length(text.rotary_emb),
    )


def rotary_tables(rotary: Any, positions: Tensor, *arguments: Any) -> Any:
    """Return what the model's own rotary embedding does in float32, for a batch of one."""
    like = positions.new_empty(0, dtype=torch.float32)
    forward = original_class(rotary).forward
    if "dynamic" in str(rotary.rope_type):  # Only a short input takes it back to its first frequencies.
        forward(rotary, like, positions[None, :1], *arguments)
    return forward(rotary, like, positions[None], *arguments)


def _tables(rotary: Any, positions: Tensor) -> Mapping[str, PositionTables]:
    kinds = {kind: (kind,) for kind in rotary.rope_type} if isinstance(rotary.rope_type, dict) else None
    return {
        kind: PositionTables(*first_halves(*rotary_tables(rotary, positions, *arguments)))
        for kind, arguments in (kinds or {FULL_ATTENTION: ()}).items()
    }


def _max_length(rotary: Any) -> int | None:
    """Some kinds of rotary embedding change their angles as a sequence grows, and a cache cannot follow."""
    parameters = rotary.config.rope_parameters
    each = filter(None, parameters.values()) if isinstance(rotary.rope_type, dict) else [parameters]
    limits = [
        one["original_max_position_embeddings"]
        if one["rope_type"] == "longrope"
        else rotary.original_max_seq_len
        for one in each
        if one["rope_type"] in ("dynamic", "longrope")
    ]
    return min(limits, default=None)
