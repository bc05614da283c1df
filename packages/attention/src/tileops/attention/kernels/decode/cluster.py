"""Paged decode of a few tokens on a few thousand keys, which is bound by latency, in one launch.

A cluster of eight CTAs takes one token and KV head, and each CTA an eighth of its keys; see `mma_attention`.
The query heads are dealt out to the CTAs. Each CTA pushes its partial result for a head into the shared
memory of the head's owner, whose mbarrier counts the bytes, and the owner merges the eight parts. So there is
no scratch memory, no second launch, and no cluster barrier after the previous kernel has ended.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from tileops.attention.kernels.call_spec import AttentionCall, AttentionFwdInterface, Inputs
from tileops.attention.kernels.common import fp8
from tileops.attention.kernels.common.arguments import VECTOR, ForwardArguments, forward_arguments
from tileops.attention.kernels.common.mma_attention import MmaConfig, QueryTile, attend, store_output
from tileops.attention.kernels.common.problem import ForwardProblem, make_forward_problem
from tileops.attention.kernels.common.sequences import SeqInfo, Window, sequence_at, window_of
from tileops.attention.kernels.common.variant import NOT_INVARIANT, AttentionKernel, AttentionVariant
from tileops.core import is_batch_invariant, program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.online_softmax import Normalizer, merge
from tileops.tiles.warp import lane_id

_CTAS = 8
_ROWS = 16
_PRELUDE = r"""
__device__ __forceinline__ unsigned in_cta(const void* mine, int rank) {
  unsigned theirs;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(smem_ptr_to_uint(mine)), "r"(rank));
  return theirs;
}
__device__ __forceinline__ void push(const void* target, const void* barrier, int rank,
                                     float a, float b, float c, float d) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
      :: "r"(in_cta(target, rank)), "f"(a), "f"(b), "f"(c), "f"(d), "r"(in_cta(barrier, rank)) : "memory");
}
// A load that passes L1 by, where a stale value would be found again after the previous kernel has ended.
__device__ __forceinline__ void touch(const void* address) {
  asm volatile("{ .reg .b16 unused; ld.volatile.global.b16 unused, [%0]; }" :: "l"(address));
}
"""


class ClusterDecodeKernel(AttentionKernel, AttentionFwdInterface):
    """The schedule for a small decode step."""

    supported_archs = (90,)
    preferred_over = ("split_kv",)

    def __init__(self, variant: AttentionVariant, config: MmaConfig, sm_count: int) -> None:
        super().__init__(variant, config, sm_count)
        self.kernel = cluster_decode(variant, config)

    @classmethod
    def refusal(cls, call: AttentionCall) -> str | None:
        if is_batch_invariant():
            return NOT_INVARIANT
        if call.empty or call.group > _ROWS:
            return f"needs a key, and at most {_ROWS} query heads for a KV head"
        if max(call.width, call.value_width) > 256 or call.fp8_cache:
            return "takes heads of up to 256, in 16 bits"
        return None if call.small_decode else "takes only a small decode step"

    @classmethod
    def candidates(cls, call: AttentionCall) -> Sequence[MmaConfig]:
        is_narrow = max(call.width, call.value_width) <= 128
        return [MmaConfig(1, 4, 1, 16, 3) if is_narrow else MmaConfig(1, 2, 2, 16, 3)]

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        forward = forward_arguments(inputs)
        self.kernel.on(inputs.q)(*flatten(forward))
        return forward.out, forward.lse


@program(EXPLICIT_PASSES, by_address=True)
def cluster_decode(variant: AttentionVariant, config: MmaConfig) -> Any:
    def body(args: ForwardArguments) -> None:
        _kernel(make_forward_problem(variant, args), config)

    return prim_func(ForwardArguments, body)


@dataclass(frozen=True)
class _Inbox:
    """The parts of the rows that a CTA owns, as float4s. A part is its O, then its normalizer."""

    float4s: Buffer
    first: int
    part_float4s: int
    barrier: Buffer

    def part_start(self, slot: Expr, rank: Expr) -> Expr:
        return self.first + (slot * _CTAS + rank) * self.part_float4s

    def send(self, rank: Expr, row: Expr, index: Expr, values: Sequence[Expr]) -> None:
        """Write one float4 of this CTA's part of a row to the row's owner."""
        target = T.access_ptr(self.float4s[self.part_start(row // _CTAS, rank) + index, 0], "r")
        barrier = T.access_ptr(self.barrier[0], "r")
        T.evaluate(T.call_extern("handle", "push", target, barrier, row % _CTAS, *values))


@macro
def _kernel(problem: ForwardProblem, config: MmaConfig) -> None:
    variant = problem.variant
    part_float4s = variant.value_dim // 4 + 1
    inbox_start = config.smem_bytes(variant) // 16
    float4s = inbox_start + _ROWS * part_float4s
    with T.Kernel(
        problem.k.heads * _CTAS,
        problem.q.tokens,
        threads=config.threads,
        cluster_dims=_CTAS,
        name="cluster_decode",
        prelude=fp8.prelude() + _PRELUDE,
    ) as (x, token):
        smem = T.alloc_shared((16 * float4s,), "uint8")
        barrier = T.alloc_barrier([1])
        inbox = _Inbox(T.view(smem, (float4s, 4), "float32"), inbox_start, part_float4s, barrier)
        rank = x % _CTAS
        kv_head = x // _CTAS
        first_head = pin(kv_head * problem.group)
        own_rows = pin((problem.group + (_CTAS - 1) - rank) // _CTAS)

        # Prologue, which overlaps the previous kernel.
        if T.get_thread_binding() == 0:
            T.mbarrier_arrive_expect_tx(barrier[0], own_rows * (_CTAS * part_float4s * 16))
        T.cluster_arrive_relaxed()
        _touch_indices(problem, token, first_head)
        T.cluster_wait()  # Wait until every CTA of the cluster has its barrier.
        wait_for_previous(True)

        # This CTA's keys.
        queries, keys = _sequence_of(problem, token)
        row = pin(token - queries.start)
        window = window_of(problem, queries.length, keys.length)
        first_block, blocks = _share(window, row, config, rank)
        tile = QueryTile(queries, keys, window, kv_head, row, 1, first_head, problem.group)
        # A token past the last offset has no keys, and no sink.
        own_blocks = pin(T.Select(row < queries.length, blocks, 0)) if variant.padded else blocks
        with_sinks = T.And(rank == 0, row < queries.length) if variant.padded else rank == 0
        attend(problem, config, smem, tile, first_block, own_blocks, with_sinks, partial(_send, inbox, rank))

        # Epilogue.
        T.mbarrier_wait_parity(barrier[0], 0)  # Wait for all parts of this CTA's rows.
        _merge_parts(problem, inbox, tile, rank, own_rows)


def _sequence_of(problem: ForwardProblem, token: Expr) -> tuple[SeqInfo, SeqInfo]:
    """Return the queries and keys of a token's sequence. Each lane looks at one sequence."""
    queries, keys = sequence_at(problem, pin(T.min(lane_id(), problem.batch - 1)))
    is_before = T.And(lane_id() < problem.batch - 1, queries.start + queries.length <= token)
    index = pin(T.cast(T.popcount(T.ballot(is_before)), "int32"))
    start, length, key_count = (
        pin(T.shfl_sync(one, index)) for one in (queries.start, queries.length, keys.length)
    )
    return SeqInfo(index, start, length), SeqInfo(index, 0, key_count, problem.pages)


