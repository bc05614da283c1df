"""NSA's pass for K and V: a CTA keeps 64 keys in shared memory, and gathers the queries that see them.

It goes over its sequence's tokens in rounds. A round first searches their lists for the tile's blocks, and
then streams the rows of the tokens that it found, 32 at a time, through two stages by ``cp.async``. They come
in order, so equal inputs give equal bits, and the transposed lists take no memory.

Where there are few keys, as compressed ones are, several CTAs take turns at the rounds. Their partial
gradients lie as those of `group_splits` do.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

from tileops.attention.kernels.backward import softmax_grad
from tileops.attention.kernels.backward.base import (
    OV,
    QK,
    BackwardArguments,
    BackwardPass,
    BackwardProblem,
    make_backward_problem,
)
from tileops.attention.kernels.backward.preprocess import SHIFT, STATS_BYTES
from tileops.attention.kernels.call_spec import Inputs
from tileops.attention.kernels.common import cp_async, fp8
from tileops.attention.kernels.common.accumulators import store_row, zeros
from tileops.attention.kernels.common.sequences import SeqInfo
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.attention.kernels.nsa.pattern import (
    THREADS,
    TILE_ROWS,
    GroupRows,
    Pattern,
    PatternArguments,
    make_pattern,
    pair_bytes,
    tile_pair,
)
from tileops.core import program
from tileops.core.symbolic import at_launch
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin, round_up
from tileops.tiles.arguments import Int32, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import fast_divide, infinity
from tileops.tiles.online_softmax import probability
from tileops.tiles.ptxas import once_if
from tileops.tiles.reduce import warp_prefix_sum
from tileops.tiles.tile import SwizzledTile
from tileops.tiles.warp import WARP_SIZE, ballot, lane_id, popcount, rank_in, warp_id

_WARPS = THREADS // WARP_SIZE
_COLUMNS = WARP_SIZE  # The rows of queries in a step.
_ROUND_TOKENS = 512
_THREAD_TOKENS = _ROUND_TOKENS // THREADS
_LIST_LANES = 16  # They read one token's list together.
_LOADS = 8  # Of a thread, in flight during the search.
_CTAS_PER_SM = 8  # Four waves, since a causal mask makes the tiles unequal.
_MAX_SCRATCH_BYTES = 16 * 2**20


class NSABackwardArguments(NamedTuple):
    """The launch arguments of both passes. ``splits`` is the CTAs of a tile of keys."""

    backward: BackwardArguments
    pattern: PatternArguments
    splits: Int32


def count_splits(inputs: Inputs, sm_count: int) -> int:
    """Return the CTAs of a tile of keys, from what the host knows of the lengths."""
    keys, kv_heads, width = inputs.k.shape
    key_bytes = kv_heads * (width + inputs.value_width) * inputs.k.itemsize
    splits: int = at_launch(_splits, inputs.q.shape[0], keys, kv_heads, key_bytes, sm_count)
    return splits


def _splits(queries: int, keys: int, kv_heads: int, key_bytes: int, sm_count: int) -> int:
    if keys == 0:
        return 1
    to_fill = ceil_div(_CTAS_PER_SM * sm_count, ceil_div(keys, TILE_ROWS) * kv_heads)
    return max(min(to_fill, _MAX_SCRATCH_BYTES // (keys * key_bytes), ceil_div(queries, _ROUND_TOKENS)), 1)


@program(EXPLICIT_PASSES, by_address=True)
def nsa_backward_kv(variant: AttentionVariant, listed: bool) -> Any:
    def body(args: NSABackwardArguments) -> None:
        config = BackwardPass("kv", TILE_ROWS, _COLUMNS)
        split = make_backward_problem(variant, config, args.backward, args.splits)
        problem = replace(split, group=args.backward.inputs.group)  # It is the tokens that are split.
        _kernel(problem, make_pattern(problem, args.pattern, listed))

    return prim_func(NSABackwardArguments, body)


@dataclass(frozen=True)
class _KeyTile:
    """The ``keys`` from ``first_key`` on.

    Attributes:
        warps: For each token of a round, a bit for each warp whose keys it lists.
        found: The tokens that see the tile: each one's number in the round, above its bits of ``warps``.
        counts: How many of those each 32 tokens have.
    """

    problem: BackwardProblem
    pattern: Pattern
    keys: SeqInfo
    queries: SeqInfo
    kv_head: Expr
    first_key: Expr
    smem: Buffer
    warps: Buffer
    found: Buffer
    counts: Buffer

    @property
    def warp_key(self) -> Expr:
        return self.first_key + warp_id() * 16

    @property
    def first_position(self) -> Expr:
        """That of the first token which may see one of the keys."""
        if self.pattern.listed:
            return T.max(self.first_key - self.problem.window_right, 0)
        end = T.cast(self.first_key + 1, "int64") * T.cast(self.pattern.args.block_size.value, "int64")
        return T.cast(T.min(end - 1, T.cast(self.queries.length, "int64")), "int32")

    def stage(self, step: Expr) -> tuple[list[SwizzledTile], Expr]:
        """Return a step's Q and dO, and the offset of its statistics."""
        variant = self.problem.variant
        start = pin(pair_bytes(variant, TILE_ROWS) + (step & 1) * _stage_bytes(variant))
        return tile_pair(variant, self.smem, start, _COLUMNS), start + pair_bytes(variant, _COLUMNS)


