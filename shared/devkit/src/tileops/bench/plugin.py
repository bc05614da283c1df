"""The pytest plugin for benchmarks: it finds them, compiles their kernels, and shows or compares results."""

import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from tileops.bench.regression import regression
from tileops.bench.results import Row, read_results
from tileops.bench.table import case_lines, summary_lines
from tileops.records.plugin import ROWS, is_skipped_as_current, result_file
from tileops.testing import host
from tileops.testing.project import Project, benchmarked_project

if TYPE_CHECKING:
    from tileops.bench.case import Case

_listeners: list[Callable[[Row], None]] = []
_MEASURED = pytest.StashKey[dict[Project, list[Row]]]()
_STORED = pytest.StashKey[dict[Project, dict[tuple[str, str, str], Row]]]()


def report(row: Row) -> None:
    """Hand a row to the benchmark that is running, if one is."""
    for listener in _listeners:
        listener(row)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tileops").addoption(
        "--bench-compare",
        action="store_true",
        help="fail a case that is slower than in the family's stored results, and leave those as they are",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "survey(cases): runs only with --survey, on each case of cases()")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("survey"):
        cases = list(marker.kwargs["cases"]()) if metafunc.config.getoption("--survey") else []
        metafunc.parametrize("case", cases, ids=[case.id for case in cases])


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    kept: list[pytest.Item] = []
    dropped: list[pytest.Item] = []
    for item in items:
        is_survey = item.get_closest_marker("survey") is not None
        (kept if is_survey == config.getoption("--survey") else dropped).append(item)
    if dropped:
        config.hook.pytest_deselected(items=dropped)
        items[:] = kept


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
        and not _shares_gpu(session.config)
        and host.card()
    ):
        from tileops.bench.case import Case

        wanted = (item for item in items if hasattr(item, "callspec") and not is_skipped_as_current(item))
        values = (value for item in wanted for value in item.callspec.params.values())
        _compile([value for value in values if isinstance(value, Case)])


def _shares_gpu(config: pytest.Config) -> bool:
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
    if _shares_gpu(item.config):
        pytest.fail("benchmarks need the GPU to themselves: run them without -n", pytrace=False)
    config = item.config
    rows = item.stash[ROWS] = []
    stored = _stored(config, project) if config.getoption("--bench-compare") else {}

    def keep(row: Row) -> None:
        rows.append(row)
        config.stash.setdefault(_MEASURED, {}).setdefault(project, []).append(row)

    _listeners.append(keep)
    try:
        yield
    finally:
        _listeners.pop()
    losses = [loss for row in rows if row.key in stored and (loss := regression(stored[row.key], row))]
    if losses:
        pytest.fail("\n".join(losses), pytrace=False)


def _stored(config: pytest.Config, project: Project) -> dict[tuple[str, str, str], Row]:
    known, path = config.stash.setdefault(_STORED, {}), result_file(config, project.results)
    if project not in known:
        if not path.exists():
            pytest.fail(f"there is no {path} to compare with; run without --bench-compare", pytrace=False)
        known[project] = {row.key: row for row in read_results(path).rows}
    return known[project]


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    for project, rows in config.stash.get(_MEASURED, {}).items():
        terminalreporter.section(f"benchmarks on {host.card()}")
        lines = [*case_lines(rows), "", *summary_lines(rows), ""]
        if (stored := config.stash.get(_STORED, {}).get(project)) is not None:
            new = [f"{row.op} {row.case} has no stored row" for row in rows if row.key not in stored]
            compared = f"Compared {len(rows) - len(new)} of {len(rows)}"
            lines += [*new, f"{compared} with {result_file(config, project.results)}"]
        for line in lines:
            terminalreporter.write_line(line)
