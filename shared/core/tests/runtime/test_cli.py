"""The ``tileops`` command and ``tileops.ops``, over the toy family."""

import pytest
import torch
import toy_family

import tileops.ops
from tileops.cli import run
from tileops.core import roofline, stated_facts


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Take the path for a GPU with the CPU in its place."""
    on_gpu = run._on_gpu
    monkeypatch.setattr(run, "_on_gpu", lambda cls, rows, device: on_gpu(cls, rows, torch.device("cpu")))
    monkeypatch.setattr(run, "facts_of", lambda device: stated_facts(90))
    monkeypatch.setattr(roofline, "roofline_share", lambda *args: 0.5)
    for name, value in (("is_available", True), ("current_device", 0), ("get_device_name", "Card")):
        monkeypatch.setattr(torch.cuda, name, lambda *args, value=value: value)


def test_ops_are_found_by_entry_point(tileops_command):
    assert tileops.ops.TwiceFwdOp is toy_family.TwiceFwdOp
    assert "ScaleFwdOp" in tileops.ops.__all__
    assert "PlannedFwdOp" not in dir(tileops.ops)
    with pytest.raises(AttributeError, match=r"ScaelFwdOp.*ScaleFwdOp"):
        _ = tileops.ops.ScaelFwdOp


def test_list(tileops_command):
    status, out, _ = tileops_command("list toy")
    assert status == 0
    assert "  ScaleFwdOp(factor=2.0)(x, bias=None) -> y\n" in out
    assert "PlannedFwdOp()(x) -> y  [spec-only]" in out


def test_explain(tileops_command):
    status, out, _ = tileops_command("explain ScaleFwdOp M=5 --arch 80 N=8 dtype=bfloat16 factor=3 bias=true")
    assert status == 0
    assert "M=5, N=8, T=bfloat16, factor=3.0" in out
    assert "any     chosen: AnyKernel" in out
    assert "hopper  runs on sm_90, not on sm_80" in out
    assert "row     takes one row, got 5" in out
    assert toy_family.launches[-1][2].shape == (8,)
    assert "takes no kernel" in tileops_command("explain ScaleFwdOp M=0 N=8")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rnu", "no command 'rnu'"),
        ("run ScaelFwdOp", "ScaleFwdOp"),
        ("run PlannedFwdOp", "is spec-only"),
        ("run ScaleFwdOp -k tall", "wide-float32"),
        ("explain ScaleFwdOp M=1", "N"),
        ("explain ScaleFwdOp M=-1 N=1", "M must be an int of at least 0"),
        ("explain ScaleFwdOp M=1 N=1 K=1", "has no 'K'"),
        ("explain ScaleFwdOp M=1 N", "expected NAME=VALUE"),
        ("explain ScaleFwdOp M=1 N=1 dtype=int8", "float32 or bfloat16"),
        ("explain ScaleFwdOp M=1 N=1 factor=big", "'factor' must be float"),
        ("explain ScaleFwdOp M=1 N=1 bias=4", "true or false"),
        (f"explain ScaleFwdOp M=1 N=1 --sms {10**20}", "--sms must be at most"),
        (f"precompile --model any --max-batch {10**20}", "--max-batch must be at most"),
        ("explain ScaleFwdOp M=1 N=1 --arch 75", "arch must be one of"),
    ],
)
def test_a_mistake_gets_one_line(tileops_command, line, message):
    status, out, err = tileops_command(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("command", ["explain", "precompile", "tune"])
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (f"M={10**20} N=8", "M is past the limit"),
        (f"M={2**40} N={2**40}", "'x' cannot have the shape"),
        (f"M={2**61} N=1", "'x' cannot have the shape"),
        (f"M=0 N={2**62}", "'x' cannot have the shape"),
        (f"M=1 N=1 factor={10**400}", "'factor' is too large"),
    ],
    ids=["size", "elements", "bytes", "stride", "param"],
)
def test_a_size_that_no_tensor_can_have_gets_one_line(tileops_command, command, sizes, message):
    status, out, err = tileops_command(f"{command} ScaleFwdOp {sizes}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("command", ["explain", "precompile"])
@pytest.mark.parametrize("shape", [(2**70,), (2**40, 2**40)])
def test_so_does_a_scratch_tensor_that_cannot_be(tileops_command, monkeypatch, command, shape):
    monkeypatch.setattr(toy_family.ScaleFwdOp, "forward", lambda self, x, bias: x.new_empty(shape))
    status, out, err = tileops_command(f"{command} ScaleFwdOp M=1 N=1")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "these sizes need a tensor past the limit" in err


def test_other_distributions_add_commands(tileops_command):
    assert tileops_command("echo a --b") == (3, "a --b\n", "")
    assert "echo           (from toy)" in tileops_command("--help")[1]


@pytest.mark.parametrize(
    ("nvcc", "message"), [(True, "Built hopper for Hopper"), (False, "nvcc was not found")]
)
def test_run_without_a_gpu_says_what_it_did(tileops_command, monkeypatch, nvcc, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(run, "has_nvcc", lambda: nvcc)
    status, out, _ = tileops_command("run ScaleFwdOp")
    assert status == 0
    assert "torch target (CPU): x [64, 128] float32, bias [128] float32 -> y [64, 128] float32" in out
    assert message in out


def test_run_checks_and_times_each_row(tileops_command, pretend_gpu):
    status, out, _ = tileops_command("run ScaleFwdOp -k row -k bfloat16")
    rows = [line.split() for line in out.splitlines()[2:-1]]
    assert status == 0
    assert [(row[0], row[1], row[-1]) for row in rows] == [
        ("wide-bfloat16", "any", "50%"),
        ("row-float32", "row", "50%"),
    ]
    assert "2 of 2 rows are right" in out


def test_run_fails_on_a_wrong_result(tileops_command, pretend_gpu, monkeypatch):
    monkeypatch.setattr(toy_family.AccumulateKernel, "configs", (toy_family.Config(error=0.1),))
    status, out, _ = tileops_command("run AccumulateFwdOp")
    assert status == 1
    assert "small-float32  WRONG: input 0" in out


@pytest.mark.gpu
def test_run_on_a_gpu(tileops_command):
    status, out, _ = tileops_command("run ScaleFwdOp -k wide-float32")
    assert status == 0
    assert "1 of 1 rows are right; speed-up" in out
