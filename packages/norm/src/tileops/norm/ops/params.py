"""What all of the family's ops read from their weights."""

import torch


def param_dtype(x: torch.Tensor, *params: torch.Tensor | None) -> torch.dtype:
    """Return the dtype of the params that are passed, or else that of ``x``."""
    return next((param.dtype for param in params if param is not None), x.dtype)
