"""Each pointwise function against torch's of the same name, on the values where they could differ."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

from tileops import elementwise
from tileops.core import building_for, stated_facts

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])]
FLOATS = [torch.float16, torch.bfloat16, torch.float32]
INF = math.inf
ACTIVATIONS = "relu gelu silu sigmoid tanh leaky_relu elu selu softplus mish hardswish hardsigmoid hardtanh"
MATHS = "exp expm1 log log1p sqrt rsqrt reciprocal sin cos erf"
EXACT = "abs neg sign floor ceil round trunc isnan isinf isfinite nan_to_num logical_not"
BINARY = "add sub mul div remainder floor_divide maximum minimum eq ne lt le gt ge"
LOGICAL, BITWISE = ([f"{kind}_{word}" for word in ("and", "or", "xor")] for kind in ("logical", "bitwise"))


def torch_function(name):
    return getattr(torch, name, None) or getattr(functional, name)


def every_value(dtype, device):
    """All values of a 16-bit dtype. For float32 those of both, with random low bits in half of them."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device)
    if dtype != torch.float32:
        return bits.view(dtype)
    values = torch.cat([bits.view(narrow).float() for narrow in FLOATS[:2]])
    noise = torch.rand(len(values), generator=torch.Generator().manual_seed(0)).to(device)
    return torch.cat([values, values * (1 - noise / 512)])


def every_pair(dtype, device):
    generator = torch.Generator().manual_seed(0)
    if dtype.is_floating_point:
        sizes = [0, 0.1, 0.5, 1, 2, 3, 7, 33, 1000, torch.finfo(dtype).tiny, torch.finfo(dtype).max, INF]
        values = torch.cat(
            [
                torch.tensor([*sizes, *(-s for s in sizes), math.nan]),
                4 * torch.randn(103, generator=generator),
            ]
        )
    else:
        big = [] if dtype.itemsize < 8 else [2**40 + 1, -(2**50)]
        values = torch.tensor([*range(-20, 21), 127, *big])
    return [t.contiguous().to(device, dtype) for t in torch.meshgrid(values, values, indexing="ij")]


def assert_rounds(actual, truth, floor=1e-35):
    """Within one ulp of each element; in float32, within eight."""
    info = torch.finfo(actual.dtype)
    rtol = info.eps * (8 if actual.dtype == torch.float32 else 1)
    atol = max(floor, info.tiny * info.eps)
    torch.testing.assert_close(actual, truth.to(actual.dtype), rtol=rtol, atol=atol, equal_nan=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("name", "params"),
    [
        *((name, {}) for name in f"{ACTIVATIONS} {MATHS}".split()),
        ("gelu", {"approximate": "tanh"}),
        ("leaky_relu", {"negative_slope": -0.3}),
        ("elu", {"alpha": 2.5}),
        ("softplus", {"beta": 4.0, "threshold": 3.0}),
        ("hardtanh", {"min_val": 0.25, "max_val": 6.0}),
    ],
    ids=str,
)
def test_a_function_rounds_right_at_every_value(name, params, dtype):
    x = every_value(dtype, "cuda")
    # Far below 0, GELU is a difference from 1: in the truth, and in float32 as torch computes it too.
    floor = 1e-35 if name != "gelu" else 1e-6 if dtype == torch.float32 else 1e-9
    assert_rounds(getattr(elementwise, name)(x, **params), torch_function(name)(x.double(), **params), floor)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", EXACT.split())
def test_an_exact_function_is_exact(name, device):
    for dtype in FLOATS[1:]:
        x = every_value(dtype, device)
        assert_same(getattr(elementwise, name)(x), torch_function(name)(x))


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("name", [*BINARY.split(), "pow", *LOGICAL])
def test_a_binary_function_on_every_pair(name, dtype):
    a, b = every_pair(dtype, "cuda")
    actual, truth = getattr(elementwise, name)(a, b), torch_function(name)(a.double(), b.double())
    assert actual.dtype == torch_function(name)(a, b).dtype
    (assert_same if actual.dtype == torch.bool else assert_rounds)(actual, truth)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "dtype", "params"),
    [
        *(
            (name, torch.int64, {})
            for name in ("mul", "remainder", "floor_divide", "maximum", "lt", "bitwise_xor")
        ),
        *((name, torch.int8, {}) for name in ("mul", "remainder", "minimum", "ge", "bitwise_and")),
        *((name, torch.bool, {}) for name in ("add", "bitwise_or")),
        ("sub", torch.uint8, {"alpha": 3}),
        ("div", torch.int32, {}),
        ("div", torch.int32, {"rounding_mode": "trunc"}),
        ("div", torch.int32, {"rounding_mode": "floor"}),
        ("div", torch.float32, {"rounding_mode": "trunc"}),
    ],
    ids=str,
)
def test_integers_are_exact(name, dtype, params, device):
    a, b = every_pair(dtype, device)
    b = b.masked_fill(b == 0, 1) if "div" in name or name == "remainder" else b
    assert_same(getattr(elementwise, name)(a, b, **params), torch_function(name)(a, b, **params))


