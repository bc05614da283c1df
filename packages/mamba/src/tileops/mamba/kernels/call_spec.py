"""What a convolution, a selective scan or a decode step is to the kernels that can serve it.

Tensors with a token axis, and pools of states, have any strides. The others are contiguous. The dtype of an
input that is not passed is None. Tokens come before channels.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tileops.core import CallSpec, KernelInterface
from tileops.linear_attention.kernels.decode.ssd import SSDForm


class ConvState(NamedTuple):
    """A pool whose slots keep the last ``length`` tokens of a sequence.

    Attributes:
        channels_last: Whether a token's channels are adjacent in memory, and not a channel's tokens.
        optional: Whether ``has_initial_state`` is passed.
    """

    length: int
    channels_last: bool
    slot_dtype: str | None
    optional: bool


class ConvForm(NamedTuple):
    """What a convolution is compiled for. The last dtypes are those of ``cu_seqlens`` and ``seq_idx``."""

    dtype: str
    param_dtype: str
    taps: int
    bias: bool
    silu: bool
    offset_dtype: str | None
    document_dtype: str | None
    state: ConvState | None


class ConvInputs(NamedTuple):
    """The inputs of `CausalConv1dFwdOp` or `CausalConv1dUpdateFwdOp`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    cu_seqlens: Tensor | None
    seq_idx: Tensor | None = None
    conv_state: Tensor | None = None
    slots: Tensor | None = None
    has_initial_state: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class ConvCall(CallSpec):
    """A convolution of ``channels``. ``one_token`` says that each sequence has just one."""

    channels: int
    form: ConvForm
    one_token: bool


class ConvFwdInterface(KernelInterface):
    """The convolution, from zeros or from a pool of states."""

    request = ConvCall

    @abstractmethod
    def forward(self, inputs: ConvInputs) -> Tensor:
        """Return a new tensor like ``x``, and update any pool in place."""


class ConvBwdInterface(KernelInterface):
    """The gradients of `ConvFwdInterface` without a pool."""

    request = ConvCall

    @abstractmethod
    def forward(self, grad_y: Tensor, inputs: ConvInputs) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return new gradients of ``x``, the weight, and any bias. There may be no tokens."""


@dataclass(frozen=True, kw_only=True)
class SSDStepCall(CallSpec):
    """Heads of ``channels`` with ``state_size`` states each. A limit of the time step may be infinite."""

    channels: int
    state_size: int
    form: SSDForm
    dt_min: float
    dt_max: float


class SSDStepFwdInterface(KernelInterface):
    """One token of each sequence, on a pool of states."""

    request = SSDStepCall

    @abstractmethod
    def forward(
        self,
        A: Tensor,
        dt: Tensor,
        x: Tensor,
        B: Tensor,
        C: Tensor,
        state: Tensor,
        D: Tensor | None,
        z: Tensor | None,
        dt_bias: Tensor | None,
        slots: Tensor | None,
    ) -> Tensor:
        """Update ``state`` in place, and return a new tensor like ``x``.

        All but ``slots`` have any strides. ``dt``, ``D`` and ``dt_bias`` may lack the axis of channels.
        """


class ScanForm(NamedTuple):
    """What a selective scan is compiled for: its sizes, and which tensors are passed."""

    dtype: str
    state_size: int
    softplus: bool
    skip: bool
    gated: bool
    bias: bool
    initial: bool
    offset_dtype: str | None
    grad_states: bool


class ScanInputs(NamedTuple):
    """The inputs of `SelectiveScanFwdOp`."""

    u: Tensor
    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    delta_bias: Tensor | None
    initial_states: Tensor | None
    cu_seqlens: Tensor | None


@dataclass(frozen=True, kw_only=True)
class ScanCall(CallSpec):
    """A selective scan of any number of channels and groups."""

    form: ScanForm


class ScanFwdInterface(KernelInterface):
    """Mamba-1's recurrence over whole sequences."""

    request = ScanCall

    @abstractmethod
    def forward(self, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
        """Return a new tensor like ``u``, and each sequence's last state. There may be no tokens."""


class ScanBwdInterface(KernelInterface):
    """The gradients of `ScanFwdInterface`."""

    request = ScanCall

    @abstractmethod
    def forward(
        self, grad_y: Tensor, grad_states: Tensor | None, inputs: ScanInputs
    ) -> tuple[Tensor | None, ...]:
        """Return a new gradient for each of ``inputs`` but the last, or None if that is not passed."""
