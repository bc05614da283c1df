"""A layer's experts. With gradients, those that are quantized or have biases compute as they did.

Experts that have transformers' interface get the ops through it: the config's implementation becomes
``tileops|`` and then the one that it had, which stays the fallback. Others get a subclass.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tileops.transformers.decoder.experts import (
    MOST_CHOSEN,
    MOST_EXPERTS,
    Form,
    form_of,
    takes_sorted_rows,
)
from tileops.transformers.decoder.experts import Experts as ExpertWeights
from tileops.transformers.parts import probe
from tileops.transformers.parts.base import Part, Replacement, arguments_of
from tileops.transformers.quantized import QuantizedModule
from tileops.transformers.quantized.targets import is_experts
from tileops.transformers.support import (
    HALF_DTYPES,
    is_autocast_enabled,
    is_plain_tensor,
    is_unaltered,
    original_class,
    original_forward,
    supports_fp8_and_grouped_gemm,
)
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

_PREFIX = "tileops|"
_FORM = "_tileops_form"


def _served(module: Any, form: Form | None, x: Tensor, chosen: int) -> ExpertWeights | None:
    """Return the module's experts, if the ops can take this call."""
    is_suitable = x.dtype in HALF_DTYPES and chosen <= MOST_CHOSEN and supports_fp8_and_grouped_gemm(x.device)
    if not is_suitable:
        return None
    if isinstance(module, QuantizedModule):
        quantized: ExpertWeights = module.weights()
        return None if torch.is_grad_enabled() or is_autocast_enabled(x.device) else quantized
    if form is None or not all(map(is_unaltered, module.children())):
        return None
    experts = form.read(module)
    if torch.is_grad_enabled() and not (experts.gate_up.bias is None and experts.down.bias is None):
        return None
    tensors = [one for one in (*experts.gate_up, *experts.down) if one is not None]
    count, hidden, inner = form.sizes(module)
    fits = count <= MOST_EXPERTS and hidden % 8 == 0 and inner % 8 == 0
    return experts if fits and all(is_plain_tensor(one) and one.dtype == x.dtype for one in tensors) else None


def _forward(module: Any, form: Form | None, fallback: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """Models differ in the arguments' names, so only a call without names goes to the ops."""
    if len(given) == 3 and not named and given[0].dim() == 2:
        x, ids, weights = given
        if (experts := _served(module, form, x, ids.shape[1])) is not None:
            return experts(x, weights.float(), ids.int())
    return fallback(module, *given, **named)


def _eager(module: Any, *given: Any, **named: Any) -> Any:
    return type(module).forward.__wrapped__(module, *given, **named)


def _implementation(previous: str, module: Any, *given: Any, **named: Any) -> Any:
    """A module of another model that shares the config has no form, and so computes as it did."""
    fallback = _eager if previous == "eager" else ALL_EXPERTS_FUNCTIONS[previous]
    return _forward(module, getattr(module, _FORM, None), fallback, *given, **named)


class Experts(Replacement):
    """In a pickle of version 0.1.0, its form is None."""

    def forward(self: Any, *given: Any, **named: Any) -> Any:
        return _forward(self, self._form or Form(), original_forward(self), *given, **named)


class ScaledInputMoE(Replacement):
    """Llama 4's block, which gives each token to each expert, scaled by a score that is mostly 0."""

    def forward(self: Any, hidden_states: Tensor) -> Any:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        experts = _served(self.experts, self._form, x, self.top_k) if is_unaltered(self.experts) else None
        if experts is None:
            return original_forward(self)(self, hidden_states)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return experts(x, weights.float(), ids.int(), self.shared_expert(x), weight_input=True), logits


def _forms(module: Any) -> Iterator[Form]:
    if "down_proj" in module._parameters and not takes_sorted_rows(module):
        yield from _any_form(module)


def _any_form(module: Any) -> list[Form]:
    try:
        return [form_of(module)]
    except ValueError:
        return []


def _block_forms(module: Any) -> Iterator[Form]:
    if module._modules.keys() != {"experts", "router", "shared_expert"}:
        return
    is_sparse = getattr(module, "top_k", 0) == getattr(module.router, "top_k", None)
    kind: Any = original_class(module)
    if is_sparse and arguments_of(module) == ("hidden_states",) and _scales_inputs(kind):
        if isinstance(module.experts, QuantizedModule):
            yield Form()
        elif takes_sorted_rows(module.experts):
            # An expert with a bias would add something for a token that it was not given.
            yield from (
                form for form in _any_form(module.experts) if form.read(module.experts).down.bias is None
            )


@cache
def _scales_inputs(kind: Any) -> bool:
    """The trial of a block's class, with simple functions for its modules."""
    count, width = 4, 16
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        x = probe.randn(probe.TOKENS, width)
        scores = probe.randn(probe.TOKENS, count, seed=1).relu()
        gains = probe.randn(count, 1, width, seed=2)
        block = SimpleNamespace(
            hidden_dim=width,
            num_experts=count,
            top_k=count,
            router=lambda x: (scores, -scores),
            experts=lambda rows: (rows.view(count, -1, width) * gains).tanh().flatten(0, 1),
            shared_expert=torch.cos,
        )
        expected = x.cos() + (scores.T[..., None] * x * gains).tanh().sum(0)
        try:
            y, logits = kind.forward(block, x[None])
            return y.shape == x.shape and torch.allclose(y, expected, atol=1e-5) and logits.equal(-scores)
        except Exception:  # It reads what the stand-in lacks, or returns something else.
            return False


def all_have_interface(model: nn.Module) -> bool:
    """They share a config, whose implementation each of them must be able to find."""
    modules = (one for one in model.modules() if is_experts(one) and not isinstance(one, QuantizedModule))
    return all(map(_has_interface, {original_class(one) for one in modules}))


def _has_interface(kind: Any) -> bool:
    """Transformers would bind a hub kernel over the interface."""
    if not inspect.isfunction(kind.forward) or hasattr(kind, "kernel_layer_name"):
        return False
    return any(
        one is ALL_EXPERTS_FUNCTIONS for one in inspect.getclosurevars(kind.forward).nonlocals.values()
    )


def use_interface(module: Any) -> None:
    """Have a module that has the interface and a form call the ops."""
    previous = (module.config._experts_implementation or "eager").removeprefix(_PREFIX)
    _register(previous)
    vars(module)[_FORM] = form_of(module)
    module.config._experts_implementation_internal = _PREFIX + previous


def uses_interface(module: nn.Module) -> bool:
    return _FORM in vars(module)


def is_patched(module: nn.Module) -> bool:
    return uses_interface(module) or isinstance(module, (Experts, ScaledInputMoE))


def leave_interface(module: Any) -> None:
    del vars(module)[_FORM]
    name = module.config._experts_implementation
    module.config._experts_implementation_internal = name and name.removeprefix(_PREFIX)


def _register(previous: str) -> None:
    ALL_EXPERTS_FUNCTIONS.register(_PREFIX + previous, partial(_implementation, previous))


# A patched model may be unpickled in a process that never calls `patch`.
for _name in ["eager", *ALL_EXPERTS_FUNCTIONS]:
    _register(_name)

EXPERTS = Part(Experts, ("Experts",), _forms, None, "its experts are of a kind that the ops do not compute")
SCALED_INPUT_MOE = Part(ScaledInputMoE, (), _block_forms, None, "")
