"""Softmax and cross-entropy against torch and autograd, for each way that a row is cached."""

import math

import pytest
import torch
from torch.nn import functional

from tileops import reduction
from tileops.core import accuracy

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])]
INF = math.inf


def normal(shape, dtype, device, seed=0):
    return (3 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(device, dtype)


def check_with_gradient(ours, torchs, x):
    def both(function):
        def run(x, grad):
            leaf = x.clone().requires_grad_()
            with torch.enable_grad():
                y = function(leaf)
            return y.detach(), *torch.autograd.grad(y, leaf, grad.to(y.dtype))

        return run

    inputs = [x, normal(torchs(x).shape, x.dtype, x.device, seed=1)]
    accuracy.expect(both(torchs), inputs).check(both(ours)(*inputs))


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "dtype"), [("softmax", torch.bfloat16), ("log_softmax", torch.float32)], ids=str
)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        *(((rows, width), 1) for rows, width in ((999, 1), (70001, 13), (3001, 1029), (9, 8197), (5, 50257))),
        ((3, 151936), 1),
        ((2, 2500003), 1),
        ((37, 101, 53), 1),
        ((3001, 264), 0),
    ],
    ids=str,
)
def test_any_axis_and_length(name, dtype, shape, dim):
    x = normal(shape, dtype, "cuda")
    check_with_gradient(lambda x: getattr(reduction, name)(x, dim), lambda x: getattr(torch, name)(x, dim), x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dim", [1, 0])
def test_masked_rows(dim, device):
    x = torch.full((4, 131072), -INF, device=device)
    x[0, -1], x[1], x[2, 7] = -1e4, torch.finfo(x.dtype).min, INF
    y = reduction.softmax(x, 1) if dim else reduction.softmax(x.T.contiguous(), 0).T
    assert (y[0, -1], y[0].sum()) == (1, 1)
    assert (y[1] == 1 / 131072).all()
    assert y[2:].isnan().all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_wider_result(device):
    x = normal((33, 1003), torch.bfloat16, device)
    check_with_gradient(
        lambda x: reduction.softmax(x, 1, torch.float32), lambda x: x.softmax(1, torch.float32), x
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dim", "keepdim"), [((0, 2), False), (1, True)], ids=str)
def test_logsumexp_over_other_axes(dim, keepdim, device):
    x = normal((5, 7, 9), torch.float32, device)
    check_with_gradient(
        lambda x: reduction.logsumexp(x, dim, keepdim), lambda x: x.logsumexp(dim, keepdim), x
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("shape", "dtype", "params"),
    [
        ((9, 262144), torch.bfloat16, {"label_smoothing": 0.1}),
        ((9, 50257), torch.float32, {"reduction": "none", "ignore_index": 3}),
        ((70001, 5), torch.float32, {"reduction": "sum", "label_smoothing": 1.0}),
        ((4, 11, 3, 5), torch.float32, {}),
        ((11,), torch.float32, {}),
    ],
    ids=str,
)
def test_cross_entropy(shape, dtype, params, device):
    x, classes = normal(shape, dtype, device), shape[min(1, len(shape) - 1)]
    labels = torch.randint(classes, shape[:1] + shape[2:] if len(shape) > 1 else (), device=device)
    labels.view(-1)[1::4], labels.view(-1)[2::4], labels.view(-1)[3::4] = (
        params.get("ignore_index", -100),
        0,
        classes - 1,
    )
    ours, torchs = (
        lambda x, f=f: f(x, labels, **params) for f in (reduction.cross_entropy, functional.cross_entropy)
    )
    check_with_gradient(ours, torchs, x)


@pytest.mark.parametrize("device", DEVICES)
def test_labels_that_name_no_class(device):
    x = normal((4, 11), torch.float32, device).requires_grad_()
    each = reduction.cross_entropy(x, torch.tensor([11, -1, -100, 2], device=device), reduction="none")
    assert each.isnan().tolist() == [True, True, False, False]
    assert each[2] == 0
    nothing = reduction.cross_entropy(x, torch.full((4,), -100, device=device))
    assert nothing.isnan()
    assert not torch.autograd.grad(nothing, x)[0].any()


@pytest.mark.gpu
def test_a_class_out_of_range_spoils_only_its_own_gradient():
    x = normal((2, 11), torch.float32, "cuda").requires_grad_()
    (grad,) = torch.autograd.grad(reduction.cross_entropy(x, torch.tensor([2**32 + 1, 1], device="cuda")), x)
    assert grad[0].isnan().all()
    assert grad[1].isfinite().all()


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_upcasts_as_in_torch(device):
    x, labels = normal((9, 304), torch.bfloat16, device).requires_grad_(), torch.arange(9, device=device)
    with torch.autocast(device, torch.bfloat16):
        for name in ("softmax", "sum", "mean", "cumsum"):
            assert getattr(reduction, name)(x, 1).dtype == getattr(torch, name)(x, 1).dtype
        loss = reduction.cross_entropy(x, labels)
    expected = functional.cross_entropy(x.float(), labels)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one, x)[0] for one in (loss, expected)))


def test_autocast_does_not_narrow_float64():
    with torch.autocast("cpu"), pytest.raises(TypeError, match="float64"):
        reduction.nll_loss(normal((2, 3), torch.float64, "cpu"), torch.arange(2))
