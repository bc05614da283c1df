"""What selection and compilation know about a GPU: read off the GPU, or stated without one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

_KIB = 1024
OLDEST_ARCH = 80


@dataclass(frozen=True)
class DeviceFacts:
    """One GPU, as far as a kernel may depend on it.

    Attributes:
        arch: Compute capability as one number, such as 90 for Hopper.
        sm_count: Streaming multiprocessors.
        smem_budget: Bytes of shared memory that one block may take.
    """

    arch: int
    sm_count: int
    smem_budget: int


# A typical GPU of each architecture, for work without one.
_STATED = {
    80: DeviceFacts(80, 108, 163 * _KIB),
    86: DeviceFacts(86, 84, 99 * _KIB),
    89: DeviceFacts(89, 128, 99 * _KIB),
    90: DeviceFacts(90, 132, 227 * _KIB),
    100: DeviceFacts(100, 148, 227 * _KIB),
    120: DeviceFacts(120, 170, 99 * _KIB),
}

_building: ContextVar[DeviceFacts | None] = ContextVar("tileops_building_for", default=None)
compiles: ContextVar[bool] = ContextVar("tileops_compiles", default=True)


def too_old(arch: int) -> str:
    """Return what to tell the owner of a GPU before `OLDEST_ARCH`."""
    return (
        f"this GPU is sm_{arch}, and the kernels need sm_{OLDEST_ARCH} (Ampere) or later; "
        "`tileops.core.set_default_target('torch')` runs the ops in plain torch instead"
    )


def stated_facts(arch: int) -> DeviceFacts:
    """Return the facts of a typical GPU of ``arch``."""
    if arch not in _STATED:
        raise ValueError(f"arch must be one of {', '.join(map(str, _STATED))}, got {arch!r}")
    return _STATED[arch]


@contextmanager
def building_for(facts: DeviceFacts, *, compile: bool = True) -> Iterator[None]:
    """Let meta tensors stand for the stated GPU: kernels are chosen and built for it, and none runs."""
    tokens = _building.set(facts), compiles.set(compile)
    try:
        yield
    finally:
        _building.reset(tokens[0])
        compiles.reset(tokens[1])


def building() -> DeviceFacts | None:
    """Return the facts given to the enclosing `building_for`, if there is one."""
    return _building.get()


def facts_of(device: torch.device) -> DeviceFacts:
    """Return the facts of a CUDA device, or of the GPU that the meta device stands for."""
    if device.type == "cuda":
        return _gpu_facts(torch.cuda.current_device() if device.index is None else device.index)
    facts = _building.get()
    if device.type != "meta" or facts is None:
        raise ValueError(f"{device} is not a GPU, and does not stand for one")
    return facts


@cache
def _gpu_facts(index: int) -> DeviceFacts:
    properties: Any = torch.cuda.get_device_properties(index)
    return DeviceFacts(
        10 * properties.major + properties.minor,
        properties.multi_processor_count,
        properties.shared_memory_per_block_optin,
    )
