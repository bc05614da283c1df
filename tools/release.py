"""Bump one package, update the lock, build and check its wheel and sdist, commit and tag. No upload."""

import argparse
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from packaging.version import Version

from api_changes import SNAPSHOT, snapshot
from environment import Environment
from index_packages import index
from release_checks import answers_for, refusals
from tileops.manifest.published import INDEX
from workspace import MEMBERS, ROOT, UV, Member, check_out, git, output, with_siblings


def bumped(version: Version, part: str) -> Version:
    major, minor, patch = version.major, version.minor, version.micro
    numbers = {"major": (major + 1, 0, 0), "minor": (major, minor + 1, 0), "patch": (major, minor, patch + 1)}
    return Version(".".join(map(str, numbers[part])))


def prepare(member: Member, version: Version, clone: Path) -> list[str]:
    """Make the release's changes in a clone, and return the files that have changed."""
    output(UV, "version", "--directory", clone, "--package", member.distribution, "--no-sync", version)
    changelog = clone / member.folder / "CHANGELOG.md"
    if changelog.exists():
        text, found = re.subn(r"(?m)^## Unreleased$", f"## {version}", changelog.read_text("utf-8"), count=1)
        changelog.write_text(text, "utf-8")
        if not found:
            print(f"Warning: {member.folder}/CHANGELOG.md has no `## Unreleased` for {version}.")
    if member.name == "core":
        (clone / member.folder / "src/tileops/manifest" / INDEX.name).write_text(index())
    (clone / SNAPSHOT).write_text(snapshot([member.name]), "utf-8")
    return git("diff", "--name-only", cwd=clone).splitlines()


def build(member: Member, clone: Path, folder: Path) -> tuple[Path, Path]:
    """Return the sdist, and the wheel that is built from it. Each must hold the sources, and no others."""
    output(UV, "build", "--directory", clone, "--package", member.distribution, "--no-sources", "-o", folder)
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    sources = set(git("ls-files", cwd=clone / member.folder / "src").splitlines())
    with tarfile.open(sdist) as tar, zipfile.ZipFile(wheel) as archive:
        contents = {
            sdist: {one.name.partition("/src/")[2] for one in tar if one.isfile()} - {""},
            wheel: {name for name in archive.namelist() if not re.search(r"\.dist-info/|/$", name)},
        }
    for path, names in contents.items():
        if different := sources ^ names:
            raise RuntimeError(f"{path.name} and src differ in {', '.join(sorted(different))}")
    return sdist, wheel


def try_out(member: Member, wheel: Path, clone: Path, folder: Path) -> str:
    """Use the wheel beside the oldest release of each sibling that the ranges admit, and name them."""
    needed, sources, names = with_siblings(member.name), [], []
    for sibling in (MEMBERS[name] for name in needed if name != member.name):
        ranges = [MEMBERS[name].siblings.get(sibling.name) for name in needed]
        released = sibling.released()
        admitted = [old for old in released if all(old in one.specifier for one in ranges if one)]
        if released and not admitted:
            raise RuntimeError(f"no release of {sibling.distribution} fits the range; release it first")
        tree = check_out(sibling.tag(admitted[0]), folder / sibling.name) if admitted else clone
        sources.append(tree / sibling.folder)
        names.append(f"{sibling.name} {admitted[0]}" if admitted else f"{sibling.name} as it is here")
    beside = f"beside {', '.join(names)}" if names else "alone"
    environment = Environment(folder)
    try:
        environment.install(wheel, *sources)
        environment.use(member.name)
    except subprocess.CalledProcessError:
        advice = "; if it needs a newer one, release that and raise the range" if names else ""
        raise RuntimeError(f"the wheel does not work {beside}{advice}") from None
    return beside


def release(member: Member, version: Version, dry_run: bool, folder: Path) -> None:
    """All that can fail happens in a clone, so that a failure leaves the checkout as it was."""
    if not dry_run:
        git("var", "GIT_COMMITTER_IDENT")
    clone = check_out("HEAD", folder / "clone")
    changed = prepare(member, version, clone)
    sdist, wheel = build(member, clone, folder / "dist")
    print(f"{wheel.name} works {try_out(member, wheel, clone, folder)}.")
    for package in answers_for(member):  # The nightly tests that need a GPU are on record.
        output(
            sys.executable, "-m", "nox", "-s", f"nightly({package.name})", "--", "-m", "nightly and not gpu"
        )
        print(f"The nightly tests of {package.name} pass.")
    tag, subject = member.tag(version), f"Release {member.distribution} {version}"
    if dry_run:
        print(f"Dry run. A release would change {', '.join(changed)}, and tag {tag}.")
        return
    for path in changed:
        shutil.copy(clone / path, ROOT / path)
    try:
        git("commit", "-qm", subject, "--", *changed)
    except RuntimeError:
        git("checkout", "HEAD", "--", *changed)
        raise
    git("tag", "-am", subject, tag)
    (ROOT / "dist").mkdir(exist_ok=True)
    for built in sdist, wheel:
        shutil.copy(built, ROOT / "dist")
    print(f"Tagged {tag}. dist/ has {sdist.name} and {wheel.name}; nothing is pushed or uploaded.")


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s release --", description=__doc__)
    parser.add_argument("family", choices=MEMBERS, metavar="FAMILY", help=f"one of {', '.join(MEMBERS)}")
    parser.add_argument("part", choices=("major", "minor", "patch"))
    parser.add_argument("--dry-run", action="store_true", help="do every check and build, and change nothing")
    args = parser.parse_args()
    member = MEMBERS[args.family]
    version = bumped(member.version, args.part)
    try:
        if not (reasons := refusals(member, version)):
            with tempfile.TemporaryDirectory(prefix="tileops-release-") as folder:
                release(member, version, args.dry_run, Path(folder))
            return 0
    except (RuntimeError, ValueError, subprocess.CalledProcessError) as error:
        reasons = [str(error)]
    print(f"{member.distribution} {version} is not released:", *reasons, sep="\n- ", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
