"""The lightning indexer over a paged cache, with the mainloop of `indexer`.

A tile has a few of one sequence's packed queries, or in decode just one. The host knows only the width of the
block table, so it gives each tile a number of CTAs, and those share evenly both the blocks that have keys and
the -inf after them. A CTA looks up all its pages before the mainloop, which then never waits for the table.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.attention.kernels.call_spec import PagedIndexerCall, PagedIndexerFwdInterface
from tileops.attention.kernels.common import fp8
from tileops.attention.kernels.common.arguments import strides_of
from tileops.attention.kernels.common.sequences import PackedTiles
from tileops.attention.kernels.sparse import indexer
from tileops.attention.kernels.sparse.indexer import BLOCK_KEYS, THREADS, IndexerArguments, IndexerTile
from tileops.core import Kernel, program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Int64, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.reduce import warp_redux
from tileops.tiles.warp import lane_id

_MIN_ROWS = 16
_MIN_SHARE = 4  # Fewer blocks do not repay a CTA's load of Q.


class PagingArguments(NamedTuple):
    """``splits`` is the CTAs of a tile. The strides of the scales are in elements."""

    table: Pointer
    lengths: Pointer
    q_offsets: Pointer
    has_q_offsets: Int32
    table_width: Int32
    pages: Int32
    page_size: Int32
    scale_page_stride: Int64
    scale_slot_stride: Int64
    splits: Int32


class PagedIndexerArguments(NamedTuple):
    """In ``scores``, ``queries`` counts the whole batch's, and ``keys`` is what the table has room for."""

    scores: IndexerArguments
    paging: PagingArguments


class PagedIndexerKernel(Kernel, PagedIndexerFwdInterface):
    """One program for a number of heads, a height of the tile, and the keys that a TMA load can take."""

    supported_archs = (90,)
    replayable = True

    def __init__(self, group: int, rows: int, page_rows: int, sm_count: int) -> None:
        self.kernel = paged_lightning_indexer(group, rows, page_rows)
        self._tile_tokens = rows // group
        self._sm_count = sm_count

    @classmethod
    def rows_for(cls, call: PagedIndexerCall) -> int:
        return max(call.group, _MIN_ROWS) if call.decode else indexer.MAX_ROWS

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        k_scale: Tensor,
        weights: Tensor,
        table: Tensor,
        lengths: Tensor,
        ends: Tensor,
        q_offsets: Tensor | None,
    ) -> Tensor:
        batch, width = table.shape
        pages, page_size = k_scale.shape
        out = q.new_empty(q.shape[0], width * page_size, dtype=torch.float32)
        blocks = ceil_div(width * page_size, BLOCK_KEYS)
        chunk = indexer.chunk_blocks(ceil_div(q.shape[0], self._tile_tokens) * blocks, self._sm_count)
        scores = IndexerArguments(
            q=q,
            k=k if pages else out,  # TMA takes no empty tensor, even one that is never read.
            k_strides=strides_of(k),
            k_scale=k_scale,
            has_k_scale=1,
            weights=weights,
            starts=None,
            ends=ends,
            out=out,
            batch=batch,
            queries=q.shape[0],
            keys=width * page_size,
            groups=1,
            chunk=chunk * BLOCK_KEYS,
        )
        paging = PagingArguments(
            table=table,
            lengths=lengths,
            q_offsets=q_offsets,
            has_q_offsets=int(q_offsets is not None),
            table_width=width,
            pages=max(pages, 1),
            page_size=page_size,
            scale_page_stride=k_scale.stride(0),
            scale_slot_stride=k_scale.stride(1),
            splits=ceil_div(blocks, chunk),
        )
        self.kernel.on(out)(*flatten(PagedIndexerArguments(scores, paging)))
        return out


@program(EXPLICIT_PASSES, by_address=True)
def paged_lightning_indexer(group: int, rows: int, page_rows: int) -> Any:
    def body(args: PagedIndexerArguments) -> None:
        names = ("table", "lengths", "q_offsets")
        paging = args.paging._replace(**{n: vectors_at(getattr(args.paging, n), 1, "int32") for n in names})
        scores = indexer.with_buffers(args.scores)._replace(groups=1)
        _kernel(PagedIndexerArguments(scores, paging), group, rows, page_rows)

    return prim_func(PagedIndexerArguments, body)


