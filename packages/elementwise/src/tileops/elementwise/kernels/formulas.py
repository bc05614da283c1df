"""What each pointwise op makes of one element.

A formula gets the functions that suit its result, then its arguments. Those are all float32, or all of one
integer type.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tileops.tiles import T, pin
from tileops.tiles.activations import activate
from tileops.tiles.maths import Precise, cuda, infinity, is_float, larger, smaller

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

ROUND_NUMBERS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "remainder"})
"""As in torch, these see a number as a float tensor would hold it. The others get it in float32."""


def _like(x: Any, number: float) -> Any:
    return T.cast(number, x.dtype)


def _activation(name: str, m: Precise, x: Any) -> Any:
    return activate(name, x, m)


def _elu(m: Precise, x: Any, alpha: Any) -> Any:
    return T.Select(x > 0, x, alpha * m.expm1(x))


def _softplus(m: Precise, x: Any, beta: Any, threshold: Any) -> Any:
    return T.Select(x * beta > threshold, x, m.divide(m.log1p(pin(m.exp(x * beta))), beta))


def _mish(m: Precise, x: Any) -> Any:
    grown = pin(m.exp(x))
    above = grown * (grown + 2)  # tanh(log(1 + e)) is e (e + 2) / (e (e + 2) + 2).
    return T.Select(x > 20, x, x * m.divide(above, above + 2))


def _clamp(m: Precise, x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else larger(x, low)
    return x if high is None else smaller(x, high)


def _hardsigmoid(m: Precise, x: Any) -> Any:
    return _clamp(m, x + 3, T.float32(0), T.float32(6)) * (1 / 6)


def _nan_to_num(m: Precise, x: Any, nan: Any, posinf: Any, neginf: Any) -> Any:
    return T.Select(T.isnan(x), nan, T.Select(T.abs(x) == infinity(), T.Select(x > 0, posinf, neginf), x))


def _lerp(m: Precise, x: Any, end: Any, weight: Any) -> Any:
    # From the nearer end, so that weights of 0 and 1 are exact.
    return T.Select(T.abs(weight) < 0.5, x + weight * (end - x), end - (end - x) * (1 - weight))


def _floored(m: Precise, a: Any, b: Any, part: int) -> Any:
    """Return the quotient, rounded down (``part`` 0), or what remains (1)."""
    if not is_float(a.dtype):
        return (T.floordiv, T.floormod)[part](a, b)

    def floored(whole: Any, left: Any) -> Any:
        over = T.And(left != 0, (left < 0) != (b < 0))
        return T.Select(over, left + b, left) if part else T.Select(over, whole - 1, whole)

    # While the quotient is a small integer, one multiply-add gives the remainder exactly; fmod is a loop.
    exact = Precise().divide
    whole = pin(cuda("truncf", exact(a, b)))
    left = cuda("fmodf", a, b)
    slow = floored(cuda("rintf", exact(a - left, b)), left)
    slow = slow if part else T.Select(b == 0, whole, slow)
    small = T.And(T.abs(whole) < 2**20, T.abs(b) < infinity())
    return T.if_then_else(small, floored(whole, cuda("fmaf", -whole, b, a)), slow)


def _truncated(m: Precise, a: Any, b: Any) -> Any:
    return cuda("truncf", Precise().divide(a, b)) if is_float(a.dtype) else T.truncdiv(a, b)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda m, *values: function(*values)


def _method(name: str) -> Callable[..., Any]:
    return lambda m, *values: getattr(m, name)(*values)


FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: partial(_activation, name) for name in ("relu", "silu", "gelu", "gelu_tanh")},
    **{name: _method(name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "erf", "tanh", "pow")},
    **{name: _plain(partial(cuda, f"{name}f")) for name in ("sqrt", "rsqrt", "floor", "ceil", "trunc")},
    **{name: _plain(getattr(operator, name)) for name in ("neg", "mul", "eq", "ne", "lt", "le", "gt", "ge")},
    "sigmoid": _method("sigmoid"),
    "leaky_relu": lambda m, x, slope: T.Select(x > 0, x, x * slope),
    "elu": _elu,
    "selu": lambda m, x: _SELU_SCALE * _elu(m, x, _SELU_ALPHA),
    "softplus": _softplus,
    "mish": _mish,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda m, x: x * _hardsigmoid(m, x),
    "abs": _plain(lambda x: T.abs(x)),
    "sign": lambda m, x: T.Select(x > 0, _like(x, 1), T.Select(x < 0, _like(x, -1), _like(x, 0))),
    "round": _plain(partial(cuda, "rintf")),
    "reciprocal": _plain(partial(cuda, "__frcp_rn")),
    "square": lambda m, x: x * x,
    "cube": lambda m, x: x * x * x,
    "isnan": lambda m, x: T.isnan(x),
    "isinf": lambda m, x: T.abs(x) == infinity(),
    "isfinite": lambda m, x: T.abs(x) < infinity(),
    "nan_to_num": _nan_to_num,
    "add": lambda m, a, b, alpha: a + alpha * b,
    "sub": lambda m, a, b, alpha: a - alpha * b,
    "div": _plain(Precise().divide),
    "trunc_divide": _truncated,
    "floor_divide": partial(_floored, part=0),
    "remainder": partial(_floored, part=1),
    "maximum": _plain(larger),
    "minimum": _plain(smaller),
    "logical_not": lambda m, x: x == 0,
    "logical_and": lambda m, a, b: T.And(a != 0, b != 0),
    "logical_or": lambda m, a, b: T.Or(a != 0, b != 0),
    "logical_xor": lambda m, a, b: (a != 0) != (b != 0),
    "bitwise_not": _plain(operator.invert),
    "bitwise_and": _plain(operator.and_),
    "bitwise_or": _plain(operator.or_),
    "bitwise_xor": _plain(operator.xor),
    "where": lambda m, condition, a, b: T.Select(condition != 0, a, b),
    "clamp": _clamp,
    "lerp": _lerp,
}
