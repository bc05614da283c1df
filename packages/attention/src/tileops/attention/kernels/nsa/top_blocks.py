"""NSA's choice of blocks: those whose compressed keys have the most probability in a KV head's group.

A CTA takes 64 tokens, and 64 compressed keys at a time. It streams the tokens' heads past those by
``cp.async``, so that a thread adds up the group's probabilities in its own registers. The sums then pass
through shared memory to one thread for each token, which keeps the best so far in a sorted list in registers.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.attention.kernels.call_spec import Blocks, Inputs, NSATopKFwdInterface
from tileops.attention.kernels.common import cp_async, fp8
from tileops.attention.kernels.common.accumulators import zeros
from tileops.attention.kernels.common.arguments import VECTOR, InputArguments, input_arguments
from tileops.attention.kernels.common.problem import HeadTensor, make_problem
from tileops.attention.kernels.common.sequences import SeqInfo
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.attention.kernels.nsa.pattern import (
    THREADS,
    TILE_ROWS,
    NSAKernel,
    Pattern,
    PatternArguments,
    make_pattern,
)
from tileops.core import program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin, round_up, wgmma
from tileops.tiles.arguments import Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import fast_divide
from tileops.tiles.online_softmax import LOG2E, probability
from tileops.tiles.ptxas import once_if
from tileops.tiles.tile import SwizzledTile, tile_bytes
from tileops.tiles.warp import lane_id, warp_id

_KEYS = 64
_PITCH = _KEYS + 1  # Of the sums in shared memory, so that the tokens' threads read different banks.
# A block's priority is the bits of its sum, which is not negative, or one of these.
_EMPTY = -1
_NAN = 0x7F800001
_ALWAYS = 2**31 - 1
_NO_BLOCK = 2**30  # An empty place of a list has a number from this one on, and so comes last.


class TopBlocksArguments(NamedTuple):
    inputs: InputArguments
    pattern: PatternArguments
    lse: Pointer
    out: Pointer


class TopBlocksKernel(NSAKernel, NSATopKFwdInterface):
    """One program for a dtype, a head size and a length of the lists."""

    def __init__(self, variant: AttentionVariant, top_k: int) -> None:
        self.kernel = nsa_top_blocks(variant, top_k)
        self._top_k = top_k

    def forward(self, inputs: Inputs, blocks: Blocks, lse: Tensor) -> Tensor:
        out = lse.new_empty(lse.shape[0], inputs.k.shape[1], self._top_k, dtype=torch.int32)
        given = input_arguments(inputs)
        self.kernel.on(out)(
            *flatten(TopBlocksArguments(given, PatternArguments.of(blocks, given.group), lse, out))
        )
        return out


@program(EXPLICIT_PASSES, by_address=True)
def nsa_top_blocks(variant: AttentionVariant, top_k: int) -> Any:
    def body(args: TopBlocksArguments) -> None:
        problem = make_problem(variant, args.inputs)
        lse = problem.contiguous(vectors_at(args.lse, 1, "float32"), problem.q, VECTOR)
        _kernel(make_pattern(problem, args.pattern, False), lse, vectors_at(args.out, top_k, "int32"))

    return prim_func(TopBlocksArguments, body)


@dataclass(frozen=True)
class _TokenTile:
    """The ``queries`` from position ``first`` on. ``smem`` has a tile of K, and two stages of Q."""

    pattern: Pattern
    queries: SeqInfo
    keys: SeqInfo
    kv_head: Expr
    first: Expr
    smem: Buffer

    def buffer(self, number: Expr) -> SwizzledTile:
        return SwizzledTile(self.smem, number * tile_bytes(TILE_ROWS, self.pattern.problem.q.dim), TILE_ROWS)

    def own_block(self, position: Expr) -> Expr:
        """Return the block that holds a token, or the last token. Padding has -1."""
        block = fast_divide(T.min(position, self.queries.length - 1), self.pattern.args.block_size)
        return pin(T.Select(self.queries.index < self.pattern.problem.batch, block, -1))

    def head(self, in_group: Expr) -> Expr:
        return self.kv_head * self.pattern.problem.group + in_group

    def load_q(self, in_group: Expr) -> None:
        tiles = [(self.buffer(1 + (in_group & 1)), self.pattern.problem.q)]
        cp_async.load_tiles(tiles, self.queries, self.first, self.head(in_group), THREADS)


@macro
def _kernel(pattern: Pattern, lse: HeadTensor, out: Buffer) -> None:
    problem = pattern.problem
    top_k = int(out.shape[1])
    tiles = pattern.tiles(problem.q_offsets, problem.q.tokens)
    with T.Kernel(
        tiles.count * problem.k.heads, threads=THREADS, name="nsa_top_blocks", prelude=fp8.prelude()
    ) as cta:
        thread = T.get_thread_binding()
        smem = T.alloc_shared((3 * tile_bytes(TILE_ROWS, problem.q.dim),), "uint8")
        sums = T.alloc_shared((TILE_ROWS * _PITCH,), "float32", scope="shared")
        priorities = T.alloc_local((top_k,), "int32")
        best = T.alloc_local((top_k,), "int32")

        # The last tokens have the most blocks, so they start first.
        from_last = pin(T.truncdiv(cta, problem.k.heads))
        kv_head = pin(cta - from_last * problem.k.heads)
        wait_for_previous(problem.variant.pdl)
        queries, first = tiles.find(pin(tiles.count - 1 - from_last))
        tile = _TokenTile(
            pattern, queries, pattern.other_side(problem.k_offsets, queries), kv_head, first, smem
        )
        if first < queries.length:
            # Prologue.
            has_token = pin(thread < T.min(queries.length - first, TILE_ROWS))
            own_block = tile.own_block(first + thread)
            limit = pattern.limit(first + thread, tile.keys)
            for i in T.unroll(top_k):
                priorities[i] = _EMPTY
                best[i] = _NO_BLOCK + i

            # Mainloop.
            for step in T.unroll(ceil_div(tile.own_block(first + TILE_ROWS - 1) + 1, _KEYS), unroll_factor=1):
                for _ in once_if(step * _KEYS < tile.keys.length):
                    _sum_probabilities(tile, lse, step * _KEYS, sums)
                candidates = T.Select(has_token, T.min(own_block + 1 - step * _KEYS, _KEYS), 0)
                for column in T.unroll(candidates, unroll_factor=1):
                    block = step * _KEYS + column
                    bits = T.min(T.reinterpret(sums[thread * _PITCH + column], "int32") & (2**31 - 1), _NAN)
                    is_forced = T.Or(block == 0, block >= own_block - 1)
                    _insert(
                        priorities,
                        best,
                        pin(T.Select(is_forced, _ALWAYS, T.Select(block < limit, bits, 0))),
                        block,
                    )

            # Epilogue: each block goes to its rank in ascending order.
            row = pin(T.cast((queries.start + first + thread) * problem.k.heads + kv_head, "int64"))
            for _ in once_if(has_token):
                for i in T.unroll(top_k):
                    rank = pin(sum([T.cast(best[j] < best[i], "int32") for j in range(top_k)]))
                    out[row, rank] = T.Select(best[i] < _NO_BLOCK, best[i], -1)


@macro
def _sum_probabilities(tile: _TokenTile, lse: HeadTensor, first_key: Expr, sums: Buffer) -> None:
    """Write the group's sum for each of the tile's tokens and 64 keys, seen by the token or not."""
    problem = tile.pattern.problem
    q = T.alloc_local((round_up(problem.q.dim, 16) // 4,), "uint32")
    acc_s = T.alloc_local((_KEYS // 2,), "float32")
    totals = zeros(_KEYS // 2)
    own = tile.first + warp_id() * 16 + lane_id() // 4
    rows = [
        tile.queries.index_in(lse, T.min(own + 8 * half, tile.queries.length - 1), tile.head(0))
        for half in (0, 1)
    ]
    cp_async.load_tiles([(tile.buffer(0), problem.k)], tile.keys, first_key, tile.kv_head, THREADS)
    tile.load_q(0)
    T.ptx_commit_group()
    for head in T.unroll(problem.group, unroll_factor=1):
        shifts = [pin(lse.vectors[row + T.cast(head, "int64"), 0] * LOG2E) for row in rows]
        T.ptx_wait_group(0)  # Wait for this thread's copies of this head.
        T.sync_threads()  # Wait for all the others' too, and for the last readers of a stage and the sums.
        for _ in once_if(head + 1 < problem.group):
            tile.load_q(head + 1)
        T.ptx_commit_group()
        mma.load_fragment(q, tile.buffer(1 + (head & 1)), warp_id() * 16)
        mma.gemm_nt(problem.variant.dtype, acc_s, q, tile.buffer(0), 0)
        for r in tuple(range(_KEYS // 2)):
            totals[r] += probability(acc_s[r], problem.scale, shifts[r // 2 % 2])
    for r in T.unroll(_KEYS // 2):
        token, column = wgmma.accumulator_coords(r, warp_id())
        sums[token * _PITCH + column] = totals[r]
    T.sync_threads()  # Wait for all sums, and until all warps have left K and Q.


@macro
def _insert(priorities: Buffer, best: Buffer, priority: Expr, block: Expr) -> None:
    """Put a block into a descending list, after those of equal priority, and drop the last."""
    last = int(best.shape[0]) - 1
    for _ in once_if(priority > priorities[last]):
        for i in tuple(range(last, -1, -1)):
            for kept, new in ((best, block), (priorities, priority)):
                moved = T.Select(priority > priorities[i - 1], kept[i - 1], new) if i else new
                kept[i] = T.Select(priority > priorities[i], moved, kept[i])
