"""What the two reducing schedules share: their programs' parameters, and where a finished state goes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tileops.reduction.kernels.reducers import REDUCERS, Reducer
from tileops.reduction.kernels.states import States
from tileops.tiles import T, macro, pin
from tileops.tiles.language import vectors_at
from tileops.tiles.maths import arithmetic_type, convert, rounded, wide


class Variant(NamedTuple):
    """The facts of a call that a program is compiled for; see `ReduceCall`.

    Attributes:
        dtype: That of the source as it is stored; None if it is the states of an earlier launch.
    """

    reducer: str
    dtype: str | None
    cast: str
    results: tuple[str, ...]
    vector: int
    depth: int
    overlap: bool


@dataclass(frozen=True)
class Launch:
    """A program's parameters.

    Attributes:
        inner: In vectors, and so is ``stride`` down columns: how far the source's outer slices lie apart.
        final: Whether to write results, and else ``scratch``: for each word of a state, an array of them.
            Either is ``(outer, parts, inner)``.
        count: How many elements a result is of.
    """

    variant: Variant
    reducer: Reducer
    source: Any
    results: Any
    scratch: Any
    outer: Any
    length: Any
    inner: Any
    stride: Any
    shift: Any
    parts: Any
    span: Any
    final: Any
    count: Any

    def value(self, element: Any) -> Any:
        return pin(rounded(element, self.variant.cast))


def define(variant: Variant, written: int, schedule: Callable[[Launch], None]) -> Any:
    """Return the ``T.prim_func`` of a schedule whose threads write ``written`` columns each."""
    read, stored = (
        variant.dtype or "uint32",
        ["uint8" if dtype == "bool" else dtype for dtype in variant.results],
    )

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        source: T.ptr, first: T.ptr, second: T.ptr, third: T.ptr, scratch: T.ptr,
        outer: T.int64, length: T.int64, inner: T.int64, stride: T.int64,
        shift: T.int32, parts: T.int32, span: T.int32,
        final: T.int32, count: T.int64, number: T.float32,
    ):
        schedule(Launch(
            variant,
            REDUCERS[variant.reducer](arithmetic_type(variant.cast), number),
            vectors_at(source, variant.vector, read),
            [vectors_at(at, written, kind) for at, kind in zip((first, second, third), stored, strict=False)],
            vectors_at(scratch, written, "uint32"),
            outer, length, inner, stride, shift, parts, span, final, count,
        ))
    # fmt: on

    return main


@macro
def write(launch: Launch, states: States, place: Any) -> None:
    """Write a thread's states, or their results, as the vector at ``place``."""
    columns, dtypes = states.columns, launch.variant.results
    if launch.final != 0:
        finished = [launch.reducer.finish(states.get(column), wide(launch.count)) for column in columns]
        for at in tuple(range(len(dtypes))):
            _put(launch.results[at], place, [convert(results[at], dtypes[at]) for results in finished])
    else:
        for word in states.words:
            array = launch.outer * launch.parts * launch.inner * word
            _put(launch.scratch, array + place, [states.packed(column)[word] for column in columns])


@macro
def _put(target: Any, place: Any, values: Any) -> None:
    held, at = T.alloc_local((len(values),), target.dtype), pin(place)
    for v in tuple(range(len(values))):
        held[v] = values[v]
    for v in T.vectorized(len(values)):
        target[at, v] = held[v]
