"""Functions of one element, as expressions. NaN and infinity give what they give in torch.

A kernel that moves 16-bit values at a copy's speed has some 25 instructions to spend on each, and several of
CUDA's own functions take more. `Quick` has fast approximations with a relative error of about 1e-5, a
fiftieth of a float16 ulp.
"""

import math
from functools import reduce
from typing import NamedTuple

from tileops.tiles.arguments import Int32, Int64
from tileops.tiles.language import Expr, T, pin

FP8_MAX = 448
MIN_AMAX = 2.0**-100
"""The least magnitude to quantize by, so that even the scale of zeros can be divided by."""

# Pass as ``T.Kernel(prelude=)`` in a program that calls `larger`, `smaller` or `exp_flushed`.
PRELUDE = r"""
__device__ __forceinline__ float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ __forceinline__ float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ __forceinline__ float exp2_flushed(float a) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
"""

# Pass in its place in a program that calls `flushing_maths_for`.
FLUSHING_PRELUDE = (
    PRELUDE
    + r"""
__device__ __forceinline__ float reciprocal_flushed(float a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
"""
)

_SMALL = 2**-5  # Below this, three terms of a series are better than a difference from 1.
# log2(erfc(a)) / a, as a minimax fit. Its product with a falls all the way to -inf, so it needs no clamp.
_ERFC = (-1.62792784, -0.91780272, -0.151263286, 0.033070839, -4.92374682e-3, 4.34106526e-4, -1.68359773e-5)
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(5))
_PI = (3.1415927410125732, -8.742277657347586e-8, -3.4302490200117637e-15)  # As a sum of float32 values.
_ROUNDER = 1.5 * 2**23  # Adding it leaves a float32 no fraction, and the integer in its low bits.


def upcast(value: Expr) -> Expr:
    """Return ``value`` in float32."""
    return T.cast(value, "float32")


def is_float(dtype: object) -> bool:
    return "float" in str(dtype)


def arithmetic_type(dtype: str) -> str:
    """Return the type in which values of ``dtype`` are computed."""
    return "float32" if is_float(dtype) else "int64" if dtype == "int64" else "int32"


def convert(value: Expr, dtype: str) -> Expr:
    """Return ``value`` in ``dtype``, where ``bool`` is a byte of 0 or 1."""
    if str(value.dtype) == dtype != "bool":
        return value
    if dtype == "bool":
        truth = value if str(value.dtype) == "bool" else convert(value, arithmetic_type(value.dtype)) != 0
        return T.Select(truth, T.uint8(1), T.uint8(0))
    return T.cast(upcast(value) if is_float(value.dtype) or is_float(dtype) else value, dtype)


def rounded(value: Expr, dtype: str) -> Expr:
    """Return what a tensor of ``dtype`` would hold of ``value``, in its `arithmetic_type`."""
    return convert(convert(value, dtype), arithmetic_type(dtype))


def cuda(name: str, *values: Expr) -> Expr:
    """Call a CUDA function of floats."""
    return T.call_pure_extern(
        "float32", name, *[T.float32(v) if type(v) in (int, float) else v for v in values]
    )


def infinity() -> Expr:
    return T.infinity("float32")


def not_a_number() -> Expr:
    return T.reinterpret(T.uint32(0x7FFFFFFF), "float32")


def larger(a: Expr, b: Expr) -> Expr:
    """Return the maximum, which propagates NaN."""
    return cuda("max_or_nan", a, b) if is_float(a.dtype) else T.max(a, b)


def smaller(a: Expr, b: Expr) -> Expr:
    """Return the minimum, which propagates NaN."""
    return cuda("min_or_nan", a, b) if is_float(a.dtype) else T.min(a, b)


def exp_flushed(x: Expr) -> Expr:
    """Return ``exp(x)`` in two instructions, with denormal results flushed to zero."""
    return cuda("exp2_flushed", x * math.log2(math.e))


class Divisor(NamedTuple):
    """A `fast_divisor` as launch arguments."""

    value: Int32
    multiplier: Int64
    shift: Int32

    @classmethod
    def of(cls, value: int) -> "Divisor":
        return cls(*fast_divisor(value))


class WideDivisor(NamedTuple):
    """A `Divisor` that may pass 2**31. A size that nothing is divided by needs only ``value``."""

    value: Int64 = 1
    multiplier: Int64 = 0
    shift: Int32 = 0

    @classmethod
    def of(cls, value: int) -> "WideDivisor":
        return cls(*fast_divisor(value))


def fast_divisor(divisor: int) -> tuple[int, int, int]:
    """On the host, return a divisor of at least 1 with its magic multiplier and shift, for `fast_divide`."""
    shift = (divisor - 1).bit_length()
    multiplier = (((1 << shift) - divisor) << 32) // divisor + 1
    return divisor, multiplier, shift


def fast_divide(index: Expr, by: Expr) -> Expr:
    """Divide an index by a `fast_divisor`: in 32 bits that takes three instructions, and not twenty."""
    divisor, multiplier, shift = by
    if str(index.dtype) == "int64":
        return pin(T.truncdiv(index, divisor))
    low = T.cast(index, "uint32")
    high = T.call_pure_extern("uint32", "__umulhi", low, T.cast(multiplier, "uint32"))
    return pin(T.cast((high + low) >> T.cast(shift, "uint32"), "int32"))


