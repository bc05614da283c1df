"""The layout of the tiles that one program leaves in scratch memory for another.

A stored tile is 8 by 8 core matrices of 128 bytes, which WGMMA and ``ldmatrix`` read without a swizzle. So a
warp writes one whole cache line from each word of a fragment, and the tile is copied to shared memory as it
is. A ``cp.async`` that spreads a cache line over the rows of a swizzled tile takes eight times as long.
"""

from dataclasses import dataclass

from tileops.linear_attention.kernels.chunk.problem import CHUNK
from tileops.tiles import Buffer, Expr, T, wgmma
from tileops.tiles.mma import PTX_TYPES
from tileops.tiles.tile import OperandTile, SwizzledTile

# In vectors of 16 bytes, as a descriptor counts too: to the next core matrix along a row, and down a column.
_ACROSS = 8
_DOWN = CHUNK


def stored_vector(row: Expr, vector: Expr) -> Expr:
    """Return where a row's vector lies in a stored tile."""
    return row // 8 * _DOWN + vector * _ACROSS + row % 8


@dataclass(frozen=True)
class StoredTile(SwizzledTile):
    """A stored tile in shared memory."""

    def byte(self, row: Expr, vector: Expr, row_mod_8: Expr) -> Expr:
        return self.offset + (row // 8 * _DOWN + vector * _ACROSS + row_mod_8) * 16

    def issue(self, acc: Buffer, dtype: str, a: Buffer, k_major: bool, accumulate: bool) -> None:
        """`wgmma.issue` with this tile as B."""
        k_stride, n_stride = (_ACROSS, _DOWN) if k_major else (_DOWN, _ACROSS)
        # The descriptor of a K-major tile has a 1 where the stride on K goes.
        start = wgmma.make_descriptor(OperandTile(None, True, CHUNK, CHUNK, self.offset), self.smem)
        form = ("float32", f"m{CHUNK}n{CHUNK}k16", k_major, PTX_TYPES[dtype], PTX_TYPES[dtype], "fp32")
        T.evaluate(T.warpgroup_arrive())
        for k_step in range(CHUNK // 16):
            low_half = T.cast(start + ((k_stride - 1 << 16) + 2 * k_step * k_stride), "uint32")
            b = T.uint64(n_stride << 32), low_half
            scale_d = int(accumulate or k_step > 0)
            T.evaluate(T.ptx_wgmma_rs(*form, a.data, 4 * k_step, *b, acc.data, 0, scale_d, 1, 1))
        T.evaluate(T.warpgroup_commit_batch())
