"""One warp's GEMMs with ``ldmatrix`` and ``mma.sync``, on any GPU from Ampere on.

A warp has 16 rows. Its accumulator is a local array of float32, laid out as WGMMA's is: register ``r`` of a
lane holds row ``lane // 4 + 8 * (r // 2 % 2)`` and column ``lane % 4 * 2 + column_of(r)``. An A fragment is a
local array of ``uint32``, each a pair of 16-bit values, in that same layout. So `pack_fragment` makes the
result of one GEMM the A operand of the next, without shared memory.
"""

from tileops.tiles.language import Buffer, Expr, T, macro, pin
from tileops.tiles.tile import SwizzledTile
from tileops.tiles.warp import lane_id

# Pass as ``T.Kernel(prelude=)`` in a program that calls `pack` or `pack_fragment`.
PRELUDE = r"""
__device__ __forceinline__ unsigned pack_float16(float low, float high) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
__device__ __forceinline__ unsigned pack_bfloat16(float low, float high) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
"""
PTX_TYPES = {"float16": "fp16", "bfloat16": "bf16"}


def column_of(register: Expr) -> Expr:
    """Return the column of an accumulator's register, counted from this thread's first column."""
    return register // 4 * 8 + register % 2


def pack(dtype: str, low: Expr, high: Expr) -> Expr:
    """Round two float32 values to a 16-bit ``dtype``, and return them as one ``uint32``."""
    return T.call_pure_extern("uint32", f"pack_{dtype}", low, high)


@macro
def pack_fragment(dtype: str, fragment: Buffer, acc: Buffer) -> None:
    """Set an A fragment to the values of an accumulator, rounded to ``dtype``."""
    for i in T.unroll(fragment.shape[0]):
        fragment[i] = pack(dtype, acc[2 * i], acc[2 * i + 1])


def ldmatrix(
    words: Buffer, at: Expr, count: int, tile: SwizzledTile, row: Expr, vector: Expr, transposed: bool = False
) -> Expr:
    """Load ``count`` 8 by 8 matrices into ``words[at:]``.

    Lane ``i`` names row ``i % 8`` of matrix ``i // 8`` by a ``row`` of the tile, which must equal ``i``
    modulo 8, and a 16-byte ``vector`` of that row.
    """
    source = T.access_ptr(tile.smem[pin(tile.byte(row, vector, lane_id() % 8))], "r", 16)
    return T.ptx_ldmatrix(int(transposed), count, source, T.access_ptr(words[at], "w", count))


@macro
def load_fragment(fragment: Buffer, tile: SwizzledTile, first_row: Expr) -> None:
    """Load 16 rows of a tile as an A fragment, which WGMMA takes too."""
    for k_step in T.unroll(fragment.shape[0] // 4):
        ldmatrix(fragment, 4 * k_step, 4, tile, first_row + lane_id() % 16, 2 * k_step + lane_id() // 16)


@macro
def m16n16k16(dtype: str, acc: Buffer, n_step: Expr, a: Buffer, k_step: Expr, b: Buffer) -> None:
    """Add one K step of ``a`` times the four words of ``b`` to 16 columns of ``acc``, in two instructions."""
    ptx_type = PTX_TYPES[dtype]
    for half in (0, 1):
        T.ptx_mma(
            *("float32", "m16n8k16", "row", "col", ptx_type, ptx_type, "fp32"),
            *(a.data, 4 * k_step, b.data, 2 * half, acc.data, 8 * n_step + 4 * half, T.bool(False)),
        )


@macro
def gemm_nt(dtype: str, acc: Buffer, a: Buffer, b: SwizzledTile, first_row: Expr, vector: Expr = 0) -> None:
    """``acc = a @ b.T``, as in Q K^T, over the part of ``b`` that starts at ``first_row`` and ``vector``."""
    b_fragment = T.alloc_local((4,), "uint32")
    for r in T.unroll(acc.shape[0]):
        acc[r] = 0
    for k_step in T.unroll(a.shape[0] // 4):
        for n_step in T.unroll(acc.shape[0] // 8):
            row = first_row + 16 * n_step + lane_id() // 16 * 8 + lane_id() % 8
            ldmatrix(b_fragment, 0, 4, b, row, vector + 2 * k_step + lane_id() // 8 % 2)
            m16n16k16(dtype, acc, n_step, a, k_step, b_fragment)


@macro
def gemm_nn_add(
    dtype: str, acc: Buffer, a: Buffer, b: SwizzledTile, first_row: Expr, vector: Expr = 0
) -> None:
    """``acc += a @ b``, as in P V, over the part of ``b`` that starts at ``first_row`` and ``vector``."""
    b_fragment = T.alloc_local((4,), "uint32")
    for k_step in T.unroll(a.shape[0] // 4):
        for n_step in T.unroll(acc.shape[0] // 8):
            row = first_row + 16 * k_step + lane_id() % 16
            ldmatrix(b_fragment, 0, 4, b, row, vector + 2 * n_step + lane_id() // 16, transposed=True)
            m16n16k16(dtype, acc, n_step, a, k_step, b_fragment)
