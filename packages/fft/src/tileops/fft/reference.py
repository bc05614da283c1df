"""The ops in plain torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _transformed(function: Callable[..., Tensor], x: Tensor, **params: Any) -> Tensor:
    if x.numel():
        return function(x, **params)
    # Torch's FFT libraries refuse an empty batch.
    row = function(x.new_zeros(x.shape[-1]), **params)
    return row.new_empty(*x.shape[:-1], len(row))


def _is_own_mirror(length: int, like: Tensor) -> Tensor:
    """Return which bins of a real signal's spectrum are real: the first, and an even length's last."""
    return 2 * torch.arange(length // 2 + 1, device=like.device) % length == 0


def _adjoint(norm: str) -> str:
    return {"backward": "forward", "forward": "backward"}.get(norm, norm)


def fft_c2c_fwd(x: Tensor, *, inverse: bool, norm: str) -> Tensor:
    return _transformed(torch.fft.ifft if inverse else torch.fft.fft, x, norm=norm)


def fft_r2c_fwd(x: Tensor, *, norm: str) -> Tensor:
    return _transformed(torch.fft.rfft, x, norm=norm)


def fft_c2r_fwd(x: Tensor, *, n: int | None, norm: str) -> Tensor:
    length = n or 2 * (x.shape[-1] - 1)
    # Torch says that it ignores these imaginary parts, but cuFFT requires them to be zero.
    hermitian = torch.complex(x.real, x.imag.masked_fill(_is_own_mirror(length, x), 0))
    return _transformed(torch.fft.irfft, hermitian, n=length, norm=norm)


def fft_r2c_bwd(grad_y: Tensor, *, n: int | None, norm: str) -> Tensor:
    once = _is_own_mirror(n or 2 * (grad_y.shape[-1] - 1), grad_y)
    return fft_c2r_fwd(grad_y.where(once, grad_y / 2), n=n, norm=_adjoint(norm))


def fft_c2r_bwd(grad_y: Tensor, *, norm: str) -> Tensor:
    spectrum = fft_r2c_fwd(grad_y, norm=_adjoint(norm))
    return spectrum.where(_is_own_mirror(grad_y.shape[-1], grad_y), 2 * spectrum)
