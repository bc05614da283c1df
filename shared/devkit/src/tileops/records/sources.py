"""Digests of Python code that leave out comments, docstrings, annotations, local names and order.

They stand in where a dry run sees nothing: in core's way of a call, in an integration, and in a test itself.
"""

import ast
import hashlib
import importlib.util
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_BESIDE_THE_CALL_PATH = {"accuracy.py", "roofline.py", "timer.py"}
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "ctx", "kind"}


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@cache
def call_path_digest() -> str:
    files = _folder("tileops.core").glob("*.py")
    return code_digest(path for path in files if path.name not in _BESIDE_THE_CALL_PATH)


@cache
def package_digest(module: str) -> str:
    return code_digest(_folder(module).rglob("*.py"))


def code_digest(files: Iterable[Path]) -> str:
    """Return the digest of the statements of some modules, whichever of them has each."""
    imports = ast.Import | ast.ImportFrom
    statements = (node for path in files for node in _module(path).body if not isinstance(node, imports))
    return digest_of(*sorted(filter(None, map(_text, statements))))


def definition_digest(path: Path, name: str) -> str:
    """Return the digest of what a module defines as ``name``, and of all that it defines for that.

    What it imports from a module in the same folder counts as its own.
    """
    definitions = _definitions(path)
    reached: set[str] = set()
    pending = [name]
    while pending:
        if (found := pending.pop()) in definitions and found not in reached:
            reached.add(found)
            pending += definitions[found][1]
    return digest_of(*sorted(definitions[found][0] for found in reached))


@cache
def _definitions(path: Path) -> dict[str, tuple[str, set[str]]]:
    """Return the text of each function and constant, and the names in it. A parameter may name a fixture."""
    found: dict[str, tuple[str, set[str]]] = {}
    for node in _module(path).body:
        if isinstance(node, ast.ImportFrom) and (beside := path.with_name(f"{node.module}.py")).exists():
            found |= _definitions(beside)
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = []  # Marks and lists of cases: another case changes none of the others.
            names = [node.name]
        else:
            targets = node.targets if isinstance(node, ast.Assign) else []
            names = [one.id for target in targets for one in ast.walk(target) if isinstance(one, ast.Name)]
        used = {getattr(one, "id", None) or getattr(one, "arg", None) or "" for one in ast.walk(node)}
        found |= dict.fromkeys(names, (_text(node), used))
    return found


def _module(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes())


def _folder(module: str) -> Path:
    found = importlib.util.find_spec(module)
    if found is None or found.origin is None:
        raise ModuleNotFoundError(f"{module} is not installed", name=module)
    return Path(found.origin).parent


def _text(node: object, local: dict[str, str] | None = None) -> str:
    """Write a tree as every version of Python does. ``local`` numbers the variables of a function."""
    match node:
        case list():
            return ",".join(filter(None, (_text(item, local) for item in node)))
        case ast.Expr(ast.Constant(str())) | None:
            return ""
        case ast.JoinedStr(parts):
            return "".join(str(p.value) if isinstance(p, ast.Constant) else _text(p, local) for p in parts)
        case ast.FunctionDef() | ast.Lambda() if local is None:
            bound = (
                one.arg if isinstance(one, ast.arg) else one.id
                for one in ast.walk(node)
                if isinstance(one, ast.arg) or (isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store))
            )
            return _text(node, {name: f"%{at}" for at, name in enumerate(dict.fromkeys(bound))})
        case ast.Name(name) | ast.arg(name):
            return (local or {}).get(name, name)
        case ast.AST():
            fields = ((name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS)
            texts = (f"{name}={text}" for name, value in fields if (text := _text(value, local)))
            return f"{type(node).__name__}({';'.join(texts)})"
    return repr(node)
