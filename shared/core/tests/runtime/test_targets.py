"""Targets, backends and the torch target."""

from dataclasses import replace

import pytest
import torch
from toy_family import AnyKernel, RowKernel, ScaleFwdOp, SquareFwdOp, ToyKernel, TwiceFwdOp, ViewFwdOp

from tileops import backend
from tileops.backend import BUILTIN, BackendError, OpNotAvailableError, builders, set_default_target
from tileops.core import Op, targets

X = torch.arange(12.0).reshape(3, 4)
CUDA = torch.device("cuda", 0)


def sevens(op, binding, device):
    return lambda x, *others: torch.full_like(x, 7)


def test_the_torch_target_claims_only_the_cpu():
    op = ScaleFwdOp()
    assert torch.equal(op(X), 2 * X)
    assert (op.last_call.target, op.last_call.kernels) == ("torch", ())
    assert targets.resolve(None, CUDA) == BUILTIN
    assert targets.resolve("torch", CUDA) == "torch"


@pytest.mark.parametrize("axes_of", [X, X[:1]], ids=["strided", "contiguous"])
def test_the_torch_target_returns_new_contiguous_tensors(axes_of):
    y = ViewFwdOp()(axes_of)
    assert torch.equal(y, axes_of.T)
    assert y.is_contiguous()
    assert y.untyped_storage().data_ptr() != X.untyped_storage().data_ptr()


def test_autocast_does_not_reach_the_reference():
    class ByMatmul(ScaleFwdOp):
        def reference(self, x, bias):
            return x @ (2 * torch.eye(4))

    with torch.autocast("cpu"):
        assert torch.equal(ByMatmul()(X + 0.001), 2 * (X + 0.001))


def test_an_ops_own_target_comes_before_the_default_and_that_before_detectors():
    backend.register_kernel_builder("ScaleFwdOp", "acme", sevens)
    op = ScaleFwdOp()
    assert torch.equal(op(X), 2 * X)
    set_default_target("acme")
    assert op(X).eq(7).all()
    assert torch.equal(ScaleFwdOp(target="torch")(X), 2 * X)
    set_default_target(None)
    assert torch.equal(op(X), 2 * X)


def test_a_builder_runs_once_a_shape_and_gets_dense_inputs():
    built, handed = [], []

    def build(op, binding, device):
        built.append((op.factor, binding.indices["M"], device.type))
        return lambda x, bias: handed.append((x.is_contiguous(), bias)) or x.clone()

    backend.register_kernel_builder("ScaleFwdOp", "acme", build)
    for x in (X, X, X.T):
        ScaleFwdOp(5.0, target="acme")(x)
    assert built == [(5.0, 3, "cpu"), (5.0, 4, "cpu")]
    assert handed == [(True, None)] * 3


def test_a_target_may_serve_a_composition_whole_or_by_its_stages():
    backend.register_kernel_builder("ScaleFwdOp", "stages", sevens)
    backend.register_kernel_builder("TwiceFwdOp", "whole", sevens)
    assert TwiceFwdOp(target="stages")(X).eq(7).all()
    assert TwiceFwdOp(target="whole")(X).eq(7).all()


def test_what_nothing_serves_is_not_available():
    class Outside(Op):
        spec = SquareFwdOp.spec

    backend.register_kernel_builder("ScaleFwdOp", "acme", sevens)
    with pytest.raises(OpNotAvailableError, match="SquareFwdOp: target 'acme' does not serve"):
        SquareFwdOp(target="acme")(X)
    with pytest.raises(OpNotAvailableError, match="no kernel of its own"):
        SquareFwdOp(target=BUILTIN)(X)
    with pytest.raises(OpNotAvailableError, match="has no reference"):
        Outside()(X)


def test_a_target_is_held_to_the_spec():
    backend.register_kernel_builder("ViewFwdOp", "acme", sevens)
    with pytest.raises(BackendError, match=r"target 'acme' returned \(\(3, 4\)"):
        ViewFwdOp(target="acme")(X)


