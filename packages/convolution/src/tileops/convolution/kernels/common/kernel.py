"""The base of the family's kernels."""

from typing import Any

from tileops.core import Kernel


class ConvKernel(Kernel):
    """A kernel whose programs are compiled for a ``variant``, which a subclass's ``variant_for`` gives."""

    replayable = True
    by_bucket = True

    def __init__(self, variant: Any, groups: int, sm_count: int, config: Any) -> None:
        self.variant = variant
        self.groups = groups
        self.sm_count = sm_count
        self.config = config
