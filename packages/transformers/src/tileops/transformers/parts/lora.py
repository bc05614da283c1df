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
    """Return a patched layer's tensors, if the ops can compute it for this input.

    It reads the modules' own dicts, since their ``__getattr__`` takes as long as a launch.
    """
    name = _plain_adapter(module)
    if name is None:
        return None
    own = module._modules
    layers = own["base_layer"], own["lora_A"]._modules[name], own["lora_B"]._modules[name]
    if not all(is_plain(layer, nn.Linear) for layer in layers):
        return None
    base, a, b = (_tensors_of(layer) for layer in layers)
    if a[1] is not None or b[1] is not None or not _are_half(x, base[0], a[0], b[0], base[1]):
        return None
    return Projection(*base, a[0], b[0], float(module.scaling[name]))


def _tensors_of(layer: Any) -> tuple[Any, Any]:
    own = layer._parameters
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (layer.weight, layer.bias)


def _plain_adapter(module: Any) -> str | None:
    """Return the one adapter that is active, if it is no variant such as DoRA, and drops nothing out."""
    own = module._modules
    names = [name for name in module.active_adapters if name in own["lora_A"]._modules]
    if module.disable_adapters or module.merged or len(names) != 1:
        return None
    name: str = names[0]
    dropout = own["lora_dropout"]._modules[name]
    keeps_all = is_plain(dropout, nn.Identity) or (is_plain(dropout, nn.Dropout) and not dropout.training)
    is_lora = name not in module.lora_variant and isinstance(module.scaling[name], int | float)
    return name if keeps_all and is_lora else None


def _are_half(x: Tensor, *weights: Tensor | None) -> bool:
    """Outside autocast, PEFT computes a float32 adapter in float32."""
    tensors = [x, *[one for one in weights if one is not None]]
    if not all(map(is_plain_tensor, tensors)):
        return False
    dtypes = {one.dtype for one in tensors}
    if len(dtypes) == 1 and x.dtype in HALF_DTYPES:
        return True
    return is_autocast_enabled(x.device) and all(dtype in FLOAT_DTYPES for dtype in dtypes)


def _forms(module: Any) -> list[None]:
    # A model that has such a layer has imported PEFT.
    kind = getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
    is_lora = original_class(module) is kind and hasattr(module, "lora_variant")
    return [None] if is_lora and original_class(module.base_layer) is nn.Linear else []


LORA = Part(LoRALinear, (), _forms, None, "")