def test_two_claims_are_an_error_and_a_failing_detector_is_a_warning():
    backend.register_detector("faulty", lambda device: 1 / 0)
    with pytest.warns(RuntimeWarning, match="detector of target 'faulty'"):
        assert torch.equal(ScaleFwdOp()(X), 2 * X)
    del targets._detectors["faulty"]
    backend.register_detector("acme", lambda device: True)
    with pytest.raises(backend.AmbiguousTargetError, match="acme and torch claim cpu"):
        ScaleFwdOp()(X)


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda: ScaleFwdOp(target="troch"), backend.UnknownTargetError),
        (lambda: ScaleFwdOp(target=torch.device("cpu")), TypeError),
        (lambda: set_default_target("troch"), backend.UnknownTargetError),
        (lambda: backend.register_detector("torch", bool), BackendError),
        (lambda: backend.register_detector(BUILTIN, bool), BackendError),
        (lambda: backend.register_detector("acme", None), TypeError),
        (lambda: backend.register_kernel_builder(ScaleFwdOp, "acme", sevens), TypeError),
        (lambda: backend.register_kernel_type("row", RowKernel), BackendError),
        (lambda: backend.register_kernel_type("new", ToyKernel), TypeError),
    ],
)
def test_bad_names_and_registrations_are_refused(mistake, error):
    with pytest.raises(error):
        mistake()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("ScaelFwdOp", "ScaleFwdOp"),
        ("GemFwdOp", "GemmFwdOp"),
        ("GemmFwdOpp", "GemmFwdOp"),
        ("GemmFwd", "GemmFwdOp"),
        ("ExpFdwOp", "ExpFwdOp"),
        ("RmsNormFwdOp", "RMSNormFwdOp"),
        ("LayerNrmFwdOp", "LayerNormFwdOp"),
        ("rms_norm_fwd", "RMSNormFwdOp"),
        ("ReluFwdOp ", "ReluFwdOp"),
    ],
)
def test_a_misspelt_op_is_refused(typed, meant):
    with pytest.raises(BackendError, match=f"did you mean '{meant}'"):
        backend.register_kernel_builder(typed, "acme", sevens)
    with pytest.raises(backend.UnknownTargetError):
        set_default_target("acme")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["GemmFwdOp", "HadamardTransformFwdOp", "ExpBwdOp", "SelectiveScanFwdOp"])
def test_an_op_of_an_absent_family_is_accepted(name, monkeypatch):
    monkeypatch.setattr(builders, "families", dict)
    backend.register_kernel_builder(name, "acme", sevens)
    assert targets.builder("acme", name) is sevens


@pytest.mark.parametrize("name", ["CeluFwdOp", "GluFwdOp", "GemvFwdOp", "Relu6FwdOp"])
def test_an_op_that_may_be_anothers_warns_and_is_served_once_it_is_defined(name):
    with pytest.warns(RuntimeWarning, match=f"no known op is named '{name}'; did you mean"):
        backend.register_kernel_builder(name, "acme", sevens)
    outside = type(name, (Op,), {"spec": replace(ViewFwdOp.spec, name=name)})
    assert outside(target="acme")(X[:, :3]).eq(7).all()


@pytest.mark.filterwarnings("error")
def test_an_op_that_is_defined_or_installed_is_no_misspelling(tileops_command):
    class SoftMaxFwdOp(Op):
        spec = replace(ViewFwdOp.spec, name="SoftMaxFwdOp")

    backend.register_kernel_builder("SoftMaxFwdOp", "acme", sevens)
    assert SoftMaxFwdOp(target="acme")(X[:, :3]).eq(7).all()
    with pytest.raises(BackendError, match="did you mean 'PlannedFwdOp'"):  # It has a spec and no class.
        backend.register_kernel_builder("PlanedFwdOp", "acme", sevens)


def test_a_backend_adds_a_kernel_to_an_op_in_use():
    class Faster(AnyKernel):
        general = False
        preferred_over = ("row",)

    op = ScaleFwdOp(target=BUILTIN)
    op(X[:1])
    backend.register_kernel_type("faster", Faster)
    op(X[:1])
    assert op.last_call.kernels == ("faster",)


def test_a_broken_backend_warns_and_leaves_nothing(install, monkeypatch):
    good = "from tileops.backend import *\nregister_kernel_builder('*', 'good', lambda *_: lambda x, b: -x)"
    broken = """
from tileops.backend import *
def join():
    register_detector("broken", lambda device: True)
    set_default_target("broken")
    raise OSError("no driver")
"""
    install("[tileops.backends]\na = toy_broken:join\nb = toy_good\n", toy_good=good, toy_broken=broken)
    for name, value in (("_loaded", False), ("_detectors", {}), ("_builders", {})):
        monkeypatch.setattr(targets, name, value)
    with pytest.warns(RuntimeWarning, match="backend 'a'.*no driver"):
        assert torch.equal(ScaleFwdOp()(X), 2 * X)
    assert torch.equal(ScaleFwdOp(target="good")(X), -X)
    with pytest.raises(backend.UnknownTargetError):
        ScaleFwdOp(target="broken")
