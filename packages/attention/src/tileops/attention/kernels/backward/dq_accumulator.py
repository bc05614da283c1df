"""The float32 accumulator of dQ in `backward_fused`, and the kernels that clear it and convert it.

It has a slot for each block of queries of each sequence, and in that a part for each head and consumer warp.
A part is 16 rows by 64 columns in the order of the warp's registers, so that one bulk reduction adds it.
"""

from functools import partial
from typing import Any

from tileops.attention.kernels.backward.backward_wgmma import CONSUMER_WARPS
from tileops.attention.kernels.backward.base import BackwardArguments
from tileops.attention.kernels.call_spec import Inputs
from tileops.attention.kernels.common import fp8
from tileops.attention.kernels.common.arguments import VECTOR, batch_of
from tileops.attention.kernels.common.padding import fill_padding
from tileops.attention.kernels.common.problem import HeadTensor, Problem, head_vectors, make_problem
from tileops.attention.kernels.common.scheduler import SchedulerArguments, for_each_tile
from tileops.attention.kernels.common.sequences import SeqInfo
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.core import program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin
from tileops.tiles.arguments import prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.tile import SWIZZLE_ELEMENTS
from tileops.tiles.warp import WARP_SIZE, lane_id

WARP_FLOAT4S = 16 * SWIZZLE_ELEMENTS // 4
CONVERT_CTAS_PER_SM = 8
_THREADS = CONSUMER_WARPS * WARP_SIZE
_HEAD_FLOAT4S = CONSUMER_WARPS * WARP_FLOAT4S


def block_rows(head_dim: int) -> int:
    """Return the queries of a block, whose dQ is 64 by 64 for each of the two warpgroups."""
    return 64 if head_dim > SWIZZLE_ELEMENTS else 128


def count_float4s(inputs: Inputs) -> int:
    """On the host, return the accumulator's size."""
    tokens, heads, head_dim = inputs.q.shape[-3:]
    rows = block_rows(head_dim)
    batch = batch_of(inputs)
    slots = batch * ceil_div(tokens, rows) if inputs.q_offsets is None else tokens // rows + batch
    return slots * heads * _HEAD_FLOAT4S


def first_slot(problem: Problem, queries: SeqInfo) -> Expr:
    """Return the slot of a sequence's first block. In a packed batch, each may end in a partial block."""
    rows = block_rows(problem.variant.head_dim)
    if problem.variant.layout == "dense":
        return pin(queries.index * ceil_div(queries.length, rows))
    return pin(T.truncdiv(queries.start, rows) + queries.index)


def warp_start(problem: Problem, slot: Expr, head: Expr, warp: Expr) -> Expr:
    """Return the first float4 of a part."""
    flat_head = T.cast(slot, "int64") * T.cast(problem.q.heads, "int64") + T.cast(head, "int64")
    return flat_head * _HEAD_FLOAT4S + T.cast(warp * WARP_FLOAT4S, "int64")


@program(EXPLICIT_PASSES, by_address=True)
def clear_dq() -> Any:
    """A CTA clears one head of a slot."""

    @T.prim_func  # type: ignore[untyped-decorator]
    def main(accumulator: T.ptr, float4s: T.int64):  # type: ignore[no-untyped-def]
        target = vectors_at(accumulator, 4, "float32")
        with T.Kernel(T.cast(float4s // _HEAD_FLOAT4S, "int32"), threads=_THREADS, name="clear_dq") as cta:
            start = pin(T.cast(cta, "int64") * _HEAD_FLOAT4S + T.cast(T.get_thread_binding(), "int64"))
            wait_for_previous(True)
            for j in T.unroll(_HEAD_FLOAT4S // _THREADS):
                for i in T.vectorized(4):
                    target[start + j * _THREADS, i] = T.float32(0)

    return main


@program(EXPLICIT_PASSES, by_address=True)
def convert_dq(variant: AttentionVariant) -> Any:
    """In the place of the statistics it takes the accumulator."""

    def body(args: BackwardArguments) -> None:
        problem = make_problem(variant, args.inputs)
        grad_q = problem.contiguous(head_vectors(args.grad_q), problem.q, variant.head_dim)
        _convert_kernel(problem, args.scheduler, vectors_at(args.stats, 4, "float32"), grad_q)

    return prim_func(BackwardArguments, body)


@macro
def _convert_kernel(
    problem: Problem, scheduler: SchedulerArguments, accumulator: Buffer, grad_q: HeadTensor
) -> None:
    with T.Kernel(scheduler.ctas, threads=_THREADS, name="convert_dq", prelude=fp8.prelude()) as cta_index:
        wait_for_previous(True)
        visit = partial(_convert_block, problem, accumulator, grad_q)
        for_each_tile(problem, scheduler, cta_index, block_rows(problem.variant.head_dim), visit)
        if problem.variant.padded:
            thread = cta_index * _THREADS + T.get_thread_binding()
            fill_padding(problem, grad_q, 0, thread, scheduler.ctas * _THREADS)


@macro
def _convert_block(
    problem: Problem,
    accumulator: Buffer,
    grad_q: HeadTensor,
    queries: SeqInfo,
    keys: SeqInfo,
    head: Expr,
    first_row: Expr,
) -> None:
    """Scale and store a block. A lane reads what four neighbouring lanes held: a vector of two rows."""
    head_dim = problem.variant.head_dim
    rows = block_rows(head_dim)
    warp = T.get_thread_binding() // WARP_SIZE
    slot = first_slot(problem, queries) + T.truncdiv(first_row, rows)
    own_float4 = lane_id() % 8 * WARP_SIZE + lane_id() // 8 * 4
    start = pin(warp_start(problem, slot, head, warp) + T.cast(own_float4, "int64"))
    vector = pin(warp * 16 // rows * 8 + lane_id() % 8)
    sums = T.alloc_local((2, 4, 4), "float32")
    words = T.alloc_local((4,), "uint32")
    for j in T.unroll(2):
        for lane in T.unroll(4):
            for i in T.vectorized(4):
                sums[j, lane, i] = accumulator[start + 16 * j + lane, i]
    for j, half in ((0, 0), (0, 1), (1, 0), (1, 1)):
        row = pin(first_row + warp * 16 % rows + 8 * half + 4 * j + lane_id() // 8)
        for lane in (0, 1, 2, 3):
            pair = [sums[j, lane, 2 * half + i] * problem.scale for i in (0, 1)]
            words[lane] = mma.pack(problem.variant.dtype, *pair)
        if T.And(row < queries.length, vector < head_dim // VECTOR):
            target = pin(queries.index_in(grad_q, row, head) + T.cast(vector, "int64"))
            for i in T.vectorized(4):
                grad_q.vectors[target, i] = words[i]
