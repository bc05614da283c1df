"""Putting the ops into a loaded model, and taking them out again.

Attention, most experts and the loss go in through transformers' own extension points. Any other module that
has been shown to compute what one of the `parts` does gets a subclass of its class.
"""

import importlib
import inspect
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tileops.transformers import attention, building, documents, logits, paged, static_steps  # noqa: F401
from tileops.transformers.loss import causal_loss
from tileops.transformers.parts import (
    compressed_attention,
    experts,
    gated_norm,
    hyper_connections,
    layer,
    linear,
    lora,
    mlp,
    norm,
    probe,
    recurrent,
    rotary,
    sparse_attention,
)
from tileops.transformers.parts.base import Part, Replacement, arguments_of, subclass
from tileops.transformers.quantized import QuantizedModule
from tileops.transformers.support import HALF_DTYPES, has_hub_kernel, has_own_forward, original_class
from tileops.transformers.tensor_parallel import is_patchable, set_class
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

PARTS = (
    linear.LINEAR,
    lora.LORA,
    norm.NORM,
    gated_norm.GATED_NORM,
    mlp.MLP,
    experts.EXPERTS,
    experts.SCALED_INPUT_MOE,
    sparse_attention.INDEXER,
    sparse_attention.ATTENTION,
    compressed_attention.ATTENTION,
    rotary.EMBEDDING,
    rotary.ATTENTION,
    recurrent.RECURRENT,
    layer.LAYER,
    hyper_connections.HYPER_CONNECTION,
    hyper_connections.LAYER,
)

_NEED_ATTENTION = (rotary.EMBEDDING, rotary.ATTENTION, layer.LAYER)
_LAYERS = (layer.DecoderLayer, hyper_connections.ConnectedLayer)
_SPARSE = (sparse_attention.SparseAttention, compressed_attention.CompressedAttention)
_PREVIOUS = "_attention_before_tileops"
_PICKLED_MODELS = {
    "llama": "Llama",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "mistral": "Mistral",
}


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did. Print it for a summary.

    Attributes:
        replaced: By the name of each module that now runs the ops, its class. ``"attention"`` stands for the
            attention of all layers, and ``"loss"`` for the loss.
        left: By name, why something that might have been replaced was not.
    """

    replaced: Mapping[str, str]
    left: Mapping[str, str]

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {kind}" for kind, count in Counter(self.replaced.values()).items())
        reasons = (f"Left {count} as before: {why}." for why, count in Counter(self.left.values()).items())
        return "\n".join([f"Replaced {counts or 'nothing'}.", *reasons])


def patch(model: Any) -> PatchReport:
    """Have a transformers model run on the operators wherever they compute the same, if it does not yet.

    Args:
        model: The model, or a wrapper of it, such as PEFT's or that of ``torch.compile``.
    """
    models = _models_in(model)
    obstacle = next(filter(None, map(attention.obstacle, models)), None)
    parts = [part for part in PARTS if obstacle is None or part not in _NEED_ATTENTION]
    chosen, left = _choose(model, parts)
    if any(issubclass(kind, compressed_attention.CompressedAttention) for kind in chosen.values()):
        # Transformers loads DeepSeek V4's norms in float32, and its 16-bit layers then refuse their results.
        chosen = {name: norm.keeping_dtype(kind) for name, kind in chosen.items()}
    replaced = {name: kind.__name__ for name, kind in chosen.items()}
    by_interface = experts.all_have_interface(model)
    for name, kind in chosen.items():
        module = model.get_submodule(name)
        if by_interface and issubclass(kind, experts.Experts) and type(module) is not kind:
            experts.use_interface(module)
            continue
        if has_hub_kernel(module):
            del vars(module)["forward"], vars(module)["_kernel_repo"]
        set_class(module, kind)
    for one in filter(_needs_documents, models):
        documents.add_hook(one)

    for one in models:
        building.add_hook(one)

    if obstacle is None:
        hands_masks_on = all(one._supports_flex_attn for one in models)
        name = attention.NAME if hands_masks_on else attention.WITH_DENSE_MASKS
        # Not `set_attn_implementation`, which passes over a second config of one class, as in T5.
        for holder in _holders_of_configs(model):
            vars(holder).setdefault(_PREVIOUS, holder.config._attn_implementation)
            holder.config._attn_implementation_internal = name
        replaced["attention"] = "attention"
    elif not any(issubclass(kind, _SPARSE) for kind in chosen.values()):
        left["attention"] = obstacle
    for one in filter(_has_causal_loss, models):
        one.loss_function, replaced["loss"] = causal_loss, "loss"
        if isinstance(one.get_output_embeddings(), linear.Linear) and one.base_model is not one:
            logits.add_hooks(one)
    return PatchReport(replaced, dict(_conditions(model, models[0].dtype, obstacle is None)) | left)


def unpatch(model: Any) -> None:
    """Undo `patch`. A model that is not patched stays as it is.

    Raises:
        ValueError: A patched module has since been given yet another class. The model is then unchanged.
    """
    models = _models_in(model)
    patched: dict[str, Any] = {name: m for name, m in model.named_modules() if isinstance(m, Replacement)}
    for name, module in patched.items():
        # A layer, such as FSDP's, is its own again once its children are.
        if original_class(module) is type(module) and not isinstance(module, _LAYERS):
            raise ValueError(f"{name} has become a {type(module).__name__} since it was patched")
    for module in patched.values():
        set_class(module, original_class(module))
    for module in filter(experts.uses_interface, model.modules()):
        experts.leave_interface(module)
    for module in model.modules():
        logits.remove_hooks(module)
    for one in models:
        documents.remove_hook(one)
        building.remove_hook(one)
        if patched and "_cached_continuous_batching_manager" in vars(one):  # It would build no masks.
            one.destroy_cached_continuous_batching_manager()
        if vars(one).get("_loss_function") is causal_loss:
            del vars(one)["_loss_function"]
    for holder in [module for module in model.modules() if _PREVIOUS in vars(module)]:
        previous = vars(holder).pop(_PREVIOUS)
        if previous in attention.NAMES:  # A config that two models share has the name from the first of them.
            previous = "sdpa" if models[0]._supports_sdpa else "eager"
        if holder.config._attn_implementation in (*attention.NAMES, paged.NAME):
            holder.config._attn_implementation_internal = previous
    if patched and models[0].use_kernels:
        models[0].set_use_kernels(True)


def _models_in(model: Any) -> list[Any]:
    """Return the transformers models in a module, the outermost first."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if not (models := [module for module in modules if isinstance(module, PreTrainedModel)]):
        raise TypeError(
            f"model must be a transformers PreTrainedModel or wrap one, got {type(model).__name__}"
        )
    return models


