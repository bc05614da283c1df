"""Tiles of heads between global and shared memory by TMA, which stops at the end of each sequence.

TMA zeroes what a load finds past the end of an axis, and drops such a store. To end an axis where a packed
sequence or a page does, the tokens get an axis of ``_END`` and are addressed from its end. A second axis adds
the sequence's place, and a third, whose stride wraps around 64 bits, takes ``_END`` tokens off again.
"""

from itertools import product
from typing import Any

from tileops.attention.kernels.problem import Heads, Problem
from tileops.attention.kernels.scores import lane
from tileops.attention.kernels.sequences import Run, locate
from tileops.attention.kernels.strips import pack
from tileops.tiles import T, macro, pin, tma, wgmma
from tileops.tiles.tile import ROW_BYTES, STRIP, address

_END = 2**30
MAX_PLACES = 2**31 - 2**16
STAGING = 16 * ROW_BYTES
"""The bytes through which a warp stores one strip."""


def _descriptor(p: Problem, heads: Heads, rows: int) -> Any:
    outer, token, head = (16 * stride for stride in heads.strides)
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    if p.variant.layout == "dense":
        shape, strides = (p.batch, heads.heads, heads.tokens), (outer, head, token)
    else:
        shape, strides = (
            (MAX_PLACES, MAX_PLACES, heads.heads, _END),
            (T.int64(2**34) - token, token, head, token),
        )
    box = (*(1,) * (len(shape) - 1), rows, heads.box_columns)
    return tma.tensor_map(heads.vectors.data, p.variant.dtype, (*shape, heads.width), (*strides, 2), box)


def _pointer(arena: Any, offset: Any) -> Any:
    return T.access_ptr(arena[offset], "r")  # Any other pointer would bring a fence with it.


def _corner(p: Problem, run: Run, head: Any, row: Any) -> tuple[Any, ...]:
    if p.variant.layout == "dense":
        return run.index, head, row
    return _END, run.start + run.length, head, _END - run.length + row


def corners_of(p: Problem, run: Run, head: Any, row: Any, rows: int, piece: int = 0) -> list[tuple[Any, ...]]:
    """Return where the boxes of ``rows`` rows begin. A paged run has one for each ``piece`` of a page."""
    if run.paged:
        return [_paged_corner(p, run, head, row + at, piece) for at in range(0, rows, piece)]
    return [_corner(p, run, head, row)]


def load(p: Problem, heads: Heads, corners: list[tuple[Any, ...]], rows: int, target: Any) -> None:
    """Start loading a tile. ``target`` is the arena, the tile's offset, and the channel of its slot."""
    (arena, offset, channel), piece = target, rows // len(corners)
    for (at, corner), strip in product(enumerate(corners), range(-(-heads.width // STRIP))):
        place = _pointer(arena, offset + (strip * rows + at * piece) * ROW_BYTES)
        tma.load_box(_descriptor(p, heads, piece), (*corner, strip * STRIP), place, channel.barrier)


def _paged_corner(p: Problem, run: Run, head: Any, row: Any, rows: int) -> tuple[Any, ...]:
    page, slot = locate(p, run, pin(T.max(T.min(row, run.length - 1), 0)))
    count = pin(T.max(T.min(run.length - row, rows), 0))
    # Without a row, the page may be junk.
    return _corner(p, Run(0, pin(T.Select(count > 0, page, 0) * p.plan.span + slot), count), head, 0)


@macro
def store(
    p: Problem, heads: Heads, run: Run, where: tuple[Any, Any], sums: Any, factors: Any, staging: Any
) -> None:
    """Store a warp's 16 rows of ``sums``, each times its factor.

    Args:
        staging: The arena, the offset of the warp's part of it, and how many strips that holds.
    """
    arena, offset, room = staging
    for strip in tuple(range(-(-heads.width // STRIP))):
        place = offset + strip % room * STAGING
        if strip % room == 0:
            T.tma_store_wait(0)
            T.sync_warp()
        for block in tuple(range(STRIP // 16)):
            at = [32 * strip + 8 * block + 2 * i for i in range(4)]
            words = [pack(p.variant.dtype, *(sums[r + j] * factors[r // 2 % 2] for j in (0, 1))) for r in at]
            byte = lane() % 16 * ROW_BYTES + ((2 * block + lane() // 16) ^ (lane() % 8)) * 16
            wgmma.store_words(address(arena, pin(place + byte)), words)
        T.fence_proxy_async()
        T.sync_warp()
        if T.shuffle_elect(32):
            corner = (*_corner(p, run, *where), strip * STRIP)
            tma.store_box(_descriptor(p, heads, 16), corner, _pointer(arena, place))
            T.tma_store_arrive()
