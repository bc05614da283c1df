"""The expression language: a subset of Python's syntax, translated once into a function of the indices.

The author's text is never evaluated. ``_Translator`` writes new source from the nodes that it knows
and refuses every other, so the result can reach nothing but its environment and ``functions.GLOBALS``.
``guards`` then adds the checks that bound its memory and time.
"""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .document import Node
from .errors import SpecError, hint
from .functions import DTYPES, FILLS, FUNCTIONS
from .guards import guarded_function
from .limits import charge_load

MAX_CHARS = 1000
MAX_EXPANDED_CHARS = 20_000  # once named values are substituted
MAX_NESTING = 40
STEPS_TO_COMPILE = 16  # for each character

# The key under which an environment holds the inputs, for present().
PASSED = "?"

CONSTANTS = {"true": "True", "false": "False", "null": "None"} | {name: f"dtype_{name}" for name in DTYPES}

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%",
    ast.USub: "-", ast.UAdd: "+", ast.Not: "not", ast.And: "and", ast.Or: "or",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
    ast.In: "in", ast.NotIn: "not in", ast.Is: "is", ast.IsNot: "is not",
}  # fmt: skip
_LOOKUP = re.compile(r"env\['(\w+)'\]")
_NAME_ALONE = re.compile(rf"(?:_axes\()?{_LOOKUP.pattern}\)?")


@dataclass(frozen=True)
class Expr:
    """A checked expression. Call it with a mapping of params and indices.

    ``kinds`` says what its names are, as a `Scope` does. ``source`` is without the checks of the limits.
    """

    text: str
    source: str = field(repr=False)
    kinds: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    names: frozenset[str] = field(init=False, repr=False, compare=False)
    _function: Callable[[Mapping[str, Any]], Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        charge_load(len(self.source) * STEPS_TO_COMPILE)
        object.__setattr__(self, "names", frozenset(_LOOKUP.findall(self.source)))
        object.__setattr__(self, "_function", guarded_function(self.source, self.kinds))

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.text, self.source, self.kinds)

    def __str__(self) -> str:
        return self.text

    @property
    def name(self) -> str | None:
        """The param or index that the expression consists of, if that is all it is."""
        match = _NAME_ALONE.fullmatch(self.source)
        return match[1] if match else None

    @property
    def tests_presence(self) -> bool:
        return f"env[{PASSED!r}]" in self.source

    def __call__(self, env: Mapping[str, Any]) -> Any:
        try:
            return self._function(env)
        except KeyError as error:
            raise ValueError(f"`{self.text}` needs {error.args[0]}, which this call does not give") from None
        except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
            raise ValueError(f"`{self.text}` fails{self.given(env)}: {error}") from None

    def given(self, env: Mapping[str, Any]) -> str:
        """The values that the expression reads, as the tail of a message."""
        values = ", ".join(f"{name} = {env[name]!r:.80}" for name in sorted(self.names) if name in env)
        return f" with {values}" if values else ""

    def solved_for(self, name: str) -> Expr | None:
        """Invert a size such as ``2 * N + 1``: give ``name`` from the size, held under ``_size``."""
        lookup = f"env[{name!r}]"
        if self.source.count(lookup) != 1:
            return None
        tree, result = ast.parse(self.source, mode="eval").body, "env['_size']"
        while isinstance(tree, ast.BinOp):
            on_left = lookup in ast.unparse(tree.left)
            other = f"({ast.unparse(tree.right if on_left else tree.left)})"
            if isinstance(tree.op, ast.Add):
                result = f"({result} - {other})"
            elif isinstance(tree.op, ast.Sub):
                result = f"({result} + {other})" if on_left else f"({other} - {result})"
            elif isinstance(tree.op, ast.Mult):
                result = f"_quotient({result}, {other})"
            else:
                return None
            tree = tree.left if on_left else tree.right
        return (
            Expr(self.text, result, {**self.kinds, "_size": "Dim"}) if ast.unparse(tree) == lookup else None
        )


# What each name means: "param", "number" for a param that is never text or a sequence, "input", "output",
# the kind of an index, or an expression to substitute.
Scope = Mapping[str, str | Expr]


def parse_tree(node: Node) -> tuple[str, ast.expr]:
    """Return the text of an expression and its syntax tree. An unquoted ``[M, N]`` counts as text."""
    if isinstance(node.value, list):
        text = f"[{', '.join(item.text() for item in node.items())}]"
    else:
        text = " ".join(node.text().split())
    if len(text) > MAX_CHARS:
        raise node.error(f"an expression is longer than the limit of {MAX_CHARS} characters")
    try:
        return text, ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else "it is nested too deeply"
        raise node.error(f"`{text}` is not an expression: {reason}") from None


def translate(
    tree: ast.expr, node: Node, scope: Scope, text: str = "", *, fills: bool = False, spliced: bool = False
) -> Expr:
    """Check ``tree``, a part of the expression at ``node``, against the language and ``scope``."""
    source = _Translator(node, scope, fills).visit(tree, frozenset(), 0)
    if spliced:
        source = f"_axes({source})"
    kinds = {name: kind for name in _LOOKUP.findall(source) if isinstance(kind := scope.get(name), str)}
    try:
        return Expr(text or ast.unparse(tree), source, kinds)
    except (SyntaxError, RecursionError, MemoryError):
        raise node.error("an expression is nested too deeply once named values are substituted") from None


def parse_expr(node: Node, scope: Scope, *, fills: bool = False) -> Expr:
    text, tree = parse_tree(node)
    return translate(tree, node, scope, text, fills=fills)


