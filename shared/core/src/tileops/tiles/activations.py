"""Activation functions and their derivatives, as expressions of one float32 value. NaN stays NaN."""

import math
from typing import Any

from tileops.tiles.language import T
from tileops.tiles.maths import QUICK, Precise

_CUBIC = 0.044715
_TWICE_ROOT = 2 * math.sqrt(2 / math.pi)


def activate(name: str, x: Any, maths: Precise = QUICK) -> Any:
    """Return ``relu``, ``silu``, ``gelu`` or ``gelu_tanh`` of ``x``."""
    if name == "relu":
        return T.Select(x < 0, T.float32(0), x)
    return x * _gate(name, x, maths)


def backpropagate(name: str, x: Any, grad: Any, maths: Precise = QUICK) -> Any:
    """Return ``grad`` times the derivative of the activation at ``x``."""
    if name == "relu":
        return T.Select(x <= 0, T.float32(0), grad)
    gate = _gate(name, x, maths)
    if name == "gelu":
        slope = maths.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    elif name == "silu":
        slope = gate * (1 - gate)
    else:
        slope = gate * (1 - gate) * _TWICE_ROOT * (1 + 3 * _CUBIC * x * x)
    return grad * (gate + x * slope)


def _gate(name: str, x: Any, maths: Precise) -> Any:
    """Each smooth activation is ``x`` times a gate that rises from 0 to 1."""
    if name == "gelu":
        return maths.normal_cdf(x)
    if name == "silu":
        return maths.sigmoid(x)
    if name == "gelu_tanh":
        return maths.sigmoid(_TWICE_ROOT * x * (1 + _CUBIC * x * x))  # (1 + tanh(y)) / 2 is sigmoid(2y).
    raise ValueError(f"unknown activation {name!r}")
