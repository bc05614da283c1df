"""The packages of this workspace, and the programs that the scripts here run on them."""

import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

ROOT = Path(__file__).resolve().parent.parent
UV = ROOT / "tools/uv"


@dataclass(frozen=True)
class Member:
    """One package. ``name`` is its module's without ``tileops.``, and ``folder`` is from `ROOT`."""

    name: str
    folder: Path
    version: Version
    requirements: tuple[Requirement, ...]
    groups: dict[str, dict[str, str]]

    @property
    def distribution(self) -> str:
        return f"tileops-{self.name.replace('_', '-')}"

    @property
    def module(self) -> str:
        return f"tileops.{self.name}"

    @property
    def is_family(self) -> bool:
        """Whether it has specs, which core, the devkit and an integration have not."""
        return "tileops.families" in self.groups

    @property
    def siblings(self) -> dict[str, Requirement]:
        """What it asks of other members, by their names."""
        ours = [one for one in self.requirements if one.name.startswith("tileops-")]
        named = {one.name.removeprefix("tileops-").replace("-", "_"): one for one in ours}
        return {name: one for name, one in named.items() if name in MEMBERS}

    def result_files(self) -> list[Path]:
        return sorted((ROOT / self.folder).glob("benchmarks/results/*.json"))

    def tag(self, version: Version | str) -> str:
        return f"{self.distribution}-v{version}"

    def released(self) -> list[Version]:
        """The versions that have a tag in this branch's history, the oldest first."""
        versions = []
        for tag in git("tag", "--merged", "HEAD", "--list", self.tag("*")).split():
            try:
                versions.append(Version(tag.removeprefix(self.tag(""))))
            except InvalidVersion:
                continue
        return sorted(versions)


def _read(path: Path) -> Member:
    project = tomllib.loads(path.read_text("utf-8"))["project"]
    requirements = tuple(map(Requirement, project["dependencies"]))
    folder, groups = path.parent.relative_to(ROOT), project.get("entry-points", {})
    return Member(folder.name, folder, Version(project["version"]), requirements, groups)


MEMBERS = {
    path.parent.name: _read(path)
    for parent in ("shared", "packages")
    for path in sorted(ROOT.glob(f"{parent}/*/pyproject.toml"))
}
EXAMPLES = [_read(path) for path in sorted(ROOT.glob("examples/*/pyproject.toml"))]
PACKAGES = {name: member for name, member in MEMBERS.items() if member.folder.parent.name == "packages"}


def with_siblings(name: str) -> list[str]:
    """Return the member and all those that it needs."""
    return sorted({name, *(found for other in MEMBERS[name].siblings for found in with_siblings(other))})


def pages() -> list[Path]:
    """Return the written pages of the manual, from `ROOT`."""
    docs = sorted(path.relative_to(ROOT) for path in ROOT.glob("docs/*.md"))
    return [Path("README.md"), *docs, *(package.folder / "README.md" for package in PACKAGES.values())]


def output(*command: object, cwd: Path = ROOT) -> str:
    """Return what a command prints. Raises `RuntimeError` with its complaint if it fails."""
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"`{' '.join(words)}` fails:\n{(done.stdout + done.stderr).strip()}")
    return done.stdout.strip()


def git(*arguments: object, cwd: Path = ROOT) -> str:
    return output("git", *arguments, cwd=cwd)


def check_out(revision: str, folder: Path) -> Path:
    """Make ``folder`` a clone of this repository at ``revision``."""
    git("clone", "-q", "--no-checkout", ROOT, folder)
    git("checkout", "-q", "--detach", git("rev-parse", f"{revision}^{{commit}}"), cwd=folder)
    return folder
