"""Attention: dense, packed and paged, with its gradients."""

from tileops.attention.functional import (
    dense_attention,
    gather_kv_cache,
    lightning_indexer,
    merge_attention_states,
    mla_paged_attention,
    paged_attention,
    scaled_dot_product_attention,
    sparse_mla_attention,
    top_k_select,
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
    GQAPagedOutFwdOp,
    MLAKVCacheWriteFP8FwdOp,
    MLAKVCacheWriteFwdOp,
    MLAPagedFwdOp,
    MLAPagedOutFwdOp,
    PagedKVCacheGatherFwdOp,
    PagedKVCacheWriteFP8FwdOp,
    PagedKVCacheWriteFwdOp,
)
from tileops.attention.ops.sdpa import SDPAFwdOp
from tileops.attention.ops.sparse import (
    DSADenseFwdOp,
    DSAPagedFwdOp,
    FP8LightningIndexerFwdOp,
    TopKSelectFwdOp,
)
from tileops.attention.ops.varlen import GQAVarlenBwdOp, GQAVarlenFwdOp, GQAVarlenLseFwdOp

__all__ = [
    "DSADenseFwdOp",
    "DSAPagedFwdOp",
    "FP8LightningIndexerFwdOp",
    "GQADenseBwdOp",
    "GQADenseFwdOp",
    "GQADenseLseFwdOp",
    "GQAPagedFP8FwdOp",
    "GQAPagedFwdOp",
    "GQAPagedLseFwdOp",
    "GQAPagedOutFwdOp",
    "GQAVarlenBwdOp",
    "GQAVarlenFwdOp",
    "GQAVarlenLseFwdOp",
    "MLAKVCacheWriteFP8FwdOp",
    "MLAKVCacheWriteFwdOp",
    "MLAPagedFwdOp",
    "MLAPagedOutFwdOp",
    "MergeAttentionStatesFwdOp",
    "PagedKVCacheGatherFwdOp",
    "PagedKVCacheWriteFP8FwdOp",
    "PagedKVCacheWriteFwdOp",
    "SDPAFwdOp",
    "TopKSelectFwdOp",
    "dense_attention",
    "gather_kv_cache",
    "lightning_indexer",
    "merge_attention_states",
    "mla_paged_attention",
    "paged_attention",
    "scaled_dot_product_attention",
    "sparse_mla_attention",
    "top_k_select",
    "varlen_attention",
    "write_kv_cache",
    "write_mla_cache",
]
