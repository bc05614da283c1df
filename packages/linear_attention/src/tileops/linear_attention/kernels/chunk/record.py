"""What `prepare` leaves in scratch memory for each chunk and value head."""

from dataclasses import dataclass

from tileops.linear_attention.kernels.chunk.problem import CHUNK, TILE_BYTES, ChunkVariant, Sizes
from tileops.tiles import Expr, T, pin

ROW_BYTES = 4 * CHUNK
# A record ends in rows of float32, each with a number for each token. These are their offsets.
QUERY_NORM, KEY_NORM, BETA, LOG_DECAY, QUERY, READ, WRITE, DECAY = range(0, 8 * ROW_BYTES, ROW_BYTES)


@dataclass(frozen=True)
class Record:
    """The byte offsets of a record's parts. Its tiles have the layout of `stored`.

    The tiles are ``P``; with the delta rule ``-N`` transposed; and with gates by row, the panels of
    ``Q exp(G)``, of ``K exp(G[-1] - G)`` and, for the delta rule, of ``K exp(G)``. Then come the rows:

    - `QUERY_NORM`, `KEY_NORM`: The factors of the L2 norm. The first includes the scale.
    - `BETA`: 0 past the chunk's length.
    - `LOG_DECAY`: ``G`` in base 2, if there is one gate a head.
    - `QUERY`, `READ`, `WRITE`: What a token's query, its key as it reads the state, and its key as it writes,
      are still to be multiplied by: the norm, and the decay unless the tiles have it.
    - `DECAY`: ``exp(G[-1])``, with gates by row for each row of the state.
    """

    variant: ChunkVariant
    scores = 0
    solved = TILE_BYTES

    @property
    def queries(self) -> int:
        return (1 + self.variant.delta) * TILE_BYTES

    @property
    def write_keys(self) -> int:
        return self.queries + self.variant.panels * TILE_BYTES

    @property
    def read_keys(self) -> int:
        return self.write_keys + self.variant.panels * TILE_BYTES * self.variant.by_row

    @property
    def tiles_end(self) -> int:
        """Where the tiles end if queries and keys are among them, as in shared memory they always are."""
        last = self.read_keys if self.variant.delta else self.write_keys
        return last + self.variant.panels * TILE_BYTES

    @property
    def rows(self) -> int:
        return self.tiles_end if self.variant.by_row else self.queries

    @property
    def rows_bytes(self) -> int:
        return DECAY + ROW_BYTES * (self.variant.panels if self.variant.by_row else 1)

    @property
    def nbytes(self) -> int:
        return self.rows + self.rows_bytes

    def first_vector(self, sizes: Sizes, slot: Expr, head: Expr) -> Expr:
        """Return where a record starts, in vectors of 16 bytes."""
        return pin(T.cast(slot * sizes.heads + head, "int64") * (self.nbytes // 16))
