"""The scalar function of each pointwise op, and its derivatives.

A formula takes ``m``, the precise or fast math functions as its dtype allows, and then its arguments. Those
are all float32, or all of one integer type.

A formula's derivative with respect to an argument takes ``m``, the gradient ``g`` of the result, and those of
the formula's arguments ``a``, ``b`` and ``c`` that it names. Where there is a kink, it chooses as torch does.
"""

import inspect
import math
import operator
from collections.abc import Callable
from functools import cache, partial

from tileops.tiles import Expr, T, pin
from tileops.tiles.activations import activate, backpropagate
from tileops.tiles.maths import Precise, cuda, infinity, is_float, larger, smaller

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805

ROUNDS_SCALARS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "remainder", "clamp_grad_a"})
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
    "round_to_fraction": lambda m, x, power: Precise().divide(cuda("rintf", x * power), power),
    "round_to_multiple": lambda m, x, power: cuda("rintf", Precise().divide(x, power)) * power,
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
    "hardtanh": _clamp,
    "lerp": _lerp,
    "chain": lambda m, g, slope: T.Select(slope == 0, slope, g * slope),
}


def _only(condition: Expr, value: Expr) -> Expr:
    return T.Select(condition, value, T.float32(0))


def _unchanged(m: Precise, g: Expr) -> Expr:
    return g


def _zero(m: Precise, g: Expr) -> Expr:
    return T.float32(0)


def _of_activation(name: str) -> Callable[..., Expr]:
    return lambda m, g, a: backpropagate(name, a, g, m)


def _sigmoid_slope(m: Precise, x: Expr) -> Expr:
    small = pin(m.sigmoid(-T.abs(x)))  # On the other side, 1 - sigmoid would cancel.
    return small * (1 - small)


def _of_mish(m: Precise, g: Expr, a: Expr) -> Expr:
    e = pin(m.exp(T.min(a, 20)))
    rest = pin(m.divide(2, e * (e + 2) + 2))  # 1 - tanh(softplus(a))
    tanh = pin(e * (e + 2) * 0.5 * rest)
    return T.Select(a > 20, g, g * (tanh + a * m.sigmoid(a) * rest * (1 + tanh)))


def _shared_on_ties(g: Expr, a: Expr, b: Expr, loses: Expr) -> Expr:
    return T.Select(loses, T.float32(0), T.Select(a == b, g * 0.5, g))


