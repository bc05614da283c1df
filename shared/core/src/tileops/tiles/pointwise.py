"""An elementwise kernel over up to three tensors and three scalars, with broadcasting.

Each thread computes one or two 16-byte vectors of the contiguous output, whatever its shape. It loads each
operand in place, with the access pattern that `broadcast` chose. No size is compiled in. From Hopper on, a
launch overlaps the end of the previous kernel (programmatic dependent launch).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tileops.tiles import maths
from tileops.tiles.broadcast import OPERANDS, RANK, Pattern
from tileops.tiles.language import Buffer, Expr, T, macro, pin, vectors_at, wait_for_previous

Formula = Callable[[Sequence[Expr], Sequence[Expr]], Expr]
"""Computes an output element from one element of each operand (None if it is absent) and the scalars."""


@dataclass(frozen=True)
class PointwiseConfig:
    """A CTA has ``threads`` threads, each of which computes ``depth`` vectors."""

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

    Launch it with the output, three operands, three scalars, and an `Arrangement`'s ``sizes``.

    Args:
        dtypes: The storage dtype of the output, and the dtype of the scalars.
        overlap: Whether to use programmatic dependent launch.
    """
    out_dtype = dtypes[0]
    scalar = T.dtype(dtypes[1])

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        out: T.ptr, a: T.ptr, b: T.ptr, c: T.ptr,
        scalar0: scalar, scalar1: scalar, scalar2: scalar,  # type: ignore[valid-type]
        numel: T.int64,
        size0: T.int64, magic0: T.int64, shift0: T.int64,
        size1: T.int64, magic1: T.int64, shift1: T.int64,
        size2: T.int64, magic2: T.int64, shift2: T.int64,
        a_stride0: T.int64, a_stride1: T.int64, a_stride2: T.int64, a_stride3: T.int64,
        b_stride0: T.int64, b_stride1: T.int64, b_stride2: T.int64, b_stride3: T.int64,
        c_stride0: T.int64, c_stride1: T.int64, c_stride2: T.int64, c_stride3: T.int64,
    ):
        offsets = _OffsetCalculator(
            pattern,
            numel,
            divisors=((size0, magic0, shift0), (size1, magic1, shift1), (size2, magic2, shift2)),
            strides=(
                (a_stride0, a_stride1, a_stride2, a_stride3),
                (b_stride0, b_stride1, b_stride2, b_stride3),
                (c_stride0, c_stride1, c_stride2, c_stride3),
            ),
        )
        operands = tuple([_operand_at(address, pattern, i) for i, address in enumerate((a, b, c))])
        output = vectors_at(out, pattern.vector, out_dtype)
        _schedule(name, formula, offsets, config, overlap, operands, (scalar0, scalar1, scalar2), output)
    # fmt: on

    return main


@dataclass(frozen=True)
class _OffsetCalculator:
    """Maps a linear index of the output to an offset in each operand.

    Attributes:
        divisors: A `fast_divisor` for the size of each axis but the outermost, the innermost first.
        strides: For each operand, its stride along each axis.
    """

    pattern: Pattern
    numel: Expr
    divisors: tuple[tuple[Expr, Expr, Expr], ...]
    strides: tuple[tuple[Expr, ...], ...]

    def as_index(self, value: Expr) -> Expr:
        return T.cast(value, self.pattern.index_type)

    def offset(self, operand: int, index: Expr) -> Expr:
        """Return the offset, in elements, at which an operand has its value for an output element."""
        strides = self.strides[operand]
        offset = 0
        for axis in range(min(self.pattern.rank, RANK) - 1):
            outer = maths.fast_divide(index, self.divisors[axis])
            coordinate = index - outer * self.as_index(self.divisors[axis][0])
            offset = offset + coordinate * self.as_index(strides[axis])
            index = outer
        return pin(offset + index * self.as_index(strides[self.pattern.rank - 1]))


