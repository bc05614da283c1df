"""Normalisations in float16, bfloat16 and float32, computed in float32."""

from tileops.norm.functional import (
    ada_layer_norm,
    ada_layer_norm_zero,
    batch_norm,
    fused_add_layer_norm,
    fused_add_rms_norm,
    group_norm,
    instance_norm,
    layer_norm,
    rms_norm,
    rms_norm_gated,
    rmsnorm_fn,
)
from tileops.norm.ops.ada_layer_norm import (
    AdaLayerNormBwdOp,
    AdaLayerNormFwdOp,
    AdaLayerNormZeroBwdOp,
    AdaLayerNormZeroFwdOp,
)
from tileops.norm.ops.channel_norm import (
    BatchNormBwdOp,
    BatchNormFwdOp,
    GroupNormBwdOp,
    GroupNormFwdOp,
    InstanceNormBwdOp,
    InstanceNormFwdOp,
)
from tileops.norm.ops.gated_rms_norm import GatedRMSNormBwdOp, GatedRMSNormFwdOp
from tileops.norm.ops.layer_norm import (
    FusedAddLayerNormBwdOp,
    FusedAddLayerNormFwdOp,
    LayerNormBwdOp,
    LayerNormFwdOp,
)
from tileops.norm.ops.rms_norm import FusedAddRMSNormBwdOp, FusedAddRMSNormFwdOp, RMSNormBwdOp, RMSNormFwdOp

__all__ = [
    "AdaLayerNormBwdOp",
    "AdaLayerNormFwdOp",
    "AdaLayerNormZeroBwdOp",
    "AdaLayerNormZeroFwdOp",
    "BatchNormBwdOp",
    "BatchNormFwdOp",
    "FusedAddLayerNormBwdOp",
    "FusedAddLayerNormFwdOp",
    "FusedAddRMSNormBwdOp",
    "FusedAddRMSNormFwdOp",
    "GatedRMSNormBwdOp",
    "GatedRMSNormFwdOp",
    "GroupNormBwdOp",
    "GroupNormFwdOp",
    "InstanceNormBwdOp",
    "InstanceNormFwdOp",
    "LayerNormBwdOp",
    "LayerNormFwdOp",
    "RMSNormBwdOp",
    "RMSNormFwdOp",
    "ada_layer_norm",
    "ada_layer_norm_zero",
    "batch_norm",
    "fused_add_layer_norm",
    "fused_add_rms_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "rms_norm",
    "rms_norm_gated",
    "rmsnorm_fn",
]
