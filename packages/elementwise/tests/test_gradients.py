"""Gradients against torch's autograd, at kinks and ties, and the arguments that training code passes."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

from tileops import elementwise
from tileops.elementwise.kernels.formulas import DERIVATIVES
from tileops.elementwise.reference_gradients import BY_FORMULA

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])]
KINKS = [-20.5, -6.0, -3.0, -1.0, -0.25, 0.0, 0.25, 1.0, 2.0, 3.0, 6.0, 20.0, 20.5]
SMOOTH = "gelu silu sigmoid tanh selu mish exp expm1 sin cos erf softplus elu"
PIECEWISE = "relu leaky_relu hardswish hardsigmoid hardtanh abs neg sign floor round nan_to_num"


def assert_gradients_agree(name, *arguments, **params):
    """Torch differentiates in float64."""

    def gradients(function, dtype):
        given = [
            one.to(dtype or one.dtype, copy=True).requires_grad_()
            if isinstance(one, torch.Tensor) and one.is_floating_point()
            else one
            for one in arguments
        ]
        y = function(*given, **params)
        leaves = [one for one in given if getattr(one, "requires_grad", False)]
        grad_y = (torch.arange(y.numel(), device=y.device) % 5 - 1.5).view(y.shape).to(y.dtype)
        return torch.autograd.grad(y, leaves, grad_y)

    theirs = getattr(torch, name, None) or getattr(functional, name)
    pairs = zip(gradients(getattr(elementwise, name), None), gradients(theirs, torch.float64), strict=True)
    for actual, truth in pairs:
        tolerances = {"rtol": 2e-5, "atol": 2e-6} if actual.dtype == torch.float32 else {}
        torch.testing.assert_close(actual, truth.to(actual.dtype), equal_nan=True, **tolerances)


def grid(device, axes):
    return [
        t.contiguous() for t in torch.meshgrid(*[torch.tensor(KINKS, device=device)] * axes, indexing="ij")
    ]


def test_the_spec_the_kernels_and_the_reference_have_the_same_formulas():
    assert set(elementwise.PointwiseBwdOp.spec.params[0].choices) == DERIVATIVES.keys() == BY_FORMULA.keys()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "params"),
    [
        *((name, {}) for name in f"{SMOOTH} {PIECEWISE}".split()),
        ("gelu", {"approximate": "tanh"}),
        ("elu", {"alpha": 2.5}),
        ("softplus", {"beta": 2.0, "threshold": 4.0}),
        ("hardtanh", {"min_val": 0.25, "max_val": 6.0}),
        *(("pow", {"exponent": exponent}) for exponent in (0, 2, 3, 4, -1)),
    ],
    ids=str,
)
def test_a_function_of_one_tensor(name, params, device):
    assert_gradients_agree(name, *grid(device, 1), **params)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["log", "log1p", "sqrt", "rsqrt", "reciprocal"])
def test_at_zero_a_gradient_may_be_infinite(name, device):
    assert_gradients_agree(name, grid(device, 1)[0].abs())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "params"),
    [
        *((name, {}) for name in ("add", "mul", "div", "maximum", "minimum")),
        *((name, {"alpha": 3}) for name in ("add", "sub")),
        ("div", {"rounding_mode": "floor"}),
    ],
    ids=str,
)
def test_a_function_of_two_tensors(name, params, device):
    assert_gradients_agree(name, *grid(device, 2), **params)


@pytest.mark.parametrize("device", DEVICES)
def test_powers_and_remainders(device):
    a, b = grid(device, 2)
    assert_gradients_agree("pow", a.abs() / 4, b.abs() / 4)
    assert_gradients_agree("remainder", a, b.where(b != 0, 7))


@pytest.mark.parametrize("device", DEVICES)
def test_the_functions_of_three_operands(device):
    a, b, c = grid(device, 3)
    for name, *arguments in [
        ("clamp", a, b, c),
        ("clamp", a, b),
        ("clamp", a, None, c),
        ("clamp", a, -1, 3),
        ("clamp", a, None, 0.25),
        ("lerp", a, b, c),
        ("lerp", a, b, 0.25),
        ("where", c > 0, a, b),
        ("where", c > 0, 2.0, b),
        ("masked_fill", a, c > 0, -7.0),
        ("masked_fill", a, c > 0, torch.tensor(-7.0, device=device)),
    ]:
        assert_gradients_agree(name, *arguments)


@pytest.mark.parametrize("device", DEVICES)
def test_an_operand_that_is_broadcast_or_promoted_gets_its_own_shape_and_dtype(device):
    a, b = grid(device, 2)
    assert_gradients_agree("mul", a, b[0].bfloat16())
    assert_gradients_agree("add", a[:, :1], b[:1])
    assert_gradients_agree("mul", a, b.int())


@pytest.mark.parametrize("device", DEVICES)
def test_a_sum_saves_nothing(device):
    x = torch.ones(4, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail):
        elementwise.add(x, x).backward(x.detach())
    assert x.grad.tolist() == [2.0] * 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["relu", "silu", "hardtanh"])
def test_inplace_writes_the_input_and_has_its_gradient(name, device):
    leaf = grid(device, 1)[0].requires_grad_()
    x = leaf.clone()
    y, expected = getattr(elementwise, name)(x, inplace=True), getattr(functional, name)(leaf)
    assert y is x
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), leaf), torch.autograd.grad(expected.sum(), leaf))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("decimals", [2, -1])
def test_round_takes_decimals(decimals, device):
    x = torch.tensor([0.125, -0.135, 15.0, 25.0, 1234.567, torch.inf], device=device)
    assert torch.equal(elementwise.round(x, decimals=decimals), x.round(decimals=decimals))


@pytest.mark.parametrize("device", ["meta", *DEVICES])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_cpu_tensor_without_axes_may_stand_beside_any_device(dtype, device):
    x, two = torch.ones(3, dtype=torch.bfloat16, device=device), torch.tensor(2.0, dtype=dtype)
    for y in elementwise.mul(x, two), elementwise.mul(two, x), elementwise.clamp(x, two):
        assert (y.device, y.dtype) == (x.device, x.dtype)
        assert y.is_meta or y.tolist() == [2.0] * 3
    with pytest.raises(TypeError, match="float64"):  # That is what torch would compute in.
        elementwise.eq(x.long(), two.double())


@pytest.mark.parametrize("device", DEVICES)
def test_what_was_clamped_to_a_16_bit_bound_keeps_its_gradient(device):
    x = torch.tensor([0.1, -0.1, 0.2], dtype=torch.bfloat16, device=device, requires_grad=True)
    elementwise.clamp(x, -0.1, 0.1).sum().backward()
    assert x.grad.tolist() == [1, 1, 0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("shape", "slopes"),
    [((2, 3, 13), (3,)), ((13, 3), (3,)), ((3, 3, 3), (3,)), ((2, 13), (1,)), ((13,), ()), ((), (1,))],
    ids=str,
)
def test_prelu_has_a_slope_for_each_channel_of_axis_1(shape, slopes, device):
    x = torch.tensor(KINKS * 6)[: math.prod(shape)].view(shape)
    weight = torch.tensor([0.25, -2.0, 0.0])[: math.prod(slopes)].view(slopes)
    expected = x.clone()
    for at in itertools.product(*map(range, shape)):
        expected[at] *= 1 if x[at] > 0 else weight[at[1]] if weight.numel() > 1 else weight.item()
    assert torch.equal(elementwise.prelu(x.to(device), weight.to(device)).cpu(), expected)
    assert_gradients_agree("prelu", x.to(device), weight.to(device))


def test_prelu_follows_autocast():
    x, weight = torch.randn(2, 3, 5).bfloat16(), torch.randn(3)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(elementwise.prelu(x, weight), torch.nn.functional.prelu(x, weight))


@pytest.mark.parametrize("shape", [(3,), (3, 2), (2, 4, 3)], ids=str)
def test_prelu_refuses_slopes_for_another_axis(shape):
    with pytest.raises(ValueError, match="PReLUFwdOp"):
        elementwise.prelu(torch.ones(shape), torch.ones(3))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fill", [-7.5, -math.inf, math.nan])
def test_masked_fill_takes_a_tensor_of_any_dtype_and_value(fill, device):
    a, b = grid(device, 2)
    x, mask, value = a.bfloat16(), b[0] > 0, torch.tensor(fill, device=device)
    y = elementwise.masked_fill(x, mask, value)
    torch.testing.assert_close(y, x.masked_fill(mask, fill), rtol=0, atol=0, equal_nan=True)
    assert_gradients_agree("masked_fill", a, mask, value)
