"""Choosing a kernel from stated facts."""

import itertools

import pytest
import torch
from toy_family import AnyKernel, ScaleFwdOp, ToyCall, TwiceFwdOp

from tileops.core import BUILTIN, AmbiguousKernelError, DeviceFacts, OpNotAvailableError, dispatch

CALL = ToyCall(m=4, n=4, device=torch.device("cuda"), arch=90)
X = torch.ones(3, 4)


def kernel(refuses=None, **declared):
    body = {"general": False, "refusal": classmethod(lambda cls, call: refuses), **declared}
    return type("Stated", (AnyKernel,), body)


def in_every_order(**kernels):
    orders = itertools.permutations(kernels.items())
    return {dispatch.select(dict(order), CALL)[0] for order in orders}


def test_the_general_kernel_loses_to_any_other():
    assert in_every_order(a=kernel(general=True, preferred_over=["b"]), b=kernel()) == {"b"}
    assert in_every_order(a=kernel(general=True), b=kernel("no")) == {"a"}


def test_precedence_passes_through_a_kernel_that_is_out():
    middle = kernel("no", preferred_over=["c"])
    assert in_every_order(a=kernel(preferred_over=["b"]), b=middle, c=kernel()) == {"a"}


def test_an_unavailable_kernel_is_not_asked():
    def refusal(call):
        raise AssertionError

    kernels = {"a": kernel(supported_archs=[80, 89], refusal=refusal), "b": kernel()}
    assert dispatch.select(kernels, CALL) == ("b", {"a": "runs on sm_80, sm_89, not on sm_90"})


def test_no_survivor_gives_each_reason():
    kernels = {"a": kernel("too wide"), "b": kernel(supported_devices=["xpu"])}
    with pytest.raises(OpNotAvailableError, match=r"a: too wide\n  b: runs on xpu, not on cuda"):
        dispatch.select(kernels, CALL)


def test_several_survivors_are_named():
    with pytest.raises(AmbiguousKernelError, match=r"^a, c can serve"):
        in_every_order(a=kernel(preferred_over=["b"]), b=kernel(), c=kernel(), d=kernel(general=True))
    with pytest.raises(AmbiguousKernelError, match="cycle"):
        in_every_order(a=kernel(preferred_over=["b"]), b=kernel(preferred_over=["a"]))


def test_explain_follows_the_stated_card():
    op = ScaleFwdOp()
    [hopper] = dispatch.explain(op, X)
    assert (hopper.key, hopper.call.sm_count, hopper.call.calibration) == ("hopper", 132, None)
    assert hopper.reasons == {"row": "takes one row, got 3", "any": "hopper takes precedence"}
    [other] = dispatch.explain(op, X, arch=DeviceFacts(80, 7, 1000))
    assert (other.key, other.call.sm_count, other.call.smem_budget) == ("any", 7, 1000)


def test_explain_sees_each_stage():
    choices = dispatch.explain(TwiceFwdOp(), X)
    assert [(choice.op, choice.key) for choice in choices] == [("ScaleFwdOp", "hopper")] * 2


def test_prefer_overrides_cached_choices_but_not_refusals():
    op = TwiceFwdOp(target=BUILTIN)

    def serving(x):
        with dispatch.recording() as choices:
            op(x)
        return {choice.key for choice in choices}

    assert serving(X[:1]) == {"row"}
    with dispatch.prefer("any"):
        assert serving(X[:1]) == {"any"}
        with dispatch.prefer("row"):
            assert (serving(X[:1]), serving(X)) == ({"row"}, {"any"})
        assert serving(X[:1]) == {"any"}
    assert serving(X[:1]) == {"row"}
