"""A tile of a 16-bit matrix in shared memory, as TMA writes it and WGMMA reads it.

Its extent may be a run-time value, which a TileLang buffer's cannot. So tiles lie at byte offsets in one
arena, in strips that are 128 bytes wide and swizzled.
"""

from dataclasses import dataclass
from typing import Any

from tileops.tiles.language import T

STRIP = 64
"""Elements in a row of a strip."""
ROW_BYTES = 128


@dataclass(frozen=True)
class Tile:
    """``extent`` by ``depth`` elements of ``matrices``, which is a global buffer with a batch axis.

    Attributes:
        k_last: Whether the axis that is summed over is the last. If not, ``extent`` is a multiple of 64.
        extent: A multiple of 16, as an expression of the program's parameters.
        depth: A multiple of 16; of 64, for `end` and `tma.load_tile`.
        offset: Where it lies in a slot of the ring, in bytes.
    """

    matrices: Any
    k_last: bool
    extent: Any
    depth: int
    offset: Any = 0

    @property
    def end(self) -> Any:
        """The offset of the byte after it."""
        return self.offset + self.extent * self.depth * 2


def address(arena: Any, offset: Any) -> Any:
    """Return a pointer to a byte of a shared buffer."""
    return T.address_of(arena[offset])
