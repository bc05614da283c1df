"""Values, indices and gradients against an oracle that walks each window, on the CPU and on a GPU."""

import itertools
import math
from functools import partial

import pytest
import torch

from tileops import pool
from tileops.core import accuracy
from tileops.pool.ops import windowed

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FORMATS = pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])


def sliding(length, kernel, stride, padding, dilation=1, ceil_mode=False):
    """Each window's taps, up to the end of the padding."""
    windows = []
    for start in range(-padding, length, stride):
        overhang = start + (kernel - 1) * dilation + 1 - (length + padding)
        if overhang < (stride if ceil_mode else 1):
            windows.append(range(start, length + padding, dilation)[:kernel])
    return windows


def adaptive(length, count):
    return [range(math.floor(i * length / count), math.ceil((i + 1) * length / count)) for i in range(count)]


def walk(x, axes, reduce):
    """Stack ``reduce(values, positions, taps)`` over the windows, which are the product of ``axes``."""
    sizes = x.shape[2:]
    grid = torch.arange(sizes.numel()).view(sizes)
    results = []
    for window in itertools.product(*axes):
        inside = [[at for at in taps if 0 <= at < size] for taps, size in zip(window, sizes, strict=True)]
        positions = torch.stack([grid[at] for at in itertools.product(*inside)])
        results.append(reduce(x.flatten(2)[..., positions], positions, math.prod(map(len, window))))
    return torch.stack(results, -1).unflatten(-1, [len(windows) for windows in axes])


def argmax(values, positions, taps):
    """The last NaN, or else the first maximum."""
    order = torch.arange(len(positions))
    first = order.where(values == values.amax(-1, keepdim=True), len(order)).amin(-1)
    return positions[order.where(values.isnan(), -1).amax(-1).where(values.isnan().any(-1), first)]


def placed(x, device, channels_last):
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    return x.detach().to(device).requires_grad_()


def check(function, oracle, x, device, channels_last):
    """Hold the values and the gradient to the oracle's, and both to the input's memory format."""
    grad = torch.randn(oracle(x).shape, generator=torch.Generator().manual_seed(1)).to(x.dtype)

    def with_gradient(x, grad):
        wide = x.double().requires_grad_()
        with torch.enable_grad():
            y = oracle(wide)
        return y.to(x.dtype), torch.autograd.grad(y, wide, grad.double())[0].to(x.dtype)

    given = placed(x, device, channels_last)
    y = function(given)
    results = y, torch.autograd.grad(y, given, grad.to(device))[0]
    expected = accuracy.expect(with_gradient, [x, grad])
    expected.check(results)
    expected.check((function(given.detach()), results[1]))
    assert all((one.movedim(1, -1) if channels_last else one).is_contiguous() for one in results)


