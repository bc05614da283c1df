"""How the producer of a Hopper kernel tells the consumers what each tile is, through shared memory.

Only producers run the tile scheduler, which spares the consumers its registers. The queue has no barriers of
its own. The producer writes entry ``n`` after it has acquired the pipeline stage for the rows of tile ``n``,
and before it arrives at that stage's full barrier; a consumer that has waited for the stage can read it.
"""

from dataclasses import dataclass

from tileops.attention.kernels.common.sequences import SeqInfo
from tileops.tiles import Buffer, Expr, T, macro
from tileops.tiles.ptxas import warp_uniform

_WORDS = 8
# A consumer in tile n still reads entry n - 1, while a producer with two stages may be writing entry n + 2.
_ENTRIES = 4
QUEUE_BYTES = 4 * _WORDS * _ENTRIES


@dataclass(frozen=True)
class WorkTile:
    """A tile of rows of one head, and the blocks of columns that it sees.

    Attributes:
        seq_index, seq_start, seq_rows: The `SeqInfo` of the rows.
        seq_columns: The sequence's length on the other side.
        blocks: At least 1, even if everything is masked. Only `EMPTY_TILE` has none.
    """

    seq_index: Expr
    seq_start: Expr
    seq_rows: Expr
    seq_columns: Expr
    head: Expr
    first_row: Expr
    first_block: Expr
    blocks: Expr

    @property
    def seq(self) -> SeqInfo:
        return SeqInfo(self.seq_index, self.seq_start, self.seq_rows)


EMPTY_TILE = WorkTile(0, 0, 0, 0, 0, 0, 0, 0)
"""A sentinel without rows, so that nothing is stored for it, and without blocks, which ends a consumer."""


@dataclass(frozen=True)
class WorkQueue:
    """The latest tiles of a CTA, at byte ``offset`` of ``smem``."""

    smem: Buffer
    offset: int

    @macro
    def put(self, number: Expr, work: WorkTile) -> None:
        """Have one thread write the CTA's tile of that ``number``."""
        words, start = self._entry(number)
        for i, word in tuple(enumerate(vars(work).values())):
            words[start + i] = word

    def get(self, number: Expr) -> WorkTile:
        """Have a whole warp read a tile, into uniform registers. Reading it again is cheaper than holding."""
        words, start = self._entry(number)
        return WorkTile(*[warp_uniform(words[start + i]) for i in range(_WORDS)])

    def _entry(self, number: Expr) -> tuple[Buffer, Expr]:
        words = T.view(self.smem, (self.smem.shape[0] // 4,), "int32")
        return words, self.offset // 4 + (T.cast(number, "int32") & (_ENTRIES - 1)) * _WORDS
