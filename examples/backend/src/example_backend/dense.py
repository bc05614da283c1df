"""The target ``dense``: the Hadamard transform as one GEMM with its matrix, on any device."""

from collections.abc import Callable

import torch
from torch import Tensor

from tileops.backend import OpNotAvailableError
from tileops.core import Op
from tileops.manifest import Binding


def build(op: Op, binding: Binding, device: torch.device) -> Callable[[Tensor], Tensor]:
    width = binding.indices["N"]
    scale = binding.params["scale"]
    if width > 1024:
        raise OpNotAvailableError(f"the target 'dense' takes widths up to 1024, got {width}")
    matrix = torch.full((1, 1), scale, dtype=torch.float64, device=device)
    while len(matrix) < width:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return lambda x: (x.double() @ matrix).to(x.dtype)
