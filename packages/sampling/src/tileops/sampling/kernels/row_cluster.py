"""The threads that share a row: one CTA, or a cluster of them where the rows are too few to fill the GPU.

The row is read again for each pass, from L1 or L2. Once few tokens matter, as under top-k, each thread marks
where it has any, and later passes read only that.
"""

import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

from tileops.core import Kernel, Program
from tileops.sampling.kernels.call_spec import RowsCall
from tileops.tiles import Buffer, Expr, T, ceil_div, cluster, macro, pin
from tileops.tiles.host import VECTOR_BYTES, dtype_name
from tileops.tiles.language import vectors_at, wait_for_previous
from tileops.tiles.maths import cuda, upcast
from tileops.tiles.ptxas import once_if
from tileops.tiles.reduce import ReduceOp, cluster_reduce

THREADS = 1024
_LOADS_IN_FLIGHT = 4  # Of a thread. With one, a pass over a long row is bound by latency.
_MARK_BITS = 32
_MIN_CLUSTER_WIDTH = 16384  # A shorter row always has one CTA.

SUM = ReduceOp(operator.add, 0)
MIN = ReduceOp(lambda a, b: T.min(a, b), None)
MAX = ReduceOp(partial(cuda, "fmaxf"), None)
"""Of float32 values. It ignores NaN."""


class SamplingVariant(NamedTuple):
    """What a sampling kernel is compiled for; see `RowsCall`.

    Attributes:
        vector: The values that a thread loads at once.
        pdl: Whether it uses programmatic dependent launch.
    """

    dtype: str
    index_dtype: str
    vector: int
    pdl: bool


class RowClusterKernel(Kernel):
    """A kernel with a cluster for each row. Its config is the number of CTAs in a cluster."""

    general = True
    replayable = True

    def __init__(self, variant: SamplingVariant, config: int) -> None:
        self.init_config(config)
        self.kernel = self.program(variant, config)

    @staticmethod
    @abstractmethod
    def program(variant: SamplingVariant, ctas: int) -> Program:
        """Return the kernel's program."""

    @classmethod
    def candidates(cls, call: RowsCall) -> Sequence[int]:
        if not cluster.has_clusters(call.arch) or call.width < _MIN_CLUSTER_WIDTH:
            return (1,)
        # The default is the largest cluster that fits in one wave. Those of 4 and 8 leave some SMs unused.
        usable_sms = {8: 0.9 * call.sm_count, 4: 0.9 * call.sm_count, 2: call.sm_count}
        in_one_wave = [ctas for ctas, sms in usable_sms.items() if call.rows * ctas <= sms]
        return list(dict.fromkeys([*in_one_wave, 1, 2, 4, 8]))

    @classmethod
    def variant_for(cls, call: RowsCall) -> SamplingVariant:
        vector = VECTOR_BYTES // call.dtype.itemsize
        return SamplingVariant(
            dtype=dtype_name(call.dtype),
            index_dtype=dtype_name(call.index_dtype),
            vector=1 if call.width % vector else vector,
            pdl=call.arch >= 90,
        )


@dataclass(frozen=True)
class Row:
    """A row that begins at vector ``start`` of a tensor.

    Attributes:
        is_marked: A variable that says whether `mark_candidates` has run, in a row that `with_marks` gave.
        marks: Another, with a bit for each equal run of this thread's vectors.
    """

    vectors: Buffer
    start: Expr
    is_marked: Buffer = None
    marks: Buffer = None


