"""Where a thread works, given the `Partition` that its launch passes."""

from collections.abc import Callable
from dataclasses import dataclass

from tileops.reduction.kernels.common.partition import THREADS, ceil_log2
from tileops.tiles import Expr, T, macro, pin


@dataclass(frozen=True)
class ThreadRow:
    """A thread's row, which is an unaligned head, a body of aligned vectors, and a tail.

    Threads past the last row repeat it and store nothing, so that all of them reach each barrier.

    Attributes:
        valid: Whether the thread is not past the last row.
        lane: The thread's index in the row's thread group.
        head: The elements before the first aligned vector.
        vectors: The vectors of the body.
        peeled: The elements of head and tail together, which are read one by one.
        vector: The elements of a vector.
    """

    index: Expr
    valid: Expr
    lane: Expr
    head: Expr
    vectors: Expr
    peeled: Expr
    vector: int

    def first_vector(self, stride: Expr) -> Expr:
        """Return the index of the body's first vector, in a tensor whose rows are ``stride`` apart."""
        return pin((self.index * stride + self.head) >> ceil_log2(self.vector))

    def peeled_column(self, number: Expr) -> Expr:
        """Return the column of one of the ``peeled`` elements."""
        return pin(T.Select(number < self.head, T.int64(0), self.vectors * self.vector) + number)

    def element(self, stride: Expr, column: Expr) -> tuple[Expr, Expr]:
        """Return the indices of an element in a tensor of vectors."""
        offset = pin(self.index * stride + column)
        return offset >> ceil_log2(self.vector), offset & (self.vector - 1)


def locate_row(
    block: Expr, rows: Expr, length: Expr, stride: Expr, log_group: Expr, vector: int
) -> ThreadRow:
    thread = T.get_thread_binding()
    unclamped = pin(T.cast(block, "int64") * (THREADS >> log_group) + (thread >> log_group))
    index = pin(T.min(unclamped, rows - 1))
    head = pin(T.cast(T.min((-index * stride) & (vector - 1), length), "int32"))
    vectors = pin((length - head) >> ceil_log2(vector))
    peeled = pin(T.cast(length - vectors * vector, "int32"))
    lane = pin(thread & ((1 << log_group) - 1))
    return ThreadRow(index, unclamped < rows, lane, head, vectors, peeled, vector)


@dataclass(frozen=True)
class ThreadColumn:
    """A thread's vector of columns. Threads past the last repeat it, and are not ``valid``.

    The thread is in ``group`` of the CTA's ``groups``, and so takes every ``groups``-th row from that one on.
    """

    outer: Expr
    inner: Expr
    valid: Expr
    group: Expr
    groups: Expr


def locate_column(block: Expr, outer: Expr, inner: Expr, log_group: Expr) -> ThreadColumn:
    thread = T.get_thread_binding()
    unclamped = pin(T.cast(block, "int64") * (1 << log_group) + (thread & ((1 << log_group) - 1)))
    index = pin(T.min(unclamped, outer * inner - 1))
    outer_index = pin(T.truncdiv(index, inner))
    return ThreadColumn(
        outer=outer_index,
        inner=pin(index - outer_index * inner),
        valid=unclamped < outer * inner,
        group=pin(thread >> log_group),
        groups=pin(THREADS >> log_group),
    )


@dataclass(frozen=True)
class Strided:
    """The indices ``start``, ``start + step``, and so on."""

    start: Expr
    step: Expr

    def at(self, number: Expr) -> Expr:
        return self.start + self.step * number


def trip_count(stop: Expr, start: Expr, log_step: Expr) -> Expr:
    """Return the iterations of a loop from ``start`` to ``stop`` in steps of ``1 << log_step``."""
    return pin((stop - start + ((1 << log_step) - 1)) >> log_step)


@macro
def unrolled_loop(count: Expr, unroll: int, body: Callable[[Expr, int], None]) -> None:
    """Cover ``count`` items with calls of ``body(first, size)``: ``unroll`` at a time, and then in halves.

    So each call issues all of its loads together. The compiler may defer a load that has a condition.
    """
    for iteration in T.serial(count >> ceil_log2(unroll)):
        body(iteration * unroll, unroll)
    for size in tuple([unroll >> level for level in range(1, unroll.bit_length())]):
        if (count & size) != 0:
            body(count - (count & (2 * size - 1)), size)


def grid_size(count: Expr, per_cta: Expr) -> Expr:
    """Return, as an int32, how many CTAs cover an int64 ``count`` of items."""
    return T.cast(T.ceildiv(count, T.cast(per_cta, "int64")), "int32")
