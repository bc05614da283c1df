"""Report each change of the public Python API that would break a program written against the released one.

The released API is the snapshot tools/released_api.txt. Its names are looked up by importing them, so an
alias, a re-export or a generated ``__init__`` serves as well as the original. griffe compares the signatures.
"""

import argparse
import dataclasses
import inspect
import pkgutil
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import griffe

from public_api import Entry, entries, parameters, public_names
from workspace import MEMBERS, ROOT

SNAPSHOT = Path("tools/released_api.txt")
_HEADER = "# The released Python API. `python tools/api_changes.py --write PACKAGE` writes it.\n"
_VARIADIC = (griffe.ParameterKind.var_positional, griffe.ParameterKind.var_keyword)


def read(text: str) -> dict[str, Entry]:
    found = [Entry.parse(line) for line in text.splitlines() if line and not line.startswith("#")]
    return {entry.name: entry for entry in found}


def breaks(released: Mapping[str, Entry], names: Collection[str] | None = None) -> Iterator[str]:
    """Yield what has broken among ``names``, or among all of the released API."""
    members: dict[str, dict[str, Entry]] = {}
    for entry in released.values():
        owner, _, member = entry.name.rpartition(".")
        if ":" in owner:
            members.setdefault(owner, {})[member] = entry
    for name, entry in released.items():
        if "." in name.partition(":")[2] or (names is not None and name not in names):
            continue
        faults = list(_changes(name, entry))
        yield from faults
        if faults and " is gone" in faults[0]:
            continue
        inherited: dict[str, Entry] = {}
        for owner in *reversed(entry.bases), name:
            inherited |= members.get(owner, {})
        for member, old in inherited.items():
            # A member that has broken in a base is reported there, and not again for each subclass.
            if old.name == f"{name}.{member}" or not any(_changes(old.name, old)):
                yield from _changes(f"{name}.{member}", old)


def _changes(name: str, old: Entry) -> Iterator[str]:
    try:
        new = parameters(name)
    except (ImportError, AttributeError) as error:
        yield f"{name} is gone ({error})"
        return
    if old.parameters and not new:
        yield f"{name} is no longer a function or a class"
        return
    if new and not old.parameters and "." in name.partition(":")[2]:
        yield f"{name} was an attribute, and is a method"
    elif old.parameters and new != old.parameters:
        yield from _signature_changes(name, _function(old.parameters), _function(new))
    for base in old.bases:
        if not _derives(name, base):
            yield f"{name} is no longer a subclass of {base}"


def _derives(name: str, base: str) -> bool:
    try:
        return issubclass(pkgutil.resolve_name(name), pkgutil.resolve_name(base))
    except (ImportError, AttributeError, TypeError):
        return False


def _function(signature: str) -> griffe.Module:
    return griffe.visit("api", Path("api.py"), f"def function{signature}: ...")


def _signature_changes(name: str, old: griffe.Module, new: griffe.Module) -> Iterator[str]:
    before, after = old["function"].parameters, new["function"].parameters
    # griffe lets a new *args or **kwargs stand for any parameter, which would hide the removal of one.
    for added in [one for one in after if one.kind in _VARIADIC and one.name not in before]:
        del after[added.name]
    _match_renamed_fields(pkgutil.resolve_name(name), before, after)
    for breakage in griffe.find_breaking_changes(old, new):
        parameter = breakage.old_value or breakage.new_value
        fault = f"{name}({parameter.name}): {breakage.kind.value.lower()}"
        if breakage.kind is griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT:
            fault += f" from {breakage.old_value.default} to {breakage.new_value.default}"
        yield fault


def _match_renamed_fields(cls: object, before: griffe.Parameters, after: griffe.Parameters) -> None:
    """Excuse a dataclass's field that lives on as a property, and the field that has taken its place."""
    if not dataclasses.is_dataclass(cls):
        return
    for field in list(before):
        if field.name in after or not isinstance(inspect.getattr_static(cls, field.name, None), property):
            continue
        successors = [one for one in after if one.name not in before and one.default == field.default]
        if successors:
            field.name = successors[0].name
        else:
            del before[field.name]


def _is_of(name: str, package: str) -> bool:
    """Whether a name is of that package, whose folder may no longer hold the name's module."""
    top = name.partition(":")[0].split(".")[1]
    home = next((one for one in MEMBERS.values() if (ROOT / one.folder / "src/tileops" / top).is_dir()), None)
    return home is None or home.name == package


def package_breaks(package: str) -> Iterator[str]:
    released = read((ROOT / SNAPSHOT).read_text("utf-8"))
    return breaks(released, {name for name in released if _is_of(name, package)})


def snapshot(packages: Collection[str]) -> str:
    """Return the snapshot, with the API of ``packages`` as it is in this tree."""
    released = read((ROOT / SNAPSHOT).read_text("utf-8"))
    kept = [one for name, one in released.items() if not any(_is_of(name, package) for package in packages)]
    # Core is always described, since the other packages' classes derive from its own.
    folders = [ROOT / MEMBERS[package].folder / "src" for package in dict.fromkeys(["core", *packages])]
    present = entries(name for folder in folders for name in public_names(folder))
    written = [one for one in present if any(_is_of(one.name, package) for package in packages)]
    return _HEADER + "".join(f"{one}\n" for one in sorted(kept + written, key=lambda one: one.name))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--write",
        nargs="+",
        choices=MEMBERS,
        metavar="PACKAGE",
        help="record these packages' API as released",
    )
    args = parser.parse_args()
    if args.write:
        (ROOT / SNAPSHOT).write_text(snapshot(args.write), "utf-8")
        return 0
    released = read((ROOT / SNAPSHOT).read_text("utf-8"))
    faults = list(breaks(released))
    print(*faults, f"{len(faults)} breaking changes among {len(released)} released names.", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
