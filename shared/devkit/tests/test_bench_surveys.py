"""Surveys: when they run, where their results go, and how they get their cases and peers."""

from itertools import pairwise

import pytest
import torch

from tileops.bench import Case, read_results
from tileops.bench.peers import Filled, Specialist, installed, per_inputs
from tileops.bench.sweep import MAX_BYTES, Size, sweep
from tileops.core import dispatch
from tileops.gemm import GemmFwdOp
from tileops.records import plugin
from tileops.testing import host

OWN_FILE = "benchmarks/bench_sample.py"  # Named after the family, since Python keeps what it has imported.
BENCHMARK = """
import pathlib, types, pytest
def draw():
    pathlib.Path(__file__).with_name("drawn").touch()
    yield types.SimpleNamespace(id="one")
@pytest.mark.survey(cases=draw)
def test_survey(case): pass
def test_usual(): pass
"""


@pytest.mark.parametrize(
    ("options", "folder", "name"), [([], ".", "test_usual"), (["--survey"], "survey", "test_survey[one]")]
)
def test_a_survey_is_drawn_run_and_kept_apart(plant, monkeypatch, options, folder, name):
    root, family = plant(("bench_scale.py", "", None), (OWN_FILE, "", BENCHMARK))
    benchmarks = root / "benchmarks"
    monkeypatch.setattr(host, "card", lambda: "Some Card")
    monkeypatch.setattr(plugin, "version", lambda name: "1")
    assert (
        pytest.main([str(benchmarks), "-q", "--import-mode=importlib", "-pno:cacheprovider", *options]) == 0
    )
    (file,) = benchmarks.rglob("*.json")
    assert file.parent == benchmarks / "results" / folder
    assert list(read_results(file).runs) == [f"benchmarks/bench_{family}.py::{name}"]
    assert (benchmarks / "drawn").exists() == bool(options)


def product(m, n=4096):
    return Case(GemmFwdOp, {"M": m, "N": n, "K": 4096, "T": torch.bfloat16})


def kernels(m):
    choices = dispatch.explain(GemmFwdOp(), *product(m).inputs("meta"), arch=host.facts())
    return tuple(choice.key for choice in choices)


def test_a_sweep_has_both_sides_of_each_change_of_kernel():
    sizes = {case.binding.indices["M"] for case in sweep("rows", product, {"m": Size(1, 300)}, 1)}
    changes = {(kernels(m), kernels(m + 1)) for m in range(1, 300)}
    found = {(kernels(m), kernels(n)) for m, n in pairwise(sorted(sizes)) if n == m + 1}
    assert found >= {(before, after) for before, after in changes if before != after} != set()


def test_a_sweep_is_seeded_bounded_and_mostly_aligned():
    first, second = (sweep("wide", product, {"m": [8], "n": Size(8, 2**24, 8)}, 20) for _ in range(2))
    assert [case.id for case in first] == [case.id for case in second]
    assert max(case.binding.bytes() for case in first) <= MAX_BYTES
    widths = [case.binding.indices["N"] for case in first if case.group == "wide"]
    assert len(widths) == 20
    assert 15 <= sum(n % 8 == 0 for n in widths) < 20


def test_a_sweep_says_when_nothing_fits():
    with pytest.raises(ValueError, match="only 0 of 1 shapes fit"):
        sweep("huge", product, {"m": [2**24]}, 1)


def test_peers_are_those_that_import_and_name_their_versions():
    absent = Specialist("absent", ("no_such_library",), lambda module, case: module)
    second = Specialist("second", ("no_such_library", "torch.fft", "math"), lambda module, case: module.fft)
    assert installed(product(1), [absent, second]) == {f"second (torch {torch.__version__})": torch.fft.fft}
    with pytest.raises(pytest.skip.Exception, match="No module named 'no_such_library'"):
        installed(product(1), [absent])


def test_each_set_of_inputs_is_prepared_once():
    copy, (first, second) = per_inputs(torch.clone), torch.ones(2, 4)
    assert copy(first) is copy(first) is not copy(second)


def test_filled_inputs_are_the_same_each_time_and_leave_the_generator_alone():
    values = {"M": 2, "N": 8, "K": 8, "T": torch.bfloat16}
    case, state = Filled(GemmFwdOp, values, lambda: {"a": torch.rand(8)}), torch.get_rng_state()
    a, b = case.inputs("cpu")
    assert a[0].equal(a[1])
    assert a.equal(case.inputs("cpu")[0])
    assert b.equal(Case(GemmFwdOp, values).inputs("cpu")[1])
    assert torch.get_rng_state().equal(state)
