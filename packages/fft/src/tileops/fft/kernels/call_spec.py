"""What a transform is to the kernels that can serve it."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tileops.core import CallSpec, KernelInterface

Kind = Literal["c2c", "r2c", "c2r"]


class Transform(NamedTuple):
    """A discrete Fourier transform. The spectrum of a real signal has its first ``length // 2 + 1`` bins.

    Attributes:
        dtype: The complex dtype in which it computes.
        inverse: Whether the exponent is positive. It is for ``c2r``, and is not for ``r2c``.
        scale: The factor of every result.
        edge_scale: A further factor of the bins that a real signal's spectrum has only once: the first, and
            an even length's last. Their imaginary parts are ignored.
    """

    kind: Kind
    length: int
    dtype: torch.dtype
    inverse: bool
    scale: float
    edge_scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class FFTCall(CallSpec):
    """One transform, of any number of rows."""

    transform: Transform


class FFTFwdInterface(KernelInterface):
    request = FFTCall

    @abstractmethod
    def forward(self, x: Tensor, y: Tensor) -> None:
        """Write the transform of each row of the matrix ``x`` to that of ``y``.

        Both are contiguous, and start on a 16-byte boundary. Equal rows give equal bits.
        """