def _share(window: Window, row: Expr, config: MmaConfig, rank: Expr) -> tuple[Expr, Expr]:
    """Return the first of a CTA's KV blocks, and their number."""
    first, blocks = window.blocks(row, row, config.block_keys)
    each = pin(ceil_div(blocks, _CTAS))
    return pin(first + rank * each), pin(T.max(T.min(blocks - rank * each, each), 0))


def _touch_indices(problem: ForwardProblem, token: Expr, first_head: Expr) -> None:
    """Bring to L2 what is read first. A ``prefetch`` to L1 of the same would cost 1.5 us on an H100."""
    row_of_table = T.cast(token, "int64") * problem.pages.stride
    places = [(problem.q_offsets, 0), (problem.k_offsets, 0), (problem.pages.entries, row_of_table)]
    if problem.variant.sinks_dtype is not None:
        places.append((problem.sinks, first_head))
    for buffer, index in places:
        T.evaluate(T.call_extern("handle", "touch", T.access_ptr(buffer[index, 0], "r")))


@macro
def _send(inbox: _Inbox, rank: Expr, row: Expr, vector: Expr, values: Buffer, normalizer: Normalizer) -> None:
    for half in (0, 1):
        inbox.send(rank, row, 2 * vector + half, [values[4 * half + i] for i in range(4)])
    if vector == 0:
        inbox.send(rank, row, inbox.part_float4s - 1, [normalizer.max, normalizer.sum] * 2)


@macro
def _merge_parts(problem: ForwardProblem, inbox: _Inbox, tile: QueryTile, rank: Expr, own_rows: Expr) -> None:
    """Merge and store the rows that this CTA owns. A thread takes one vector."""
    row_vectors = problem.variant.value_dim // VECTOR
    slot = pin(T.get_thread_binding() // row_vectors)
    vector = pin(T.get_thread_binding() % row_vectors)
    part = T.alloc_local((4,), "float32")
    values = T.alloc_local((VECTOR,), "float32")
    if slot < own_rows:
        starts = [inbox.part_start(slot, other) for other in range(_CTAS)]
        ends = [start + inbox.part_float4s - 1 for start in starts]
        normalizer, weights = merge(
            [Normalizer(pin(inbox.float4s[at, 0]), pin(inbox.float4s[at, 1])) for at in ends]
        )
        for i in T.unroll(VECTOR):
            values[i] = 0
        for start, weight in tuple(zip(starts, weights, strict=True)):
            for half in (0, 1):
                for i in T.vectorized(4):
                    part[i] = inbox.float4s[start + 2 * vector + half, i]
                for i in T.unroll(4):
                    values[4 * half + i] += part[i] * weight
        head = tile.first_head + slot * _CTAS + rank
        store_output(problem, tile.queries, (tile.first_token, head), vector, values, normalizer)
