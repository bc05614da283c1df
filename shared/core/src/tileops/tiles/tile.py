"""Tiles in shared memory, in the 128-byte swizzle that TMA writes and tensor cores read.

A tile is stored as panels, one after another. A panel is a column of swizzle atoms: all rows of the tile, by
64 elements of 16 bits. A tile's extent may be a run-time value, which a TileLang buffer's cannot, so all
tiles of a kernel lie at byte offsets in one ``uint8`` buffer, called ``smem``.
"""

from dataclasses import dataclass
from typing import Any

from tileops.tiles.language import Buffer, Expr, T, ceil_div

SWIZZLE_BYTES = 128
"""The bytes in a row of a panel."""
SWIZZLE_ELEMENTS = 64
"""The 16-bit elements in a row of a panel."""


@dataclass(frozen=True)
class OperandTile:
    """An ``mn`` by ``k`` tile of one operand of a GEMM, for TMA and WGMMA.

    Attributes:
        tensor: The global buffer of three axes, batch first, from which TMA loads it; or None.
        k_major: Whether K is the contiguous axis. If not, ``mn`` is a multiple of 64.
        mn: Its extent on M or N: a multiple of 16, which may be an expression of the program's parameters.
        k: Its extent on K: a multiple of 16, or of 64 for `end` and `tma.load_operand`. In float32, which
            is multiplied as TF32 and needs ``k_major``, an element counts as two.
        offset: Its first byte, in the first stage of its pipeline.
        allocated_mn: The extent for which shared memory is set aside, if that is more than ``mn``.
        packed_dtype: The 8-bit type of which each element holds two, if it does. That needs ``k_major``.
    """

    tensor: Buffer
    k_major: bool
    mn: Expr
    k: int
    offset: Expr = 0
    allocated_mn: Expr = None
    packed_dtype: str = ""

    @property
    def dtype(self) -> str:
        """The type of the values that are multiplied."""
        return self.packed_dtype or str(self.tensor.dtype)

    @property
    def end(self) -> Expr:
        """The offset of the byte after it."""
        return self.offset + (self.mn if self.allocated_mn is None else self.allocated_mn) * self.k * 2


@dataclass(frozen=True)
class SwizzledTile:
    """A tile of ``rows`` rows at byte ``offset`` of ``smem``, for threads that address it themselves."""

    smem: Buffer
    offset: Expr
    rows: int

    def byte(self, row: Expr, vector: Expr, row_mod_8: Expr) -> Expr:
        """Return the offset of a row's 16-byte vector. The caller often has ``row % 8`` in a cheaper form."""
        panel = vector // 8
        return self.offset + (panel * self.rows + row) * SWIZZLE_BYTES + ((vector % 8) ^ row_mod_8) * 16


def tile_bytes(rows: int, columns: int) -> int:
    """Return the shared memory that a tile takes, in whole panels."""
    return rows * ceil_div(columns, SWIZZLE_ELEMENTS) * SWIZZLE_BYTES


def address(arena: Buffer, offset: Expr) -> Expr:
    """Return a pointer to a byte of a shared buffer."""
    return T.address_of(arena[offset])


# Compatibility only: the older names, which released kernels import.

STRIP = SWIZZLE_ELEMENTS
ROW_BYTES = SWIZZLE_BYTES


@dataclass(frozen=True)
class Tile:
    """An `OperandTile`, with the same fields in the same order."""

    matrices: Any
    k_last: bool
    extent: Any
    depth: int
    offset: Any = 0
    room: Any = None
    pairs_of: str = ""

    @property
    def dtype(self) -> str:
        return _as_operand(self).dtype

    @property
    def end(self) -> Any:
        return _as_operand(self).end


def _as_operand(tile: Tile) -> OperandTile:
    return OperandTile(
        tile.matrices, tile.k_last, tile.extent, tile.depth, tile.offset, tile.room, tile.pairs_of
    )
