"""How the int4 kernels divide a weight among threads, and where GPTQ and AWQ store each value.

A thread has a tile of 8 rows (outputs) by 8 columns (inputs). That is eight packed words in either layout,
so it transposes in its registers. A CTA has 8 by 16 such tiles.
"""

from typing import NamedTuple

from tileops.quantization.kernels.call_spec import PACK_ORDER
from tileops.tiles import Buffer, Expr, T, pin
from tileops.tiles.language import vectors_at

EIGHT = tuple(range(8))
"""The rows, the columns or the words of a thread's tile. A loop over a tuple unrolls while it is traced."""
CTA_TILES_DOWN = 8
CTA_TILES_ACROSS = 16
THREADS = CTA_TILES_DOWN * CTA_TILES_ACROSS

MAGIC = 1.5 * 2**23
"""Adding it to a float32 rounds that to an integer, and leaves the integer in the low bits."""
MAGIC_BITS = 0x4B400000


class Int4Tensors(NamedTuple):
    """A weight and its checkpoint form, each as rows of one vector, and its size in thread tiles."""

    layout: str
    weight: Buffer
    qweight: Buffer
    scales: Buffer
    qzeros: Buffer
    tiles_down: Expr
    tiles_across: Expr

    @property
    def ctas_across(self) -> Expr:
        return T.ceildiv(self.tiles_across, CTA_TILES_ACROSS)

    @property
    def ctas(self) -> Expr:
        return self.ctas_across * T.ceildiv(self.tiles_down, CTA_TILES_DOWN)


def qweight_at(address: Expr, layout: str) -> Buffer:
    """Return ``qweight`` as vectors. Only GPTQ has a thread's words side by side."""
    return vectors_at(address, 4 if layout == "gptq" else 1, "uint32")


class ThreadTile(NamedTuple):
    """Which tile a thread has. Past an edge, ``row`` and ``column`` repeat the last one."""

    row: Expr
    column: Expr
    unclamped_row: Expr
    unclamped_column: Expr
    in_bounds: Expr


def thread_tile(tensors: Int4Tensors, cta: Expr, lanes_across: int) -> ThreadTile:
    """Return this thread's tile, where runs of ``lanes_across`` threads lie along a row."""
    thread = T.get_thread_binding()
    cta_row = pin(T.truncdiv(cta, tensors.ctas_across))
    cta_column = cta - cta_row * tensors.ctas_across
    run = thread // (lanes_across * CTA_TILES_DOWN)
    row = pin(cta_row * CTA_TILES_DOWN + thread // lanes_across % CTA_TILES_DOWN)
    column = pin(cta_column * CTA_TILES_ACROSS + run * lanes_across + thread % lanes_across)
    return ThreadTile(
        row=pin(T.min(row, tensors.tiles_down - 1)),
        column=pin(T.min(column, tensors.tiles_across - 1)),
        unclamped_row=row,
        unclamped_column=column,
        in_bounds=T.And(row < tensors.tiles_down, column < tensors.tiles_across),
    )


def offset_of(row: Expr, stride: Expr, column: Expr) -> Expr:
    """Return ``row * stride + column`` in 64 bits."""
    return pin(T.cast(row, "int64") * stride + column)


def qweight_offset(tensors: Int4Tensors, tile: ThreadTile, word: int) -> Expr:
    """Return where in ``qweight`` the vector lies that starts with that word of the tile."""
    if tensors.layout == "gptq":
        return offset_of(tile.column, 2 * tensors.tiles_down, 2 * tile.row + word // 4)
    return offset_of(8 * tile.column + word, tensors.tiles_down, tile.row)


def word_and_shift(layout: str, row: int, column: int) -> tuple[int, int]:
    """Return which of a tile's words holds one of its values, and at which bit."""
    if layout == "gptq":
        return row, 4 * PACK_ORDER[layout][column]
    return column, 4 * PACK_ORDER[layout][row]
