"""What this machine offers to tests. Nothing is imported until somebody asks."""

import functools
import re
from pathlib import Path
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


def result_file(folder: Path) -> Path:
    """This GPU's file in a folder of results: ``NVIDIA H100 80GB HBM3`` has ``h100-80gb-hbm3.json``."""
    return folder / f"{'-'.join(re.findall('[a-z0-9]+', str(card()).lower())).removeprefix('nvidia-')}.json"
