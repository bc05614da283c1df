"""Residual streams and memory: manifold-constrained hyper-connections (mHC), and Engram."""

from tileops.sequence_modeling.functional import engram_decode, engram_gate_conv, mhc_post, mhc_pre
from tileops.sequence_modeling.ops.engram import (
    EngramDecodeFwdOp,
    EngramGateConvBwdOp,
    EngramGateConvFwdOp,
    EngramGateConvUpdateFwdOp,
)
from tileops.sequence_modeling.ops.mhc import MHCPostBwdOp, MHCPostFwdOp, MHCPreBwdOp, MHCPreFwdOp

__all__ = [
    "EngramDecodeFwdOp",
    "EngramGateConvBwdOp",
    "EngramGateConvFwdOp",
    "EngramGateConvUpdateFwdOp",
    "MHCPostBwdOp",
    "MHCPostFwdOp",
    "MHCPreBwdOp",
    "MHCPreFwdOp",
    "engram_decode",
    "engram_gate_conv",
    "mhc_post",
    "mhc_pre",
]
