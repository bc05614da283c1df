"""The gradient of top-k routing, with a warp for each token.

Lane k works out the gradient of the k-th chosen score. The lanes then stride over the experts, and each
collects those of its own by shuffles. The choice itself has no gradient.
"""

from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.moe.kernels.call_spec import TopKBwdInterface, TopKCall
from tileops.moe.kernels.top_k import sqrt_softplus
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, maths, pin
from tileops.tiles.arguments import Float32, Int32, Pointer, flatten, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.reduce import MAX, SUM, WARP_SIZE, warp_reduce
from tileops.tiles.warp import lane_id, warp_id

_WARPS = 4
_MATHS = maths.Precise()


class TopKGradVariant(NamedTuple):
    """What a program is compiled for."""

    dtype: str
    scoring: str
    pdl: bool


class _Arguments(NamedTuple):
    grad_weights: Pointer
    logits: Pointer
    ids: Pointer
    grad_logits: Pointer
    tokens: Int32
    experts: Int32
    top_k: Int32
    renormalize: Int32
    scale: Float32


class TopKGradKernel(Kernel, TopKBwdInterface):
    """The schedule for every kind of routing."""

    replayable = True

    def __init__(self, variant: TopKGradVariant) -> None:
        self.kernel = route_grad(variant)

    @classmethod
    def variant_for(cls, call: TopKCall) -> TopKGradVariant:
        return TopKGradVariant(dtype_name(call.dtype), call.scoring, pdl=call.arch >= 90)

    def forward(
        self, grad_weights: Tensor, logits: Tensor, ids: Tensor, renormalize: bool, scale: float
    ) -> Tensor:
        tokens, experts = logits.shape
        grad = logits.new_empty(tokens, experts)
        args = _Arguments(
            grad_weights, logits, ids, grad, tokens, experts, ids.shape[1], int(renormalize), scale
        )
        self.kernel.on(logits)(*flatten(args))
        return grad


@program(EXPLICIT_PASSES, by_address=True)
def route_grad(variant: TopKGradVariant) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(variant, args))


@macro
def _schedule(variant: TopKGradVariant, args: _Arguments) -> None:
    is_softmax = variant.scoring == "softmax"
    logits = vectors_at(args.logits, 1, variant.dtype)
    grad_logits = vectors_at(args.grad_logits, 1, variant.dtype)
    grad_weights = vectors_at(args.grad_weights, 1, "float32")
    ids = vectors_at(args.ids, 1, "int32")
    with T.Kernel(ceil_div(args.tokens, _WARPS), threads=_WARPS * WARP_SIZE, name="top_k_grad") as cta:
        grad = T.alloc_local((1,), "float32")

        # Prologue. Past the end a warp takes the last token again.
        lane = lane_id()
        token = pin(T.cast(T.min(cta * _WARPS + warp_id(), args.tokens - 1), "int64"))
        row_start = pin(token * args.experts)
        pair = pin(token * args.top_k + T.min(lane, args.top_k - 1))
        wait_for_previous(variant.pdl)
        totals = _softmax_totals(logits, row_start, args.experts) if is_softmax else None

        # The gradient of this lane's chosen score. Spare lanes add nothing to the sums.
        chosen = pin(T.min(T.max(ids[pair, 0], 0), args.experts - 1))
        score = pin(
            T.Select(lane < args.top_k, _score(variant, logits[row_start + chosen, 0], totals), T.float32(0))
        )
        grad_weight = pin(T.Select(lane < args.top_k, grad_weights[pair, 0] * args.scale, T.float32(0)))
        score_sum = pin(warp_reduce(score, SUM) + 1e-20)
        is_renormalized = args.renormalize != 0
        weight = pin(T.Select(is_renormalized, _MATHS.divide(score, score_sum), score))
        mean_grad = pin(warp_reduce(grad_weight * weight, SUM))
        grad_score = pin(
            T.Select(is_renormalized, _MATHS.divide(grad_weight - mean_grad, score_sum), grad_weight)
        )
        # The softmax's own sum cancels in renormalized weights. Only a gradient that is not finite is left.
        through_sum = pin(T.Select(is_renormalized, mean_grad - pin(mean_grad), mean_grad))

        # From the scores to all logits.
        for step in T.serial(ceil_div(args.experts, WARP_SIZE)):
            expert = pin(T.min(step * WARP_SIZE + lane, args.experts - 1))
            its_score = pin(_score(variant, logits[row_start + expert, 0], totals))
            grad[0] = 0
            for k in T.serial(args.top_k):
                kth_id = pin(T.shfl_sync(chosen, k))
                kth_grad = pin(T.shfl_sync(grad_score, k))
                grad[0] += T.Select(kth_id == expert, kth_grad, T.float32(0))
            if variant.scoring == "sqrtsoftplus":
                result = grad[0] * _sqrt_softplus_slope(logits[row_start + expert, 0], its_score)
            else:
                result = its_score * (grad[0] - through_sum if is_softmax else grad[0] * (1 - its_score))
            grad_logits[row_start + expert, 0] = T.cast(result, variant.dtype)


@macro
def _softmax_totals(logits: Buffer, row_start: Expr, experts: Expr) -> tuple[Expr, Expr]:
    """Return a token's largest logit, and the sum of the exponentials from there."""
    partial = T.alloc_local((2,), "float32")
    steps = pin(ceil_div(experts - lane_id(), WARP_SIZE))
    partial[0] = -maths.infinity()
    for step in T.serial(steps):
        partial[0] = MAX.combine(
            partial[0], maths.upcast(logits[row_start + step * WARP_SIZE + lane_id(), 0])
        )
    largest = warp_reduce(partial[0], MAX)
    partial[1] = 0
    for step in T.serial(steps):
        partial[1] += _MATHS.exp(maths.upcast(logits[row_start + step * WARP_SIZE + lane_id(), 0]) - largest)
    return largest, warp_reduce(partial[1], SUM)


def _sqrt_softplus_slope(logit: Expr, score: Expr) -> Expr:
    """Where the score has underflowed, so has its slope."""
    return T.Select(score == 0, T.float32(0), _MATHS.divide(_MATHS.sigmoid(maths.upcast(logit)), 2 * score))


def _score(variant: TopKGradVariant, logit: Expr, softmax_totals: tuple[Expr, Expr] | None) -> Expr:
    if variant.scoring == "sqrtsoftplus":
        return sqrt_softplus(maths.upcast(logit))
    if softmax_totals is None:
        return _MATHS.sigmoid(maths.upcast(logit))
    largest, total = softmax_totals
    return _MATHS.divide(_MATHS.exp(maths.upcast(logit) - largest), total)
