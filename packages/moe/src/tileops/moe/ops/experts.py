"""The stages of an expert layer that are neither routing nor grouped GEMMs."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.moe.kernels.activation import ActivationKernel, projections
from tileops.moe.kernels.activation_grad import ActivationGradKernel
from tileops.moe.kernels.call_spec import (
    ActivationBwdInterface,
    ActivationCall,
    ActivationFwdInterface,
    GemvCall,
    GemvFwdInterface,
    Projection,
    ReorderFwdInterface,
    RowsCall,
)
from tileops.moe.kernels.gemv import GemvKernel
from tileops.moe.kernels.reorder import ReorderKernel
from tileops.tiles.host import check_count

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "clamped_swiglu", "clamped_silu"]


class _ActivationOp(Op):
    activation: Activation = "silu"
    _: KW_ONLY
    scales_output: bool = False

    def _kernel(self, rows: Tensor, scales: Tensor | None) -> Kernel:
        check_count(self.spec.name, "rows or columns", max(rows.shape))
        call = ActivationCall(
            activation=self.activation,
            scaled=scales is not None,
            dtype=rows.dtype,
            scales_output=self.scales_output,
            device=rows.device,
        )
        return self.kernel_for("activation", call)


class MoEActivationFwdOp(_ActivationOp):
    """Return the activation of ``rows * scales``, in float32 up to one rounding.

    Args:
        activation: As in `FusedMoEExpertsFwdOp`. All but ``"relu2"`` halve the width.
        scales_output: Whether ``scales`` multiply the activation, and not ``rows``.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"activation": ActivationKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"activation": ActivationFwdInterface}

    def forward(self, rows: Tensor, scales: Tensor | None = None) -> Tensor:
        y: Tensor = self._kernel(rows, scales)(rows, scales)
        return y


class MoEActivationBwdOp(_ActivationOp):
    """The gradients of `MoEActivationFwdOp`."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"activation_grad": ActivationGradKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"activation": ActivationBwdInterface}

    def forward(
        self, grad_y: Tensor, rows: Tensor, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        grads: tuple[Tensor, Tensor | None] = self._kernel(rows, scales)(grad_y, rows, scales)
        return grads


class MoEReorderFwdOp(Op):
    """Return ``rows[r, order[e]]`` for each row ``r`` of expert ``e``. The last takes all that remain."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"reorder": ReorderKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"reorder": ReorderFwdInterface}

    def forward(self, rows: Tensor, offsets: Tensor, order: Tensor) -> Tensor:
        check_count(self.spec.name, "rows or columns", max(rows.shape))
        call = RowsCall(pairs=rows.shape[0], width=rows.shape[1], dtype=rows.dtype, device=rows.device)
        y: Tensor = self.kernel_for("reorder", call)(rows, offsets, order)
        return y


class _GemvOp(Op):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"gemv": GemvKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemv": GemvFwdInterface}

    _: KW_ONLY
    first_expert: int = 0
    activation: Activation = "silu"
    weights_on_input: bool = False

    def _run(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Projection,
        down: Projection,
        residual: Tensor | None,
    ) -> Tensor:
        hidden = x.shape[1]
        rows = gate_up.weight.shape[1]
        check_count(self.spec.name, "tiles of four weight rows", ids.numel() * max(rows, hidden) // 4)
        call = GemvCall(
            hidden=hidden,
            inner=rows // projections(self.activation),
            top_k=ids.shape[1],
            dtype=x.dtype,
            mxfp4=gate_up.weight.dtype == torch.uint8,
            activation=self.activation,
            weights_on_input=self.weights_on_input,
            gate_up_bias=gate_up.bias is not None,
            down_bias=down.bias is not None,
            residual=residual is not None,
            fp8=gate_up.weight.dtype == torch.float8_e4m3fn,
            device=x.device,
        )
        y: Tensor = self.kernel_for("gemv", call)(x, weights, ids, gate_up, down, residual, self.first_expert)
        return y


class MoEGemvFwdOp(_GemvOp):
    """`FusedMoEExpertsFwdOp` in 16 bits for a few tokens. It reads an expert's weights once for each pair."""

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Tensor,
        down: Tensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        first = Projection(gate_up, None, gate_up_bias)
        return self._run(x, weights, ids, first, Projection(down, None, down_bias), residual)


class _ScaledGemvOp(_GemvOp):
    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Tensor,
        down: Tensor,
        gate_up_scale: Tensor,
        down_scale: Tensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        first = Projection(gate_up, gate_up_scale, gate_up_bias)
        return self._run(x, weights, ids, first, Projection(down, down_scale, down_bias), residual)


class MoEGemvFP8FwdOp(_ScaledGemvOp):
    """`FusedMoEExpertsFwdOp` in FP8 blocks for a few tokens. It reads an expert's weights for each pair."""


class MoEGemvMXFP4FwdOp(_ScaledGemvOp):
    """`FusedMoEExpertsMXFP4FwdOp` for a few tokens. It reads an expert's weights once for each pair."""
