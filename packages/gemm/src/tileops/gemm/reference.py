"""Each op in plain torch, in the dtype of its inputs: the `torch` target, and the peer of the benchmarks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tileops.core import accuracy
from tileops.gemm.reference_logits import linear_cross_entropy_bwd as linear_cross_entropy_bwd
from tileops.gemm.reference_logits import linear_cross_entropy_fwd as linear_cross_entropy_fwd
from tileops.gemm.reference_logits import linear_log_probs_bwd as linear_log_probs_bwd
from tileops.gemm.reference_logits import linear_log_probs_fwd as linear_log_probs_fwd

_aten = torch.ops.aten
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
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
    y = _ACTIVATIONS[activation](y) if activation else y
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
    return _ACTIVATIONS[activation](functional.linear(x, gate_weight)) * functional.linear(x, up_weight)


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
    return _BACKWARD[activation](grad_y * up, gate), grad_y * _ACTIVATIONS[activation](gate)


def gate_in_place_bwd(grad_y: Tensor, gate: Tensor, up: Tensor, *, activation: str) -> None:
    results = _ACTIVATIONS[activation](gate) * up, *gate_bwd(grad_y, gate, up, activation=activation)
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
    *operands, bias, residual = *inputs, *[None] * (10 - len(inputs))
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


def _dequantize(q: Tensor, scale: Tensor, per: str) -> Tensor:
    """Return the values times their scales, in the dtype of the scales."""
    if per == "block":
        scale = scale.repeat_interleave(128, 0)[: len(q)]
    return q.to(scale.dtype) * (scale if per in ("row", "tensor") else scale.repeat_interleave(128, -1))


def gemm_int8_fwd(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    per: str,
    dtype: torch.dtype,
) -> Tensor:
    y = _dequantize(x, x_scale, "group" if per == "block" else per) @ _dequantize(weight, weight_scale, per).T
    return (y if bias is None else y + bias).to(dtype)


def gemm_fp8_fwd(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    per: str,
    dtype: torch.dtype,
) -> Tensor:
    y = gemm_int8_fwd(x, weight, x_scale, weight_scale, bias, per=per, dtype=dtype)
    return accuracy.no_finer_than(torch.bfloat16, y)


def bmm_fp8_fwd(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, *, dtype: torch.dtype
) -> Tensor:
    y = _dequantize(x, x_scale, "tensor") @ _dequantize(weight, weight_scale, "tensor").mT
    return accuracy.no_finer_than(torch.bfloat16, y.to(dtype))


def _groups(x: Tensor, offsets: Tensor) -> list[Tensor]:
    """Return each group's rows, and then those that are left."""
    return list(x.split([b - a for a, b in pairwise([0, *offsets.tolist(), len(x)])]))


def _by_group(
    x: Tensor, offsets: Tensor, width: int, matrix: Callable[[int], Tensor], bias: Tensor | None = None
) -> Tensor:
    *groups, rest = _groups(x, offsets)
    parts = [
        rows @ matrix(group) if bias is None else torch.addmm(bias[group].to(x.dtype), rows, matrix(group))
        for group, rows in enumerate(groups)
        if len(rows) or group == 0
    ]
    return torch.cat([*parts, x.new_zeros(len(rest), width)])


def grouped_gemm_fwd(x: Tensor, weight: Tensor, offsets: Tensor, *, trans_b: bool) -> Tensor:
    return grouped_linear_fwd(x, weight, offsets, trans_b=trans_b)


def grouped_linear_fwd(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None, *, trans_b: bool
) -> Tensor:
    matrices = weight.mT if trans_b else weight
    return _by_group(x, offsets, matrices.shape[2], matrices.unbind().__getitem__, bias)


def grouped_gemm_fp8_fwd(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype,
    per: str = "block",
) -> Tensor:
    values = _dequantize(x, x_scale, "group" if per == "block" else per)
    width = weight.shape[1]
    y = _by_group(values, offsets, width, lambda e: _dequantize(weight[e], weight_scale[e], per).T, bias)
    return accuracy.no_finer_than(torch.bfloat16, y.to(dtype))


