"""From the arguments of FlashAttention's functions to those of the ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tileops.attention.functional import write_kv_cache

_KVCACHE = "flash_attn_with_kvcache"


def refuse(function: str, **arguments: Tensor | float | None) -> None:
    """Raise if one of these arguments is neither None nor 0."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            raise ValueError(f"{function}: {name} is not supported")


def params_of(
    softmax_scale: float | None, causal: bool, window_size: Sequence[int], softcap: float
) -> dict[str, Any]:
    """Return the ops' params. Any negative side of a window has no limit, and a softcap of 0 is none."""
    if not isinstance(window_size, Sequence) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair of ints, got {window_size!r}")
    return {
        "is_causal": bool(causal),
        "window_size_left": max(window_size[0], -1),
        "window_size_right": max(window_size[1], -1),
        "sm_scale": softmax_scale,
        "softcap": softcap if softcap > 0 else None,
    }


def heads_first(lse: Tensor) -> Tensor:
    """Return a log-sum-exp in FlashAttention's layout."""
    return lse.mT.contiguous()


def check_axes(name: str, tensor: object, axes: int, first: int | None = None) -> None:
    """Raise unless an argument of `flash_attn_with_kvcache` has that many axes, and that ``first`` size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{_KVCACHE}: {name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dim() != axes or (first is not None and tensor.shape[0] != first):
        wanted = f"{axes} axes" if first is None else f"{axes} axes, the first of {first}"
        raise ValueError(f"{_KVCACHE}: {name} must have {wanted}, got {tuple(tensor.shape)}")


class KVCache(NamedTuple):
    """A cache as `paged_attention` takes it. In one without a block table, each sequence has one page."""

    k: Tensor
    v: Tensor
    table: Tensor
    lengths: Tensor

    @classmethod
    def of(
        cls,
        k_cache: Tensor,
        v_cache: Tensor,
        batch: int,
        lengths: int | Tensor | None,
        rows: Tensor | None,
        table: Tensor | None,
    ) -> Self:
        """``rows`` is ``cache_batch_idx``. Without ``lengths``, each sequence fills all its pages."""
        check_axes("k_cache", k_cache, 4)
        check_axes("v_cache", v_cache, 4)
        like: dict[str, Any] = {"dtype": torch.int32, "device": k_cache.device}
        if table is not None:
            check_axes("the block table", table, 2, batch if rows is None else None)
        if rows is not None:
            check_axes("cache_batch_idx", rows, 1, batch)
            table = rows[:, None] if table is None else table[rows]
        elif table is None:
            if k_cache.shape[0] < batch:
                raise ValueError(f"{_KVCACHE}: k_cache has {k_cache.shape[0]} sequences, and q has {batch}")
            table = torch.arange(batch, **like)[:, None]
        room = table.shape[1] * k_cache.shape[1]
        if not isinstance(lengths, Tensor):
            if lengths is not None and not 0 <= lengths <= room:
                raise ValueError(f"{_KVCACHE}: cache_seqlens must be from 0 to {room}, got {lengths}")
            lengths = torch.full((batch,), room if lengths is None else lengths, **like)
        check_axes("cache_seqlens", lengths, 1, batch)
        return cls(k_cache, v_cache, table, lengths)

    def append(self, k: Tensor, v: Tensor, offsets: Tensor | None) -> Self:
        """Write new tokens, packed by ``offsets`` or else equally many each. Any without room are dropped."""
        batch, columns = self.table.shape
        page_size = self.k.shape[1]
        for name, new in (("k", k), ("v", v)):
            check_axes(name, new, *((4, batch) if offsets is None else (3,)))
        if not batch * columns * page_size:
            return self
        tokens = torch.arange(k.shape[-3], device=k.device)
        counts: Tensor | int = k.shape[-3]
        if offsets is None:
            sequences = torch.arange(batch, device=k.device)[:, None]
            positions = self.lengths[:, None] + tokens
        else:
            check_axes("cu_seqlens_k_new", offsets, 1, batch + 1)
            counts = offsets.diff()
            sequences = torch.searchsorted(offsets[1:-1], tokens, right=True)
            positions = (self.lengths - offsets[:-1])[sequences] + tokens
            positions.masked_fill_(tokens >= offsets[-1], columns * page_size)
        pages = self.table[sequences, (positions // page_size).clamp_(max=columns - 1)]
        slots = torch.add(positions % page_size, pages, alpha=page_size)
        slots.masked_fill_(positions >= columns * page_size, -1)
        write_kv_cache(k.flatten(0, -3), v.flatten(0, -3), self.k, self.v, slots.flatten())
        return self._replace(lengths=(self.lengths + counts).clamp_(max=columns * page_size))
