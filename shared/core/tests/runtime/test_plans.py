"""Plans, on a kernel whose launch is a memory copy on the CPU."""

import ctypes
import itertools
from typing import ClassVar

import pytest
import torch
from toy_family import (
    AccumulateFwdInterface,
    AccumulateFwdOp,
    Config,
    ScaleFwdInterface,
    ScaleFwdOp,
    ToyCall,
    ToyKernel,
    TwiceFwdOp,
)

from tileops.core import BUILTIN, dispatch, per_bucket, plan, set_default_target, token_bucket
from tileops.core.check import check
from tileops.core.planned import Planned
from tileops.core.program import _by_address
from tileops.core.symbolic import setting

CALLS = 40
forwards = []


def copy(target, source, count):
    _by_address(ctypes.memmove, target, source, 4 * count)


class ShiftKernel(ToyKernel, ScaleFwdInterface):
    """Moves the first row of x to the end, through scratch. With a bias, that becomes the last row."""

    replayable = True
    by_bucket = True
    general = True
    extra: ClassVar = staticmethod(lambda y: y)

    def forward(self, x, bias):
        forwards.append(None)
        scratch, y = x.new_empty(x.shape[1]), x.new_empty(x.numel())
        copy(scratch, x[0] if bias is None else bias, x.shape[1])
        copy(y, x[1:], x[1:].numel())
        copy(y[-x.shape[1] :], scratch, x.shape[1])
        return self.extra(y).view(x.shape)


class TallKernel(ShiftKernel):
    general = False

    @classmethod
    def refusal(cls, call):
        return None if call.m > 64 else "takes many rows"


@pytest.fixture(autouse=True)
def _shifting(monkeypatch):
    monkeypatch.setattr(ScaleFwdOp._tables["scale"], "_own", {"shift": ShiftKernel, "tall": TallKernel})
    monkeypatch.setattr(ToyCall, "dynamic_fields", ("m",))
    set_default_target(BUILTIN)
    forwards.clear()


def exercise(op=None, rows=1, make=lambda: torch.randn(3, 4)):
    """Check many calls, and return how many reached the kernel's forward. A trace counts as one."""
    op, before = op or ScaleFwdOp(), len(forwards)
    results = []
    for x in [make() for _ in range(CALLS)]:
        results.append((x, op(x)))
        assert set(op.last_call.kernels) == {"tall" if len(x) > 64 else "shift"}
        assert op.last_call.binding.inputs["x"].shape == x.shape
    for x, y in results:
        assert torch.equal(y, x.roll(-rows, 0))
    return len(forwards) - before


def growing(start, width=4):
    rows = itertools.count(start)
    return lambda: torch.randn(next(rows), width)


def test_one_plan_serves_every_token_count_of_its_kernel():
    assert exercise(make=growing(3)) == 3
    assert exercise(make=growing(25)) == 0
    assert exercise(make=growing(65)) > 0
    assert exercise(make=growing(5000)) == exercise(make=growing(10)) == 0


def test_a_size_in_the_call_spec_is_static():
    exercise()
    assert exercise(make=growing(3, width=8)) > 0
    assert exercise() == exercise(make=growing(20, width=8)) == 0


def test_a_composition_is_one_plan():
    exercise(TwiceFwdOp(), rows=2)
    assert exercise(TwiceFwdOp(), rows=2, make=growing(9)) == 0


def test_forward_may_take_its_sizes_from_last_call(monkeypatch):
    def forward(self, x, bias=None):
        return inner(self, x[: self.last_call.indices["M"]], bias)

    inner = ScaleFwdOp.forward
    monkeypatch.setattr(ScaleFwdOp, "forward", forward)
    assert exercise(make=growing(3)) == 3


def test_a_planned_call_is_checked():
    op, x = ScaleFwdOp(), torch.randn(3, 4)
    for _ in range(CALLS):
        op(x, x[0].clone())
    with pytest.raises(ValueError, match="'bias' must have shape"):
        op(x, torch.randn(5))
    with pytest.raises(TypeError, match="'x' must have dtype"):
        op(x.int(), torch.randn(4))
    with pytest.raises(TypeError, match="bias must be a tensor"):
        op(x, 1.0)
    assert op(x[:0], torch.randn(4)).shape == (0, 4)


