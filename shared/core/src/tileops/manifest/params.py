"""An op's params: their types, their values as a spec writes them, and the check of a caller's values."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .document import Node
from .errors import hint
from .expr import parse_tree
from .functions import DTYPES, dtype_name

_INTS = "tuple[int, ...]"
_KINDS = ("bool", "int", "float", "str", "dtype", "None", _INTS)
_SPELLINGS = {"torch.dtype": "dtype", "list[int]": _INTS}


@dataclass(frozen=True)
class Param:
    """One constructor argument. ``type`` is the text of the spec, and ``choices`` its ``Literal`` values."""

    name: str
    type: str
    default: Any = None
    required: bool = True
    kw_only: bool = False
    choices: tuple[str, ...] = ()
    kinds: frozenset[str] = field(default=frozenset(), repr=False)

    def check(self, op: str, value: Any) -> Any:
        """Return ``value`` in its hashable, canonical form, or raise."""
        kinds = self.kinds
        if value is None:
            admitted = "None" in kinds
        elif isinstance(value, bool):
            admitted = "bool" in kinds
        elif isinstance(value, int) and "int" in kinds:
            return int(value)
        elif isinstance(value, int | float) and "float" in kinds:
            if value != value:
                raise ValueError(f"{op}: param '{self.name}' must be a number, got nan")
            try:
                return float(value)
            except OverflowError:
                raise ValueError(f"{op}: param '{self.name}' is too large for a float") from None
        elif isinstance(value, str):
            admitted = "str" in kinds or value in self.choices
            if not admitted and self.choices:
                raise ValueError(f"{op}: param '{self.name}' must be {self.type}, got {value!r}")
        elif isinstance(value, tuple | list):
            fixed = f"tuple[{', '.join(['int'] * len(value))}]"
            if (_INTS in kinds or fixed in kinds) and all(type(item) is int for item in value):
                return tuple(value)
            admitted = False
        else:
            admitted = isinstance(value, torch.dtype) and "dtype" in kinds
        if not admitted:
            got = f"{value!r:.80} ({type(value).__name__})"
            raise TypeError(f"{op}: param '{self.name}' must be {self.type}, got {got}")
        return value

    def read(self, node: Node) -> Any:
        """Read a default, or a workload row's value, as this param's type."""
        if isinstance(node.value, list):
            try:
                return self.check("", [item.as_int() for item in node.items()])
            except TypeError:
                raise node.expected(self.type) from None
        if node.value in self.choices and not (node.is_null and "None" in self.kinds):
            return node.value
        if node.is_null:
            if "None" in self.kinds:
                return None
            raise node.expected(self.type)
        text = node.text()
        readings = {
            "bool": node.as_bool(),
            "int": node.as_int(),
            "float": node.as_float(),
            "dtype": DTYPES.get(dtype_name(text)),
            "str": text,
        }
        for kind, value in readings.items():
            if kind in self.kinds and value is not None:
                return value
        words = [*self.choices, *(DTYPES if "dtype" in self.kinds else ())]
        raise node.error(f"{node.key} must be {self.type}, got {text!r}{hint(text, words)}")


def parse_param(name: str, node: Node) -> Param:
    fields = node.fields(["type"], ["default", "kw_only"])
    text, tree = parse_tree(fields["type"])
    kinds: set[str] = set()
    choices: list[str] = []
    pending = [tree]
    while pending:
        match part := pending.pop():
            case ast.BinOp(left, ast.BitOr(), right):
                pending += [right, left]
            case ast.Subscript(ast.Name("Literal"), inner):
                for item in inner.elts if isinstance(inner, ast.Tuple) else [inner]:
                    if not (isinstance(item, ast.Constant) and isinstance(item.value, str)):
                        raise fields["type"].error(f"Literal takes quoted strings, got {ast.unparse(item)}")
                    choices.append(item.value)
            case _:
                kind = _SPELLINGS.get(ast.unparse(part), ast.unparse(part))
                fixed_tuple = kind == f"tuple[{', '.join(['int'] * (kind.count(',') + 1))}]"
                if kind not in _KINDS and not fixed_tuple:
                    raise fields["type"].error(f"unknown type '{kind}'{hint(kind, [*_KINDS, 'Literal'])}")
                kinds.add(kind)
    kw_only = fields["kw_only"].as_bool() if "kw_only" in fields else False
    if kw_only is None:
        raise fields["kw_only"].expected("true or false")
    param = Param(name, text, kw_only=kw_only, choices=tuple(choices), kinds=frozenset(kinds))
    if "default" in fields:
        return replace(param, default=param.read(fields["default"]), required=False)
    return param
