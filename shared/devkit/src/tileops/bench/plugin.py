"""The pytest plugin for benchmarks: it finds them, compiles their kernels, and keeps their results."""

import os
import platform
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from tileops.bench.results import Results, Row, write_results
from tileops.bench.table import case_lines, summary_lines
from tileops.testing import host, ledger
from tileops.testing.project import Project, benchmarked_project, kernel_digest

if TYPE_CHECKING:
    from tileops.bench.case import Case

_listeners: list[Callable[[Row], None]] = []
_WRITTEN = pytest.StashKey[dict[Path, list[Row]]]()


def report(row: Row) -> None:
    """Hand a row to the benchmark that is running, if one is."""
    for listener in _listeners:
        listener(row)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tileops").addoption(
        "--bench-results",
        metavar="DIR",
        type=Path,
        help="write results to DIR/<family>/<card>.json, not to the family's benchmarks/results",
    )


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Module | None:
    # pytest itself collects a file that is named on the command line, or that matches `python_files`.
    known = parent.session.isinitpath(file_path) or any(
        map(file_path.match, parent.config.getini("python_files"))
    )
    if known or benchmarked_project(file_path) is None:
        return None
    return pytest.Module.from_parent(parent, path=file_path)


def pytest_itemcollected(item: pytest.Item) -> None:
    if benchmarked_project(item.path):
        item.add_marker(pytest.mark.gpu)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> None:
    items = [item for item in session.items if benchmarked_project(item.path)]
    if (
        items
        and not session.config.getoption("collectonly")
        and not _shares_card(session.config)
        and host.card()
    ):
        from tileops.bench.case import Case

        values = (
            value for item in items if hasattr(item, "callspec") for value in item.callspec.params.values()
        )
        _compile([value for value in values if isinstance(value, Case)])


def _shares_card(config: pytest.Config) -> bool:
    return bool(getattr(config, "workerinput", {}).get("workercount"))


def _compile(cases: Sequence["Case"]) -> None:
    """Build every case's kernels side by side, so that no timing waits for or competes with a compiler."""
    facts = host.facts()

    def build(case: "Case") -> None:
        with suppress(Exception):  # the case's own benchmark meets the error again, and reports it
            case.op_type(**case.arguments).build(*case.inputs("meta"), arch=facts)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, cases))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    project = benchmarked_project(item.path)
    if project is None:
        return (yield)
    if _shares_card(item.config):
        pytest.fail("benchmarks need the card to themselves: run them without -n", pytrace=False)
    _listeners.append(lambda row: _store(item.config, project, row))
    try:
        return (yield)
    finally:
        _listeners.pop()


def _store(config: pytest.Config, project: Project, row: Row) -> None:
    """Write each row as it comes, so that a run that is cut short keeps what it has measured."""
    import torch

    card, digest = str(host.card()), kernel_digest(project.module)
    chosen = config.getoption("--bench-results")
    folder = config.invocation_params.dir / chosen / project.family if chosen else None
    path = (folder or project.root / "benchmarks" / "results") / f"{host.slug(card)}.json"
    versions = {
        **{name: version(name) for name in (project.distribution, "tileops-core", "tilelang")},
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    tests = ledger.counts(project.family, card, digest)
    write_results(path, Results(project.family, card, versions, digest, tests, (row,)))
    config.stash.setdefault(_WRITTEN, {}).setdefault(path, []).append(row)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    for path, rows in config.stash.get(_WRITTEN, {}).items():
        terminalreporter.section(f"benchmarks on {host.card()}")
        for line in (*case_lines(rows), "", *summary_lines(rows), "", f"Results are in {path}"):
            terminalreporter.write_line(line)
