"""Whether torch can describe the tensors of a call whose sizes were typed, not taken from tensors."""

from collections.abc import Mapping
from typing import Any

from .binding import Binding
from .limits import MAX_AXES

LARGEST_SIZE = 2**63 - 1
"""torch keeps each size and stride, and a tensor's bytes, in a signed 64-bit integer."""


def check_numbers(values: Mapping[str, Any]) -> None:
    """Raise `ValueError` unless each int among some indices or params fits 64 bits."""
    for name, value in values.items():
        for number in value if isinstance(value, tuple | list) else (value,):
            if isinstance(number, int) and not -LARGEST_SIZE - 1 <= number <= LARGEST_SIZE:
                raise ValueError(f"{name} is past the limit of 2 ** 63 - 1 for a size")


def check_tensors(binding: Binding) -> None:
    """Raise `ValueError` if no tensor can have the shape of one of the call's inputs or outputs."""
    for name, meta in (*binding.inputs.items(), *binding.outputs.items()):
        if meta is None:
            continue
        if len(meta.shape) > MAX_AXES:
            raise ValueError(f"{binding.spec.name}: '{name}' has more than the limit of {MAX_AXES} axes")
        extent = meta.dtype.itemsize
        for size in meta.shape:
            extent *= max(size, 1)  # An empty tensor has strides too.
            if extent > LARGEST_SIZE:
                raise ValueError(
                    f"{binding.spec.name}: '{name}' cannot have the shape {meta.shape!r:.200}, "
                    "which is past the limit of 2 ** 63 - 1 bytes for a tensor"
                )
