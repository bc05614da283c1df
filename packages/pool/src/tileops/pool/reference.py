"""The ops in plain torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


def _in_layout(function: Callable[..., Any], rank: int, channels_last: bool, *tensors: Tensor) -> Any:
    """Call a function that takes and gives tensors with the channels before the ``rank`` pooled axes."""
    if not channels_last:
        return function(*tensors)
    result = function(*(tensor.movedim(-1, -rank - 1) for tensor in tensors))
    if isinstance(result, tuple):
        return tuple(tensor.movedim(-rank - 1, -1) for tensor in result)
    return result.movedim(-rank - 1, -1)


def _reference(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    def pool(x: Tensor, *, channels_last: bool, **params: Any) -> Any:
        return _in_layout(partial(function, **params), rank, channels_last, x)

    return pool


def _summable(tensor: Tensor) -> Tensor:
    """On the CPU, torch has no 16-bit average over three axes, and rounds each term of a gradient."""
    return tensor.float() if tensor.is_cpu and tensor.itemsize < 4 else tensor


def _differentiable(tensor: Tensor, padding: Any) -> Tensor:
    """On a GPU with the channels last, torch's gradient of a 1D or 2D average overlooks the padding."""
    return tensor.contiguous() if tensor.is_cuda and padding not in (0, (0,), (0, 0)) else tensor


def _avg_pool(function: Callable[..., Tensor], x: Tensor, **params: Any) -> Tensor:
    return function(_differentiable(x, params["padding"]) if x.requires_grad else x, **params)


def _avg_pool3d(x: Tensor, **params: Any) -> Tensor:
    return functional.avg_pool3d(_summable(x), **params).to(x.dtype)


def _max_pool3d_with_indices(x: Tensor, **params: Any) -> Any:
    """On the CPU with the channels last, torch gives a window of -inf an index outside it."""
    return functional.max_pool3d_with_indices(x.contiguous() if x.is_cpu else x, **params)


avg_pool1d_fwd = _reference(partial(_avg_pool, functional.avg_pool1d), 1)
avg_pool2d_fwd = _reference(partial(_avg_pool, functional.avg_pool2d), 2)
avg_pool3d_fwd = _reference(_avg_pool3d, 3)
max_pool1d_fwd = _reference(functional.max_pool1d, 1)
max_pool2d_fwd = _reference(functional.max_pool2d, 2)
max_pool3d_fwd = _reference(functional.max_pool3d, 3)
max_pool1d_indices_fwd = _reference(functional.max_pool1d_with_indices, 1)
max_pool2d_indices_fwd = _reference(functional.max_pool2d_with_indices, 2)
max_pool3d_indices_fwd = _reference(_max_pool3d_with_indices, 3)
adaptive_avg_pool2d_fwd = _reference(functional.adaptive_avg_pool2d, 2)
adaptive_max_pool2d_fwd = _reference(functional.adaptive_max_pool2d, 2)
adaptive_max_pool2d_indices_fwd = _reference(functional.adaptive_max_pool2d_with_indices, 2)


def _gradient(
    of_means: Callable[..., Tensor],
    rank: int,
    channels_last: bool,
    grad_y: Tensor,
    x: Tensor,
    indices: Tensor | None,
) -> Tensor:
    def of_maxima(grad: Tensor, like: Tensor, indices: Tensor) -> Tensor:
        """Torch's own backward functions do not check that an index is in range."""
        terms = grad.flatten(-rank).to(torch.promote_types(grad.dtype, torch.float32))
        sums = terms.new_zeros(*terms.shape[:-1], like.shape[-rank:].numel())
        return sums.scatter_add(-1, indices.flatten(-rank), terms).view(like.shape).to(grad.dtype)

    function, rest = (of_means, []) if indices is None else (of_maxima, [indices])
    grad_x: Tensor = _in_layout(function, rank, channels_last, grad_y, x, *rest)
    return grad_x