@dataclass(frozen=True)
class RowCluster:
    """The cluster of ``ctas`` that takes row number ``row``, of ``width`` values. This CTA has ``rank``."""

    variant: SamplingVariant
    ctas: int
    row: Expr
    rank: Expr
    width: Expr

    @property
    def is_leader(self) -> Expr:
        """Whether this is the cluster's first thread."""
        return T.And(self.rank == 0, T.get_thread_binding() == 0)

    @property
    def threads(self) -> int:
        return self.ctas * THREADS

    def own_vectors(self) -> tuple[Expr, Expr]:
        """Return this thread's first vector of a row, and how many it has. They are `threads` apart."""
        first = pin(self.rank * THREADS + T.get_thread_binding())
        vectors = self.width // self.variant.vector
        return first, pin(T.truncdiv(vectors - first + self.threads - 1, self.threads))

    def row_at(self, address: Expr, offset: Expr) -> Row:
        """Return the row that begins ``offset`` values after an address."""
        vector = self.variant.vector
        return Row(vectors_at(address, vector, self.variant.dtype), pin(offset >> (vector.bit_length() - 1)))

    def value_at(self, row: Row, token: Expr) -> Expr:
        """Return one value of a row, in float32."""
        vector = self.variant.vector
        return pin(upcast(row.vectors[row.start + T.cast(token // vector, "int64"), token % vector]))

    def reduce(self, value: Expr, op: ReduceOp) -> Expr:
        """Return the reduction of ``value`` over the cluster's threads.

        In a loop, another reduction must come between two calls: its barrier frees this one's shared memory.
        """
        return cluster_reduce(value, op, THREADS, self.ctas)


@macro
def launch(
    name: str,
    variant: SamplingVariant,
    ctas: int,
    rows: Expr,
    width: Expr,
    body: Callable[[RowCluster], None],
) -> None:
    """Define a kernel in which a cluster runs ``body`` for each of ``rows``."""
    with T.Kernel(
        rows * ctas,
        threads=THREADS,
        cluster_dims=ctas if ctas > 1 else None,
        prelude=cluster.PRELUDE,
        name=name,
    ) as block:
        wait_for_previous(variant.pdl)
        body(RowCluster(variant, ctas, pin(T.cast(block // ctas, "int64")), block % ctas, width))
        if ctas > 1:
            T.cluster_sync()  # Wait for the other CTAs, which may still read this one's shared memory.


@macro
def for_each_vector(cluster: RowCluster, rows: list[Row], body: Callable[[Expr, list[Buffer]], None]) -> None:
    """Call ``body(index, vectors)`` for this thread's vectors, with a local array from each of ``rows``."""
    vector = cluster.variant.vector
    stride = cluster.threads
    first, count = cluster.own_vectors()
    steps = tuple(range(_LOADS_IN_FLIGHT // len(rows)))
    loaded = [[T.alloc_local((vector,), cluster.variant.dtype) for _ in rows] for _ in steps]
    for iteration in T.unroll(ceil_div(count, len(steps)), unroll_factor=1):
        # Issue all loads before the first use. Past its last vector, a thread loads that again.
        done = pin(iteration * len(steps))
        for step in steps:
            index = pin(first + T.min(done + step, count - 1) * stride)
            for values, row in tuple(zip(loaded[step], rows, strict=True)):
                for v in T.vectorized(vector):
                    values[v] = row.vectors[row.start + T.cast(index, "int64"), v]
        for step in steps:
            for _ in once_if(done + step < count):
                body(pin(first + (done + step) * stride), loaded[step])


def for_each_token(cluster: RowCluster, rows: list[Row], body: Callable[[Expr, list[Expr]], None]) -> None:
    """Call ``body(token, values)`` for this thread's tokens, in order, with a float32 from each row.

    Of a lone row that is marked, it may leave out any token that is no candidate.
    """
    vector = cluster.variant.vector

    def for_vector(index: Expr, loaded: list[Buffer]) -> None:
        for v in range(vector):
            body(index * vector + v, [pin(upcast(values[v])) for values in loaded])

    if len(rows) == 1 and rows[0].marks is not None:
        _for_each_candidate(cluster, rows[0], for_vector)
    else:
        for_each_vector(cluster, rows, for_vector)


@macro
def with_marks(row: Row) -> Row:
    """Return the row with what `mark_candidates` needs."""
    is_marked = T.alloc_local((1,), "bool")
    marks = T.alloc_local((1,), "uint32")
    is_marked[0] = False
    marks[0] = 0
    return replace(row, is_marked=is_marked, marks=marks)


@macro
def mark_candidates(cluster: RowCluster, row: Row, lowest: Expr, own_maximum: Expr) -> None:
    """Make the tokens from ``lowest`` on the candidates. ``own_maximum`` is that of this thread's."""
    row.is_marked[0] = True
    if own_maximum >= lowest:
        for_each_vector(cluster, [row], partial(_mark, cluster, row, lowest, _run_shift(cluster)))


@macro
def _mark(
    cluster: RowCluster, row: Row, lowest: Expr, shift: Expr, index: Expr, loaded: list[Buffer]
) -> None:
    largest = reduce(MAX.combine, [upcast(loaded[0][v]) for v in tuple(range(cluster.variant.vector))])
    bit = T.uint32(1) << T.cast(index // cluster.threads >> shift, "uint32")
    row.marks[0] |= T.Select(largest >= lowest, bit, T.uint32(0))


def _run_shift(cluster: RowCluster) -> Expr:
    """Return the logarithm of the vectors that share a mark."""
    shortest = ceil_div(cluster.width // cluster.variant.vector, cluster.threads * _MARK_BITS)
    return pin(32 - T.call_pure_extern("int32", "__clz", shortest - 1))


@macro
def _for_each_candidate(cluster: RowCluster, row: Row, body: Callable[[Expr, list[Buffer]], None]) -> None:
    if row.is_marked[0]:
        first, count = cluster.own_vectors()
        shift = _run_shift(cluster)
        values = T.alloc_local((cluster.variant.vector,), cluster.variant.dtype)
        pending = T.alloc_local((1,), "uint32")
        pending[0] = row.marks[0]
        while pending[0] != 0:
            start = pin(T.call_pure_extern("int32", "__ffs", pending[0]) - 1 << shift)
            pending[0] &= pending[0] - T.uint32(1)
            for step in T.unroll(T.min(1 << shift, count - start), unroll_factor=1):
                index = pin(first + (start + step) * cluster.threads)
                for v in T.vectorized(cluster.variant.vector):
                    values[v] = row.vectors[row.start + T.cast(index, "int64"), v]
                body(index, [values])
    else:
        for_each_vector(cluster, [row], body)


def reduce_row(
    cluster: RowCluster, row: Row, op: ReduceOp, initial: Expr, term: Callable[[Expr, Expr], Expr]
) -> Expr:
    """Return the reduction of ``term(token, value)`` over a row."""
    return cluster.reduce(reduce_own(cluster, row, op, initial, term), op)


@macro
def reduce_own(
    cluster: RowCluster, row: Row, op: ReduceOp, initial: Expr, term: Callable[[Expr, Expr], Expr]
) -> Expr:
    """The same over this thread's tokens."""
    accumulator = T.alloc_local((1,), initial.dtype)
    accumulator[0] = initial
    for_each_token(cluster, [row], partial(_accumulate, accumulator, op, term))
    return accumulator[0]


@macro
def _accumulate(
    accumulator: Buffer, op: ReduceOp, term: Callable[[Expr, Expr], Expr], token: Expr, values: list[Expr]
) -> None:
    accumulator[0] = op.combine(accumulator[0], term(token, values[0]))
