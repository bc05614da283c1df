"""What a hyper-connection or an Engram layer is to the kernels that can serve it. Tensors are contiguous."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tileops.core import CallSpec, KernelInterface

ROOT_FLOOR = 1e-6
"""Engram's signed square root takes a score to be at least this far from zero."""


class Streams(NamedTuple):
    """A token's ``n`` residual streams."""

    n: int
    channels: int
    dtype: str


@dataclass(frozen=True, kw_only=True)
class StreamsCall(CallSpec):
    """A call on residual streams. No kernel is chosen by the number of tokens."""

    streams: Streams

    @property
    def pdl(self) -> bool:
        return self.arch >= 90


@dataclass(frozen=True, kw_only=True)
class MHCPreCall(StreamsCall):
    """The params of `MHCPreFwdOp`, and the dtype of its weight, scale and base."""

    param_dtype: str
    sinkhorn_iters: int
    eps: float
    norm_eps: float


class MHCPreInputs(NamedTuple):
    """The inputs of `MHCPreFwdOp`."""

    streams: Tensor
    weight: Tensor
    scale: Tensor
    base: Tensor


class MHCPreFwdInterface(KernelInterface):
    """The connection's coefficients, and the layer's input."""

    request = MHCPreCall

    @abstractmethod
    def forward(self, inputs: MHCPreInputs) -> tuple[Tensor, Tensor, Tensor]:
        """Return new tensors: ``post``, ``mix`` and the layer's input."""


class MHCPreBwdInterface(KernelInterface):
    """The gradients of `MHCPreFwdInterface`."""

    request = MHCPreCall

    @abstractmethod
    def forward(
        self, grad_post: Tensor, grad_mix: Tensor, grad_layer_input: Tensor, inputs: MHCPreInputs
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return a new gradient of each input. There may be no tokens."""


class MHCPostInputs(NamedTuple):
    """The inputs of `MHCPostFwdOp`."""

    layer_output: Tensor
    streams: Tensor
    post: Tensor
    mix: Tensor


class MHCPostFwdInterface(KernelInterface):
    """The mixing of the streams with a layer's output."""

    request = StreamsCall

    @abstractmethod
    def forward(self, inputs: MHCPostInputs) -> Tensor:
        """Return the new streams."""


class MHCPostBwdInterface(KernelInterface):
    """The gradients of `MHCPostFwdInterface`."""

    request = StreamsCall

    @abstractmethod
    def forward(self, grad: Tensor, inputs: MHCPostInputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return a new gradient of each input."""


class EngramForm(NamedTuple):
    """What an Engram layer is compiled for, besides its streams."""

    taps: int
    dilation: int
    signed_sqrt: bool
    unit_offset: bool
    masked: bool


@dataclass(frozen=True, kw_only=True)
class EngramCall(StreamsCall):
    """Engram's gate and convolution."""

    form: EngramForm
    eps: float


class EngramInputs(NamedTuple):
    """The inputs of `EngramGateConvFwdOp`."""

    streams: Tensor
    key: Tensor
    value: Tensor
    query_norm: Tensor
    key_norm: Tensor
    conv_norm: Tensor
    conv_weight: Tensor
    mask: Tensor | None


class EngramFwdInterface(KernelInterface):
    """The gate and the convolution, from zeros or from a state."""

    request = EngramCall

    @abstractmethod
    def forward(self, inputs: EngramInputs, conv_state: Tensor | None) -> Tensor:
        """Return a new tensor like the streams, and update any state in place. There may be no tokens."""


class EngramBwdInterface(KernelInterface):
    """The gradients of `EngramFwdInterface` without a state."""

    request = EngramCall

    @abstractmethod
    def forward(self, grad_y: Tensor, inputs: EngramInputs) -> tuple[Tensor, ...]:
        """Return a new gradient of each input but the mask. There may be no tokens."""