def _stage_bytes(variant: AttentionVariant) -> int:
    return pair_bytes(variant, _COLUMNS) + _COLUMNS * STATS_BYTES


@dataclass(frozen=True, kw_only=True)
class _FoundRows(GroupRows):
    """The rows of the tokens that were ``found`` in the round from position ``first`` on."""

    found: Buffer
    first: Expr

    def position(self, number: Expr) -> Expr:
        return self.first + (self.found[number] >> _WARPS)


@macro
def _kernel(problem: BackwardProblem, pattern: Pattern) -> None:
    variant = problem.variant
    tiles = pattern.tiles(problem.k_offsets, problem.k.tokens)
    with T.Kernel(
        tiles.count * problem.key_heads, threads=THREADS, name="nsa_backward_kv", prelude=fp8.prelude()
    ) as cta:
        smem = T.alloc_shared((pair_bytes(variant, TILE_ROWS) + 2 * _stage_bytes(variant),), "uint8")
        warps = T.alloc_shared((_ROUND_TOKENS,), "int32", scope="shared")
        found = T.alloc_shared((_ROUND_TOKENS,), "int32", scope="shared")
        counts = T.alloc_shared((_ROUND_TOKENS // WARP_SIZE,), "int32", scope="shared")

        # The first keys have the most queries, so they start first.
        tile_index = pin(T.truncdiv(cta, problem.key_heads))
        head = pin(cta - tile_index * problem.key_heads)
        kv_head = pin(T.truncdiv(head, problem.splits))
        wait_for_previous(variant.pdl)
        keys, first_key = tiles.find(tile_index)
        queries = pattern.other_side(problem.q_offsets, keys)
        tile = _KeyTile(problem, pattern, keys, queries, kv_head, first_key, smem, warps, found, counts)
        if first_key < keys.length:
            # Prologue: start to load K and V.
            resident = tile_pair(variant, smem, 0, TILE_ROWS)
            cp_async.load_tiles(
                list(zip(resident, problem.resident, strict=True)), keys, first_key, kv_head, THREADS
            )
            T.ptx_commit_group()
            acc = [zeros(round_up(tensor.dim, 16) // 2) for tensor in problem.resident]

            # Mainloop.
            start = pin(tile.first_position + (head - kv_head * problem.splits) * _ROUND_TOKENS)
            stride = problem.splits * _ROUND_TOKENS
            for iteration in T.unroll(ceil_div(T.max(queries.length - start, 0), stride), unroll_factor=1):
                _stream(tile, _find_tokens(tile, pin(start + iteration * stride)), resident, acc)
            T.ptx_wait_group(0)  # If no token was found, nothing has waited for K and V.

            # Epilogue.
            for half, which in ((0, QK), (0, OV), (1, QK), (1, OV)):
                key = tile.warp_key + lane_id() // 4 + 8 * half
                factor = problem.scale if which == QK else T.float32(1)
                if key < keys.length:
                    at = keys.index_in(problem.grads[which], key, head)
                    store_row(variant.dtype, problem.grads[which], at, acc[which], half, factor)


@macro
def _find_tokens(tile: _KeyTile, first: Expr) -> _FoundRows:
    """Return the rows of the round's tokens that see the tile."""
    thread = T.get_thread_binding()
    tokens = pin(T.min(tile.queries.length - first, _ROUND_TOKENS))
    for j in T.unroll(_THREAD_TOKENS):
        is_seen = T.And(not tile.pattern.listed, j * THREADS + thread < tokens)
        tile.warps[j * THREADS + thread] = T.Select(is_seen, 2**_WARPS - 1, 0)
    if tile.pattern.listed:
        T.sync_threads()  # Wait for empty bits.
        _search_lists(tile, first, tokens)
        T.sync_threads()  # Wait for all bits.

    # Compact them, in order.
    bits = [pin(tile.warps[j * THREADS + thread]) for j in range(_THREAD_TOKENS)]
    votes = [ballot(one != 0) for one in bits]
    for j in tuple(range(_THREAD_TOKENS)):
        if lane_id() == 0:
            tile.counts[j * _WARPS + warp_id()] = popcount(votes[j])
    T.sync_threads()  # Wait for all counts, and until all warps have left the previous round.
    through = pin(warp_prefix_sum(pin(tile.counts[lane_id() % tile.counts.shape[0]])))
    for j in tuple(range(_THREAD_TOKENS)):
        rank = pin(T.shfl_sync(through, j * _WARPS + warp_id()) - popcount(votes[j]) + rank_in(votes[j]))
        if bits[j] != 0:
            tile.found[rank] = (j * THREADS + thread) << _WARPS | bits[j]
    rows = pin(T.shfl_sync(through, tile.counts.shape[0] - 1) * tile.problem.group)
    T.sync_threads()  # Wait for all tokens.
    return _FoundRows(
        0, tile.queries.start, rows, group=tile.pattern.args.group, found=tile.found, first=first
    )


@macro
def _search_lists(tile: _KeyTile, first: Expr, tokens: Expr) -> None:
    """Set the bits of a round's tokens. Threads past the last token or entry repeat it, to no effect."""
    args = tile.pattern.args
    thread = T.get_thread_binding()
    at_once = THREADS // _LIST_LANES
    own_blocks = [fast_divide(tile.first_key + 16 * warp, args.block_size) for warp in range(_WARPS)]
    for part in T.unroll(ceil_div(args.list_length, _LIST_LANES), unroll_factor=1):
        number = pin(T.min(part * _LIST_LANES + thread % _LIST_LANES, args.list_length - 1))
        for batch in T.unroll(ceil_div(tokens, _LOADS * at_once), unroll_factor=1):
            own = [
                pin(T.min((batch * _LOADS + i) * at_once + thread // _LIST_LANES, tokens - 1))
                for i in range(_LOADS)
            ]
            blocks = [
                tile.pattern.entry(tile.queries.start + first + token, tile.kv_head, number) for token in own
            ]
            for token, block in tuple(zip(own, blocks, strict=True)):
                if T.And(own_blocks[0] <= block, block <= own_blocks[-1]):
                    bits = reduce(
                        T.bitwise_or, [T.Select(block == one, 1 << w, 0) for w, one in enumerate(own_blocks)]
                    )
                    T.call_extern("int32", "atomicOr", T.access_ptr(tile.warps[token], "rw", 1), bits)


@macro
def _stream(tile: _KeyTile, rows: _FoundRows, resident: list[SwizzledTile], acc: list[Buffer]) -> None:
    """Add the gradients from a round's rows."""
    steps = pin(ceil_div(rows.length, _COLUMNS))
    _load_step(tile, rows, 0)
    for step in T.unroll(steps, unroll_factor=1):
        T.ptx_wait_group(0)  # Wait for this thread's copies of this step.
        T.sync_threads()  # Wait for all the others' too, and until they have left the other stage.
        _load_step(tile, rows, step + 1)

        # Each lane finds how many of the warp's keys one of the step's rows sees.
        row = step * _COLUMNS + lane_id()
        number = fast_divide(T.min(row, rows.length - 1), rows.group)
        is_listed = T.And(row < rows.length, (tile.found[number] >> warp_id()) & 1 != 0)
        limit = tile.pattern.limit(rows.position(number), tile.keys)
        visible = pin(T.Select(is_listed, limit - tile.warp_key, 0))
        for _ in once_if(T.any_sync(visible > 0) != 0):
            _add_step(tile, step, visible, resident, acc)


@macro
def _load_step(tile: _KeyTile, rows: _FoundRows, step: Expr) -> None:
    thread = T.get_thread_binding()
    for _ in once_if(step * _COLUMNS < rows.length):
        tiles, stats_offset = tile.stage(step)
        q, grad_out, stats = map(tile.pattern.by_group, (*tile.problem.streamed, tile.problem.stats))
        cp_async.load_tiles(
            [(tiles[QK], q), (tiles[OV], grad_out)], rows, step * _COLUMNS, tile.kv_head, THREADS
        )
        if thread < _COLUMNS:
            row = step * _COLUMNS + thread
            source = rows.index_in(stats, T.min(row, rows.length - 1), tile.kv_head)
            cp_async.load_vector(
                tile.smem, stats_offset + thread * STATS_BYTES, stats, source, row < rows.length
            )
    T.ptx_commit_group()


@macro
def _add_step(
    tile: _KeyTile, step: Expr, visible: Expr, resident: list[SwizzledTile], acc: list[Buffer]
) -> None:
    """The rows of S and dP are keys here, and their columns queries."""
    problem = tile.problem
    dtype = problem.variant.dtype
    streamed, stats_offset = tile.stage(step)
    stats = softmax_grad.stats_of_columns(tile.smem, stats_offset)
    acc_s = T.alloc_local((_COLUMNS // 2,), "float32")
    acc_dp = T.alloc_local((_COLUMNS // 2,), "float32")
    p_or_ds = T.alloc_local((_COLUMNS // 4,), "uint32")
    for which, scores in ((QK, acc_s), (OV, acc_dp)):
        fragment = T.alloc_local((acc[which].shape[0] // 2,), "uint32")
        mma.load_fragment(fragment, resident[which], warp_id() * 16)
        mma.gemm_nt(dtype, scores, fragment, streamed[which], 0)
    for _ in once_if(T.any_sync(visible < 16) != 0):
        for r in T.unroll(_COLUMNS // 2):
            of_column = pin(T.shfl_sync(visible, lane_id() % 4 * 2 + mma.column_of(r)))
            acc_s[r] = T.Select(lane_id() // 4 + 8 * (r // 2 % 2) < of_column, acc_s[r], -infinity())
    for r in T.unroll(_COLUMNS // 2):
        acc_s[r] = probability(acc_s[r], problem.scale, stats(r, SHIFT))
    mma.pack_fragment(dtype, p_or_ds, acc_s)
    mma.gemm_nn_add(dtype, acc[OV], p_or_ds, streamed[OV], 0)
    softmax_grad.compute_ds(problem, p_or_ds, acc_s, acc_dp, stats)
    mma.gemm_nn_add(dtype, acc[QK], p_or_ds, streamed[QK], 0)
