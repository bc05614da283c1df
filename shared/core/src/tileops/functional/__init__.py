"""The plain functions of the installed families, as ``import tileops.functional as F``.

Those that torch has take its names and arguments. A name that no family has is an error, and never torch's.
"""

import difflib
import inspect
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any


def _functions() -> Iterator[tuple[str, Callable[..., Any]]]:
    from tileops.manifest import families

    for module in map(import_module, families().values()):
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name)):
                yield name, function


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name.startswith("_"):
        raise AttributeError(name)
    for known, function in _functions():
        if known == name:
            return globals().setdefault(name, function)
    from tileops.manifest.missing import no_such_name
    from tileops.manifest.published import remedy

    near = difflib.get_close_matches(name, __dir__(), 1, cutoff=0.8)
    why = remedy(name) or (f"did you mean {near[0]}?" if near else "no family has a function of that name")
    raise no_such_name(__name__, name, why)


def __dir__() -> list[str]:
    return sorted(dict(_functions()))
