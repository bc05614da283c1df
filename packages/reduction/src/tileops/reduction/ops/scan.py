"""Cumulative sums and products."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.manifest import TensorMeta
from tileops.reduction.kernels.call_spec import CumprodBwdInterface, ScanCall, ScanFwdInterface
from tileops.reduction.kernels.scan.columns import ScanColumnsKernel
from tileops.reduction.kernels.scan.cumprod_bwd import CumprodBwdKernel
from tileops.reduction.kernels.scan.rows import ScanRowsKernel
from tileops.reduction.ops.axes import cut_at


class _ScanOp(Op):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "scan_rows": ScanRowsKernel,
        "scan_columns": ScanColumnsKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"scan": ScanFwdInterface}
    reducer: ClassVar[str]

    dim: int
    _: KW_ONLY
    dtype: torch.dtype | None = None

    def forward(self, x: Tensor) -> Tensor:
        result: Any = self.last_call.binding.outputs["y"]
        cut = cut_at(x.shape, self.dim)
        call = ScanCall(cut=cut, dtype=x.dtype, cast=result.dtype, reducer=self.reducer, device=x.device)
        y: Tensor = self.kernel_for("scan", call)(x, cut)
        return y


class CumsumFwdOp(_ScanOp):
    """``torch.cumsum``."""

    reducer = "sum"

    def backward(self, wanted: Mapping[str, TensorMeta], /, grad_y: Tensor) -> dict[str, Tensor]:
        return {"x": self(grad_y.flip(self.dim)).flip(self.dim)}


class CumprodFwdOp(_ScanOp):
    """``torch.cumprod``."""

    reducer = "prod"


class CumprodBwdOp(Op):
    """The gradient of `CumprodFwdOp`."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"cumprod_bwd": CumprodBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"cumprod_bwd": CumprodBwdInterface}

    dim: int

    def forward(self, grad_y: Tensor, x: Tensor, y: Tensor) -> Tensor:
        cut = cut_at(x.shape, self.dim)
        call = ScanCall(cut=cut, dtype=x.dtype, cast=y.dtype, reducer="prod", device=x.device)
        grad_x: Tensor = self.kernel_for("cumprod_bwd", call)(grad_y, x, y, cut)
        return grad_x
