"""The pytest plugin: tiers, tests that need a GPU or nvcc, and the count of each.

pytest loads this wherever the devkit is installed, so it imports torch only once a test needs it.
What a run learns travels on the test reports, which is how it reaches the controller under xdist.
"""

import os
from collections import Counter
from collections.abc import Generator, Iterator

import pytest

from tileops.testing import host
from tileops.testing.project import benchmarked_project

TIERS = ("smoke", "full", "nightly")

_MARKERS = {
    "gpu": "needs a CUDA GPU; skipped, and counted, without one",
    "multi_gpu": "skips itself on one GPU; `tileops records` asks for its pass only once it has run",
    "nvcc": "compiles a kernel; skipped, and counted, on a machine with neither nvcc nor a GPU",
    "smoke": "runs at every tier, as a test with no tier does",
    "full": "runs at --tier full (the default) and nightly",
    "nightly": "runs only at --tier nightly",
}
_SKIPPED_FOR = pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tileops").addoption(
        "--tier", choices=TIERS, default="full", help="run the tests of this tier and below (default: full)"
    )


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in _MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.getoption("numprocesses", None):
        # Workers inherit this. With a thread a core in each of them, torch's CPU ops take minutes.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    config.pluginmanager.register(_Tally())


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    above = TIERS[TIERS.index(config.getoption("--tier")) + 1 :]
    kept: list[pytest.Item] = []
    dropped: list[pytest.Item] = []
    for item in items:
        (dropped if any(item.get_closest_marker(tier) for tier in above) else kept).append(item)
    if dropped:
        config.hook.pytest_deselected(items=dropped)
        items[:] = kept
    for item in kept:
        if reason := _unmet_need(item):
            item.stash[_SKIPPED_FOR] = reason
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture
def batch_invariant() -> Iterator[None]:
    """Turn `tileops.core.set_batch_invariant` on for one test."""
    from tileops.core import is_batch_invariant, set_batch_invariant

    before = is_batch_invariant()
    set_batch_invariant(True)
    yield
    set_batch_invariant(before)


def _unmet_need(item: pytest.Item) -> str | None:
    if item.get_closest_marker("gpu") and host.card() is None:
        return "no CUDA GPU"
    # With a GPU, a missing compiler is a failure: skipping would hide every kernel.
    if item.get_closest_marker("nvcc") and host.card() is None and not host.has_nvcc():
        return "no nvcc"
    return None


class _Tally:
    """Counts what was skipped for want of hardware."""

    def __init__(self) -> None:
        self.skipped: Counter[tuple[str, str]] = Counter()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if _SKIPPED_FOR in item.stash:
            noun = "test" if benchmarked_project(item.path) is None else "benchmark"
            vars(report)["tileops_skipped"] = (noun, item.stash[_SKIPPED_FOR])
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped and (skipped := getattr(report, "tileops_skipped", None)):
            self.skipped[tuple(skipped)] += 1

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for (noun, reason), count in sorted(self.skipped.items()):
            plural = "" if count == 1 else "s"
            terminalreporter.write_line(f"tileops: skipped {count} {noun}{plural}: {reason}", yellow=True)
