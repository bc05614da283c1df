"""Top-k routing, with a warp for each token and all of its logits in registers.

Expert ``e`` lies in lane ``e % 32``. Experts are ranked by their selection score, which is the score plus any
bias, as an int32 key of the same order. In each of ``top_k`` iterations, one ``redux.sync`` finds the largest
key and another the lowest id that has it. Lane k keeps the k-th id, and computes its weight.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.moe.kernels.call_spec import TopKCall, TopKFwdInterface
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import Precise, cuda, upcast
from tileops.tiles.reduce import SUM, WARP_SIZE, warp_reduce, warp_redux
from tileops.tiles.warp import ballot, lane_id, rank_in, warp_id

_WARPS = 4
_INT32_MAX = 0x7FFFFFFF
_INFINITY_KEY = 0x7F800000
_NAN_KEY = _INT32_MAX
_MASKED_KEY = -_INT32_MAX  # For an expert that cannot be chosen. It is below the key of -inf.
_SOFTPLUS_LINEAR = 20.0  # Above this, the softplus of a float32 is that number.
_MATHS = Precise()  # With the functions that torch calls, near ties fall as they do in torch.
_SUM = replace(SUM, inline=False)

_Scorer = Callable[[Expr], Expr]


class TopKVariant(NamedTuple):
    """What a program is compiled for. ``group_size`` is 0 for one group."""

    dtype: str
    scoring: str
    has_bias: bool
    experts_per_lane: int
    groups: int
    group_size: int
    pdl: bool

    @property
    def ranks_by_logit(self) -> bool:
        """Whether the logits can stand in for the selection scores, since only their order counts."""
        return not self.has_bias and self.groups == 1


class TopKKernel(Kernel, TopKFwdInterface):
    """The schedule for every kind of routing."""

    replayable = True

    def __init__(self, variant: TopKVariant) -> None:
        self.kernel = route(variant)

    @classmethod
    def variant_for(cls, call: TopKCall) -> TopKVariant:
        return TopKVariant(
            dtype=dtype_name(call.dtype),
            scoring=call.scoring,
            has_bias=call.biased,
            experts_per_lane=ceil_div(call.experts, 4 * WARP_SIZE) * 4,
            groups=call.groups,
            group_size=call.experts // call.groups if call.groups > 1 else 0,
            pdl=call.arch >= 90,
        )

    def forward(
        self,
        logits: Tensor,
        bias: Tensor | None,
        top_k: int,
        top_groups: int,
        renormalize: bool,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        weights = logits.new_empty((tokens, top_k), dtype=torch.float32)
        ids = logits.new_empty((tokens, top_k), dtype=torch.int32)
        launch = self.kernel.on(logits)
        launch(logits, bias, weights, ids, tokens, experts, top_k, top_groups, int(renormalize), scale)
        return weights, ids


class _Arguments(NamedTuple):
    logits: Buffer
    bias: Buffer
    weights: Buffer
    ids: Buffer
    tokens: Expr
    experts: Expr
    top_k: Expr
    top_groups: Expr
    renormalize: Expr
    scale: Expr


@program(EXPLICIT_PASSES, by_address=True)
def route(variant: TopKVariant) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        logits: T.ptr, bias: T.ptr, weights: T.ptr, ids: T.ptr, tokens: T.int32, experts: T.int32,
        top_k: T.int32, top_groups: T.int32, renormalize: T.int32, scale: T.float32,
    ):
        args = _Arguments(
            vectors_at(logits, 1, variant.dtype),
            vectors_at(bias, 1, "float32"),
            vectors_at(weights, 1, "float32"),
            vectors_at(ids, 1, "int32"),
            tokens, experts, top_k, top_groups, renormalize, scale,
        )
        _schedule(variant, args)
    # fmt: on

    return main


@macro
def _schedule(variant: TopKVariant, args: _Arguments) -> None:
    items = tuple(range(variant.experts_per_lane))
    with T.Kernel(T.ceildiv(args.tokens, _WARPS), threads=_WARPS * WARP_SIZE, name="top_k") as cta:
        # Prologue. Past the end a warp takes the last token again, so that no load is under a branch.
        token = pin(T.cast(T.min(cta * _WARPS + warp_id(), args.tokens - 1), "int64"))
        row_start = pin(token * T.cast(args.experts, "int64"))
        lane_experts = [pin(T.cast(T.min(_expert(item), args.experts - 1), "int64")) for item in items]
        wait_for_previous(variant.pdl)

        # Load this lane's logits and biases.
        logits = [pin(upcast(args.logits[row_start + expert, 0])) for expert in lane_experts]
        biases = [pin(args.bias[expert, 0]) for expert in lane_experts if variant.has_bias]
        T.sync_warp()  # Else each load is moved to its division, and waits for the one before.

        # Rank the experts.
        score = _make_scorer(variant, logits, args.experts)
        keys = _selection_keys(variant, logits, biases, score, args.experts)
        if variant.groups > 1:
            keys = _mask_dropped_groups(variant, keys, args.top_groups)
        chosen = _select_top_k(keys, args.top_k)

        # Epilogue: the weights of the chosen experts, without the bias.
        weight = pin(score(pin(upcast(args.logits[row_start + T.cast(chosen, "int64"), 0]))))
        total = warp_reduce(T.Select(lane_id() < args.top_k, weight, T.float32(0)), _SUM)
        if lane_id() < args.top_k:
            pair = pin(token * T.cast(args.top_k, "int64") + T.cast(lane_id(), "int64"))
            divisor = T.Select(args.renormalize != 0, total + 1e-20, T.float32(1))
            args.weights[pair, 0] = _MATHS.divide(weight, divisor) * args.scale
            args.ids[pair, 0] = chosen


def _expert(item: int) -> Expr:
    """Return the id of one of this lane's experts."""
    return lane_id() + item * WARP_SIZE


