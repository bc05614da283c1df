"""Tuning, and the records that it leaves."""

import json

import pytest
import torch
from toy_family import (
    AccumulateFwdOp,
    AccumulateKernel,
    AnyKernel,
    Config,
    ScaleFwdOp,
    ToyCall,
    ToyKernel,
    TwiceFwdOp,
)

from tileops.core import BUILTIN, cache_dir, memo, tuned

X = torch.arange(120.0).reshape(3, 40)
SLOW, FAST, WRONG = Config(delay=0.01), Config(delay=0.001), Config(error=1.0)


@pytest.fixture(autouse=True)
def _candidates(monkeypatch):
    monkeypatch.setattr(AnyKernel, "configs", (SLOW, FAST))
    monkeypatch.setattr(AccumulateKernel, "configs", (SLOW, FAST))


def config_of(x=X):
    op = ScaleFwdOp(target=BUILTIN)
    assert torch.equal(op(x), 2 * x)
    return op.last_call.choices[0].kernel.config


def tune(op=None, x=X):
    op = op or ScaleFwdOp(target=BUILTIN)
    op.request_tune()
    return op(x)


def records():
    return list(cache_dir().glob("tuning/*/*/*.json"))


def restart():
    tuned._winners.cache_clear()
    memo.forget()


def test_the_fastest_right_candidate_wins_for_that_call(monkeypatch):
    monkeypatch.setattr(AnyKernel, "configs", (SLOW, WRONG, FAST, "no config"))
    assert config_of() == SLOW
    with pytest.warns(RuntimeWarning, match="tuning drops") as warned:
        assert torch.equal(tune(), 2 * X)
    assert ["elements are wrong" in str(warning.message) for warning in warned] == [True, False]
    assert (config_of(), config_of(X[:2])) == (FAST, SLOW)


def test_a_later_process_uses_the_record(python):
    tune()
    [record] = records()
    assert json.loads(record.read_text())["format_version"] == 1
    source = """
import torch
from toy_family import *
AnyKernel.configs = (Config(delay=0.01), Config(delay=0.001))
op = ScaleFwdOp(target="builtin")
op(torch.ones(3, 40))
print(op.last_call.choices[0].kernel.config)
"""
    assert python(source) == repr(FAST)


def test_a_record_that_is_no_candidate_is_ignored(monkeypatch):
    tune()
    restart()
    monkeypatch.setattr(AnyKernel, "configs", (SLOW, Config()))
    assert config_of() == SLOW


@pytest.mark.parametrize("content", [b"", b"\xff{", b"[]", b'{"format_version": 2, "config": ""}'])
def test_a_damaged_record_gives_a_warning_and_the_default(content):
    tune()
    records()[0].write_bytes(content)
    restart()
    with pytest.warns(RuntimeWarning, match="is damaged"):
        assert config_of() == SLOW
    tune()
    restart()
    assert config_of() == FAST


def test_tuning_holds_in_the_process_when_it_cannot_be_stored():
    cache_dir().write_text("a file, not a folder")
    with pytest.warns(RuntimeWarning, match="cannot write"):
        tune()
    assert config_of() == FAST


def test_a_request_waits_for_a_real_call_and_is_met_once():
    op = ScaleFwdOp(target=BUILTIN)
    op.request_tune()
    op.build(X)
    op(X[:0])
    torch.compile(op, backend="aot_eager", fullgraph=True)(X)
    assert not records()
    op(X.clone().requires_grad_())
    op(X[:2])
    assert len(records()) == 1


def test_a_composition_tunes_its_stages():
    tune(TwiceFwdOp(target=BUILTIN))
    assert config_of() == FAST


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_callers_data_is_written_once(device):
    x = X.to(device)
    total = torch.zeros_like(x)
    op = AccumulateFwdOp(target=BUILTIN)
    op.request_tune()
    op(total, x)
    assert torch.equal(total, x)
    assert op.last_call.choices[0].kernel.config == FAST


@pytest.mark.gpu
def test_nothing_is_tuned_during_a_capture():
    x = X.cuda()
    op = ScaleFwdOp()
    op(x)
    op.request_tune()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = op(x)
    graph.replay()
    assert torch.equal(y, 2 * x)
    assert not records()
    op(x)
    assert len(records()) == 1


@pytest.fixture
def by_bucket(monkeypatch):
    monkeypatch.setattr(ToyCall, "dynamic_fields", ("m",))
    return lambda on: (monkeypatch.setattr(ToyKernel, "by_bucket", on), restart())


def test_a_winner_serves_its_whole_bucket(by_bucket):
    by_bucket(True)
    tune(x=torch.ones(20, 40))
    restart()
    assert [config_of(torch.ones(m, 40)) for m in (16, 17, 32, 33)] == [SLOW, FAST, FAST, SLOW]


def test_a_record_of_an_exact_size_comes_before_its_buckets(by_bucket, monkeypatch):
    by_bucket(False)
    tune(x=torch.ones(20, 40))
    by_bucket(True)
    assert [config_of(torch.ones(*sizes)) for sizes in ((20, 40), (21, 40), (20, 8))] == [FAST, SLOW, SLOW]
    other = Config(delay=0.0005)
    monkeypatch.setattr(AnyKernel, "configs", (SLOW, other))
    tune(x=torch.ones(21, 40))
    monkeypatch.setattr(AnyKernel, "configs", (SLOW, FAST, other))
    restart()
    assert [config_of(torch.ones(m, 40)) for m in (20, 21, 22)] == [FAST, other, other]


def test_a_record_is_found_after_its_kernel_and_fields_are_renamed(monkeypatch):
    tune()
    [record] = records()
    moved = record.parent.rename(record.parent.with_name("old.Kernel")) / record.name
    moved.write_text(moved.read_text().replace('"m"', '"rows"').replace("Config(delay", "Old(wait"))
    restart()
    assert config_of() == SLOW
    monkeypatch.setattr(AnyKernel, "tuning_name", "old.Kernel")
    restart()
    assert config_of() == FAST
