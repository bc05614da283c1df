"""Activation functions and their derivatives, as expressions of one float32 value. NaN stays NaN."""

import math

from tileops.tiles.language import Expr, T
from tileops.tiles.maths import QUICK, Precise

# The tanh approximation of GELU: tanh(sqrt(2 / pi) * (x + _CUBIC * x**3)).
_CUBIC = 0.044715
_TWICE_SCALE = 2 * math.sqrt(2 / math.pi)


def activate(name: str, x: Expr, maths: Precise = QUICK) -> Expr:
    """Return ``relu``, ``silu``, ``gelu`` or ``gelu_tanh`` of ``x``."""
    if name == "relu":
        return T.Select(x < 0, T.float32(0), x)
    return x * _gate(name, x, maths)


def backpropagate(name: str, x: Expr, grad: Expr, maths: Precise = QUICK) -> Expr:
    """Return ``grad`` times the derivative of the activation at ``x``."""
    if name == "relu":
        return T.Select(x <= 0, T.float32(0), grad)
    gate = _gate(name, x, maths)
    if name == "gelu":
        gate_derivative = maths.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    elif name == "silu":
        gate_derivative = gate * (1 - gate)
    else:
        gate_derivative = gate * (1 - gate) * _TWICE_SCALE * (1 + 3 * _CUBIC * x * x)
    return grad * (gate + x * gate_derivative)


def _gate(name: str, x: Expr, maths: Precise) -> Expr:
    """Each smooth activation is ``x`` times a gate that rises from 0 to 1."""
    if name == "gelu":
        return maths.normal_cdf(x)
    if name == "silu":
        return maths.sigmoid(x)
    if name == "gelu_tanh":
        return maths.sigmoid(_TWICE_SCALE * x * (1 + _CUBIC * x * x))  # (1 + tanh(y)) / 2 is sigmoid(2y).
    raise ValueError(f"unknown activation {name!r}")
