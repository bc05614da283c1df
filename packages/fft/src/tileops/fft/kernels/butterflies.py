"""Complex numbers in registers: roots of unity, and small DFTs unrolled while a program is traced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from tileops.fft.kernels.factors import PRIMES
from tileops.tiles import Buffer, Expr, T, macro, pin

_EXACT_IN_FLOAT32 = 2**24


@dataclass(frozen=True)
class Complex:
    """Two expressions. Arithmetic builds larger ones, so one that is used twice is `pinned` first."""

    real: Expr
    imag: Expr

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Complex") -> "Complex":
        real = self.real * other.real - self.imag * other.imag
        return Complex(real, self.real * other.imag + self.imag * other.real).pinned()

    def pinned(self) -> "Complex":
        return Complex(pin(self.real), pin(self.imag))

    def constant(self, value: complex) -> "Complex":
        """Return a number in the dtype of this one, rounded once from float64."""
        number = getattr(T, str(self.real.dtype))
        return Complex(number(value.real), number(value.imag))

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def scaled(self, factor: float) -> "Complex":
        number = self.constant(factor).real
        return self if factor == 1 else Complex(self.real * number, self.imag * number)

    def rotated(self, power: int, order: int) -> "Complex":
        """Return it times ``exp(-2 pi i power / order)``. A quarter turn takes no instruction."""
        quarters, rest = divmod(4 * power, order)
        turned = self
        for _ in range(quarters % 4):
            turned = Complex(turned.imag, -turned.real)
        angle = math.pi / 2 * rest / order
        return turned * self.constant(complex(math.cos(angle), -math.sin(angle))) if rest else turned

    def where(self, condition: Expr, other: "Complex") -> "Complex":
        real = T.Select(condition, self.real, other.real)
        return Complex(real, T.Select(condition, self.imag, other.imag)).pinned()


@macro
def load(pairs: Buffer, index: Expr) -> Complex:
    """Read a number from global or shared memory, as one vector."""
    registers = T.alloc_local((2,), pairs.dtype)
    at = pin(index)
    for part in T.vectorized(2):
        registers[part] = pairs[at, part]
    return Complex(registers[0], registers[1])


@macro
def store(pairs: Buffer, index: Expr, value: Complex, valid: Expr) -> None:
    registers = T.alloc_local((2,), pairs.dtype)
    at = pin(index)
    registers[0] = value.real
    registers[1] = value.imag
    if valid:
        for part in T.vectorized(2):
            pairs[at, part] = registers[part]


@macro
def root(power: Expr, order: int, dtype: str) -> Complex:
    """Return ``exp(-2 pi i power / order)``, for a ``power`` from 0 to ``order``.

    ``sincospi`` takes half turns, so it is right to an ulp if their number is exact, as at a power of two.
    Otherwise that number comes from float64, between -1 and 1, and is rounded once.
    """
    parts = T.alloc_local((2,), dtype)
    if dtype == "float32" and order.bit_count() == 1 and order <= _EXACT_IN_FLOAT32:
        parts[0] = T.cast(power, dtype) * T.float32(-2 / order)
    else:
        centred = T.Select(power > order // 2, power - order, power)
        parts[0] = T.cast(T.cast(centred, "float64") * T.float64(-2 / order), dtype)
    function = "sincospif" if dtype == "float32" else "sincospi"
    T.call_extern("handle", function, parts[0], T.address_of(parts[1]), T.address_of(parts[0]))
    return Complex(parts[0], parts[1])


def twiddled(values: Sequence[Complex], step: Expr, order: int, first: Expr = None) -> list[Complex]:
    """Return each ``values[i]`` times the `root` of ``first + i * step``.

    Only the roots at powers of two are evaluated. Any other is the product of those of its index's bits, so
    its error does not grow with ``order``, as that of a recurrence would.
    """
    dtype = str(values[0].real.dtype)
    roots = [None if first is None else root(pin(first), order, dtype)]
    while len(roots) < len(values):
        factor = root(pin(step * len(roots)), order, dtype)
        roots += [factor if lower is None else lower * factor for lower in roots[: len(values) - len(roots)]]
    return [value if one is None else value * one for value, one in zip(values, roots, strict=True)]


def dft(values: Sequence[Complex]) -> list[Complex]:
    """Return the forward transform, by Cooley-Tukey down to primes."""
    size = len(values)
    if size == 1:
        return list(values)
    if size == 2:
        return [(values[0] + values[1]).pinned(), (values[0] - values[1]).pinned()]
    if size in PRIMES:
        return _odd_dft(values)
    radix = 4 if size % 4 == 0 and size > 4 else next(prime for prime in PRIMES if size % prime == 0)
    parts = [dft(values[i::radix]) for i in range(radix)]
    combined = [dft([parts[i][k].rotated(i * k, size) for i in range(radix)]) for k in range(size // radix)]
    return [bins[i] for i in range(radix) for bins in combined]


def _odd_dft(values: Sequence[Complex]) -> list[Complex]:
    """Mirrored points share their cosines and sines, and so do mirrored bins."""
    size = len(values)
    half = range(1, size // 2 + 1)
    sums = {j: (values[j] + values[-j]).pinned() for j in half}
    differences = {j: (values[j] - values[-j]).pinned() for j in half}
    bins = {0: reduce(add, sums.values(), values[0]).pinned()}
    for k in half:
        angles = {j: 2 * math.pi * (j * k % size) / size for j in half}
        even = reduce(add, (sums[j].scaled(math.cos(angles[j])) for j in half), values[0]).pinned()
        odd = reduce(add, (differences[j].scaled(math.sin(angles[j])) for j in half)).pinned().rotated(1, 4)
        bins[k] = (even + odd).pinned()
        bins[size - k] = (even - odd).pinned()
    return [bins[k] for k in range(size)]
