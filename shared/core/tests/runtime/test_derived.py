"""The constructor of an op and the `entry_for` of a kernel, where their classes write none."""

import inspect
import pydoc

import pytest
import torch
from toy_family import AnyKernel, Config, ScaleBwdOp, ScaleFwdOp, ToyCall, TwiceFwdOp

CALL = ToyCall(m=3, n=4, factor=5.0, device=torch.device("cpu"))


def test_the_signature_is_the_specs():
    shown = "(factor: float = 2.0, *, target: str | None = None) -> None"
    assert str(inspect.signature(TwiceFwdOp)) == shown
    assert f"TwiceFwdOp{shown}" in pydoc.render_doc(TwiceFwdOp, renderer=pydoc.plaintext)
    assert ScaleBwdOp(3.0, needs_bias=True).params == {"factor": 3.0, "needs_bias": True}


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"TwiceFwdOp.__init__.. got an unexpected keyword argument 'factr'"):
        TwiceFwdOp(factr=1.0)
    with pytest.raises(TypeError, match="param 'factor' must be float"):
        TwiceFwdOp("2")


def test_stages_get_the_checked_params_and_the_target():
    assert TwiceFwdOp(3, target="torch").scale == ScaleFwdOp(3.0, target="torch")


def test_a_subclass_may_write_its_own_on_top():
    class Tripled(TwiceFwdOp):
        def __init__(self):
            super().__init__(3.0)

    assert Tripled()(torch.ones(1, 2)).tolist() == [[9, 9]]


def test_a_kernels_arguments_come_from_the_call_or_its_own_methods():
    class Wide(AnyKernel):
        def __init__(self, factor, config, wide):
            self.given = factor, config, wide

        @classmethod
        def wide_for(cls, call):
            return call.n > 2

    identity, build = Wide.entry_for(CALL)
    assert identity == build().given == (5.0, Config(), True)
    assert Wide.entry_for(CALL, Config(delay=1.0))[0] == (5.0, Config(delay=1.0), True)


def test_an_argument_that_nothing_gives_is_named():
    class Lost(AnyKernel):
        def __init__(self, depth): ...

    with pytest.raises(TypeError, match=r"Lost takes depth, which ToyCall does not have.*depth_for"):
        Lost.entry_for(CALL)
