"""From logits to tokens: penalties, top-k, top-p, min-p and speculative sampling, without a sort."""

from tileops.sampling.functional import (
    apply_penalties,
    chain_speculative_sampling,
    min_p_mask,
    sample_from_logits,
    sample_from_probs,
    top_k_mask,
    top_k_top_p_mask,
    top_p_mask,
)
from tileops.sampling.ops.draws import (
    ChainSpeculativeSamplingFwdOp,
    SamplingFromLogitsFwdOp,
    SamplingFromProbsFwdOp,
)
from tileops.sampling.ops.masks import MinPMaskFwdOp, TopKMaskFwdOp, TopKTopPMaskFwdOp, TopPMaskFwdOp
from tileops.sampling.ops.penalties import ApplyPenaltiesFwdOp

__all__ = [
    "ApplyPenaltiesFwdOp",
    "ChainSpeculativeSamplingFwdOp",
    "MinPMaskFwdOp",
    "SamplingFromLogitsFwdOp",
    "SamplingFromProbsFwdOp",
    "TopKMaskFwdOp",
    "TopKTopPMaskFwdOp",
    "TopPMaskFwdOp",
    "apply_penalties",
    "chain_speculative_sampling",
    "min_p_mask",
    "sample_from_logits",
    "sample_from_probs",
    "top_k_mask",
    "top_k_top_p_mask",
    "top_p_mask",
]
