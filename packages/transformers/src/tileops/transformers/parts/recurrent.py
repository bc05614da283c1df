"""The mixers of recurrent layers: Gated DeltaNet, Kimi Delta Attention, Mamba-2, and LFM2's convolution."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tileops.core import is_batch_invariant
from tileops.transformers.decoder import Gate, layouts
from tileops.transformers.decoder.rules import Rule, StateSpace
from tileops.transformers.masks import CU_SEQLENS, cu_seqlens_of, with_last_document
from tileops.transformers.parts import gated_norm, probe
from tileops.transformers.parts.base import CachedPart, Replacement, arguments_of
from tileops.transformers.support import (
    computes_in_half,
    is_plain_tensor,
    is_unaltered,
    original_forward,
    runs_as,
)
from transformers.cache_utils import Cache, LinearAttentionLayer

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")
_PACKING = (CU_SEQLENS, "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")
_LIBRARIES = ("transformers.", "kernels.")  # Their decorators change no result.
_NEVER_CALLED = ("conv1d", "conv", "forget_gate")


class RecurrentForm(NamedTuple):
    """The names of a function of `layouts`, of the gated norm if there is one, and of the last layer."""

    layout: str
    norm: str | None
    out: str = "out_proj"


_FORMS = (
    RecurrentForm("gated_delta_net", "norm"),
    RecurrentForm("interleaved_delta_net", "norm"),
    RecurrentForm("delta_attention", "o_norm", "o_proj"),
    RecurrentForm("mamba2", "norm"),
    RecurrentForm("mamba2", None),
    RecurrentForm("short_conv", None),
)


class Recurrent(Replacement):
    def forward(self: Any, hidden_states: Tensor, *given: Any, **named: Any) -> Any:
        x = hidden_states
        if is_batch_invariant() and not torch.compiler.is_compiling():
            warnings.warn("the recurrent layers of this model are not batch-invariant", stacklevel=1)
        cache, mask = _cache_and_mask(given, named)
        layout = _layout_of(self, self._form)
        if not _is_served(self, layout, x, cache):
            return _by_transformers(self, x, cache, mask, named)
        x = _masked(x, mask)
        x = x if layout.input_scale == 1 else x * layout.input_scale
        x, z, *gates = layout.split(*[layer(x) for layer in layout.inputs])
        if cache is None or not cache.layers[self.layer_idx].has_previous_state[0]:
            y = _start(layout, x, gates, mask, cache, self.layer_idx, named)
        elif x.shape[1] == 1 and mask is None and _can_update_in_place(cache.layers[self.layer_idx], x):
            y = _step(layout, x, gates, cache, self.layer_idx)
        else:
            y = _continue(layout, x, gates, mask, cache, self.layer_idx)
        return self._modules[self._form.out](_gated(self, layout, y, z))


def _cache_and_mask(given: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, Any]:
    """Models and versions of transformers differ in the cache's name."""
    cache = given[0] if given else None
    for name in _CACHE_NAMES:
        cache = named.pop(name, cache)
    if len(given) > 2:
        named["seq_idx"] = given[2]
    return cache, given[1] if len(given) > 1 else named.pop("attention_mask", None)


def _layout_of(module: Any, form: RecurrentForm) -> layouts.Layout:
    layout: layouts.Layout = getattr(layouts, form.layout)(module, lambda layer: layer)
    return layout


def _is_served(module: Any, layout: layouts.Layout, x: Tensor, cache: Any) -> bool:
    if cache is not None:
        layer = cache.layers[module.layer_idx]
        # One that records its past, for speculative decoding, wants the state after each token.
        if not isinstance(layer, LinearAttentionLayer) or layer.record_past:
            return False
    return (
        (computes_in_half(x.dtype, x.device) or (x.dtype == torch.float32 and x.device.type == "cpu"))
        and is_plain_tensor(layout.conv.weight)
        and all(is_unaltered(module._modules[name]) for name in _NEVER_CALLED if name in module._modules)
    )


