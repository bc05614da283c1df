"""Rotary position embedding, and its tables."""

from tileops.rope.functional import (
    apply_longrope,
    apply_mrope,
    apply_rope,
    fused_qk_norm_rope,
    fused_rope_cache_write,
)
from tileops.rope.ops.rope import (
    FusedQKNormRoPEBwdOp,
    FusedQKNormRoPEFwdOp,
    FusedRoPECacheWriteFwdOp,
    LongRoPEBwdOp,
    LongRoPEFwdOp,
    MRoPEBwdOp,
    MRoPEFwdOp,
    RoPEBwdOp,
    RoPEFwdOp,
)
from tileops.rope.tables import llama3_tables, longrope_tables, rope_tables, yarn_tables

__all__ = [
    "FusedQKNormRoPEBwdOp",
    "FusedQKNormRoPEFwdOp",
    "FusedRoPECacheWriteFwdOp",
    "LongRoPEBwdOp",
    "LongRoPEFwdOp",
    "MRoPEBwdOp",
    "MRoPEFwdOp",
    "RoPEBwdOp",
    "RoPEFwdOp",
    "apply_longrope",
    "apply_mrope",
    "apply_rope",
    "fused_qk_norm_rope",
    "fused_rope_cache_write",
    "llama3_tables",
    "longrope_tables",
    "rope_tables",
    "yarn_tables",
]
