"""Rotary position embedding, and its tables."""

from tileops.rope.functional import apply_rope, fused_qk_norm_rope
from tileops.rope.ops.rope import FusedQKNormRoPEFwdOp, RoPEBwdOp, RoPEFwdOp
from tileops.rope.tables import llama3_tables, rope_tables, yarn_tables

__all__ = [
    "FusedQKNormRoPEFwdOp",
    "RoPEBwdOp",
    "RoPEFwdOp",
    "apply_rope",
    "fused_qk_norm_rope",
    "llama3_tables",
    "rope_tables",
    "yarn_tables",
]
