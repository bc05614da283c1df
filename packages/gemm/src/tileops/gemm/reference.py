"""Each op in plain torch, in the dtype of its inputs: the `torch` target, and the peer of the benchmarks."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tileops.core import accuracy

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


def _groups(x: Tensor, offsets: Tensor) -> list[Tensor]:
    """Return each group's rows, and then those that are left."""
    return list(x.split([b - a for a, b in pairwise([0, *offsets.tolist(), len(x)])]))


def _by_group(x: Tensor, offsets: Tensor, width: int, matrix: Callable[[int], Tensor]) -> Tensor:
    *groups, rest = _groups(x, offsets)
    parts = [rows @ matrix(group) for group, rows in enumerate(groups) if len(rows) or group == 0]
    return torch.cat([*parts, x.new_zeros(len(rest), width)])


def grouped_gemm_fwd(x: Tensor, weight: Tensor, offsets: Tensor, *, trans_b: bool) -> Tensor:
    matrices = weight.mT if trans_b else weight
    return _by_group(x, offsets, matrices.shape[2], matrices.unbind().__getitem__)


def grouped_gemm_fp8_fwd(
    x: Tensor, weight: Tensor, offsets: Tensor, x_scale: Tensor, weight_scale: Tensor, *, dtype: torch.dtype
) -> Tensor:
    values = _dequantize(x, x_scale, "group")
    width = weight.shape[1]
    y = _by_group(values, offsets, width, lambda e: _dequantize(weight[e], weight_scale[e], "block").T)
    return accuracy.no_finer_than(torch.bfloat16, y.to(dtype))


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


def gemm_w4a16_fwd(x: Tensor, packed: Tensor, factors: Tensor, bias: Tensor | None = None) -> Tensor:
    groups, n, _ = factors.shape
    k = x.shape[-1]
    q = _unpack_int4(packed).to(x.dtype).view(*packed.shape[:2], 4, 8, 4, 4, 2, 2, 2)
    q = q.permute(0, 2, 8, 3, 1, 5, 7, 4, 6).reshape(64 * len(packed), groups, k // groups)[:n]
    scales, zeros = factors.permute(2, 1, 0)[..., None]
    return functional.linear(x, ((q - zeros) * scales).flatten(1), bias)
