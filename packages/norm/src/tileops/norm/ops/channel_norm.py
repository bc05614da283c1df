"""Group, instance and batch norm, on tensors of ``(batch, channels, ...)``."""

from collections.abc import Mapping
from math import prod
from typing import Any, ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.norm.kernels.call_spec import (
    BatchNormBwdInterface,
    BatchNormInferFwdInterface,
    BatchNormTrainFwdInterface,
    ChannelNormCall,
    GroupNormFwdInterface,
)
from tileops.norm.kernels.channel.batch_norm_bwd import BatchNormBwdKernel
from tileops.norm.kernels.channel.batch_norm_infer import BatchNormInferKernel
from tileops.norm.kernels.channel.forward import BatchNormTrainKernel, GroupNormKernel
from tileops.norm.ops.params import param_dtype
from tileops.tiles.host import check_count


def _call(
    op: Op,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistic: Tensor | None = None,
    **facts: Any,
) -> ChannelNormCall:
    call = ChannelNormCall(
        batch=x.shape[0],
        channels=x.shape[1],
        plane=prod(x.shape[2:]),
        dtype=x.dtype,
        param_dtype=param_dtype(x, weight, bias, statistic),
        weight=weight is not None,
        bias=bias is not None,
        device=x.device,
        **facts,
    )
    groups = call.channels if call.groups is None else call.batch * call.groups
    check_count(f"{op.spec.name}: x", "means to take", groups)
    check_count(f"{op.spec.name}: x", "elements in one mean", x.numel() // groups)
    return call


class _GroupOp(Op):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"group_norm": GroupNormKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"group_norm": GroupNormFwdInterface}

    def _normalise(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
    ) -> Tensor:
        call = _call(self, x, weight, bias, groups=groups, eps=eps)
        y: Tensor = self.kernel_for("group_norm", call)(x, weight, bias)
        return y


class GroupNormFwdOp(_GroupOp):
    """``torch.nn.functional.group_norm``."""

    num_groups: int
    eps: float = 1e-5

    def forward(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return self._normalise(x, weight, bias, self.num_groups, self.eps)


class InstanceNormFwdOp(_GroupOp):
    """``torch.nn.functional.instance_norm``, without running statistics."""

    eps: float = 1e-5

    def forward(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return self._normalise(x, weight, bias, x.shape[1], self.eps)


class BatchNormFwdOp(Op):
    """``torch.nn.functional.batch_norm``. It also returns the mean and the ``rstd`` that it used.

    ``rstd`` is the reciprocal of the standard deviation. With ``training``, both are the batch's, and the
    running statistics are updated in place.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "batch_norm_train": BatchNormTrainKernel,
        "batch_norm_infer": BatchNormInferKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {
        "batch_norm_fwd_train": BatchNormTrainFwdInterface,
        "batch_norm_fwd_infer": BatchNormInferFwdInterface,
    }

    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    def forward(
        self,
        x: Tensor,
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        call = _call(
            self,
            x,
            weight,
            bias,
            running_mean,
            running=running_mean is not None,
            momentum=self.momentum,
            eps=self.eps,
        )
        kernel = self.kernel_for("batch_norm_fwd_train" if self.training else "batch_norm_fwd_infer", call)
        y, mean, rstd = kernel(x, running_mean, running_var, weight, bias)
        return y, mean, rstd


class BatchNormBwdOp(Op):
    """The gradients of `BatchNormFwdOp`."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"batch_norm_bwd": BatchNormBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"batch_norm_bwd": BatchNormBwdInterface}

    training: bool = False

    def forward(
        self,
        grad_y: Tensor,
        x: Tensor,
        mean: Tensor,
        rstd: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        call = _call(self, x, weight, bias, running=not self.training)
        return tuple(self.kernel_for("batch_norm_bwd", call)(grad_y, x, mean, rstd, weight))
