"""Scales, and conversions to and from FP8 and int8, as TileLang expressions."""

from typing import NamedTuple

from tileops.quantization.kernels.call_spec import MIN_AMAX, QMAX
from tileops.tiles import Expr, T, maths, pin
from tileops.tiles.maths import cuda, infinity, larger, upcast

PRELUDE = (
    maths.PRELUDE
    + r"""
#include <cuda_fp8.h>
__device__ __forceinline__ unsigned char to_float8_e4m3fn(float a) {
  return __nv_cvt_float_to_fp8(a, __NV_SATFINITE, __NV_E4M3);
}
__device__ __forceinline__ unsigned char to_int8(float a) {
  int code;
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(code) : "f"(a));
  return code;
}
__device__ __forceinline__ float from_float8_e4m3fn(unsigned char code) {
  return __half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3));
}
__device__ __forceinline__ float from_int8(unsigned char code) { return (signed char)code; }
"""
)


class Scale(NamedTuple):
    """A scale in registers, with what `divide` needs. ``finite`` is the value, or 0 if that is infinite."""

    value: Expr
    reciprocal: Expr
    finite: Expr


def prepare_scale(value: Expr) -> Scale:
    value = pin(value)
    reciprocal = pin(cuda("__frcp_rn", value))
    finite = pin(T.Select(value == infinity(), T.float32(0), value))
    return Scale(value, reciprocal, finite)


def scale_from_amax(amax: Expr, quant_dtype: str) -> Expr:
    """Return the scale that maps ``amax`` to the largest value of ``quant_dtype``."""
    return larger(amax, T.float32(MIN_AMAX)) * (1 / QMAX[quant_dtype])


def divide(value: Expr, scale: Scale) -> Expr:
    """Return ``value / scale`` as a division rounds it, in three instructions; NaN if it is infinite."""
    estimate = pin(value * scale.reciprocal)
    error = cuda("fmaf", estimate, scale.finite, -value)
    return pin(cuda("fmaf", -error, scale.reciprocal, estimate))


def quantize(value: Expr, scale: Scale, quant_dtype: str, *, may_overflow: bool = False) -> Expr:
    """Return the byte of ``value / scale``, rounded to the nearest and saturated.

    The quotient ``may_overflow`` float32 if the scale is given, and does not follow from the values.
    """
    scaled = divide(value, scale)
    if may_overflow:
        scaled = T.Select(T.isnan(scaled), value * scale.reciprocal, scaled)
    return T.call_pure_extern("uint8", f"to_{quant_dtype}", scaled)


def to_float(byte: Expr, quant_dtype: str) -> Expr:
    """Upcast a quantized value to float32."""
    return T.call_pure_extern("float32", f"from_{quant_dtype}", byte)


def thread_amax(values: list[Expr]) -> Expr:
    """Return the largest absolute value, or NaN if there is one. A tree keeps the dependent chain short."""
    pending = [T.abs(upcast(value)) for value in values]
    while len(pending) > 1:
        first, second, *others = pending
        pending = [*others, larger(first, second)]
    return pin(pending[0])
