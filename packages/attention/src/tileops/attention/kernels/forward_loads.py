"""What fills the rings of the Hopper forward pass. An empty tile comes first, and another last."""

from functools import partial
from typing import Any

from tileops.attention.kernels import boxes, channels, widening
from tileops.attention.kernels.channels import Item
from tileops.attention.kernels.forward_block import Block, first_rows
from tileops.attention.kernels.scores import once_if
from tileops.attention.kernels.sequences import Run, band_of, walk
from tileops.tiles import T, macro, pin


@macro
def load_all(b: Block, block: Any, role: Any) -> None:
    """Have one thread load the queries, the keys or the values by TMA, for a ``role`` of 0, 1 or 2."""
    if role == 0:
        b.post(-1, channels.NOTHING)
    if role == 2:
        channels.expect(b.values, 0)
        channels.advance(b.values)
    walk(b.p, block, b.config.rows, False, partial(_load_tile, b, role))
    if role == 0:
        _end_queries(b)
    if role == 1:
        channels.claim(b.keys)
        channels.expect(b.keys, 0)


@macro
def widen_all(b: Block, block: Any, warp: Any) -> None:
    """Have a warpgroup widen keys and values from a cache of codes, and one of its threads load queries."""
    if T.shuffle_elect(32):
        if warp == 0:
            b.post(-1, channels.NOTHING)
        channels.expect(b.values, 0)
    channels.advance(b.values)
    walk(b.p, block, b.config.rows, False, partial(_widen_tile, b, warp))
    if T.shuffle_elect(32):
        channels.claim(b.keys)
        channels.expect(b.keys, 0)
        if warp == 0:
            _end_queries(b)


@macro
def _end_queries(b: Block) -> None:
    channels.claim(b.queries)
    b.post(b.queries.passed[0], channels.NOTHING)
    channels.expect(b.queries, 0)


def _item_of(b: Block, queries: Run, keys: Run, head: Any, place: Any) -> Item:
    config, band = b.config, band_of(b.p, queries.length, keys.length)
    end = pin(place + first_rows(config, queries.length))
    row = pin(T.max(end - config.rows, 0))
    first, seen = band.tiles(row, T.min(end, queries.length) - 1, config.keys)
    return Item(
        queries.index, queries.start, queries.length, keys.length, head, row, first, pin(T.max(seen, 1))
    )


@macro
def _load_queries(b: Block, item: Item) -> None:
    corners = boxes.corners_of(b.p, item.run, item.head, item.row, b.config.rows)
    channels.claim(b.queries)
    b.post(b.queries.passed[0], item)
    channels.expect(b.queries, b.queries.size)
    boxes.load(b.p, b.p.q, corners, b.config.rows, (b.arena, b.queries.offset, b.queries))


@macro
def _widen_tile(b: Block, warp: Any, queries: Run, run: Run, head: Any, place: Any) -> None:
    """Keys go one tile ahead of values, as they are used. Past the last tile, a fetch has no rows."""
    p, config, item = b.p, b.config, _item_of(b, queries, run, head, place)
    offset = config.notes(p.variant) - widening.code_bytes(p.variant, config.keys)
    keys, values = widening.feeds_of(p, (b.keys, b.values), b.arena, offset, config.keys)
    kv_head = pin(T.truncdiv(head, p.group))
    widening.fetch(keys, widening.find(p, keys, run, item.first), kv_head)
    T.ptx_commit_group()
    for step in T.unroll(item.steps + 1, unroll_factor=1):
        here, ahead = (widening.find(p, keys, run, item.first + step + i) for i in (0, 1))
        for _ in once_if(step < item.steps):
            widening.fill(keys)
        widening.fetch(keys, (*ahead[:2], T.Select(step + 1 < item.steps, ahead[2], 0)), kv_head)
        if step > 0:
            widening.fill(values)
        elif warp == 0 and T.shuffle_elect(32):
            _load_queries(b, item)
        widening.fetch(values, (*here[:2], T.Select(step < item.steps, here[2], 0)), kv_head)
    channels.advance(b.queries)
    T.ptx_wait_group(0)


@macro
def _load_tile(b: Block, role: Any, queries: Run, keys: Run, head: Any, place: Any) -> None:
    p, config, item = b.p, b.config, _item_of(b, queries, keys, head, place)
    first, steps, kv_head = item.first, item.steps, pin(T.truncdiv(head, p.group))
    if role == 0:
        _load_queries(b, item)
        channels.advance(b.queries)
    for own, channel, heads in ((1, b.keys, p.k), (2, b.values, p.v)):
        if role == own:
            for step in T.unroll(steps, unroll_factor=1):
                corners = boxes.corners_of(
                    p, keys, kv_head, pin((first + step) * config.keys), config.keys, config.piece
                )
                channels.claim(channel)
                channels.expect(channel, channel.size)
                boxes.load(p, heads, corners, config.keys, (b.arena, channel.offset, channel))
                channels.advance(channel)
