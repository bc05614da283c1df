"""What all of the family's ops ask of a call beyond their specs."""

import torch

from tileops.core import Op

_MOST = 2_000_000_000  # Kernels count in 32 bits. Addresses have 64.


def check_count(op: Op, what: str, count: int) -> None:
    """Raise if ``x`` has more of something than a kernel can count."""
    # Not a rule of the spec, where torch.export would take it for a constraint on each dynamic size.
    if count > _MOST:
        raise ValueError(f"{op.spec.name}: x must have at most {_MOST} {what}, got {count}")


def param_dtype(x: torch.Tensor, *params: torch.Tensor | None) -> torch.dtype:
    """Return the dtype of the params that are passed, or else that of ``x``."""
    return next((param.dtype for param in params if param is not None), x.dtype)
