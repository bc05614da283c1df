"""Whether a module can be bypassed by a fused op, and what the ops take."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation, SiLUActivation

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)

_ACTIVATIONS: dict[type[nn.Module], str] = {
    nn.SiLU: "silu",
    SiLUActivation: "silu",
    GELUActivation: "gelu",
    GELUTanh: "gelu_tanh",
    NewGELUActivation: "gelu_tanh",
}
# These return the outputs of layers, make embeddings require gradients for checkpointing, find documents,
# skip logits, and compile ahead.
_OWN_HOOKS = (
    "transformers.utils.output_capturing",
    "transformers.modeling_utils",
    "tileops.transformers.building",
    "tileops.transformers.documents",
    "tileops.transformers.logits",
)


def original_class(module: nn.Module) -> type[nn.Module]:
    """Return the class that a module has, or had before it was patched."""
    original: type[nn.Module] = _original(type(module))
    return original


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _original(kind: Any) -> Any:
    return vars(kind).get("original", kind)


def original_forward(module: Any) -> Callable[..., Any]:
    """Return the ``forward`` that a patched module had, also if FSDP has since given it a further class."""
    forward: Callable[..., Any] = type(module).original.forward
    return forward


def has_hooks(module: nn.Module) -> bool:
    """Return whether a call of the module would run hooks, but for transformers' and `patch`'s own."""
    if (module._backward_hooks or module._backward_pre_hooks) and torch.is_grad_enabled():
        return True
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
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


def runs_as(module: nn.Module, mixin: type) -> bool:
    """Return whether a module has been patched with this mixin, and no hook would miss its call."""
    return isinstance(module, mixin) and is_unaltered(module)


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
