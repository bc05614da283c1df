"""From a name to an op's spec, class or reference, by the conventions that families follow."""

import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tileops.core.errors import OpNotAvailableError
from tileops.manifest import OpSpec, families, family_specs, find_spec


def snake_name(op_name: str) -> str:
    """Return ``rms_norm_fwd`` for ``RMSNormFwdOp``."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", op_name.removesuffix("Op")).lower()


def enclosing_family(module: str) -> str | None:
    """Return the nearest package around ``module`` that holds specs."""
    while module:
        for folder in getattr(sys.modules.get(module), "__path__", ()):
            if Path(folder, "spec.yaml").is_file() or any(Path(folder, "spec").glob("*.yaml")):
                return module
        module = module.rpartition(".")[0]
    return None


def spec_beside(cls: type) -> OpSpec | None:
    """Return the spec of the class's name in the family that defines the class."""
    family = enclosing_family(cls.__module__)
    return family_specs(family).get(cls.__name__) if family else None


def op_class(name: str) -> type[Any]:
    """Import and return an op of an installed family. Raises `LookupError` if there is none."""
    spec = find_spec(name)
    module = families()[spec.family]
    found: type[Any] | None = getattr(importlib.import_module(module), name, None)
    if found is None:
        raise LookupError(f"{name} is {spec.status}, and {module} does not export it")
    return found


def reference_of(cls: type[Any]) -> Callable[..., Any]:
    """Return the op's function in its family's ``reference`` module."""
    name = cls.spec.name
    owner = next(base for base in cls.__mro__ if "spec" in vars(base))
    if (family := enclosing_family(owner.__module__)) is None:
        raise OpNotAvailableError(f"{name} has no reference: it is in no family, and defines no `reference`")
    try:
        module = importlib.import_module(f"{family}.reference")
    except ModuleNotFoundError as error:
        if error.name != f"{family}.reference":
            raise
        raise OpNotAvailableError(f"{name} has no reference: there is no {family}.reference") from None
    # Case alone does not say where the words of SiLUAndMul end, so underscores do not count.
    wanted = snake_name(name)
    for found in (wanted, *vars(module)):
        if found[0] != "_" and found.replace("_", "") == wanted.replace("_", "") and hasattr(module, found):
            function: Callable[..., Any] = getattr(module, found)
            return function
    raise OpNotAvailableError(f"{name} has no reference: {family}.reference has no function {wanted}")
