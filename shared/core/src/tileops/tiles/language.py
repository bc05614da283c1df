"""TileLang's language, imported only once a program is traced."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any


class _Language:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that inspect a module's globals must not cause the import.
            raise AttributeError(name)
        return getattr(import_module("tilelang.language"), name)


T: Any = _Language()


def macro(function: Callable[..., Any]) -> Callable[..., Any]:
    """``T.macro``, for use at the top level of a module."""
    traced = cache(lambda: T.macro(function))

    @wraps(function)
    def expand(*args: Any, **kwargs: Any) -> Any:
        return traced()(*args, **kwargs)

    return expand


@macro
def pin(value: Any) -> Any:
    """Return ``value``, computed once into a register.

    TileLang copies a named expression into each of its uses. After a few divisions that build on each
    other, its simplifier takes minutes over the result.
    """
    cell = T.alloc_local((1,), getattr(value, "dtype", "int32"))
    cell[0] = value
    return cell[0]
