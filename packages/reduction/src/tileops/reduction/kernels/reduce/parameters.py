"""What the row and column reductions share: their programs' parameters, and their epilogue."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tileops.reduction.kernels.common.reducers import REDUCERS, Reducer
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.language import vectors_at
from tileops.tiles.maths import arithmetic_type, convert, rounded, upcast
from tileops.tiles.reduce import State, Values


class ReduceVariant(NamedTuple):
    """What a reduction is compiled for; see `ReduceCall`.

    Attributes:
        dtype: That of the input as it is stored; None if the input is an earlier launch's partial states.
        vector: The elements that a thread loads at once.
        pdl: Whether it uses programmatic dependent launch.
    """

    reducer: str
    dtype: str | None
    cast: str
    results: tuple[str, ...]
    vector: int
    pdl: bool


@dataclass(frozen=True)
class ReduceParams:
    """A program's parameters. See `Cut` for its sizes, and `Partition` for how threads divide them.

    Attributes:
        unroll: Vector loads that a thread has in flight.
        workspace: The partial states of a launch that is not the last, as one array for each word of a state.
            That array, like each of the ``results``, is ``(outer, splits, inner)``.
        inner: In vectors.
        stride: How far the input's outer slices lie apart: in elements along rows, in vectors down columns.
        is_last: Whether to store results, and not partial states.
        count: The number of elements that a result is of.
    """

    variant: ReduceVariant
    unroll: int
    reducer: Reducer
    x: Buffer
    results: list[Buffer]
    workspace: Buffer
    outer: Expr
    length: Expr
    inner: Expr
    stride: Expr
    log_group: Expr
    splits: Expr
    split_size: Expr
    is_last: Expr
    count: Expr

    def converted(self, element: Expr) -> Expr:
        """Return an element of the input as the reducer takes it."""
        return pin(rounded(element, self.variant.cast))


def define(variant: ReduceVariant, unroll: int, columns: int, body: Callable[[ReduceParams], None]) -> Any:
    """Return the ``T.prim_func`` of a reduction whose threads store ``columns`` results each."""
    input_dtype = variant.dtype or "uint32"
    storage_dtypes = ["uint8" if dtype == "bool" else dtype for dtype in variant.results]

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        x: T.ptr, result0: T.ptr, result1: T.ptr, result2: T.ptr, workspace: T.ptr,
        outer: T.int64, length: T.int64, inner: T.int64, stride: T.int64,
        log_group: T.int32, splits: T.int32, split_size: T.int32,
        is_last: T.int32, count: T.int64, param: T.float32,
    ):
        results = zip((result0, result1, result2), storage_dtypes, strict=False)
        body(ReduceParams(
            variant,
            unroll,
            REDUCERS[variant.reducer](arithmetic_type(variant.cast), param),
            vectors_at(x, variant.vector, input_dtype),
            [vectors_at(address, columns, dtype) for address, dtype in results],
            vectors_at(workspace, columns, "uint32"),
            outer, length, inner, stride, log_group, splits, split_size, is_last, count,
        ))
    # fmt: on

    return main


@macro
def store_state(p: ReduceParams, state: State, index: Expr) -> None:
    """Store a thread's results, or its partial states for the next launch, as the vector at ``index``."""
    if p.is_last != 0:
        by_column = [p.reducer.finalize(state.get(column), upcast(p.count)) for column in state.columns]
        for i, dtype in tuple(enumerate(p.variant.results)):
            _store_vector(p.results[i], index, [convert(results[i], dtype) for results in by_column])
    else:
        for word in state.words:
            array = p.outer * p.splits * p.inner * word
            _store_vector(p.workspace, array + index, [state.pack(column)[word] for column in state.columns])


@macro
def _store_vector(target: Buffer, index: Expr, values: Values) -> None:
    vector = T.alloc_local((len(values),), target.dtype)
    row = pin(index)
    for v in tuple(range(len(values))):
        vector[v] = values[v]
    for v in T.vectorized(len(values)):
        target[row, v] = vector[v]
