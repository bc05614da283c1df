"""Dequantizing MXFP4 in registers: E2M1 values, two a byte with the low half first, and an E8M0 scale for 32.

Hopper has no instruction for it. But the three bits of an E2M1 magnitude, placed at the bottom of a 16-bit
float's exponent and the top of its mantissa, are the same number times a power of two, subnormals included.

In bfloat16 one integer multiplication places both sign and magnitude. That power of two is 2^-126, which no
bfloat16 scale could make up for, so the weights stay 2^64 too small and `rescale` corrects the accumulator.
Scales from 2^-60 to 2^65 are exact in this way.
"""

from tileops.tiles import Expr, T

BLOCK = 32
"""How many values share a scale."""

# Pass as ``T.Kernel(prelude=)`` in a program that calls `multiplier` or `dequantize`.
PRELUDE = r"""
__device__ __forceinline__ unsigned e8m0_bfloat16(unsigned scale) {
  return min(scale + 62u, 255u) * 0x00800080u;
}
__device__ __forceinline__ unsigned e8m0_float16(unsigned scale) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(__uint_as_float(scale << 23)));
  return pair;
}
template <int Pair>
__device__ __forceinline__ unsigned e2m1_bfloat16(unsigned word, unsigned multiplier) {
  unsigned pair = (word >> Pair / 2 * 8) & (0x000f000fu << Pair % 2 * 4);
  asm("mul.lo.u32 %0, %0, %1;" : "+r"(pair) : "n"(0x1040 >> Pair % 2 * 4));
  pair &= 0x81c081c0u;
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(multiplier));
#else
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(multiplier), "r"(0x80008000u));
#endif
  return pair;
}
template <int Pair>
__device__ __forceinline__ unsigned e2m1_float16(unsigned word, unsigned multiplier) {
  word >>= Pair * 4;
  unsigned pair = (word << 9 & 0x0e000e00u) | (word << 12 & 0x80008000u);
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x74007400u));
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(multiplier));
  return pair;
}
"""


def multiplier(dtype: str, scale: Expr) -> Expr:
    """Return what `dequantize` takes for an E8M0 ``scale``, which is a ``uint32`` below 256."""
    return T.call_pure_extern("uint32", f"e8m0_{dtype}", scale)


def dequantize(dtype: str, word: Expr, pair: int, multiplier: Expr) -> Expr:
    """Return values ``pair`` and ``pair + 4`` of a word's eight, as two of ``dtype`` in a ``uint32``."""
    return T.call_pure_extern("uint32", f"e2m1_{dtype}<{pair}>", word, multiplier)


def rescale(dtype: str, acc: Expr) -> Expr:
    """Return the true value of a float32 accumulator over such weights."""
    return acc * T.float32(2.0**64) if dtype == "bfloat16" else acc
