"""``--bench-compare``, on rows that a stand-in benchmark reports."""

from dataclasses import replace

import pytest

from tileops.bench import read_results
from tileops.bench.regression import regression
from tileops.bench.results import Measured, Row
from tileops.records import plugin
from tileops.testing import host


def row(ours, spread=0.0, **peers):
    timed = {name: Measured(time, 0.0, 1.0) for name, time in peers.items()}
    return Row("ScaleFwdOp", "small", "workloads", ("any",), Measured(ours, spread, 1.0), timed, 0.5)


@pytest.mark.parametrize(
    ("fresh", "flagged"),
    [
        pytest.param(row(104, quick=90), False, id="within the noise"),
        pytest.param(row(107, quick=90), True, id="beyond it"),
        pytest.param(row(107, 0.03, quick=90), False, id="an unsteady run"),
        pytest.param(row(120, quick=108), False, id="a slower card"),
        pytest.param(row(140, quick=108), True, id="slower than a slower card explains"),
        pytest.param(row(100, quick=45), False, id="a faster peer"),
        pytest.param(row(120, quick=90, slow=999), True, id="only a slow peer slower"),
        pytest.param(row(120, other=90), True, id="no peer in common"),
        pytest.param(row(50, quick=90), False, id="faster"),
    ],
)
def test_a_loss_counts_beyond_the_noise_and_against_the_peer(fresh, flagged):
    assert bool(regression(row(100, quick=90, slow=500), fresh)) == flagged


@pytest.fixture
def run(plant, monkeypatch):
    """Return a function that runs a benchmark with these times by case, and the family's result file."""
    root, _ = plant()
    (root / "benchmarks/bench_scale.py").write_text(
        "from tileops.bench import plugin\n"
        "def test_rows(pytestconfig):\n"
        "    for row in pytestconfig.rows:\n"
        "        plugin.report(row)\n"
    )
    monkeypatch.setattr(host, "card", lambda: "Some Card")
    monkeypatch.setattr(plugin, "version", lambda name: "1")

    def benchmark(*options, **times):
        class Rows:
            def pytest_configure(self, config):
                config.rows = [replace(row(time, torch=90), case=case) for case, time in times.items()]

        arguments = [
            str(root / "benchmarks"),
            "-q",
            "--import-mode=importlib",
            "-pno:cacheprovider",
            *options,
        ]
        return pytest.main(arguments, plugins=[Rows()])

    return benchmark, root / "benchmarks/results/some-card.json"


def test_a_regression_fails_the_run_and_leaves_the_stored_results(run, capsys, tmp_path):
    benchmark, stored = run
    assert benchmark(small=100, large=200) == 0
    before = stored.read_bytes()
    assert benchmark("--bench-compare", small=101, extra=5) == 0
    printed = capsys.readouterr().out
    assert "ScaleFwdOp extra has no stored row" in printed
    assert "Compared 1 of 2" in printed
    assert benchmark("--bench-compare", f"--bench-results={tmp_path / 'out'}", small=100, large=250) == 1
    assert "large went from 200.0 to 250.0 us, +25%, and torch +0%" in capsys.readouterr().out
    assert stored.read_bytes() == before
    (written,) = tmp_path.glob("out/*/some-card.json")
    assert [row.ours.device_us for row in read_results(written).rows] == [100, 250]


def test_a_gpu_without_stored_results_is_not_a_pass(run, capsys):
    benchmark, stored = run
    assert benchmark("--bench-compare", small=100) == 1
    assert f"there is no {stored} to compare with" in capsys.readouterr().out
    assert not stored.exists()
