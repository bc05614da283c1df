"""GEMMs, dense and grouped: in float16 and bfloat16, and on quantized operands."""

from tileops.gemm.functional import (
    bmm,
    fp8_linear,
    fused_gemv,
    fused_gemv_fp8,
    fused_gemv_int4,
    gated_linear,
    grouped_fp8_linear,
    grouped_int4_linear,
    grouped_linear,
    grouped_mm,
    grouped_mxfp4_linear,
    int4_linear,
    int8_linear,
    linear,
    mm,
    qkv_linear,
    repack_int4,
)
from tileops.gemm.ops.bmm import BmmBwdOp, BmmFwdOp
from tileops.gemm.ops.coded import GemmFP8FwdOp, GemmINT8FwdOp
from tileops.gemm.ops.fused_gemv import FusedGemvFP8FwdOp, FusedGemvFwdOp, FusedGemvW4A16FwdOp
from tileops.gemm.ops.gemm import GemmBwdOp, GemmFwdOp
from tileops.gemm.ops.grouped import (
    GroupedGemmBwdOp,
    GroupedGemmFP8FwdOp,
    GroupedGemmFwdOp,
    GroupedGemmMXFP4FwdOp,
    GroupedGemmW4A16FwdOp,
    GroupedLinearFwdOp,
    GroupedWeightBwdOp,
)
from tileops.gemm.ops.int4 import GemmW4A16FwdOp, RepackInt4FwdOp
from tileops.gemm.ops.linear import LinearActBwdOp, LinearBwdOp, LinearFwdOp
from tileops.gemm.ops.projections import GatedLinearFwdOp, QKVLinearFwdOp

__all__ = [
    "BmmBwdOp",
    "BmmFwdOp",
    "FusedGemvFP8FwdOp",
    "FusedGemvFwdOp",
    "FusedGemvW4A16FwdOp",
    "GatedLinearFwdOp",
    "GemmBwdOp",
    "GemmFP8FwdOp",
    "GemmFwdOp",
    "GemmINT8FwdOp",
    "GemmW4A16FwdOp",
    "GroupedGemmBwdOp",
    "GroupedGemmFP8FwdOp",
    "GroupedGemmFwdOp",
    "GroupedGemmMXFP4FwdOp",
    "GroupedGemmW4A16FwdOp",
    "GroupedLinearFwdOp",
    "GroupedWeightBwdOp",
    "LinearActBwdOp",
    "LinearBwdOp",
    "LinearFwdOp",
    "QKVLinearFwdOp",
    "RepackInt4FwdOp",
    "bmm",
    "fp8_linear",
    "fused_gemv",
    "fused_gemv_fp8",
    "fused_gemv_int4",
    "gated_linear",
    "grouped_fp8_linear",
    "grouped_int4_linear",
    "grouped_linear",
    "grouped_mm",
    "grouped_mxfp4_linear",
    "int4_linear",
    "int8_linear",
    "linear",
    "mm",
    "qkv_linear",
    "repack_int4",
]
