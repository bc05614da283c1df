"""The family as plain functions, with torch's names and arguments. Each keeps its input's memory format."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileops.core import Op, shared_op
from tileops.pool.ops import adaptive, sliding
from tileops.pool.ops.mean_pooling import MeanPoolingFwdOp
from tileops.pool.ops.windowed import lies_channels_last

Ints = int | Sequence[int]
OutputSize = int | Sequence[int | None]


def _pool(op_type: type[Op], rank: int, input: Tensor, *params: Any) -> Any:
    # Torch takes a sequence of one int for all axes, and an empty stride for the default.
    given = [(p[0] if len(p) == 1 else p or None) if isinstance(p, (tuple, list)) else p for p in params]
    if not (isinstance(input, Tensor) and lies_channels_last(input, rank)):
        return shared_op(op_type, *given)(input)
    # Under autograd and torch.compile an op's outputs are contiguous, so the format has to show in the shape.
    result = shared_op(op_type, *given, channels_last=True)(input.movedim(-rank - 1, -1))
    if isinstance(result, Tensor):
        return result.movedim(-1, -rank - 1)
    return tuple([output.movedim(-1, -rank - 1) for output in result])


def _average(op_type: type[Op], rank: int, input: Tensor, *params: Any) -> Tensor:
    y: Tensor = _pool(op_type, rank, input, *params)
    return y


def _maximum(
    ops: tuple[type[Op], type[Op]], rank: int, input: Tensor, with_indices: bool, *params: Any
) -> Any:
    """Where a gradient will be asked for, keeping the indices saves finding them again."""
    if with_indices:
        return _pool(ops[1], rank, input, *params)
    if torch.is_grad_enabled() and getattr(input, "requires_grad", False):
        return _pool(ops[1], rank, input, *params)[0]
    return _pool(ops[0], rank, input, *params)


def _resolved(input: Tensor, output_size: OutputSize) -> Any:
    """None stands for the input's size."""
    if (
        isinstance(output_size, (tuple, list))
        and isinstance(input, Tensor)
        and input.dim() > len(output_size)
    ):
        rank = len(output_size)
        return tuple([input.shape[at - rank] if n is None else n for at, n in enumerate(output_size)])
    return output_size


def avg_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    params = kernel_size, stride, padding, ceil_mode, count_include_pad
    return _average(sliding.AvgPool1dFwdOp, 1, input, *params)


def avg_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    params = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return _average(sliding.AvgPool2dFwdOp, 2, input, *params)


def avg_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    params = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return _average(sliding.AvgPool3dFwdOp, 3, input, *params)


def max_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    ops = sliding.MaxPool1dFwdOp, sliding.MaxPool1dIndicesFwdOp
    return _maximum(ops, 1, input, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    ops = sliding.MaxPool2dFwdOp, sliding.MaxPool2dIndicesFwdOp
    return _maximum(ops, 2, input, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    ops = sliding.MaxPool3dFwdOp, sliding.MaxPool3dIndicesFwdOp
    return _maximum(ops, 3, input, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    return _average(adaptive.AdaptiveAvgPool2dFwdOp, 2, input, _resolved(input, output_size))


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    ops = adaptive.AdaptiveMaxPool2dFwdOp, adaptive.AdaptiveMaxPool2dIndicesFwdOp
    return _maximum(ops, 2, input, return_indices, _resolved(input, output_size))


def mean_pooling(x: Tensor, chunk_size: int, cu_seqlens: Tensor | None = None) -> Tensor:
    """The mean of each ``chunk_size`` tokens of ``(batch, tokens, heads, width)``; see `MeanPoolingFwdOp`."""
    y: Tensor = shared_op(MeanPoolingFwdOp, chunk_size)(x, cu_seqlens)
    return y
