"""The validator's levels, and the order in which their rules run."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from tileops.manifest import SpecError
from tileops.validator import benchmarks, constructors, naming, packaging, schema, signature
from tileops.validator.package import Faults, Finding, Package

RULES: dict[str, Sequence[Callable[[Package], Faults]]] = {
    "schema": schema.RULES,
    "signature": (*signature.RULES, *constructors.RULES),
    "bench": benchmarks.RULES,
    "interface-names-lint": naming.RULES,
    "package": packaging.RULES,
}
LEVELS = tuple(RULES)
_IMPORTING = ("signature", "interface-names-lint")


def validate(root: str | Path, *, op: str | None = None, levels: Collection[str] = LEVELS) -> list[Finding]:
    """Return the faults of the distribution whose ``pyproject.toml`` is in ``root``.

    Args:
        root: Its folder. The levels that read classes import its family, which must be installed.
        op: Check only this op, as if its status were ``implemented``.
        levels: Some of `LEVELS`.
    """
    if unknown := sorted(set(levels) - set(LEVELS)):
        raise ValueError(f"levels must be among {', '.join(LEVELS)}, got {', '.join(unknown)}")
    return list(dict.fromkeys(_findings(Package(Path(root), op), levels)))


def _findings(package: Package, levels: Collection[str]) -> Iterator[Finding]:
    try:
        specs = package.all_specs
    except SpecError as error:
        yield Finding("schema", "loads", *str(error).split(": ", 1))
        return
    if package.only and package.only not in specs:
        raise LookupError(f"{package.root} has no spec named {package.only}")
    for level in filter(levels.__contains__, LEVELS):
        if level in _IMPORTING:
            if not specs:
                continue
            if fault := _import_fault(package):
                yield Finding("signature", "imports", str(package.folder), fault)
                continue
        for rule in RULES[level]:
            name = rule.__name__.replace("_", "-")
            try:
                yield from (Finding(level, name, str(where), message) for where, message in rule(package))
            except SyntaxError as error:
                yield Finding("package", "parses", f"{error.filename}:{error.lineno}", error.msg)


def _import_fault(package: Package) -> str | None:
    try:
        package.module  # noqa: B018
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == package.module_name:
            return (
                f"{package.module_name} is not installed; run `uv sync`, or `pip install -e {package.root}`"
            )
        return f"importing {package.module_name} fails: {error!r}"
    return None
