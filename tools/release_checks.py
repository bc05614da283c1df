"""Each reason to refuse the release of a package."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from api_changes import package_breaks
from spec_changes import breaks
from tileops.manifest import SpecError, family_specs, load_specs
from workspace import EXAMPLES, MEMBERS, PACKAGES, ROOT, Member, check_out, git

_STALE_SHOWN = 5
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


def answers_for(member: Member) -> list[Member]:
    """Return the packages whose kernels a release of ``member`` ships. Every family's run through core."""
    return [package for package in PACKAGES.values() if member.name in ("core", package.name)]


def _gpu_passes(member: Member) -> Iterator[str]:
    for package in answers_for(member):
        if fault := _lack_of_a_pass(package):
            sessions = " ".join(f"'{name}({package.name})'" for name in ("test", "nightly", "bench"))
            advice = f"on a GPU, run `nox -s {sessions} -- --stale-only` and commit the results"
            yield f"{package.name}: {fault}\n  {advice}"


def _lack_of_a_pass(package: Member) -> str | None:
    if not package.result_files():
        return "no GPU pass is on record"
    command = [sys.executable, "-m", "tileops.cli", "records", "--tier=nightly", str(package.folder)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode == 1 and done.stdout:
        *stale, summary = done.stdout.splitlines()
        return "\n  ".join([f"{summary.partition(': ')[2]}, such as", *stale[:_STALE_SHOWN]])
    if done.returncode:
        return done.stderr.strip()
    print(done.stderr, end="", file=sys.stderr)  # Its warnings.
    return None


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
