"""The copy of an operand into rows that are padded with zeros, each of which starts a cache line."""

from typing import Any

from torch import Tensor

from tileops.core import program
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.language import EXPLICIT_PASSES, round_up, vectors_at, wait_for_previous

_VECTOR = 8
_LINE_ELEMENTS = 64
_THREADS = 256


def pitch_of(columns: int) -> int:
    """Return the length of a padded row."""
    return round_up(columns, _LINE_ELEMENTS)


def padded_copy(operand: Tensor, scratch: Tensor | None = None) -> Tensor:
    """Return a view of the operand's shape into a padded copy, which is new or lies in ``scratch``."""
    *batch_shape, rows, columns = operand.shape
    *batch_strides, row_stride, _ = operand.stride()
    batch_stride = batch_strides[0] if batch_shape else 0
    matrices = batch_shape[0] if batch_stride else 1  # One that the batch shares is copied once.
    pitch = pitch_of(columns)
    copy = operand.new_empty(matrices, rows, pitch) if scratch is None else scratch
    sizes = matrices * rows, rows, columns, pitch // _VECTOR
    pad_rows().on(operand)(operand, operand, copy, *sizes, batch_stride, row_stride)
    copy_batch_strides = [rows * pitch if stride else 0 for stride in batch_strides]
    return copy.as_strided(operand.shape, (*copy_batch_strides, pitch, 1))


@program(EXPLICIT_PASSES, by_address=True)
def pad_rows() -> Any:
    """The operand is passed twice, to be read as ``vectors`` and as ``elements``."""

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        vectors: T.ptr, elements: T.ptr, copy: T.ptr,
        total_rows: T.int32, rows: T.int32, columns: T.int32, pitch_vectors: T.int32,
        batch_stride: T.int64, row_stride: T.int64,
    ):
        _schedule(
            vectors_at(vectors, 4, "uint32"),
            vectors_at(elements, 1, "uint16"),
            vectors_at(copy, 4, "uint32"),
            total_rows, rows, columns, pitch_vectors, batch_stride, row_stride,
        )
    # fmt: on

    return main


@macro
def _schedule(
    vectors: Buffer,
    elements: Buffer,
    copy: Buffer,
    total_rows: Expr,
    rows: Expr,
    columns: Expr,
    pitch_vectors: Expr,
    batch_stride: Expr,
    row_stride: Expr,
) -> None:
    """A thread writes one vector, which it cuts from the two aligned vectors that it lies in."""
    with T.Kernel(T.ceildiv(total_rows * pitch_vectors, _THREADS), threads=_THREADS, name="pad_rows") as cta:
        loaded = T.alloc_local((8,), "uint32")
        result = T.alloc_local((4,), "uint32")
        target = pin(cta * _THREADS + T.get_thread_binding())
        row = pin(T.truncdiv(target, pitch_vectors))
        batch = pin(T.truncdiv(row, rows))
        column = pin((target - row * pitch_vectors) * _VECTOR)
        source = pin(
            T.cast(batch, "int64") * batch_stride + T.cast(row - batch * rows, "int64") * row_stride + column
        )
        wait_for_previous(True)
        if row < total_rows:
            if column + 2 * _VECTOR <= columns:
                # Two aligned loads, and a shift.
                for half in (0, 1):
                    vector = pin((source >> 3) + half)
                    for v in T.vectorized(4):
                        loaded[4 * half + v] = vectors[vector, v]
                shifted = _shift_words([loaded[i] for i in range(8)], pin(T.cast(source & 7, "uint32")))
                for i in (0, 1, 2, 3):
                    result[i] = shifted[i]
            else:
                # Near the end of a row the second vector might lie past the tensor, so load each element.
                for i in T.unroll(_VECTOR):
                    loaded[i] = T.if_then_else(
                        column + i < columns, T.cast(elements[source + i, 0], "uint32"), 0
                    )
                for i in T.unroll(4):
                    result[i] = loaded[2 * i] | loaded[2 * i + 1] << 16
            for v in T.vectorized(4):
                copy[target, v] = result[v]


def _shift_words(words: list[Expr], elements: Expr) -> list[Expr]:
    """Return the four words that begin so many 16-bit ``elements`` into eight words.

    Registers cannot be indexed at run time, so it shifts by two words, by one, and by half of one.
    """
    for distance in (2, 1):
        shifts = (elements & (2 * distance)) != 0
        pairs = zip(words, words[distance:], strict=False)
        words = [pin(T.Select(shifts, later, word)) for word, later in pairs]
    return [
        T.call_pure_extern("uint32", "__funnelshift_r", words[i], words[i + 1], elements << 4)
        for i in range(4)
    ]
