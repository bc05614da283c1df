"""Putting the ops into a loaded model, and taking them out again.

Attention and the loss go in through transformers' own extension points. A module gets a subclass of its
class, and so keeps its parameters, name and hooks.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tileops.transformers import attention, layers
from tileops.transformers.support import ARCHITECTURES, HALF_DTYPES, architecture_of, original_class
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

_PARTS = ("Attention", "MLP", "RMSNorm", "RotaryEmbedding")
_PREVIOUS = "_attention_before_tileops"


def _subclass(original: type[nn.Module], part: str) -> type[nn.Module]:
    # Transformers finds some modules by their class's name, and pickle finds a class by its qualified name.
    made = type(
        original.__name__, (getattr(layers, part), original), {"original": original, "__module__": __name__}
    )
    globals()[original.__name__] = made
    return made


_PATCHED = {
    nn.Linear: _subclass(nn.Linear, "Linear"),
    Qwen3MoeExperts: _subclass(Qwen3MoeExperts, "Experts"),
} | {
    getattr(classes, part): _subclass(getattr(classes, part), part)
    for classes in ARCHITECTURES.values()
    for part in _PARTS
}


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did. Print it for a summary.

    Attributes:
        replaced: By the name of each module that now runs the ops, its class. ``"loss"`` stands for the loss.
        left: By name, why something that might have been replaced was not.
    """

    replaced: Mapping[str, str]
    left: Mapping[str, str]

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {kind}" for kind, count in Counter(self.replaced.values()).items())
        reasons = (f"Left {count} as before: {why}." for why, count in Counter(self.left.values()).items())
        return "\n".join([f"Replaced {counts}.", *reasons])


def patch(model: Any) -> PatchReport:
    """Have a Llama, Qwen2, Qwen3, Qwen3-MoE or Mistral model run on the operators, if it does not yet.

    Raises:
        TypeError, ValueError: The model is not supported. It is then unchanged.
    """
    classes = architecture_of(model)
    if model.config.attention_dropout:
        raise ValueError(f"the model's attention_dropout must be 0, got {model.config.attention_dropout}")
    if model.dtype not in (*HALF_DTYPES, torch.float32):
        raise ValueError(f"the model must be in bfloat16, float16 or float32, got {model.dtype}")
    chosen, left = {}, {}
    for name, module in model.named_modules():
        if original_class(module) in _PATCHED and "forward" not in vars(module):
            chosen[name] = module
        elif isinstance(
            module, (classes.Attention, classes.RotaryEmbedding)
        ):  # These two agree on their tables.
            raise ValueError(
                f"{name} has been wrapped or altered; patch the model before that, on one device"
            )
        elif isinstance(module, tuple(_PATCHED)):
            left[name] = "of another class, or with another forward"
    _check_layers(model, classes)

    vars(model).setdefault(_PREVIOUS, model.config._attn_implementation)
    model.set_attn_implementation(attention.NAME)
    for module in chosen.values():
        module.__class__ = _PATCHED[original_class(module)]
    replaced = {name: type(module).__name__ for name, module in chosen.items()}
    if hasattr(model, "lm_head") and model.loss_function in (ForCausalLMLoss, layers.causal_loss):
        model.loss_function, replaced["loss"] = layers.causal_loss, "loss"
    if model.dtype == torch.float32:
        left |= dict.fromkeys(
            ("products", "attention"), "outside autocast, float32 matmuls and attention are torch's"
        )
    if Qwen3MoeExperts.__name__ in replaced.values():
        left["experts"] = (
            "with gradients, in float32, at odd sizes or off Hopper, the experts are transformers' own"
        )
    return PatchReport(replaced, left)


def _check_layers(model: Any, classes: Any) -> None:
    inner = model.base_model
    for part, module in [
        ("RotaryEmbedding", inner.rotary_emb),
        *(("Attention", one.self_attn) for one in inner.layers),
    ]:
        if not isinstance(module, getattr(classes, part)):
            raise ValueError(
                f"the model has a {type(module).__name__} in place of {getattr(classes, part).__name__}"
            )


def unpatch(model: Any) -> None:
    """Undo `patch`. A model that is not patched stays as it is.

    Raises:
        ValueError: A patched module has since been given yet another class. The model is then unchanged.
    """
    architecture_of(model)
    patched: dict[str, Any] = {
        name: module for name, module in model.named_modules() if isinstance(module, tuple(_PATCHED.values()))
    }
    for name, module in patched.items():
        if original_class(module) is type(module):
            raise ValueError(f"{name} has become a {type(module).__name__} since it was patched")
    for module in patched.values():
        module.__class__ = original_class(module)
    if vars(model).get("_loss_function") is layers.causal_loss:
        del vars(model)["_loss_function"]
    previous = vars(model).pop(_PREVIOUS, attention.NAME)
    if patched and model.config._attn_implementation == attention.NAME:
        # A config that two models share has the name from the first of them.
        model.set_attn_implementation("sdpa" if previous == attention.NAME else previous)
