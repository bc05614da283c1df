"""Manifold-constrained hyper-connections (mHC), and the decoder layers that mix their residual streams."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tileops.sequence_modeling import mhc_post, mhc_pre
from tileops.transformers.decoder.hyper_connections import SINKHORN_ITERS, STREAMS
from tileops.transformers.parts import probe
from tileops.transformers.parts.base import Part, Replacement, arguments_of, form_of
from tileops.transformers.parts.rotary import CACHE
from tileops.transformers.support import FLOAT_DTYPES, is_plain_tensor, is_unaltered, original_forward

_VECTOR = 8  # Channels.
_CONNECTIONS = ("attn_hc", "ffn_hc")
_CHILDREN = {*_CONNECTIONS, "input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}

# The forms of a layer, by what it hands to its children.
_WITH_TOKEN_IDS = "token ids"
_WITH_INDICES = "top-k indices"
_RECURRENT = "recurrent"
_KEYWORDS = {
    "attention_mask": None,
    "position_ids": None,
    CACHE: None,
    "use_cache": False,
    "position_embeddings": None,
    "prev_topk_indices": None,
}
# Since transformers renamed the cache, V4's layer names these too, and so hands on their defaults.
_NAMED_BY_V4 = ("attention_mask", "position_ids", CACHE, "position_embeddings") if CACHE == "cache" else ()


class HyperConnection(Replacement):
    def forward(self: Any, hidden_streams: Tensor) -> Any:
        weights = [self.fn, self.scale, self.base]
        is_served = _are_served(hidden_streams) and all(map(is_plain_tensor, weights))
        if not (is_served and is_unaltered(self.input_norm)):
            return original_forward(self)(self, hidden_streams)
        if any(weight.dtype != hidden_streams.dtype for weight in weights):
            weights = [weight.float() for weight in weights]
        norm = vars(self.input_norm)
        return mhc_pre(
            hidden_streams,
            *weights,
            sinkhorn_iters=self.hc_sinkhorn_iters,
            eps=self.hc_eps,
            norm_eps=norm["eps" if "eps" in norm else "variance_epsilon"],
        )


class ConnectedLayer(Replacement):
    """It calls all its children, and differs from its own class only in how it mixes the streams."""

    def forward(self: Any, hidden_states: Tensor, *given: Any, **named: Any) -> Any:
        is_unusual = given or (CACHE == "cache" and "past_key_values" in named)  # That name is deprecated.
        if is_unusual or not (isinstance(self.attn_hc, HyperConnection) and _are_served(hidden_states)):
            return original_forward(self)(self, hidden_states, *given, **named)
        return _layer(self, form_of(type(self)), hidden_states, named)


def _are_served(streams: Tensor) -> bool:
    return (
        streams.dim() == 4
        and streams.dtype in FLOAT_DTYPES
        and streams.shape[3] % _VECTOR == 0
        and is_plain_tensor(streams)
    )


def _layer(module: Any, form: str, streams: Tensor, named: dict[str, Any]) -> Any:
    for_mlp = {"input_ids": named.pop("input_ids", None)} if form == _WITH_TOKEN_IDS else {}
    post, mix, x = module.attn_hc(streams)
    x, indices = _attention(module.self_attn, form, module.input_layernorm(x), named)
    streams = _mixed(x, streams, post, mix)
    post, mix, x = module.ffn_hc(streams)
    streams = _mixed(module.mlp(module.post_attention_layernorm(x), **for_mlp), streams, post, mix)
    return streams if form == _WITH_TOKEN_IDS else (streams, indices)


def _attention(module: Any, form: str, x: Tensor, named: dict[str, Any]) -> tuple[Tensor, Any]:
    """Return the output, and any indices that the next layer is to get."""
    if form == _WITH_TOKEN_IDS:
        return module(x, **{**dict.fromkeys(_NAMED_BY_V4), **named})[0], None
    if form == _WITH_INDICES:
        out, _, indices = module(hidden_states=x, **{**_KEYWORDS, **named})
        return out, indices
    further = {name: value for name, value in named.items() if name not in _KEYWORDS}
    cache = {"cache" if CACHE == "cache" else "cache_params": named.get(CACHE)}
    return module(hidden_states=x, attention_mask=named.get("attention_mask"), **cache, **further), None


def _mixed(output: Tensor, streams: Tensor, post: Tensor, mix: Tensor) -> Tensor:
    dtype = torch.promote_types(output.dtype, streams.dtype)  # They differ under autocast.
    return mhc_post(output.to(dtype), streams.to(dtype), post.float(), mix.float())


def _forms(module: Any) -> list[None]:
    own = vars(module)
    is_alike = (
        module._parameters.keys() == {"fn", "scale", "base"}
        and module._modules.keys() == {"input_norm"}
        and own.get("hc_mult") in STREAMS
        and own.get("hc_sinkhorn_iters") in SINKHORN_ITERS
        and arguments_of(module) == ("hidden_streams",)
    )
    return [None] if is_alike and module.fn.shape[-1] % (own["hc_mult"] * _VECTOR) == 0 else []


def _trial(module: Any, form: None) -> Any:
    """It also tries few iterations and a large epsilon, or their order and its place would not show."""
    width = module.hc_mult * _VECTOR
    module.fn = nn.Parameter(probe.randn(len(module.base), width) / width**0.5)
    x = probe.activations(2, width=width)
    results = []
    for settings in {}, {"hc_sinkhorn_iters": 2, "hc_eps": 0.1}:
        vars(module).update(settings)
        outputs = module(x.unflatten(2, (module.hc_mult, _VECTOR)))
        together = torch.cat([one.flatten(2) for one in outputs], 2)
        gradients = torch.autograd.grad(
            together, [x, *module.parameters()], probe.randn(*together.shape, seed=1)
        )
        results.append((outputs, gradients))
    return results


def _layer_forms(module: Any) -> list[str]:
    # FSDP finds a module's own class by its place among the bases.
    if module._modules.keys() != _CHILDREN or hasattr(module, "unshard"):
        return []
    first, *rest = arguments_of(module)
    is_known = first == "hidden_states" and set(rest) <= {*_KEYWORDS, "input_ids", "kwargs"}
    if not (is_known and all(_forms(module._modules[name]) for name in _CONNECTIONS)):
        return []
    childless = copy.copy(module)  # Random weights for the children would take long, and go unused.
    vars(childless)["_modules"] = {}
    forms = _WITH_TOKEN_IDS, _WITH_INDICES, _RECURRENT
    return [form for form in forms if probe.agree(childless, nn.Module, _layer_trial, form)]


def _layer_trial(module: Any, form: str) -> Any:
    """Functions that note their keywords stand for the children, and a bare `nn.Module` for the new layer."""
    calls = []

    def child(function: Callable[[Tensor], Any]) -> Callable[..., Any]:
        def call(hidden_states: Tensor, **named: Any) -> Any:
            calls.append(sorted(named.items()))
            return function(hidden_states)

        return call

    def attention(x: Tensor) -> Any:
        out = x.flip(1)
        return {_WITH_TOKEN_IDS: (out, "weights"), _WITH_INDICES: (out, "weights", "indices")}.get(form, out)

    functions: dict[str, Callable[[Tensor], Any]] = {
        "attn_hc": lambda x: (x[..., 0].sigmoid(), x[..., 1:3].sigmoid(), x[:, :, 0]),
        "ffn_hc": lambda x: (x[..., 3].sigmoid(), x[..., 4:6].sigmoid(), x[:, :, 1]),
        "input_layernorm": torch.neg,
        "self_attn": attention,
        "post_attention_layernorm": torch.square,
        "mlp": torch.asinh,
    }
    vars(module).update({name: child(function) for name, function in functions.items()})
    x = probe.activations(2, width=2 * _VECTOR)
    names = [*_KEYWORDS, "input_ids", "further"]
    results = []
    for named in {}, {name: name for name in names}:
        streams = x.unflatten(2, (2, _VECTOR))
        is_bare = type(module) is nn.Module
        out = _layer(module, form, streams, named) if is_bare else module.forward(streams, **named)
        results.append((out, probe.with_gradient(out if isinstance(out, Tensor) else out[0], x)))
    return results, calls


HYPER_CONNECTION = Part(
    HyperConnection,
    ("HyperConnection",),
    _forms,
    _trial,
    "it is no mHC of 2 to 4 streams of a multiple of 8 channels, with up to 64 Sinkhorn iterations",
)
LAYER = Part(ConnectedLayer, (), _layer_forms, None, "")
