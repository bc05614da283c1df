"""The arithmetic of `dot` on FP8 weights with block scales.

A thread has 16 weights of each row, so eight neighbouring lanes share a block's scale, and a group of the
activations. They quantize that group as the FP8 GEMMs would get it, which spares a launch before each GEMV.
Both operands are then upcast to float16, in which they are exact.
"""

from tileops.quantization.kernels import scaling
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.maths import upcast
from tileops.tiles.reduce import MAX, warp_reduce

BLOCK = 128
"""The side of a block of weights, and the length of a group of activations."""
VECTOR = 16
"""The weights in one load."""
BLOCK_LANES = BLOCK // VECTOR

PRELUDE = (
    scaling.PRELUDE
    + r"""
__device__ __forceinline__ unsigned upcast_e4m3x2(unsigned word) {
  __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(word, __NV_E4M3);
  return *reinterpret_cast<unsigned*>(&pair);
}
__device__ __forceinline__ unsigned round_to_e4m3x2(float low, float high) {
  return upcast_e4m3x2(__nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3));
}
"""
)


@macro
def multiply(acc: Buffer, weights: Buffer, scales: list[Expr], x: Buffer, x_dtype: str) -> None:
    """Add the products of one vector of each row, whose blocks have ``scales``, to ``acc``."""
    rows = tuple(range(len(scales)))
    a = T.alloc_local((4,), "uint32")
    b = T.alloc_local((VECTOR // 2,), "uint32")
    products = T.alloc_local((4,), "float32")

    values = [pin(_activation(x, i, x_dtype)) for i in tuple(range(VECTOR))]
    amax = warp_reduce(scaling.thread_amax(values), MAX, BLOCK_LANES)
    x_scale = scaling.prepare_scale(scaling.scale_from_amax(amax, "float8_e4m3fn"))
    for pair in tuple(range(VECTOR // 2)):
        scaled = [scaling.divide(values[2 * pair + i], x_scale) for i in (0, 1)]
        b[pair] = T.call_pure_extern("uint32", "round_to_e4m3x2", *scaled)

    for first_row in rows[::2]:
        for r in T.unroll(4):
            products[r] = 0
        for word in tuple(range(VECTOR // 4)):
            for i in (0, 1, 2, 3):
                a[i] = T.call_pure_extern(
                    "uint32", "upcast_e4m3x2", weights[first_row + i % 2, word] >> 16 * (i // 2)
                )
            T.ptx_mma(
                *("float32", "m16n8k16", "row", "col", "fp16", "fp16", "fp32"),
                *(a.data, 0, b.data, 2 * word, products.data, 0, T.bool(False)),
            )
        for i in (0, 1, 2, 3):
            acc[2 * first_row + i] += products[i] * x_scale.value * scales[first_row + i // 2]


def _activation(words: Buffer, i: int, dtype: str) -> Expr:
    if dtype == "float32":
        return T.reinterpret(words[i], dtype)
    return upcast(T.reinterpret(T.cast(words[i // 2] >> 16 * (i % 2), "uint16"), dtype))
