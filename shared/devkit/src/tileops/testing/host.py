"""What this machine offers to tests. Nothing is imported until somebody asks."""

import functools
import re


@functools.cache
def card() -> str | None:
    """The name of the current GPU, or None without one."""
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


@functools.cache
def has_nvcc() -> bool:
    import shutil

    return shutil.which("nvcc") is not None


def slug(name: str) -> str:
    """A card's name as it appears in file names: ``NVIDIA H100 80GB HBM3`` gives ``h100-80gb-hbm3``."""
    return "-".join(re.findall("[a-z0-9]+", name.lower())).removeprefix("nvidia-")
