"""The part of `reference` for GEMMs on quantized operands, and their formats."""

import torch
from torch import Tensor
from torch.nn import functional

from tileops.core import accuracy


def dequantize(q: Tensor, scale: Tensor, per: str) -> Tensor:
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
    y = dequantize(x, x_scale, "group" if per == "block" else per) @ dequantize(weight, weight_scale, per).T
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
    y = dequantize(x, x_scale, "tensor") @ dequantize(weight, weight_scale, "tensor").mT
    return accuracy.no_finer_than(torch.bfloat16, y.to(dtype))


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


def dequantize_mxfp4(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the ``[..., N, K]`` weight of ``[..., N, K / 32, 16]`` blocks, which have a scale each."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device=blocks.device)
    q = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).int()
    powers = (scales.int() << 23).view(torch.float32)
    return (torch.cat([magnitudes, -magnitudes])[q] * powers[..., None]).flatten(-2).to(dtype)
