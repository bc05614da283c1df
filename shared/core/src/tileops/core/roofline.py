"""What the GPU can do, and how near a call comes to that."""

from functools import cache

import torch

from tileops.core.accuracy import without_tf32
from tileops.core.timer import best_us
from tileops.manifest.functions import dtype_name

# The tensor cores' rate in each dtype, as a multiple of that in bfloat16.
_TENSOR_RATES = {
    "float16": 1.0,
    "bfloat16": 1.0,
    "float32": 0.5,
    "float8_e4m3fn": 2.0,
    "float8_e5m2": 2.0,
    "int8": 2.0,
}


def tensor_core_roof(dtype: torch.dtype) -> str:
    """Return the ``roof_key`` of an op that multiplies ``dtype`` on the tensor cores."""
    name = dtype_name(dtype)
    if name not in _TENSOR_RATES:
        raise ValueError(f"dtype must be one of {', '.join(_TENSOR_RATES)}, got {dtype!r}")
    return f"tensor_core_{name}"


def roofline_share(flops: float, nbytes: float, roof: str, time_us: float, device: torch.device) -> float:
    """Return the least time that the GPU's ceilings allow, as a share of ``time_us``."""
    arithmetic = flops / peak_flops(roof, device) if flops else 0.0
    return 1e6 * max(arithmetic, nbytes / copy_bandwidth(device)) / time_us


def peak_flops(roof: str, device: torch.device) -> float:
    """Return the FLOP/s of the unit that a ``roof_key`` names, measured once a process."""
    if roof == "fp32":
        return _matmul_rate(_gpu(device), torch.float32, 4096)
    name = roof.removeprefix("tensor_core_")
    if name == roof or name not in _TENSOR_RATES:
        raise ValueError(f"roof must be 'fp32' or come from tensor_core_roof, got {roof!r}")
    return _TENSOR_RATES[name] * _matmul_rate(_gpu(device), torch.bfloat16, 8192)


def copy_bandwidth(device: torch.device) -> float:
    """Return the bytes a second that a large copy reads and writes, measured once a process."""
    return _copy_rate(_gpu(device))


def _gpu(device: torch.device) -> torch.device:
    device = torch.device(device)
    if device.type != "cuda":
        raise ValueError(f"ceilings are measured on a GPU, got {device}")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


@cache
def _copy_rate(device: torch.device) -> float:
    source = torch.empty(2**27, dtype=torch.float32, device=device)
    copy = torch.empty_like(source)
    return 2e6 * source.nbytes / best_us(lambda: copy.copy_(source), device)


@cache
def _matmul_rate(device: torch.device, dtype: torch.dtype, size: int) -> float:
    # Zeros draw the least power, so the clocks stay up and the rate is a ceiling.
    a, b, product = torch.zeros(3, size, size, dtype=dtype, device=device)
    with without_tf32():
        return 2e6 * size**3 / best_us(lambda: torch.mm(a, b.T, out=product), device)
