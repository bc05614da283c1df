"""The family in plain torch. Routing is defined by arithmetic in float32, whatever the logits' dtype."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu, softplus

from tileops.gemm.reference import dequantize_mxfp4, dequantize_repacked, grouped_gemm_bwd, grouped_gemm_fwd
from tileops.quantization.reference import dequantize_fwd, quantize_fwd

_Projection = Callable[[int, Tensor], Tensor]  # From an expert and its rows to their outputs.
_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}
_SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


def _scores(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "sigmoid":
        return logits.sigmoid()
    if scoring == "sqrtsoftplus":
        return softplus(logits).sqrt()
    exps = (logits - logits.amax(1, keepdim=True)).exp()
    # Summed in float64, so that the order of the terms decides no near tie between two experts.
    return exps / exps.sum(1, keepdim=True, dtype=torch.float64).to(exps.dtype)


def _finite(selection: Tensor) -> Tensor:
    """Return finite numbers in the same order, with NaN as the largest."""
    return selection.double().nan_to_num(2e300, 1e300, -1e300)


def _top_indices(selection: Tensor, count: int) -> Tensor:
    return (0 - selection).argsort(dim=1, stable=True)[:, :count]  # A subtraction leaves one kind of zero.


def fused_top_k_fwd(
    logits: Tensor,
    bias: Tensor | None = None,
    *,
    top_k: int,
    scoring: str,
    renormalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> tuple[Tensor, Tensor]:
    scores = _scores(logits.float(), scoring)
    selection = scores if groups > 1 else logits
    if bias is not None:
        selection = scores + bias.float()
    ranked = _finite(selection)
    if groups > 1:
        shape = groups, logits.shape[1] // groups
        group_scores = _finite(selection.unflatten(1, shape).topk(2).values.sum(2))
        dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter(
            1, _top_indices(group_scores, top_groups), False
        )
        ranked = ranked.unflatten(1, shape).masked_fill(dropped[..., None], -math.inf).flatten(1)
    ids = _top_indices(ranked, top_k)
    if logits.dtype == torch.float64:  # Only the choice is tied to float32, and not the truth of the weights.
        scores = _scores(logits, scoring)
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * scale, ids.int().contiguous()


def fused_top_k_bwd(
    grad_weights: Tensor, logits: Tensor, ids: Tensor, *, scoring: str, renormalize: bool, scale: float
) -> Tensor:
    scores = _scores(logits.to(grad_weights.dtype), scoring)
    index = ids.long().clamp(0, logits.shape[1] - 1)
    chosen = scores.gather(1, index)
    grad = grad_weights * scale
    if renormalize:
        total = chosen.sum(1, keepdim=True) + 1e-20
        grad = (grad - (grad * (chosen / total)).sum(1, keepdim=True)) / total
    spread = torch.zeros_like(scores).scatter_add(1, index, grad)
    if scoring == "sigmoid":
        return (spread * scores * (1 - scores)).to(logits.dtype)
    if scoring == "sqrtsoftplus":
        slopes = (logits.to(scores.dtype).sigmoid() / (2 * scores)).masked_fill(scores == 0, 0)
        return (spread * slopes).to(logits.dtype)
    through_sum = (grad * chosen).sum(1, keepdim=True)  # It cancels in renormalized weights.
    return (scores * (spread - through_sum * (not renormalize))).to(logits.dtype)


def _sort_pairs(ids: Tensor, experts: int, first_expert: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pair in each row, where each expert's rows end, and each pair's place."""
    local = ids.flatten().long() - first_expert
    on_rank = (local >= 0) & (local < experts)
    sorted_experts, pairs = torch.where(on_rank, local, experts).sort(stable=True)
    offsets = torch.searchsorted(sorted_experts, torch.arange(experts, device=ids.device), right=True)
    places = torch.empty_like(pairs).scatter(0, pairs, torch.arange(pairs.shape[0], device=ids.device))
    return pairs, offsets.int(), torch.where(on_rank, places, -1).int().view(ids.shape)


