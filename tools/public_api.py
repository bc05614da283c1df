"""Which Python names are public, and one line of text for each, made from the imported objects.

A line is ``module:name``, then the parameters if it is a function or a class, then a class's public bases:

    tileops.gemm:BmmFwdOp(*, target=None) < tileops.core:Op
"""

import ast
import builtins
import functools
import inspect
import pkgutil
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import griffe

# Op authors and backends import from these, so whatever they define is public, with or without `__all__`.
_OPEN_MODULES = ("*.tiles.[!_]*", "*.kernels.call_spec")
_LINE = re.compile(r"([\w.]+:[\w.]+)(\(.*\))?(?: < (.+))?")


@dataclass(frozen=True)
class Entry:
    """One public name. ``parameters`` is empty for a constant, a field or a property."""

    name: str
    parameters: str = ""
    bases: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.name + self.parameters + (f" < {' '.join(self.bases)}" if self.bases else "")

    @classmethod
    def parse(cls, line: str) -> "Entry":
        if not (match := _LINE.fullmatch(line)):
            raise ValueError(f"expected module:name(parameters) < bases, got {line!r}")
        return cls(match[1], match[2] or "", tuple((match[3] or "").split()))


def public_names(source: Path) -> Iterator[str]:
    """Yield ``module:name`` for each public name of the modules under a ``src`` folder."""
    for path in sorted(source.rglob("*.py")):
        module = ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
        parsed = griffe.visit(module, path, path.read_text("utf-8"))
        names = set(pkgutil.resolve_name(f"{module}:__all__") if "__all__" in parsed.members else ())
        if any(fnmatch(module, pattern) for pattern in _OPEN_MODULES):
            names |= {name for name, one in parsed.members.items() if not one.is_alias and name[0] != "_"}
        yield from (f"{module}:{name}" for name in sorted(names))


def entries(names: Iterable[str]) -> Iterator[Entry]:
    """Describe each name, and each member that a class does not simply inherit from a public base."""
    values = {name: pkgutil.resolve_name(name) for name in names}
    classes = {value: name for name, value in reversed(values.items()) if _is_our_class(value, name)}
    for name, value in values.items():
        if not _is_our_class(value, name):
            yield Entry(name, parameters(name))
            continue
        bases = [base for base in value.__mro__[1:-1] if base in classes or base in vars(builtins).values()]
        base_names = tuple(classes.get(base, f"builtins:{base.__name__}") for base in bases)
        yield Entry(name, parameters(name), base_names)
        for member in sorted(_members(value)):
            own = parameters(f"{name}.{member}")
            owner = next((base for base in bases if base in classes and member in _members(base)), None)
            if owner is None or own != parameters(f"{classes[owner]}.{member}"):
                yield Entry(f"{name}.{member}", own)


def parameters(name: str) -> str:
    """Return the parameters of ``name``, without annotations. Raises `AttributeError` if it is absent."""
    module, _, path = name.partition(":")
    owner, _, member = path.partition(".")
    value = pkgutil.resolve_name(f"{module}:{owner}")
    if member:
        if not hasattr(value, member) and member in _members(value):
            return ""  # A field with no default is an attribute of the instances alone.
        value = getattr(value, member)
        if not _is_function(value):
            return ""
    elif not (_is_our_class(value, name) or _is_function(value)):
        return ""
    try:
        signature = inspect.signature(value)
    except ValueError:  # It has a built-in's constructor, as most exceptions do.
        return "(*args)"
    return str(inspect.Signature([_plain(one) for one in signature.parameters.values()]))


def _is_our_class(value: Any, name: str) -> bool:
    return inspect.isclass(value) and value.__module__.split(".")[0] == re.split("[.:]", name)[0]


def _is_function(value: Any) -> bool:
    return callable(value) and (inspect.isroutine(value) or isinstance(value, functools.partial))


def _members(cls: type) -> set[str]:
    package = cls.__module__.split(".")[0]
    ours = [base for base in inspect.getmro(cls) if base.__module__.split(".")[0] == package]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if name[0] != "_" or name == "__call__"}


class _Source(str):
    def __repr__(self) -> str:
        return str(self)


def _plain(parameter: inspect.Parameter) -> inspect.Parameter:
    """Drop what a caller cannot see, and write the default the same way in every process."""
    if parameter.kind is parameter.VAR_POSITIONAL:
        return inspect.Parameter("args", parameter.kind)
    if parameter.kind is parameter.VAR_KEYWORD:
        return inspect.Parameter("kwargs", parameter.kind)
    if parameter.default is parameter.empty:
        return inspect.Parameter(parameter.name, parameter.kind)
    text = re.sub(r" at 0x[0-9a-f]+", "", repr(parameter.default))
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        text = repr(text)
    return inspect.Parameter(parameter.name, parameter.kind, default=_Source(text))