def pool_bwd(
    grad_y: Tensor,
    x: Tensor,
    indices: Tensor | None = None,
    *,
    kernel_size: tuple[int, ...],
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    channels_last: bool,
) -> Tensor:
    def of_means(grad: Tensor, like: Tensor) -> Tensor:
        # Torch's kernel for two axes is the faster one, and takes a window that is larger than the input.
        flat = like.shape[-3] == kernel_size[0] == 1
        tensors = [_summable(tensor.squeeze(-3) if flat else tensor) for tensor in (grad, like)]
        window = [ints[1:] if flat else ints for ints in (kernel_size, stride, padding)]
        tensors = [_differentiable(tensor, window[2]) if flat else tensor for tensor in tensors]
        backward = aten.avg_pool2d_backward if flat else aten.avg_pool3d_backward
        found: Tensor = backward(*tensors, *window, ceil_mode, count_include_pad, divisor_override)
        return (found.unsqueeze(-3) if flat else found).to(grad.dtype)

    return _gradient(of_means, 3, channels_last, grad_y, x, indices)


def adaptive_pool2d_bwd(
    grad_y: Tensor, x: Tensor, indices: Tensor | None = None, *, channels_last: bool
) -> Tensor:
    def of_means(grad: Tensor, like: Tensor) -> Tensor:
        if grad.shape[-2:] == (1, 1):  # Torch takes this pool as a mean.
            return torch.empty_like(like).copy_(grad / like.shape[-2:].numel())
        found: Tensor = aten._adaptive_avg_pool2d_backward(_summable(grad), _summable(like))
        return found.to(grad.dtype)

    return _gradient(of_means, 2, channels_last, grad_y, x, indices)


def _chunks(x: Tensor, cu_seqlens: Tensor | None, chunk_size: int) -> tuple[Tensor, Tensor]:
    """Return each token's chunk, and each chunk's divisor. Tokens of no sequence go to a further chunk."""
    tokens = torch.arange(x.shape[1], device=x.device)
    sequences = 1 if cu_seqlens is None else len(cu_seqlens) - 1
    count = (x.shape[1] + sequences * (chunk_size - 1)) // chunk_size
    if cu_seqlens is None:
        chunk = tokens // chunk_size
    else:
        offsets = cu_seqlens.long()
        before = functional.pad(((offsets.diff() + chunk_size - 1) // chunk_size).cumsum(0), (1, 0))
        sequence = (tokens[:, None] >= offsets[1:]).sum(1)
        chunk = (before[sequence] + (tokens - offsets[sequence]) // chunk_size).where(
            sequence < sequences, count
        )
    sizes = tokens.new_zeros(count + 1).index_add(0, chunk, torch.ones_like(chunk))
    return chunk, sizes.clamp(min=1)[:, None, None]


def mean_pooling_fwd(x: Tensor, cu_seqlens: Tensor | None = None, *, chunk_size: int) -> Tensor:
    if cu_seqlens is None and x.shape[1] % chunk_size == 0:
        return x.reshape(len(x), x.shape[1] // chunk_size, chunk_size, *x.shape[2:]).mean(2)
    chunk, sizes = _chunks(x, cu_seqlens, chunk_size)
    terms = x.to(torch.promote_types(x.dtype, torch.float32))
    sums = terms.new_zeros(len(x), len(sizes), *x.shape[2:]).index_add(1, chunk, terms)
    return (sums / sizes)[:, :-1].to(x.dtype)


def mean_pooling_bwd(
    grad_y: Tensor, x: Tensor, cu_seqlens: Tensor | None = None, *, chunk_size: int
) -> Tensor:
    chunk, sizes = _chunks(x, cu_seqlens, chunk_size)
    shares = (
        functional.pad(grad_y, (0, 0, 0, 0, 0, 1)).to(torch.promote_types(x.dtype, torch.float32)) / sizes
    )
    return shares.to(x.dtype)[:, chunk]
