"""The part of `reference` for grouped GEMMs."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from tileops.core import accuracy
from tileops.gemm.reference_dense import ACTIVATIONS
from tileops.gemm.reference_quantized import dequantize, dequantize_mxfp4, dequantize_repacked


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
    values = dequantize(x, x_scale, "group" if per == "block" else per)
    width = weight.shape[1]
    y = _by_group(values, offsets, width, lambda e: dequantize(weight[e], weight_scale[e], per).T, bias)
    return accuracy.no_finer_than(torch.bfloat16, y.to(dtype))


def grouped_gated_linear_fp8_fwd(
    x: Tensor, weight: Tensor, offsets: Tensor, x_scale: Tensor, weight_scale: Tensor, *, activation: str
) -> tuple[Tensor, Tensor]:
    both = grouped_gemm_fp8_fwd(x, weight, offsets, x_scale, weight_scale, dtype=x_scale.dtype)
    gate, up = both.unflatten(1, (2, weight.shape[1] // 256, 128)).unbind(1)
    groups = ACTIVATIONS[activation](gate) * up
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


def grouped_gemm_w4a16_fwd(
    x: Tensor, packed: Tensor, offsets: Tensor, factors: Tensor, bias: Tensor | None = None
) -> Tensor:
    width = factors.shape[2]
    return _by_group(x, offsets, width, lambda e: dequantize_repacked(packed[e], factors[e], x.dtype).T, bias)


def grouped_gemm_mxfp4_fwd(
    x: Tensor, blocks: Tensor, offsets: Tensor, scales: Tensor, bias: Tensor | None = None
) -> Tensor:
    width = blocks.shape[1]
    return _by_group(x, offsets, width, lambda e: dequantize_mxfp4(blocks[e], scales[e], x.dtype).T, bias)
