"""A digest of a program's traced IR that leaves out how its source is written.

TVM prints the IR as Python. Each variable of that text is replaced by a number, and a name for a pure
expression by that expression. Parameters and local buffers are numbered at their first use, so their order
does not count, nor does one that is never used. The generated CUDA would not do: it has no TMA descriptors.
"""

import ast
import json
import re
from collections import ChainMap, Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tileops.core import Program
from tileops.core.cache import cache_dir, write_atomically
from tileops.records.sources import digest_of

# What the printer calls the operations that read no memory and have no effect.
_PURE = re.compile(
    r"T\.(u?int\d+|b?float\d+|bool|Cast|Select|Div|truncmod|min|max|fabs|infinity|reinterpret"
    r"|bitwise_\w+|shift_\w+|call_pure_extern)"
)
_CUDA_COMMENT = re.compile(r"\s*(//[^\n]*|/\*.*?\*/)", re.DOTALL)


class ProgramDigest(NamedTuple):
    """``parameters`` has the positions of those that the program uses, in the order of their first use."""

    digest: str
    parameters: tuple[int, ...]


@cache
def program_digest(program: Program) -> ProgramDigest:
    """Trace ``program``, unless the cache has the digest for its present sources."""
    path = cache_dir() / "ir" / f"{program.path(0).stem}-{_own_version()}.json"
    with suppress(OSError, ValueError, TypeError):
        digest, parameters = json.loads(path.read_bytes())
        return ProgramDigest(digest, tuple(parameters))
    traced = script_digest(program.script())
    found = traced._replace(digest=digest_of(traced.digest, *program.settings))
    with suppress(OSError):
        write_atomically(path, json.dumps(found).encode())
    return found


@cache
def _own_version() -> str:
    return digest_of(Path(__file__).read_bytes())[:6]


def script_digest(script: str) -> ProgramDigest:
    """Return the digest of a ``T.prim_func`` that was printed with its metadata."""
    *preamble, function = ast.parse(script).body
    assert isinstance(function, ast.FunctionDef)
    metadata = [_without_comments(node) for node in preamble]
    reader = _Reader(function)
    body = reader.block(function.body)
    used = [reader.positions[name] for name in reader.numbers if name in reader.positions]
    return ProgramDigest(digest_of(metadata, body), tuple(used))


def _without_comments(assignment: ast.stmt) -> object:
    """The metadata is JSON, and holds the CUDA that a program brings along."""
    text = next(node.value for node in ast.walk(assignment) if isinstance(node, ast.Constant))
    return [
        _CUDA_COMMENT.sub("", node["data"]).split() if isinstance(node.get("data"), str) else node
        for node in json.loads(str(text))["nodes"]
    ]


