"""NSA's gradients, in the two passes of `backward.base`, with ``mma.sync`` and no atomics.

The pass for Q is here, and walks the keys as the forward pass does. `backward_kv` has the pass for K and V.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.attention.kernels.backward import group_splits
from tileops.attention.kernels.backward.base import (
    OV,
    QK,
    BackwardArguments,
    BackwardPass,
    BackwardProblem,
    make_backward_problem,
)
from tileops.attention.kernels.backward.preprocess import DELTA, SHIFT, row_stats
from tileops.attention.kernels.call_spec import Blocks, Inputs, NSABwdInterface
from tileops.attention.kernels.common import fp8
from tileops.attention.kernels.common.accumulators import store_row, zeros
from tileops.attention.kernels.common.arguments import input_arguments
from tileops.attention.kernels.common.scheduler import SchedulerArguments
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.attention.kernels.nsa.backward_kv import NSABackwardArguments, count_splits, nsa_backward_kv
from tileops.attention.kernels.nsa.pattern import (
    THREADS,
    TILE_ROWS,
    NSAKernel,
    Pattern,
    PatternArguments,
    make_pattern,
)
from tileops.attention.kernels.nsa.query_tile import (
    KeyPart,
    for_each_step,
    hide_unseen,
    row_tiles,
    tile_of_cta,
)
from tileops.core import program
from tileops.tiles import Buffer, Expr, T, macro, mma, pin, round_up
from tileops.tiles.arguments import flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.online_softmax import probability


class NSABackwardKernel(NSAKernel, NSABwdInterface):
    """The statistics of the rows, both passes, and the sum of any splits of the pass for K and V."""

    def __init__(self, variant: AttentionVariant, listed: bool, step_keys: int, sm_count: int) -> None:
        self._row_stats = row_stats(variant.dtype, variant.value_dim, False, variant.pdl)
        self._q_pass = nsa_backward_q(variant, listed, step_keys)
        self._kv_pass = nsa_backward_kv(variant, listed)
        self._sum_splits = group_splits.sum_group_splits(variant.dtype, variant.pdl)
        self._sm_count = sm_count

    def forward(
        self,
        inputs: Inputs,
        blocks: Blocks,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        out: Tensor,
        lse: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        q = inputs.q
        grad_q, grad_k, grad_v = (tensor.new_empty(tensor.shape) for tensor in (q, inputs.k, inputs.v))
        splits = count_splits(inputs, self._sm_count)
        of_k, of_v = (group_splits.new_parts(one, splits) if splits > 1 else one for one in (grad_k, grad_v))
        stats = q.new_empty(lse.numel(), 4, dtype=torch.float32)
        unscheduled = SchedulerArguments(ctas=0, paired=0, skip_up_to=0)
        backward = BackwardArguments(
            input_arguments(inputs), unscheduled, grad_out, stats, grad_q, of_k, of_v
        )
        pattern = PatternArguments.of(blocks, backward.inputs.group)
        arguments = flatten(NSABackwardArguments(backward, pattern, splits))
        if q.shape[0]:
            self._row_stats.on(q)(
                stats, grad_out, grad_lse, out, lse, stats.shape[0], int(grad_lse is not None)
            )
            self._q_pass.on(q)(*arguments)
        if grad_k.shape[0]:
            self._kv_pass.on(q)(*arguments)
        if splits > 1:
            for gradient, parts in (grad_k, of_k), (grad_v, of_v):
                self._sum_splits.on(q)(*group_splits.SumArguments.of(gradient, parts, splits))
        return grad_q, grad_k, grad_v


@program(EXPLICIT_PASSES, by_address=True)
def nsa_backward_q(variant: AttentionVariant, listed: bool, step_keys: int) -> Any:
    def body(args: NSABackwardArguments) -> None:
        problem = make_backward_problem(variant, BackwardPass("q", TILE_ROWS, step_keys), args.backward)
        _kernel(problem, make_pattern(problem, args.pattern, listed), step_keys)

    return prim_func(NSABackwardArguments, body)


@macro
def _kernel(problem: BackwardProblem, pattern: Pattern, step_keys: int) -> None:
    variant = problem.variant
    ctas = row_tiles(pattern).count * problem.k.heads
    with T.Kernel(ctas, threads=THREADS, name="nsa_backward_q", prelude=fp8.prelude()) as cta:
        wait_for_previous(variant.pdl)
        tile = tile_of_cta(pattern, cta)
        if tile.first_row < tile.queries.length:
            # Prologue: read Q, dO and the statistics into registers.
            fragments = [tile.fragment_of(tensor) for tensor in problem.resident]
            rows = [tile.index_in(problem.stats, half) for half in (0, 1)]
            stats = [{i: pin(problem.stats.vectors[row, i]) for i in (SHIFT, DELTA)} for row in rows]
            acc_dq = zeros(round_up(variant.head_dim, 16) // 2)

            # Mainloop.
            for_each_step(tile, step_keys, partial(_add_to_dq, problem, fragments, stats, acc_dq))

            # Epilogue.
            grad_q = problem.grads[QK]
            for half in (0, 1):
                if tile.has(half):
                    store_row(variant.dtype, grad_q, tile.index_in(grad_q, half), acc_dq, half, problem.scale)


@macro
def _add_to_dq(
    problem: BackwardProblem,
    fragments: list[Buffer],
    stats: list[dict[int, Expr]],
    acc_dq: Buffer,
    keys: KeyPart,
) -> None:
    dtype = problem.variant.dtype
    acc_s = T.alloc_local((keys.count // 2,), "float32")
    acc_dp = T.alloc_local((keys.count // 2,), "float32")
    ds = T.alloc_local((keys.count // 4,), "uint32")
    mma.gemm_nt(dtype, acc_s, fragments[QK], keys.k, keys.first)
    mma.gemm_nt(dtype, acc_dp, fragments[OV], keys.v, keys.first)
    hide_unseen(acc_s, keys.visible)
    for r in tuple(range(keys.count // 2)):
        of_row = stats[r // 2 % 2]
        acc_dp[r] = probability(acc_s[r], problem.scale, of_row[SHIFT]) * (acc_dp[r] - of_row[DELTA])
    mma.pack_fragment(dtype, ds, acc_dp)
    mma.gemm_nn_add(dtype, acc_dq, ds, keys.k, keys.first)
