"""Filling the rings of keys and values from a cache of FP8 codes, by a whole warpgroup.

A thread copies its share of a tile's codes to a place of its own in shared memory, a step ahead. Once the
ring has a slot, it widens them into that as TMA would have left 16-bit values. Four threads take the 64 codes
of a strip, and a thread's rows all lie in one run of 16, so it looks up one page for each tile.

Keys become the dtype of the queries. Values always become float16, which takes the fewest instructions.
"""

from dataclasses import dataclass
from typing import Any

from tileops.attention.kernels import channels, coded, strips
from tileops.attention.kernels.channels import Channel
from tileops.attention.kernels.problem import VECTOR, Heads, Problem, Variant
from tileops.attention.kernels.sequences import Run, locate
from tileops.attention.kernels.strips import Strips, tile_bytes
from tileops.tiles import T, macro, pin

WARPS = 4
VALUE_DTYPE = "float16"
_THREADS = 32 * WARPS
_RUN = 16


def code_bytes(variant: Variant, rows: int) -> int:
    """Return the shared memory for the codes of one tile of keys and one of values."""
    return (tile_bytes(rows, variant.width) + tile_bytes(rows, variant.value_width)) // 2


@dataclass(frozen=True)
class Feed:
    """The way of keys or of values, in tiles of ``rows``: their codes wait at ``offset`` in the arena."""

    heads: Heads
    dtype: str
    channel: Channel
    arena: Any
    offset: int
    rows: int

    @property
    def together(self) -> int:
        """The threads that share a run."""
        return _THREADS * _RUN // self.rows

    @property
    def first_row(self) -> Any:
        return _thread() // self.together * _RUN + _thread() % self.together // 4

    def shares(self) -> tuple[tuple[Any, int, int], ...]:
        """Return, for each vector of this thread, where it waits, its row after the first, and its strip."""
        places = [
            (row, strip)
            for row in range(0, _RUN, self.together // 4)
            for strip in range(-(-self.heads.width // (4 * VECTOR)))
        ]
        return tuple((self.offset + (at * _THREADS + _thread()) * 16, *one) for at, one in enumerate(places))


def feeds_of(p: Problem, rings: tuple[Channel, Channel], arena: Any, offset: int, rows: int) -> list[Feed]:
    return [
        Feed(p.k, p.variant.dtype, rings[0], arena, offset, rows),
        Feed(p.v, VALUE_DTYPE, rings[1], arena, offset + rings[0].size // 2, rows),
    ]


def _thread() -> Any:
    return T.get_thread_binding() % _THREADS


@macro
def find(p: Problem, feed: Feed, run: Run, tile: Any) -> tuple[Any, Any, Any]:
    """Return the page and slot of this thread's first row of a tile, and how many rows are left from it."""
    row = pin(tile * feed.rows + feed.first_row)
    page, slot = locate(p, run, pin(T.max(T.min(row, run.length - 1), 0)))
    return page, slot, pin(run.length - row)


@macro
def fetch(feed: Feed, place: tuple[Any, Any, Any], head: Any) -> None:
    """Start to copy this thread's codes from a place that `find` gave, as one group. Zeros past the ends."""
    (page, slot, left), heads, own = place, feed.heads, _thread() % 4
    start = pin(heads.at(page, slot, head) + T.cast(own, "int64"))
    for byte, row, strip in feed.shares():
        inside = 4 * strip + 4 <= heads.width // VECTOR
        wanted = row < left if inside else T.And(row < left, 4 * strip + own < heads.width // VECTOR)
        strips.copy_vector(feed.arena, byte, heads, start + row * heads.strides[1] + 4 * strip, wanted)
    T.ptx_commit_group()


@macro
def fill(feed: Feed) -> None:
    """Widen the older of the two groups of codes in flight into the ring's next slot."""
    quads, shares = (
        T.view(feed.arena, (feed.arena.shape[0] // 16, 4), "uint32"),
        tuple(enumerate(feed.shares())),
    )
    codes, wide = T.alloc_local((4 * len(shares),), "uint32"), T.alloc_local((4,), "uint32")
    tile = Strips(feed.arena, pin(feed.channel.offset), feed.rows)
    T.ptx_wait_group(1)
    for at, (byte, _, _) in shares:
        for v in T.vectorized(4):
            codes[4 * at + v] = quads[byte // 16, v]
    channels.claim(feed.channel)
    for at, (_, after, strip) in shares:
        row = feed.first_row + after
        for half in (0, 1):
            for i in (0, 1, 2, 3):
                wide[i] = coded.widened(feed.dtype, codes[4 * at + 2 * half + i // 2], 0x10 + i % 2 * 0x22)
            quad = pin(tile.byte(row, 8 * strip + _thread() % 4 * 2 + half, row % 8) // 16)
            for v in T.vectorized(4):
                quads[quad, v] = wide[v]
    T.fence_proxy_async()
    T.sync_warp()
    if T.shuffle_elect(32):
        channels.expect(feed.channel, 0)
    channels.advance(feed.channel)
