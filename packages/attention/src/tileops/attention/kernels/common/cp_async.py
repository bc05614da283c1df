"""Loading tiles of heads with ``cp.async``, into the swizzled layout that TMA would give them."""

from collections.abc import Sequence

from tileops.attention.kernels.common.arguments import VECTOR
from tileops.attention.kernels.common.problem import HeadTensor
from tileops.attention.kernels.common.sequences import SeqInfo
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.tile import SwizzledTile


def load_vector(smem: Buffer, byte: Expr, tensor: HeadTensor, vector: Expr, in_bounds: Expr) -> Expr:
    """Start to copy a vector to a ``byte`` of shared memory, or zeros if it is not ``in_bounds``."""
    words = T.view(smem, (smem.shape[0] // 4,), str(tensor.vectors.dtype))
    target = T.access_ptr(words[byte >> 2], "w", 4)
    source = T.access_ptr(tensor.vectors[vector, 0], "r", 4)
    return T.ptx_cp_async(target, source, 4, in_bounds)


@macro
def load_tiles(
    tiles: Sequence[tuple[SwizzledTile, HeadTensor]], seq: SeqInfo, first_row: Expr, head: Expr, threads: int
) -> None:
    """Have the CTA start to copy the same rows of several tensors, with zeros out of bounds.

    Eight threads take a row, one vector each of every panel.
    """
    thread = T.get_thread_binding()
    rows = tiles[0][0].rows
    rows_at_once = threads // 8
    for iteration in T.unroll(ceil_div(rows, rows_at_once)):
        row = iteration * rows_at_once + thread // 8
        if rows % rows_at_once == 0 or row < rows:
            outer, token = seq.locate(pin(T.min(first_row + row, seq.length - 1)))
            for tile, tensor in tuple(tiles):
                start = tensor.index(outer, token, head)
                vectors = tensor.dim // VECTOR
                for panel in T.unroll(ceil_div(vectors, 8)):
                    vector = panel * 8 + thread % 8
                    in_bounds = T.And(first_row + row < seq.length, vector < vectors)
                    source = start + T.cast(T.min(vector, vectors - 1), "int64")
                    load_vector(tile.smem, tile.byte(row, vector, thread // 8 % 8), tensor, source, in_bounds)
