"""Engram: what a token's n-grams recall, gated into its residual streams and convolved over time."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op, tensor_core_roof
from tileops.gemm import GemmFwdOp
from tileops.sequence_modeling.kernels.call_spec import (
    EngramBwdInterface,
    EngramCall,
    EngramForm,
    EngramFwdInterface,
    EngramInputs,
)
from tileops.sequence_modeling.kernels.common import describe
from tileops.sequence_modeling.kernels.engram.backward import EngramBwdKernel
from tileops.sequence_modeling.kernels.engram.forward import EngramKernel


class _EngramOp(Op):
    dilation: int = 3
    eps: float = 1e-6
    signed_sqrt: bool = True
    unit_offset: bool = True

    def _kernel(self, inputs: EngramInputs) -> Kernel:
        form = EngramForm(
            taps=inputs.conv_weight.shape[-1],
            dilation=self.dilation,
            signed_sqrt=self.signed_sqrt,
            unit_offset=self.unit_offset,
            masked=inputs.mask is not None,
        )
        streams = describe(self.spec.name, inputs.streams)
        call = EngramCall(streams=streams, form=form, eps=self.eps, device=inputs.streams.device)
        return self.kernel_for("engram", call)


class EngramGateConvFwdOp(_EngramOp):
    """``y = u + silu(conv(norm(u)))``, where ``u = sigmoid(norm(streams) . norm(key) / sqrt(C)) * value``.

    Each stream has its own key, gate and weights, and all share the value. The norms are RMS norms along the
    ``C`` channels, with the weights ``query_norm``, ``key_norm`` and ``conv_norm``. The convolution is causal
    and depthwise, with zeros before each sequence. Where ``mask`` is false, ``u`` is zero, whatever the
    token's inputs hold. The defaults are Qwen4-Exp's.

    Args:
        dilation: The distance in tokens between two taps.
        eps: What the norms add to the mean square.
        signed_sqrt: Whether the sigmoid takes ``sign(s) * sqrt(max(abs(s), 1e-6))`` in place of ``s``.
        unit_offset: Whether a norm multiplies by one plus its weight.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"engram": EngramKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"engram": EngramFwdInterface}

    def forward(
        self,
        streams: Tensor,
        key: Tensor,
        value: Tensor,
        query_norm: Tensor,
        key_norm: Tensor,
        conv_norm: Tensor,
        conv_weight: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        inputs = EngramInputs(streams, key, value, query_norm, key_norm, conv_norm, conv_weight, mask)
        y: Tensor = self._kernel(inputs)(inputs, None)
        return y


class EngramGateConvBwdOp(_EngramOp):
    """The gradients of `EngramGateConvFwdOp`, from its inputs alone."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"engram_bwd": EngramBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"engram": EngramBwdInterface}

    def forward(
        self,
        grad_y: Tensor,
        streams: Tensor,
        key: Tensor,
        value: Tensor,
        query_norm: Tensor,
        key_norm: Tensor,
        conv_norm: Tensor,
        conv_weight: Tensor,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        inputs = EngramInputs(streams, key, value, query_norm, key_norm, conv_norm, conv_weight, mask)
        grads: tuple[Tensor, ...] = self._kernel(inputs)(grad_y, inputs)
        return grads


class EngramGateConvUpdateFwdOp(_EngramOp):
    """`EngramGateConvFwdOp` on the next tokens of sequences, for decode and prefill alike.

    ``conv_state`` holds the convolution's last ``(W - 1) * dilation`` inputs, the oldest first, and is
    updated in place. A new sequence starts from zeros.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = EngramGateConvFwdOp.kernel_types
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = EngramGateConvFwdOp.interfaces

    def forward(
        self,
        streams: Tensor,
        key: Tensor,
        value: Tensor,
        query_norm: Tensor,
        key_norm: Tensor,
        conv_norm: Tensor,
        conv_weight: Tensor,
        conv_state: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        inputs = EngramInputs(streams, key, value, query_norm, key_norm, conv_norm, conv_weight, mask)
        y: Tensor = self._kernel(inputs)(inputs, conv_state)
        return y


class EngramDecodeFwdOp(_EngramOp):
    """`EngramGateConvUpdateFwdOp`, after the linear layers that make the key and value of ``embeddings``."""

    def __post_init__(self) -> None:
        self._project = GemmFwdOp(target=self.target)
        self._gate_conv = EngramGateConvUpdateFwdOp(**self.params, target=self.target)

    def roof_key(self) -> str:
        dtype = self.last_call.indices["T"]
        return "fp32" if dtype == torch.float32 else tensor_core_roof(dtype)

    def forward(
        self,
        streams: Tensor,
        embeddings: Tensor,
        key_weight: Tensor,
        value_weight: Tensor,
        query_norm: Tensor,
        key_norm: Tensor,
        conv_norm: Tensor,
        conv_weight: Tensor,
        conv_state: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        batch, length, _, channels = streams.shape
        rows = embeddings.flatten(0, 1)
        key = self._project(rows, key_weight).view(streams.shape)
        value = self._project(rows, value_weight).view(batch, length, channels)
        norms = query_norm, key_norm, conv_norm
        y: Tensor = self._gate_conv(streams, key, value, *norms, conv_weight, conv_state, mask)
        return y
