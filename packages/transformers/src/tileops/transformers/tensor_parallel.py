"""Modules that transformers has sharded for tensor or expert parallelism.

It sets a ``forward`` on the instance, which communicates, and calls the method that the module had then.
"""

from functools import partial
from types import CellType
from typing import Any

from torch import nn

_WRAPPER = "transformers.distributed.tensor_parallel", "tp_forward"


def _inner_forward(module: nn.Module) -> CellType | None:
    """Return the wrapper's variable for what it calls, if that is the class's own ``forward``."""
    wrapper: Any = vars(module).get("forward")
    if (getattr(wrapper, "__module__", None), getattr(wrapper, "__name__", None)) != _WRAPPER:
        return None
    cell = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__, strict=True)).get("original_forward")
    inner = None if cell is None else cell.cell_contents
    is_method = getattr(inner, "__func__", None) is type(module).forward
    return cell if is_method or getattr(inner, "func", None) is _forward_of_class else None


def _forward_of_class(module: nn.Module, /, *given: Any, **named: Any) -> Any:
    return type(module).forward(module, *given, **named)


def is_sharded(module: nn.Module) -> bool:
    """Return whether nothing but that wrapper stands before the class's ``forward``."""
    return _inner_forward(module) is not None


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Give a module another class, whose ``forward`` then runs inside the wrapper, if there is one."""
    if (cell := _inner_forward(module)) is not None:
        cell.cell_contents = partial(_forward_of_class, module)
    module.__class__ = kind
