"""Softmax, its logarithm, log-sum-exp, and their gradients."""

from collections.abc import Mapping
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
from tileops.reduction.kernels.logsumexp_bwd import LogSumExpBwdKernel
from tileops.reduction.kernels.softmax_columns import SoftmaxColumnsKernel
from tileops.reduction.kernels.softmax_rows import SoftmaxRowsKernel
from tileops.reduction.ops.axes import as_aligned_rows, axes_of, cut_at
from tileops.reduction.ops.reduce import ReduceOp
from tileops.tiles.broadcast import arrange


class _SoftmaxOp(Op):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "softmax_rows": SoftmaxRowsKernel,
        "softmax_columns": SoftmaxColumnsKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"softmax": SoftmaxFwdInterface}
    form: ClassVar[str]
    dim: int

    def _apply(self, *inputs: Tensor, cast: torch.dtype | None = None) -> Tensor:
        x, cut = inputs[0], cut_at(inputs[0].shape, self.dim)
        call = SoftmaxCall(cut=cut, dtype=x.dtype, cast=cast or x.dtype, form=self.form, device=x.device)
        y: Tensor = self.kernel_for("softmax", call)([as_aligned_rows(t, cut) for t in inputs], cut)
        return y


class _ForwardOp(_SoftmaxOp):
    strided_inputs = ("x",)

    def __init__(self, dim: int = -1, *, dtype: torch.dtype | None = None, target: str | None = None) -> None:
        self.dim = dim
        self.dtype = dtype
        super().__init__(target=target)

    def forward(self, x: Tensor) -> Tensor:
        return self._apply(x, cast=self.dtype)


class _BackwardOp(_SoftmaxOp):
    strided_inputs = ("grad_y", "y")

    def __init__(self, dim: int = -1, *, target: str | None = None) -> None:
        self.dim = dim
        super().__init__(target=target)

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


class LogSumExpFwdOp(ReduceOp):
    """``torch.logsumexp``."""

    reducer = "logsumexp"

    def __init__(
        self, dim: int | tuple[int, ...] = -1, keepdim: bool = False, *, target: str | None = None
    ) -> None:
        self.dim = dim
        self.keepdim = keepdim
        super().__init__(target=target)


class LogSumExpBwdOp(Op):
    """The gradient of `LogSumExpFwdOp`."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"logsumexp_bwd": LogSumExpBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"logsumexp_bwd": LogSumExpBwdInterface}
    strided_inputs = ("grad_y", "x", "y")

    def __init__(
        self, dim: int | tuple[int, ...] = -1, keepdim: bool = False, *, target: str | None = None
    ) -> None:
        self.dim = dim
        self.keepdim = keepdim
        super().__init__(target=target)

    def forward(self, grad_y: Tensor, x: Tensor, y: Tensor) -> Tensor:
        axes = axes_of(self.dim, x.dim())
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        (pattern, sizes), operands = arrange(x.shape, x.dtype, [grad_y.view(kept), x, y.view(kept)])
        call = LogSumExpBwdCall(dtype=x.dtype, pattern=pattern, device=x.device)
        grad_x: Tensor = self.kernel_for("logsumexp_bwd", call)(*operands, sizes)
        return grad_x
