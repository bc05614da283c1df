"""Fast Fourier transforms of one axis."""

from tileops.fft.functional import fft, ifft, irfft, rfft
from tileops.fft.ops.transforms import FFTC2CFwdOp, FFTC2RBwdOp, FFTC2RFwdOp, FFTR2CBwdOp, FFTR2CFwdOp

__all__ = [
    "FFTC2CFwdOp",
    "FFTC2RBwdOp",
    "FFTC2RFwdOp",
    "FFTR2CBwdOp",
    "FFTR2CFwdOp",
    "fft",
    "ifft",
    "irfft",
    "rfft",
]
