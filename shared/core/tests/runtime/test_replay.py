"""Replayed calls, on a kernel whose launch is a memory copy on the CPU."""

import ctypes
import subprocess
import sys
from typing import ClassVar

import pytest
import torch
from toy_family import ScaleFwdInterface, ScaleFwdOp, ToyKernel, TwiceFwdOp

from tileops.core import BUILTIN, dispatch, set_default_target
from tileops.core.program import _by_address

CALLS = 40
forwards = []


def copy(target, source, count):
    _by_address(ctypes.memmove, target, source, 4 * count)


class ShiftKernel(ToyKernel, ScaleFwdInterface):
    """Moves the first row of x to the end, through scratch. With a bias, that becomes the last row."""

    replayable = True
    extra: ClassVar = staticmethod(lambda y: y)

    def forward(self, x, bias):
        forwards.append(None)
        scratch, y = x.new_empty(x.shape[1]), x.new_empty(x.numel())
        copy(scratch, x[0] if bias is None else bias, x.shape[1])
        copy(y, x[1:], x[1:].numel())
        copy(y[-x.shape[1] :], scratch, x.shape[1])
        return self.extra(y).view(x.shape)


@pytest.fixture(autouse=True)
def _shifting(monkeypatch):
    monkeypatch.setattr(ScaleFwdOp._tables["scale"], "_own", {"shift": ShiftKernel})
    set_default_target(BUILTIN)
    forwards.clear()


def exercise(op=None, rows=1, make=lambda: torch.randn(3, 4)):
    """Check many calls, and return how many reached the kernel's forward."""
    op, before = op or ScaleFwdOp(), len(forwards)
    inputs = [make() for _ in range(CALLS)]
    for x, y in [(x, op(x)) for x in inputs]:
        assert torch.equal(y, x.roll(-rows, 0))
    assert set(op.last_call.kernels) == {"shift"}
    return len(forwards) - before


def test_a_layout_that_keeps_coming_skips_forward():
    assert 0 < exercise() < CALLS
    assert exercise() == 0
    assert exercise(make=lambda: torch.randn(5, 4)) > 0


def test_a_composition_is_replayed_whole():
    exercise(TwiceFwdOp(), rows=2)
    assert exercise(TwiceFwdOp(), rows=2) == 0


def test_inputs_off_alignment_are_neither_recorded_nor_replayed():
    def unaligned():
        return torch.randn(13)[1:].view(3, 4)

    assert exercise(make=unaligned) == CALLS
    assert exercise() < CALLS
    assert exercise(make=unaligned) == CALLS


def test_inputs_that_shared_memory_when_watched_are_told_apart():
    op, x = ScaleFwdOp(), torch.randn(3, 4)
    for _ in range(CALLS):
        op(x, x[0])
    bias, before = torch.randn(4), len(forwards)
    assert torch.equal(op(x, bias)[-1], bias)
    assert len(forwards) == before


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("replayable", False),
        ("extra", staticmethod(lambda y: y * 1)),
        ("extra", staticmethod(lambda y, kept=torch.empty(12): copy(kept, y, 12) or y)),  # noqa: B008
    ],
    ids=["not declared", "torch computes", "a tensor from elsewhere"],
)
def test_what_cannot_be_repeated_is_not(monkeypatch, name, value):
    monkeypatch.setattr(ShiftKernel, name, value)
    assert exercise() == CALLS


def test_a_copied_input_is_not_replayed():
    assert exercise(make=lambda: torch.randn(4, 3).T) == CALLS


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_reshape_that_copies_is_not_taken_for_a_view(monkeypatch, mode):
    def forward(self, x, bias=None):
        return inner(self, x.reshape(-1).view(x.shape), bias)

    inner = ScaleFwdOp.forward
    monkeypatch.setattr(ScaleFwdOp, "forward", forward)
    monkeypatch.setattr(ScaleFwdOp, "strided_inputs", ("x",))
    with mode():
        assert exercise(make=lambda: torch.randn(4, 3).T) == CALLS
        assert exercise() < CALLS


def test_a_request_to_tune_reaches_the_stages_of_a_replayed_composition():
    op = TwiceFwdOp()
    exercise(op, rows=2)
    op.request_tune()
    op(torch.randn(3, 4))
    assert not op.scale._tune_requested


def test_a_recording_and_autograd_still_see_the_call():
    exercise()
    with dispatch.recording() as choices:
        ScaleFwdOp()(torch.randn(3, 4))
    assert [choice.key for choice in choices] == ["shift"]
    assert ScaleFwdOp()(torch.randn(3, 4, requires_grad=True)).grad_fn is not None


def test_watching_does_not_import_dynamo():
    source = """
import sys, torch
from tileops.core import replay
replay.watch(lambda: torch.empty(3), [], torch.device("cpu"))
sys.exit("torch._dynamo" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", source], check=False).returncode == 0
