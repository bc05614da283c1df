"""Decoder layers that are arranged as Llama's.

A step of decoding is bound by launches. So there the layer gives its norms and residuals to the GEMMs, as the
fused decoder does, and calls none of the modules that those stand for. Nor does it in training, where it
runs on `tileops.transformers.training`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tileops.core import is_batch_invariant
from tileops.transformers import decoder, training
from tileops.transformers.decoder.linear import DenseWeights
from tileops.transformers.parts import lora, mlp, norm, probe, rotary
from tileops.transformers.parts.base import Part, Replacement, arguments_of, form_of
from tileops.transformers.support import (
    HALF_DTYPES,
    activation_of,
    is_autocast_enabled,
    is_plain,
    is_plain_tensor,
    original_forward,
    runs_as,
)

_CHILDREN = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
_ARGUMENTS = {"position_embeddings", "attention_mask", "position_ids", rotary.CACHE, "use_cache", "kwargs"}


class DecoderLayer(Replacement):
    def forward(self: Any, hidden_states: Tensor, *given: Any, **named: Any) -> Any:
        x, own = hidden_states, self._modules
        if not (given or torch.is_grad_enabled()) and _is_a_step(x, named):
            attended = _attention(own["input_layernorm"], own["self_attn"], x, named)
            if attended is not None:
                return _feed_forward(own["post_attention_layernorm"], own["mlp"], attended)
        elif (
            not given and _is_training(x, named) and (attended := _train_attention(own, x, named)) is not None
        ):
            return _train_feed_forward(own["post_attention_layernorm"], own["mlp"], attended)
        return original_forward(self)(self, x, *given, **named)


def _is_a_step(x: Tensor, named: dict[str, Any]) -> bool:
    return (
        named.get(rotary.CACHE) is not None
        and x.shape[1:-1] == (1,)
        and x.dtype in HALF_DTYPES
        and is_plain_tensor(x)
        and not is_autocast_enabled(x.device)
        and not named.get("output_attentions")
        and not is_batch_invariant()
    )


def _attention(before: Any, module: Any, x: Tensor, named: dict[str, Any]) -> Tensor | None:
    """Return the hidden states after attention, as rows; or None, with nothing done, if a module must run."""
    if not runs_as(module, rotary.RotaryAttention):
        return None
    scale = norm.as_fused(before, x.dtype)
    layers = _weights(module, x, "q_proj", "k_proj", "v_proj", "o_proj")
    function = rotary.attention_function(module, named.get("position_embeddings"))
    if scale is None or layers is None or function is None:
        return None
    projected, residual = decoder.join(*layers[:3]).after_norm(scale, decoder.Hidden(x[:, 0]))
    heads = [one.view(x.shape[0], 1, -1, module.head_dim) for one in projected]
    tables, mask = named.pop("position_embeddings"), named.pop("attention_mask", None)
    out, _ = rotary.attend(module, function, heads, tables, mask, named.pop(rotary.CACHE), named)
    return layers[3].add_to(out.flatten(1), residual).x


def _feed_forward(before: Any, module: Any, x: Tensor) -> Any:
    if runs_as(module, mlp.GatedMLP):
        scale = norm.as_fused(before, x.dtype)
        layers = _weights(module, x, "gate_proj", "up_proj", "down_proj")
        activation = activation_of(module._modules[form_of(type(module))])
        if scale is not None and layers is not None and activation is not None:
            block = decoder.MLP(scale, decoder.join(*layers[:2]), layers[2], activation)
            return block(decoder.Hidden(x)).x[:, None]
    x = x[:, None]
    return x + module(before(x))


def _is_training(x: Tensor, named: dict[str, Any]) -> bool:
    """A compiled model and torch.func go through the modules, and so does a float32 residual stream."""
    return (
        torch.is_grad_enabled()
        and not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())
        and x.dim() == 3
        and x.dtype in HALF_DTYPES
        and is_plain_tensor(x)
        and (not is_autocast_enabled(x.device) or torch.get_autocast_dtype(x.device.type) == x.dtype)
        and not named.get("output_attentions")
    )


def _train_attention(own: dict[str, Any], x: Tensor, named: dict[str, Any]) -> Tensor | None:
    """As `_attention`."""
    module = own["self_attn"]
    if not runs_as(module, rotary.RotaryAttention):
        return None
    scale = norm.as_fused(own["input_layernorm"], x.dtype)
    layers = _projections(module, x, "q_proj", "k_proj", "v_proj", "o_proj")
    function = rotary.attention_function(module, named.get("position_embeddings"))
    if scale is None or layers is None or function is None:
        return None
    *heads, residual = training.to_heads(scale, x, layers[:3], module.head_dim)
    tables, mask = named.pop("position_embeddings"), named.pop("attention_mask", None)
    out, _ = rotary.attend(module, function, heads, tables, mask, named.pop(rotary.CACHE, None), named)
    return training.from_heads(layers[3], out, residual)


def _train_feed_forward(before: Any, module: Any, x: Tensor) -> Any:
    if runs_as(module, mlp.GatedMLP) and activation_of(module._modules[form_of(type(module))]) == "silu":
        scale = norm.as_fused(before, x.dtype)
        layers = _projections(module, x, "gate_proj", "up_proj", "down_proj")
        if scale is not None and layers is not None:
            return training.feed_forward(scale, x, layers)
    return x + module(before(x))


def _projections(module: nn.Module, x: Tensor, *names: str) -> list[training.Projection] | None:
    """As `_weights`, with adapters. PEFT keeps those in float32, which only autocast lets through."""
    found = []
    for name in names:
        layer: Any = module._modules.get(name)
        if runs_as(layer, lora.LoRALinear) and (adapted := lora.as_projection(layer, x)) is not None:
            if any(one is not None and one.dtype != x.dtype for one in adapted[:4]):
                tensors = [None if one is None else one.to(x.dtype) for one in adapted[:4]]
                adapted = training.Projection._make([*tensors, adapted.scale])
            found.append(adapted)
        elif (plain := _weights(module, x, name)) is not None:
            found.append(training.Projection(*plain[0]))
        else:
            return None
    return found


def _weights(module: nn.Module, x: Tensor, *names: str) -> list[DenseWeights] | None:
    """Return these children, if each is a linear layer that need not be called."""
    found = []
    for name in names:
        layer = module._modules.get(name)
        if layer is None or not is_plain(layer, nn.Linear):
            return None
        weight = layer._parameters.get("weight")
        if weight is None or not is_plain_tensor(weight) or weight.dtype != x.dtype:
            return None
        bias = layer._parameters.get("bias")
        if bias is not None and bias.dtype != x.dtype:
            return None
        found.append(DenseWeights(weight, bias))
    return found


def _forms(module: Any) -> list[None]:
    # FSDP finds a module's own class by its place among the bases.
    if module._modules.keys() != set(_CHILDREN) or hasattr(module, "unshard"):
        return []
    first, *rest = arguments_of(module)
    is_rotary = rotary.ATTENTION.takes(module.self_attn)
    is_alike = first == "hidden_states" and set(rest) == _ARGUMENTS and is_rotary
    return [None] if is_alike and probe.agree(module, nn.Module, _trial, None) else []


def _trial(module: Any, form: None) -> Any:
    """Simple functions stand for the children, and a bare `nn.Module` for the layer as it is to be."""
    x = probe.activations(2, width=8)
    given = {name: name for name in [*_ARGUMENTS - {"kwargs"}, "further"]}

    def attention(hidden_states: Tensor, **named: Any) -> tuple[Tensor, None]:
        return hidden_states.flip(1) * (named == given), None

    module._modules.clear()
    vars(module).update(zip(_CHILDREN, (torch.neg, attention, torch.square, torch.asinh), strict=True))
    if type(module) is not nn.Module:
        return module.forward(x, **given)
    x = x + attention(-x, **given)[0]
    return x + x.square().asinh()


LAYER = Part(DecoderLayer, (), _forms, None, "")
