"""Which models `generate` knows, and whether a module can be bypassed by a fused op."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn

from transformers import AutoConfig, PreTrainedModel
from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation, SiLUActivation
from transformers.models.llama import modeling_llama
from transformers.models.mistral import modeling_mistral
from transformers.models.qwen2 import modeling_qwen2
from transformers.models.qwen3 import modeling_qwen3
from transformers.models.qwen3_moe import modeling_qwen3_moe

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)

_ACTIVATIONS: dict[type[nn.Module], str] = {
    nn.SiLU: "silu",
    SiLUActivation: "silu",
    GELUActivation: "gelu",
    GELUTanh: "gelu_tanh",
    NewGELUActivation: "gelu_tanh",
}
# These return the outputs of layers, and make the embeddings require gradients for checkpointing.
_OWN_HOOKS = ("transformers.utils.output_capturing", "transformers.modeling_utils")


class Architecture(NamedTuple):
    """The classes of one kind of model."""

    ForCausalLM: type[nn.Module]
    Model: type[nn.Module]
    DecoderLayer: type[nn.Module]
    Attention: type[nn.Module]
    MLP: type[nn.Module]
    RMSNorm: type[nn.Module]
    RotaryEmbedding: type[nn.Module]


ARCHITECTURES = {
    kind: Architecture(*(getattr(module, name + part) for part in Architecture._fields))
    for kind, name, module in (
        ("llama", "Llama", modeling_llama),
        ("qwen2", "Qwen2", modeling_qwen2),
        ("qwen3", "Qwen3", modeling_qwen3),
        ("qwen3_moe", "Qwen3Moe", modeling_qwen3_moe),
        ("mistral", "Mistral", modeling_mistral),
    )
}
WITH_QK_NORM = ("qwen3", "qwen3_moe")


def check_config(config: Any) -> None:
    """Raise `ValueError` unless the ops can serve a model of this config."""
    if config.model_type not in ARCHITECTURES:
        raise ValueError(f"model_type must be one of {', '.join(ARCHITECTURES)}, got {config.model_type!r}")
    if config.hidden_act not in ("silu", "swish"):
        raise ValueError(f"the model's hidden_act must be 'silu', got {config.hidden_act!r}")
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if size % 8 or size > 256:
        raise ValueError(f"the model's head size must be a multiple of 8 up to 256, got {size}")


def load_config(name: str) -> Any:
    """Return the config of a model that the ops can serve, from the hub, a folder or a file."""
    if (name.startswith(("/", ".", "~")) or name.endswith(".json")) and not Path(name).exists():
        raise ValueError(f"there is no folder or file {name}")
    try:
        config = AutoConfig.from_pretrained(name)
    except StrictDataclassError as error:
        raise ValueError(f"the config of {name} is not valid: {error}") from None
    check_config(config)
    return config


def half_dtype_of(config: Any) -> torch.dtype:
    """Return the dtype in which the commands run such a model on a GPU."""
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16


def architecture_of(model: Any) -> Architecture:
    """Return the classes of a model that the ops can serve, and raise for any other."""
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers PreTrainedModel, got {type(model).__name__}")
    check_config(model.config)
    architecture = ARCHITECTURES[model.config.model_type]
    if not isinstance(model.base_model, architecture.Model):
        found = type(model.base_model)
        raise ValueError(
            f"the model must be built on transformers' {architecture.Model.__name__}, got {found}"
        )
    return architecture


def original_class(module: nn.Module) -> type[nn.Module]:
    """Return the class that a module has, or had before it was patched."""
    original: type[nn.Module] = vars(type(module)).get("original", type(module))
    return original


def original_forward(module: Any) -> Callable[..., Any]:
    """Return the ``forward`` that a patched module had, also if FSDP has since given it a further class."""
    forward: Callable[..., Any] = type(module).original.forward
    return forward


def has_hooks(module: nn.Module) -> bool:
    """Return whether a module has forward hooks, other than those that transformers leaves in place."""
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        if getattr(hook, "__module__", None) not in _OWN_HOOKS:
            return True
    return False


def has_own_forward(module: nn.Module) -> bool:
    """Return whether ``forward`` is set on the instance. A hub kernel computes what the class does."""
    return "forward" in module.__dict__ and not has_hub_kernel(module)


def has_hub_kernel(module: nn.Module) -> bool:
    return "_kernel_repo" in module.__dict__ and inspect.ismethod(module.__dict__.get("forward"))


def is_unaltered(module: nn.Module) -> bool:
    return not (has_hooks(module) or has_own_forward(module))


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Return whether the module is just a ``kind``: no subclass, adapter or hook would miss its call."""
    return original_class(module) is kind and is_unaltered(module)


def is_plain_tensor(weight: Tensor) -> bool:
    """A weight that is quantized in place, or sharded, is of a subclass."""
    return type(weight) in (Tensor, nn.Parameter)


def is_autocast_enabled(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def computes_in_half(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether a matmul of such tensors runs in 16 bits, as the ops need."""
    return dtype in HALF_DTYPES or (dtype == torch.float32 and is_autocast_enabled(device))


def supports_fp8_and_grouped_gemm(device: torch.device) -> bool:
    """Return whether FP8 and grouped GEMMs run there."""
    return device.type != "cuda" or _is_hopper(device.index)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_hopper(index: int | None) -> bool:
    return torch.cuda.get_device_capability(index) == (9, 0)


def activation_of(module: nn.Module) -> str | None:
    """Return the name by which the GEMM ops know an activation; None if they do not, or it has hooks."""
    name = _ACTIVATIONS.get(type(module))
    return name if name and is_unaltered(module) else None


def window_of(attention: Any) -> int | None:
    """Return the layer's sliding window, in keys and with the query's own; None if it has none."""
    config = attention.config
    window: int | None = (
        config.sliding_window
        if config.model_type == "mistral"
        else getattr(attention, "sliding_window", None)
    )
    return window