@dataclass(frozen=True)
class _PagedTile(IndexerTile):
    """Tokens of a packed batch from ``first_token`` on, up to the end of their sequence, ``args.queries``.

    Attributes:
        length: The keys of that sequence.
        places: In shared memory, the page and first slot of each ``page_rows`` keys from ``first_key[0]``.
    """

    paging: PagingArguments
    length: Expr
    page_rows: int
    places: Buffer
    first_key: Buffer

    def query(self, token: Expr) -> Expr:
        return T.cast(T.min(self.first_token + T.min(token, self.tokens - 1), self.args.queries - 1), "int64")

    def start(self, token: Expr) -> Expr:
        return 0

    def end(self, token: Expr) -> Expr:
        return T.min(super().end(token), self.length)

    def scale_index(self, key: Expr) -> Expr:
        page, first_slot = self._place(key)
        slot = T.cast(first_slot + (key & (self.page_rows - 1)), "int64")
        return T.cast(page, "int64") * self.paging.scale_page_stride + slot * self.paging.scale_slot_stride

    def scale(self, index: Expr) -> Expr:
        return self.args.k_scale[index, 0]

    def tma_loads(self, first_key: Expr) -> tuple[list[Expr], list[list[Expr]]]:
        corners = [[*self._place(first_key + row), 0] for row in range(0, BLOCK_KEYS, self.page_rows)]
        return [self.paging.pages, self.paging.page_size, 1], corners

    def _place(self, key: Expr) -> tuple[Expr, Expr]:
        part = pin((key - self.first_key[0]) >> (self.page_rows.bit_length() - 1))
        return pin(self.places[part, 0]), pin(self.places[part, 1])


@macro
def _kernel(arguments: PagedIndexerArguments, group: int, rows: int, page_rows: int) -> None:
    args = arguments.scores
    paging = arguments.paging
    tiles = PackedTiles(paging.q_offsets, args.batch, args.queries, rows // group, paging.has_q_offsets)
    ctas = tiles.count * paging.splits
    with T.Kernel(ctas, threads=THREADS, name="paged_lightning_indexer", prelude=fp8.prelude(True)) as cta:
        T.annotate_min_blocks_per_sm(indexer.CTAS_PER_SM)
        smem, k_pipeline = indexer.allocate(rows)
        places = T.alloc_shared(
            (indexer.MAX_CHUNK_BLOCKS * BLOCK_KEYS // page_rows, 2), "int32", scope="shared"
        )
        first_key = T.alloc_local((1,), "int32")

        # Neighbouring CTAs have nearly the same keys, if they are of one sequence.
        split = pin(T.truncdiv(cta, tiles.count))
        wait_for_previous(True)
        queries, first_row = tiles.find(pin(cta - split * tiles.count))
        if first_row < queries.length:
            length = pin(T.if_then_else(queries.index < args.batch, paging.lengths[queries.index, 0], 0))
            of_sequence = args._replace(queries=pin(queries.start + queries.length))
            dense = (rows, group, queries.index, 0, pin(queries.start + first_row))
            tile = _PagedTile(of_sequence, *dense, paging, length, page_rows, places, first_key)

            # This CTA's share of the blocks in which some token has a key.
            seen = pin(T.min(T.max(warp_redux(tile.end(lane_id()), "max"), 0), args.keys))
            all_blocks = pin(ceil_div(seen, BLOCK_KEYS))
            share = pin(T.max(ceil_div(all_blocks, paging.splits), _MIN_SHARE))
            blocks = pin(T.min(all_blocks - split * share, share))
            first_key[0] = split * share * BLOCK_KEYS
            if blocks > 0:
                _look_up_pages(tile, blocks, seen)
                T.sync_threads()  # Wait for all pages.
                indexer.score_blocks(tile, smem, k_pipeline, first_key[0], blocks)

            # Its share of the rest.
            rest = pin(T.min(all_blocks * BLOCK_KEYS, args.keys))
            span = pin(ceil_div(args.keys - rest, paging.splits * THREADS) * THREADS)
            start = pin(T.min(rest + split * span, args.keys))
            indexer.fill(tile, start, pin(T.min(start + span, args.keys)))


@macro
def _look_up_pages(tile: _PagedTile, blocks: Expr, seen: Expr) -> None:
    """Parts of the last block that lie past the ``seen`` keys repeat the last part that has one."""
    paging = tile.paging
    thread = T.get_thread_binding()
    parts = blocks * (BLOCK_KEYS // tile.page_rows)
    row = T.cast(tile.sequence, "int64") * T.cast(paging.table_width, "int64")
    for iteration in T.unroll(ceil_div(parts - thread, THREADS), unroll_factor=1):
        part = iteration * THREADS + thread
        key = pin(T.min(tile.first_key[0] + part * tile.page_rows, (seen - 1) & -tile.page_rows))
        column = pin(T.truncdiv(key, paging.page_size))
        tile.places[part, 0] = paging.table[row + T.cast(column, "int64"), 0]
        tile.places[part, 1] = key - column * paging.page_size
