"""The references against the definition of a convolution."""

import itertools
import math
import random

import pytest
import torch

from tileops.convolution import Conv1dFwdOp, Conv2dFwdOp, Conv3dFwdOp

OPS = {1: Conv1dFwdOp, 2: Conv2dFwdOp, 3: Conv3dFwdOp}
ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: z.clamp(min=0),
    "silu": lambda z: z / (1 + (-z).exp()),
    "gelu": lambda z: z * (1 + (z / math.sqrt(2)).erf()) / 2,
    "gelu_tanh": lambda z: z * (1 + (math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)).tanh()) / 2,
}


def by_definition(x, weight, stride, before, dilation, groups, out):
    """One output pixel and one tap at a time."""
    x, weight = x.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))
    y = x.new_zeros(*x.shape[:2], weight.shape[1], *out)
    for pixel, tap in itertools.product(
        *(itertools.product(*map(range, sizes)) for sizes in (out, weight.shape[3:]))
    ):
        at = [p * s - b + t * d for p, s, b, t, d in zip(pixel, stride, before, tap, dilation, strict=True)]
        if all(0 <= i < size for i, size in zip(at, x.shape[3:], strict=True)):
            y[(..., *pixel)] += torch.einsum("bgi,goi->bgo", x[(..., *at)], weight[(..., *tap)])
    return y.flatten(1, 2)


@pytest.mark.parametrize("seed", range(18))
def test_results_and_gradients_follow_the_definition(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rank, groups, activation = seed % 3 + 1, draw.randint(1, 3), list(ACTIVATIONS)[seed % 5]
    kernel, stride, dilation, before = ([draw.randint(low, 3) for _ in range(rank)] for low in (1, 1, 1, 0))
    reach = [d * (k - 1) for d, k in zip(dilation, kernel, strict=True)]
    padding, after = tuple(before), before
    if seed % 4 == 0:
        padding, stride, before, after = (
            "same",
            [1] * rank,
            [r // 2 for r in reach],
            [-(-r // 2) for r in reach],
        )
    sizes = [r + draw.randint(2, 4) for r in reach]
    out = [
        len(range(0, n + b + a - r, s))
        for n, b, a, r, s in zip(sizes, before, after, reach, stride, strict=True)
    ]
    shapes = (2, 2 * groups, *sizes), (3 * groups, 2, *kernel), (3 * groups,), (2, 3 * groups, *out)
    x, weight, bias, residual = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]

    given = x.movedim(1, -1).contiguous().movedim(-1, 1) if seed % 2 else x
    y = OPS[rank](stride, padding, dilation, groups, activation=activation)(given, weight, bias, residual)
    z = (
        by_definition(x, weight, stride, before, dilation, groups, out)
        + bias.view(-1, *[1] * rank)
        + residual
    )
    expected = ACTIVATIONS[activation](z)
    torch.testing.assert_close(y, expected, rtol=1e-5, atol=1e-5)
    grad = torch.randn_like(y)
    grads = torch.autograd.grad(y, inputs, grad), torch.autograd.grad(expected, inputs, grad)
    torch.testing.assert_close(*grads, rtol=1e-5, atol=2e-5)