def _to_key(value: Expr) -> Expr:
    """Return an int32 in the order of a float, in which NaN is the largest and both zeros are equal."""
    bits = pin(T.reinterpret(pin(value), "int32"))
    magnitude = pin(bits & _INT32_MAX)
    return pin(T.Select(magnitude > _INFINITY_KEY, _NAN_KEY, T.Select(bits < 0, -magnitude, magnitude)))


def _from_key(key: Expr) -> Expr:
    magnitude = pin(T.reinterpret(pin(T.max(key, -key)), "float32"))
    return T.Select(key < 0, -magnitude, magnitude)


def sqrt_softplus(logit: Expr) -> Expr:
    """Return DeepSeek V4's score."""
    logit = pin(logit)
    return cuda("__fsqrt_rn", T.Select(logit > _SOFTPLUS_LINEAR, logit, _MATHS.log1p(_MATHS.exp(logit))))


def _make_scorer(variant: TopKVariant, logits: list[Expr], experts: Expr) -> _Scorer:
    """Return the function from a logit of this token to its score."""
    if variant.scoring == "sigmoid":
        return _MATHS.sigmoid
    if variant.scoring == "sqrtsoftplus":
        return sqrt_softplus
    lane_max = reduce(partial(cuda, "fmaxf"), logits)
    row_max = pin(_from_key(warp_redux(_to_key(lane_max), "max")))
    exps = [pin(_MATHS.exp(logit - row_max)) for logit in logits]
    # Where scores decide the selection, the order of the terms must not show in their sum.
    acc_dtype = "float32" if variant.ranks_by_logit else "float64"
    terms = [
        T.cast(T.Select(_expert(item) < experts, exp, T.float32(0)), acc_dtype)
        for item, exp in enumerate(exps)
    ]
    row_sum = pin(upcast(warp_reduce(reduce(add, terms), _SUM)))
    return lambda logit: _MATHS.divide(_MATHS.exp(logit - row_max), row_sum)