@dataclass(frozen=True)
class _Translator:
    node: Node
    scope: Scope
    fills: bool

    def refuse(self, tree: ast.AST) -> SpecError:
        return self.node.error(f"`{ast.unparse(tree)}` is not in the expression language")

    def visit(self, tree: ast.expr, local: frozenset[str], depth: int) -> str:
        if depth > MAX_NESTING:
            raise self.node.error(f"an expression is nested deeper than the limit of {MAX_NESTING} levels")
        source = self.source(tree, local, depth + 1)
        if len(source) > MAX_EXPANDED_CHARS:
            raise self.node.error(f"an expression expands past the limit of {MAX_EXPANDED_CHARS} characters")
        return source

    def source(self, tree: ast.expr, local: frozenset[str], depth: int) -> str:
        def sub(child: ast.expr | None) -> str:
            return "" if child is None else self.visit(child, local, depth)

        def symbol(operator: ast.AST) -> str:
            if type(operator) not in _OPERATORS:
                raise self.refuse(tree)
            return _OPERATORS[type(operator)]

        match tree:
            case ast.Constant(float() as value) if not math.isfinite(value):
                raise self.refuse(tree)
            case ast.Constant(str() as value) if re.fullmatch(r"[\w.+ -]*", value):
                return repr(value)
            case ast.Constant(None | int() | float() as value):
                return repr(value)
            case ast.Name(name):
                return f"local_{name}" if name in local else self.lookup(name)
            case ast.List(items) | ast.Tuple(items):
                parts = [f"*{sub(i.value)}" if isinstance(i, ast.Starred) else sub(i) for i in items]
                return f"({''.join(f'{part}, ' for part in parts)})"
            case ast.BinOp(left, ast.Pow(), right):
                return f"_power({sub(left)}, {sub(right)})"
            case ast.BinOp(ast.List() | ast.Tuple() as sequence, ast.Mult(), times):
                return f"_repeat({sub(sequence)}, {sub(times)})"
            case ast.BinOp(times, ast.Mult(), ast.List() | ast.Tuple() as sequence):
                return f"_repeat({sub(sequence)}, {sub(times)})"
            case ast.BinOp(left, operator, right):
                return f"({sub(left)} {symbol(operator)} {sub(right)})"
            case ast.UnaryOp(unary, operand):
                return f"({symbol(unary)} {sub(operand)})"
            case ast.BoolOp(logical, operands):
                return f"({f' {symbol(logical)} '.join(map(sub, operands))})"
            case ast.Compare(left, tests, operands):
                parts = [f"{symbol(t)} {sub(operand)}" for t, operand in zip(tests, operands, strict=True)]
                if any(part.startswith("is ") and not part.endswith(" None") for part in parts):
                    raise self.node.error(f"`{ast.unparse(tree)}`: `is` compares only with None; use ==")
                return f"({sub(left)} {' '.join(parts)})"
            case ast.IfExp(test, then, otherwise):
                return f"({sub(then)} if {sub(test)} else {sub(otherwise)})"
            case ast.Subscript(sequence, ast.Slice(start, stop, step)):
                return f"{sub(sequence)}[{sub(start)}:{sub(stop)}:{sub(step)}]"
            case ast.Subscript(sequence, position):
                return f"{sub(sequence)}[{sub(position)}]"
            case ast.GeneratorExp(item, [loop]) | ast.ListComp(item, [loop]):
                if not isinstance(loop.target, ast.Name) or loop.is_async:
                    raise self.refuse(tree)
                inner = local | {loop.target.id}
                filters = "".join(f" if {self.visit(test, inner, depth)}" for test in loop.ifs)
                body = self.visit(item, inner, depth)
                return f"_tuple({body} for local_{loop.target.id} in {sub(loop.iter)}{filters})"
            case ast.Call(ast.Name("present"), [ast.Name(name)], []):
                if self.scope.get(name) == "input":
                    return f"(env[{PASSED!r}].get({name!r}) is not None)"
                if self.scope.get(name) in ("param", "number"):
                    return f"(env[{name!r}] is not None)"
                valid = [n for n, kind in self.scope.items() if kind in ("input", "param", "number")]
                raise self.node.error(f"present() takes an input or a param, not '{name}'{hint(name, valid)}")
            case ast.Call(ast.Name(name), arguments, []) if name != "present":
                self.check_call(name, len(arguments))
                return f"call_{name}({', '.join(map(sub, arguments))})"
        raise self.refuse(tree)

    def lookup(self, name: str) -> str:
        meaning = self.scope.get(name)
        if isinstance(meaning, Expr):
            return meaning.source
        if meaning in ("input", "output"):
            raise self.node.error(f"'{name}' is a tensor; an expression can use its indices, or present()")
        if meaning is not None:
            return f"env[{name!r}]"
        if name in CONSTANTS:
            return CONSTANTS[name]
        valid = [n for n, kind in self.scope.items() if kind not in ("input", "output")]
        advice = hint(name, [*valid, *CONSTANTS]) or hint(name, valid)
        raise self.node.error(f"unknown name '{name}' in {self.node.key}{advice}")

    def check_call(self, name: str, count: int) -> None:
        functions = FUNCTIONS | FILLS if self.fills else FUNCTIONS
        if name in FILLS and not self.fills:
            raise self.node.error(f"{name}() can be used only under 'values'")
        if name not in functions:
            raise self.node.error(f"unknown function '{name}'{hint(name, [*functions, 'present'])}")
        _, least, most = functions[name]
        if not least <= count <= most:
            wanted = least if least == most else f"{least} to {most}"
            raise self.node.error(f"{name}() takes {wanted} argument(s), got {count}")
