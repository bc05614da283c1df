"""The threads that share a row: one CTA, or a cluster of them where the rows are too few to fill the GPU.

The row is read again for each pass, from L1 or L2.
"""

import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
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
    """A row that begins at vector ``start`` of a tensor."""

    vectors: Buffer
    start: Expr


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
    stride = cluster.ctas * THREADS
    first = pin(cluster.rank * THREADS + T.get_thread_binding())
    count = pin(T.truncdiv(cluster.width // vector - first + stride - 1, stride))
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
    """Call ``body(token, values)`` for this thread's tokens, in order, with a float32 from each row."""
    vector = cluster.variant.vector

    def for_vector(index: Expr, loaded: list[Buffer]) -> None:
        for v in range(vector):
            body(index * vector + v, [pin(upcast(values[v])) for values in loaded])

    for_each_vector(cluster, rows, for_vector)


@macro
def reduce_row(
    cluster: RowCluster, row: Row, op: ReduceOp, initial: Expr, term: Callable[[Expr, Expr], Expr]
) -> Expr:
    """Return the reduction of ``term(token, value)`` over a row."""
    accumulator = T.alloc_local((1,), initial.dtype)
    accumulator[0] = initial
    for_each_token(cluster, [row], partial(_accumulate, accumulator, op, term))
    return cluster.reduce(accumulator[0], op)


@macro
def _accumulate(
    accumulator: Buffer, op: ReduceOp, term: Callable[[Expr, Expr], Expr], token: Expr, values: list[Expr]
) -> None:
    accumulator[0] = op.combine(accumulator[0], term(token, values[0]))