def _by_transformers(module: Any, x: Tensor, cache: Any, mask: Any, named: dict[str, Any]) -> Any:
    """Call the module's own ``forward``, once for each document."""
    forward = original_forward(module)
    offsets = _offsets(x, named)
    named = {name: value for name, value in named.items() if name not in _PACKING}
    if offsets is None or (cache is not None and cache.has_previous_state(module.layer_idx)):
        return forward(module, x, cache, mask, **named)
    if cache is not None:  # It gets the state of whole rows, as it would without `patch`.
        forward(module, x, cache, mask, **named)
    row, mask = x.flatten(0, 1)[None], None if mask is None else mask.flatten()[None]
    outputs = [
        forward(module, row[:, start:end], None, None if mask is None else mask[:, start:end], **named)
        for start, end in pairwise(offsets.unique().tolist())
    ]
    return torch.cat([one.reshape(-1, x.shape[-1]) for one in outputs]).view(x.shape)


def _offsets(x: Tensor, named: dict[str, Any]) -> Tensor | None:
    """Return where the documents start in the flattened batch, if a row may have several."""
    if named.get(CU_SEQLENS) is not None:
        offsets: Tensor = named[CU_SEQLENS]
        return offsets.to(x.device)
    if named.get("cu_seq_lens_q") is not None and len(x) == 1:
        return with_last_document(named["cu_seq_lens_q"], x.shape[1], x.device)
    seq_idx = named.get("seq_idx")
    return None if seq_idx is None else cu_seqlens_of(seq_idx != seq_idx.roll(1, 1))


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask[:, :, None].to(x.dtype)


def _start(
    layout: layouts.Layout,
    x: Tensor,
    gates: list[Tensor],
    mask: Any,
    cache: Any,
    index: int,
    named: dict[str, Any],
) -> Tensor:
    """Run sequences, or packed documents, from their first tokens."""
    if cache is not None:
        cache.update_conv_state(x.mT, index, conv_kernel_size=layout.conv.weight.shape[2])
    if layout.rule is None and named.get("seq_idx") is not None:
        return layout.conv(x, seq_idx=named["seq_idx"].int())
    batch, tokens, _ = x.shape
    offsets = _offsets(x, named)
    if offsets is not None:
        x, *gates = [one.flatten(0, 1)[None] for one in (x, *gates)]
        mask = None if mask is None else mask.reshape(1, -1)
    y = layout.conv(x, offsets)
    if layout.rule is not None:
        y, final = layout.rule.scan(_after_conv(layout, y, mask), gates, offsets, None, cache is not None)
        if cache is not None and offsets is not None:  # Each row goes on with its last document.
            ends = torch.arange(1, batch + 1, dtype=offsets.dtype, device=offsets.device) * tokens
            final = final[torch.searchsorted(offsets, ends) - 1]
        if cache is not None:
            cache.update_recurrent_state(final, index)
    return y.reshape(batch, tokens, -1)


def _continue(
    layout: layouts.Layout, x: Tensor, gates: list[Tensor], mask: Any, cache: Any, index: int
) -> Tensor:
    with_past = cache.update_conv_state(x.mT, index, conv_kernel_size=layout.conv.weight.shape[2])
    y = layout.conv(with_past.mT)[:, -x.shape[1] :]
    if layout.rule is None:
        return y
    # The backward pass needs the state that the cache is about to overwrite.
    initial = cache.layers[index].recurrent_states[0].to(torch.float32, copy=torch.is_grad_enabled())
    rule = _as_in_decoding(layout.rule) if x.shape[1] == 1 else layout.rule
    y, final = rule.scan(_after_conv(layout, y, mask), gates, None, initial, True)
    cache.update_recurrent_state(final, index)
    return y


def _can_update_in_place(layer: Any, x: Tensor) -> bool:
    state = layer.recurrent_states[0]
    is_float32 = state is None or state.dtype == torch.float32
    return not torch.is_grad_enabled() and is_float32 and layer.conv_states[0].dtype == x.dtype


def _step(layout: layouts.Layout, x: Tensor, gates: list[Tensor], cache: Any, index: int) -> Tensor:
    layer = cache.layers[index]
    if hasattr(cache, "increase_count"):  # Later versions of transformers count the tokens.
        cache.increase_count(index, 0)
    y = layout.conv.update(x, layer.conv_states[0])
    if layout.rule is None:
        return y
    rule = _as_in_decoding(layout.rule)
    return rule.step(y[:, 0], [gate[:, 0] for gate in gates], layer.recurrent_states[0], None)[:, None]


