"""What an elementwise call is to the kernels that can serve it. All tensors are on ``call.device``."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tileops.core import CallSpec, KernelInterface
from tileops.tiles.broadcast import Pattern

Kind = Literal["tensor", "number"] | None


@dataclass(frozen=True, kw_only=True)
class PointwiseCall(CallSpec):
    """One of the family's `formulas`, for each element of the broadcast operands.

    Attributes:
        kinds: Whether each argument of the formula is a tensor or a scalar; None for one that is absent.
        common: The dtype to which the tensors are promoted.
        dtype: The dtype of the output.
    """

    formula: str
    kinds: tuple[Kind, ...]
    common: torch.dtype
    dtype: torch.dtype
    pattern: Pattern


class PointwiseFwdInterface(KernelInterface):
    """A formula, element by element."""

    request = PointwiseCall

    @abstractmethod
    def forward(
        self,
        shape: tuple[int, ...],
        sizes: Sequence[int],
        tensors: Sequence[Tensor | None],
        numbers: Sequence[float],
    ) -> Tensor:
        """Return a new contiguous tensor of ``shape``.

        ``tensors`` and ``numbers`` are the formula's tensor and scalar arguments, in order. The tensors have
        any strides and alignment, as ``call.pattern`` and ``sizes`` describe; see `tileops.tiles.broadcast`.
        """


@dataclass(frozen=True, kw_only=True)
class GatedCall(CallSpec):
    """Rows of ``2 * width`` elements: the gate, and then ``up``, which it multiplies.

    Attributes:
        activation: ``silu``, ``gelu`` or ``gelu_tanh``.
        apart: Whether gate and up are separate tensors.
    """

    activation: str
    width: int
    dtype: torch.dtype
    apart: bool = False


class GatedFwdInterface(KernelInterface):
    """``activation(gate) * up``, computed in float32 and rounded once."""

    request = GatedCall

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """Return a new contiguous tensor. Each row of ``x`` is contiguous, and aligned to 16 bytes."""


class GatedBwdInterface(KernelInterface):
    """The gradient of `GatedFwdInterface`."""

    request = GatedCall

    @abstractmethod
    def forward(self, grad_y: Tensor, x: Tensor) -> Tensor:
        """Return a new contiguous tensor like ``x``. Both inputs have rows as in the forward pass."""


class GatedPairFwdInterface(KernelInterface):
    """`GatedFwdInterface`, with gate and up as separate tensors."""

    request = GatedCall

    @abstractmethod
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        """Return a new tensor. All are contiguous."""


class GatedPairBwdInterface(KernelInterface):
    """The gradients of `GatedPairFwdInterface`."""

    request = GatedCall

    @abstractmethod
    def forward(self, grad_y: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """Return new tensors. All are contiguous."""


@dataclass(frozen=True, kw_only=True)
class DropoutCall(CallSpec):
    """Each element is dropped with probability ``p``."""

    p: float
    dtype: torch.dtype


class DropoutFwdInterface(KernelInterface):
    """Dropout, with the random bits that `tileops.elementwise.reference.dropout_fwd` takes."""

    request = DropoutCall

    @abstractmethod
    def forward(self, x: Tensor, seed: Tensor) -> Tensor:
        """Return a new tensor like ``x``, which is contiguous."""
