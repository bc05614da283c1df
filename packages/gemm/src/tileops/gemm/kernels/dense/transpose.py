"""The transposed copy of float32 matrices. A CTA passes a square through shared memory, a row for a warp."""

from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import program
from tileops.tiles import T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Int64, Pointer, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

_SIDE = WARP_SIZE
_WARPS = 4


class _Arguments(NamedTuple):
    source: Pointer
    copy: Pointer
    rows: Int32
    columns: Int32
    row_stride: Int64
    batch: Int32
    batch_stride: Int64


def transposed_copy(matrix: Tensor) -> Tensor:
    """Return ``matrix.mT``, contiguous. It may have a batch axis."""
    *batch, rows, columns = matrix.shape
    copy = matrix.new_empty(*batch, columns, rows)
    transpose().on(matrix)(matrix, copy, rows, columns, matrix.stride(-2), prod(batch), matrix.stride(0))
    return copy


@program(EXPLICIT_PASSES, by_address=True)
def transpose() -> Any:
    return prim_func(_Arguments, _schedule)


@macro
def _schedule(args: _Arguments) -> None:
    source = vectors_at(args.source, 1, "float32")
    copy = vectors_at(args.copy, 1, "float32")
    across = ceil_div(args.columns, _SIDE)
    squares = ceil_div(args.rows, _SIDE) * across
    with T.Kernel(args.batch * squares, threads=_WARPS * WARP_SIZE, name="transpose") as cta:
        square = T.alloc_shared((_SIDE, _SIDE + 1), "float32")  # The padding avoids bank conflicts.
        matrix = pin(T.cast(T.truncdiv(cta, squares), "int64"))
        in_matrix = pin(T.truncmod(cta, squares))
        first_row = pin(T.truncdiv(in_matrix, across) * _SIDE)
        first_column = pin(T.truncmod(in_matrix, across) * _SIDE)
        wait_for_previous(True)

        # Out of bounds, a load is clamped and its value dropped.
        for step in T.unroll(_SIDE // _WARPS):
            i = step * _WARPS + warp_id()
            row = T.cast(T.min(first_row + i, args.rows - 1), "int64")
            column = T.min(first_column + lane_id(), args.columns - 1)
            square[i, lane_id()] = source[matrix * args.batch_stride + row * args.row_stride + column, 0]
        T.sync_threads()  # Wait for the whole square.
        for step in T.unroll(_SIDE // _WARPS):
            j = step * _WARPS + warp_id()
            if T.And(first_column + j < args.columns, first_row + lane_id() < args.rows):
                row = matrix * args.columns + (first_column + j)
                copy[row * args.rows + (first_row + lane_id()), 0] = square[lane_id(), j]
