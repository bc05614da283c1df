"""PEFT's LoRA linear layers. PEFT changes their state at any time, so each call is looked at."""

import sys
from typing import Any, cast

from torch import Tensor, nn

from tileops import gemm
from tileops.transformers.parts.base import Part, Replacement
from tileops.transformers.support import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    is_autocast_enabled,
    is_plain,
    is_plain_tensor,
    original_class,
    original_forward,
)
from tileops.transformers.training import Projection


class LoRALinear(Replacement):
    def forward(self: Any, x: Tensor, *given: Any, **named: Any) -> Any:
        if not (given or named) and (fused := as_projection(self, x)) is not None:
            weight, bias, lora_a, lora_b, scale = cast(Any, fused)
            return gemm.lora_linear(x, weight, lora_a, lora_b, bias, scale=scale)
        return original_forward(self)(self, x, *given, **named)


def as_projection(module: Any, x: Tensor) -> Projection | None:
    """Return a patched layer's tensors, if the ops can compute it for this input."""
    name = _plain_adapter(module)
    if name is None:
        return None
    own = module._modules
    base, a, b = own["base_layer"], own["lora_A"][name], own["lora_B"][name]
    if not (all(is_plain(layer, nn.Linear) for layer in (base, a, b)) and a.bias is b.bias is None):
        return None
    tensors = base.weight, base.bias, a.weight, b.weight
    is_half = _are_half(x, *[one for one in tensors if one is not None])
    return Projection(*tensors, float(module.scaling[name])) if is_half else None


def _plain_adapter(module: Any) -> str | None:
    """Return the one adapter that is active, if it is no variant such as DoRA, and drops nothing out."""
    names = [name for name in module.active_adapters if name in module.lora_A]
    if module.disable_adapters or module.merged or len(names) != 1:
        return None
    name: str = names[0]
    dropout = module.lora_dropout[name]
    keeps_all = is_plain(dropout, nn.Identity) or (is_plain(dropout, nn.Dropout) and not dropout.training)
    is_lora = name not in module.lora_variant and isinstance(module.scaling[name], int | float)
    return name if keeps_all and is_lora else None


def _are_half(x: Tensor, *weights: Tensor) -> bool:
    """Outside autocast, PEFT computes a float32 adapter in float32."""
    if not all(map(is_plain_tensor, (x, *weights))):
        return False
    if is_autocast_enabled(x.device):
        return all(one.dtype in FLOAT_DTYPES for one in (x, *weights))
    return x.dtype in HALF_DTYPES and all(one.dtype == x.dtype for one in weights)


def _forms(module: Any) -> list[None]:
    # A model that has such a layer has imported PEFT.
    kind = getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
    is_lora = original_class(module) is kind and hasattr(module, "lora_variant")
    return [None] if is_lora and original_class(module.base_layer) is nn.Linear else []


LORA = Part(LoRALinear, (), _forms, None, "")
