"""What families do on the host before a launch: limits, names, and whether a tensor can stay where it is."""

from contextlib import suppress

import torch
from torch import Tensor

from tileops.manifest.functions import dtype_name

__all__ = [
    "REGISTERS_PER_SM",
    "VECTOR_BYTES",
    "as_rows",
    "check_count",
    "dense",
    "dtype_name",
    "row_stride",
    "storage_name",
]

REGISTERS_PER_SM = 65536
"""The 32-bit registers that the CTAs of an SM share."""
VECTOR_BYTES = 16
"""The widest vectorised access of a thread. Its address must be a multiple of this."""
_MAX_COUNT = 2_000_000_000


def check_count(owner: str, what: str, count: int) -> None:
    """Raise if there are more of something than a kernel counts in 32 bits. Addresses have 64."""
    # Not a rule of the spec, where torch.export would take it for a constraint on each dynamic size.
    if count > _MAX_COUNT:
        raise ValueError(f"{owner} must have at most {_MAX_COUNT} {what}, got {count}")


def storage_name(dtype: torch.dtype) -> str:
    """Return the dtype in which a program reads and writes such a tensor."""
    return "uint8" if dtype == torch.bool else dtype_name(dtype)


def dense(tensor: Tensor) -> Tensor:
    """Return the tensor if it is contiguous and aligned, and else a copy."""
    if tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def as_rows(tensor: Tensor, width: int) -> Tensor:
    """Return the tensor if its rows are dense, aligned and evenly spaced, and else `dense` of it."""
    if not tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0:
        with suppress(RuntimeError):  # Its axes may not merge.
            pitch, element_stride = tensor.view(-1, width).stride()
            if element_stride == 1 and pitch * tensor.element_size() % VECTOR_BYTES == 0:
                return tensor
    return dense(tensor)


def row_stride(tensor: Tensor | None, width: int) -> int:
    """Return the stride, in elements, between the rows of a tensor from `as_rows`."""
    return width if tensor is None or tensor.is_contiguous() else tensor.view(-1, width).stride(0)
