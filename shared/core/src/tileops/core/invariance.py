"""The switch for results that do not depend on the batch. Kernels read it where they are selected."""

import os

from tileops.core import memo

_enabled = os.environ.get("TILEOPS_BATCH_INVARIANT") == "1"


def is_batch_invariant() -> bool:
    """Return whether `set_batch_invariant` is in force."""
    return _enabled


def set_batch_invariant(enabled: bool) -> None:
    """Have each token's results be the same bits in any batch, in all threads, at some cost in speed.

    ``TILEOPS_BATCH_INVARIANT=1`` sets it from the start. A CUDA graph keeps the kernels that it captured.
    """
    global _enabled
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be a bool, got {enabled!r}")
    _enabled = enabled
    memo.forget()
