"""The family as plain functions."""

import torch
from torch import Tensor

from tileops.core import shared_op
from tileops.quantization.ops.int4 import DequantizeInt4FwdOp, Layout, QuantizeInt4FwdOp
from tileops.quantization.ops.scaled import (
    DequantizeFwdOp,
    FusedAddRMSNormQuantizeFwdOp,
    Granularity,
    QuantizeFwdOp,
    RowGranularity,
    SiLUAndMulQuantizeFwdOp,
    SmoothQuantFwdOp,
)


def quantize(
    x: Tensor,
    fixed_scale: Tensor | None = None,
    *,
    per: Granularity = "row",
    dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[Tensor, Tensor]:
    """Return the quantized values and their scales; see `QuantizeFwdOp`."""
    results: tuple[Tensor, Tensor] = shared_op(QuantizeFwdOp, per, dtype)(x, fixed_scale)
    return results


def dequantize(
    q: Tensor, scale: Tensor, *, per: Granularity = "row", dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Return the quantized values times their scales; see `DequantizeFwdOp`."""
    x: Tensor = shared_op(DequantizeFwdOp, per, dtype)(q, scale)
    return x


def fused_add_rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None = None,
    *,
    per: RowGranularity = "row",
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return FP8 values, their scales and ``x + residual``; see `FusedAddRMSNormQuantizeFwdOp`."""
    op = shared_op(FusedAddRMSNormQuantizeFwdOp, per, eps)
    results: tuple[Tensor, Tensor, Tensor | None] = op(x, weight, residual)
    return results


def silu_and_mul_quantize(x: Tensor, *, per: RowGranularity = "row") -> tuple[Tensor, Tensor]:
    """Return FP8 values and their scales; see `SiLUAndMulQuantizeFwdOp`."""
    results: tuple[Tensor, Tensor] = shared_op(SiLUAndMulQuantizeFwdOp, per)(x)
    return results


def smooth_quant(x: Tensor, smooth: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``x / smooth`` in int8, and each row's scale; see `SmoothQuantFwdOp`."""
    results: tuple[Tensor, Tensor] = shared_op(SmoothQuantFwdOp)(x, smooth)
    return results


def quantize_int4(
    weight: Tensor, *, layout: Layout, group_size: int = 128, scale_dtype: torch.dtype = torch.float16
) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``qweight``, ``scales`` and ``qzeros``; see `QuantizeInt4FwdOp`."""
    op = shared_op(QuantizeInt4FwdOp, layout, group_size, scale_dtype)
    results: tuple[Tensor, Tensor, Tensor] = op(weight)
    return results


def dequantize_int4(
    qweight: Tensor, scales: Tensor, qzeros: Tensor, g_idx: Tensor | None = None, *, layout: Layout
) -> Tensor:
    """Return the weight of a GPTQ or AWQ checkpoint's layer; see `DequantizeInt4FwdOp`."""
    weight: Tensor = shared_op(DequantizeInt4FwdOp, layout)(qweight, scales, qzeros, g_idx)
    return weight
