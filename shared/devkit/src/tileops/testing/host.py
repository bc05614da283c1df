"""What this machine offers to tests. Nothing is imported until somebody asks."""

import functools
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tileops.core.device import DeviceFacts


@functools.cache
def card() -> str | None:
    """The name of the current GPU, or None without one."""
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def facts() -> "DeviceFacts":
    """The facts of the current GPU; without one, Hopper's."""
    import torch

    from tileops.core.device import facts_of, stated_facts

    return facts_of(torch.device("cuda")) if torch.cuda.is_available() else stated_facts(90)


@functools.cache
def has_nvcc() -> bool:
    from tileops.core import toolchain

    return toolchain.has_nvcc()


def slug(name: str) -> str:
    """A card's name as it appears in file names: ``NVIDIA H100 80GB HBM3`` gives ``h100-80gb-hbm3``."""
    return "-".join(re.findall("[a-z0-9]+", name.lower())).removeprefix("nvidia-")
