"""Softmax, its logarithm, log-sum-exp, and their gradients."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import ClassVar

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.reduction.kernels.call_spec import (
    LogSumExpBwdCall,
    LogSumExpBwdInterface,
    SoftmaxCall,
    SoftmaxFwdInterface,
)
from tileops.reduction.kernels.softmax.columns import SoftmaxColumnsKernel
from tileops.reduction.kernels.softmax.logsumexp_bwd import LogSumExpBwdKernel
from tileops.reduction.kernels.softmax.rows import SoftmaxRowsKernel
from tileops.reduction.ops.axes import as_aligned_rows, axes_of, cut_at, keepdim_shape
from tileops.reduction.ops.reduce import DimReduceOp
from tileops.tiles.broadcast import arrange


class _SoftmaxOp(Op):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "softmax_rows": SoftmaxRowsKernel,
        "softmax_columns": SoftmaxColumnsKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"softmax": SoftmaxFwdInterface}
    form: ClassVar[str]

    dim: int = -1

    def _apply(self, *inputs: Tensor, cast: torch.dtype | None = None) -> Tensor:
        x = inputs[0]
        cut = cut_at(x.shape, self.dim)
        call = SoftmaxCall(cut=cut, dtype=x.dtype, cast=cast or x.dtype, form=self.form, device=x.device)
        y: Tensor = self.kernel_for("softmax", call)([as_aligned_rows(t, cut) for t in inputs], cut)
        return y


class _ForwardOp(_SoftmaxOp):
    strided_inputs = ("x",)

    _: KW_ONLY
    dtype: torch.dtype | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self._apply(x, cast=self.dtype)


class _BackwardOp(_SoftmaxOp):
    strided_inputs = ("grad_y", "y")

    def forward(self, grad_y: Tensor, y: Tensor) -> Tensor:
        return self._apply(grad_y, y)


class SoftmaxFwdOp(_ForwardOp):
    """``torch.softmax``."""

    form = "softmax"


class SoftmaxBwdOp(_BackwardOp):
    """The gradient of `SoftmaxFwdOp`, in the dtype of its result."""

    form = "softmax_bwd"


class LogSoftmaxFwdOp(_ForwardOp):
    """``torch.log_softmax``."""

    form = "log_softmax"


class LogSoftmaxBwdOp(_BackwardOp):
    """The gradient of `LogSoftmaxFwdOp`, in the dtype of its result."""

    form = "log_softmax_bwd"


class LogSumExpFwdOp(DimReduceOp):
    """``torch.logsumexp``."""

    reducer = "logsumexp"

    dim: int | tuple[int, ...] = -1
    keepdim: bool = False


class LogSumExpBwdOp(Op):
    """The gradient of `LogSumExpFwdOp`."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"logsumexp_bwd": LogSumExpBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"logsumexp_bwd": LogSumExpBwdInterface}
    strided_inputs = ("grad_y", "x", "y")

    dim: int | tuple[int, ...] = -1
    keepdim: bool = False

    def forward(self, grad_y: Tensor, x: Tensor, y: Tensor) -> Tensor:
        kept = keepdim_shape(x.shape, axes_of(self.dim, x.dim()))
        (pattern, sizes), operands = arrange(x.shape, x.dtype, [grad_y.view(kept), x, y.view(kept)])
        call = LogSumExpBwdCall(dtype=x.dtype, pattern=pattern, device=x.device)
        grad_x: Tensor = self.kernel_for("logsumexp_bwd", call)(*operands, sizes)
        return grad_x