def moe_permute_fwd(
    x: Tensor, ids: Tensor, x_scale: Tensor | None = None, *, experts: int, first_expert: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    pairs, offsets, places = _sort_pairs(ids, experts, first_expert)
    tokens = pairs // ids.shape[1]
    used = places.flatten()[pairs, None] >= 0

    def gathered(source: Tensor) -> Tensor:
        plain = source.view(torch.uint8) if source.itemsize == 1 else source  # Torch does little in FP8.
        return torch.where(used, plain[tokens], 0).view(source.dtype).contiguous()

    return gathered(x), offsets, places, None if x_scale is None else gathered(x_scale)


def moe_combine_fwd(
    rows: Tensor, weights: Tensor, places: Tensor, residual: Tensor | None = None, *, weighted: bool = True
) -> Tensor:
    if rows.shape[0]:
        used = (places >= 0) & (places < rows.shape[0])
        terms = (
            rows[torch.where(used, places, 0)]
            * (weights if weighted else torch.ones_like(weights))[..., None]
        )
        y = terms.masked_fill_(~used[..., None], 0).sum(1)
    else:
        y = rows.new_zeros(places.shape[0], rows.shape[1])
    return (y if residual is None else y + residual).to(rows.dtype).contiguous()


def moe_activation_fwd(
    rows: Tensor, scales: Tensor | None = None, *, activation: str, scales_output: bool = False
) -> Tensor:
    if scales is not None and scales_output:
        return (moe_activation_fwd(rows, activation=activation) * scales).to(rows.dtype)
    values = rows if scales is None else (rows * scales).to(rows.dtype)
    if activation == "relu2":
        return values.relu().square().contiguous()
    if activation == "clamped_swiglu":
        gate = values[:, 0::2].clamp(max=7)
        up = values[:, 1::2].clamp(-7, 7)
        return ((up + 1) * (gate * (1.702 * gate).sigmoid())).contiguous()
    gate, up = values.unflatten(1, (2, values.shape[1] // 2)).unbind(1)
    if activation == "clamped_silu":
        return torch.mul(silu(gate.clamp(max=10)), up.clamp(-10, 10)).contiguous()
    return torch.mul(_GATES[activation](gate), up).contiguous()


def moe_activation_bwd(
    grad_y: Tensor, rows: Tensor, scales: Tensor | None = None, *, activation: str, scales_output: bool
) -> tuple[Tensor, Tensor | None]:
    if scales is None:
        return _through_activation(grad_y, rows, activation), None
    if scales_output:
        terms = grad_y.to(scales.dtype) * moe_activation_fwd(rows, activation=activation)
        grad = _through_activation((grad_y * scales).to(rows.dtype), rows, activation)
        return grad, terms.sum(1, keepdim=True)
    grad = _through_activation(grad_y, (rows * scales).to(rows.dtype), activation)
    return (grad * scales).to(rows.dtype), (grad.to(scales.dtype) * rows).sum(1, keepdim=True)


def _through_activation(grad: Tensor, values: Tensor, activation: str) -> Tensor:
    if activation == "relu2":
        return torch.where(values <= 0, 0, 2 * values * grad).contiguous()
    if activation == "clamped_swiglu":
        gate, up = values[:, 0::2], values[:, 1::2]
        clamped = gate.clamp(max=7)
        grad_gate = _SLOPES["silu"](grad * (up.clamp(-7, 7) + 1), 1.702 * clamped)
        grad_up = grad * clamped * (1.702 * clamped).sigmoid()
        return torch.stack([grad_gate.where(gate <= 7, 0), grad_up.where(up.abs() <= 7, 0)], 2).flatten(1)
    gate, up = values.unflatten(1, (2, values.shape[1] // 2)).unbind(1)
    if activation == "clamped_silu":
        clamped = gate.clamp(max=10)
        grad_gate = _SLOPES["silu"](grad * up.clamp(-10, 10), clamped)
        return torch.cat([grad_gate.where(gate <= 10, 0), (grad * silu(clamped)).where(up.abs() <= 10, 0)], 1)
    return torch.cat([_SLOPES[activation](grad * up, gate), grad * _GATES[activation](gate)], 1)


def moe_reorder_fwd(rows: Tensor, offsets: Tensor, order: Tensor) -> Tensor:
    experts = (offsets[:-1] <= torch.arange(rows.shape[0], device=rows.device)[:, None]).sum(1)
    return rows.gather(1, order[experts].long().clamp(0, rows.shape[1] - 1))


def _plain(weight: Tensor, bias: Tensor | None) -> _Projection:
    return lambda e, x: _linear(x, weight[e], bias, e)


def _fp8(weight: Tensor, scale: Tensor, bias: Tensor | None, per: str) -> _Projection:
    def project(e: int, x: Tensor) -> Tensor:
        per_token = "group" if per == "block" else per
        kept = dequantize_fwd(*quantize_fwd(x, per=per_token), per=per_token, dtype=torch.float32)
        return _linear(kept, dequantize_fwd(weight[e], scale[e], per=per, dtype=torch.float32), bias, e)

    return project


def _int4(packed: Tensor, factors: Tensor, bias: Tensor | None, order: Tensor | None) -> _Projection:
    def project(e: int, x: Tensor) -> Tensor:
        ordered = x if order is None else x[:, order[e].long().clamp(0, x.shape[1] - 1)]
        return _linear(ordered, dequantize_repacked(packed[e], factors[e], x.dtype), bias, e)

    return project


def _mxfp4(blocks: Tensor, scales: Tensor, bias: Tensor | None) -> _Projection:
    return lambda e, x: _linear(x, dequantize_mxfp4(blocks[e], scales[e], x.dtype), bias, e)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, e: int) -> Tensor:
    return linear(x, weight.to(x.dtype), None if bias is None else bias[e].to(x.dtype))


def _experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    residual: Tensor | None,
    experts: int,
    gate_up: _Projection,
    down: _Projection,
    *,
    first_expert: int,
    activation: str,
    weights_on_input: bool,
    upcast: bool = False,
) -> Tensor:
    """With ``upcast``, the activation goes to ``down`` in float32, as where it is fused with quantizing."""
    pairs, offsets, places = _sort_pairs(ids, experts, first_expert)
    ends = offsets.tolist()
    rows = x.new_empty(ends[-1], x.shape[1])
    for e, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if start == end:
            continue
        own = pairs[start:end]
        both = gate_up(e, x[own // ids.shape[1]]).to(x.dtype)
        # A routing weight on the input passes through `gate_up`, which then has no bias.
        scales = weights.reshape(-1, 1)[own] if weights_on_input else None
        rows[start:end] = down(
            e, moe_activation_fwd(both.float() if upcast else both, scales, activation=activation)
        )
    return moe_combine_fwd(rows, weights, places, residual, weighted=not weights_on_input)


def moe_experts_fwd(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    residual: Tensor | None = None,
    **params: Any,
) -> tuple[Tensor, Tensor]:
    y = fused_moe_experts_fwd(x, weights, ids, gate_up, down, residual=residual, **params)
    rows, offsets, _, _ = moe_permute_fwd(x, ids, experts=len(gate_up), first_expert=params["first_expert"])
    return y, grouped_gemm_fwd(rows, gate_up, offsets, trans_b=not params["transposed"])


def moe_experts_bwd(
    grad_y: Tensor,
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    projected: Tensor,
    *,
    first_expert: int,
    activation: str,
    weights_on_input: bool,
    transposed: bool,
    **needs: bool,
) -> tuple[Tensor | None, ...]:
    permute = partial(moe_permute_fwd, experts=len(gate_up), first_expert=first_expert)
    through_gemm: Any = partial(grouped_gemm_bwd, trans_b=not transposed, needs_x=True, needs_weight=True)
    scaling: dict[str, Any] = {"activation": activation, "scales_output": not weights_on_input}
    grad_rows, offsets, places, _ = permute(grad_y, ids)
    scales = permute(weights.reshape(-1, 1), ids.reshape(-1, 1))[0]
    activated = moe_activation_fwd(projected, scales, **scaling)
    grad_rows, grad_down = through_gemm(grad_rows, activated, down, offsets)
    grad_rows, grad_scales = moe_activation_bwd(grad_rows, projected, scales, **scaling)
    grad_rows, grad_gate_up = through_gemm(grad_rows, permute(x, ids)[0], gate_up, offsets)
    assert grad_scales is not None
    grads = {
        "x": moe_combine_fwd(grad_rows, weights, places, weighted=False),
        "weights": grad_scales[places.clamp(min=0), 0].where(places >= 0, 0),
        "gate_up": grad_gate_up,
        "down": grad_down,
        "residual": grad_y,
    }
    return tuple(grad if needs[f"needs_{name}"] else None for name, grad in grads.items())


def fused_moe_experts_fwd(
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
    first_expert: int,
    activation: str = "silu",
    weights_on_input: bool = False,
    transposed: bool = False,
    per: str = "block",
) -> Tensor:
    if shared_gate_up is not None and shared_down is not None:
        activated = moe_activation_fwd(linear(x, shared_gate_up.to(x.dtype)), activation=activation)
        shared = linear(activated, shared_down.to(x.dtype))
        residual = shared if residual is None else shared + residual
    if gate_up_scale is not None and down_scale is not None:
        first = _fp8(gate_up, gate_up_scale, gate_up_bias, per)
        second = _fp8(down, down_scale, down_bias, per)
    else:
        first = _plain(gate_up.mT if transposed else gate_up, gate_up_bias)
        second = _plain(down.mT if transposed else down, down_bias)
    return _experts(
        x,
        weights,
        ids,
        residual,
        len(gate_up),
        first,
        second,
        first_expert=first_expert,
        activation=activation,
        weights_on_input=weights_on_input,
        upcast=gate_up_scale is not None and activation == "silu" and not weights_on_input,
    )


def fused_moe_experts_int4_fwd(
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
    **params: Any,
) -> Tensor:
    first = _int4(gate_up, gate_up_factors, gate_up_bias, gate_up_order)
    second = _int4(down, down_factors, down_bias, down_order)
    return _experts(x, weights, ids, residual, len(gate_up), first, second, **params)


def fused_moe_experts_mxfp4_fwd(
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
    **params: Any,
) -> Tensor:
    first = _mxfp4(gate_up, gate_up_scale, gate_up_bias)
    second = _mxfp4(down, down_scale, down_bias)
    return _experts(x, weights, ids, residual, len(gate_up), first, second, **params)


def moe_gemv_fwd(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    **params: Any,
) -> Tensor:
    return fused_moe_experts_fwd(
        x, weights, ids, gate_up, down, None, None, gate_up_bias, down_bias, residual, **params
    )


def moe_gemv_fp8_fwd(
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
    **params: Any,
) -> Tensor:
    return fused_moe_experts_fwd(
        x, weights, ids, gate_up, down, gate_up_scale, down_scale, gate_up_bias, down_bias, residual, **params
    )


moe_gemv_mxfp4_fwd = fused_moe_experts_mxfp4_fwd


def fused_moe_fwd(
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
    **params: Any,
) -> Tensor:
    routing = {
        name: params.pop(name)
        for name in ("top_k", "scoring", "renormalize", "scale", "groups", "top_groups")
    }
    weights, ids = fused_top_k_fwd(logits, bias, **routing)
    optional = gate_up_scale, down_scale, gate_up_bias, down_bias, residual, shared_gate_up, shared_down
    return fused_moe_experts_fwd(x, weights, ids, gate_up, down, *optional, **params)
