"""A pool of states in torch, as the references read and write it: by slot, with no host sync."""

import torch
from torch import Tensor


def read_pool(pool: Tensor, slots: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """Return the states of ``count`` sequences, and which of those have a slot in the pool."""
    if slots is None:
        return pool[:count], torch.ones(count, dtype=torch.bool, device=pool.device)
    active = (slots >= 0) & (slots < len(pool))
    return pool[slots * active] if len(pool) else pool.new_zeros((count, *pool.shape[1:])), active


def write_pool(pool: Tensor, slots: Tensor | None, active: Tensor, states: Tensor) -> None:
    """Write the states of the ``active`` sequences."""
    if slots is None:
        pool[: len(states)] = states
    elif len(pool) and len(states):
        # Padding repeats the write of an active sequence. If there is none, slot 0 gets what it holds.
        rows = torch.where(active, torch.arange(len(states), device=pool.device), active.int().argmax())
        pool[(slots * active)[rows]] = torch.where(active.any(), states[rows].to(pool.dtype), pool[0])
