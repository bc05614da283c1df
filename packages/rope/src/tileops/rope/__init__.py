"""Rotary position embedding, and its tables; also ALiBi and the sinusoidal embedding."""

from tileops.rope.functional import (
    alibi_bias,
    apply_longrope,
    apply_mrope,
    apply_rope,
    fused_qk_norm_rope,
    fused_rope_cache_write,
    sinusoidal_embedding,
)
from tileops.rope.ops.additive import AlibiFwdOp, SinusoidalFwdOp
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
    "AlibiFwdOp",
    "FusedQKNormRoPEBwdOp",
    "FusedQKNormRoPEFwdOp",
    "FusedRoPECacheWriteFwdOp",
    "LongRoPEBwdOp",
    "LongRoPEFwdOp",
    "MRoPEBwdOp",
    "MRoPEFwdOp",
    "RoPEBwdOp",
    "RoPEFwdOp",
    "SinusoidalFwdOp",
    "alibi_bias",
    "apply_longrope",
    "apply_mrope",
    "apply_rope",
    "fused_qk_norm_rope",
    "fused_rope_cache_write",
    "llama3_tables",
    "longrope_tables",
    "rope_tables",
    "sinusoidal_embedding",
    "yarn_tables",
]
