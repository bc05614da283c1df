"""The family in plain torch. Routing is defined by arithmetic in float32, whatever the logits' dtype."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from tileops.quantization.reference import dequantize_fwd, quantize_fwd, silu_and_mul_quantize_fwd


def _scores(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "sigmoid":
        return logits.sigmoid()
    exps = (logits - logits.amax(1, keepdim=True)).exp()
    # Summed in float64, so that the order of the terms decides no near tie between two experts.
    return exps / exps.sum(1, keepdim=True, dtype=torch.float64).float()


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
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * scale, ids.int().contiguous()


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


def moe_combine_fwd(rows: Tensor, weights: Tensor, places: Tensor) -> Tensor:
    if not rows.shape[0]:
        return rows.new_zeros(places.shape[0], rows.shape[1])
    used = (places >= 0) & (places < rows.shape[0])
    terms = rows[torch.where(used, places, 0)] * weights[..., None]
    return terms.masked_fill_(~used[..., None], 0).sum(1).to(rows.dtype).contiguous()


def _expert_fp8(
    x: Tensor, gate_up: Tensor, down: Tensor, gate_up_scale: Tensor, down_scale: Tensor
) -> Tensor:
    def linear(quantized: tuple[Tensor, Tensor], weight: Tensor, scale: Tensor) -> Tensor:
        a = dequantize_fwd(*quantized, per="group", dtype=torch.float32)
        return (a @ dequantize_fwd(weight, scale, per="block", dtype=torch.float32).T).to(x.dtype)

    gate_and_up = linear(quantize_fwd(x, per="group"), gate_up, gate_up_scale)
    return linear(silu_and_mul_quantize_fwd(gate_and_up, per="group"), down, down_scale)


def fused_moe_experts_fwd(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    *,
    first_expert: int,
) -> Tensor:
    pairs, offsets, places = _sort_pairs(ids, len(gate_up), first_expert)
    tokens = pairs // ids.shape[1]
    ends = offsets.tolist()
    rows = x.new_empty(ends[-1], x.shape[1])
    for e, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if start == end:
            continue
        expert_input = x[tokens[start:end]]
        if gate_up_scale is not None and down_scale is not None:
            rows[start:end] = _expert_fp8(expert_input, gate_up[e], down[e], gate_up_scale[e], down_scale[e])
        else:
            gate, up = (expert_input @ gate_up[e].T).chunk(2, 1)
            rows[start:end] = (silu(gate) * up) @ down[e].T
    return moe_combine_fwd(rows, weights, places)


def fused_moe_fwd(
    x: Tensor,
    logits: Tensor,
    gate_up: Tensor,
    down: Tensor,
    bias: Tensor | None = None,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    *,
    first_expert: int,
    **routing: Any,
) -> Tensor:
    weights, ids = fused_top_k_fwd(logits, bias, **routing)
    return fused_moe_experts_fwd(
        x, weights, ids, gate_up, down, gate_up_scale, down_scale, first_expert=first_expert
    )