def _selection_keys(
    variant: TopKVariant, logits: list[Expr], biases: list[Expr], score: _Scorer, experts: Expr
) -> list[Expr]:
    """Return the key of each of this lane's experts."""
    scores = logits if variant.ranks_by_logit else [score(logit) for logit in logits]
    if variant.has_bias:
        scores = [value + bias for value, bias in zip(scores, biases, strict=True)]
    return [
        pin(T.Select(_expert(item) < experts, _to_key(value), _MASKED_KEY))
        for item, value in enumerate(scores)
    ]


def _mask_dropped_groups(variant: TopKVariant, keys: list[Expr], top_groups: Expr) -> list[Expr]:
    kept = _top_groups_mask(variant, keys, top_groups)
    masked = []
    for item, key in enumerate(keys):
        group = T.min(_expert(item) // variant.group_size, variant.groups - 1)
        is_kept = (kept >> T.cast(group, "uint32")) & T.uint32(1)
        masked.append(pin(T.Select(is_kept != 0, key, _MASKED_KEY)))
    return masked


def _top_groups_mask(variant: TopKVariant, keys: list[Expr], top_groups: Expr) -> Expr:
    """Return a mask with a bit for each of the best groups. Lane g counts the groups ahead of group g."""
    size = variant.group_size
    group_keys = [_group_key(keys, group * size, (group + 1) * size) for group in range(variant.groups)]
    own_key = pin(T.int32(_MASKED_KEY))
    rank = pin(T.int32(0))
    for group, key in enumerate(group_keys):
        own_key = pin(T.Select(lane_id() == group, key, own_key))
    for group, key in enumerate(group_keys):
        is_ahead = T.Or(key > own_key, T.And(key == own_key, lane_id() > group))
        rank = pin(rank + T.Select(is_ahead, 1, 0))
    return ballot(rank < top_groups)


def _group_key(keys: list[Expr], start: int, end: int) -> Expr:
    """Return the key of the sum of the two best selection scores from expert ``start`` up to ``end``."""
    lane_best = pin(T.int32(_MASKED_KEY))
    lane_second = pin(T.int32(_MASKED_KEY))
    for item in range(start // WARP_SIZE, ceil_div(end, WARP_SIZE)):
        key = pin(T.Select(T.And(_expert(item) >= start, _expert(item) < end), keys[item], _MASKED_KEY))
        loser = T.min(lane_best, key)
        lane_best = pin(T.max(lane_best, key))
        lane_second = pin(T.max(lane_second, loser))
    best = warp_redux(lane_best, "max")
    # The first lane that has the best offers its second instead.
    has_best = lane_best == best
    is_winner = T.And(has_best, rank_in(ballot(has_best)) == 0)
    best_score = _from_key(best)
    second_score = _from_key(warp_redux(T.Select(is_winner, lane_second, lane_best), "max"))
    return _to_key(best_score + second_score)


@macro
def _select_top_k(keys: list[Expr], top_k: Expr) -> Expr:
    """Return the id of the k-th best expert to lane k, and 0 to the lanes from ``top_k`` on."""
    items = tuple(range(len(keys)))
    remaining = T.alloc_local((len(keys),), "int32")
    chosen = T.alloc_local((1,), "int32")
    chosen[0] = 0
    for item in items:
        remaining[item] = keys[item]
    for k in T.unroll(top_k, unroll_factor=1):
        best = warp_redux(reduce(T.max, [remaining[item] for item in items]), "max")
        ids = [T.Select(remaining[item] == best, _expert(item), _INT32_MAX) for item in items]
        winner = warp_redux(reduce(T.min, ids), "min")
        chosen[0] = T.Select(lane_id() == k, winner, chosen[0])
        for item in items:
            remaining[item] = T.Select(_expert(item) == winner, _MASKED_KEY, remaining[item])
    return chosen[0]
