"""From the index of an output tile to its place in the result."""

from tileops.tiles import Expr, T, macro, pin


@macro
def rasterize(index: Expr, m_tiles: Expr, n_tiles: Expr, swizzle: int) -> tuple[Expr, Expr, Expr]:
    """Return the batch index of tile number ``index``, and which tile it is along M and along N.

    The order covers a band of ``swizzle`` tiles along M at a time, column by column. Tiles that run together
    thus read a compact part of both operands, which stays in L2.
    """
    batch = pin(T.truncdiv(index, m_tiles * n_tiles))
    in_batch = pin(index - batch * m_tiles * n_tiles)
    band_start = pin(T.truncdiv(in_batch, T.min(m_tiles, swizzle) * n_tiles) * swizzle)
    in_band = pin(in_batch - band_start * n_tiles)
    band_height = pin(T.min(m_tiles - band_start, swizzle))
    n_tile = pin(T.truncdiv(in_band, band_height))
    m_tile = pin(band_start + in_band - n_tile * band_height)
    return batch, m_tile, n_tile


def tile_start(tile: Expr, block: Expr, size: Expr) -> Expr:
    """Return where tile number ``tile`` starts, for tiles of ``block`` on an axis of ``size``.

    TMA is several times slower out of bounds. So a last tile that would cross the edge is shifted back to
    overlap the one before, and stores some of the same values again.
    """
    return pin(T.max(T.min(tile * block, size - block), 0))
