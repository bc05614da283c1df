"""The step before a layer: `projection`, and then one grid whose CTAs have two roles.

The first CTAs turn logits into ``post`` and ``mix``, a warp a token. Sinkhorn is a long chain of shuffles, so
it stays off the path of the others, which only sum a token's streams into the layer's input. Those start from
the last token, whose streams `projection` has left in L2, and load them while it is still running.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.sequence_modeling.kernels.call_spec import MHCPreCall, MHCPreFwdInterface, MHCPreInputs
from tileops.sequence_modeling.kernels.common import (
    inside,
    load_if,
    matrix,
    put,
    store_rounded,
    token_count,
    widest_vector,
)
from tileops.sequence_modeling.kernels.mhc.projection import Projection, warp_candidates
from tileops.sequence_modeling.kernels.mhc.routing import (
    POST,
    PRE,
    SIDE,
    PreVariant,
    Router,
    RoutingArguments,
    is_logit,
)
from tileops.tiles import Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import upcast
from tileops.tiles.strided import View
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

_WARPS = 4
_THREADS = _WARPS * WARP_SIZE
_VECTORS = 2
"""Of each stream, for a thread."""
_CTAS_PER_SM = 7


class MHCPreKernel(Kernel, MHCPreFwdInterface):
    """The forward pass. Its config is the number of warps in a CTA of `projection`."""

    replayable = True

    def __init__(self, call: MHCPreCall, config: int) -> None:
        self.init_config(config)
        variant = PreVariant.of(call, config)
        self._project = Projection(variant, call.sm_count, backward=False)
        self._program = mhc_pre(variant)
        self._eps = call.eps, call.norm_eps

    @classmethod
    def call_for(cls, call: MHCPreCall) -> MHCPreCall:
        return call

    @classmethod
    def candidates(cls, call: MHCPreCall) -> Sequence[int]:
        return warp_candidates(call, backward=False)

    def forward(self, inputs: MHCPreInputs) -> tuple[Tensor, Tensor, Tensor]:
        streams = inputs.streams
        *leading, count, channels = streams.shape
        post = streams.new_empty((*leading, count), dtype=torch.float32)
        mix = streams.new_empty((*leading, count, count), dtype=torch.float32)
        layer_input = streams.new_empty((*leading, channels))
        partials = self._project(inputs, None)
        routing = RoutingArguments(partials, inputs.scale, inputs.base, token_count(streams), *self._eps)
        self._program.on(streams)(*flatten(_Arguments(routing, streams, post, mix, layer_input)))
        return post, mix, layer_input


class _Arguments(NamedTuple):
    routing: RoutingArguments
    streams: Pointer
    post: Pointer
    mix: Pointer
    layer_input: Pointer


@program(EXPLICIT_PASSES, by_address=True)
def mhc_pre(variant: PreVariant) -> Any:
    return prim_func(_Arguments, partial(_pre, variant))


@macro
def _pre(variant: PreVariant, args: _Arguments) -> None:
    count, channels, dtype = variant.streams
    vector = widest_vector(dtype)
    blocks = ceil_div(channels // vector, _THREADS * _VECTORS)
    tokens = args.routing.tokens
    router = Router(variant, args.routing)
    x = matrix(args.streams, channels, dtype, vector)
    layer_input = matrix(args.layer_input, channels, dtype, vector)
    post = matrix(args.post, count, "float32")
    mix = matrix(args.mix, count, "float32")
    with T.Kernel(T.ceildiv(tokens, _WARPS) + tokens * blocks, threads=_THREADS, name="mhc_pre") as cta:
        T.annotate_min_blocks_per_sm(_CTAS_PER_SM)
        summing = pin(cta - T.ceildiv(tokens, _WARPS))
        if summing < 0:
            wait_for_previous(variant.pdl)  # Wait for the partial sums.
            # Warps past the last token repeat it, and store nothing.
            token = cta * _WARPS + warp_id()
            _route(router, count, pin(T.min(token, tokens - 1)), token < tokens, post, mix)
        else:
            token = pin(tokens - 1 - summing // blocks)
            _sum_streams(variant, router, token, summing % blocks, x, layer_input, args.routing.eps)


@macro
def _route(router: Router, count: int, token: Expr, stores: Expr, post: View, mix: View) -> None:
    lane = lane_id()
    logit = router.logit(token)
    sigmoid = router.sigmoid(logit)
    balanced = router.sinkhorn(router.softmax(logit))[-1].mix
    if T.And(stores, is_logit(lane, count)):
        if lane < PRE:
            put(mix, (token * count + lane // SIDE, lane % SIDE), balanced)
        elif lane >= POST:
            put(post, (token, lane - POST), 2 * sigmoid)


@macro
def _sum_streams(
    variant: PreVariant, router: Router, token: Expr, block: Expr, x: View, layer_input: View, eps: Expr
) -> None:
    count, channels, dtype = variant.streams
    vector = widest_vector(dtype)
    values = T.alloc_local((_VECTORS * count * vector,), dtype)
    results = T.alloc_local((vector,), "float32")
    shared_pre = T.alloc_shared((SIDE,), "float32", scope="shared")
    columns = [(block * _VECTORS + at) * _THREADS + T.get_thread_binding() for at in range(_VECTORS)]
    holds = [inside(column, channels // vector, _VECTORS * _THREADS) for column in columns]

    # The streams are ready, since `projection` has waited for them before it let this kernel start.
    for at in tuple(range(_VECTORS)):
        for i in T.unroll(count):
            load_if(holds[at], x, (token * count + i, columns[at]), values, (at * count + i) * vector)
    wait_for_previous(variant.pdl)  # Wait for the partial sums.
    if warp_id() == 0:
        sigmoid = router.sigmoid(router.logit(token))
        if T.And(lane_id() >= PRE, lane_id() < POST):
            shared_pre[lane_id() - PRE] = sigmoid + eps
    T.sync_threads()  # Wait for the first warp.

    pre = [pin(shared_pre[i]) for i in range(count)]
    for at in tuple(range(_VECTORS)):
        for v in T.unroll(vector):
            terms = [pre[i] * upcast(values[(at * count + i) * vector + v]) for i in range(count)]
            results[v] = sum(terms[1:], terms[0])
        if holds[at]:
            store_rounded(layer_input, (token, columns[at]), results)
