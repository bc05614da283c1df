"""What the rules look at, and what they report."""

import ast
import importlib
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from tileops.core import Op
from tileops.manifest import OpSpec, load_specs

Faults = Iterator[tuple[object, str]]
"""What a rule yields: where each fault is, and what is wrong."""


@dataclass(frozen=True)
class Finding:
    """One fault, with the level and the rule that found it."""

    level: str
    rule: str
    where: str
    message: str

    def __str__(self) -> str:
        return f"{self.where}: {self.message} [{self.level}/{self.rule}]"


class Package:
    """The source folder of one distribution.

    Attributes:
        only: The one op to look at, which then counts as implemented; None for all.
    """

    def __init__(self, root: Path, only: str | None = None) -> None:
        self.root = root
        self.only = only
        self.pyproject = root / "pyproject.toml"
        self.project: dict[str, Any] = tomllib.loads(self.pyproject.read_text("utf-8-sig")).get("project", {})
        self.source = root / "src"
        self.entries: dict[str, str] = self.project.get("entry-points", {}).get("tileops.families", {})
        self.family: str = next(iter(self.entries), "")
        self.module_name: str = self.entries.get(self.family, "")
        self.folder = self.source.joinpath(*self.module_name.split("."))

    @property
    def spec_paths(self) -> list[Path]:
        """The family's ``spec.yaml`` and ``spec`` folder, of which there should be one."""
        candidates = (self.folder / "spec.yaml", self.folder / "spec") if self.family else ()
        return [path for path in candidates if path.exists()]

    @cached_property
    def all_specs(self) -> dict[str, OpSpec]:
        return load_specs(self.spec_paths[0]) if self.spec_paths else {}

    @property
    def specs(self) -> list[OpSpec]:
        return [spec for spec in self.all_specs.values() if self.only in (None, spec.name)]

    @property
    def implemented(self) -> list[OpSpec]:
        return [spec for spec in self.specs if self.only or spec.status == "implemented"]

    @cached_property
    def module(self) -> ModuleType:
        return importlib.import_module(self.module_name)

    @property
    def ops(self) -> list[type[Op]]:
        """The classes of the implemented ops, as far as the family exports them."""
        found = (getattr(self.module, spec.name, None) for spec in self.implemented)
        return [op for op in found if isinstance(op, type) and issubclass(op, Op) and hasattr(op, "spec")]

    def trees(self, folder: Path, pattern: str = "*.py") -> Iterator[tuple[Path, ast.Module]]:
        """Parse the files under ``folder``."""
        for path in sorted(folder.rglob(pattern)):
            yield path, ast.parse(path.read_bytes(), str(path))


def calls_of(tree: ast.AST, name: str) -> list[ast.Call]:
    """Return the calls of a function or method of that name."""
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and last_name(node.func) == name]


def last_name(node: ast.AST) -> str | None:
    """Return ``c`` for the expressions ``c`` and ``a.b.c``."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None
