"""The two kernels, which are sequences of `stockham_pass`."""

from math import prod

import torch
from torch import Tensor

from tileops.core import Kernel, Program
from tileops.fft.kernels.boundaries import Boundary, boundaries
from tileops.fft.kernels.call_spec import FFTCall, FFTFwdInterface, Transform
from tileops.fft.kernels.factors import PRIMES, balanced_factors, prime_factors
from tileops.fft.kernels.stockham import Launch, Pass, stockham_pass
from tileops.tiles.host import dtype_name

_ROW_BYTES = (128 * 1024, 64 * 1024)  # Of one pass, at a power of two. Padding adds a sixteenth at most.
_MAX_MIXED_ROW = 4096  # Points of one pass at other lengths, where a thread needs more registers.
_MAX_COLUMN = 1024  # Points of each of several passes.
_SCRATCH_BYTES = 256 * 2**20  # Of each of two buffers, unless one row takes more.


class _PassesKernel(Kernel, FFTFwdInterface):
    replayable = True

    def __init__(self, transform: Transform, smem_budget: int, arch: int) -> None:
        self._dtype = transform.dtype
        self._max_row = next(n for n in _ROW_BYTES if n + n // 16 <= smem_budget) // transform.dtype.itemsize
        self._pdl = arch >= 90

    def _factors(self, length: int) -> list[int]:
        most = self._max_row if length.bit_count() == 1 else _MAX_MIXED_ROW
        return [length] if length <= most else balanced_factors(length, _MAX_COLUMN)

    def _passes(self, length: int, source: Boundary, target: Boundary) -> list[Program]:
        factors = self._factors(length)
        ends = [source, *[Boundary("complex", length)] * (len(factors) - 1), target]
        dtype = dtype_name(self._dtype.to_real())
        return [
            stockham_pass(Pass(dtype, length, points, prod(factors[:i]), ends[i], ends[i + 1], self._pdl))
            for i, points in enumerate(factors)
        ]


def _run(
    passes: list[Program],
    x: Tensor,
    y: Tensor,
    length: int,
    dtype: torch.dtype,
    spectrum: Tensor | None = None,
) -> None:
    """Launch the passes on as many rows at a time as the scratch between them holds."""
    rows = y.shape[0]
    most = rows if len(passes) == 1 else max(_SCRATCH_BYTES // (length * dtype.itemsize), 1)
    scratch = [y.new_empty((min(rows, most), length), dtype=dtype) for _ in passes[1:3]]
    start = 0
    while start < rows:
        between = [scratch[i % 2] for i in range(len(passes) - 1)]
        tensors = [x[start:], *between, y[start:]] if start else [x, *between, y]
        for i, one in enumerate(passes):
            one.on(y)(*Launch(tensors[i], tensors[i + 1], spectrum, min(rows - start, most)))
        start += most


class MixedRadixKernel(_PassesKernel):
    """A length with small factors. An even real one takes half as many points, where it can."""

    def __init__(self, transform: Transform, smem_budget: int, arch: int) -> None:
        super().__init__(transform, smem_budget, arch)
        packed = transform.kind != "c2c" and transform.length % 2 == 0
        if packed and transform.kind == "r2c":
            packed = len(self._factors(transform.length // 2)) == 1  # A CTA needs each point's mirror image.
        source, target = boundaries(transform, packed)
        self._length = source.length
        self._transform = self._passes(source.length, source, target)

    @classmethod
    def refusal(cls, call: FFTCall) -> str | None:
        if prime_factors(call.transform.length) is None:
            return f"takes a length with no prime factor above {max(PRIMES)}, got {call.transform.length}"
        return None

    def forward(self, x: Tensor, y: Tensor) -> None:
        _run(self._transform, x, y, self._length, self._dtype)


class BluesteinKernel(_PassesKernel):
    """Any other length, as a convolution with a chirp, through transforms of a power of two."""

    def __init__(self, transform: Transform, smem_budget: int, arch: int) -> None:
        super().__init__(transform, smem_budget, arch)
        self._padded = padded = 1 << (2 * transform.length - 2).bit_length()
        source, target = (end._replace(chirped=True) for end in boundaries(transform))
        spectrum = Boundary("complex", padded)
        self._filter = self._passes(
            padded, Boundary("filter", transform.length), spectrum._replace(scale=1 / padded)
        )
        self._convolution = self._passes(padded, source, spectrum)
        self._convolution += self._passes(padded, Boundary("product", padded), target)

    @classmethod
    def refusal(cls, call: FFTCall) -> str | None:
        if prime_factors(call.transform.length) is not None:
            return f"takes a length with a prime factor above {max(PRIMES)}, got {call.transform.length}"
        return None

    def forward(self, x: Tensor, y: Tensor) -> None:
        # The filter's spectrum is made anew each time, so that no call leaves memory behind.
        spectrum = y.new_empty((1, self._padded), dtype=self._dtype)
        _run(self._filter, x, spectrum, self._padded, self._dtype)
        _run(self._convolution, x, y, self._padded, self._dtype, spectrum)
