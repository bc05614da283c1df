"""``P`` and ``A`` where each row of the state has its own decay, which must then go into the GEMM's operands.

``exp(G[i] - G[j])`` splits into two factors of at most 1 only about a pivot token between ``j`` and ``i``. So
pairs of tokens are grouped by pivot. For pairs in different blocks of 16, it lies just before the later
block. A block is then halved four times, and at each level the pairs that are parted meet at the cut.
"""

from collections.abc import Callable

from tileops.linear_attention.kernels.chunk.gates import PITCH, exp2
from tileops.linear_attention.kernels.chunk.problem import CHUNK
from tileops.linear_attention.kernels.chunk.record import Record
from tileops.linear_attention.kernels.chunk.tiles import (
    Tiles,
    accumulator,
    assign,
    column_of,
    fragment,
    row_of,
    store_fragment,
    warp_in_group,
)
from tileops.tiles import Buffer, Expr, T, macro, mma, pin

LEVELS = 4


def pivot_of(token: Expr, level: Expr) -> Expr:
    """Return the last token before the cut through this token's run of ``2 << level``."""
    return (token >> (level + 1) << (level + 1)) + (1 << level) - 1


def parted_at(one: Expr, other: Expr, level: Expr) -> Expr:
    """Return whether two tokens of a block lie on either side of one cut of that level."""
    return (one ^ other) >> level == 1


def toward_pivot(token: Expr, level: Expr) -> Expr:
    """Return the sign that makes ``G[token] - G[pivot]`` the logarithm of the decay between the two."""
    return T.Select((token >> level) & 1 == 1, T.float32(1), T.float32(-1))


@macro
def add_gram(tiles: Tiles, acc: Buffer, block: Expr, a: Buffer, b: Buffer) -> None:
    """Add a warp's ``a @ b.T``, of two fragments, to a block of 16 columns of ``acc``."""
    words = T.alloc_local((4,), "uint32")
    for k_step in T.unroll(4):
        assign(words, lambda i: b[4 * k_step + i // 2 + i % 2 * 2])  # noqa: B023
        mma.m16n16k16(tiles.variant.dtype, acc, block, a, k_step, words)


@macro
def add_panel(
    tiles: Tiles,
    gates: int,
    queries: Buffer,
    keys: Buffer,
    key_tile: Expr,
    results: list[Buffer],
    records: Buffer,
    first_vector: Expr,
) -> None:
    """Add a panel's part below the diagonal to ``results``, which are ``P`` and ``A``, and store its tiles.

    Args:
        gates: The offset of the panel's ``G``.
        queries, keys: The panel's fragments.
        first_vector: Where the record starts, plus one tile for each earlier panel.
    """
    record = Record(tiles.variant)
    warp = warp_in_group()
    rows = [row_of(0), row_of(2)]
    own = _gates_of(tiles, gates, rows)
    factors = accumulator()
    decayed = [fragment(), fragment()]
    pairs = tuple(zip(results, decayed, strict=False))
    decay = _decayer(tiles, factors, decayed, (queries, keys))

    # The tiles through which the walk reads and writes the state.
    decay(lambda r: own[r])
    store_fragment(records, first_vector + record.queries // 16, decayed[0])
    if tiles.variant.delta:
        store_fragment(records, first_vector + record.read_keys // 16, decayed[1])
    last = tiles.columns(gates + (CHUNK - 1) * PITCH * 4)
    decay(lambda r: last[r] - own[r])
    store_fragment(records, first_vector + record.write_keys // 16, decayed[1])

    # Pairs within this warp's block. Those above the diagonal are masked later.
    within = [T.alloc_local((8,), "float32") for _ in results]
    for kept in within:
        assign(kept, lambda _: T.float32(0))
    for level in T.unroll(LEVELS, unroll_factor=1):
        pivots = _gates_of(tiles, gates, [pivot_of(row, level) for row in rows])
        decay(lambda r: (own[r] - pivots[r]) * toward_pivot(row_of(r), level))  # noqa: B023
        for kept, later in tuple(zip(within, decayed, strict=False)):
            part = T.alloc_local((8,), "float32")
            assign(part, lambda _: T.float32(0))
            add_gram(tiles, part, 0, later, decayed[1])
            for r in T.unroll(8):
                kept[r] = T.Select(parted_at(row_of(r) % 16, column_of(r), level), part[r], kept[r])
    for result, kept in tuple(zip(results, within, strict=True)):
        for r in T.unroll(32):
            result[r] += T.Select(r // 8 == warp, kept[r % 8], 0.0)

    # Pairs with the earlier blocks.
    pivot = tiles.columns(pin(gates + T.max(16 * warp - 1, 0) * (PITCH * 4)))
    decay(lambda r: own[r] - pivot[r])
    for block in tuple(range(3)):
        if block < warp:
            _add_block(tiles, gates, key_tile, block, pivot, pairs)


@macro
def _add_block(
    tiles: Tiles,
    gates: int,
    key_tile: Expr,
    block: int,
    pivot: Buffer,
    pairs: tuple[tuple[Buffer, Buffer], ...],
) -> None:
    earlier = fragment()
    mma.load_fragment(earlier, tiles.tile(key_tile), 16 * block)
    theirs = _gates_of(tiles, gates, [16 * block + row_of(r) % 16 for r in (0, 2)])
    tiles.pack(earlier, lambda r: tiles.element(earlier, r) * exp2(pivot[r] - theirs[r]))
    for result, later in pairs:
        add_gram(tiles, result, block, later, earlier)


def _decayer(
    tiles: Tiles, factors: Buffer, targets: list[Buffer], sources: tuple[Buffer, Buffer]
) -> Callable[[Callable[[Expr], Expr]], None]:
    """Return a function that sets each target to its source times ``exp2(exponent(register))``."""

    def decay(exponent: Callable[[Expr], Expr]) -> None:
        assign(factors, lambda r: exp2(exponent(r)))
        for target, source in zip(targets, sources, strict=True):
            tiles.pack_scaled(target, source, factors)

    return decay


@macro
def _gates_of(tiles: Tiles, gates: int, tokens: list[Expr]) -> Buffer:
    """Return an accumulator whose upper and lower rows hold ``G`` of these two tokens."""
    values = accumulator()
    for half in (0, 1):
        first = pin(tokens[half] * (PITCH // 2) + column_of(0) // 2)
        for block in T.unroll(8):
            tiles.load_floats(values, 4 * block + 2 * half, 2, gates, first + 4 * block)
    return values
