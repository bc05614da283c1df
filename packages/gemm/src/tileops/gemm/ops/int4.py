"""A linear layer with an int4 weight, which has a scale and a zero point for each group of inputs."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.gemm.kernels.call_spec import GemmW4A8FwdInterface, RepackCall, RepackFwdInterface
from tileops.gemm.kernels.swap_ab.repack_int4 import RepackInt4Kernel
from tileops.gemm.kernels.swap_ab.w4a8 import GemmW4A8Kernel
from tileops.gemm.ops.coded import SwapABOp
from tileops.tiles.host import check_count

Layout = Literal["gptq", "awq"]


class RepackInt4FwdOp(Op):
    """Return ``packed`` and ``factors`` for `GemmW4A16FwdOp`, from the tensors of a checkpoint.

    ``packed`` has the int4 values in the order of WGMMA's fragments, and ``factors`` each group's scale and
    zero point.

    Args:
        layout: ``"gptq"``, whose groups must be in order, or ``"awq"``.
        dtype: That of the layer's inputs.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"repack": RepackInt4Kernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"repack": RepackFwdInterface}

    layout: Layout
    dtype: torch.dtype = torch.float16

    def forward(self, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> tuple[Tensor, Tensor]:
        check_count(self.spec.name, "inputs or outputs", 8 * max(qweight.shape))
        call = RepackCall(layout=self.layout, stored=scales.dtype, dtype=self.dtype, device=scales.device)
        results: tuple[Tensor, Tensor] = self.kernel_for("repack", call)(qweight, scales, qzeros)
        return results


class GemmW4A16FwdOp(SwapABOp):
    """``x @ weight.T + bias``, where the weight is ``(q - zero_point) * scale``, in the dtype of ``x``."""

    def forward(self, x: Tensor, packed: Tensor, factors: Tensor, bias: Tensor | None = None) -> Tensor:
        groups, n, _ = factors.shape
        kernel = self._kernel(x, n, dtype=x.dtype, group_size=x.shape[-1] // groups, bias=bias is not None)
        y: Tensor = kernel(x, packed, None, None, factors, bias)
        return y


class GemmW4A8FwdOp(SwapABOp):
    """``(x * x_scale) @ (weight * weight_scale).T + bias``, for FP8 (e4m3) tokens with a scale each.

    The weight is that of `GemmW4A16FwdOp`, and ``weight_scale`` has a further scale for each of its outputs.
    The result has the dtype of ``factors``.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"gemm_w4a8": GemmW4A8Kernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemm": GemmW4A8FwdInterface}

    def forward(
        self,
        x: Tensor,
        packed: Tensor,
        factors: Tensor,
        x_scale: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        groups, n, _ = factors.shape
        kernel = self._kernel(
            x,
            n,
            dtype=factors.dtype,
            operands=factors.dtype,
            per="row",
            group_size=x.shape[-1] // groups,
            bias=bias is not None,
        )
        y: Tensor = kernel(x, packed, factors, x_scale, weight_scale, bias)
        return y
