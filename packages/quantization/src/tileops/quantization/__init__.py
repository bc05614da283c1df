"""Quantization to FP8, INT8 and INT4 and back, in the layouts of common checkpoints."""

from tileops.quantization.functional import (
    dequantize,
    dequantize_int4,
    fused_add_rms_norm_quantize,
    quantize,
    quantize_int4,
    silu_and_mul_quantize,
    smooth_quant,
)
from tileops.quantization.ops.int4 import DequantizeInt4FwdOp, QuantizeInt4FwdOp
from tileops.quantization.ops.scaled import (
    DequantizeFwdOp,
    FusedAddRMSNormQuantizeFwdOp,
    QuantizeFwdOp,
    SiLUAndMulQuantizeFwdOp,
    SmoothQuantFwdOp,
)

__all__ = [
    "DequantizeFwdOp",
    "DequantizeInt4FwdOp",
    "FusedAddRMSNormQuantizeFwdOp",
    "QuantizeFwdOp",
    "QuantizeInt4FwdOp",
    "SiLUAndMulQuantizeFwdOp",
    "SmoothQuantFwdOp",
    "dequantize",
    "dequantize_int4",
    "fused_add_rms_norm_quantize",
    "quantize",
    "quantize_int4",
    "silu_and_mul_quantize",
    "smooth_quant",
]
