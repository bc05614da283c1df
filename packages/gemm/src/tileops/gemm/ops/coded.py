"""GEMMs in FP8 and int8, with their scales and bias applied before the one rounding.

Pickles of these ops name this module, so it keeps its name.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op, tensor_core_roof
from tileops.gemm.kernels.call_spec import BmmFP8FwdInterface, QuantizedGemmCall, QuantizedGemmFwdInterface
from tileops.gemm.kernels.swap_ab.batched import BmmFP8Kernel
from tileops.gemm.kernels.swap_ab.kernel import SwapABKernel
from tileops.tiles.host import check_count

Granularity = Literal["row", "tensor", "group", "block"]
EpilogueGranularity = Literal["row", "tensor"]


class SwapABOp(Op):
    """An op that runs the persistent swap-AB GEMM."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"gemm_by_tokens": SwapABKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemm": QuantizedGemmFwdInterface}

    def roof_key(self) -> str:
        x: Any = self.last_call.binding.inputs["x"]
        return tensor_core_roof(x.dtype)

    def _kernel(self, x: Tensor, n: int, **facts: Any) -> Kernel:
        m = x.shape[:-1].numel()
        k = x.shape[-1]
        check_count(self.spec.name, "tokens, inputs or outputs", max(m, n * facts.get("groups", 1), k))
        facts.setdefault("operands", x.dtype)
        return self.kernel_for("gemm", QuantizedGemmCall(m=m, n=n, k=k, device=x.device, **facts))


class _ScaledLinearOp(SwapABOp):
    per: str
    dtype: torch.dtype

    def forward(
        self, x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        kernel = self._kernel(x, len(weight), dtype=self.dtype, per=self.per, bias=bias is not None)
        y: Tensor = kernel(x, weight, None, x_scale, weight_scale, bias)
        return y


class GemmFP8FwdOp(_ScaledLinearOp):
    """``(x * x_scale) @ (weight * weight_scale).T + bias``, on FP8 (e4m3) operands.

    Args:
        per: What has a scale in the weight: a ``"row"``, the ``"tensor"``, a ``"group"`` of 128 in a row, or
            a ``"block"`` of 128 by 128. ``x`` has the same, but groups in place of blocks.
        dtype: Of the result and the bias.
    """

    per: Granularity = "row"
    dtype: torch.dtype = torch.bfloat16


class GemmINT8FwdOp(_ScaledLinearOp):
    """`GemmFP8FwdOp` on int8 operands, with a scale for each row or for the tensor."""

    per: EpilogueGranularity = "row"
    dtype: torch.dtype = torch.bfloat16


class BmmFP8FwdOp(SwapABOp):
    """``(x * x_scale) @ (weight * weight_scale).mT``, on FP8 (e4m3) batches that have one scale each.

    Args:
        dtype: Of the result.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"bmm_fp8": BmmFP8Kernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemm": BmmFP8FwdInterface}

    dtype: torch.dtype = torch.bfloat16

    def forward(self, x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor) -> Tensor:
        batch, m, k = x.shape
        n = weight.shape[1]
        check_count(self.spec.name, "tokens or outputs in a batch, or inputs", max(batch * m, batch * n, k))
        call = QuantizedGemmCall(
            m=m, n=n, k=k, dtype=self.dtype, operands=x.dtype, per="tensor", device=x.device
        )
        y: Tensor = self.kernel_for("gemm", call)(x, weight, x_scale, weight_scale)
        return y
