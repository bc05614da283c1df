"""``nox -s validate test bench lint``. Arguments after ``--`` go to pytest."""

import os
import re
import sys
import tempfile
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
NO_TESTS = 5  # pytest's exit status
FAMILIES = [name for name, folder in PACKAGES.items() if folder.parent.name == "packages"]


def each(names: list[str]) -> list[nox.param]:
    return [nox.param(name, id=name) for name in names]


def run_tests(session: nox.Session, package: str, *options: str) -> None:
    workers = min(len(os.sched_getaffinity(0)), 14 if package in FAMILIES else 4)
    folder = str(PACKAGES[package] / "tests")
    command = [sys.executable, "-m", "pytest", "-q", f"-n{workers}", "--dist=worksteal", folder, *options]
    # A selection may leave a package with no tests.
    selects = options or "--stale-only" in session.posargs
    session.run(*command, *session.posargs, success_codes=[0, NO_TESTS] if selects else [0])


@nox.session
def lint(session: nox.Session) -> None:
    """Check the style, the types, and that the tables in the docs are current."""
    session.run(sys.executable, "-m", "ruff", "check", ".")
    session.run(sys.executable, "-m", "ruff", "format", "--check", ".")
    sources = [str(folder / "src") for folder in PACKAGES.values()]
    session.run(sys.executable, "-m", "mypy", *sources, "tools", "examples/backend/src", "noxfile.py")
    session.run(sys.executable, "tools/api_changes.py")
    for doc in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")):
        if re.search(r"<!-- tileops table \S+[^>]\.json", doc.read_text()):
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
    run_tests(session, package)


@nox.session
@nox.parametrize("package", each(FAMILIES))
def nightly(session: nox.Session, package: str) -> None:
    """Run the tests that `test` leaves out: more variants and sizes, and builds for the other GPUs."""
    run_tests(session, package, "--tier=nightly", "-m", "nightly")


@nox.session
def tools(session: nox.Session) -> None:
    """Test the scripts in tools/, and the docs' examples."""
    session.run(
        sys.executable, "-m", "pytest", "-q", "-n2", "--dist=worksteal", "tools/tests", *session.posargs
    )


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/."""
    session.run(sys.executable, "tools/build_docs.py")


@nox.session
def install(session: nox.Session) -> None:
    """Try each family by itself, from its wheel; then pip, git URLs, a precompiled folder and a backend."""
    session.run(sys.executable, "tools/check_install.py", *session.posargs)


@nox.session
def newest_torch(session: nox.Session) -> None:
    """Run the tests that need no GPU or compiler on the newest torch, where the lock has an older one."""
    with tempfile.TemporaryDirectory(prefix="tileops-newest-") as folder:
        python, uv = f"{folder}/bin/python", ("tools/uv", "--directory", folder)
        editable = [f"--editable={ROOT / path}" for path in PACKAGES.values()]
        tools = ("hypothesis", "pytest-xdist")
        session.run(*uv, "venv", "-q", "--python", sys.executable, ".", external=True)
        session.run(
            *uv, "pip", "install", "-q", "--python", python, "--no-sources", *editable, *tools, external=True
        )
        session.run(python, "-c", "import torch; print('torch', torch.__version__)", external=True)
        tests = session.posargs or [str(path / "tests") for path in PACKAGES.values()]
        workers = f"-n{len(os.sched_getaffinity(0))}"
        session.run(
            python, "-m", "pytest", "-q", workers, "-m", "not gpu and not nvcc", *tests, external=True
        )


@nox.session
def newest_transformers(session: nox.Session) -> None:
    """Run the tests of tileops-transformers on the newest transformers it admits. The lock has the oldest."""
    package = PACKAGES["transformers"]
    needs = nox.project.load_toml(ROOT / package / "pyproject.toml")["project"]["dependencies"]
    requirement = next(need for need in needs if need.startswith("transformers"))
    with tempfile.TemporaryDirectory(prefix="tileops-newest-") as folder:
        install = "pip", "install", "-q", "--python", sys.executable, "--target", ".", "--compile-bytecode"
        session.run("tools/uv", "--directory", folder, *install, requirement, external=True)
        session.env["PYTHONPATH"] = folder
        session.run(sys.executable, "-c", "import transformers as t; print('transformers', t.__version__)")
        run_tests(session, "transformers", "-m", "not gpu")


@nox.session
def vllm(session: nox.Session) -> None:
    """Install the plugin beside the current vLLM, 9 GB in all, and run its tests. It needs no GPU."""
    with tempfile.TemporaryDirectory(prefix="tileops-vllm-") as folder:
        python, uv = f"{folder}/bin/python", ("tools/uv", "--directory", folder)
        install = *uv, "pip", "install", "-q", "--python", python, "--no-sources"
        editable = [f"--editable={ROOT / path}" for path in PACKAGES.values()]
        session.run(*uv, "venv", "-q", "--python", sys.executable, ".", external=True)
        # With a bound, since the resolver would rather go back to an older vLLM than report a conflict.
        session.run(*install, "vllm>=0.36", "peft", *editable, external=True)
        session.run(python, "-m", "tileops.cli", "setup-compiler", external=True)
        tests = session.posargs or [str(PACKAGES["vllm"] / "tests")]
        session.run(python, "-m", "pytest", "-q", *tests, external=True)


@nox.session
@nox.parametrize("package", each(FAMILIES))
def bench(session: nox.Session, package: str) -> None:
    """Time a family against its peers, and write its result file. Without a GPU, say what is skipped."""
    session.run(sys.executable, "-m", "pytest", "-q", str(PACKAGES[package] / "benchmarks"), *session.posargs)


@nox.session
@nox.parametrize("package", each(FAMILIES))
def records(session: nox.Session, package: str) -> None:
    """List the GPU tests and benchmarks that have not run as they are today. It needs no GPU."""
    session.run(sys.executable, "-m", "tileops.cli", "records", str(PACKAGES[package]), *session.posargs)


@nox.session
def release(session: nox.Session) -> None:
    """``-- FAMILY PART [--dry-run]``: bump, lock, build, check and tag one package. It uploads nothing."""
    session.run(sys.executable, "tools/release.py", *session.posargs)
