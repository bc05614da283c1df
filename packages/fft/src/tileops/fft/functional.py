"""The family as plain functions, with the names and arguments of ``torch.fft``."""

import torch
from torch import Tensor
from torch.nn import functional

from tileops.core import Op, shared_op
from tileops.fft.ops.transforms import FFTC2CFwdOp, FFTC2RFwdOp, FFTR2CFwdOp, Norm


def _rows(name: str, input: Tensor, n: int | None, dim: int) -> Tensor:
    """Check the arguments, and return the input with ``dim`` last, as floats if it has integers."""
    if not isinstance(input, Tensor):
        raise TypeError(f"{name}: input must be a tensor, got {type(input).__name__}")
    if n is not None and not isinstance(n, int | torch.SymInt):
        raise TypeError(f"{name}: n must be an int or None, got {type(n).__name__}")
    if n is not None and not 0 < n <= 2**28:
        raise ValueError(f"{name}: n must be from 1 to 2**28, got {n}")
    if not input.dim():
        raise ValueError(f"{name}: input must have an axis to transform, got a scalar")
    x = input if dim == -1 else input.movedim(dim, -1)
    return x if x.is_floating_point() or x.is_complex() else x.to(torch.get_default_dtype())


def _as_complex(x: Tensor) -> Tensor:
    """16-bit floats stay as they are, for the op to refuse."""
    return (
        x.to(torch.promote_types(x.dtype, torch.complex64))
        if x.dtype in (torch.float32, torch.float64)
        else x
    )


def _apply(op: Op, x: Tensor, width: int | None, dim: int) -> Tensor:
    """Transform rows that are cut to ``width``, or padded with zeros."""
    y: Tensor = op(
        x if width is None or width == x.shape[-1] else functional.pad(x, (0, width - x.shape[-1]))
    )
    return y if dim == -1 else y.movedim(-1, dim)


def fft(input: Tensor, n: int | None = None, dim: int = -1, norm: Norm | None = None) -> Tensor:
    x = _as_complex(_rows("fft", input, n, dim))
    return _apply(shared_op(FFTC2CFwdOp, False, "backward" if norm is None else norm), x, n, dim)


def ifft(input: Tensor, n: int | None = None, dim: int = -1, norm: Norm | None = None) -> Tensor:
    x = _as_complex(_rows("ifft", input, n, dim))
    return _apply(shared_op(FFTC2CFwdOp, True, "backward" if norm is None else norm), x, n, dim)


def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: Norm | None = None) -> Tensor:
    x = _rows("rfft", input, n, dim)
    return _apply(shared_op(FFTR2CFwdOp, "backward" if norm is None else norm), x, n, dim)


def irfft(input: Tensor, n: int | None = None, dim: int = -1, norm: Norm | None = None) -> Tensor:
    x = _as_complex(_rows("irfft", input, n, dim))
    op = shared_op(FFTC2RFwdOp, n, "backward" if norm is None else norm)
    return _apply(op, x, None if n is None else n // 2 + 1, dim)
