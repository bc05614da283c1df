"""GEMMs, dense and grouped: in float16, bfloat16 and float32, and on quantized operands."""

from typing import TYPE_CHECKING

from tileops.gemm.functional import (
    bmm,
    fp8_bmm,
    fp8_linear,
    fused_gemv,
    fused_gemv_fp8,
    fused_gemv_int4,
    gated_linear,
    grouped_fp8_linear,
    grouped_gated_fp8_linear,
    grouped_int4_linear,
    grouped_linear,
    grouped_mm,
    grouped_mxfp4_linear,
    int4_linear,
    int8_linear,
    linear,
    linear_cross_entropy,
    linear_log_probs,
    linear_sum,
    lora_linear,
    matmul,
    mm,
    qkv_linear,
    repack_int4,
    w4a8_linear,
)
from tileops.gemm.ops.bmm import BmmBwdOp, BmmFwdOp
from tileops.gemm.ops.coded import BmmFP8FwdOp, GemmFP8FwdOp, GemmINT8FwdOp
from tileops.gemm.ops.fused_gemv import FusedGemvFP8FwdOp, FusedGemvFwdOp, FusedGemvW4A16FwdOp
from tileops.gemm.ops.gemm import GemmBwdOp, GemmFwdOp
from tileops.gemm.ops.grouped import (
    GroupedGatedLinearFP8FwdOp,
    GroupedGemmBwdOp,
    GroupedGemmFP8FwdOp,
    GroupedGemmFwdOp,
    GroupedGemmMXFP4FwdOp,
    GroupedGemmW4A16FwdOp,
    GroupedLinearFwdOp,
    GroupedWeightBwdOp,
)
from tileops.gemm.ops.int4 import GemmW4A8FwdOp, GemmW4A16FwdOp, RepackInt4FwdOp
from tileops.gemm.ops.linear import LinearActBwdOp, LinearBwdOp, LinearFwdOp
from tileops.gemm.ops.linear_sum import LinearSumFwdOp
from tileops.gemm.ops.logits import (
    LinearCrossEntropyBwdOp,
    LinearCrossEntropyFwdOp,
    LinearLogProbsBwdOp,
    LinearLogProbsFwdOp,
)
from tileops.gemm.ops.lora import LoRALinearBwdOp, LoRALinearFwdOp, ScaledLinearFwdOp
from tileops.gemm.ops.projections import (
    GateBwdOp,
    GatedLinearBwdOp,
    GatedLinearFwdOp,
    GateInPlaceBwdOp,
    QKVLinearBwdOp,
    QKVLinearFwdOp,
)
from tileops.manifest.missing import correcting_case

__all__ = [
    "BmmBwdOp",
    "BmmFP8FwdOp",
    "BmmFwdOp",
    "FusedGemvFP8FwdOp",
    "FusedGemvFwdOp",
    "FusedGemvW4A16FwdOp",
    "GateBwdOp",
    "GateInPlaceBwdOp",
    "GatedLinearBwdOp",
    "GatedLinearFwdOp",
    "GemmBwdOp",
    "GemmFP8FwdOp",
    "GemmFwdOp",
    "GemmINT8FwdOp",
    "GemmW4A8FwdOp",
    "GemmW4A16FwdOp",
    "GroupedGatedLinearFP8FwdOp",
    "GroupedGemmBwdOp",
    "GroupedGemmFP8FwdOp",
    "GroupedGemmFwdOp",
    "GroupedGemmMXFP4FwdOp",
    "GroupedGemmW4A16FwdOp",
    "GroupedLinearFwdOp",
    "GroupedWeightBwdOp",
    "LinearActBwdOp",
    "LinearBwdOp",
    "LinearCrossEntropyBwdOp",
    "LinearCrossEntropyFwdOp",
    "LinearFwdOp",
    "LinearLogProbsBwdOp",
    "LinearLogProbsFwdOp",
    "LinearSumFwdOp",
    "LoRALinearBwdOp",
    "LoRALinearFwdOp",
    "QKVLinearBwdOp",
    "QKVLinearFwdOp",
    "RepackInt4FwdOp",
    "ScaledLinearFwdOp",
    "bmm",
    "fp8_bmm",
    "fp8_linear",
    "fused_gemv",
    "fused_gemv_fp8",
    "fused_gemv_int4",
    "gated_linear",
    "grouped_fp8_linear",
    "grouped_gated_fp8_linear",
    "grouped_int4_linear",
    "grouped_linear",
    "grouped_mm",
    "grouped_mxfp4_linear",
    "int4_linear",
    "int8_linear",
    "linear",
    "linear_cross_entropy",
    "linear_log_probs",
    "linear_sum",
    "lora_linear",
    "matmul",
    "mm",
    "qkv_linear",
    "repack_int4",
    "w4a8_linear",
]

if not TYPE_CHECKING:  # A type checker would then admit any name.
    __getattr__ = correcting_case(__name__, __all__)
