"""The pytest plugin that keeps each run of a GPU test or benchmark in its package's result file.

pytest loads this wherever the devkit is installed, so it imports torch only once a test needs it. A run
travels on its test's report, which is how it reaches the controller under xdist.
"""

import platform
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import astuple
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest

from tileops.bench.results import Results, Row, Run, forget_runs, read_results, write_results
from tileops.testing import host
from tileops.testing.project import Project, benchmarked_project, project_of, record_id

ROWS = pytest.StashKey[list[Row]]()
"""What a benchmark has measured."""

_CALLS = pytest.StashKey[set[str]]()
_OUTCOME = pytest.StashKey[str]()
_CURRENT = pytest.StashKey[bool]()
_SECONDS_BETWEEN_WRITES = 5


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tileops")
    group.addoption(
        "--stale-only",
        action="store_true",
        help="run only the GPU tests and benchmarks that have no current pass in this GPU's result file",
    )
    group.addoption(
        "--survey",
        action="store_true",
        help="run the benchmarks marked survey, and nothing else; their results go in a subfolder, survey",
    )
    group.addoption(
        "--bench-results",
        metavar="DIR",
        type=Path,
        help="write results to DIR/<family>/<gpu>.json, not to the family's benchmarks/results",
    )


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Keeper())


def result_file(config: pytest.Config, folder: Path) -> Path:
    """Return this GPU's file in a folder of results. Surveys have their own, which no record depends on."""
    return host.result_file(folder / "survey" if config.getoption("--survey") else folder)


def destination(config: pytest.Config, project: Project) -> Path | None:
    """Return the result file that this run writes, if it writes one."""
    if chosen := config.getoption("--bench-results"):
        return result_file(config, config.invocation_params.dir / chosen / project.family)
    return None if config.getoption("--bench-compare") else result_file(config, project.results)


def _recorded_in(item: pytest.Item) -> Project | None:
    return project_of(item.path) if item.get_closest_marker("gpu") and host.card() else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    is_first = getattr(config, "workerinput", {}).get("workerid", "gw0") == "gw0"
    if is_first and not config.getoption("collectonly") and not any("::" in word for word in config.args):
        _forget_removed(config, items)
    if config.getoption("--stale-only"):
        config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker("gpu")])
        items[:] = [item for item in items if item.get_closest_marker("gpu")]


def _forget_removed(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Drop the runs of tests whose file is gone, or has been collected without them."""
    collected: dict[Project, set[str]] = defaultdict(set)
    for item in items:
        if project := _recorded_in(item):
            collected[project].add(record_id(item, project))
    for project, names in collected.items():
        if (path := destination(config, project)) and path.exists() and not config.getoption("lf", False):
            files = {name.partition("::")[0] for name in names}
            homes = {name: name.partition("::")[0] for name in read_results(path).runs.keys() - names}
            forget_runs(path, {n for n, f in homes.items() if f in files or not (project.root / f).exists()})


def is_skipped_as_current(item: pytest.Item) -> bool:
    """Return whether ``--stale-only`` leaves the item out."""
    if not item.config.getoption("--stale-only") or (project := _recorded_in(item)) is None:
        return False
    if _CURRENT not in item.stash:
        from tileops.records.fingerprint import staleness

        path = destination(item.config, project) or result_file(item.config, project.results)
        stored = _as_first_read(path)
        item.stash[_CURRENT] = stored is not None and staleness(item, project, stored) is None
    return item.stash[_CURRENT]


@cache
def _as_first_read(path: Path) -> Results | None:
    return read_results(path) if path.exists() else None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    # Not at collection, where each of xdist's workers would fingerprint every test.
    if is_skipped_as_current(item):
        pytest.skip("its record is current")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    if _recorded_in(item) is None:
        return (yield)
    from tileops.records import capture

    capture.seen.clear()
    with ExitStack() as stack:
        children = stack.enter_context(tempfile.NamedTemporaryFile("r", encoding="utf-8"))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(capture.FILE_VARIABLE, children.name)
        # A benchmark watches only the calls that it does not time.
        if benchmarked_project(item.path) is None:
            stack.enter_context(capture.watching())
        try:
            return (yield)
        finally:
            item.stash[_CALLS] = capture.seen | set(children.read().splitlines())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    project = _recorded_in(item)
    if project is None or item.stash.get(_CURRENT, False):
        return report
    if item.stash.get(_OUTCOME, "passed") == "passed":
        item.stash[_OUTCOME] = report.outcome
    # After the teardown, so that the dry runs see none of the test's patches.
    if report.when == "teardown" and (path := destination(item.config, project)):
        vars(report)["tileops_run"] = _run_of(item, project, path)
    return report


def _run_of(item: pytest.Item, project: Project, path: Path) -> dict[str, Any]:
    import torch

    from tileops.records.fingerprint import fingerprint

    calls, facts = sorted(item.stash.get(_CALLS, ())), host.facts()
    versions = {
        **{name: version(name) for name in (project.distribution, "tileops-core", "tilelang")},
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    return {
        "file": (str(path), project.family, host.card(), versions, astuple(facts)),
        "id": record_id(item, project),
        "outcome": item.stash[_OUTCOME],
        "fingerprint": fingerprint(item, project, calls, facts),
        "calls": calls,
        "rows": [row.to_json() for row in item.stash.get(ROWS, ())],
    }


class _Keeper:
    """Writes runs as they come, so that a session that is cut short keeps what it has done."""

    def __init__(self) -> None:
        self._pending: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._written_at = 0.0
        self._outcomes: dict[str, Counter[str]] = defaultdict(Counter)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if ran := getattr(report, "tileops_run", None):
            self._pending[ran["file"][0]].append(ran)
            self._outcomes[ran["file"][0]][ran["outcome"]] += 1
            if ran["rows"] or time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
                self.pytest_sessionfinish()

    def pytest_sessionfinish(self) -> None:
        while self._pending:
            path, batch = self._pending.popitem()
            _, family, card, versions, facts = batch[0]["file"]
            runs = {ran["id"]: Run(ran["outcome"], ran["fingerprint"], tuple(ran["calls"])) for ran in batch}
            rows = tuple(Row.from_json({**row, "run": ran["id"]}) for ran in batch for row in ran["rows"])
            write_results(Path(path), Results(family, card, versions, "", None, rows, runs, tuple(facts)))
        self._written_at = time.monotonic()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for path, tally in sorted(self._outcomes.items()):
            text = ", ".join(f"{tally[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
            terminalreporter.write_line(f"tileops: {text}. Results are in {path}")
