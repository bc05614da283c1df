"""Modules that transformers has sharded for tensor or expert parallelism.

It sets a ``forward`` on the instance, which communicates, and calls the method that the module had then.
"""

import inspect
from functools import partial
from types import CellType
from typing import Any

from torch import nn

from tileops.transformers.parts.experts import all_have_interface
from tileops.transformers.quantized.targets import is_experts

_SOURCES = "transformers.distributed.tensor_parallel", "transformers.distributed.expert_parallel"


def _is_wrapped(module: nn.Module) -> bool:
    wrapper = vars(module).get("forward")
    return inspect.isfunction(wrapper) and wrapper.__module__ in _SOURCES


def _inner_forward(module: nn.Module) -> CellType | None:
    """Return the wrapper's variable for what it calls, if that is the class's own ``forward``."""
    if not _is_wrapped(module):
        return None
    wrapper: Any = module.forward
    cell = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True)).get(
        "original_forward"
    )
    inner = None if cell is None else cell.cell_contents
    is_method = getattr(inner, "__func__", None) is type(module).forward
    return cell if is_method or getattr(inner, "func", None) is _forward_of_class else None


def _forward_of_class(module: nn.Module, /, *given: Any, **named: Any) -> Any:
    return type(module).forward(module, *given, **named)


def is_patchable(module: nn.Module) -> bool:
    """Return whether it is a linear layer or experts, and the wrapper would reach their replacement."""
    if not is_experts(module):
        return isinstance(module, nn.Linear) and _inner_forward(module) is not None
    return _inner_forward(module) is not None or (_is_wrapped(module) and all_have_interface(module))


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Give a module another class, whose ``forward`` then runs inside the wrapper, if there is one."""
    if (cell := _inner_forward(module)) is not None:
        cell.cell_contents = partial(_forward_of_class, module)
    module.__class__ = kind
