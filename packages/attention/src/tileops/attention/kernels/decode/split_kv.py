"""The decode kernel: split-KV attention for sequences of few queries, balanced in the manner of stream-K.

The query heads of one KV head are packed into the rows of a tile, so each key is read once. The KV blocks of
all tiles of all sequences form one line, which is cut into splits of equal cost. A split has a CTA for each
KV head, and those read the same tokens at the same time. The cuts are worked out on the device, so one CUDA
graph serves any lengths. A tile that is cut leaves partial results in scratch memory, for `combine`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

from tileops.attention.kernels.call_spec import MAX_NARROW_HEAD
from tileops.attention.kernels.common import fp8, padding
from tileops.attention.kernels.common.arguments import ForwardArguments
from tileops.attention.kernels.common.mma_attention import MmaConfig, QueryTile, attend, store_output
from tileops.attention.kernels.common.problem import ForwardProblem, make_forward_problem
from tileops.attention.kernels.common.sequences import SeqInfo, Window, sequence_at, window_of
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.attention.kernels.decode.combine import Cut, Partials
from tileops.attention.kernels.decode.combine_wide import WidePartials
from tileops.core import program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.online_softmax import Normalizer
from tileops.tiles.reduce import warp_prefix_sum
from tileops.tiles.warp import lane_id

TILE_OVERHEAD = 2
"""What a tile's prologue and epilogue cost, where a KV block costs 1. On the line it precedes the blocks."""


@dataclass(frozen=True)
class SplitConfig:
    """A CTA's shape, and how many share an SM.

    Attributes:
        min_split_cost: No split costs less.
        max_uncut_cost: No tile that costs this much or less is cut.
    """

    mma: MmaConfig
    ctas_per_sm: int
    min_split_cost: ClassVar[int] = TILE_OVERHEAD + 2
    max_uncut_cost: ClassVar[int] = 0

    def partial_dtype(self, variant: AttentionVariant) -> str:
        """Return the type in which the parts of a cut tile leave their O."""
        return "float32"


class SplitArguments(NamedTuple):
    """The launch arguments of `split_kv`.

    Attributes:
        scratch: For the partial results; None if no tile is cut.
        max_queries: Sequences with more queries are left to the prefill kernel.
        dense_split_cost: The cost of each split of a dense batch. For other layouts the kernel works it out.
    """

    forward: ForwardArguments
    scratch: Pointer
    ctas: Int32
    max_queries: Int32
    dense_split_cost: Int32


@program(EXPLICIT_PASSES, by_address=True)
def split_kv(variant: AttentionVariant, config: SplitConfig) -> Any:
    def body(args: SplitArguments) -> None:
        scratch = vectors_at(args.scratch, 4, "float32")
        _kernel(make_forward_problem(variant, args.forward), scratch, args, config)

    return prim_func(SplitArguments, body)


@dataclass(frozen=True)
class _SequenceWork:
    """A sequence as ``tiles`` tiles of queries, which each go over the same KV blocks."""

    queries: SeqInfo
    keys: SeqInfo
    window: Window
    first_block: Expr
    blocks: Expr
    tiles: Expr

    @property
    def tile_cost(self) -> Expr:
        return T.cast(self.blocks + TILE_OVERHEAD, "int64")

    @property
    def cost(self) -> Expr:
        return self.tile_cost * T.cast(self.tiles, "int64")


def _sequence_work(
    problem: ForwardProblem, config: MmaConfig, max_queries: Expr, tile_tokens: Expr, index: Expr
) -> _SequenceWork:
    """Return the work of a sequence, which has no tiles if it is too long or lies past the batch."""
    queries, keys = sequence_at(problem, pin(T.min(index, problem.batch - 1)))
    window = window_of(problem, queries.length, keys.length)
    is_served = T.And(index < problem.batch, queries.length <= max_queries)
    tiles = pin(T.Select(is_served, ceil_div(queries.length, tile_tokens), 0))
    first_block, blocks = window.blocks(0, queries.length - 1, config.block_keys)
    return _SequenceWork(queries, keys, window, first_block, blocks, tiles)


@macro
def _kernel(problem: ForwardProblem, scratch: Buffer, args: SplitArguments, config: SplitConfig) -> None:
    prelude = fp8.prelude(problem.variant.fp8_cache)
    with T.Kernel(args.ctas, threads=config.mma.threads, name="split_kv", prelude=prelude) as cta_index:
        T.annotate_min_blocks_per_sm(config.ctas_per_sm)
        smem = T.alloc_shared((config.mma.smem_bytes(problem.variant),), "uint8")
        split = find_split(problem, scratch, args, config, cta_index)
        for_each_part(split, partial(_attend, split, smem))
        clear_padding(split)