DERIVATIVES: dict[str, tuple[Callable[..., Expr], ...]] = {
    **{name: (_of_activation(name),) for name in ("relu", "silu", "gelu", "gelu_tanh")},
    **dict.fromkeys(("sign", "floor", "ceil", "trunc", "round"), (_zero,)),
    **dict.fromkeys(("round_to_fraction", "round_to_multiple"), (_zero,)),
    **dict.fromkeys(("trunc_divide", "floor_divide"), (_zero, _zero)),
    **dict.fromkeys(("exp", "expm1"), (lambda m, g, a: g * m.exp(a),)),
    "log": (lambda m, g, a: Precise().divide(g, a),),
    "log1p": (lambda m, g, a: Precise().divide(g, 1 + a),),
    "sin": (lambda m, g, a: g * m.cos(a),),
    "cos": (lambda m, g, a: -g * m.sin(a),),
    "erf": (lambda m, g, a: g * (2 / math.sqrt(math.pi)) * m.exp(-a * a),),
    "tanh": (lambda m, g, a: g * 4 * _sigmoid_slope(m, 2 * a),),
    "sigmoid": (lambda m, g, a: g * _sigmoid_slope(m, a),),
    "sqrt": (lambda m, g, a: g * 0.5 * cuda("rsqrtf", a),),
    "rsqrt": (lambda m, g, a: -0.5 * g * Precise().divide(cuda("rsqrtf", a), a),),
    "reciprocal": (lambda m, g, a: -Precise().divide(Precise().divide(g, a), a),),
    "square": (lambda m, g, a: g * 2 * a,),
    "cube": (lambda m, g, a: g * 3 * a * a,),
    "neg": (lambda m, g: -g,),
    "abs": (lambda m, g, a: g * _sign(m, a),),
    "leaky_relu": (
        lambda m, g, a, b: T.Select(a > 0, g, g * b),
        lambda m, g, a: T.Select(a > 0, T.float32(0), g * a),
    ),
    "elu": (lambda m, g, a, b: T.Select(a <= 0, g * b * m.exp(a), g),),
    "selu": (lambda m, g, a: _SELU_SCALE * T.Select(a <= 0, g * _SELU_ALPHA * m.exp(a), g),),
    "softplus": (lambda m, g, a, b, c: T.Select(a * b > c, g, g * m.sigmoid(a * b)),),
    "mish": (_of_mish,),
    "hardsigmoid": (lambda m, g, a: _only(T.abs(a) < 3, g * (1 / 6)),),
    "hardswish": (lambda m, g, a: T.Select(a <= -3, T.float32(0), T.Select(a < 3, g * (a / 3 + 0.5), g)),),
    "hardtanh": (lambda m, g, a, b, c: T.Select(T.Or(a <= b, a >= c), T.float32(0), g),),
    "nan_to_num": (lambda m, g, a: _only(T.abs(a) < infinity(), g),),
    "add": (_unchanged, lambda m, g, c: g * c),
    "sub": (_unchanged, lambda m, g, c: -g * c),
    "mul": (lambda m, g, b: g * b, lambda m, g, a: g * a),
    "div": (
        lambda m, g, b: Precise().divide(g, b),
        lambda m, g, a, b: -g * Precise().divide(Precise().divide(a, b), b),
    ),
    "pow": (
        lambda m, g, a, b: _only(b != 0, g * b * m.pow(a, b - 1)),
        lambda m, g, a, b: g * T.Select(T.And(a == 0, b >= 0), T.float32(0), m.pow(a, b) * Precise().log(a)),
    ),
    "remainder": (_unchanged, lambda m, g, a, b: -g * _floor_divmod(m, a, b, remainder=False)),
    "maximum": (
        lambda m, g, a, b: _shared_on_ties(g, a, b, loses=a < b),
        lambda m, g, a, b: _shared_on_ties(g, a, b, loses=b < a),
    ),
    "minimum": (
        lambda m, g, a, b: _shared_on_ties(g, a, b, loses=a > b),
        lambda m, g, a, b: _shared_on_ties(g, a, b, loses=b > a),
    ),
    "where": (_zero, lambda m, g, a: _only(a != 0, g), lambda m, g, a: _only(a == 0, g)),
    "clamp": (
        lambda m, g, a, b, c: _only(T.And(a >= b, a <= c), g),
        lambda m, g, a, b, c: _only(T.And(a < b, b < c), g),
        lambda m, g, a, b, c: _only(T.Or(a > c, c < b), g),
    ),
    "lerp": (lambda m, g, c: g * (1 - c), lambda m, g, c: g * c, lambda m, g, a, b: g * (b - a)),
}


def _derivative_name(formula: str, argument: int) -> str:
    return f"{formula}_grad_{'abc'[argument]}"


FORMULAS |= {
    _derivative_name(formula, argument): derivative
    for formula, derivatives in DERIVATIVES.items()
    for argument, derivative in enumerate(derivatives)
}


@cache
def derivative_of(formula: str, argument: int) -> tuple[str, tuple[int, ...]]:
    """Return a derivative's name among the formulas, and which of the formula's arguments it reads."""
    name = _derivative_name(formula, argument)
    _, _, *read = inspect.signature(FORMULAS[name]).parameters
    return name, tuple(map("abc".index, read))


def passes_through(formula: str, argument: int) -> bool:
    """Return whether that argument's gradient is the result's."""
    return DERIVATIVES[formula][argument] is _unchanged