class _Reader:
    """Writes statements and expressions without their names."""

    def __init__(self, function: ast.FunctionDef) -> None:
        arguments = function.args.args
        self.positions = {argument.arg: at for at, argument in enumerate(arguments)}
        self.numbers: dict[str, str] = {}
        self._declared: dict[str, ast.expr | None] = {one.arg: one.annotation for one in arguments}
        self._scope: ChainMap[str, str | _Closure] = ChainMap()
        self._count = 0
        self._written_once = _written_once(function)
        self._written: set[str] = set()

    def block(self, statements: list[ast.stmt]) -> str:
        self._scope = self._scope.new_child()
        lines = [line for statement in statements if (line := self._statement(statement))]
        self._scope = self._scope.parents
        return digest_of(*lines)

    def _statement(self, node: ast.stmt) -> str:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call() as value) if _is_declaration(value):
                self._declared[name] = value
                return ""
            case ast.AnnAssign(ast.Name(name), _, ast.expr() as value) if self._is_pure(value):
                names = {one.id for one in ast.walk(value) if isinstance(one, ast.Name)}
                self._scope[name] = _Closure(value, {n: self._scope[n] for n in names if n in self._scope})
                return ""
            case ast.AnnAssign(ast.Name() as target, kind, ast.expr() as value):
                return f"let {self._expression(kind)} {self._expression(value)} {self._bind(target)}"
            case ast.Assign([ast.Name() | ast.Tuple() as target], value):
                return f"let {self._expression(value)} {self._bind(target)}"
            case ast.Assign([ast.Subscript(ast.Name(name))]):
                self._written.add(name)
            case ast.For(target, extent, body, []):
                return self._nested(f"for {self._expression(extent)}", [target], body)
            case ast.With(items, body):
                head = " ".join(self._expression(item.context_expr) for item in items)
                return self._nested(f"with {head}", [i.optional_vars for i in items if i.optional_vars], body)
            case ast.If(test, body, otherwise) | ast.While(test, body, otherwise):
                head = f"{type(node).__name__} {self._expression(test)}"
                return f"{head} {self.block(body)} {self.block(otherwise)}"
        return self._expression(node)

    def _nested(self, head: str, targets: list[ast.expr], body: list[ast.stmt]) -> str:
        self._scope = self._scope.new_child()
        line = f"{head} {[self._bind(target) for target in targets]} {self.block(body)}"
        self._scope = self._scope.parents
        return line

    def _bind(self, target: ast.expr) -> list[str]:
        names = [node.id for node in ast.walk(target) if isinstance(node, ast.Name)]
        for name in names:
            self._scope[name] = self._next_number()
        return [str(self._scope[name]) for name in names]

    def _next_number(self) -> str:
        self._count += 1
        return f"%{self._count}"

    def _expression(self, node: object) -> str:
        if isinstance(node, ast.Name):
            return self._name(node.id)
        if isinstance(node, ast.Dict):
            pairs = zip(map(self._expression, node.keys), map(self._expression, node.values), strict=True)
            return str(sorted(pairs))
        if isinstance(node, ast.AST):
            return digest_of(type(node).__name__, *[self._expression(v) for _, v in ast.iter_fields(node)])
        return str([self._expression(item) for item in node]) if isinstance(node, list) else repr(node)

    def _name(self, name: str) -> str:
        meaning = self._scope.get(name)
        if isinstance(meaning, _Closure):
            if meaning.text is None:
                outer, self._scope = self._scope, ChainMap(meaning.scope)
                meaning.text = self._expression(meaning.value)
                self._scope = outer
            return meaning.text
        if meaning is None and name in self._declared:
            if name not in self.numbers:
                self.numbers[name] = number = self._next_number()
                self.numbers[name] = digest_of(number, self._expression(self._declared[name]))
            return self.numbers[name]
        return str(meaning or name)

    def _is_pure(self, value: ast.expr) -> bool:
        for node in ast.walk(value):
            if isinstance(node, ast.Call) and not _PURE.fullmatch(ast.unparse(node.func)):
                return False
            # A register that `pin` has filled stays as it is.
            if isinstance(node, ast.Subscript):
                buffer = ast.unparse(node.value)
                if buffer not in self._written_once or buffer not in self._written:
                    return False
        return True


class _Closure:
    """A pure expression, which is read where it is first used, with the names that it was written among."""

    def __init__(self, value: ast.expr, scope: "dict[str, str | _Closure]") -> None:
        self.value = value
        self.scope = scope
        self.text: str | None = None


def _is_local(call: ast.Call) -> bool:
    return any(word.arg == "scope" and ast.unparse(word.value) == "'local'" for word in call.keywords)


def _is_declaration(call: ast.Call) -> bool:
    """Shared buffers are left out: their order decides where they lie."""
    name = ast.unparse(call.func)
    return name == "T.match_buffer" or (name == "T.sblock_alloc_buffer" and _is_local(call))


def _written_once(function: ast.FunctionDef) -> set[str]:
    """Return the local buffers that one statement stores to, and that nothing else can reach."""
    local: set[str] = set()
    stores: Counter[str] = Counter()
    reached: set[str] = set()
    for node in ast.walk(function):
        match node:
            case ast.Assign([ast.Name(name)], ast.Call() as value) if _is_local(value):
                local.add(name)
            case ast.Subscript(ast.Name(name), _, ast.Store()):
                stores[name] += 1
            case ast.Attribute(ast.Name(name)):
                reached.add(name)
            case ast.Call(ast.Attribute(_, "address_of" | "access_ptr" | "region"), [first, *_]):
                reached.add(ast.unparse(first.value if isinstance(first, ast.Subscript) else first))
    return {name for name in local - reached if stores[name] == 1}