def check_maximum(function, axes, shape, dtype, device, channels_last):
    """The values have many ties, some NaN, and a channel of -inf."""
    x = torch.randint(-9, 3, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    x[0, 0] = -math.inf
    x[1, 1][x[1, 1] == -9] = math.nan
    indices = walk(x, axes, argmax)
    assert function(placed(x, device, channels_last), return_indices=True)[1].cpu().equal(indices)
    check(
        function,
        lambda x: x.flatten(2).gather(2, indices.flatten(2)).view_as(indices),
        x,
        device,
        channels_last,
    )


def normal(shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


# For each axis: its length, and its windows' kernel, stride, padding and dilation.
SLIDING = {
    "rows-of-vectors": ([(9, 3, 2, 1, 1), (16, 3, 2, 1, 1)], False, torch.bfloat16),
    "odd-rows": ([(7, 3, 2, 1, 1), (13, 3, 2, 1, 1)], False, torch.bfloat16),
    "past-the-padding": ([(6, 3, 2, 1, 1), (9, 4, 3, 1, 1)], True, torch.float32),
    "last-window-dropped": ([(5, 2, 2, 1, 1)], True, torch.float16),
    "gaps": ([(24, 2, 3, 0, 1)], False, torch.float16),
    "volume": ([(4, 2, 1, 1, 1), (5, 1, 2, 0, 1), (8, 2, 2, 0, 1)], False, torch.float32),
    "large": ([(13, 7, 3, 3, 1), (21, 9, 4, 2, 1)], True, torch.float32),
    "large-volume": ([(5, 3, 2, 1, 1), (6, 4, 2, 2, 1), (9, 5, 3, 0, 1)], True, torch.float16),
    "whole-plane": ([(5, 5, 1, 0, 1), (7, 7, 2, 0, 1)], False, torch.bfloat16),
    "longer-than-a-cta": ([(2500, 1100, 700, 300, 1)], False, torch.float32),
}
DILATED = {
    "dilated": ([(9, 2, 2, 1, 3), (12, 3, 1, 1, 2)], True, torch.float16),
    "large-dilated": ([(19, 6, 2, 3, 2), (30, 8, 3, 2, 3)], True, torch.float32),
}


@pytest.mark.parametrize("device", DEVICES)
@FORMATS
@pytest.mark.parametrize("name", SLIDING | DILATED)
def test_max_pool(name, channels_last, device):
    axes, ceil_mode, dtype = (SLIDING | DILATED)[name]
    sizes, *window = zip(*axes, strict=True)
    function = getattr(pool, f"max_pool{len(axes)}d")
    windows = [sliding(*axis, ceil_mode) for axis in axes]

    def pooled(x, **named):
        return function(x, *window, ceil_mode, **named)

    check_maximum(pooled, windows, (2, 8, *sizes), dtype, device, channels_last)


DIVISORS = {
    "padded": ({}, lambda values, _, taps: values.sum(-1) / taps),
    "unpadded": ({"count_include_pad": False}, lambda values, *_: values.mean(-1)),
    "fixed": ({"divisor_override": -5}, lambda values, *_: values.sum(-1) / -5),
}


@pytest.mark.parametrize("device", DEVICES)
@FORMATS
@pytest.mark.parametrize(
    ("name", "divisor"),
    [
        *((name, "padded") for name in SLIDING),
        *((name, "unpadded") for name in ("past-the-padding", "large")),
        ("odd-rows", "fixed"),
    ],
)
def test_avg_pool(name, divisor, channels_last, device):
    axes, ceil_mode, dtype = SLIDING[name]
    sizes, *window, _ = zip(*axes, strict=True)
    function = getattr(pool, f"avg_pool{len(axes)}d")
    windows = [sliding(*axis, ceil_mode) for axis in axes]
    named, mean = DIVISORS[divisor]
    x = normal((2, 8, *sizes), dtype)
    check(
        lambda x: function(x, *window, ceil_mode, **named),
        lambda x: walk(x, windows, mean),
        x,
        device,
        channels_last,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("op_type", [pool.AvgPool1dFwdOp, pool.AvgPool2dFwdOp])
def test_the_references_gradient_counts_the_padding_with_the_channels_last(op_type):
    rank = 1 if op_type is pool.AvgPool1dFwdOp else 2
    op, windows = op_type(3, 2, 1), [sliding(7, 3, 2, 1)] * rank
    x = normal((2, 8, *[7] * rank), torch.float64)
    given = placed(x, "cuda", channels_last=True)
    truth = walk(x.requires_grad_(), windows, DIVISORS["padded"][1])
    found, expected = (
        torch.autograd.grad(y.sum(), of)[0] for y, of in ((op.reference(given), given), (truth, x))
    )
    torch.testing.assert_close(found.cpu(), expected)


@pytest.mark.parametrize("device", DEVICES)
@FORMATS
@pytest.mark.parametrize(
    ("sizes", "outputs"),
    [((10, 23), (3, 5)), ((3, 5), (7, 5)), ((7, 7), (1, 1)), ((33, 70), (1, 1)), ((40, 90), (2, 1))],
    ids=str,
)
def test_adaptive_pool(sizes, outputs, channels_last, device):
    windows = list(map(adaptive, sizes, outputs))
    shape = (2, 6, *sizes)

    def maximum(x, **named):
        return pool.adaptive_max_pool2d(x, outputs, **named)

    def mean(x):
        return walk(x, windows, lambda values, *_: values.mean(-1))

    check_maximum(maximum, windows, shape, torch.float32, device, channels_last)
    check(
        lambda x: pool.adaptive_avg_pool2d(x, outputs),
        mean,
        normal(shape, torch.float32),
        device,
        channels_last,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sizes", [(1, 7), (1, 8), (3, 3), (5, 9)], ids=str)
def test_the_gradient_of_planes_that_end_inside_a_vector(sizes, device):
    windows = [adaptive(size, 1) for size in sizes]
    shape = (3, 19, *sizes)
    maximum = partial(pool.adaptive_max_pool2d, output_size=1)
    check_maximum(maximum, windows, shape, torch.float16, device, False)
    mean = partial(pool.adaptive_avg_pool2d, output_size=1)
    check(mean, lambda x: x.mean((2, 3), keepdim=True), normal(shape, torch.float16), device, False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("chunk_size", "offsets"),
    [(64, None), (4, None), (200, None), (16, [0, 0, 1, 17, 17, 49, 150]), (16, [0, 5, 100]), (16, [0, 0])],
    ids=str,
)
def test_mean_pooling(chunk_size, offsets, device):
    x = normal((1 if offsets else 2, 150, 2, 12), torch.float32)
    cu_seqlens = offsets and torch.tensor(offsets, device=device)
    bounds = offsets or [0, 150]
    rows = (150 + (len(bounds) - 1) * (chunk_size - 1)) // chunk_size

    def oracle(x):
        spans = [
            (at, min(at + chunk_size, b))
            for a, b in itertools.pairwise(bounds)
            for at in range(a, b, chunk_size)
        ]
        means = [x[:, start:end].mean(1) for start, end in spans]
        return torch.stack(means + [x[:, :0].sum(1)] * (rows - len(means)), 1)

    check(lambda x: pool.mean_pooling(x, chunk_size, cu_seqlens), oracle, x, device, channels_last=False)


@pytest.mark.gpu
def test_offsets_of_64_bits(monkeypatch):
    """The programs for huge tensors, on small ones. No other test has these params, so no plan serves."""
    monkeypatch.setattr(windowed, "_INT32_OFFSETS", 0)
    shape = (2, 3, 11, 14)
    windows = [sliding(size, 2, 1, 1) for size in shape[2:]]
    maximum = partial(pool.max_pool2d, kernel_size=2, stride=1, padding=1)
    check_maximum(maximum, windows, shape, torch.float32, "cuda", channels_last=True)
    windows = [adaptive(size, 4) for size in shape[2:]]
    maximum = partial(pool.adaptive_max_pool2d, output_size=4)
    check_maximum(maximum, windows, shape, torch.float32, "cuda", channels_last=False)
