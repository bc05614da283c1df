"""The pointwise formulas' gradients in plain torch, for `tileops.elementwise.reference.pointwise_bwd`.

Each takes the result's gradient and three arguments of its shape, and gives one gradient an argument.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_aten = torch.ops.aten
_SELU = 1.6732632423543772, 1.0507009873554805

Gradients = Callable[[Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]


def _unary(gradient: Callable[[Tensor, Tensor], Tensor]) -> Gradients:
    return lambda g, a, b, c: [gradient(g, a)]


def _flat(g: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Sequence[Tensor]:
    return [torch.zeros_like(g)] * 2


def _maximum(g: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Sequence[Tensor]:
    share = torch.where(a == b, g / 2, g)
    return share.masked_fill(a < b, 0), share.masked_fill(a > b, 0)


def _pow(g: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Sequence[Tensor]:
    return (g * b * a ** (b - 1)).masked_fill(b == 0, 0), g * (a**b * a.log()).masked_fill(
        (a == 0) & (b >= 0), 0
    )


def _clamp(g: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Sequence[Tensor]:
    return g.where((a >= b) & (a <= c), 0), g.where((a < b) & (b < c), 0), g.where((a > c) | (c < b), 0)


BY_FORMULA: dict[str, Gradients] = {
    **dict.fromkeys(("sign", "floor", "ceil", "trunc", "trunc_divide", "floor_divide"), _flat),
    **dict.fromkeys(("round", "round_to_fraction", "round_to_multiple"), _flat),
    "relu": _unary(lambda g, a: g.masked_fill(a <= 0, 0)),
    "silu": _unary(_aten.silu_backward),
    "gelu": _unary(_aten.gelu_backward),
    "gelu_tanh": _unary(lambda g, a: _aten.gelu_backward(g, a, approximate="tanh")),
    "mish": _unary(_aten.mish_backward),
    "hardsigmoid": _unary(_aten.hardsigmoid_backward),
    "hardswish": _unary(_aten.hardswish_backward),
    "selu": _unary(lambda g, a: _aten.elu_backward(g, *_SELU, 1, False, a)),
    "sigmoid": _unary(lambda g, a: g * a.sigmoid() * (-a).sigmoid()),
    "tanh": _unary(lambda g, a: g / a.cosh() ** 2),
    "exp": _unary(lambda g, a: g * a.exp()),
    "expm1": _unary(lambda g, a: g * a.exp()),
    "log": _unary(torch.div),
    "log1p": _unary(lambda g, a: g / (1 + a)),
    "sin": _unary(lambda g, a: g * a.cos()),
    "cos": _unary(lambda g, a: -g * a.sin()),
    "erf": _unary(lambda g, a: g * 2 / math.sqrt(math.pi) * (-a * a).exp()),
    "sqrt": _unary(lambda g, a: g / (2 * a.sqrt())),
    "rsqrt": _unary(lambda g, a: -0.5 * g * a.rsqrt() ** 3),
    "reciprocal": _unary(lambda g, a: -g / a / a),
    "square": _unary(lambda g, a: g * 2 * a),
    "cube": _unary(lambda g, a: g * 3 * a * a),
    "neg": _unary(lambda g, a: -g),
    "abs": _unary(lambda g, a: g * a.sign()),
    "nan_to_num": _unary(lambda g, a: g.where(a.isfinite(), 0)),
    "leaky_relu": lambda g, a, slope, c: (g.where(a > 0, g * slope), (g * a).masked_fill(a > 0, 0)),
    "elu": lambda g, a, alpha, c: [torch.where(a <= 0, g * alpha * a.exp(), g)],
    "softplus": lambda g, a, beta, threshold: [g.where(a * beta > threshold, g * (a * beta).sigmoid())],
    "hardtanh": lambda g, a, low, high: [g.masked_fill((a <= low) | (a >= high), 0)],
    "add": lambda g, a, b, alpha: (g, g * alpha),
    "sub": lambda g, a, b, alpha: (g, -g * alpha),
    "mul": lambda g, a, b, c: (g * b, g * a),
    "div": lambda g, a, b, c: (g / b, -g * (a / b / b)),
    "pow": _pow,
    "remainder": lambda g, a, b, c: (g, -g * a.div(b, rounding_mode="floor")),
    "maximum": _maximum,
    "minimum": lambda g, a, b, c: _maximum(g, -a, -b, c),
    "where": lambda g, a, b, c: (torch.zeros_like(g), g.where(a != 0, 0), g.where(a == 0, 0)),
    "clamp": _clamp,
    "lerp": lambda g, a, end, weight: (g * (1 - weight), g * weight, g * (end - a)),
}
