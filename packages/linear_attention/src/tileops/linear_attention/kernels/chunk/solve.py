"""The delta rule's triangular system, ``(I + A beta) N = A``, by forward substitution in float32.

Repeated keys make every entry of ``A`` large, where a power series would lose all precision. Two threads hold
a column of ``N``, in alternate runs of eight rows. A warp has 16 columns, and skips the rows above them.
"""

from tileops.linear_attention.kernels.chunk.problem import CHUNK
from tileops.linear_attention.kernels.chunk.stored import stored_vector
from tileops.linear_attention.kernels.chunk.tiles import (
    Tiles,
    accumulator,
    fragment,
    store_vector,
)
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.warp import lane_id

PITCH = CHUNK + 4
"""The floats from one column of ``A`` to the next, padded against bank conflicts."""
SYSTEM_BYTES = CHUNK * PITCH * 4


@macro
def solve(tiles: Tiles, system: Expr, betas: Expr, block: Expr, scratch: Buffer, first_vector: Expr) -> None:
    """Store rows ``16 * block`` and on of ``-N`` transposed. Each warp takes another ``block``.

    Args:
        system: The offset of ``A``, column by column, with zeros on and above the diagonal.
        betas: The offset of the row of betas.
    """
    column = 16 * block + lane_id() % 16
    side = lane_id() // 16
    unknowns = accumulator()
    entries = T.alloc_local((8,), "float32")
    for run in T.unroll(4):
        _load_run(tiles, unknowns, 8 * run, system, column, 2 * run + side)

    # Once a row is final, take it out of all rows below it.
    for pivots in tuple(range(4)):
        if pivots >= block:
            for i in T.unroll(16):
                final = T.shfl_sync(unknowns[8 * pivots + i % 8], lane_id() % 16 + i // 8 * 16)
                factor = pin(pin(final) * tiles.float_at(betas, 16 * pivots + i))
                for run in tuple(range(pivots, 4)):
                    _load_run(tiles, entries, 0, system, 16 * pivots + i, 2 * run + side)
                    for row in T.unroll(8):
                        unknowns[8 * run + row] -= entries[row] * factor

    words = fragment()
    tiles.pack(words, lambda r: -unknowns[r])
    for run in T.unroll(4):
        store_vector(scratch, first_vector + stored_vector(column, 2 * run + side), words, 4 * run)


def _load_run(tiles: Tiles, registers: Buffer, first: Expr, system: Expr, column: Expr, run: Expr) -> None:
    for half in (0, 1):
        tiles.load_floats(registers, first + 4 * half, 4, system, column * (PITCH // 4) + 2 * run + half)
