"""What the kernels are asked for.

Every call has three spatial axes. An image has the shape ``[B, C, D, H, W]``, and is dense in memory with
its channels either second or last. A kernel reads windows of a source image, and writes a target image.
"""

from abc import abstractmethod
from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

import torch
from torch import Tensor

from tileops.core import CallSpec, KernelInterface
from tileops.tiles import ceil_div

Padding = tuple[int, ...]
"""The zeros before each axis, in the forward pass."""


class Fused(NamedTuple):
    """The inputs of an `Epilogue`. ``residual`` and ``grad`` lie in memory as the target does."""

    bias: Tensor | None = None
    residual: Tensor | None = None
    grad: Tensor | None = None


class Window(NamedTuple):
    """The filter along one axis. It is compiled in.

    A transposed convolution takes the target's pixels in ``stride`` phases, by their index modulo the
    stride. A phase is a convolution of stride 1 with a part of the taps, so it multiplies no inserted zeros.
    """

    size: int
    stride: int
    dilation: int
    transposed: bool = False

    @property
    def phases(self) -> int:
        return self.stride if self.transposed else 1

    @property
    def tap_step(self) -> int:
        """The distance in the filter between the taps of a phase."""
        return self.phases // gcd(self.phases, self.dilation)

    @property
    def max_taps(self) -> int:
        """The most taps that a phase has."""
        return ceil_div(self.size, self.tap_step)

    @property
    def source_stride(self) -> int:
        """The distance in the source between the windows of a phase."""
        return 1 if self.transposed else self.stride

    @property
    def source_step(self) -> int:
        """The distance in the source between the taps of a phase."""
        return -self.dilation // gcd(self.stride, self.dilation) if self.transposed else self.dilation


class Epilogue(NamedTuple):
    """``activation(accumulator + bias + residual)``; or with ``derivative``, its slope times a gradient."""

    bias: bool = False
    residual: bool = False
    activation: str | None = None
    derivative: bool = False


@dataclass(frozen=True, kw_only=True)
class ConvCall(CallSpec):
    """A convolution. For the gradients of the weight and the bias, it is the forward pass.

    Attributes:
        source_channels: Those of one group, as are ``target_channels``.
        channels_last: The target's memory format.
        pixels: Those of the target, over the whole batch.
        tf32: Whether float32 operands may be rounded to TF32.
    """

    dtype: torch.dtype
    windows: tuple[Window, ...]
    groups: int
    source_channels: int
    target_channels: int
    channels_last: bool
    epilogue: Epilogue
    pixels: int
    tf32: bool = False

    @property
    def dynamic_fields(self) -> tuple[str, ...]:
        return ("pixels",)

    @property
    def is_depthwise(self) -> bool:
        return self.source_channels == self.target_channels == 1

    @property
    def taps(self) -> int:
        return prod(window.size for window in self.windows)


class ConvFwdInterface(KernelInterface):
    """The convolution, or its transpose."""

    request = ConvCall

    @abstractmethod
    def forward(self, source: Tensor, weight: Tensor, target: Tensor, padding: Padding, fused: Fused) -> None:
        """Write all of ``target``. ``weight`` has any strides, and is that of the forward pass."""


class ConvWeightBwdInterface(KernelInterface):
    """The gradient of the weight."""

    request = ConvCall

    @abstractmethod
    def forward(self, grad: Tensor, source: Tensor, padding: Padding) -> Tensor:
        """Return it, contiguous, given the target's gradient. It has the same bits on each run."""


class ConvBiasBwdInterface(KernelInterface):
    """The gradient of the bias."""

    request = ConvCall

    @abstractmethod
    def forward(self, grad: Tensor) -> Tensor:
        """Return the sum of each channel of the target's gradient, with the same bits on each run."""
