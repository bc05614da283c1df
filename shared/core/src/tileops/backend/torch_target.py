"""The ``torch`` target: each op's reference. It claims CPU tensors, and serves others only by name."""

from collections.abc import Callable
from typing import Any

import torch

from tileops.backend import register_detector, register_kernel_builder
from tileops.core import Op
from tileops.core.tensors import as_tuple, from_tuple, without_autocast
from tileops.manifest import Binding


def register() -> None:
    """Register the target, as any backend would."""
    register_detector("torch", lambda device: device.type == "cpu")
    register_kernel_builder("*", "torch", _build)


def _build(op: Op, binding: Binding, device: torch.device) -> Callable[..., Any]:
    def run(*inputs: torch.Tensor | None) -> Any:
        with without_autocast(device):
            outputs = as_tuple(op.reference(*inputs), len(binding.outputs))
        # A reference may return an input, a view of one, or the same tensor twice.
        taken = {tensor.untyped_storage().data_ptr() for tensor in inputs if tensor is not None}
        return from_tuple([_fresh(output, taken) for output in outputs])

    return run


def _fresh(output: Any, taken: set[int]) -> Any:
    if not isinstance(output, torch.Tensor):
        return output
    storage = output.untyped_storage().data_ptr()
    if storage in taken or output.storage_offset() or not output.is_contiguous():
        return output.clone(memory_format=torch.contiguous_format)
    taken.add(storage)
    return output
