"""Gradients, and the refusal of those that an op cannot give."""

import dataclasses

import pytest
import torch
import torch.utils.checkpoint
import toy_family as toy
from torch.autograd import forward_ad
from toy_family import AccumulateFwdOp, ScaleFwdOp, SquareFwdOp, TwiceFwdOp, ViewFwdOp

from tileops.core import BUILTIN


@pytest.fixture
def x():
    return torch.arange(12.0).reshape(3, 4).requires_grad_()


@pytest.mark.parametrize("bias_wanted", [True, False, None], ids=["wanted", "frozen", "absent"])
def test_the_backward_op_gets_the_params_and_what_is_needed(x, bias_wanted, monkeypatch):
    seen = []
    reference = toy.ScaleBwdOp.reference
    monkeypatch.setattr(toy.ScaleBwdOp, "reference", lambda op, g: seen.append(op.params) or reference(op, g))
    bias = None if bias_wanted is None else torch.zeros(4, requires_grad=bias_wanted)
    ScaleFwdOp(5.0)(x, bias).sum().backward()
    assert seen == [{"factor": 5.0, "needs_bias": bool(bias_wanted)}]
    assert x.grad.eq(5).all()
    assert not bias_wanted or bias.grad.eq(3).all()


def test_saved_inputs_a_buffer_and_an_output_without_gradient(x):
    calls = torch.zeros(1)
    y, peak = SquareFwdOp()(x, calls)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * x)
    assert calls.item() == 1
    assert not peak.requires_grad
    assert not calls.requires_grad


def test_an_output_that_forward_reshaped_may_be_changed_in_place(x):
    assert ScaleFwdOp(target=BUILTIN)(x).relu_().requires_grad


def test_a_composition_is_differentiated_by_its_stages_or_by_its_backward(x):
    class Declared(TwiceFwdOp):
        spec = dataclasses.replace(TwiceFwdOp.spec, name="DeclaredFwdOp", backward=ScaleFwdOp.spec.backward)

    assert torch.autograd.grad(TwiceFwdOp(3.0)(x).sum(), x)[0].eq(9).all()
    assert torch.autograd.grad(Declared(3.0)(x).sum(), x)[0].eq(3).all()


def test_without_a_backward_only_the_backward_pass_raises(x):
    y = ViewFwdOp()(x)
    with pytest.raises(NotImplementedError, match="ViewFwdOp has no gradient for x"):
        y.sum().backward()


def test_a_second_derivative_names_the_backward_op(x):
    [grad] = torch.autograd.grad(SquareFwdOp()(x)[0].sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="SquareBwdOp has no gradient"):
        grad.sum().backward()


def test_no_gradient_passes_a_write_unnoticed(x):
    total = torch.zeros(2, 3, 4)
    op = AccumulateFwdOp(target=BUILTIN)
    op(total[0], x)
    op(total[0], x)
    assert torch.equal(total[0], 2 * x)
    with pytest.raises(NotImplementedError, match="AccumulateFwdOp writes total in place"):
        total.sum().backward()


def test_a_leaf_that_requires_grad_is_written_only_without_grad(x):
    before = x.detach().clone()
    with pytest.raises(ValueError, match="total is written in place"):
        AccumulateFwdOp()(x, before)
    with torch.no_grad():
        AccumulateFwdOp()(x, before)
    assert torch.equal(x, 2 * before)


@pytest.mark.parametrize("op", [ScaleFwdOp(), TwiceFwdOp()], ids=repr)
def test_forward_mode_raises(op):
    x = torch.ones(3, 4)
    op(x)
    with forward_ad.dual_level():
        assert torch.equal(op(x), op.reference(x))
        with pytest.raises(NotImplementedError, match="ScaleFwdOp does not support forward-mode"):
            op(forward_ad.make_dual(x, x))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(op, (x,), (x,))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func(x):
    x = x.detach()
    gradient = torch.func.grad(lambda x: SquareFwdOp()(x)[0].sum())
    batch = torch.stack([x, -x])
    assert torch.equal(gradient(x), 2 * x)
    assert torch.equal(torch.vmap(ScaleFwdOp(target=BUILTIN))(batch), 2 * batch)
    scaled = torch.func.grad(lambda x: (ScaleFwdOp()(x) * x).sum())
    assert torch.equal(torch.vmap(scaled)(batch), 4 * batch)
    with pytest.raises(NotImplementedError, match="SquareBwdOp has no gradient"):
        torch.func.grad(lambda x: gradient(x).sum())(x)


def test_checkpointing(x):
    torch.utils.checkpoint.checkpoint(SquareFwdOp(), x, use_reentrant=False)[0].sum().backward()
    assert torch.equal(x.grad, 2 * x)
