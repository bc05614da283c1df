"""Each reason to refuse the release of a package."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

import records
from api_changes import package_breaks
from spec_changes import breaks
from tileops.manifest import SpecError, family_specs, load_specs
from workspace import EXAMPLES, MEMBERS, PACKAGES, Member, check_out, git, output

_TILES = "shared/core/src/tileops/tiles"


def refusals(member: Member, version: Version) -> list[str]:
    if changed := git("status", "--porcelain"):
        return [f"the tree is dirty; commit or remove these:\n{changed}"]
    return [
        *_tag(member, version),
        *_ranges(member, version),
        *_tiles(member),
        *_gpu_passes(member),
        *_specs(member),
        *package_breaks(member.name),
    ]


def _tag(member: Member, version: Version) -> Iterator[str]:
    if git("tag", "--list", member.tag(version)):
        yield f"the tag {member.tag(version)} is there already"
    elif (released := member.released()) and released[-1] > version:
        yield f"{version} would come before {member.tag(released[-1])}"


def _ranges(member: Member, version: Version) -> Iterator[str]:
    if member.name != "core" and "core" not in member.siblings:
        yield f"{member.distribution} must depend on tileops-core"
    for name, requirement in member.siblings.items():
        if MEMBERS[name].version not in requirement.specifier:
            yield f"{member.distribution} asks for {requirement}, and {name} is at {MEMBERS[name].version}"
    for other in *MEMBERS.values(), *EXAMPLES:
        if member.name in other.siblings and version not in other.siblings[member.name].specifier:
            yield f"{other.folder} asks for {other.siblings[member.name]}, which leaves out {version}"


def _tiles(member: Member) -> Iterator[str]:
    """Kernels are traced from the tiles of the installed core, and have passed only with those here."""
    core, needed = MEMBERS["core"], member.siblings.get("core")
    if member.name in PACKAGES and needed:
        oldest = next((core.tag(old) for old in core.released() if old in needed.specifier), None)
        if oldest and _tiles_differ(oldest):
            yield f"{needed} admits {oldest}, which has other tiles; release core, and raise the range"


def _tiles_differ(tag: str) -> bool:
    return bool(git("diff", "--name-only", tag, "HEAD", "--", _TILES))


def _gpu_passes(member: Member) -> Iterator[str]:
    shipped = [member] if member.name in PACKAGES else []
    if member.name == "core":  # Every family's kernels are made from its tiles.
        released = member.released()
        if not released or _tiles_differ(member.tag(released[-1])):
            shipped = list(PACKAGES.values())
    for package in shipped:
        if fault := _lack_of_a_pass(package):
            command = f"nox -s 'test({package.name})' 'bench({package.name})'"
            yield f"{package.name}: {fault}; on a GPU, run `{command}` and commit the results"


def _lack_of_a_pass(package: Member) -> str | None:
    stored = records.stored(package)
    current = [one for one in stored if records.is_current(package, one)]
    if stored and not current:
        return "the kernels have changed since their last recorded GPU run"
    tallies = {one.card: one.gpu_tests for one in current if one.gpu_tests}
    if not tallies:
        return "no GPU pass is on record"
    for card, tally in tallies.items():
        if tally["failed"]:
            return f"{tally['failed']} of the GPU tests failed on {card}"
    ran, rows = max(tally["passed"] for tally in tallies.values()), max(len(one.rows) for one in current)
    if ran < (count := _gpu_items(package.folder / "tests")):
        return f"the record has passes for {ran} of the {count} GPU tests"
    if rows < (count := _gpu_items(package.folder / "benchmarks")):
        return f"the record has {rows} rows for {count} benchmark cases"
    return None


def _gpu_items(folder: Path) -> int:
    listing = output(sys.executable, "-m", "pytest", "-q", "--co", "-pno:cacheprovider", "-mgpu", folder)
    return sum("::" in line for line in listing.splitlines())


def _specs(member: Member) -> Iterator[str]:
    if not (member.is_family and (released := member.released())):
        return
    tag = member.tag(released[-1])
    with tempfile.TemporaryDirectory(prefix="tileops-release-") as folder:
        source = check_out(tag, Path(folder)) / member.folder / "src/tileops" / member.name
        try:
            before = load_specs(source / "spec" if (source / "spec").is_dir() else source / "spec.yaml")
        except SpecError as error:
            yield f"core cannot read the specs of {tag}: {error}"
            return
    yield from (f"since {tag}, {fault}" for fault in breaks(before, family_specs(member.module)))
