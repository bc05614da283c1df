"""What a normalisation is to the kernels that can serve it.

All tensors of a call are on ``call.device`` and start on a 16-byte boundary. Those shaped like ``x`` have
``call.dtype``; the others are contiguous and have ``call.param_dtype``. Arithmetic is in float32.
``rstd`` is the reciprocal of the standard deviation.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tileops.core import CallSpec, KernelInterface


class RowForm(NamedTuple):
    """Which norm it is, and which optional tensors the call passes.

    Attributes:
        centered: Whether the mean is subtracted, as in layer norm.
        offset: What is added to the weight.
        addend: Whether there is a residual, or in the backward pass a gradient of the sum.
    """

    centered: bool
    weight: bool
    bias: bool
    offset: int
    addend: bool


@dataclass(frozen=True, kw_only=True)
class RowNormCall(CallSpec):
    """Rows of ``width`` elements, each normalised by itself."""

    width: int
    dtype: torch.dtype
    param_dtype: torch.dtype
    form: RowForm
    eps: float


@dataclass(frozen=True, kw_only=True)
class RowNormBwdCall(RowNormCall):
    """``form.bias`` says whether the gradient of a bias is needed."""

    needs_weight: bool


class RowNormFwdInterface(KernelInterface):
    """``normalise(x + residual) * (weight + offset) + bias``."""

    request = RowNormCall

    @abstractmethod
    def forward(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the result, and the rounded sum if there is a residual; both new and contiguous.

        Args:
            x: Any shape that can be viewed as dense rows, a multiple of 16 bytes apart. So is ``residual``.
            weight: One row; or several, each for an equal run of the rows of ``x``. So is ``bias``.
        """


class RowNormBwdInterface(KernelInterface):
    """The gradients of `RowNormFwdInterface`, for one row of weights."""

    request = RowNormBwdCall

    @abstractmethod
    def forward(
        self, grad_y: Tensor, grad_sum: Tensor | None, x: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return new gradients of ``x``, and of weight and bias as ``(width,)`` or None if not needed.

        ``x`` is what was normalised, and ``grad_sum`` is added to its gradient. Both, and ``grad_y``, are
        rows as in the forward pass, of which there may be none.
        """


class AdaNormZeroFwdInterface(KernelInterface):
    """``gate * (layer_norm(x) * (1 + scale) + shift)``."""

    request = RowNormCall

    @abstractmethod
    def forward(self, x: Tensor, scale: Tensor, shift: Tensor, gate: Tensor) -> Tensor:
        """Return a new tensor like ``x``. The others have a row for each of its samples."""


@dataclass(frozen=True, kw_only=True)
class AdaNormBwdCall(RowNormBwdCall):
    """``gated`` says whether there is a gate."""

    gated: bool


class AdaNormBwdInterface(KernelInterface):
    """The gradients of adaptive layer norm, with or without the gate of `AdaNormZeroFwdInterface`."""

    request = AdaNormBwdCall

    @abstractmethod
    def forward(
        self, grad_y: Tensor, x: Tensor, scale: Tensor, shift: Tensor | None, gate: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Return new gradients of ``x``, scale, shift, and any gate. ``shift`` is passed with ``gate``."""


@dataclass(frozen=True, kw_only=True)
class ChannelNormCall(CallSpec):
    """A contiguous ``x`` of ``(batch, channels, plane)``, where ``plane`` stands for any further axes.

    Attributes:
        groups: How many groups a sample's channels form; None in batch norm, where each channel has one mean.
        running: Whether the call passes running statistics, or in the backward pass whether it used them.
        silu: Whether a SiLU follows a group norm.
        channels_last: Whether a group norm's ``x`` is ``(batch, plane, channels)`` instead.
    """

    batch: int
    channels: int
    plane: int
    dtype: torch.dtype
    param_dtype: torch.dtype
    groups: int | None = None
    weight: bool = False
    bias: bool = False
    running: bool = False
    momentum: float = 0.0
    eps: float = 0.0
    silu: bool = False
    channels_last: bool = False

    @property
    def dynamic_fields(self) -> tuple[str, ...]:
        return ("batch",)


class GroupNormFwdInterface(KernelInterface):
    """Each group of channels of each sample, normalised by itself."""

    request = ChannelNormCall

    @abstractmethod
    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Return a new tensor like ``x``. ``weight`` and ``bias`` are ``(channels,)``."""


class FusedGroupNormFwdInterface(KernelInterface):
    """`GroupNormFwdInterface` for a call with ``silu`` or ``channels_last``, which that one never gets."""

    request = ChannelNormCall

    @abstractmethod
    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Return a new tensor like ``x``. ``weight`` and ``bias`` are ``(channels,)``."""


class GroupNormBwdInterface(KernelInterface):
    """The gradients of either kind of group norm."""

    request = ChannelNormCall

    @abstractmethod
    def forward(
        self, grad_y: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return new gradients of ``x``, which may be empty, and of the weight and bias that the call has."""


class BatchNormTrainFwdInterface(KernelInterface):
    """Each channel, normalised by its statistics over the batch."""

    request = ChannelNormCall

    @abstractmethod
    def forward(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a new tensor like ``x``, and the batch's mean and ``rstd`` in float32.

        The others are ``(channels,)``. The running statistics are updated in place, unless ``x`` is empty.
        """


class BatchNormInferFwdInterface(KernelInterface):
    """Each channel, normalised by its running statistics."""

    request = ChannelNormCall

    @abstractmethod
    def forward(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a new tensor like ``x``, and the running mean and ``rstd`` in float32.

        The others are ``(channels,)``. The running statistics are always passed, and nothing is written.
        """


class BatchNormBwdInterface(KernelInterface):
    """The gradients of either kind of batch norm."""

    request = ChannelNormCall

    @abstractmethod
    def forward(
        self, grad_y: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return new gradients of ``x``, and of the weight and bias that the call has.

        ``mean`` and ``rstd`` are in float32, as the forward pass returned them.
        """


@dataclass(frozen=True, kw_only=True)
class GatedNormCall(CallSpec):
    """Rows of ``width`` elements and their gates. The weight has ``groups`` rows, which are taken in turn."""

    width: int
    groups: int
    dtype: torch.dtype
    param_dtype: torch.dtype
    activation: str
    norm_before_gate: bool
    eps: float


class GatedNormFwdInterface(KernelInterface):
    """``rms_norm(x) * weight * activation(z)``, or ``rms_norm(x * activation(z)) * weight``."""

    request = GatedNormCall

    @abstractmethod
    def forward(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        """Return a new tensor like ``x``. That and ``z`` have any strides, and ``groups * width`` columns."""


class GatedNormBwdInterface(KernelInterface):
    """The gradients of `GatedNormFwdInterface`."""

    request = GatedNormCall

    @abstractmethod
    def forward(self, grad_y: Tensor, x: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return new gradients of ``x``, ``z`` and ``weight``. There may be no rows."""
