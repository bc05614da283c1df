"""The ``__init__`` of an op class that writes none, made from its spec."""

import inspect
from collections.abc import Callable
from typing import Any

from tileops.manifest import OpSpec


def derive(cls: type, spec: OpSpec, finish: Callable[..., None]) -> Callable[..., None]:
    """Return a constructor that assigns each param, and then calls ``finish`` and ``__post_init__``.

    It is generated as source, like a dataclass's, so that `help` shows its signature and Dynamo can trace it.
    A class attribute of a param's name is its default.
    """
    annotated = {
        name: kind for base in cls.__mro__[::-1] for name, kind in inspect.get_annotations(base).items()
    }
    names: dict[str, Any] = {"_finish": finish}
    positional = ["self"]
    keyword: list[str] = []
    for param in spec.params:
        text = param.name
        if hasattr(cls, param.name) or not param.required:
            names[f"_{param.name}_default"] = getattr(cls, param.name, param.default)
            text += f"=_{param.name}_default"
        (keyword if param.kw_only else positional).append(text)
    lines = [
        f"def __init__({', '.join([*positional, '*', *keyword, 'target=None'])}):",
        *(f"self.{param.name} = {param.name}" for param in spec.params),
        "_finish(self, target=target)",
        "self.__post_init__()",
    ]
    exec("\n    ".join(lines), names)
    constructor: Any = names["__init__"]
    constructor.__module__ = cls.__module__
    constructor.__qualname__ = f"{cls.__qualname__}.__init__"
    constructor.__annotations__ = {param.name: annotated.get(param.name, param.type) for param in spec.params}
    constructor.__annotations__ |= {"target": str | None, "return": None}
    constructor.is_derived = True
    return constructor  # type: ignore[no-any-return]
