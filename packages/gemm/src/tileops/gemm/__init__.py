"""Dense matrix products in float16 and bfloat16, summed in float32."""

from tileops.gemm.functional import bmm, linear, mm
from tileops.gemm.ops.bmm import BmmBwdOp, BmmFwdOp
from tileops.gemm.ops.gemm import GemmBwdOp, GemmFwdOp
from tileops.gemm.ops.linear import LinearActBwdOp, LinearBwdOp, LinearFwdOp

__all__ = [
    "BmmBwdOp",
    "BmmFwdOp",
    "GemmBwdOp",
    "GemmFwdOp",
    "LinearActBwdOp",
    "LinearBwdOp",
    "LinearFwdOp",
    "bmm",
    "linear",
    "mm",
]