def _polynomial(coefficients: tuple[float, ...], x: Expr) -> Expr:
    return reduce(lambda total, term: cuda("fmaf", total, x, term), reversed(coefficients))


class Precise:
    """CUDA's own functions, which torch calls too."""

    def divide(self, a: Expr, b: Expr) -> Expr:
        return cuda("__fdiv_rn", a, b)

    def exp(self, x: Expr) -> Expr:
        return cuda("expf", x)

    def expm1(self, x: Expr) -> Expr:
        return cuda("expm1f", x)

    def log(self, x: Expr) -> Expr:
        return cuda("logf", x)

    def log1p(self, x: Expr) -> Expr:
        return cuda("log1pf", x)

    def pow(self, x: Expr, y: Expr) -> Expr:
        return cuda("powf", x, y)

    def sin(self, x: Expr) -> Expr:
        return cuda("sinf", x)

    def cos(self, x: Expr) -> Expr:
        return cuda("cosf", x)

    def tanh(self, x: Expr) -> Expr:
        return cuda("tanhf", x)

    def erf(self, x: Expr) -> Expr:
        return cuda("erff", x)

    def normal_cdf(self, x: Expr) -> Expr:
        return 0.5 + 0.5 * self.erf(x * math.sqrt(0.5))

    def sigmoid(self, x: Expr) -> Expr:
        return self.divide(1, 1 + self.exp(-x))


class Quick(Precise):
    """Fast approximations for a result of 16 bits. `divide` takes divisors up to 2**126, and infinity."""

    def divide(self, a: Expr, b: Expr) -> Expr:
        return cuda("__fdividef", a, b)

    def exp(self, x: Expr) -> Expr:
        return cuda("__expf", x)

    def expm1(self, x: Expr) -> Expr:
        return T.Select(T.abs(x) < _SMALL, x * _polynomial((1, 1 / 2, 1 / 6), x), self.exp(x) - 1)

    def log(self, x: Expr) -> Expr:
        return self._log(x, x - 1)

    def log1p(self, x: Expr) -> Expr:
        return self._log(x + 1, x)

    def pow(self, x: Expr, y: Expr) -> Expr:
        ordinary = T.And(T.And(x > 0, x < infinity()), T.abs(y) <= 32)
        return T.if_then_else(ordinary, cuda("exp2f", y * cuda("__log2f", x)), super().pow(x, y))

    def sin(self, x: Expr) -> Expr:
        return T.if_then_else(T.abs(x) < 2**17, self._shifted_sin(x, 0), super().sin(x))

    def cos(self, x: Expr) -> Expr:
        return T.if_then_else(T.abs(x) < 2**17, self._shifted_sin(x, 0.5), super().cos(x))

    def tanh(self, x: Expr) -> Expr:
        series = x * _polynomial((1, -1 / 3), x * x)
        return T.Select(T.abs(x) < _SMALL, series, 1 - self.divide(2, self.exp(2 * x) + 1))

    def erf(self, x: Expr) -> Expr:
        large = cuda("copysignf", 1 - self._erfc(T.abs(x)), x)
        return T.Select(T.abs(x) < 2**-7, x * (2 / math.sqrt(math.pi)), large)

    def normal_cdf(self, x: Expr) -> Expr:
        tail = 0.5 * self._erfc(T.abs(x) * math.sqrt(0.5))
        return T.Select(x < 0, tail, 1 - tail)

    def _log(self, x: Expr, x_minus_one: Expr) -> Expr:
        series = x_minus_one * _polynomial((1, -1 / 2, 1 / 3), x_minus_one)
        return T.Select(T.abs(x_minus_one) < _SMALL, series, cuda("__logf", x))

    def _erfc(self, magnitude: Expr) -> Expr:
        return cuda("exp2f", magnitude * _polynomial(_ERFC, magnitude))

    def _shifted_sin(self, x: Expr, phase: float) -> Expr:
        """Return ``sin(x + phase * pi)``, after a Cody-Waite reduction by multiples of pi."""
        if phase:
            biased = pin(cuda("__fadd_rn", cuda("fmaf", x, 1 / math.pi, phase), _ROUNDER))
        else:
            biased = pin(cuda("fmaf", x, 1 / math.pi, _ROUNDER))
        multiple = cuda("__fadd_rn", biased, -_ROUNDER)
        multiple = cuda("__fadd_rn", multiple, -phase) if phase else multiple
        reduced = pin(reduce(lambda angle, part: cuda("fmaf", multiple, -part, angle), _PI, x))
        sine = T.reinterpret(reduced * _polynomial(_SINE, reduced * reduced), "uint32")
        return T.reinterpret(sine ^ (T.reinterpret(biased, "uint32") << 31), "float32")


QUICK = Quick()


def maths_for(dtype: str) -> Precise:
    """Return the functions that are good enough for a result of ``dtype``."""
    return QUICK if dtype in ("float16", "bfloat16") else Precise()


class _Flushing(Quick):
    def sigmoid(self, x: Expr) -> Expr:
        return cuda("reciprocal_flushed", 1 + exp_flushed(-x))


def flushing_maths_for(dtype: str) -> Precise:
    """`maths_for`, with a 16-bit sigmoid of four instructions, which flushes denormal results to zero."""
    return Precise() if dtype == "float32" else _Flushing()


# Compatibility only: the older names, which released kernels import.

wide = upcast
divider = fast_divisor
quotient = fast_divide
