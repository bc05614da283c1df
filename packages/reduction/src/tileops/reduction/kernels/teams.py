"""How threads share the rows or columns of a `Cut`. That is worked out at launch, not compiled in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tileops.reduction.kernels.call_spec import Cut
from tileops.reduction.kernels.states import THREADS, WARP
from tileops.tiles import T, macro, pin
from tileops.tiles.host import VECTOR_BYTES

_THREADS_AN_SM = 2048
_TURNS_WORTH_A_LAUNCH = 4


class Teams(NamedTuple):
    """A block is runs of ``1 << shift`` threads. The axis is cut into ``parts`` of ``span`` items."""

    shift: int
    parts: int
    span: int


@dataclass(frozen=True)
class Effort:
    """How hard a schedule tries to keep the card busy.

    Attributes:
        depth: Vectors that a thread has in flight.
        waves: How many times over a launch should have threads to fill the card.
        lanes: The fewest threads that read neighbouring vectors, where there are that many.
        least_parts: The fewest parts of a row that are worth the launch that merges them.
    """

    depth: int = 4
    waves: int = 1
    lanes: int = WARP
    least_parts: int = 2


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def log2_up(count: int) -> int:
    return max(count - 1, 0).bit_length()


def row_vector(*dtypes: torch.dtype) -> int:
    return VECTOR_BYTES // max(dtype.itemsize for dtype in dtypes)


def column_vector(inner: int, *dtypes: torch.dtype) -> int:
    """Return how many columns a thread takes. Each costs it a state, so bytes come no more than 8 at once."""
    vector = min(row_vector(*dtypes), 8)
    return 1 if inner % vector else vector


def along_rows(rows: int, vectors: int, effort: Effort, sm_count: int) -> Teams:
    """A team takes a row. Small teams merge less, so they grow only to fill the card."""
    wanted = effort.waves * sm_count * _THREADS_AN_SM
    least = log2_up(min(effort.lanes, ceil_div(vectors, effort.depth)))
    shift = max(least, min(log2_up(min(vectors, THREADS)), log2_up(wanted // rows)))
    wanted = wanted if wanted >= effort.least_parts * (rows << shift) else 0
    return _in_parts(shift, vectors, effort.depth << shift, rows << shift, wanted, sm_count)


def down_columns(cut: Cut, vector: int, effort: Effort, sm_count: int) -> Teams:
    """A run of threads takes neighbouring columns, and the block's runs take rows in turn."""
    wanted, inner = sm_count * _THREADS_AN_SM * effort.waves // 2, cut.inner // vector
    columns, across = cut.outer * inner, log2_up(min(inner, effort.lanes))
    down = max(log2_up(effort.lanes) - across, log2_up(wanted // columns))
    down = min(down, log2_up(ceil_div(cut.length, effort.depth)), log2_up(THREADS) - across)
    shift = log2_up(THREADS) - down
    threads = ceil_div(columns, 1 << shift) * THREADS
    return _in_parts(shift, cut.length, effort.depth << down, threads, wanted, sm_count)


def _in_parts(shift: int, length: int, a_turn: int, threads: int, wanted: int, sm_count: int) -> Teams:
    turns = max(ceil_div(length, a_turn), 1)
    most = sm_count * _THREADS_AN_SM // THREADS  # So that one block can merge them in a few turns.
    parts = max(1, min(turns, wanted // threads, most)) if turns > _TURNS_WORTH_A_LAUNCH else 1
    span = min(ceil_div(turns, parts) * a_turn, 2**30)
    return Teams(shift, max(ceil_div(length, span), 1), span)


@dataclass(frozen=True)
class Row:
    """A thread's place in a row, which is a ``head`` of single elements, whole ``vectors``, and a tail.

    Threads past the last row repeat it, so that all of them reach each barrier. Only ``real`` ones write.
    """

    index: Any
    real: Any
    lane: Any
    head: Any
    vectors: Any
    loose: Any
    vector: int

    def first_vector(self, stride: Any) -> Any:
        return pin((self.index * stride + self.head) >> log2_up(self.vector))

    def loose_column(self, number: Any) -> Any:
        """Return the column of one of the ``loose`` elements, which head and tail have together."""
        return pin(T.Select(number < self.head, T.int64(0), self.vectors * self.vector) + number)

    def element(self, stride: Any, column: Any) -> tuple[Any, Any]:
        """Return the indices of an element in a tensor of vectors."""
        at = pin(self.index * stride + column)
        return at >> log2_up(self.vector), at & (self.vector - 1)


@macro
def start_row(block: Any, rows: Any, length: Any, stride: Any, shift: Any, vector: int) -> Row:
    thread = T.get_thread_binding()
    wanted = pin(T.cast(block, "int64") * (THREADS >> shift) + (thread >> shift))
    index = pin(T.min(wanted, rows - 1))
    head = pin(T.cast(T.min((-index * stride) & (vector - 1), length), "int32"))
    vectors = pin((length - head) >> log2_up(vector))
    loose = pin(T.cast(length - vectors * vector, "int32"))
    return Row(index, wanted < rows, pin(thread & ((1 << shift) - 1)), head, vectors, loose, vector)


@dataclass(frozen=True)
class Column:
    """A thread's vector of columns, and its ``group`` among the ``groups`` that share their rows."""

    outer: Any
    inner: Any
    real: Any
    group: Any
    groups: Any


@macro
def start_column(block: Any, outer: Any, inner: Any, shift: Any) -> Column:
    thread = T.get_thread_binding()
    wanted = pin(T.cast(block, "int64") * (1 << shift) + (thread & ((1 << shift) - 1)))
    index = pin(T.min(wanted, outer * inner - 1))
    above = pin(T.truncdiv(index, inner))
    return Column(
        above, pin(index - above * inner), wanted < outer * inner, pin(thread >> shift), pin(THREADS >> shift)
    )


def shares(count: Any, member: Any, shift: Any) -> Any:
    """Return how many of ``count`` items a member gets, when ``1 << shift`` members take them in turn."""
    return pin((count - member + ((1 << shift) - 1)) >> shift)


@macro
def in_turns(count: Any, depth: int, take: Callable[[Any, int], None]) -> None:
    """Call ``take(done, many)`` to cover ``count`` items: ``depth`` at a time, the rest in halves of that.

    Each call can start all of its loads together, where a condition on one would let the compiler put it off.
    """
    for turn in T.serial(count >> log2_up(depth)):
        take(turn * depth, depth)
    for many in tuple([depth >> level for level in range(1, depth.bit_length())]):
        if (count & many) != 0:
            take(count - (count & (2 * many - 1)), many)


def blocks_for(count: Any, a_block: Any) -> Any:
    return T.cast(T.ceildiv(count, T.cast(a_block, "int64")), "int32")
