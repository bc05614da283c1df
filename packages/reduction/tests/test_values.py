"""The reductions and scans against torch's of the same name, on shapes that reach each of their paths."""

import math

import pytest
import torch

from tileops import reduction
from tileops.core import accuracy

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])]
INF, NAN = math.inf, math.nan
ONE_AXIS = [
    ((), 0),
    ((5, 1), 1),
    ((1031, 3), 1),
    ((37, 101, 53), 1),
    ((37, 101, 53), -1),
    ((300, 1032), 1),
    ((3, 100003), 1),
    ((70, 9, 264), 1),
    ((2051, 520), 0),
    ((100003, 8), 0),
    ((2, 50021, 3), 1),
]
SEVERAL_AXES = [
    ((9, 5, 77), (0, 2)),
    ((300, 3, 2, 7), (0, -2)),
    ((3, 2, 5, 2, 9001), (0, 2, 4)),
    ((7, 33), ()),
]


def torchs(name):
    return getattr(torch, name, None) or getattr(torch.linalg, name)


def small_integers(shape, dtype, device, low=-3, high=4):
    """They are full of ties, and their sums are exact in any order."""
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def normal(shape, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.float32) for name in ("sum", "amin", "argmin", "cumsum")),
        *((name, torch.bfloat16) for name in ("amax", "argmax", "count_nonzero")),
        *((name, torch.bool) for name in ("sum", "cumsum")),
        ("amax", torch.int8),
        ("argmax", torch.int64),
    ],
    ids=str,
)
def test_exact_over_any_axes(name, dtype, device):
    several = [] if name.startswith(("arg", "cum")) else SEVERAL_AXES
    for shape, dim in ONE_AXIS + several:
        x = small_integers(shape, dtype, device)
        x = x << 40 if dtype == torch.int64 else x
        assert_same(getattr(reduction, name)(x, dim), torchs(name)(x, dim))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["prod", "cumprod"])
def test_products_of_signs_are_exact(name, device):
    for shape, dim in ONE_AXIS:
        x = small_integers(shape, torch.float32, device, 0, 2) * 2 - 1
        assert_same(getattr(reduction, name)(x, dim), torchs(name)(x, dim))


@pytest.mark.parametrize("device", DEVICES)
def test_one_element_decides_all_and_any(device):
    for shape, dim in ONE_AXIS[1:]:
        rare = small_integers(shape, torch.int32, device, 0, shape[dim]) == 0
        assert_same(reduction.any(rare, dim), rare.any(dim))
        assert_same(reduction.any(rare, ()), rare.any(()))
        assert_same(reduction.all(~rare, dim), (~rare).all(dim))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "params"),
    [
        *((name, {}) for name in ("mean", "std", "logsumexp")),
        ("var_mean", {"correction": 0}),
        *(("vector_norm", {"ord": order}) for order in (2, 1, 0, 3, -1.5, INF, -INF)),
    ],
    ids=str,
)
def test_close_over_any_axes(name, params, device):
    for shape, dim in ONE_AXIS[2:] + SEVERAL_AXES[:-1]:
        x = normal(shape, device)
        expected = accuracy.expect(lambda x, dim=dim: torchs(name)(x, dim=dim, **params), [x])
        expected.check(getattr(reduction, name)(x, dim=dim, **params))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_mean_far_above_the_deviation_cancels_nothing(dim, device):
    x = normal((4100, 4104), device) + 1e4
    torch.testing.assert_close(reduction.var(x, dim), x.double().var(dim).float(), rtol=1e-3, atol=0)
    assert not reduction.var(torch.full_like(x, 1e4 / 3), dim).any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["amax", "argmax", "argmin", "logsumexp"])
def test_nan_and_infinity_win_as_in_torch(name, device):
    x = normal((6, 70001), device).to(torch.bfloat16 if "max" in name else torch.float32)
    x[0], x[1], x[2, [69999, 9, 40000]], x[3, [50000, 5]], x[3, 60000] = -INF, INF, NAN, INF, NAN
    x[4, [70000, 3]], x[5, :-1] = INF, -INF
    for tensor, dim in ((x, 1), (x.T.contiguous(), 0)):
        assert_same(getattr(reduction, name)(tensor, dim), torchs(name)(tensor, dim))


@pytest.mark.parametrize("device", DEVICES)
def test_permutations_and_slices(device):
    x = small_integers((6, 40, 64), torch.float32, device)
    for view in (x.permute(2, 0, 1), x.transpose(0, 1), x[:, -1], x[..., :30], x[:, ::2], x[:1].expand_as(x)):
        for dim in (0, 1, -1, None):
            assert_same(reduction.sum(view, dim), view.sum(dim))
            assert_same(reduction.argmin(view, dim), view.argmin(dim))


@pytest.mark.parametrize("device", DEVICES)
def test_dtype_converts_first(device):
    x = small_integers((9, 300), torch.bfloat16, device) * 0.75
    assert_same(reduction.sum(x, 1, True, dtype=torch.float32), x.sum(1, True, dtype=torch.float32))
    assert_same(reduction.cumsum(x, 1, dtype=torch.int32), x.cumsum(1, dtype=torch.int32))


@pytest.mark.gpu
@pytest.mark.full
def test_one_row_past_int32():
    x = torch.zeros(2**31 + 4099, dtype=torch.int8, device="cuda")
    x[-2], x[2**31 - 1], x[5] = 7, 3, 1
    assert (reduction.argmax(x).item(), reduction.sum(x).item()) == (len(x) - 2, 11)
    assert reduction.cumsum(x, 0, dtype=torch.int8)[[4, 2**31 - 2, -3, -1]].tolist() == [0, 1, 4, 11]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: reduction.amax(x, 0),
        lambda x: reduction.argmax(x),
        lambda x: reduction.vector_norm(x, INF, 0),
        lambda x: reduction.sum(x, 2),
        lambda x: reduction.sum(x, (1, -1)),
        lambda x: reduction.softmax(x, -3),
        lambda x: reduction.cumsum(x, 0, dtype=torch.float64),
        lambda x: reduction.mean(x.int()),
    ],
)
def test_a_call_that_has_no_answer_is_refused(call):
    with pytest.raises(ValueError, match="FwdOp"):
        call(torch.ones(0, 3))


@pytest.mark.gpu
@pytest.mark.usefixtures("batch_invariant")
def test_under_batch_invariance_a_row_has_the_same_bits_among_any_others():
    logits = torch.randn(300, 8200, generator=torch.Generator().manual_seed(0)).cuda() * 4
    labels = torch.arange(300, device="cuda")

    def results(rows):
        losses = reduction.cross_entropy(logits[rows], labels[rows], reduction="none")
        return torch.stack([losses, reduction.sum(logits[rows], -1)])

    together = results(slice(None))
    for rows in slice(5, 6), slice(3, 40):
        assert torch.equal(results(rows), together[:, rows])
