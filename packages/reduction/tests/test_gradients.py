"""Gradients against torch's autograd, with zeros and ties, and the arguments that training code passes."""

import math

import pytest
import torch
from torch.nn import functional

from tileops import reduction

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])]


def rows(device):
    """Rows with no zero, with one, with two, of zeros, of equal values, and with tied extremes."""
    x = torch.rand(6, 70, generator=torch.Generator().manual_seed(0)) * 0.4 + 0.8
    x[:, ::3] *= -1
    x[1, 40] = x[2, 0] = x[2, 69] = x[3] = 0
    x[4] = 1
    x[5, [1, 33]], x[5, [2, 64]] = 2, -2
    return x.to(device)


def assert_agrees(name, x, *arguments, **params):
    """Results and gradients, where torch computes in float64."""

    def run(function, dtype):
        leaf = x.to(dtype, copy=True).requires_grad_()
        given = [t.to(dtype) if torch.is_tensor(t) and t.is_floating_point() else t for t in arguments]
        found = function(leaf, *given, **params)
        ys = found if isinstance(found, tuple) else (found,)
        grads = [(torch.arange(y.numel(), device=y.device) % 5 - 1.5).view(y.shape).to(dtype) for y in ys]
        return [t.float() for t in (*ys, *torch.autograd.grad(ys, leaf, grads))]

    theirs = next(getattr(one, name) for one in (functional, torch, torch.linalg) if hasattr(one, name))
    actual, truth = run(getattr(reduction, name), torch.float32), run(theirs, torch.float64)
    torch.testing.assert_close(actual, truth, rtol=1e-4, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dim", [-1, 0])
@pytest.mark.parametrize(
    "name", ["sum", "mean", "prod", "amax", "amin", "var", "std", "var_mean", "cumsum", "cumprod"]
)
def test_along_an_axis(name, dim, device):
    assert_agrees(name, rows(device) if dim else rows(device).T.contiguous(), dim)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("order", [2, 1, 3, 0.5, -1, math.inf, -math.inf])
def test_a_norm(order, device):
    assert_agrees("vector_norm", rows(device), order, -1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["sum", "mean", "amax", "var"])
def test_over_several_axes_and_over_all(name, device):
    x = rows(device).view(6, 7, 10)
    assert_agrees(name, x, (0, 2), keepdim=True)
    assert_agrees(name, x.transpose(0, 1), (0, 1, 2))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["sum", "mean", "prod", "cumsum", "cumprod"])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0)], ids=str)
def test_without_axes_or_elements(name, shape, device):
    assert_agrees(name, torch.full(shape, 2.0, device=device), 0)


@pytest.mark.parametrize("name", ["sum", "mean", "cumsum"])
def test_a_linear_op_saves_nothing(name):
    with torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail):
        assert getattr(reduction, name)(torch.ones(4, requires_grad=True), 0).requires_grad


@pytest.mark.parametrize("name", ["var", "std", "var_mean"])
def test_a_variance_takes_each_of_torchs_forms(name):
    x = rows("cpu")
    for arguments in (), (False,), (1, False), (1, True, True):
        assert_agrees(name, x, *arguments)
    for params in {"unbiased": False}, {"correction": None}, {"correction": 2, "keepdim": True}:
        assert_agrees(name, x, dim=1, **params)
    with pytest.raises(TypeError, match="unbiased or correction, not both"):
        getattr(reduction, name)(x, unbiased=True, correction=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", ["mean", "sum", "none"])
def test_a_loss_with_class_weights(how, device):
    x = rows(device)
    labels = torch.tensor([3, -100, 69, 0, 3, 5], device=device)
    weight = torch.linspace(0, 2, 70, device=device)
    assert_agrees("nll_loss", x, labels, reduction=how)
    assert_agrees("nll_loss", x, labels, weight, reduction=how)
    for smoothing in 0.0, 0.2:
        assert_agrees("cross_entropy", x, labels, weight, reduction=how, label_smoothing=smoothing)
    pixels = labels.view(2, 3).clamp(0, 69)
    assert_agrees("cross_entropy", x.view(2, 70, 3), pixels, weight, reduction=how, ignore_index=3)
    with pytest.raises(ValueError, match="dtype must be that of the input or float32"):
        reduction.cross_entropy(x, labels, weight, dtype=torch.int32)
