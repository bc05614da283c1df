"""Small things that several parts of core do with tensors."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.amp.autocast_mode import is_autocast_available

from tileops.manifest import TensorMeta

Inputs = Sequence[torch.Tensor | None]

ALIGNMENT = 16
"""Bytes to which a kernel may assume that a tensor's first element is aligned."""


def as_tuple(result: Any, count: int = 1) -> tuple[Any, ...]:
    """Return what an op of ``count`` outputs returned, as one item an output."""
    if isinstance(result, tuple | list):
        return tuple(result)
    return () if result is None and count == 0 else (result,)


def from_tuple(outputs: Sequence[Any]) -> Any:
    """Return outputs as an op does: None for none, one by itself, several as a tuple."""
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None


def blanks(metas: Iterable[TensorMeta | None], device: torch.device | str) -> list[torch.Tensor | None]:
    """Return an uninitialised tensor for each description."""
    return [None if m is None else torch.empty(m.shape, dtype=m.dtype, device=device) for m in metas]


def replicas(inputs: Inputs, device: str | None = None) -> list[torch.Tensor | None]:
    """Return copies with the same strides and alignment, which therefore reach the same kernel."""
    return [None if tensor is None else _replica(tensor.detach(), device) for tensor in inputs]


def _replica(tensor: torch.Tensor, device: str | None) -> torch.Tensor:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    lead = tensor.data_ptr() % ALIGNMENT // tensor.element_size()
    memory = tensor.new_empty(lead + span, device=device)
    if not memory.is_meta:
        memory[lead:].copy_(tensor.as_strided((span,), (1,)))
    return memory.as_strided(tensor.shape, tensor.stride(), lead)


def device_of(inputs: Inputs) -> torch.device:
    """Return the device of the first tensor, or torch's default if there is none."""
    for tensor in inputs:
        if tensor is not None:
            return tensor.device
    return torch.get_default_device()


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which torch computes on ``device`` in the dtypes that it is given."""
    if is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def autocast(*inputs: Any) -> tuple[Any, ...]:
    """Return the inputs as ``torch.autocast`` would hand them to a matmul."""
    if not torch._C._is_any_autocast_enabled():
        return inputs
    return tuple([t.to(torch.get_autocast_dtype(t.device.type)) if needs_cast(t) else t for t in inputs])


def needs_cast(tensor: object) -> bool:
    """Return whether `autocast` would give it another dtype. What is no tensor is for the op to refuse."""
    if not (
        torch._C._is_any_autocast_enabled()
        and isinstance(tensor, torch.Tensor)
        and tensor.is_floating_point()
    ):
        return False
    device = tensor.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return is_on and tensor.dtype not in (torch.float64, torch.get_autocast_dtype(device))
