"""Which modules of a model can be quantized, and the check that the kernels take one that has been."""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from tileops.transformers.quantized import QuantizedModule
from tileops.transformers.quantized.modules import QuantizedLinear
from tileops.transformers.support import original_class
from transformers import PreTrainedModel

_NARROW = 64
_SETUP_METHODS = ("__init__", "_init_weights")


def targets_of(model: Any) -> dict[str, nn.Module]:
    """Return the linear layers and experts of a model's blocks, without routers and other modalities."""
    names = model.config.sub_configs if "text_config" in model.config.sub_configs else ()
    towers = [getattr(model.config, name) for name in names if name != "text_config"]

    def walk(module: nn.Module, prefix: str, in_block: bool) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            config = vars(child).get("config")
            if is_router(module, name) or (config is not None and any(config is one for one in towers)):
                continue
            if is_experts(child) or isinstance(child, (nn.Linear, QuantizedModule)):
                if in_block and not (_is_narrow(child) or is_read_directly(model, prefix + name)):
                    yield prefix + name, child
            elif in_block and hasattr(child, "base_layer"):  # PEFT's wrapper of a layer.
                yield prefix + name, child
            else:
                yield from walk(child, f"{prefix}{name}.", in_block or isinstance(child, nn.ModuleList))

    return dict(walk(model, "", False))


def is_experts(module: nn.Module) -> bool:
    down = getattr(module, "down_proj", None)
    return isinstance(down, torch.Tensor) and down.dim() == 3


def is_router(parent: nn.Module, name: str) -> bool:
    """The gate of a shared expert counts as one."""
    children = parent._modules
    is_linear = isinstance(children[name], nn.Linear)
    return name == "router" or ("experts" in children and (is_linear or name == "gate"))


def _is_narrow(module: nn.Module) -> bool:
    """A gate with an output for each head takes little memory, and may have a size that no kernel takes."""
    return isinstance(module, nn.Linear) and module.out_features < _NARROW and module.out_features % 16 != 0


def is_read_directly(model: nn.Module, name: str) -> bool:
    """Return whether the model uses a layer's ``weight`` itself, as Mamba and T5 do, and so needs floats."""
    if hasattr(model.get_submodule(name), "n_groups"):  # DeepSeek V4's grouped layer reads its own.
        return True
    path = name.split(".")
    ancestors = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path)))
    kinds: list[Any] = [original_class(one) for one in ancestors]
    return any(path[-1] in _layers_read_by(kind) for kind in kinds)


@cache
def _layers_read_by(kind: type[nn.Module]) -> frozenset[str]:
    """Return each ``name`` for which a method of the class has ``.name.weight``."""
    names = set()
    for base in set(kind.__mro__) - set(PreTrainedModel.__mro__):
        for name, method in vars(base).items():
            if inspect.isfunction(method) and name not in _SETUP_METHODS:
                code = dis.get_instructions(inspect.unwrap(method))
                attributes = (
                    one.argval if one.opname == "LOAD_ATTR" else None
                    for one in code
                    if one.opname != "EXTENDED_ARG"
                )
                names |= {first for first, second in pairwise(attributes) if first and second == "weight"}
    return frozenset(names)


def check_sizes(name: str, module: Any, width: int, dtype: torch.dtype) -> None:
    """Call a quantized module whose tensors are on meta, so that the ops refuse it before any is read."""
    x = torch.empty(1, width, dtype=dtype, device="meta")
    routing = torch.empty(1, 1, dtype=torch.float32, device="meta")
    try:
        module.weights()(x, *(() if isinstance(module, QuantizedLinear) else (routing, routing.int())))
    except (TypeError, ValueError) as error:
        raise ValueError(f"the kernels do not take the sizes of {name}: {error}") from None
