"""The family as plain functions, with torch's names and arguments where it has the op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tileops.core import shared_op
from tileops.norm.ops.ada_layer_norm import AdaLayerNormFwdOp, AdaLayerNormZeroFwdOp
from tileops.norm.ops.channel_norm import BatchNormFwdOp, GroupNormFwdOp, InstanceNormFwdOp
from tileops.norm.ops.gated_rms_norm import GatedRMSNormFwdOp
from tileops.norm.ops.layer_norm import FusedAddLayerNormFwdOp, LayerNormFwdOp
from tileops.norm.ops.rms_norm import FusedAddRMSNormFwdOp, RMSNormFwdOp

__all__ = [
    "ada_layer_norm",
    "ada_layer_norm_zero",
    "batch_norm",
    "fused_add_layer_norm",
    "fused_add_rms_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "rms_norm",
    "rms_norm_gated",
    "rmsnorm_fn",
]


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    unit_offset: bool = False,
) -> Tensor:
    """``torch.nn.functional.rms_norm``; with ``unit_offset``, by ``1 + weight``."""
    if unit_offset is False:  # A keyword makes the lookup take half as long again.
        op = shared_op(RMSNormFwdOp, normalized_shape, eps)
    else:
        op = shared_op(RMSNormFwdOp, normalized_shape, eps, unit_offset=unit_offset)
    y: Tensor = op(input, weight)
    return y


def fused_add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    unit_offset: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `rms_norm` of ``input + residual``, and that sum."""
    y, summed = shared_op(FusedAddRMSNormFwdOp, normalized_shape, eps, unit_offset=unit_offset)(
        input, residual, weight
    )
    return y, summed


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Tensor:
    """flash-linear-attention's ``rms_norm(x) * weight * activation(g)``, without bias or residual."""
    if bias is not None or residual is not None or prenorm:
        raise NotImplementedError("rms_norm_gated: bias, residual and prenorm are not supported")
    op = shared_op(GatedRMSNormFwdOp, eps, activation="silu" if activation == "swish" else activation)
    y: Tensor = op(x, g, weight)
    return y


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """mamba_ssm's RMS norm with the gate ``silu(z)``; see `GatedRMSNormFwdOp`. Groups need a gate."""
    if bias is not None:
        raise NotImplementedError("rmsnorm_fn: bias is not supported")
    if z is None:
        if group_size not in (None, x.shape[-1]):
            raise NotImplementedError("rmsnorm_fn: group_size is not supported without z")
        return rms_norm(x, x.shape[-1], weight, eps)
    op = shared_op(GatedRMSNormFwdOp, eps, norm_before_gate=norm_before_gate, group_size=group_size)
    y: Tensor = op(x, z, weight)
    return y


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """``torch.nn.functional.layer_norm``."""
    y: Tensor = shared_op(LayerNormFwdOp, normalized_shape, eps)(input, weight, bias)
    return y


def fused_add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """Return `layer_norm` of ``input + residual``, and that sum."""
    y, summed = shared_op(FusedAddLayerNormFwdOp, normalized_shape, eps)(input, residual, weight, bias)
    return y, summed


def ada_layer_norm(input: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Tensor:
    """``layer_norm(input) * (1 + scale) + shift``, with a row of each for each sample."""
    y: Tensor = shared_op(AdaLayerNormFwdOp, eps)(input, scale, shift)
    return y


def ada_layer_norm_zero(
    input: Tensor, scale: Tensor, shift: Tensor, gate: Tensor, eps: float = 1e-6
) -> Tensor:
    """`ada_layer_norm` times ``gate``, which has a row for each sample too."""
    y: Tensor = shared_op(AdaLayerNormZeroFwdOp, eps)(input, scale, shift, gate)
    return y


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """``torch.nn.functional.group_norm``, and then any ``activation``, which may be ``"silu"``.

    With ``torch.preserve_format``, a channels-last input is read where it lies, and gives such a result.
    """
    if memory_format not in (torch.contiguous_format, torch.preserve_format):
        raise ValueError(
            f"group_norm: memory_format must be contiguous_format or preserve_format, got {memory_format}"
        )
    channels_last = memory_format == torch.preserve_format and _is_channels_last(input)
    op = shared_op(GroupNormFwdOp, num_groups, eps, activation=activation, channels_last=channels_last)
    y: Tensor = (
        op(input.movedim(1, -1), weight, bias).movedim(-1, 1) if channels_last else op(input, weight, bias)
    )
    return y


def _is_channels_last(input: Tensor) -> bool:
    is_image = isinstance(input, Tensor) and input.dim() > 3 and not input.is_contiguous()
    return is_image and input.movedim(1, -1).is_contiguous()


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """``torch.nn.functional.instance_norm``, without running statistics, so ``momentum`` has no effect."""
    if running_mean is not None or running_var is not None or not use_input_stats:
        raise NotImplementedError(
            "instance_norm: running_mean, running_var and use_input_stats=False are not supported"
        )
    y: Tensor = shared_op(InstanceNormFwdOp, eps)(input, weight, bias)
    return y


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """``torch.nn.functional.batch_norm``."""
    y: Tensor = shared_op(BatchNormFwdOp, training, momentum, eps)(
        input, running_mean, running_var, weight, bias
    )[0]
    return y
