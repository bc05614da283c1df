"""What a pool, or its gradient, is to the kernels that can serve it.

A kernel sees each tensor as ``(outer, *pooled axes, inner)``. With the channels first, they are part of
``outer``, and ``inner`` is 1. It gathers: each element of a *target* is reduced from elements of a *source*.
In the forward pass those are the output and the input. In the backward pass they are the input's gradient
and the output's, so no two threads add to one element.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tileops.core import CallSpec, KernelInterface


class Sliding(NamedTuple):
    """Windows at a fixed stride."""

    kernel: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        """The positions from a window's first tap to its last."""
        return (self.kernel - 1) * self.dilation + 1


class Packed(NamedTuple):
    """Chunks of packed sequences. The last one of a sequence may be shorter."""

    chunk_size: int


Axis = Sliding | Packed | Literal["adaptive", "whole"]
"""How windows lie along an axis. A ``whole`` axis is one window."""

Reduction = Literal["mean", "max", "argmax", "mean_bwd", "max_bwd"]


class Windows(NamedTuple):
    """The windows of a pool, without its sizes.

    Attributes:
        divisor: That of every mean; None if each window has its own.
        counts_padding: Whether a window's own divisor counts its taps in the padding.
    """

    axes: tuple[Axis, ...]
    divisor: int | None = None
    counts_padding: bool = False


class Extents(NamedTuple):
    """The sizes of a call. ``inputs`` and ``outputs`` are the pooled axes of the forward pass."""

    outer: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    inner: int


class Operands(NamedTuple):
    """The tensors of a call. All are contiguous, and start on a 16-byte boundary.

    Attributes:
        indices: Positions among the pooled axes, in int64: a further target of ``argmax``, and a further
            source of ``max_bwd``.
        cu_seqlens: The offsets of a `Packed` axis's sequences.
    """

    source: Tensor
    target: Tensor
    indices: Tensor | None = None
    cu_seqlens: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class PoolCall(CallSpec):
    """One reduction over windows.

    Attributes:
        planar: Whether ``inner`` is 1.
        alignment: The largest power of two, up to 8, that divides ``inner``.
        index_dtype: A type that holds each offset, with room to spare.
    """

    reduction: Reduction
    windows: Windows
    dtype: torch.dtype
    planar: bool
    alignment: int
    index_dtype: Literal["int32", "int64"]


class PoolFwdInterface(KernelInterface):
    request = PoolCall

    @abstractmethod
    def forward(self, operands: Operands, extents: Extents) -> None:
        """Fill the targets from the sources. Sums are in float32, and equal inputs give equal bits."""
