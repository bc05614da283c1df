"""The products of `strips` with keys and values that are FP8 codes, which a warp widens in its registers.

A tile holds pairs of codes, so a thread's word has four. For keys those are four neighbouring columns, and
the queries are read in that order too. For values they are two columns of two keys, so a block of sums has
the even columns of 16 and the next has the odd ones.
"""

from typing import Any

from tileops.attention.kernels import strips
from tileops.attention.kernels.scores import lane
from tileops.attention.kernels.strips import Strips
from tileops.tiles import T, macro, pin

PRELUDE = r"""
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


def prelude_for(coded: bool) -> str:
    return strips.PRELUDE + PRELUDE * coded


def narrow(dtype: str, low: Any, high: Any, scale: Any) -> Any:
    """Return the word of codes nearest to two words of values over ``scale``."""
    name = "half_t" if dtype == "float16" else "cutlass::bfloat16_t"
    return T.call_pure_extern("uint32", f"narrow<{name}>", low, high, scale)


def query_word(i: Any) -> tuple[Any, Any]:
    """Return the vector of a query, and the word in it, that this thread takes in place of vector ``i``."""
    return i // 2 * 2 + lane() % 4 // 2, lane() % 2 * 2 + i % 2


def column_of(i: Any) -> Any:
    """Return the column of this thread's sum number ``i`` of a row."""
    return i // 4 * 16 + lane() % 4 * 4 + i % 2 * 2 + i // 2 % 2


def widened(dtype: str, word: Any, selector: Any) -> Any:
    """Return as a word of values the two codes whose bytes in ``word`` the ``selector`` names."""
    return T.call_pure_extern(
        "uint32", f"widen_{dtype}", T.call_pure_extern("uint32", "__byte_perm", word, 0, selector)
    )


def _load(words: Any, tile: Strips, first: Any, vector: Any, transposed: bool) -> Any:
    source = T.access_ptr(tile.arena[pin(tile.byte(first + lane() % 16, vector, lane() % 8))], "r", 16)
    return T.ptx_ldmatrix(int(transposed), 2, source, T.access_ptr(words[0], "w", 2))


@macro
def dot_rows(dtype: str, sums: Any, left: Any, tile: Strips, first: Any, vector: Any) -> None:
    """`strips.dot_rows`, where ``vector`` counts 8 codes."""
    words, right = T.alloc_local((2,), "uint32"), T.alloc_local((4,), "uint32")
    for r in T.unroll(sums.shape[0]):
        sums[r] = 0
    for step in T.unroll(left.shape[0] // 4):
        for at in T.unroll(sums.shape[0] // 8):
            _load(words, tile, first + 16 * at, vector // 2 + step, False)
            for r in T.unroll(4):
                right[r] = widened(dtype, words[r // 2], 0x10 + r % 2 * 0x22)
            strips.multiply(dtype, sums, at, left, step, right)


@macro
def add_rows(dtype: str, sums: Any, weights: Any, tile: Strips, first: Any, vector: Any) -> None:
    """`strips.add_rows`, likewise."""
    words, right = T.alloc_local((2,), "uint32"), T.alloc_local((4,), "uint32")
    for step in T.unroll(weights.shape[0] // 4):
        for at in T.unroll(sums.shape[0] // 8):
            _load(words, tile, first + 16 * step, vector // 2 + at, True)
            for r in T.unroll(4):
                right[r] = widened(dtype, words[r % 2], 0x20 + r // 2 * 0x11)
            strips.multiply(dtype, sums, at, weights, step, right)
