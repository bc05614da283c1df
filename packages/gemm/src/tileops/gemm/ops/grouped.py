"""Grouped GEMMs, with a weight for each group of tokens, as in MoE. Offsets are where the groups end."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op, tensor_core_roof
from tileops.gemm.kernels.call_spec import (
    GatedFP8Call,
    GatedFP8FwdInterface,
    GemmCall,
    GroupedWeightBwdInterface,
)
from tileops.gemm.kernels.grouped.weight_grad import GroupedWeightGradKernel
from tileops.gemm.kernels.swap_ab.kernel import GatedFP8Kernel
from tileops.gemm.ops.base import TensorCoreOp
from tileops.gemm.ops.coded import SwapABOp
from tileops.tiles.host import check_count

GroupedGranularity = Literal["block", "row"]
GateActivation = Literal["silu", "gelu", "gelu_tanh"]


class GroupedGemmFwdOp(SwapABOp):
    """Each group's rows of ``x`` times its weight; zeros for the rows after the last group.

    Args:
        trans_b: Whether a weight is stored as ``(N, K)``, as a linear layer has it.
    """

    trans_b: bool = True

    def forward(self, x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
        n = weight.shape[1 if self.trans_b else 2]
        kernel = self._kernel(x, n, dtype=x.dtype, groups=len(weight), trans_b=self.trans_b)
        y: Tensor = kernel(x, weight, offsets, None, None, None)
        return y


class GroupedLinearFwdOp(SwapABOp):
    """`GroupedGemmFwdOp` with a bias for each group, and without gradients."""

    trans_b: bool = True

    def forward(self, x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
        n = weight.shape[1 if self.trans_b else 2]
        kernel = self._kernel(
            x, n, dtype=x.dtype, groups=len(weight), trans_b=self.trans_b, bias=bias is not None
        )
        y: Tensor = kernel(x, weight, offsets, None, None, bias)
        return y


class GroupedGemmFP8FwdOp(SwapABOp):
    """`GroupedLinearFwdOp` on FP8 (e4m3) operands, with the scales of `GemmFP8FwdOp`."""

    dtype: torch.dtype = torch.bfloat16
    _: KW_ONLY
    per: GroupedGranularity = "block"

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        offsets: Tensor,
        x_scale: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        groups, n, _ = weight.shape
        kernel = self._kernel(x, n, dtype=self.dtype, per=self.per, groups=groups, bias=bias is not None)
        y: Tensor = kernel(x, weight, offsets, x_scale, weight_scale, bias)
        return y


class GroupedGatedLinearFP8FwdOp(Op):
    """``activation(gate) * up``, where those are the halves of `GroupedGemmFP8FwdOp`'s outputs, by blocks.

    It returns FP8 values, and a scale for each group of 128 of them: the input of the next such GEMM.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"gated_fp8": GatedFP8Kernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gated": GatedFP8FwdInterface}

    activation: GateActivation = "silu"

    def roof_key(self) -> str:
        return tensor_core_roof(torch.float8_e4m3fn)

    def forward(
        self, x: Tensor, weight: Tensor, offsets: Tensor, x_scale: Tensor, weight_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        groups, n, k = weight.shape
        check_count(self.spec.name, "tokens, inputs or outputs", max(x.shape[0], groups * n, k))
        call = GatedFP8Call(
            m=x.shape[0],
            n=n,
            k=k,
            dtype=x.dtype,
            operands=x.dtype,
            per="block",
            groups=groups,
            activation=self.activation,
            device=x.device,
        )
        results: tuple[Tensor, Tensor] = self.kernel_for("gated", call)(
            x, weight, offsets, x_scale, weight_scale
        )
        return results


class GroupedGemmW4A16FwdOp(SwapABOp):
    """`GroupedLinearFwdOp` on int4 weights: stacks of what `RepackInt4FwdOp` gives for each group."""

    def forward(
        self, x: Tensor, packed: Tensor, offsets: Tensor, factors: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        groups, row_scales, n, _ = factors.shape
        group_size = x.shape[1] // row_scales
        kernel = self._kernel(
            x, n, dtype=x.dtype, group_size=group_size, groups=groups, bias=bias is not None
        )
        y: Tensor = kernel(x, packed, offsets, None, factors, bias)
        return y


class GroupedGemmMXFP4FwdOp(SwapABOp):
    """`GroupedLinearFwdOp` on MXFP4 weights, as a checkpoint of gpt-oss has them.

    A block is 32 E2M1 values, two a byte with the low half first. They are multiplied by ``2**(scale - 127)``
    in the dtype of ``x``.
    """

    def forward(
        self, x: Tensor, blocks: Tensor, offsets: Tensor, scales: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        groups, n, _ = scales.shape
        kernel = self._kernel(x, n, dtype=x.dtype, per="mxfp4", groups=groups, bias=bias is not None)
        y: Tensor = kernel(x, blocks, offsets, None, scales, bias)
        return y


class GroupedWeightBwdOp(TensorCoreOp):
    """``grad_y.T @ x`` over each group's rows; zeros for an empty group."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"group_sums": GroupedWeightGradKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"sums": GroupedWeightBwdInterface}

    def forward(self, grad_y: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
        groups = len(offsets)
        k, m = grad_y.shape
        n = x.shape[1]
        check_count(self.spec.name, "tokens, inputs or outputs", max(k, groups * max(m, n)))
        if not k:
            return x.new_zeros(groups, m, n)
        call = GemmCall(
            batch=groups, m=m, n=n, k=k, dtype=x.dtype, trans_a=True, trans_b=False, device=x.device
        )
        grad: Tensor = self.kernel_for("sums", call)(grad_y, x, offsets)
        return grad


class GroupedGemmBwdOp(TensorCoreOp):
    """The gradients of `GroupedGemmFwdOp`; None for one that is not needed."""

    trans_b: bool = True
    _: KW_ONLY
    needs_x: bool = True
    needs_weight: bool = True

    def __post_init__(self) -> None:
        self._over_features = GroupedGemmFwdOp(not self.trans_b, target=self.target)
        self._over_tokens = GroupedWeightBwdOp(target=self.target)

    def forward(
        self, grad_y: Tensor, x: Tensor, weight: Tensor, offsets: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        pair = (grad_y, x) if self.trans_b else (x, grad_y)
        return (
            self._over_features(grad_y, weight, offsets) if self.needs_x else None,
            self._over_tokens(*pair, offsets) if self.needs_weight else None,
        )
