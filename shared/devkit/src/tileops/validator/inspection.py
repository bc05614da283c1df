"""Reading a class's location and a method's signature, for the rules that import a family."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any


def place_of(cls: type) -> str:
    """Return the file and line of a class."""
    return f"{inspect.getsourcefile(cls)}:{inspect.getsourcelines(cls)[1]}"


def parameters_of(method: Callable[..., Any]) -> list[Parameter]:
    """Return the parameters after ``self``, without their annotations."""
    return [p.replace(annotation=Parameter.empty) for p in inspect.signature(method).parameters.values()][1:]


def mismatch(wanted: list[Parameter], found: list[Parameter]) -> str:
    return f"{_formatted(wanted)}, not {_formatted(found)}"


def _formatted(parameters: list[Parameter]) -> str:
    words = [str(parameter) for parameter in parameters]
    kinds = [parameter.kind for parameter in parameters]
    if Parameter.KEYWORD_ONLY in kinds:
        words.insert(kinds.index(Parameter.KEYWORD_ONLY), "*")
    return f"({', '.join(words)})"
