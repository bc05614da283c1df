"""Int4 weights with a scale and a zero point for each group of inputs, as GPTQ and AWQ store them."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.quantization.kernels.call_spec import (
    DequantizeInt4FwdInterface,
    Int4Call,
    QuantizeInt4FwdInterface,
)
from tileops.quantization.kernels.dequantize_int4 import DequantizeInt4Kernel
from tileops.quantization.kernels.quantize_int4 import QuantizeInt4Kernel
from tileops.tiles.host import check_count

Layout = Literal["gptq", "awq"]


class QuantizeInt4FwdOp(Op):
    """Return ``qweight``, ``scales`` and ``qzeros`` for a linear layer's weight, rounded to the nearest."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"pack": QuantizeInt4Kernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"int4": QuantizeInt4FwdInterface}

    layout: Layout
    group_size: int = 128
    scale_dtype: torch.dtype = torch.float16

    def forward(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        check_count(self.spec.name, "rows or columns", max(weight.shape))
        call = Int4Call(**self.params, dtype=weight.dtype, device=weight.device)
        results: tuple[Tensor, Tensor, Tensor] = self.kernel_for("int4", call)(weight)
        return results


class DequantizeInt4FwdOp(Op):
    """Return the weight as a linear layer has it. ``g_idx`` has each input's group, if not in order."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"unpack": DequantizeInt4Kernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"int4": DequantizeInt4FwdInterface}

    layout: Layout

    def forward(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, g_idx: Tensor | None = None) -> Tensor:
        outputs = scales.shape[1]
        check_count(self.spec.name, "rows or columns", max(outputs, qweight.numel() * 8 // outputs))
        call = Int4Call(
            layout=self.layout,
            dtype=scales.dtype,
            scale_dtype=scales.dtype,
            indexed=g_idx is not None,
            device=scales.device,
        )
        weight: Tensor = self.kernel_for("int4", call)(qweight, scales, qzeros, g_idx)
        return weight
