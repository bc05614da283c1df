"""The mainloop of NSA's forward pass and of its pass for Q: a tile of queries walks the keys that it sees.

A CTA has 64 rows, which are a few neighbouring tokens with all heads of a KV head. It merges those tokens'
lists, so that a block that several of them name is loaded once. All threads stream the blocks through shared
memory by ``cp.async``, in steps of up to 64 keys. A warp skips a step that none of its 16 rows sees.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tileops.attention.kernels.common import cp_async
from tileops.attention.kernels.common.mma_attention import load_rows
from tileops.attention.kernels.common.problem import HeadTensor
from tileops.attention.kernels.common.sequences import PackedTiles, SeqInfo
from tileops.attention.kernels.nsa.pattern import (
    THREADS,
    TILE_ROWS,
    GroupRows,
    Pattern,
    pair_bytes,
    tile_pair,
)
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin, round_up
from tileops.tiles.maths import fast_divide, infinity
from tileops.tiles.ptxas import once_if
from tileops.tiles.reduce import warp_redux
from tileops.tiles.tile import SwizzledTile
from tileops.tiles.warp import WARP_SIZE, ballot, lane_id, popcount, rank_in, warp_id

_BUFFERED_KEYS = 128  # In all stages together.
_SPAN = 512  # The steps for which the lists are merged at a time.
_MASK_WORDS = TILE_ROWS // 32
_GEMM_KEYS = 32  # With more, the forward pass has not the registers for three CTAs an SM.


@dataclass(frozen=True)
class KeyPart:
    """``count`` rows of a step's K and V from ``first`` on. A thread's two rows see ``visible`` of them."""

    k: SwizzledTile
    v: SwizzledTile
    first: Expr
    count: int
    visible: list[Expr]


Visit = Callable[[KeyPart], None]


@dataclass(frozen=True)
class RowTile:
    """The rows of ``queries`` from ``first_row`` on. ``own`` has this thread's two, which repeat the last."""

    pattern: Pattern
    queries: GroupRows
    keys: SeqInfo
    kv_head: Expr
    first_row: Expr
    own: tuple[Expr, ...]

    def has(self, half: int) -> Expr:
        return _own_row(self.first_row, half) < self.queries.length

    def position(self, row: Expr) -> Expr:
        return fast_divide(T.min(row, self.queries.length - 1), self.queries.group)

    def index_in(self, tensor: HeadTensor, half: int) -> Expr:
        """Return the first vector of one of this thread's rows."""
        return self.queries.index_in(self.pattern.by_group(tensor), self.own[half], self.kv_head)

    def fragment_of(self, tensor: HeadTensor) -> Buffer:
        """Load the warp's rows as an A fragment."""
        fragment = T.alloc_local((round_up(tensor.dim, 16) // 4,), "uint32")
        load_rows(fragment, self.pattern.by_group(tensor), self.queries, self.own, (self.kv_head,) * 2, 0)
        return fragment


def _own_row(first_row: Expr, half: int) -> Expr:
    return first_row + warp_id() * 16 + lane_id() // 4 + 8 * half


def row_tiles(pattern: Pattern) -> PackedTiles:
    """Return the tiles of one KV head."""
    return pattern.tiles(pattern.problem.q_offsets, pattern.problem.q.tokens, pattern.problem.group)


def tile_of_cta(pattern: Pattern, cta: Expr) -> RowTile:
    """A KV head's tiles run together, to keep its keys in L2, and the last ones first, which see the most."""
    tiles = row_tiles(pattern)
    kv_head = pin(T.truncdiv(cta, tiles.count))
    tokens, first_row = tiles.find(pin((kv_head + 1) * tiles.count - 1 - cta))
    rows = pin(tokens.length * pattern.problem.group)
    queries = GroupRows(tokens.index, tokens.start, rows, group=pattern.args.group)
    own = tuple(pin(T.min(_own_row(first_row, half), rows - 1)) for half in (0, 1))
    return RowTile(
        pattern, queries, pattern.other_side(pattern.problem.k_offsets, tokens), kv_head, first_row, own
    )


@macro
def hide_unseen(scores: Buffer, visible: list[Expr]) -> None:
    """Set each row's scores to -inf from its ``visible`` columns on."""
    for _ in once_if(T.any_sync(T.min(visible[0], visible[1]) < 2 * scores.shape[0]) != 0):
        own = [pin(count - lane_id() % 4 * 2) for count in visible]
        for r in tuple(range(int(scores.shape[0]))):
            scores[r] = T.Select(own[r // 2 % 2] > mma.column_of(r), scores[r], -infinity())


@dataclass(frozen=True)
class _Walk:
    """The steps of a tile, each of ``step_keys`` keys.

    Attributes:
        first_position: That of the tile's first token.
        masks: With lists, for each step of a span, a bit for each of the tile's tokens that lists its block.
        steps: With lists, the steps of the span whose mask is not empty; and at the end their number.
    """

    tile: RowTile
    step_keys: int
    smem: Buffer
    first_position: Expr
    masks: Buffer
    steps: Buffer

    @property
    def stages(self) -> int:
        return _BUFFERED_KEYS // self.step_keys

    def stage(self, iteration: Expr) -> list[SwizzledTile]:
        variant = self.tile.pattern.problem.variant
        start = pin((iteration & (self.stages - 1)) * pair_bytes(variant, self.step_keys))
        return tile_pair(variant, self.smem, start, self.step_keys)

    def step(self, iteration: Expr) -> Expr:
        return pin(self.steps[iteration]) if self.tile.pattern.listed else iteration

    def visible(self, step: Expr, first_key: Expr, token: Expr, limit: Expr) -> Expr:
        """Return how many keys of a step one of the tile's tokens sees, or a number that is not positive."""
        if not self.tile.pattern.listed:
            return pin(limit - first_key)
        is_listed = (self.masks[step * _MASK_WORDS + (token >> 5)] >> (token & 31)) & 1
        return pin(T.Select(is_listed != 0, limit - first_key, 0))


@macro
def for_each_step(tile: RowTile, step_keys: int, visit: Visit) -> None:
    """Have each warp ``visit`` the keys that its rows see, in their order."""
    pattern = tile.pattern
    smem = T.alloc_shared((pair_bytes(pattern.problem.variant, _BUFFERED_KEYS),), "uint8")
    last_position = tile.position(tile.first_row + TILE_ROWS - 1)
    all_steps = pin(ceil_div(pattern.limit(last_position, tile.keys), step_keys))
    if pattern.listed:
        masks = T.alloc_shared((_SPAN * _MASK_WORDS,), "int32", scope="shared")
        steps = T.alloc_shared((_SPAN + 1,), "int32", scope="shared")
        walk = _Walk(tile, step_keys, smem, tile.position(tile.first_row), masks, steps)
        for span in T.unroll(ceil_div(all_steps, _SPAN), unroll_factor=1):
            _merge_lists(walk, last_position, span * _SPAN, pin(T.min(all_steps - span * _SPAN, _SPAN)))
            _mainloop(walk, span * _SPAN, pin(steps[_SPAN]), visit)
            T.sync_threads()  # Wait until all warps have left this span's masks and stages.
    else:
        _mainloop(_Walk(tile, step_keys, smem, 0, None, None), 0, all_steps, visit)


@macro
def _merge_lists(walk: _Walk, last_position: Expr, first_step: Expr, count: Expr) -> None:
    """Fill in the masks and the steps of a span of ``count``."""
    tile = walk.tile
    args = tile.pattern.args
    thread = T.get_thread_binding()
    found = T.alloc_local((1,), "int32")
    for i in T.unroll(_SPAN * _MASK_WORDS // THREADS):
        walk.masks[i * THREADS + thread] = 0
    T.sync_threads()  # Wait for empty masks.

    # A thread takes an entry at a time. An OR gives the same bits in any order.
    block_steps = pin(T.truncdiv(args.block_size.value, walk.step_keys))
    blocks = pin(ceil_div(first_step + count, block_steps))
    entries = (last_position + 1 - walk.first_position) * args.list_length
    for iteration in T.unroll(ceil_div(entries - thread, THREADS), unroll_factor=1):
        token = pin(T.truncdiv(iteration * THREADS + thread, args.list_length))
        number = pin(iteration * THREADS + thread - token * args.list_length)
        block = tile.pattern.entry(tile.queries.start + walk.first_position + token, tile.kv_head, number)
        start = pin(T.min(T.max(block, -1), blocks) * block_steps - first_step)
        for i in T.unroll(T.min(start + block_steps, count) - T.max(start, 0), unroll_factor=1):
            word = pin((T.max(start, 0) + i) * _MASK_WORDS + (token >> 5))
            T.call_extern("int32", "atomicOr", T.access_ptr(walk.masks[word], "rw", 1), 1 << (token & 31))
    T.sync_threads()  # Wait for all masks.

    # One warp lists the steps that have a token.
    for _ in once_if(warp_id() == 0):
        found[0] = 0
        for iteration in T.unroll(ceil_div(count, WARP_SIZE), unroll_factor=1):
            step = iteration * WARP_SIZE + lane_id()
            tokens = pin(walk.masks[step * _MASK_WORDS] | walk.masks[step * _MASK_WORDS + 1])
            votes = ballot(tokens != 0)
            if tokens != 0:
                walk.steps[found[0] + rank_in(votes)] = step
            found[0] += popcount(votes)
        if thread == 0:
            walk.steps[_SPAN] = found[0]
    T.sync_threads()  # Wait for that list.


@macro
def _mainloop(walk: _Walk, first_step: Expr, iterations: Expr, visit: Visit) -> None:
    tile = walk.tile
    count = min(walk.step_keys, _GEMM_KEYS)
    positions = [tile.position(row) for row in tile.own]
    rows = [
        (pin(position - walk.first_position), tile.pattern.limit(position, tile.keys))
        for position in positions
    ]
    for ahead in T.unroll(walk.stages - 1, unroll_factor=1):
        _load_step(walk, first_step, iterations, ahead)
    for iteration in T.unroll(iterations, unroll_factor=1):
        T.ptx_wait_group(walk.stages - 2)  # Wait for this thread's copies of this step.
        T.sync_threads()  # Wait for all the others' too, and until they have left the previous stage.
        _load_step(walk, first_step, iterations, iteration + walk.stages - 1)
        step = walk.step(iteration)
        visible = [walk.visible(step, (first_step + step) * walk.step_keys, *row) for row in rows]
        most = warp_redux(T.min(T.max(visible[0], visible[1]), walk.step_keys), "max")
        k, v = walk.stage(iteration)
        for part in T.unroll(ceil_div(T.max(most, 0), count), unroll_factor=1):
            visit(KeyPart(k, v, part * count, count, [one - part * count for one in visible]))


@macro
def _load_step(walk: _Walk, first_step: Expr, iterations: Expr, iteration: Expr) -> None:
    """Commit a group of copies even past the last step, so that the mainloop's wait counts the same."""
    problem = walk.tile.pattern.problem
    for _ in once_if(iteration < iterations):
        tiles = list(zip(walk.stage(iteration), (problem.k, problem.v), strict=True))
        first_key = pin((first_step + walk.step(iteration)) * walk.step_keys)
        cp_async.load_tiles(tiles, walk.tile.keys, first_key, walk.tile.kv_head, THREADS)
    T.ptx_commit_group()
