"""Symmetric quantization to FP8 and int8, and dequantization."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.quantization.kernels.call_spec import (
    DequantizeFwdInterface,
    FusedQuantizeFwdInterface,
    QuantizeFwdInterface,
    ScaledCall,
)
from tileops.quantization.kernels.dequantize import DequantizeKernel
from tileops.quantization.kernels.quantize_per_block import QuantizePerBlockKernel
from tileops.quantization.kernels.quantize_per_row import FusedQuantizePerRowKernel, QuantizePerRowKernel
from tileops.quantization.kernels.quantize_per_tensor import QuantizePerTensorKernel
from tileops.tiles.host import as_rows, check_count, dense

Granularity = Literal["row", "group", "block", "tensor"]
RowGranularity = Literal["row", "group"]


class _ScaledOp(Op):
    def _kernel(self, x: Tensor, width: int, per: str, **facts: Any) -> Kernel:
        check_count(self.spec.name, "rows", x.shape[:-1].numel())
        check_count(self.spec.name, "columns", x.shape[-1])
        return self.kernel_for("scaled", ScaledCall(width=width, per=per, device=x.device, **facts))


class QuantizeFwdOp(_ScaledOp):
    """Return ``x / scale`` rounded to ``dtype``, and the scale: the amax over the largest value of ``dtype``.

    Args:
        per: What has a scale of its own: a ``"row"`` (a token, or a weight's output channel), a ``"group"``
            of 128 in a row, a ``"block"`` of 128 by 128, or the ``"tensor"``, which may have ``fixed_scale``.
        dtype: Of the quantized values: ``torch.float8_e4m3fn`` or ``torch.int8``.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "by_rows": QuantizePerRowKernel,
        "by_blocks": QuantizePerBlockKernel,
        "by_tensor": QuantizePerTensorKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"scaled": QuantizeFwdInterface}
    strided_inputs = ("x",)

    per: Granularity = "row"
    dtype: torch.dtype = torch.float8_e4m3fn

    def forward(self, x: Tensor, fixed_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        width = x.shape[-1]
        kernel = self._kernel(
            x,
            width,
            self.per,
            dtype=x.dtype,
            code_dtype=self.dtype,
            fixed=fixed_scale is not None,
            whole_vectors=x.numel() % 8 == 0,
        )
        x = as_rows(x, width) if self.per in ("row", "group") else dense(x)
        results: tuple[Tensor, Tensor] = kernel(x, fixed_scale)
        return results


class DequantizeFwdOp(_ScaledOp):
    """Return ``q * scale`` in ``dtype``, with ``per`` as in `QuantizeFwdOp`."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"restore": DequantizeKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"scaled": DequantizeFwdInterface}

    per: Granularity = "row"
    dtype: torch.dtype = torch.bfloat16

    def forward(self, q: Tensor, scale: Tensor) -> Tensor:
        kernel = self._kernel(
            q, q.shape[-1], self.per, dtype=self.dtype, code_dtype=q.dtype, scale_dtype=scale.dtype
        )
        x: Tensor = kernel(q, scale)
        return x


class _FusedOp(_ScaledOp):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"by_rows": FusedQuantizePerRowKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"scaled": FusedQuantizeFwdInterface}


class FusedAddRMSNormQuantizeFwdOp(_FusedOp):
    """Return ``rms_norm(x + residual) * weight`` in FP8, its scales, and ``x + residual`` or None."""

    strided_inputs = ("x", "residual")

    per: RowGranularity = "row"
    eps: float = 1e-6

    def forward(
        self, x: Tensor, weight: Tensor, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        width = x.shape[-1]
        source = "norm" if residual is None else "add_norm"
        kernel = self._kernel(x, width, self.per, dtype=x.dtype, source=source)
        addend = None if residual is None else as_rows(residual, width)
        results: tuple[Tensor, Tensor, Tensor | None] = kernel(as_rows(x, width), weight, addend, self.eps)
        return results


class SiLUAndMulQuantizeFwdOp(_FusedOp):
    """Return the SiLU of each row's first half times its second half in FP8, and its scales."""

    strided_inputs = ("x",)

    per: RowGranularity = "row"

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        kernel = self._kernel(x, x.shape[-1] // 2, self.per, dtype=x.dtype, source="gate")
        q, scale, _ = kernel(as_rows(x, x.shape[-1]), None, None, 0.0)
        return q, scale


class SmoothQuantFwdOp(_FusedOp):
    """Return ``x / smooth`` in int8, and a scale for each row (Xiao et al., 2023).

    ``smooth`` has a positive factor for each channel. Multiply the columns of the next weight by it.
    """

    strided_inputs = ("x",)

    def forward(self, x: Tensor, smooth: Tensor) -> tuple[Tensor, Tensor]:
        width = x.shape[-1]
        kernel = self._kernel(x, width, "row", dtype=x.dtype, code_dtype=torch.int8, source="smooth")
        q, scale, _ = kernel(as_rows(x, width), smooth, None, 0.0)
        return q, scale