def test_a_kernel_sees_the_bucket_only_if_all_of_them_ask_for_it(monkeypatch):
    op = ScaleFwdOp()
    op(torch.empty(77, 4))
    assert op.last_call.choices[0].call.m == 80
    monkeypatch.setattr(TallKernel, "by_bucket", False)
    op(torch.empty(77, 8))
    assert op.last_call.choices[0].call.m == 77


def test_a_kernel_that_compiles_the_count_in_is_never_run_at_another(monkeypatch):
    class Exact(ShiftKernel):
        by_bucket = False

        def __init__(self, m, config):
            self.m = m

        def forward(self, x, bias):
            return super().forward(x.view(self.m, -1), bias)

    monkeypatch.setattr(ScaleFwdOp._tables["scale"], "_own", {"shift": Exact})
    exercise(make=lambda: torch.randn(4, 4))
    assert exercise(make=lambda: torch.randn(4, 4)) == 0
    assert exercise(make=growing(5)) >= CALLS


def test_buckets_are_few_and_near():
    buckets = [token_bucket(count) for count in range(2**17)]
    assert buckets[:18] == [0, 1, 2, 4, 4, 8, 8, 8, 8, *[16] * 8, 32]
    assert all(count <= bucket <= max(count + 15, count * 17 / 16) for count, bucket in enumerate(buckets))
    assert all(token_bucket(bucket) == bucket for bucket in set(buckets))
    assert all(-(-count // 128) == -(-buckets[count] // 128) for count in range(16385))
    assert len(set(buckets[:8193])) < 128
    assert token_bucket(2**63 - 1) == 2**63


def test_a_cost_model_runs_once_a_bucket_and_outside_the_plan(monkeypatch):
    seen, launched = [], []

    @per_bucket
    def width(count, config):
        seen.append(count)
        return hash((count, config.delay)) % 7 + count

    def forward(self, x, bias):
        _by_address(launched.append, width(x.shape[0], Config()))
        return inner(self, x, bias)

    inner = ShiftKernel.forward
    monkeypatch.setattr(ShiftKernel, "forward", forward)
    assert exercise(make=growing(17)) < CALLS
    assert seen == [32, 48, 64]
    assert launched == [width(count, Config()) for count in range(17, 17 + CALLS)]


def test_inputs_off_alignment_go_the_direct_way():
    def unaligned():
        return torch.randn(13)[1:].view(3, 4)

    assert exercise(make=unaligned) == CALLS
    assert exercise() < CALLS
    assert exercise(make=unaligned) == CALLS


def test_inputs_that_shared_memory_when_traced_are_told_apart():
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
        ("extra", staticmethod(lambda y: hash(y.data_ptr()) and y)),
        ("extra", staticmethod(lambda y, kept=torch.empty(12): copy(kept, y, 12) or y)),  # noqa: B008
    ],
    ids=["not declared", "torch computes", "an address is read", "a tensor from elsewhere"],
)
def test_what_cannot_be_repeated_is_not(monkeypatch, name, value):
    monkeypatch.setattr(ShiftKernel, name, value)
    exercise()
    assert exercise() == CALLS


def test_a_copied_input_is_not_planned():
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


def test_a_request_to_tune_reaches_the_stages_of_a_planned_composition():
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


def test_one_tensor_may_be_passed_twice(monkeypatch):
    monkeypatch.setattr(AccumulateFwdOp._tables["accumulate"], "_own", {"copy": CopyKernel})
    op, x, y = AccumulateFwdOp(), torch.randn(3, 4), torch.randn(3, 4)
    for _ in range(CALLS):
        op(x, x)
    assert len(forwards) < CALLS
    assert x._version == CALLS
    op(x, y)
    assert torch.equal(x, y)


def test_a_call_with_one_tensor_twice_is_checked_once():
    op, x, y = AccumulateFwdOp(), torch.randn(3, 4), torch.randn(3, 4)
    assert check(op, (x, x)) is check(op, (y, y))
    with pytest.raises((TypeError, ValueError)):
        check(op, (x, y.int()))


