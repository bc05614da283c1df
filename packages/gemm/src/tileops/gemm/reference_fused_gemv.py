"""The part of `reference` for the fused GEMVs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tileops.gemm.reference_dense import ACTIVATIONS
from tileops.gemm.reference_quantized import gemm_int8_fwd, gemm_w4a16_fwd


def _fused_gemv(
    layer: Callable[[Tensor, Tensor | float], Tensor],
    x: Tensor,
    norm_weight: Tensor | None,
    x_residual: Tensor | None,
    residual: Tensor | None,
    *,
    activation: str | None,
    eps: float,
    unit_offset: bool,
) -> tuple[Tensor, Tensor | None]:
    """``layer(values, factor)`` is the linear layer of ``values * factor``, which are in float32 at least."""
    summed = None if x_residual is None else x + x_residual
    values = (x if summed is None else summed).to(torch.promote_types(x.dtype, torch.float32))
    factor: Tensor | float = 1.0
    if norm_weight is not None:
        factor = (values.square().mean() + eps).rsqrt()
        values = values * (norm_weight.to(values.dtype) + unit_offset)
    y = layer(values, factor)
    if activation:
        gate, up = y.chunk(2, -1)
        y = ACTIVATIONS[activation](gate) * up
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
    def layer(values: Tensor, factor: Tensor | float) -> Tensor:
        layers = (weight, bias), (weight2, bias2), (weight3, bias3)
        normed = (values * factor).to(x.dtype)
        return torch.cat(
            [functional.linear(normed, one, added) for one, added in layers if one is not None], -1
        )

    fused = partial(_fused_gemv, activation=activation, eps=eps, unit_offset=unit_offset)
    return fused(layer, x, norm_weight, x_residual, residual)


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
    def layer(values: Tensor, factor: Tensor | float) -> Tensor:
        groups = values.float().view(1, -1, 128 if per == "block" else x.shape[1])
        scale = groups.abs().amax(-1).clamp(min=2.0**-100) * (1 / 448)
        quantized = (groups / scale[..., None]).clamp(-448, 448).to(weight.dtype).flatten(1)
        x_scale = (scale * factor).to(weight_scale.dtype)
        return gemm_int8_fwd(quantized, weight, x_scale, weight_scale, bias, per=per, dtype=x.dtype)

    fused = partial(_fused_gemv, activation=activation, eps=eps, unit_offset=unit_offset)
    return fused(layer, x, norm_weight, x_residual, residual)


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
    def layer(values: Tensor, factor: Tensor | float) -> Tensor:
        layers = (packed, factors, bias), (packed2, factors2, bias2), (packed3, factors3, bias3)
        normed = (values * factor).to(x.dtype)
        parts = [
            gemm_w4a16_fwd(normed, words, scales, added)
            for words, scales, added in layers
            if words is not None and scales is not None
        ]
        return torch.cat(parts, -1)

    fused = partial(_fused_gemv, activation=activation, eps=eps, unit_offset=unit_offset)
    return fused(layer, x, norm_weight, x_residual, residual)
