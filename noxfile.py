"""``nox -s validate test bench lint``. Arguments after ``--`` go to pytest."""

import os
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "validate", "test"]

ROOT = Path(__file__).parent
PACKAGES = {
    path.parent.name: path.parent.relative_to(ROOT)
    for parent in ("shared", "packages")
    for path in sorted(ROOT.glob(f"{parent}/*/pyproject.toml"))
}
FAMILIES = [name for name, folder in PACKAGES.items() if folder.parent.name == "packages"]


def each(names: list[str]) -> list[nox.param]:
    return [nox.param(name, id=name) for name in names]


@nox.session
def lint(session: nox.Session) -> None:
    """Check the style, the types, and that the tables in the docs are current."""
    session.run(sys.executable, "-m", "ruff", "check", ".")
    session.run(sys.executable, "-m", "ruff", "format", "--check", ".")
    sources = [str(folder / "src") for folder in PACKAGES.values()]
    session.run(sys.executable, "-m", "mypy", *sources, "tools", "noxfile.py")
    for doc in (ROOT / "README.md", *ROOT.glob("packages/*/README.md")):
        if "<!-- tileops table" in doc.read_text():
            session.run(sys.executable, "-m", "tileops.cli", "table", "--check", str(doc))


@nox.session
@nox.parametrize("package", each(list(PACKAGES)))
def validate(session: nox.Session, package: str) -> None:
    """Hold a package's code to its specs."""
    session.run(sys.executable, "tools/validate_manifest.py", str(PACKAGES[package]))


@nox.session
@nox.parametrize("package", each(list(PACKAGES)))
def test(session: nox.Session, package: str) -> None:
    """Run a package's tests, and count those that this machine has to skip."""
    workers = min(len(os.sched_getaffinity(0)), 14 if package in FAMILIES else 4)
    folder = str(PACKAGES[package] / "tests")
    session.run(
        sys.executable, "-m", "pytest", "-q", f"-n{workers}", "--dist=worksteal", folder, *session.posargs
    )


@nox.session
@nox.parametrize("package", each(FAMILIES))
def bench(session: nox.Session, package: str) -> None:
    """Time a family against its peers, and write its result file. Without a GPU, say what is skipped."""
    session.run(sys.executable, "-m", "pytest", "-q", str(PACKAGES[package] / "benchmarks"), *session.posargs)