def test_the_log_says_why_a_trace_failed(monkeypatch, caplog):
    monkeypatch.setattr(ShiftKernel, "extra", staticmethod(lambda y: y + 0))
    with caplog.at_level("DEBUG", "tileops.core.plan"):
        exercise()
    assert "has no plan" in caplog.text
    assert "Traceback" in caplog.text


class CopyKernel(ToyKernel, AccumulateFwdInterface):
    replayable = True

    def forward(self, total, x):
        forwards.append(None)
        copy(total, x, x.numel())


def test_tracing_does_not_import_dynamo_or_sympy(python):
    source = """
import sys, torch
from test_plans import *
ScaleFwdOp._tables["scale"]._own = {"shift": ShiftKernel}
assert exercise(ScaleFwdOp(target=BUILTIN)) < CALLS
print("torch._dynamo" in sys.modules, "sympy" in sys.modules)
"""
    assert python(source) == "False False"


def test_a_function_of_several_ops_has_one_plan_for_each_setting():
    op, runs = ScaleFwdOp(), []

    @Planned
    def shifted(times, x, absent):
        runs.append(times)
        for _ in range(times):
            x = op(x)
        return x, absent

    for rows, times in itertools.product(range(3, 3 + CALLS), (1, 2)):
        x = torch.randn(rows, 4)
        with dispatch.recording() as choices:
            y, absent = shifted(times, x, None)
        assert torch.equal(y, x.roll(-times, 0))
        assert absent is None
        assert {choice.key for choice in choices} == {"shift"}
    assert runs.count(1) == runs.count(2) == 3  # Two direct calls, and the trace.


def test_a_function_that_torch_has_a_part_in_runs_as_it_is_written():
    op = ScaleFwdOp()
    doubled = Planned(lambda _, x: (2 * op(x),))
    for x in torch.randn(CALLS, 3, 4):
        assert torch.equal(doubled(None, x)[0], 2 * x.roll(-1, 0))


def test_a_function_gets_the_values_of_a_negated_view():
    op = ScaleFwdOp()
    shifted = Planned(lambda _, x: (op(x),))
    for x in torch.randn(CALLS, 3, 4):
        assert torch.equal(shifted(None, torch._neg_view(x))[0], -x.roll(-1, 0))


def test_a_function_of_tensors_on_several_devices_has_no_plan():
    op, elsewhere = ScaleFwdOp(), torch.empty(4, device="meta")
    shifted = Planned(lambda _, x, other: (op(x), other))
    for x in torch.randn(CALLS, 3, 4):
        assert torch.equal(shifted(None, x, elsewhere)[0], x.roll(-1, 0))
    assert (shifted, None) not in plan.groups  # A plan allocates on one device.


def test_a_function_within_another_is_part_of_its_plan():
    op = ScaleFwdOp()
    inner = Planned(lambda _, x: (op(x),))
    outer = Planned(lambda _, x: inner(None, *inner(None, *inner(None, x))))
    for width, rows in itertools.product((4, 8), range(3, 3 + CALLS)):
        x = torch.randn(rows, width)
        assert torch.equal(outer(None, x)[0], x.roll(-3, 0))
    assert len(plan.groups[outer, None]) == len(plan.groups[inner, None]) == 1


def test_a_function_compiles_whole():
    op, x = ScaleFwdOp(), torch.randn(3, 4)
    shifted = Planned(lambda _, x: (op(x),))
    compiled = torch.compile(lambda x: shifted(None, x)[0], fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), x.roll(-1, 0))


def test_a_plan_reads_a_setting_at_each_call(monkeypatch):
    def forward(self, x, bias=None):
        y = once(self, x)
        return once(self, y) if setting(lambda: bool(twice)) else y

    once, twice = ScaleFwdOp.forward, []
    monkeypatch.setattr(ScaleFwdOp, "forward", forward)
    assert exercise() < CALLS
    twice.append(None)
    assert exercise(rows=2) < CALLS
