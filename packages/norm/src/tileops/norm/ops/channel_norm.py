"""Group, instance and batch norm, on tensors of ``(batch, channels, ...)``."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from math import prod
from typing import Any, ClassVar, Literal

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.norm.kernels.call_spec import (
    BatchNormBwdInterface,
    BatchNormInferFwdInterface,
    BatchNormTrainFwdInterface,
    ChannelNormCall,
    FusedGroupNormFwdInterface,
    GroupNormBwdInterface,
    GroupNormFwdInterface,
)
from tileops.norm.kernels.channel.batch_norm_bwd import BatchNormBwdKernel
from tileops.norm.kernels.channel.batch_norm_infer import BatchNormInferKernel
from tileops.norm.kernels.channel.forward import BatchNormTrainKernel, GroupNormKernel
from tileops.norm.kernels.channel.streaming import GroupNormBwdKernel, StreamingGroupNormKernel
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
    check_count(f"{op.spec.name}: x", "elements in one mean", x.numel() // groups if groups else 0)
    return call


class _GroupOp(Op):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"group_norm": GroupNormKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"group_norm": GroupNormFwdInterface}

    def _kernel(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, interface: str = "group_norm"
    ) -> Kernel:
        """Instance norm has no params but ``eps``."""
        params = self.params
        channels_last = params.get("channels_last", False)
        call = _call(
            self,
            x.permute(0, x.dim() - 1, *range(1, x.dim() - 1)) if channels_last else x,
            weight,
            bias,
            groups=params.get("num_groups", x.shape[1]),
            eps=params["eps"],
            silu=params.get("activation") is not None,
            channels_last=channels_last,
        )
        return self.kernel_for(interface, call)


class _GroupBwdOp(_GroupOp):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"group_norm_bwd": GroupNormBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"group_norm": GroupNormBwdInterface}

    def forward(
        self, grad_y: Tensor, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        return tuple(self._kernel(x, weight, bias)(grad_y, x, weight, bias))


class GroupNormFwdOp(_GroupOp):
    """``torch.nn.functional.group_norm``.

    Args:
        activation: What follows the norm, before its one rounding.
        channels_last: Whether ``x`` and the result are ``(batch, ..., channels)``.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "group_norm": GroupNormKernel,
        "group_norm_streaming": StreamingGroupNormKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {
        "group_norm": GroupNormFwdInterface,
        "group_norm_fused": FusedGroupNormFwdInterface,
    }

    num_groups: int
    eps: float = 1e-5
    _: KW_ONLY
    activation: Literal["silu"] | None = None
    channels_last: bool = False

    def forward(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        interface = "group_norm_fused" if self.activation or self.channels_last else "group_norm"
        y: Tensor = self._kernel(x, weight, bias, interface)(x, weight, bias)
        return y


class GroupNormBwdOp(_GroupBwdOp):
    """The gradients of `GroupNormFwdOp`."""

    num_groups: int
    eps: float = 1e-5
    _: KW_ONLY
    activation: Literal["silu"] | None = None
    channels_last: bool = False


class InstanceNormFwdOp(_GroupOp):
    """``torch.nn.functional.instance_norm``, without running statistics."""

    eps: float = 1e-5

    def forward(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        y: Tensor = self._kernel(x, weight, bias)(x, weight, bias)
        return y


class InstanceNormBwdOp(_GroupBwdOp):
    """The gradients of `InstanceNormFwdOp`."""

    eps: float = 1e-5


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
