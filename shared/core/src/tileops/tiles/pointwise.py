"""A function of up to three tensors and three numbers, element by element, with broadcasting.

A thread makes one or two 16-byte vectors of the contiguous result, whatever its shape, and reads each operand
where it lies in the way that `broadcast` found. No size is compiled in. A launch begins while the previous
kernel ends.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tileops.tiles import maths
from tileops.tiles.broadcast import OPERANDS, RANK, Pattern
from tileops.tiles.language import T, macro, pin, vectors_at, wait_for_previous

Formula = Callable[[Sequence[Any], Sequence[Any]], Any]
"""From an element of each operand, or None, and the numbers, to an element of the result."""


@dataclass(frozen=True)
class PointwiseConfig:
    """Each of a block's ``threads`` makes ``depth`` vectors."""

    threads: int
    depth: int


CONFIGS = tuple(PointwiseConfig(threads, depth) for depth in (1, 2) for threads in (256, 128))


def define(
    name: str,
    formula: Formula,
    pattern: Pattern,
    dtypes: tuple[str, str],
    config: PointwiseConfig,
    overlap: bool,
) -> Any:
    """Return the ``T.prim_func``, for a program that takes addresses.

    Launch it with the result, three operands, three numbers, and an `Arrangement`'s ``sizes``.

    Args:
        dtypes: That of the result as it is stored, and that of the numbers.
    """
    number = T.dtype(dtypes[1])

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        result: T.ptr, a: T.ptr, b: T.ptr, c: T.ptr,
        first: number, second: number, third: number,  # type: ignore[valid-type]
        count: T.int64,
        size0: T.int64, factor0: T.int64, shift0: T.int64,
        size1: T.int64, factor1: T.int64, shift1: T.int64,
        size2: T.int64, factor2: T.int64, shift2: T.int64,
        a0: T.int64, a1: T.int64, a2: T.int64, a3: T.int64,
        b0: T.int64, b1: T.int64, b2: T.int64, b3: T.int64,
        c0: T.int64, c1: T.int64, c2: T.int64, c3: T.int64,
    ):
        walk = _Walk(
            pattern,
            count,
            ((size0, factor0, shift0), (size1, factor1, shift1), (size2, factor2, shift2)),
            ((a0, a1, a2, a3), (b0, b1, b2, b3), (c0, c1, c2, c3)),
        )
        sources = tuple([_source(pattern, at, address) for at, address in enumerate((a, b, c))])
        target = vectors_at(result, pattern.vector, dtypes[0])
        _schedule(name, formula, walk, config, overlap, sources, (first, second, third), target)
    # fmt: on

    return main


@dataclass(frozen=True)
class _Walk:
    pattern: Pattern
    count: Any
    dividers: Any
    strides: Any

    def index(self, value: Any) -> Any:
        return T.cast(value, self.pattern.index_type)

    def offset(self, operand: int, position: Any) -> Any:
        """Return where an operand has the element for a position in the result."""
        total = 0
        for axis in range(min(self.pattern.rank, RANK) - 1):
            above = maths.quotient(position, self.dividers[axis])
            along = position - above * self.index(self.dividers[axis][0])
            total, position = total + along * self.index(self.strides[operand][axis]), above
        return pin(total + position * self.index(self.strides[operand][self.pattern.rank - 1]))


def _source(pattern: Pattern, at: int, address: Any) -> Any:
    operand = pattern.operands[at]
    if operand is None:
        return None
    return vectors_at(address, pattern.vector if operand[1] in ("flat", "vector") else 1, operand[0])


@macro
def _schedule(
    name: str,
    formula: Formula,
    walk: _Walk,
    config: PointwiseConfig,
    overlap: bool,
    sources: Any,
    numbers: Any,
    target: Any,
) -> None:
    vector, count, steps = walk.pattern.vector, walk.index(walk.count), tuple(range(config.depth))
    blocks = T.cast(T.ceildiv(walk.count, config.threads * config.depth * vector), "int32")
    with T.Kernel(blocks, threads=config.threads, prelude=maths.PRELUDE, name=name) as block:
        held = tuple([None if s is None else T.alloc_local((config.depth, vector), s.dtype) for s in sources])
        results = T.alloc_local((vector,), target.dtype)
        start = walk.index(block) * (config.depth * config.threads) + walk.index(T.get_thread_binding())
        places = tuple([pin(start + step * config.threads) for step in steps])
        wait_for_previous(overlap)
        # Only the last block checks its bounds as it reads, so that the others' loads all start together.
        if (walk.index(block) + 1) * (config.depth * config.threads * vector) <= count:
            for step in steps:
                for at in tuple(range(OPERANDS)):
                    _read(walk, at, sources[at], places[step], held[at], step, True)
        else:
            for step in steps:
                for at in tuple(range(OPERANDS)):
                    _read(walk, at, sources[at], places[step], held[at], step, False)
        for step in steps:
            for v in T.unroll(vector):
                results[v] = formula(tuple([None if h is None else h[step, v] for h in held]), numbers)
            if (places[step] + 1) * vector <= count:
                for v in T.vectorized(vector):
                    target[places[step], v] = results[v]
            else:
                for v in T.unroll(vector - 1):
                    if places[step] * vector + v < count:
                        target[places[step], v] = results[v]


@macro
def _read(walk: _Walk, at: int, source: Any, place: Any, held: Any, step: int, inside: bool) -> None:
    """Read what an operand has for one vector of the result. Past the end, any of its elements will do."""
    operand, vector, last = walk.pattern.operands[at], walk.pattern.vector, walk.index(walk.count) - 1
    access = None if operand is None else operand[1]
    if access == "flat":
        if inside or (place + 1) * vector - 1 <= last:
            for v in T.vectorized(vector):
                held[step, v] = source[place, v]
        else:
            for v in T.unroll(vector):
                held[step, v] = 0
                if place * vector + v <= last:
                    held[step, v] = source[place, v]
    elif access == "gathered":
        for v in T.unroll(vector):
            position = pin(place * vector + v if inside else T.min(place * vector + v, last))
            held[step, v] = source[walk.offset(at, position), 0]
    elif access is not None:
        first = pin(place * vector if inside else T.Select(place * vector <= last, place * vector, last * 0))
        offset = walk.offset(at, first)
        if access == "vector":
            for v in T.vectorized(vector):
                held[step, v] = source[offset >> (vector.bit_length() - 1), v]
        else:
            element = pin(source[offset, 0])
            for v in T.unroll(vector):
                held[step, v] = element