CALLS = {
    "a scalar is not rounded": lambda f, x, n: f.mul(x, 0.1),
    "but is for a comparison": lambda f, x, n: f.eq(x, 0.1),
    "and for a remainder": lambda f, x, n: f.remainder(x.clamp(-9, 9), 0.7),
    "a float promotes integers": lambda f, x, n: f.gt(n, 2.5),
    "a large integer": lambda f, x, n: f.add(n, 2**60 + 1),
    "a mask of bits": lambda f, x, n: f.bitwise_and(n.to(torch.uint8), 15),
    "not of bits": lambda f, x, n: f.bitwise_not(n),
    "not of bools": lambda f, x, n: f.bitwise_not(n > 0),
    "signs of integers": lambda f, x, n: f.mul(f.sign(n), f.abs(f.neg(n))),
    "mixed float dtypes": lambda f, x, n: f.add(x, x.T.half()),
    "no axes, no promotion": lambda f, x, n: f.mul(x, torch.full((), 3.0, device=x.device)),
    "times a mask": lambda f, x, n: f.mul(x, x.T > 0),
    "zeros of either sign": lambda f, x, n: torch.stack([f.div(x, 0.0), f.div(x, -0.0)]),
    "squares": lambda f, x, n: f.pow(x, 2),
    "roots": lambda f, x, n: f.pow(x.float(), 0.5),
    "where": lambda f, x, n: f.where(x > 0, x, x.T.float()),
    "where of scalars": lambda f, x, n: f.where(x > 0, 0.0, -INF),
    "where of integers": lambda f, x, n: f.where(n > 0, -100, n),
    "fill": lambda f, x, n: f.masked_fill(x, x[:, 3] > 0, -INF),
    "fill of bools": lambda f, x, n: f.masked_fill(n > 0, n < -5, True),
    "clamp below": lambda f, x, n: f.clamp(x, min=0.1),
    "clamp crossed": lambda f, x, n: f.clamp(n, 5, -5),
    "clamp by tensors": lambda f, x, n: f.clamp(x, x.T, x[40]),
    "lerp's ends": lambda f, x, n: f.lerp(x, x.T, (x[30] > 0).to(x.dtype)),
    "stated infinities": lambda f, x, n: f.nan_to_num(x, 1.0, 2.0, -3.0),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_scalars_and_promotion_are_torchs(call, device):
    x, n = every_pair(torch.bfloat16, device)[0], every_pair(torch.int64, device)[0]
    assert_same(call(elementwise, x, n), call(torch, x, n))


@pytest.mark.parametrize("name", [*BINARY.split(), "pow", *LOGICAL, *BITWISE])
def test_the_spec_gives_torchs_dtype_or_refuses(name):
    dtypes = [*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int64]
    tensors = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ((), (2,))]
    scalars = [] if "imum" in name or name in LOGICAL else [2, 1.5]
    served = 0
    for a, b in itertools.product(tensors, [*tensors, *scalars]):
        try:  # On meta tensors, only the spec answers.
            ours = getattr(elementwise, name)(a.to("meta"), b.to("meta") if torch.is_tensor(b) else b)
        except (TypeError, ValueError):
            continue
        served += 1
        assert ours.dtype == torch_function(name)(a, b).dtype, (a, b)
    assert served >= 64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: elementwise.add(x, x[:2]), "do not broadcast"),
        (lambda x: elementwise.add(x, None), "other"),
        (lambda x: elementwise.add(x.int(), 1, alpha=0.5), "alpha"),
        (lambda x: elementwise.AddFwdOp(scalar=1)(x, x), "present"),
        (lambda x: elementwise.clamp(x), "present"),
        (lambda x: elementwise.hardtanh(x, 1.0, 0.0), "min_val"),
        (lambda x: elementwise.silu_and_mul(x), "2 . N"),
    ],
)
def test_a_bad_call_says_why(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(3))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: elementwise.masked_fill(x.half(), x.bool(), -1e9),
        lambda x: elementwise.where(x.bool(), 300, x),
        lambda x: elementwise.clamp(x, 300),
        lambda x: elementwise.add(x, 2**70),
    ],
)
def test_a_scalar_that_would_overflow_is_refused_before_a_launch(call):
    with building_for(stated_facts(90), compile=False), pytest.raises(ValueError, match="must fit"):
        call(torch.empty(3, dtype=torch.uint8, device="meta"))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, zero: elementwise.mul(x, zero),
        lambda x, zero: elementwise.where(x > 0, zero, x),
        lambda x, zero: elementwise.clamp(x, max=zero),
        lambda x, zero: elementwise.masked_fill(x, x > 0, zero),
        lambda x, zero: elementwise.nan_to_num(x * torch.nan, zero),
    ],
)
def test_a_zero_keeps_its_sign_after_a_call_with_the_other(call):
    assert [call(torch.ones(1), zero).signbit().item() for zero in (0.0, -0.0, 0.0)] == [False, True, False]


def test_where_rounds_a_scalar_past_float16s_range():
    x = torch.ones(2, dtype=torch.float16)
    y = elementwise.where(torch.tensor([True, False]), x, -1e9)
    assert y.dtype == torch.float16
    assert y.tolist() == [1, -math.inf]
