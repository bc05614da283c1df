"""Where each sequence lies in its tensors, and which keys each of its queries sees."""

from dataclasses import dataclass

from tileops.attention.kernels.common.problem import ForwardProblem, HeadTensor, PageTable, Problem
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.maths import fast_divide
from tileops.tiles.warp import WARP_SIZE, lane_id


@dataclass(frozen=True)
class SeqInfo:
    """The queries or the keys of sequence number ``index``.

    Attributes:
        start: Its first token in a packed batch, and else 0.
        pages: The block table, if it lies in a paged cache.
    """

    index: Expr
    start: Expr
    length: Expr
    pages: PageTable | None = None

    def locate(self, row: Expr) -> tuple[Expr, Expr]:
        """Return a row's sequence and token, or its page and slot, as `HeadTensor.index` takes them."""
        if self.pages is None:
            return self.index, self.start + row
        column = fast_divide(row, self.pages.size)
        entry = T.cast(self.index, "int64") * self.pages.stride + T.cast(column, "int64")
        page = pin(self.pages.entries[entry, 0])
        return page, pin(row - column * self.pages.size[0])

    def index_in(self, tensor: HeadTensor, row: Expr, head: Expr) -> Expr:
        """Return the index of the first vector of a row's head."""
        return tensor.index(*self.locate(row), head)


@dataclass(frozen=True)
class Window:
    """A causal mask or sliding window: row ``i`` sees columns ``i + low`` to ``i + high``, of ``length``."""

    low: Expr
    high: Expr
    length: Expr

    def blocks(self, first_row: Expr, last_row: Expr, block_size: int) -> tuple[Expr, Expr]:
        """Return the first block of columns in which these rows see something, and the number of such."""
        first = pin(T.truncdiv(T.max(first_row + self.low, 0), block_size))
        end = ceil_div(T.max(T.min(last_row + self.high + 1, self.length), 0), block_size)
        return first, pin(T.max(end - first, 0))

    def needs_mask(self, first_row: Expr, last_row: Expr, first_column: Expr, columns: int) -> Expr:
        """Return whether any of these rows does not see one of these columns."""
        end = T.min(first_row + self.high + 1, self.length)
        return T.Or(first_column < last_row + self.low, first_column + columns > end)


def window_of(problem: Problem, queries: Expr, keys: Expr, rows_are_keys: bool = False) -> Window:
    """Return the window of a sequence of these lengths, whose last query lines up with its last key."""
    left, right = problem.window_left, problem.window_right
    if rows_are_keys:
        return Window(pin(queries - keys - right), pin(queries - keys + left), queries)
    return Window(pin(keys - queries - left), pin(keys - queries + right), keys)


def sequence_at(problem: Problem, index: Expr) -> tuple[SeqInfo, SeqInfo]:
    """Return the queries and the keys of a sequence."""
    if problem.variant.layout == "dense":
        return SeqInfo(index, 0, problem.q.tokens), SeqInfo(index, 0, problem.k.tokens)
    q_start, q_end = (
        pin(T.if_then_else(problem.has_q_offsets != 0, problem.q_offsets[i, 0], i))
        for i in (index, index + 1)
    )
    queries = SeqInfo(index, q_start, pin(q_end - q_start))
    if problem.variant.layout == "paged":
        assert isinstance(problem, ForwardProblem)
        return queries, SeqInfo(index, 0, pin(problem.k_offsets[index, 0]), problem.pages)
    k_start = pin(problem.k_offsets[index, 0])
    return queries, SeqInfo(index, k_start, pin(problem.k_offsets[index + 1, 0] - k_start))


@macro
def sequence_of_token(offsets: Buffer, batch: Expr, token: Expr) -> Expr:
    """Have a warp count the sequences that end at or before a token. The count lies in a shrinking range."""
    low = T.alloc_local((1,), "int32")
    span = T.alloc_local((1,), "int32")
    low[0] = 0
    span[0] = batch
    while span[0] > 0:
        step = pin(ceil_div(span[0], WARP_SIZE))
        ahead = pin((lane_id() + 1) * step)
        end = pin(offsets[low[0] + T.min(ahead, span[0]), 0])
        passed = pin(T.cast(T.popcount(T.ballot(T.And(ahead <= span[0], end <= token))), "int32") * step)
        low[0] += passed
        span[0] = T.min(span[0] - passed, step - 1)
    return pin(low[0])


@dataclass(frozen=True)
class PackedTiles:
    """Tiles of ``size`` rows that each lie within one sequence of a packed batch of ``tokens`` in all.

    A sequence's first tile follows from its offset and its number alone, so no scan is needed, and at most
    one of its tiles is empty. The tokens past the last offset count as sequence number ``batch``. Where
    ``has_offsets`` is 0, each sequence has one token. A token has ``token_rows`` rows.
    """

    offsets: Buffer
    batch: Expr
    tokens: Expr
    size: Expr
    has_offsets: Expr = 1
    token_rows: Expr = 1

    @property
    def count(self) -> Expr:
        return self._first_tile(self.tokens, self.batch + 1)

    def find(self, tile: Expr) -> tuple[SeqInfo, Expr]:
        """Have a warp find a tile's sequence, and its first row in that. An empty tile's is past the end."""
        index = sequence_of_token(self, self.batch, tile)
        start = pin(self._offset(index))
        end = pin(T.if_then_else(index < self.batch, self._offset(index + 1), self.tokens))
        first_row = pin((tile - self._first_tile(start, index)) * self.size)
        return SeqInfo(index, start, pin(end - start)), first_row

    def __getitem__(self, at: tuple[Expr, int]) -> Expr:
        """Return a sequence's first tile, as if from a buffer of offsets that count tiles."""
        return self._first_tile(self._offset(at[0]), at[0])

    def _offset(self, index: Expr) -> Expr:
        return T.if_then_else(self.has_offsets != 0, self.offsets[index, 0], index)

    def _first_tile(self, offset: Expr, index: Expr) -> Expr:
        return T.truncdiv(offset * self.token_rows + index * (self.size - 1), self.size)
