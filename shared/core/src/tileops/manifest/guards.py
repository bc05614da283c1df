"""Putting the checks of `limits` into a translated expression, wherever it could pass a limit.

Expressions run on every checked call, so arithmetic that is known to be on a few sizes gets no check.
"""

import ast
from collections.abc import Callable, Mapping
from typing import Any

from . import limits
from .functions import GLOBALS

_SIZE_BITS = 64  # A wider int can come only from a caller, and grows at most 16-fold unchecked.
_ANY_BITS = limits.MAX_BITS + 1
_GUARDS = ("add", "built", "compared", "multiply", "remainder", "scanned", "start_evaluation")
_GLOBALS = GLOBALS | {f"_{name}": getattr(limits, name) for name in _GUARDS}
# These read no sequence and return none.
_SCALAR_FUNCTIONS = {"_power", "_quotient", "call_abs", "call_ceil_div"}
_SMALL_FUNCTIONS = {"call_is_float", "call_itemsize", "call_len", "call_promote"}


def guarded_function(source: str, kinds: Mapping[str, str]) -> Callable[[Mapping[str, Any]], Any]:
    """Compile the source of an `Expr`. ``kinds`` says what its names are, where that is known."""
    guard = _Guard(kinds)
    body, _ = guard.visit(ast.parse(source, mode="eval").body)
    if guard.is_changed:
        source = ast.unparse(body)
    start = "_start_evaluation() or " if guard.counts_steps else ""
    function: Callable[[Mapping[str, Any]], Any] = eval(f"lambda env: {start}({source})", _GLOBALS)
    return function


class _Guard:
    def __init__(self, kinds: Mapping[str, str]) -> None:
        self.kinds = kinds
        self.is_changed = False
        self.counts_steps = False

    def call(self, name: str, *arguments: ast.expr) -> ast.expr:
        self.is_changed = True
        self.counts_steps |= name != "remainder"
        return ast.Call(ast.Name(f"_{name}"), list(arguments), [])

    def visit(self, tree: ast.expr) -> tuple[ast.expr, int | None]:
        """Return the tree with its checks, and the most bits of its value; None if that may be a sequence."""
        match tree:
            case ast.Constant(int() as value):
                return tree, value.bit_length()
            case ast.Constant(value):
                return tree, None if isinstance(value, str) else 0
            case ast.Name(name):
                return tree, 0 if name.startswith("dtype_") else None
            case ast.Subscript(ast.Name("env"), ast.Constant(str() as name)):
                return tree, _SIZE_BITS if self.kinds.get(name) in ("Dim", "DType", "number") else None
            case ast.BinOp():
                return self.arithmetic(tree)
            case ast.Compare():
                return self.comparison(tree), 1
            case ast.GeneratorExp(_, [loop]):
                steps = sum(
                    isinstance(node, ast.expr) for part in (tree.elt, *loop.ifs) for node in ast.walk(part)
                )
                tree.elt = self.visit(tree.elt)[0]
                loop.ifs = [self.visit(test)[0] for test in loop.ifs]
                loop.iter = self.call("scanned", self.visit(loop.iter)[0], ast.Constant(steps))
                return tree, None
            case ast.Starred(value):
                return ast.Starred(self.call("scanned", self.visit(value)[0])), None

        bits = self.visit_children(tree)
        widest = None if None in bits else max(filter(None, bits), default=0)
        match tree:
            case ast.UnaryOp():
                return tree, _ANY_BITS if widest is None else widest + 1
            case ast.BoolOp() | ast.IfExp():
                return tree, widest
            case ast.Tuple(items) if widest is None and not all(isinstance(i, ast.Constant) for i in items):
                return self.call("built", tree), None
            case ast.Subscript(_, ast.Slice()):
                return self.call("scanned", tree), None
            case ast.Call(ast.Name("_tuple")):
                return self.call("built", tree), None
            case ast.Call(ast.Name(name)) if name in _SMALL_FUNCTIONS:
                return tree, _SIZE_BITS
            case ast.Call(ast.Name(name)) if name in _SCALAR_FUNCTIONS:
                return tree, _ANY_BITS
            case ast.Call(ast.Name(name)) if name != "_axes":
                self.counts_steps = True
        return tree, None

    def visit_children(self, tree: ast.expr) -> list[int | None]:
        bits = []

        def visited(child: Any) -> Any:
            if not isinstance(child, ast.expr):
                return child
            child, width = self.visit(child)
            bits.append(width)
            return child

        for field, value in ast.iter_fields(tree):
            setattr(tree, field, list(map(visited, value)) if isinstance(value, list) else visited(value))
        return bits

    def arithmetic(self, tree: ast.BinOp) -> tuple[ast.expr, int | None]:
        left, right = self.visit_children(tree)
        if left is not None and right is not None:
            if not isinstance(tree.op, ast.Mult):
                return tree, max(left, right) + 1
            if left + right <= limits.MAX_BITS:
                return tree, left + right
            return self.call("multiply", tree.left, tree.right), _ANY_BITS
        match tree.op:
            case ast.Mult():
                return self.call("multiply", tree.left, tree.right), None
            case ast.Add() if left is None and right is None:
                return self.call("add", tree.left, tree.right), None
            case ast.Mod() if left is None:
                return self.call("remainder", tree.left, tree.right), _ANY_BITS
        return tree, _ANY_BITS  # Python refuses a sequence in any other case.

    def comparison(self, tree: ast.Compare) -> ast.expr:
        bits = self.visit_children(tree)
        for at, (test, right) in enumerate(zip(tree.ops, tree.comparators, strict=True)):
            # A comparison reads no more than its right side holds, and no item of it if the left is a number.
            reads_items = bits[at] is None or isinstance(test, ast.In | ast.NotIn)
            if reads_items and bits[at + 1] is None and not isinstance(right, ast.Constant | ast.Tuple):
                tree.comparators[at] = self.call("compared", right)
        return tree
