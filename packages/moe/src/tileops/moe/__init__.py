"""Mixture-of-experts layers, and the routing that they are made of."""

from tileops.moe.functional import (
    fused_moe,
    fused_moe_experts,
    fused_moe_experts_int4,
    fused_moe_experts_mxfp4,
    fused_top_k,
    moe_combine,
    moe_permute,
)
from tileops.moe.ops.experts import (
    MoEActivationBwdOp,
    MoEActivationFwdOp,
    MoEGemvFP8FwdOp,
    MoEGemvFwdOp,
    MoEGemvMXFP4FwdOp,
    MoEReorderFwdOp,
)
from tileops.moe.ops.layers import (
    FusedMoEExpertsFwdOp,
    FusedMoEExpertsInt4FwdOp,
    FusedMoEExpertsMXFP4FwdOp,
    FusedMoEFwdOp,
)
from tileops.moe.ops.routing import FusedTopKBwdOp, FusedTopKFwdOp, MoECombineFwdOp, MoEPermuteFwdOp
from tileops.moe.ops.training import MoEExpertsBwdOp, MoEExpertsFwdOp

__all__ = [
    "FusedMoEExpertsFwdOp",
    "FusedMoEExpertsInt4FwdOp",
    "FusedMoEExpertsMXFP4FwdOp",
    "FusedMoEFwdOp",
    "FusedTopKBwdOp",
    "FusedTopKFwdOp",
    "MoEActivationBwdOp",
    "MoEActivationFwdOp",
    "MoECombineFwdOp",
    "MoEExpertsBwdOp",
    "MoEExpertsFwdOp",
    "MoEGemvFP8FwdOp",
    "MoEGemvFwdOp",
    "MoEGemvMXFP4FwdOp",
    "MoEPermuteFwdOp",
    "MoEReorderFwdOp",
    "fused_moe",
    "fused_moe_experts",
    "fused_moe_experts_int4",
    "fused_moe_experts_mxfp4",
    "fused_top_k",
    "moe_combine",
    "moe_permute",
]
