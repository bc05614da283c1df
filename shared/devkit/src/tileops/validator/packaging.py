"""Rules on a distribution: its entry point, its files, and what its modules import."""

import ast
import re
import sys
from collections.abc import Iterator
from functools import cache
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from typing import NamedTuple

from tileops.manifest.published import distribution_of
from tileops.validator.package import Faults, Package, calls_of

_CORE_LAYERS = {"manifest": 0, "tiles": 0, "core": 1, "backend": 2, "ops": 2, "functional": 2, "cli": 3}
_DEVKIT = ("validator", "testing", "bench", "records", "scaffold")
_COMPILER = ("tilelang", "tvm")


class _Import(NamedTuple):
    where: str
    importer: list[str]
    imported: list[str]
    on_import: bool


def _imports(package: Package) -> Iterator[_Import]:
    for path, tree in package.trees(package.source):
        importer = list(path.relative_to(package.source).with_suffix("").parts)
        functions = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef))
        deferred = {id(node) for function in functions for node in ast.walk(function)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), ".".join(importer[:-1]))
                names = [f"{base}.{alias.name}" for alias in node.names]
            else:
                continue
            for name in names:
                yield _Import(f"{path}:{node.lineno}", importer, name.split("."), id(node) not in deferred)


def entry_point(package: Package) -> Faults:
    has_specs = any(package.source.rglob("spec.yaml")) or any(package.source.rglob("spec/*.yaml"))
    if len(package.entries) > 1 or (has_specs and not package.entries):
        yield package.pyproject, 'a family has exactly one entry in [project.entry-points."tileops.families"]'
    elif package.entries and len(package.spec_paths) != 1:
        yield (
            package.pyproject,
            f"src must hold {package.module_name}, with either spec.yaml or a spec folder",
        )


def namespace(package: Package) -> Faults:
    if (path := package.source / "tileops" / "__init__.py").exists():
        yield path, "tileops is a namespace package, and this file would hide every other part of it"


def typed_marker(package: Package) -> Faults:
    for module in sorted(package.source.glob("tileops/*/__init__.py")):
        if not module.with_name("py.typed").exists():
            yield module.parent, "py.typed is missing"


def import_direction(package: Package) -> Faults:
    family = package.module_name.split(".")
    for where, importer, imported, _ in _imports(package):
        ours, theirs = (
            parts[1] if parts[0] == "tileops" and parts[1:] else "" for parts in (importer, imported)
        )
        if theirs in _DEVKIT and ours not in _DEVKIT:
            yield where, f"run-time code must not import tileops.{theirs}, which is part of the devkit"
        elif ours in _CORE_LAYERS and theirs and _CORE_LAYERS.get(theirs, 4) > _CORE_LAYERS[ours]:
            yield where, f"tileops.{ours} must not import tileops.{theirs}, which is built on it"
        elif importer[: len(family) + 1] == [*family, "kernels"]:
            in_family = imported[: len(family)] == family and imported[len(family) :][:1] != ["kernels"]
            if in_family or theirs in ("ops", "manifest"):
                yield (
                    where,
                    f"a kernel depends on no op and no spec, so it must not import {'.'.join(imported)}",
                )


def lazy_compiler(package: Package) -> Faults:
    for where, _, imported, on_import in _imports(package):
        if on_import and imported[0] in _COMPILER:
            yield where, f"importing {imported[0]} takes seconds; use `from tileops.tiles import T`"


def dependencies(package: Package) -> Faults:
    extras = package.project.get("optional-dependencies", {}).values()
    stated = [package.project.get("name", ""), *package.project.get("dependencies", ()), *sum(extras, [])]  # noqa: RUF017
    declared = {_canonical(re.split(r"[^\w.-]", requirement)[0]) for requirement in stated}
    # A plugin may import the host that loads it, as vLLM does by the group `vllm.general_plugins`.
    declared |= {_canonical(group.partition(".")[0]) for group in package.project.get("entry-points", {})}
    reported = set()
    for where, _, imported, _ in _imports(package):
        own = package.source.joinpath(*imported[: 2 if imported[0] == "tileops" else 1])
        if own.exists() or imported[0] in sys.stdlib_module_names:
            continue
        providers = [_canonical(name) for name in _providers(imported)]
        if declared.isdisjoint(providers) and providers[0] not in reported:
            reported.add(providers[0])
            yield where, f"this imports {providers[0]}, which {package.pyproject} does not declare"


def contracts(package: Package) -> Faults:
    folder = package.root / "tests"
    if package.implemented and not any(calls_of(tree, "contract_tests") for _, tree in package.trees(folder)):
        yield folder, f'no test file has `TestContracts = contract_tests("{package.family}")`'


def _providers(imported: list[str]) -> list[str]:
    if imported[0] == "tileops":
        part = imported[1]
        return [distribution_of("core" if part in _CORE_LAYERS else "devkit" if part in _DEVKIT else part)]
    return ["tilelang"] if imported[0] in _COMPILER else _installed().get(imported[0], imported[:1])


@cache
def _installed() -> dict[str, list[str]]:
    return dict(packages_distributions())


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


RULES = (entry_point, namespace, typed_marker, import_direction, lazy_compiler, dependencies, contracts)