def _choose(model: nn.Module, parts: list[Part]) -> tuple[dict[str, type[nn.Module]], dict[str, str]]:
    """Return by name the new class of each module that has one, and why others that might have do not."""
    chosen: dict[str, type[nn.Module]] = {}
    left: dict[str, str] = {}
    known: dict[Hashable, type[nn.Module] | None] = {}
    for name, module in model.named_modules():
        if isinstance(module, Replacement):
            chosen[name] = type(model.get_submodule(name))
            continue
        if isinstance(module, QuantizedModule):  # It runs on the ops as it is.
            continue
        is_wrapped = has_own_forward(module) and not is_patchable(module)
        if not is_wrapped and (key := probe.likeness(module)) not in known:
            known[key] = next(filter(None, (part.class_for(module) for part in parts)), None)
        if not is_wrapped and (kind := known[key]):
            chosen[name] = kind
        elif part := next((part for part in parts if type(module).__name__.endswith(part.suffixes)), None):
            left[name] = "its forward has been wrapped or altered" if is_wrapped else part.otherwise
    # Llama 4's experts are computed by their block.
    return chosen, {
        name: why
        for name, why in left.items()
        if not (name.endswith(".experts") and name.removesuffix(".experts") in chosen)
    }


def _holders_of_configs(model: nn.Module) -> list[Any]:
    """Return for each config the first module that has it."""
    holders: dict[int, nn.Module] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            holders.setdefault(id(config), module)
    return list(holders.values())


def _needs_documents(model: nn.Module) -> bool:
    """Return whether a model's own list of layers has a patched recurrence, or sparse attention."""
    lists = [child for child in model.children() if isinstance(child, nn.ModuleList)]
    kinds = recurrent.Recurrent, sparse_attention.SparseAttention
    has_any = any(isinstance(module, kinds) for layers in lists for module in layers.modules())
    return has_any and "kwargs" in arguments_of(model)


def _has_causal_loss(model: Any) -> bool:
    # Not `model.loss_function`, which warns where it takes the default.
    default = LOSS_MAPPING.get(getattr(model, "loss_type", None) or "", ForCausalLMLoss)
    forwards = [
        inspect.unwrap(vars(kind)["forward"]) for kind in type(model).__mro__ if "forward" in vars(kind)
    ]
    is_used = any("loss_function" in forward.__code__.co_names for forward in forwards)
    return is_used and getattr(model, "_loss_function", default) in (ForCausalLMLoss, causal_loss)


def _conditions(model: nn.Module, dtype: torch.dtype, has_attention: bool) -> Iterator[tuple[str, str]]:
    """Yield what the replacements will hand back to torch, call by call."""
    if dtype == torch.float32:
        for name in ("products", "attention"):
            yield name, "outside autocast, float32 matmuls and attention are torch's"
    elif dtype not in HALF_DTYPES:
        yield "all", f"in {dtype}, everything is torch's"
    if any(map(experts.is_patched, model.modules())):
        yield (
            "experts",
            "in float32, at odd sizes, off Hopper, or with biases and gradients, experts are transformers'",
        )
    for name, module in model.named_modules():
        if isinstance(module, sparse_attention.SparseAttention):
            yield f"{name}: calls", sparse_attention.condition(module)
        elif isinstance(module, compressed_attention.CompressedAttention):
            yield f"{name}: calls", compressed_attention.CONDITION
    for name, module in model.named_modules() if has_attention else ():
        size = vars(module).get("head_dim")
        if hasattr(module, "is_causal") and isinstance(size, int) and not attention.takes_head_size(size):
            yield f"{name}: heads", f"attention with a head size of {size} is torch's"


def __getattr__(name: str) -> type[nn.Module]:
    """Pickles of version 0.1.0 name the classes of their patched modules as attributes of this module."""
    if name == "Linear":
        return subclass(linear.Linear, nn.Linear, None)
    parts: dict[str, tuple[type[Replacement], Hashable]] = {
        "Attention": (rotary.RotaryAttention, False),
        "RotaryEmbedding": (rotary.RotaryEmbedding, None),
        "MLP": (mlp.GatedMLP, "act_fn"),
        "RMSNorm": (norm.Norm, norm.NormForm("variance_epsilon")),
        "Experts": (experts.Experts, None),
    }
    for kind, prefix in _PICKLED_MODELS.items():
        if name.startswith(prefix) and (part := parts.get(name.removeprefix(prefix))):
            modeling = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
            return subclass(part[0], getattr(modeling, name), part[1])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