@dataclass(frozen=True)
class Split:
    """A CTA's stretch of the line, and its heads.

    Attributes:
        seq_index, seq_begin: The sequence that the CTA has come to, and where that begins on the line.
    """

    problem: ForwardProblem
    config: SplitConfig
    partials: Partials
    cta_index: Expr
    work_of: Callable[[Expr], _SequenceWork]
    tile_tokens: Expr
    kv_head: Expr
    first_head: Expr
    heads: Expr
    begin: Expr
    cost: Expr
    seq_index: Buffer
    seq_begin: Buffer


@dataclass(frozen=True)
class TilePart:
    """A split's KV blocks of one tile. Unless that ``is_whole``, the result goes to a ``slot`` of scratch."""

    tile: QueryTile
    first_block: Expr
    blocks: Expr
    is_first: Expr
    is_whole: Expr
    slot: Expr


@macro
def find_split(
    problem: ForwardProblem, scratch: Buffer, args: SplitArguments, config: SplitConfig, cta_index: Expr
) -> Split:
    """The prologue of a CTA, which also waits for the stream's previous kernel."""
    tile_rows = config.mma.tile_rows

    # Find this CTA's split and heads. A group of more heads than a tile has rows takes several CTAs.
    ctas_per_kv_head = pin(ceil_div(problem.group, tile_rows))
    tile_tokens = pin(T.max(T.truncdiv(tile_rows, problem.group), 1))
    ctas_per_split = pin(problem.k.heads * ctas_per_kv_head)
    split = pin(T.truncdiv(cta_index, ctas_per_split))
    in_split = cta_index - split * ctas_per_split
    kv_head = pin(T.truncdiv(in_split, ctas_per_kv_head))
    in_group = pin((in_split - kv_head * ctas_per_kv_head) * tile_rows)
    first_head = pin(kv_head * problem.group + in_group)
    heads = pin(T.min(problem.group - in_group, tile_rows))
    partials = Partials(scratch, problem.variant.value_dim, tile_rows, args.ctas, ctas_per_split)
    if problem.variant.value_dim > MAX_NARROW_HEAD:
        partials = WidePartials(**vars(partials), dtype=config.partial_dtype(problem.variant))
    work_of = partial(_sequence_work, problem, config.mma, args.max_queries, tile_tokens)
    wait_for_previous(problem.variant.pdl)

    # Find the sequence in which the split begins.
    seq_index = T.alloc_local((1,), "int32")
    seq_begin = T.alloc_local((1,), "int64")
    splits = pin(T.truncdiv(args.ctas, ctas_per_split))
    if problem.variant.layout == "dense":
        split_cost = T.cast(args.dense_split_cost, "int64")
        _seek_dense(pin(work_of(0).cost), split_cost * T.cast(split, "int64"), seq_index, seq_begin)
    else:
        split_cost = _split_cost(problem, work_of, splits, config.min_split_cost)
        _seek(problem, work_of, split_cost * T.cast(split, "int64"), seq_index, seq_begin)
    split_begin = pin(split_cost * T.cast(split, "int64"))
    partials.record_whole(cta_index)
    return Split(
        *(problem, config, partials, cta_index, work_of, tile_tokens, kv_head, first_head, heads),
        *(split_begin, split_cost, seq_index, seq_begin),
    )


@macro
def for_each_part(split: Split, process: Callable[[TilePart], None]) -> None:
    """Have a thread ``process`` the part of each tile that overlaps the split."""
    seq_index = split.seq_index
    seq_begin = split.seq_begin
    split_end = split.begin + split.cost
    while T.And(seq_begin[0] < split_end, seq_index[0] < split.problem.batch):
        work = split.work_of(seq_index[0])
        overrun = _overrun(split.config, work)
        passed = T.max(split.begin - seq_begin[0], 0) + overrun
        first_tile = pin(T.cast(T.truncdiv(passed, work.tile_cost), "int32"))
        end_tile = T.min(ceil_div(split_end - seq_begin[0], work.tile_cost), T.cast(work.tiles, "int64"))
        for i in T.unroll(pin(T.cast(end_tile, "int32") - first_tile), unroll_factor=1):
            token = pin((first_tile + i) * split.tile_tokens)
            tokens = pin(T.min(work.queries.length - token, split.tile_tokens))
            place = split.kv_head, token, tokens, split.first_head, split.heads
            tile = QueryTile(work.queries, work.keys, work.window, *place)
            before = pin(split.begin - seq_begin[0] - T.cast(first_tile + i, "int64") * work.tile_cost)
            process(_part_of(split, tile, work, before, split.cost + overrun))
        seq_begin[0] += work.cost
        seq_index[0] += 1


