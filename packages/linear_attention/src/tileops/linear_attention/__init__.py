"""Linear attention: Gated DeltaNet, Kimi Delta Attention, GLA and DeltaNet, with their gradients."""

from tileops.linear_attention.functional import (
    chunk_delta_rule,
    chunk_gated_delta_rule,
    chunk_gla,
    chunk_kda,
    fused_recurrent_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gla,
    fused_recurrent_kda,
    gated_delta_rule_decode,
    kda_decode,
)
from tileops.linear_attention.ops.chunk import (
    DeltaNetBwdOp,
    DeltaNetFwdOp,
    GDNBwdOp,
    GDNFwdOp,
    GLABwdOp,
    GLAFwdOp,
    KDABwdOp,
    KDAFwdOp,
)
from tileops.linear_attention.ops.decode import GDNDecodeFwdOp, KDADecodeFwdOp

__all__ = [
    "DeltaNetBwdOp",
    "DeltaNetFwdOp",
    "GDNBwdOp",
    "GDNDecodeFwdOp",
    "GDNFwdOp",
    "GLABwdOp",
    "GLAFwdOp",
    "KDABwdOp",
    "KDADecodeFwdOp",
    "KDAFwdOp",
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_kda",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "gated_delta_rule_decode",
    "kda_decode",
]
