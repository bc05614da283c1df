"""The family as plain functions."""

from torch import Tensor

from tileops.core import shared_op
from tileops.moe.ops.experts import Activation
from tileops.moe.ops.layers import (
    FusedMoEExpertsFwdOp,
    FusedMoEExpertsInt4FwdOp,
    FusedMoEExpertsMXFP4FwdOp,
    FusedMoEFwdOp,
    Granularity,
)
from tileops.moe.ops.routing import FusedTopKFwdOp, MoECombineFwdOp, MoEPermuteFwdOp, Permuted, Scoring


def fused_top_k(
    logits: Tensor,
    bias: Tensor | None = None,
    *,
    top_k: int,
    scoring: Scoring = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """Return the weights and ids of each token's experts; see `FusedTopKFwdOp`."""
    op = shared_op(
        FusedTopKFwdOp,
        top_k,
        scoring=scoring,
        renormalize=renormalize,
        scale=scale,
        groups=groups,
        top_groups=top_groups,
    )
    results: tuple[Tensor, Tensor] = op(logits, bias)
    return results


def moe_permute(
    x: Tensor, ids: Tensor, x_scale: Tensor | None = None, *, experts: int, first_expert: int = 0
) -> Permuted:
    """Return the rows, offsets, places and any scales of the rows; see `MoEPermuteFwdOp`."""
    results: Permuted = shared_op(MoEPermuteFwdOp, experts, first_expert=first_expert)(x, ids, x_scale)
    return results


def moe_combine(
    rows: Tensor, weights: Tensor, places: Tensor, residual: Tensor | None = None, *, weighted: bool = True
) -> Tensor:
    """Return each token's weighted sum of its rows; see `MoECombineFwdOp`."""
    y: Tensor = shared_op(MoECombineFwdOp, weighted=weighted)(rows, weights, places, residual)
    return y


def fused_moe_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    shared_gate_up: Tensor | None = None,
    shared_down: Tensor | None = None,
    *,
    first_expert: int = 0,
    activation: Activation = "silu",
    weights_on_input: bool = False,
    transposed: bool = False,
    per: Granularity = "block",
) -> Tensor:
    """Return each token's weighted sum of its experts' outputs; see `FusedMoEExpertsFwdOp`."""
    op = shared_op(
        FusedMoEExpertsFwdOp,
        first_expert=first_expert,
        activation=activation,
        weights_on_input=weights_on_input,
        transposed=transposed,
        per=per,
    )
    optional = gate_up_scale, down_scale, gate_up_bias, down_bias, residual, shared_gate_up, shared_down
    y: Tensor = op(x, weights, ids, gate_up, down, *optional)
    return y


def fused_moe_experts_int4(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_factors: Tensor,
    down_factors: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    gate_up_order: Tensor | None = None,
    down_order: Tensor | None = None,
    *,
    first_expert: int = 0,
    activation: Activation = "silu",
    weights_on_input: bool = False,
) -> Tensor:
    """`fused_moe_experts` on int4 weights; see `FusedMoEExpertsInt4FwdOp`."""
    op = shared_op(
        FusedMoEExpertsInt4FwdOp,
        first_expert=first_expert,
        activation=activation,
        weights_on_input=weights_on_input,
    )
    optional = gate_up_bias, down_bias, residual, gate_up_order, down_order
    y: Tensor = op(x, weights, ids, gate_up, down, gate_up_factors, down_factors, *optional)
    return y


def fused_moe_experts_mxfp4(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scale: Tensor,
    down_scale: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    first_expert: int = 0,
    activation: Activation = "silu",
    weights_on_input: bool = False,
) -> Tensor:
    """`fused_moe_experts` on MXFP4 weights; see `FusedMoEExpertsMXFP4FwdOp`."""
    op = shared_op(
        FusedMoEExpertsMXFP4FwdOp,
        first_expert=first_expert,
        activation=activation,
        weights_on_input=weights_on_input,
    )
    y: Tensor = op(
        x, weights, ids, gate_up, down, gate_up_scale, down_scale, gate_up_bias, down_bias, residual
    )
    return y


def fused_moe(
    x: Tensor,
    logits: Tensor,
    gate_up: Tensor,
    down: Tensor,
    bias: Tensor | None = None,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    shared_gate_up: Tensor | None = None,
    shared_down: Tensor | None = None,
    *,
    top_k: int,
    scoring: Scoring = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
    first_expert: int = 0,
    activation: Activation = "silu",
    weights_on_input: bool = False,
    transposed: bool = False,
    per: Granularity = "block",
) -> Tensor:
    """Return the layer's output from the router's logits; see `FusedMoEFwdOp`."""
    op = shared_op(
        FusedMoEFwdOp,
        top_k,
        scoring=scoring,
        renormalize=renormalize,
        scale=scale,
        groups=groups,
        top_groups=top_groups,
        first_expert=first_expert,
        activation=activation,
        weights_on_input=weights_on_input,
        transposed=transposed,
        per=per,
    )
    optional = gate_up_scale, down_scale, gate_up_bias, down_bias, residual, shared_gate_up, shared_down
    y: Tensor = op(x, logits, gate_up, down, bias, *optional)
    return y
