"""The gradients of the step before a layer, in two passes over the streams.

`projection` runs again, and also takes each stream's dot product with the gradient of the layer's input. Then
a warp for each token redoes Sinkhorn in registers and walks back through it. That leaves the gradients of the
scale and the base, and the few coefficients from which `stream_gradients` makes the other two.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.core.common_programs import column_sum
from tileops.sequence_modeling.kernels.call_spec import MHCPreBwdInterface, MHCPreCall, MHCPreInputs
from tileops.sequence_modeling.kernels.common import matrix, put, token_count
from tileops.sequence_modeling.kernels.mhc.projection import Projection, warp_candidates
from tileops.sequence_modeling.kernels.mhc.routing import (
    DOT,
    LOGITS,
    POST,
    PRE,
    SIDE,
    Logit,
    PreVariant,
    Router,
    RoutingArguments,
    is_logit,
    line_sum,
    logit_index,
    part_of,
)
from tileops.sequence_modeling.kernels.mhc.stream_gradients import (
    COEFFICIENTS,
    OF_GRAD,
    OF_STREAM,
    StreamGradients,
)
from tileops.tiles import Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import QUICK
from tileops.tiles.ptxas import warp_index
from tileops.tiles.reduce import SUM, cta_reduce_array, warp_reduce
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

_WARPS = 8
_CTAS_PER_SM = 2
_PARTS = 3


class MHCPreBwdKernel(Kernel, MHCPreBwdInterface):
    """The backward pass. Its config is the number of warps in a CTA of `projection`."""

    replayable = True

    def __init__(self, call: MHCPreCall, config: int) -> None:
        self.init_config(config)
        variant = PreVariant.of(call, config)
        self._project = Projection(variant, call.sm_count, backward=True)
        self._program = mhc_routing_bwd(variant)
        self._stream_gradients = StreamGradients(call)
        self._sum = column_sum(call.param_dtype, call.pdl)
        self._eps = call.eps, call.norm_eps
        self._ctas = _CTAS_PER_SM * call.sm_count

    @classmethod
    def call_for(cls, call: MHCPreCall) -> MHCPreCall:
        return call

    @classmethod
    def candidates(cls, call: MHCPreCall) -> Sequence[int]:
        return warp_candidates(call, backward=True)

    def forward(
        self, grad_post: Tensor, grad_mix: Tensor, grad_layer_input: Tensor, inputs: MHCPreInputs
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        streams, _, scale, base = inputs
        tokens = token_count(streams)
        ctas = min(self._ctas, ceil_div(tokens, _WARPS))
        scratch = partial(streams.new_empty, dtype=torch.float32)
        coefficients = scratch((tokens, COEFFICIENTS))
        scale_sums = scratch((ctas, _PARTS))
        base_sums = scratch((ctas, base.shape[0]))
        if tokens:
            routing = RoutingArguments(
                self._project(inputs, grad_layer_input), scale, base, tokens, *self._eps
            )
            arguments = _Arguments(routing, grad_post, grad_mix, coefficients, scale_sums, base_sums, ctas)
            self._program.on(streams)(*flatten(arguments))
        grad_streams, grad_weight = self._stream_gradients(inputs, grad_layer_input, coefficients)
        grad_scale = scale.new_empty(scale.shape)
        grad_base = base.new_empty(base.shape)
        for sums, total in ((scale_sums, grad_scale), (base_sums, grad_base)):
            self._sum.on(streams)(sums, total, sums, total, 1, ctas, total.shape[0])
        return grad_streams, grad_weight, grad_scale, grad_base


class _Arguments(NamedTuple):
    """The sums have a row for each of the ``ctas``."""

    routing: RoutingArguments
    grad_post: Pointer
    grad_mix: Pointer
    coefficients: Pointer
    scale_sums: Pointer
    base_sums: Pointer
    ctas: Int32


@program(EXPLICIT_PASSES, by_address=True)
def mhc_routing_bwd(variant: PreVariant) -> Any:
    return prim_func(_Arguments, partial(_routing_backward, variant))


@macro
def _routing_backward(variant: PreVariant, args: _Arguments) -> None:
    count, channels, _ = variant.streams
    router = Router(variant, args.routing)
    grad_post = matrix(args.grad_post, count, "float32")
    grad_mix = matrix(args.grad_mix, count, "float32")
    coefficients = matrix(args.coefficients, COEFFICIENTS, "float32")
    scale_sums = matrix(args.scale_sums, _PARTS, "float32")
    base_sums = matrix(args.base_sums, count * (count + 2), "float32")
    with T.Kernel(args.ctas, threads=_WARPS * WARP_SIZE, name="mhc_routing_bwd") as cta:
        T.annotate_min_blocks_per_sm(_CTAS_PER_SM)
        incoming, grad_base = [T.alloc_local((1,), "float32") for _ in range(2)]
        grad_scale = T.alloc_local((_PARTS,), "float32")
        of_warps = T.alloc_shared((_WARPS, WARP_SIZE), "float32", scope="shared")

        # Prologue.
        lane = lane_id()
        used = is_logit(lane, count)
        first = pin(cta * _WARPS + warp_index())
        T.clear(grad_base)
        T.clear(grad_scale)
        wait_for_previous(variant.pdl)  # Wait for the partial sums.

        for iteration in T.serial(pin(T.ceildiv(args.routing.tokens - first, args.ctas * _WARPS))):
            # The gradient of this lane's logit.
            token = pin(iteration * args.ctas * _WARPS + first)
            incoming[0] = 0
            if T.And(used, lane < PRE):
                incoming[0] = grad_mix[token * count + lane // SIDE, lane % SIDE]
            if T.And(used, lane >= POST):
                incoming[0] = 2 * grad_post[token, lane - POST]
            logit = router.logit(token)
            sigmoid = router.sigmoid(logit)
            of_sigmoid = T.Select(lane < POST, _grad_pre(logit, count), incoming[0]) * (
                sigmoid * (1 - sigmoid)
            )
            of_mix = _mix_backward(router, logit, incoming[0])
            grad = pin(_where(used, T.Select(lane < PRE, of_mix, of_sigmoid)))

            # What follows from it.
            along = pin(_where(used, grad * logit.projected))
            grad_base[0] += grad
            for part in T.unroll(_PARTS):
                grad_scale[part] += _where(part_of(lane) == part, along)
            through_norm = warp_reduce(_where(used, grad * logit.scale * logit.projected), SUM)
            if lane < LOGITS:
                put(coefficients, (token, lane), _where(used, grad * logit.scale * logit.rstd))
            if T.And(lane >= PRE, lane < POST):
                put(coefficients, (token, lane + (OF_GRAD - PRE)), sigmoid + args.routing.eps)
            if lane >= OF_STREAM:
                of_stream = through_norm * (logit.rstd * logit.rstd) * (-1 / (count * channels))
                put(coefficients, (token, lane), of_stream)

        # Epilogue: store this CTA's sums for `column_sum`.
        of_warps[warp_id(), lane] = grad_base[0]
        cta_reduce_array(grad_scale, SUM, _WARPS * WARP_SIZE)  # Its barrier is for `of_warps` too.
        if T.And(warp_id() == 0, used):
            put(base_sums, (cta, logit_index(lane, count)), sum([of_warps[i, lane] for i in range(_WARPS)]))
        if T.get_thread_binding() == 0:
            for part in T.unroll(_PARTS):
                put(scale_sums, (cta, part), grad_scale[part])


def _where(condition: Expr, value: Expr) -> Expr:
    return T.Select(condition, value, T.float32(0))


def _grad_pre(logit: Logit, count: int) -> Expr:
    """Hand each stream's dot product to the lane of its ``pre``."""
    grad = T.float32(0)
    for i in range(count):
        grad = pin(T.Select(lane_id() == PRE + i, pin(T.shfl_sync(logit.of_streams[i], DOT)), grad))
    return grad


def _mix_backward(router: Router, logit: Logit, grad: Expr) -> Expr:
    """Take the gradient of ``mix`` back through Sinkhorn and the softmax."""
    softmax = router.softmax(logit)
    for rows, divisor, mix in reversed(router.sinkhorn(softmax)):
        grad = pin(router.unpadded(QUICK.divide(grad - line_sum(grad * mix, rows=rows), divisor)))
    return pin(softmax * (grad - line_sum(grad * softmax, rows=True)))
