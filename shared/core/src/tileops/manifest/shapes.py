"""Reading shapes, and the named shapes of ``signature.types``."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from typing import Any

from .document import Node
from .errors import hint
from .expr import Expr, Scope, parse_expr, parse_tree, translate
from .functions import DTYPES
from .model import Pattern, Shape, Term

_ARGUMENT_KINDS = ("Bool", "Int", "Str", "Dim", "Shape", "DType")


@dataclass(frozen=True)
class ShapeType:
    """An entry of ``signature.types``. It is expanded at each use, so a call never sees it."""

    params: dict[str, str]
    match: Node
    cases: list[tuple[Any, Node]]
    otherwise: Node | None


def parse_type(node: Node, scope: Scope) -> ShapeType:
    fields = node.fields(["params", "match", "cases"])
    params = {name: kind.word(_ARGUMENT_KINDS) for name, kind in fields["params"].entries().items()}
    kind = params.get(fields["match"].value) if isinstance(fields["match"].value, str) else None
    cases: list[tuple[Any, Node]] = []
    otherwise = None
    for case in fields["cases"].items():
        entry = case.fields(["when", "is"])
        if otherwise is not None:
            raise case.error("this case comes after `when: _`, so it is never chosen")
        if entry["when"].value == "_":
            otherwise = entry["is"]
            continue
        when = _literal(entry["when"], kind)
        if any(when == earlier for earlier, _ in cases):
            raise case.error(f"an earlier case already has `when: {when}`")
        cases.append((when, entry["is"]))
    if otherwise is None and len(cases) < (2 if kind == "Bool" else 1):
        raise fields["cases"].error(f"the cases of {node.key} do not cover every value of its match")

    # Checked here as well as at each use, so that a fault in an unused type is reported too.
    inner = {**scope, **dict.fromkeys(params, "param")}
    parse_expr(fields["match"], inner)
    for shape in [shape for _, shape in cases] + ([otherwise] if otherwise else []):
        _pattern(shape, inner, {})
    return ShapeType(params, fields["match"], cases, otherwise)


def _literal(node: Node, kind: str | None) -> Any:
    if isinstance(node.value, list) and kind is None:
        return tuple(_literal(item, None) for item in node.items())
    if node.is_null and kind != "Bool":
        return None
    if kind == "DType":
        return DTYPES[node.word(DTYPES)]
    readings = {"Bool": node.as_bool(), "Int": node.as_int(), "Dim": node.as_int(), "Str": node.text()}
    for name, value in readings.items():
        if kind in (name, None) and value is not None:
            return value
    raise node.expected(f"a value of kind {kind}")


def parse_shape(node: Node, scope: Scope, types: dict[str, ShapeType]) -> Shape:
    """Read ``[M, 2 * N]``, or the use of a type, as in ``Mat[trans_a, M, K]``."""
    _, tree = parse_tree(node)
    if not (isinstance(tree, ast.Subscript) and isinstance(tree.value, ast.Name)) or tree.value.id in scope:
        return Shape(_pattern(node, scope, {}))
    name = tree.value.id
    if name not in types:
        raise node.error(f"unknown shape type '{name}'{hint(name, types)}")
    declared = types[name]
    given = tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice]
    if len(given) != len(declared.params):
        raise node.error(f"{name} takes [{', '.join(declared.params)}], got {len(given)} argument(s)")
    arguments = {p: translate(arg, node, scope) for p, arg in zip(declared.params, given, strict=True)}
    for param, kind in declared.params.items():
        actual = scope.get(arguments[param].name or "")
        if actual in ("Dim", "Shape", "DType", "Seq") and actual != kind.replace("Int", "Dim"):
            raise node.error(f"{name} takes a {kind} as '{param}', got the {actual} {arguments[param]}")
    inner = {**scope, **arguments}
    match = parse_expr(declared.match, inner)
    return Shape(
        _pattern(declared.otherwise, inner, arguments, scope) if declared.otherwise else None,
        Expr(_substitute(match.text, arguments), match.source, match.kinds),
        tuple((when, _pattern(shape, inner, arguments, scope)) for when, shape in declared.cases),
    )


def _substitute(text: str, arguments: dict[str, Expr]) -> str:
    """Write a type's text in the words of its use, for messages."""

    def argument(word: re.Match[str]) -> str:
        given = str(arguments.get(word[0], word[0]))
        return f"({given})" if " " in given else given

    return re.sub(r"\w+", argument, text)


def _pattern(node: Node, scope: Scope, arguments: dict[str, Expr], outer: Scope | None = None) -> Pattern:
    text, tree = parse_tree(node)
    if not isinstance(tree, ast.List | ast.Tuple):
        raise node.error(f"a shape is a list, such as [M, N] or [*B, N], or the use of a type; got `{text}`")
    kinds = outer or scope
    terms = []
    for item in tree.elts:
        splice = isinstance(item, ast.Starred)
        expr = translate(item.value if isinstance(item, ast.Starred) else item, node, scope, spliced=splice)
        kind = kinds.get(expr.name or "")
        if kind in ("Dim", "Shape", "DType", "Seq") and kind != ("Shape" if splice else "Dim"):
            advice = {"Dim": f"write {expr.name} without the *", "Shape": f"splice it as *{expr.name}"}
            raise node.error(
                f"in {text}, {expr.name} is a {kind}: {advice.get(str(kind), 'it is not a size')}"
            )
        index = expr.name if kind in ("Dim", "Shape") else None
        unknowns = [] if index or splice else sorted(n for n in expr.names if kinds.get(n) == "Dim")
        inverses = tuple((n, inverse) for n in unknowns if (inverse := expr.solved_for(n)))
        terms.append(Term(expr, splice, index, inverses))
    splices = tuple(i for i, term in enumerate(terms) if term.splice)
    return Pattern(_substitute(text, arguments), tuple(terms), splices)