def grouped_gated_linear_fp8_fwd(
    x: Tensor, weight: Tensor, offsets: Tensor, x_scale: Tensor, weight_scale: Tensor, *, activation: str
) -> tuple[Tensor, Tensor]:
    both = grouped_gemm_fp8_fwd(x, weight, offsets, x_scale, weight_scale, dtype=x_scale.dtype)
    gate, up = both.unflatten(1, (2, weight.shape[1] // 256, 128)).unbind(1)
    groups = _ACTIVATIONS[activation](gate) * up
    scale = groups.abs().amax(2).clamp(min=2.0**-100) * (1 / 448)
    y = (groups / scale[..., None]).clamp(-448, 448).flatten(1).to(x.dtype)
    return y, accuracy.no_finer_than(torch.bfloat16, scale)


def grouped_weight_bwd(grad_y: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    pairs = zip(_groups(grad_y, offsets)[:-1], _groups(x, offsets), strict=False)
    return torch.stack([grad.T @ rows for grad, rows in pairs])


def grouped_gemm_bwd(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    *,
    trans_b: bool,
    needs_x: bool,
    needs_weight: bool,
) -> tuple[Tensor | None, Tensor | None]:
    pair = (grad_y, x) if trans_b else (x, grad_y)
    return (
        grouped_gemm_fwd(grad_y, weight, offsets, trans_b=not trans_b) if needs_x else None,
        grouped_weight_bwd(*pair, offsets) if needs_weight else None,
    )


def _unpack_int4(words: Tensor, layout: str = "gptq") -> Tensor:
    """Return each word's eight int4 values on a new last axis."""
    index = torch.arange(8, dtype=torch.int32, device=words.device)
    positions = index if layout == "gptq" else index // 2 + index % 2 * 4
    return words[..., None] >> 4 * positions & 15


def repack_int4_fwd(
    qweight: Tensor, scales: Tensor, qzeros: Tensor, *, layout: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    q = _unpack_int4(qweight.T).flatten(1) if layout == "gptq" else _unpack_int4(qweight, layout).flatten(1).T
    q = functional.pad(q, (0, 0, 0, -len(q) % 64))
    # An output is (tile, warp, half, row), and an input (step, word, half, lane, element).
    q = q.reshape(len(q) // 64, 4, 2, 8, q.shape[1] // 64, 4, 2, 4, 2)
    q = q.permute(0, 4, 1, 3, 7, 5, 8, 6, 2).flatten(6).flatten(2, 5)
    packed = (q << 4 * torch.arange(8, dtype=torch.int32, device=q.device)).sum(-1, dtype=torch.int32)
    zeros = _unpack_int4(qzeros + 0x11111111 if layout == "gptq" else qzeros, layout).flatten(1)
    return packed, torch.stack([scales.to(dtype), zeros.to(dtype)], -1)


def dequantize_repacked(packed: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the ``[N, K]`` weight that `repack_int4_fwd` has packed."""
    groups, n, _ = factors.shape
    k = 64 * packed.shape[1]
    q = _unpack_int4(packed).to(dtype).view(*packed.shape[:2], 4, 8, 4, 4, 2, 2, 2)
    q = q.permute(0, 2, 8, 3, 1, 5, 7, 4, 6).reshape(64 * len(packed), groups, k // groups)[:n]
    scales, zeros = factors.permute(2, 1, 0)[..., None]
    return torch.mul(q - zeros, scales).flatten(1).to(dtype)


def gemm_w4a16_fwd(x: Tensor, packed: Tensor, factors: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, dequantize_repacked(packed, factors, x.dtype), bias)


def gemm_w4a8_fwd(
    x: Tensor,
    packed: Tensor,
    factors: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    weight = dequantize_repacked(packed, factors, factors.dtype)
    return gemm_int8_fwd(x, weight, x_scale, weight_scale, bias, per="row", dtype=factors.dtype)


def grouped_gemm_w4a16_fwd(
    x: Tensor, packed: Tensor, offsets: Tensor, factors: Tensor, bias: Tensor | None = None
) -> Tensor:
    width = factors.shape[2]
    return _by_group(x, offsets, width, lambda e: dequantize_repacked(packed[e], factors[e], x.dtype).T, bias)


def dequantize_mxfp4(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the ``[..., N, K]`` weight of ``[..., N, K / 32, 16]`` blocks, which have a scale each."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device=blocks.device)
    q = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).int()
    powers = (scales.int() << 23).view(torch.float32)
    return (torch.cat([magnitudes, -magnitudes])[q] * powers[..., None]).flatten(-2).to(dtype)


def grouped_gemm_mxfp4_fwd(
    x: Tensor, blocks: Tensor, offsets: Tensor, scales: Tensor, bias: Tensor | None = None
) -> Tensor:
    width = blocks.shape[1]
    return _by_group(x, offsets, width, lambda e: dequantize_mxfp4(blocks[e], scales[e], x.dtype).T, bias)


def _fused_gemv(
    product: Callable[[Tensor, Tensor | float], Tensor],
    x: Tensor,
    norm_weight: Tensor | None,
    x_residual: Tensor | None,
    residual: Tensor | None,
    *,
    activation: str | None,
    eps: float,
    unit_offset: bool,
) -> tuple[Tensor, Tensor | None]:
    """``product(values, factor)`` is the layer of ``values * factor``, which are in float32 at least."""
    summed = None if x_residual is None else x + x_residual
    values = (x if summed is None else summed).to(torch.promote_types(x.dtype, torch.float32))
    factor: Tensor | float = 1.0
    if norm_weight is not None:
        factor = (values.square().mean() + eps).rsqrt()
        values = values * (norm_weight.to(values.dtype) + unit_offset)
    y = product(values, factor)
    if activation:
        gate, up = y.chunk(2, -1)
        y = _ACTIVATIONS[activation](gate) * up
    return (y if residual is None else y + residual).to(x.dtype), summed


def fused_gemv_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    x_residual: Tensor | None = None,
    residual: Tensor | None = None,
    weight2: Tensor | None = None,
    bias2: Tensor | None = None,
    weight3: Tensor | None = None,
    bias3: Tensor | None = None,
    *,
    activation: str | None,
    eps: float,
    unit_offset: bool,
) -> tuple[Tensor, Tensor | None]:
    def product(values: Tensor, factor: Tensor | float) -> Tensor:
        layers = (weight, bias), (weight2, bias2), (weight3, bias3)
        normed = (values * factor).to(x.dtype)
        return torch.cat(
            [functional.linear(normed, one, added) for one, added in layers if one is not None], -1
        )

    fused = partial(_fused_gemv, activation=activation, eps=eps, unit_offset=unit_offset)
    return fused(product, x, norm_weight, x_residual, residual)


def fused_gemv_fp8_fwd(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    x_residual: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    per: str,
    activation: str | None,
    eps: float,
    unit_offset: bool,
) -> tuple[Tensor, Tensor | None]:
    def product(values: Tensor, factor: Tensor | float) -> Tensor:
        groups = values.float().view(1, -1, 128 if per == "block" else x.shape[1])
        scale = groups.abs().amax(-1).clamp(min=2.0**-100) * (1 / 448)
        quantized = (groups / scale[..., None]).clamp(-448, 448).to(weight.dtype).flatten(1)
        x_scale = (scale * factor).to(weight_scale.dtype)
        return gemm_int8_fwd(quantized, weight, x_scale, weight_scale, bias, per=per, dtype=x.dtype)

    fused = partial(_fused_gemv, activation=activation, eps=eps, unit_offset=unit_offset)
    return fused(product, x, norm_weight, x_residual, residual)


def fused_gemv_w4a16_fwd(
    x: Tensor,
    packed: Tensor,
    factors: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    x_residual: Tensor | None = None,
    residual: Tensor | None = None,
    packed2: Tensor | None = None,
    factors2: Tensor | None = None,
    bias2: Tensor | None = None,
    packed3: Tensor | None = None,
    factors3: Tensor | None = None,
    bias3: Tensor | None = None,
    *,
    activation: str | None,
    eps: float,
    unit_offset: bool,
) -> tuple[Tensor, Tensor | None]:
    def product(values: Tensor, factor: Tensor | float) -> Tensor:
        layers = (packed, factors, bias), (packed2, factors2, bias2), (packed3, factors3, bias3)
        normed = (values * factor).to(x.dtype)
        parts = [
            gemm_w4a16_fwd(normed, words, scales, added)
            for words, scales, added in layers
            if words is not None and scales is not None
        ]
        return torch.cat(parts, -1)

    fused = partial(_fused_gemv, activation=activation, eps=eps, unit_offset=unit_offset)
    return fused(product, x, norm_weight, x_residual, residual)
