"""What families do on the host before a launch: limits, names, and whether a tensor can stay where it is."""

from contextlib import suppress

import torch
from torch import Tensor

from tileops.manifest.functions import dtype_name

__all__ = ["VECTOR_BYTES", "as_rows", "check_count", "dense", "dtype_name", "row_stride", "storage_name"]

VECTOR_BYTES = 16
"""The most that a thread moves with one instruction, from an address that is a multiple of it."""
_MOST = 2_000_000_000


def check_count(owner: str, what: str, count: int) -> None:
    """Raise if there are more of something than a kernel counts in 32 bits. Addresses have 64."""
    # Not a rule of the spec, where torch.export would take it for a constraint on each dynamic size.
    if count > _MOST:
        raise ValueError(f"{owner} must have at most {_MOST} {what}, got {count}")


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
            row, column = tensor.view(-1, width).stride()
            if column == 1 and row * tensor.element_size() % VECTOR_BYTES == 0:
                return tensor
    return dense(tensor)


def row_stride(tensor: Tensor | None, width: int) -> int:
    """Return how far apart the rows of a tensor from `as_rows` lie."""
    return width if tensor is None or tensor.is_contiguous() else tensor.view(-1, width).stride(0)
