"""An FP8 (e4m3) KV cache: conversions, and the GEMMs of `mma` with a B that a warp upcasts in registers.

A tile holds two FP8 values in each 16-bit element, so ``ldmatrix`` gives a thread four in a word. Of K those
are four neighbouring columns, and Q's columns are permuted to match. Of V they are two columns of two keys,
so of each 16 columns of O, the accumulator holds the even ones first and then the odd ones.
"""

from tileops.tiles import Buffer, Expr, T, macro, maths, mma
from tileops.tiles.tile import SwizzledTile
from tileops.tiles.warp import lane_id

_PRELUDE = r"""
#include <cuda_fp8.h>
__device__ __forceinline__ unsigned widen_float16(unsigned codes) {
  __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3);
  return *reinterpret_cast<unsigned*>(&pair);
}
__device__ __forceinline__ unsigned widen_bfloat16(unsigned codes) {
  float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
  return pack_bfloat16(pair.x, pair.y);
}
template <typename Value>
__device__ __forceinline__ unsigned narrow(unsigned low, unsigned high, float scale) {
  const Value *a = reinterpret_cast<Value*>(&low), *b = reinterpret_cast<Value*>(&high);
  auto codes = [=](const Value* v) -> unsigned {
    return __nv_cvt_float2_to_fp8x2({float(v[0]) / scale, float(v[1]) / scale}, __NV_SATFINITE, __NV_E4M3);
  };
  return codes(a) | codes(b) << 16;
}
"""


def prelude(fp8_cache: bool = False) -> str:
    """Return the CUDA that an attention kernel needs, with or without this module's."""
    return maths.PRELUDE + mma.PRELUDE + (_PRELUDE if fp8_cache else "")


def quantize(dtype: str, low: Expr, high: Expr, scale: Expr) -> Expr:
    """Return the word of four FP8 values that are nearest to two words of ``dtype`` over ``scale``."""
    name = "half_t" if dtype == "float16" else "cutlass::bfloat16_t"
    return T.call_pure_extern("uint32", f"narrow<{name}>", low, high, scale)


def upcast_adjacent(dtype: str, word: Expr, half: Expr) -> Expr:
    """Return bytes 0 and 1 of a word, or for a ``half`` of 1 bytes 2 and 3, as a word of ``dtype``."""
    return _upcast(dtype, word, 0x10 + half * 0x22)


def _upcast_strided(dtype: str, word: Expr, odd: Expr) -> Expr:
    """The same of bytes 0 and 2, or of the ``odd`` ones."""
    return _upcast(dtype, word, 0x20 + odd * 0x11)


def _upcast(dtype: str, word: Expr, selector: Expr) -> Expr:
    pair = T.call_pure_extern("uint32", "__byte_perm", word, 0, selector)
    return T.call_pure_extern("uint32", f"widen_{dtype}", pair)


def q_word(i: Expr) -> tuple[Expr, Expr]:
    """Return the vector of a query, and the word in it, that are this thread's word ``i`` of that row."""
    return i // 2 * 2 + lane_id() % 4 // 2, lane_id() % 2 * 2 + i % 2


def output_column(i: Expr) -> Expr:
    """Return the column of this thread's accumulator element ``i`` of a row of O."""
    return i // 4 * 16 + lane_id() % 4 * 4 + i % 2 * 2 + i // 2 % 2


@macro
def gemm_nt(dtype: str, acc: Buffer, a: Buffer, b: SwizzledTile, first_row: Expr, vector: Expr) -> None:
    """`mma.gemm_nt`, where ``vector`` counts 8 FP8 values."""
    quantized = T.alloc_local((2,), "uint32")
    b_fragment = T.alloc_local((4,), "uint32")
    for r in T.unroll(acc.shape[0]):
        acc[r] = 0
    for k_step in T.unroll(a.shape[0] // 4):
        for n_step in T.unroll(acc.shape[0] // 8):
            mma.ldmatrix(quantized, 0, 2, b, first_row + 16 * n_step + lane_id() % 16, vector // 2 + k_step)
            for r in T.unroll(4):
                b_fragment[r] = upcast_adjacent(dtype, quantized[r // 2], r % 2)
            mma.m16n16k16(dtype, acc, n_step, a, k_step, b_fragment)


@macro
def gemm_nn_add(dtype: str, acc: Buffer, a: Buffer, b: SwizzledTile, first_row: Expr, vector: Expr) -> None:
    """`mma.gemm_nn_add`, likewise."""
    quantized = T.alloc_local((2,), "uint32")
    b_fragment = T.alloc_local((4,), "uint32")
    for k_step in T.unroll(a.shape[0] // 4):
        for n_step in T.unroll(acc.shape[0] // 8):
            row = first_row + 16 * k_step + lane_id() % 16
            mma.ldmatrix(quantized, 0, 2, b, row, vector // 2 + n_step, transposed=True)
            for r in T.unroll(4):
                b_fragment[r] = _upcast_strided(dtype, quantized[r % 2], r // 2)
            mma.m16n16k16(dtype, acc, n_step, a, k_step, b_fragment)
