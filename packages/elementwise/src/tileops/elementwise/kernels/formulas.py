"""The scalar function of each pointwise op.

A formula takes ``m``, the precise or fast math functions as its dtype allows, and then its arguments. Those
are all float32, or all of one integer type.
"""

import operator
from collections.abc import Callable
from functools import partial

from tileops.tiles import Expr, T, pin
from tileops.tiles.activations import activate
from tileops.tiles.maths import Precise, cuda, infinity, is_float, larger, smaller

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805

ROUNDS_SCALARS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "remainder"})
"""As in torch, these round a scalar to the tensor's float dtype first. The others get it in float32."""


def _constant_like(x: Expr, value: float) -> Expr:
    return T.cast(value, x.dtype)


def _sign(m: Precise, x: Expr) -> Expr:
    return T.Select(x > 0, _constant_like(x, 1), T.Select(x < 0, _constant_like(x, -1), _constant_like(x, 0)))


def _activation(name: str, m: Precise, x: Expr) -> Expr:
    return activate(name, x, m)


def _elu(m: Precise, x: Expr, alpha: Expr) -> Expr:
    return T.Select(x > 0, x, alpha * m.expm1(x))


def _softplus(m: Precise, x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return T.Select(x * beta > threshold, x, m.divide(m.log1p(pin(m.exp(x * beta))), beta))


def _mish(m: Precise, x: Expr) -> Expr:
    e = pin(m.exp(x))
    numerator = e * (e + 2)  # tanh(log(1 + e)) is e (e + 2) / (e (e + 2) + 2).
    return T.Select(x > 20, x, x * m.divide(numerator, numerator + 2))


def _clamp(m: Precise, x: Expr, low: Expr, high: Expr) -> Expr:
    x = x if low is None else larger(x, low)
    return x if high is None else smaller(x, high)


def _hardsigmoid(m: Precise, x: Expr) -> Expr:
    return _clamp(m, x + 3, T.float32(0), T.float32(6)) * (1 / 6)


def _nan_to_num(m: Precise, x: Expr, nan: Expr, posinf: Expr, neginf: Expr) -> Expr:
    return T.Select(T.isnan(x), nan, T.Select(T.abs(x) == infinity(), T.Select(x > 0, posinf, neginf), x))


def _lerp(m: Precise, x: Expr, end: Expr, weight: Expr) -> Expr:
    # Interpolate from the nearer end, so that weights of 0 and 1 are exact.
    return T.Select(T.abs(weight) < 0.5, x + weight * (end - x), end - (end - x) * (1 - weight))


def _floor_divmod(m: Precise, a: Expr, b: Expr, remainder: bool) -> Expr:
    """Return Python's ``a % b`` if ``remainder``, and else its ``a // b``."""
    if not is_float(a.dtype):
        return T.floormod(a, b) if remainder else T.floordiv(a, b)

    def floored(quotient: Expr, rest: Expr) -> Expr:
        """Correct a truncated quotient, or its remainder, where that has not the divisor's sign."""
        wrong_sign = T.And(rest != 0, (rest < 0) != (b < 0))
        if remainder:
            return T.Select(wrong_sign, rest + b, rest)
        return T.Select(wrong_sign, quotient - 1, quotient)

    # While the quotient is a small integer, one FMA gives the remainder exactly; fmod is a loop.
    divide = Precise().divide
    quotient = pin(cuda("truncf", divide(a, b)))
    rest = cuda("fmodf", a, b)
    slow_path = floored(cuda("rintf", divide(a - rest, b)), rest)
    if not remainder:
        slow_path = T.Select(b == 0, quotient, slow_path)
    fast_path = floored(quotient, cuda("fmaf", -quotient, b, a))
    return T.if_then_else(T.And(T.abs(quotient) < 2**20, T.abs(b) < infinity()), fast_path, slow_path)


def _trunc_divide(m: Precise, a: Expr, b: Expr) -> Expr:
    return cuda("truncf", Precise().divide(a, b)) if is_float(a.dtype) else T.truncdiv(a, b)


def _plain(function: Callable[..., Expr]) -> Callable[..., Expr]:
    """Return the formula of a function that has no fast form."""
    return lambda m, *values: function(*values)


def _math(name: str) -> Callable[..., Expr]:
    """Return the formula that calls the math function of this name."""
    return lambda m, *values: getattr(m, name)(*values)


FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: partial(_activation, name) for name in ("relu", "silu", "gelu", "gelu_tanh")},
    **{name: _math(name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "erf", "tanh", "pow")},
    **{name: _plain(partial(cuda, f"{name}f")) for name in ("sqrt", "rsqrt", "floor", "ceil", "trunc")},
    **{name: _plain(getattr(operator, name)) for name in ("neg", "mul", "eq", "ne", "lt", "le", "gt", "ge")},
    "sigmoid": _math("sigmoid"),
    "leaky_relu": lambda m, x, slope: T.Select(x > 0, x, x * slope),
    "elu": _elu,
    "selu": lambda m, x: _SELU_SCALE * _elu(m, x, _SELU_ALPHA),
    "softplus": _softplus,
    "mish": _mish,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda m, x: x * _hardsigmoid(m, x),
    "abs": _plain(lambda x: T.abs(x)),
    "sign": _sign,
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
    "trunc_divide": _trunc_divide,
    "floor_divide": partial(_floor_divmod, remainder=False),
    "remainder": partial(_floor_divmod, remainder=True),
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
