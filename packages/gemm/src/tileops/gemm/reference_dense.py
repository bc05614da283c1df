"""The part of `reference` for dense GEMMs and linear layers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_aten = torch.ops.aten
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
_BACKWARD: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": partial(_aten.threshold_backward, threshold=0),
    "gelu": _aten.gelu_backward,
    "gelu_tanh": partial(_aten.gelu_backward, approximate="tanh"),
    "silu": _aten.silu_backward,
}


def gemm_fwd(a: Tensor, b: Tensor, *, trans_a: bool, trans_b: bool) -> Tensor:
    return torch.matmul(a.T if trans_a else a, b.T if trans_b else b)


def gemm_bwd(
    grad_d: Tensor, a: Tensor, b: Tensor, *, trans_a: bool, trans_b: bool, needs_a: bool, needs_b: bool
) -> tuple[Tensor | None, Tensor | None]:
    a = a.T if trans_a else a
    b = b.T if trans_b else b
    return (
        (b @ grad_d.T if trans_a else grad_d @ b.T) if needs_a else None,
        (grad_d.T @ a if trans_b else a.T @ grad_d) if needs_b else None,
    )


def bmm_fwd(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b)


def bmm_bwd(
    grad_d: Tensor, a: Tensor, b: Tensor, *, needs_a: bool, needs_b: bool
) -> tuple[Tensor | None, Tensor | None]:
    return grad_d @ b.mT if needs_a else None, a.mT @ grad_d if needs_b else None


def linear_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str | None,
) -> Tensor:
    y = functional.linear(x, weight, bias)
    y = ACTIVATIONS[activation](y) if activation else y
    return y if residual is None else y + residual


def linear_act_bwd(
    grad_y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str
) -> Tensor:
    return _BACKWARD[activation](grad_y, functional.linear(x, weight, bias))


def linear_bwd(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None,
    needs_x: bool,
    needs_weight: bool,
    needs_bias: bool,
    needs_residual: bool,
) -> tuple[Tensor | None, ...]:
    grad_z = linear_act_bwd(grad_y, x, weight, bias, activation=activation) if activation else grad_y
    grad_rows, x_rows = (torch.atleast_2d(tensor).flatten(0, -2) for tensor in (grad_z, x))
    return (
        grad_z @ weight if needs_x else None,
        grad_rows.T @ x_rows if needs_weight else None,
        grad_rows.sum(0) if needs_bias else None,
        grad_y if needs_residual else None,
    )


def gated_linear_fwd(x: Tensor, gate_weight: Tensor, up_weight: Tensor, *, activation: str) -> Tensor:
    return ACTIVATIONS[activation](functional.linear(x, gate_weight)) * functional.linear(x, up_weight)


def qkv_linear_fwd(
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    pairs = ((q_weight, q_bias), (k_weight, k_bias), (v_weight, v_bias))
    return tuple(functional.linear(x, weight, bias) for weight, bias in pairs)


def gate_bwd(grad_y: Tensor, gate: Tensor, up: Tensor, *, activation: str) -> tuple[Tensor, Tensor]:
    return _BACKWARD[activation](grad_y * up, gate), grad_y * ACTIVATIONS[activation](gate)


def gate_in_place_bwd(grad_y: Tensor, gate: Tensor, up: Tensor, *, activation: str) -> None:
    results = ACTIVATIONS[activation](gate) * up, *gate_bwd(grad_y, gate, up, activation=activation)
    for tensor, result in zip((grad_y, gate, up), results, strict=True):
        tensor.copy_(result)


def _projections_bwd(
    grads: Sequence[Tensor], x: Tensor, weights: Mapping[str, Tensor], needs: Mapping[str, bool]
) -> list[Tensor | None]:
    """Return the gradients of ``x``, of each weight, and of each bias that ``needs`` names."""
    wanted: dict[str, Any] = {
        "needs_x": True,
        "needs_weight": True,
        "needs_bias": True,
        "needs_residual": False,
    }
    layers: dict[str, Any] = {
        name: linear_bwd(grad, x, weight, activation=None, **wanted)
        for grad, (name, weight) in zip(grads, weights.items(), strict=True)
    }
    found: dict[str, Any] = {"needs_x": sum(layer[0] for layer in layers.values())}
    found |= {f"needs_{name}_weight": layer[1] for name, layer in layers.items()}
    found |= {f"needs_{name}_bias": layer[2] for name, layer in layers.items()}
    return [grad if needs[name] else None for name, grad in found.items() if name in needs]


def gated_linear_bwd(
    grad_y: Tensor, x: Tensor, gate_weight: Tensor, up_weight: Tensor, *, activation: str, **needs: bool
) -> tuple[Tensor | None, ...]:
    gate, up = functional.linear(x, gate_weight), functional.linear(x, up_weight)
    grads = gate_bwd(grad_y, gate, up, activation=activation)
    return tuple(_projections_bwd(grads, x, {"gate": gate_weight, "up": up_weight}, needs))


def qkv_linear_bwd(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    **needs: bool,
) -> tuple[Tensor | None, ...]:
    weights = {"q": q_weight, "k": k_weight, "v": v_weight}
    return tuple(_projections_bwd((grad_q, grad_k, grad_v), x, weights, needs))


def scaled_linear_fwd(x: Tensor, weight: Tensor, *, scale: float) -> Tensor:
    return functional.linear(x, weight) * scale


def linear_sum_fwd(*inputs: Tensor | None) -> Tensor:
    *operands, bias, residual = (*inputs, *[None] * 10)[:10]
    x, weight = (torch.cat([one for one in operands[at::2] if one is not None], -1) for at in (0, 1))
    return linear_fwd(x, weight, bias, residual, activation=None)


def lora_linear_fwd(
    x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, bias: Tensor | None = None, *, scale: float
) -> Tensor:
    return functional.linear(x, weight, bias) + functional.linear(
        functional.linear(x, lora_a) * scale, lora_b
    )


def lora_linear_bwd(
    grad_y: Tensor, x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, *, scale: float, **needs: bool
) -> tuple[Tensor | None, ...]:
    grad, rows = (torch.atleast_2d(tensor).flatten(0, -2) for tensor in (grad_y, x))
    grad_low = grad @ lora_b * scale
    return (
        (grad @ weight + grad_low @ lora_a).view(x.shape) if needs["needs_x"] else None,
        grad.T @ rows if needs["needs_weight"] else None,
        grad_low.T @ rows if needs["needs_lora_a"] else None,
        grad.T @ (rows @ lora_a.T * scale) if needs["needs_lora_b"] else None,
        grad.sum(0) if needs["needs_bias"] else None,
    )
