"""NSA's forward pass, over listed blocks or compressed keys, with ``mma.sync``.

`query_tile` has the mainloop. A warp keeps its 16 rows of Q and of O in registers, with an online softmax.
"""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tileops.attention.kernels.call_spec import Blocks, Inputs, NSAFwdInterface
from tileops.attention.kernels.common import fp8
from tileops.attention.kernels.common.accumulators import store_row, zeros
from tileops.attention.kernels.common.arguments import ForwardArguments, forward_arguments
from tileops.attention.kernels.common.problem import ForwardProblem, make_forward_problem
from tileops.attention.kernels.common.row_softmax import RowSoftmax
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.attention.kernels.nsa.pattern import (
    THREADS,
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
from tileops.tiles import Buffer, T, macro, mma, round_up
from tileops.tiles.arguments import flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.online_softmax import OnlineSoftmax, make_softmax
from tileops.tiles.warp import lane_id


class NSAForwardArguments(NamedTuple):
    forward: ForwardArguments
    pattern: PatternArguments


class NSAForwardKernel(NSAKernel, NSAFwdInterface):
    """One program for a dtype, a pair of head sizes, and the keys of a step."""

    def __init__(self, variant: AttentionVariant, listed: bool, step_keys: int) -> None:
        self.kernel = nsa_forward(variant, listed, step_keys)

    def forward(self, inputs: Inputs, blocks: Blocks) -> tuple[Tensor, Tensor]:
        forward = forward_arguments(inputs)
        pattern = PatternArguments.of(blocks, forward.inputs.group)
        self.kernel.on(inputs.q)(*flatten(NSAForwardArguments(forward, pattern)))
        return forward.out, forward.lse


@program(EXPLICIT_PASSES, by_address=True)
def nsa_forward(variant: AttentionVariant, listed: bool, step_keys: int) -> Any:
    def body(args: NSAForwardArguments) -> None:
        problem = make_forward_problem(variant, args.forward)
        _kernel(problem, make_pattern(problem, args.pattern, listed), step_keys)

    return prim_func(NSAForwardArguments, body)


@macro
def _kernel(problem: ForwardProblem, pattern: Pattern, step_keys: int) -> None:
    variant = problem.variant
    ctas = row_tiles(pattern).count * problem.k.heads
    with T.Kernel(ctas, threads=THREADS, name="nsa_forward", prelude=fp8.prelude()) as cta:
        T.annotate_min_blocks_per_sm(3 if variant.head_dim <= 128 else 2)
        wait_for_previous(variant.pdl)
        tile = tile_of_cta(pattern, cta)
        if tile.first_row < tile.queries.length:
            # Prologue.
            q = tile.fragment_of(problem.q)
            acc_o = zeros(round_up(variant.value_dim, 16) // 2)
            state = make_softmax(problem.scale)
            softmax = RowSoftmax(**vars(state)) if variant.batch_invariant else state

            # Mainloop.
            for_each_step(tile, step_keys, partial(_attend, variant.dtype, q, softmax, acc_o))

            # Epilogue.
            for half in (0, 1):
                normalizer, inverse = softmax.finalize(half)
                if tile.has(half):
                    store_row(
                        variant.dtype, problem.out, tile.index_in(problem.out, half), acc_o, half, inverse
                    )
                    if lane_id() % 4 == 0:
                        problem.lse.vectors[tile.index_in(problem.lse, half), 0] = normalizer.lse


@macro
def _attend(dtype: str, q: Buffer, softmax: OnlineSoftmax, acc_o: Buffer, keys: KeyPart) -> None:
    acc_s = T.alloc_local((keys.count // 2,), "float32")
    p = T.alloc_local((keys.count // 4,), "uint32")
    mma.gemm_nt(dtype, acc_s, q, keys.k, keys.first)
    hide_unseen(acc_s, keys.visible)
    softmax.update(acc_s)
    softmax.rescale(acc_o)
    mma.pack_fragment(dtype, p, acc_s)
    mma.gemm_nn_add(dtype, acc_o, p, keys.v, keys.first)
