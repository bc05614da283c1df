"""``tileops records``."""

import argparse
import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from tileops.bench.results import read_results
from tileops.records.fingerprint import staleness
from tileops.testing.plugin import TIERS
from tileops.testing.project import Project, benchmarked_project, project_of, record_id


def main(argv: Sequence[str]) -> int:
    """List a package's GPU tests and benchmarks that have not run as they are today. It needs no GPU."""
    parser = argparse.ArgumentParser(prog="tileops records", description=main.__doc__)
    parser.add_argument("folder", type=Path, metavar="PACKAGE_FOLDER", help="such as packages/gemm")
    parser.add_argument("--tier", choices=TIERS, default="full", help="this tier and below (default: full)")
    args = parser.parse_args(argv)
    root = args.folder.resolve()
    project = project_of(root / "tests")
    if project is None or project.root != root:
        parser.error(f"{args.folder} has no pyproject.toml of a package with GPU records")
    try:
        items = _collect(project, args.tier)
        stale = list(_stale(project, items))
    except (OSError, ValueError) as error:
        print(f"tileops records: {error}", file=sys.stderr)
        return 2
    print(*stale, f"{project.family}: {len(stale)} stale of {len(items)} GPU tests and benchmarks", sep="\n")
    return 1 if stale else 0


def _collect(project: Project, tier: str) -> list[pytest.Item]:
    items: list[pytest.Item] = []

    class Collector:
        def pytest_collection_finish(self, session: pytest.Session) -> None:
            items.extend(session.items)

    folders = [str(folder) for name in ("tests", "benchmarks") if (folder := project.root / name).is_dir()]
    options = ["--collect-only", "-qq", "-pno:cacheprovider", "-mgpu", f"--tier={tier}"]
    with redirect_stdout(io.StringIO()) as output:
        status = pytest.main([*options, *(folders or [str(project.root)])], [Collector()])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise ValueError(f"pytest cannot collect the tests of {project.root}:\n{output.getvalue()}")
    return items


def _stale(project: Project, items: Sequence[pytest.Item]) -> Iterator[str]:
    """A test needs a current pass on one GPU, and no current failure. Each stored row has to be current."""
    files = {path.name: read_results(path) for path in sorted(project.results.glob("*.json"))}
    for item in items:
        name = record_id(item, project)
        ran = {file: one for file, one in files.items() if name in one.runs}
        if item.get_closest_marker("multi_gpu") and all(
            r.runs[name].outcome == "skipped" for r in ran.values()
        ):
            print(f"Warning: {name} needs several GPUs, and has never run.", file=sys.stderr)
            continue
        reasons = {file: staleness(item, project, one) for file, one in ran.items()}
        faults = [f"{reason} ({file})" for file, reason in reasons.items() if reason]
        excused = None in reasons.values() and "failed" not in reasons.values()
        if not reasons:
            yield f"{name}: it has no run on record"
        elif faults and (benchmarked_project(item.path) or not excused):
            yield f"{name}: {'; '.join(faults)}"