def clear_padding(split: Split) -> None:
    """Have all threads of the grid give zeros to the tokens past the last offset."""
    if split.problem.variant.padded:
        threads = split.config.mma.threads
        thread = split.cta_index * threads + T.get_thread_binding()
        padding.clear_output(split.problem, thread, split.partials.ctas * threads)


def _overrun(config: SplitConfig, work: _SequenceWork) -> Expr:
    """Return how far a split may go past its end. A tile too short to cut belongs to the one it begins in."""
    if not config.max_uncut_cost:
        return 0
    return pin(T.Select(work.tile_cost <= config.max_uncut_cost, work.tile_cost - 1, T.int64(0)))


@macro
def _split_cost(
    problem: ForwardProblem, work_of: Callable[[Expr], _SequenceWork], splits: Expr, least: int
) -> Expr:
    """Return an equal share of the whole batch's cost, which each warp adds up for itself."""
    of_lane = T.alloc_local((1,), "int64")
    of_lane[0] = 0
    for i in T.unroll(ceil_div(problem.batch, 32), unroll_factor=4):
        of_lane[0] += work_of(i * 32 + lane_id()).cost
    through_lane = warp_prefix_sum(of_lane[0])
    return pin(T.max(ceil_div(T.shfl_sync(through_lane, 31), T.cast(splits, "int64")), least))


@macro
def _seek_dense(seq_cost: Expr, position: Expr, seq_index: Buffer, seq_begin: Buffer) -> None:
    """`_seek`, where all sequences cost the same."""
    seq_index[0] = T.cast(T.truncdiv(position, seq_cost), "int32")
    seq_begin[0] = T.cast(seq_index[0], "int64") * seq_cost


@macro
def _seek(
    problem: ForwardProblem,
    work_of: Callable[[Expr], _SequenceWork],
    position: Expr,
    seq_index: Buffer,
    seq_begin: Buffer,
) -> None:
    """Find the sequence that holds a ``position`` on the line. A warp tests 32 sequences at a time."""
    seq_index[0] = 0
    seq_begin[0] = 0
    passed = T.alloc_local((1,), "int32")
    passed[0] = 32
    while T.And(passed[0] == 32, seq_index[0] < problem.batch):
        seq_end = pin(seq_begin[0] + warp_prefix_sum(work_of(seq_index[0] + lane_id()).cost))
        passed[0] = T.cast(T.popcount(T.ballot(seq_end <= position)), "int32")
        last_end = pin(T.shfl_sync(seq_end, T.max(passed[0] - 1, 0)))
        seq_begin[0] = T.Select(passed[0] > 0, last_end, seq_begin[0])
        seq_index[0] += passed[0]


@macro
def _part_of(split: Split, tile: QueryTile, work: _SequenceWork, before: Expr, split_cost: Expr) -> TilePart:
    """Return this split's share of a tile. ``before`` is how much of the tile's cost precedes the split."""
    begin, end = (
        pin(T.cast(T.min(T.max(position, TILE_OVERHEAD), work.tile_cost), "int32"))
        for position in (before, before + split_cost)
    )
    is_first = pin(before <= 0)
    is_whole = pin(T.And(is_first, before + split_cost >= work.tile_cost))
    first_row = partial(_first_row, split.problem, tile)
    cut = Cut(before, work.tile_cost, split_cost, is_first, is_whole, first_row, tile.tokens, tile.heads)
    split.partials.record_part(split.cta_index, cut)
    slot = pin(split.partials.slot(split.cta_index, is_first))
    first_block = pin(work.first_block + begin - TILE_OVERHEAD)
    return TilePart(tile, first_block, pin(end - begin), is_first, is_whole, slot)


def _first_row(problem: ForwardProblem, tile: QueryTile) -> Expr:
    return T.cast(tile.queries.index_in(problem.lse, tile.first_token, tile.first_head), "int32")


def _attend(split: Split, smem: Buffer, part: TilePart) -> None:
    blocks = part.first_block, part.blocks
    emit = partial(_emit, split, part)
    attend(split.problem, split.config.mma, smem, part.tile, *blocks, with_sinks=part.is_first, emit=emit)


@macro
def _emit(
    split: Split, part: TilePart, row: Expr, vector: Expr, values: Buffer, normalizer: Normalizer
) -> None:
    tile = part.tile
    if part.is_whole:
        store_output(split.problem, tile.queries, tile.token_and_head(row), vector, values, normalizer)
    else:
        split.partials.write_vector(part.slot, row, vector, values, normalizer)
