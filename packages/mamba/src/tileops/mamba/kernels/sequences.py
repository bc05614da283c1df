"""Where the sequences of a call lie: a row each, or packed into one row by ``cu_seqlens``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.arguments import Int32, Pointer
from tileops.tiles.host import check_count
from tileops.tiles.indexing import narrow_to_last
from tileops.tiles.language import vectors_at


class Batch(NamedTuple):
    """Launch arguments: so many ``sequences``, in rows of ``length`` tokens."""

    cu_seqlens: Pointer
    sequences: Int32
    length: Int32

    @classmethod
    def of(cls, x: Tensor, cu_seqlens: Tensor | None) -> "Batch":
        """On the host, for an ``x`` of ``(rows, tokens, channels)``."""
        sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        check_count("a batch", "tokens and sequences", x.shape[0] * x.shape[1] + sequences)
        return cls(cu_seqlens, sequences, x.shape[1])


@dataclass(frozen=True)
class Span:
    """A sequence goes from token ``start`` of its ``row`` up to ``end``."""

    row: Expr
    start: Expr
    end: Expr


@dataclass(frozen=True)
class Sequences:
    """A `Batch` in a program. In a packed row, the padding after the last sequence is sequence ``count``."""

    offsets: Buffer | None
    count: Expr
    length: Expr

    @classmethod
    def of(cls, batch: Batch, offset_dtype: str | None) -> "Sequences":
        offsets = None if offset_dtype is None else vectors_at(batch.cu_seqlens, 1, offset_dtype)
        return cls(offsets, batch.sequences, batch.length)

    def tokens_before(self, sequence: Expr) -> Expr:
        """Return how many tokens, of all rows, precede a sequence. Wrong offsets stay inside the row."""
        if self.offsets is None:
            return sequence * self.length
        offset = T.cast(self.offsets[T.min(sequence, self.count), 0], "int32")
        return pin(T.Select(sequence > self.count, self.length, T.max(0, T.min(offset, self.length))))

    def span(self, sequence: Expr) -> Span:
        if self.offsets is None:
            return Span(sequence, 0, self.length)
        start = self.tokens_before(sequence)
        return Span(0, start, pin(T.max(start, self.tokens_before(sequence + 1))))

    def tiles_before(self, sequence: Expr, tile: int) -> Expr:
        """Number the tiles of all sequences in a row, without a prefix sum.

        A sequence gets at least one number, and at most one to spare. All of them together get
        ``tokens // tile + count``.
        """
        return T.truncdiv(self.tokens_before(sequence), tile) + sequence


@macro
def last_sequence(sequences: Sequences, key: Callable[[Expr], Expr], bound: Expr) -> Expr:
    """Return the last sequence of a packed row whose rising ``key`` is at most ``bound``, by bisection."""
    bounds = T.alloc_local((2,), "uint32")  # Their sum may pass 2**31.
    bounds[0] = 0
    bounds[1] = sequences.count
    narrow_to_last(bounds, lambda sequence: key(pin(T.cast(sequence, "int32"))) <= bound)
    return T.cast(bounds[0], "int32")