def _operand_at(address: Expr, pattern: Pattern, operand: int) -> Buffer | None:
    """Return an operand as rows of what one load takes: a vector, or a single element."""
    layout = pattern.operands[operand]
    if layout is None:
        return None
    dtype, access = layout
    return vectors_at(address, pattern.vector if access in ("flat", "vector") else 1, dtype)


@macro
def _schedule(
    name: str,
    formula: Formula,
    offsets: _OffsetCalculator,
    config: PointwiseConfig,
    overlap: bool,
    operands: tuple[Buffer | None, ...],
    scalars: tuple[Expr, ...],
    output: Buffer,
) -> None:
    vector = offsets.pattern.vector
    numel = offsets.as_index(offsets.numel)
    steps = tuple(range(config.depth))
    tile_vectors = config.depth * config.threads
    grid = T.cast(T.ceildiv(offsets.numel, tile_vectors * vector), "int32")
    with T.Kernel(grid, threads=config.threads, prelude=maths.PRELUDE, name=name) as cta:
        # Prologue: the output vectors of this thread.
        loaded = tuple(
            [None if x is None else T.alloc_local((config.depth, vector), x.dtype) for x in operands]
        )
        results = T.alloc_local((vector,), output.dtype)
        first = offsets.as_index(cta) * tile_vectors + offsets.as_index(T.get_thread_binding())
        indices = tuple([pin(first + step * config.threads) for step in steps])
        wait_for_previous(overlap)  # Wait for the previous kernel of the stream.

        # Load. Only the last CTA checks its bounds, so that the others issue all their loads at once.
        if (offsets.as_index(cta) + 1) * (tile_vectors * vector) <= numel:
            for step in steps:
                for i in tuple(range(OPERANDS)):
                    _load(offsets, i, operands[i], indices[step], loaded[i], step, in_bounds=True)
        else:
            for step in steps:
                for i in tuple(range(OPERANDS)):
                    _load(offsets, i, operands[i], indices[step], loaded[i], step, in_bounds=False)

        # Compute and store. The last vector of the output may be partial.
        for step in steps:
            for v in T.unroll(vector):
                results[v] = formula(tuple([None if x is None else x[step, v] for x in loaded]), scalars)
            if (indices[step] + 1) * vector <= numel:
                for v in T.vectorized(vector):
                    output[indices[step], v] = results[v]
            else:
                for v in T.unroll(vector - 1):
                    if indices[step] * vector + v < numel:
                        output[indices[step], v] = results[v]


@macro
def _load(
    offsets: _OffsetCalculator,
    operand: int,
    source: Buffer,
    index: Expr,
    registers: Buffer,
    step: int,
    in_bounds: bool,
) -> None:
    """Load an operand's values for the output vector ``index``. Past the end, any of its elements will do."""
    layout = offsets.pattern.operands[operand]
    access = None if layout is None else layout[1]
    vector = offsets.pattern.vector
    last = offsets.as_index(offsets.numel) - 1
    if access == "flat":
        if in_bounds or (index + 1) * vector - 1 <= last:
            for v in T.vectorized(vector):
                registers[step, v] = source[index, v]
        else:
            for v in T.unroll(vector):
                registers[step, v] = 0
                if index * vector + v <= last:
                    registers[step, v] = source[index, v]
    elif access == "gathered":
        for v in T.unroll(vector):
            element = pin(index * vector + v if in_bounds else T.min(index * vector + v, last))
            registers[step, v] = source[offsets.offset(operand, element), 0]
    elif access is not None:
        # One offset serves the whole vector. Past the end it is that of element 0, in the index's dtype.
        start = pin(
            index * vector if in_bounds else T.Select(index * vector <= last, index * vector, last * 0)
        )
        offset = offsets.offset(operand, start)
        if access == "vector":
            for v in T.vectorized(vector):
                registers[step, v] = source[offset >> (vector.bit_length() - 1), v]
        else:
            value = pin(source[offset, 0])
            for v in T.unroll(vector):
                registers[step, v] = value
