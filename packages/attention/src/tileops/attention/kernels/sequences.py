"""Where each sequence lies, which keys its queries see, and which block takes which of its tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tileops.attention.kernels.problem import Heads, Problem
from tileops.tiles import T, macro, pin
from tileops.tiles.maths import quotient


@dataclass(frozen=True)
class Run:
    """The queries or the keys of sequence number ``index``. ``start`` is 0 unless they are packed."""

    index: Any
    start: Any
    length: Any
    paged: bool = False


@dataclass(frozen=True)
class Band:
    """Row ``i`` sees the columns from ``i + low`` to ``i + high``, of those below ``length``."""

    low: Any
    high: Any
    length: Any

    def tiles(self, first_row: Any, last_row: Any, width: int) -> tuple[Any, Any]:
        """Return the first tile of columns in which these rows see something, and how many there are."""
        first = pin(T.truncdiv(T.max(first_row + self.low, 0), width))
        end = tiles_of(T.max(T.min(last_row + self.high + 1, self.length), 0), width)
        return first, pin(T.max(end - first, 0))

    def cuts(self, first_row: Any, last_row: Any, column: Any, width: int) -> Any:
        """Return whether any of these rows is kept from any of these columns."""
        end = T.min(first_row + self.high + 1, self.length)
        return T.Or(column < last_row + self.low, column + width > end)


def tiles_of(length: Any, size: Any) -> Any:
    return T.truncdiv(length + (size - 1), size)


def band_of(p: Problem, queries: Any, keys: Any, by_keys: bool = False) -> Band:
    """Return the band of a sequence of these lengths, whose rows are its queries, or else its keys."""
    if by_keys:
        return Band(pin(queries - keys - p.right), pin(queries - keys + p.left), queries)
    return Band(pin(keys - queries - p.left), pin(keys - queries + p.right), keys)


def runs_of(p: Problem, index: Any) -> tuple[Run, Run]:
    """Return the queries and the keys of a sequence."""
    if p.variant.layout == "dense":
        return Run(index, 0, p.q.tokens), Run(index, 0, p.k.tokens)
    start, end = (pin(T.if_then_else(p.has_offsets != 0, p.q_offsets[i, 0], i)) for i in (index, index + 1))
    queries, first = Run(index, start, pin(end - start)), pin(p.k_offsets[index, 0])
    if p.variant.layout == "paged":
        return queries, Run(index, 0, first, paged=True)
    return queries, Run(index, first, pin(p.k_offsets[index + 1, 0] - first))


def locate(p: Problem, run: Run, row: Any) -> tuple[Any, Any]:
    """Return a row's sequence and token, or its page and slot, as `Heads.at` takes them."""
    if not run.paged:
        return run.index, run.start + row
    entry = quotient(row, p.page)
    page = pin(p.table[T.cast(run.index, "int64") * p.table_stride + T.cast(entry, "int64"), 0])
    return page, pin(row - entry * p.page[0])


def head_at(heads: Heads, run: Run, row: Any, head: Any) -> Any:
    """Return the first vector of a head that is not paged."""
    return heads.at(run.index, run.start + row, head)


@macro
def walk(p: Problem, block: Any, rows: int, by_keys: bool, visit: Callable[..., None]) -> None:
    """Call ``visit(queries, keys, head, first_row)`` for this block's tiles of queries, or else of keys.

    Blocks take the units of all sequences in turn. A unit is one tile, or under a causal mask a long tile of
    one head with a short one of the next, so that a sequence's units all cost the same.
    """
    dense, heads, paired = p.variant.layout == "dense", p.k.heads if by_keys else p.q.heads, p.plan.paired
    unit, planes = T.alloc_local((1,), "int32"), heads * (p.batch if dense else 1)
    unit[0] = block
    # Dense sequences are all alike, and so are walked as one.
    for index in T.serial(1 if dense else p.batch):
        runs = runs_of(p, index)
        length = runs[by_keys].length
        tiles = pin(T.Select(length > p.plan.few, tiles_of(length, rows), 0))
        count = pin(tiles * ((planes + paired) >> paired))
        while unit[0] < count:
            above = pin(T.truncdiv(unit[0], tiles))
            early = pin(unit[0] - above * tiles)
            for turn in T.unroll(T.min(1 + paired, planes - (above << paired)), unroll_factor=1):
                plane = pin((above << paired) + turn)
                item = pin(T.truncdiv(plane, heads)) if dense else 0
                tile = pin(T.Select(turn == int(by_keys), tiles - 1 - early, early))
                visit(*(runs_of(p, item) if dense else runs), pin(plane - item * heads), pin(tile * rows))
            unit[0] += p.plan.blocks
        unit[0] -= count
