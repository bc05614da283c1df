"""The decoder's parts, from modules that have transformers' usual names. The architectures build on these."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tileops.transformers.decoder import (
    FULL_ATTENTION,
    MLP,
    Attention,
    Block,
    Decoder,
    Embedding,
    Gate,
    GatedNorm,
    Layer,
    Linear,
    Mixer,
    MoE,
    Norm,
    PositionTables,
    Recurrent,
    Router,
)
from tileops.transformers.decoder.experts import Experts, experts_of
from tileops.transformers.decoder.layouts import Layout
from tileops.transformers.decoder.linear import DenseWeights, Joined, join
from tileops.transformers.layers import first_halves
from tileops.transformers.quantized import QuantizedModule
from tileops.transformers.support import activation_of, original_class

__all__ = [
    "UnsupportedError",
    "activation",
    "attention",
    "decoder",
    "decoder_over",
    "embedding",
    "experts",
    "gated_norm",
    "joined",
    "layer",
    "layers",
    "linear",
    "mlp",
    "moe",
    "norm",
    "recurrent",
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

    def is_text(module: nn.Module) -> bool:
        own = module._modules
        return "layers" in own and ("embed_tokens" in own or isinstance(own.get("embeddings"), nn.Embedding))

    return next(filter(is_text, model.modules()))


def layers(text: Any) -> list[Any]:
    """Return the layers that the config says are run."""
    return list(text.layers)[: text.config.num_hidden_layers]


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
        kv_heads //= 2 if fields.get("gated") else 1
    for name in own.keys() & {"q_norm", "k_norm"}:
        fields.setdefault(name, norm(own[name], unit_offset=unit_offset))
    qkv = joined(own["q_proj"], own.get("k_proj"), own.get("v_proj"))
    return Attention(qkv, module.head_dim, kv_heads, module.scaling, **fields)


def gated_norm(module: Any, *, gate_first: bool = False) -> GatedNorm:
    """Return a norm that has a gate, and perhaps a ``group_size``, ``n_groups`` or ``activation``."""
    return GatedNorm.of(module, gate_first)


def recurrent(module: Any, layout_of: Callable[..., Layout], gate: GatedNorm | Gate) -> Recurrent:
    """Return the mixer. ``layout_of`` is a function of `tileops.transformers.decoder.layouts`."""
    layout = layout_of(module, linear)
    if need := layout.unmet_need():
        raise UnsupportedError(module, need)
    project = join(*layout.inputs, input_scale=layout.input_scale)
    return Recurrent(project, layout.split, layout.conv, layout.rule, gate)


def activation(module: Any, name: str) -> str:
    """Return what the GEMM ops call a module's activation, which is its child of this name."""
    if (known := activation_of(module._modules[name])) is None:
        raise UnsupportedError(module, "a plain GELU or SiLU")
    return known


def mlp(module: Any, before: Norm, after: Norm | None = None) -> MLP:
    """Return a gated MLP, with the norms around it."""
    own = module._modules
    gating = activation(module, "act_fn" if "act_fn" in own else "activation_fn")
    return MLP(before, joined(own["gate_proj"], own["up_proj"]), linear(own["down_proj"]), gating, after)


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
    """Return a model whose layers ``layer_of`` reads, and whose last norm is called ``norm``."""
    text = text_model(model)
    return decoder_over(model, tuple(map(layer_of, layers(text))), norm(text.norm, unit_offset=unit_offset))


def decoder_over(model: Any, layers: tuple[Layer, ...], last_norm: Norm) -> Decoder:
    """Return a model of these layers, whose rotary embedding is like Llama's, if it has one."""
    text = text_model(model)
    rotary = text._modules.get("rotary_emb", text._modules.get("pos_emb"))
    return Decoder(
        embedding(text.get_input_embeddings()),
        layers,
        last_norm,
        linear(model.get_output_embeddings()),
        partial(_tables, rotary),
        None if rotary is None else _max_length(rotary),
    )


class _OuterProducts(TorchFunctionMode):
    """Keeps positions times frequencies out of cuBLAS, which takes 32 MiB a thread and may use TF32."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.matmul, Tensor.__matmul__) and args[0].shape[-1] == 1:
            return args[0] * args[1]
        return function(*args, **kwargs or {})


def rotary_tables(rotary: Any, positions: Tensor, *arguments: Any) -> Any:
    """Return what the model's own rotary embedding does in float32, for a batch of one."""
    like = positions.new_empty(0, dtype=torch.float32)
    forward = original_class(rotary).forward
    # A token of text has the same position on each of M-RoPE's three axes.
    positions = positions.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else positions[None]
    with _OuterProducts():
        if "dynamic" in str(rotary.rope_type):  # Only a short input takes it back to its first frequencies.
            forward(rotary, like, positions[..., :1], *arguments)
        return forward(rotary, like, positions, *arguments)


def _tables(rotary: Any, positions: Tensor) -> Mapping[str, PositionTables]:
    if rotary is None:
        return {FULL_ATTENTION: PositionTables()}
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