def _as_in_decoding(rule: Rule) -> Rule:
    """Transformers limits Mamba-2's steps in a prefill alone."""
    return StateSpace(*rule[:-1]) if isinstance(rule, StateSpace) else rule


def _after_conv(layout: layouts.Layout, x: Tensor, mask: Any) -> Tensor:
    """The bias of Mamba-2's convolution would let padding write to the state."""
    return _masked(x, mask) if isinstance(layout.rule, StateSpace) else x


def _gated(module: Any, layout: layouts.Layout, y: Tensor, z: Tensor) -> Any:
    if module._form.norm is None:
        return Gate(has_silu=layout.rule is not None)(y, z)
    norm = module._modules[module._form.norm]
    rows = [one.reshape(-1, len(norm.weight)) for one in (y, z)]
    # Under autocast the module's own result may be float32, only for the next layer to round it again.
    if runs_as(norm, gated_norm.GatedNorm) and gated_norm.is_served(norm, *rows):
        return gated_norm.normalize(norm, *rows).view(y.shape)
    return norm(*rows).reshape(y.shape).to(y.dtype)


def _forms(module: Any) -> Iterator[RecurrentForm]:
    if module._modules.keys().isdisjoint(_NEVER_CALLED) or len(names := arguments_of(module)) < 3:
        return
    if names[0] != "hidden_states" or names[1] not in _CACHE_NAMES or names[2] != "attention_mask":
        return
    for form in _FORMS if set(names[3:]) <= {"kwargs", "seq_idx", *_CACHE_NAMES} else ():
        with suppress(AttributeError, IndexError):  # It is not of this form.
            if _layout_of(module, form).unmet_need() is None:
                yield form


def _trial(module: Any, form: RecurrentForm) -> Any:
    """A padded sequence with its gradient; and a prefill in two pieces, then two steps of decoding."""
    forward = type(module).forward
    forward = forward if isinstance(module, Replacement) else _in_torch(forward)
    module.layer_idx = 0
    module.chunk_size = 4  # Transformers pads to it, and takes memory by its square.
    module.time_step_limit = 0.25, 2.0
    out = module._modules[form.out]
    out.weight = out.bias = None  # They are handed to a fused function, which does nothing on the CPU.
    # With larger inputs a softplus of transformers overflows, and has NaN as its gradient.
    x = probe.activations(1, width=out.out_features, decades=1) / 8
    mask = torch.arange(probe.TOKENS)[None] >= 2
    results = [*probe.with_gradient(forward(module, x, None, mask), x)]
    layer = LinearAttentionLayer()
    cache = Cache(layers=[layer])
    with torch.no_grad():
        for piece in x.split([2, 3, 1, 1], 1) if not module.training else ():
            results.append(forward(module, piece, cache, None).flatten())
    states = *layer.conv_states.values(), *layer.recurrent_states.values()
    lengths = [value for name, value in vars(layer).items() if "length" in name]
    return results, [None if state is None else state.flatten() for state in states], lengths


@cache
def _in_torch(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Return a ``forward`` that calls transformers' own functions, where it would call FLA's or mamba_ssm's.

    Those do not run on the CPU.
    """

    def bare(function: Any) -> Any:
        return inspect.unwrap(function, stop=lambda one: not _is_of_transformers(one))

    def rebound(function: Any) -> Callable[..., Any]:
        copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    original = bare(forward).__globals__
    scope = dict(original)
    for name, value in original.items():
        if isinstance(value, nn.Module):  # A function that a hub kernel may replace.
            value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
        if inspect.isfunction(value) and getattr(bare(value), "__globals__", None) is original:
            scope[name] = rebound(bare(value))
    return rebound(bare(forward))


def _is_of_transformers(function: Any) -> bool:
    return bool(getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES))


RECURRENT = CachedPart(
    Recurrent,
    ("DeltaNet", "DeltaAttention", "Mixer", "MambaLayer", "ShortConv"),
    _forms,
    _trial,
    "it is no Gated DeltaNet, KDA, Mamba-2 or gated convolution that the ops take",
)
