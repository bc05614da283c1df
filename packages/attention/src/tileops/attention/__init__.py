"""Attention: dense, packed and paged, with its gradients."""

from tileops.attention.functional import (
    dense_attention,
    gather_kv_cache,
    merge_attention_states,
    mla_paged_attention,
    paged_attention,
    scaled_dot_product_attention,
    varlen_attention,
    write_kv_cache,
    write_mla_cache,
)
from tileops.attention.ops.dense import GQADenseBwdOp, GQADenseFwdOp, GQADenseLseFwdOp
from tileops.attention.ops.merge import MergeAttentionStatesFwdOp
from tileops.attention.ops.paged import (
    GQAPagedFP8FwdOp,
    GQAPagedFwdOp,
    GQAPagedLseFwdOp,
    MLAKVCacheWriteFwdOp,
    MLAPagedFwdOp,
    PagedKVCacheGatherFwdOp,
    PagedKVCacheWriteFP8FwdOp,
    PagedKVCacheWriteFwdOp,
)
from tileops.attention.ops.sdpa import SDPAFwdOp
from tileops.attention.ops.varlen import GQAVarlenBwdOp, GQAVarlenFwdOp, GQAVarlenLseFwdOp

__all__ = [
    "GQADenseBwdOp",
    "GQADenseFwdOp",
    "GQADenseLseFwdOp",
    "GQAPagedFP8FwdOp",
    "GQAPagedFwdOp",
    "GQAPagedLseFwdOp",
    "GQAVarlenBwdOp",
    "GQAVarlenFwdOp",
    "GQAVarlenLseFwdOp",
    "MLAKVCacheWriteFwdOp",
    "MLAPagedFwdOp",
    "MergeAttentionStatesFwdOp",
    "PagedKVCacheGatherFwdOp",
    "PagedKVCacheWriteFP8FwdOp",
    "PagedKVCacheWriteFwdOp",
    "SDPAFwdOp",
    "dense_attention",
    "gather_kv_cache",
    "merge_attention_states",
    "mla_paged_attention",
    "paged_attention",
    "scaled_dot_product_attention",
    "varlen_attention",
    "write_kv_cache",
    "write_mla_cache",
]
