"""What a forward pass is given besides the weights: packed tokens, their pages, and tables by position."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Sequences(NamedTuple):
    """The sequences of a batch, as paged attention takes them."""

    block_table: Tensor
    kv_lens: Tensor
    cu_seqlens_q: Tensor

    def last_chunks(self, chunk: int, page_size: int) -> "Sequences":
        """Return each sequence from the last multiple of ``chunk`` on. No queries may lie before that."""
        chunks = (self.kv_lens - 1).clamp(min=0) // chunk
        width = self.block_table.shape[1]
        columns = torch.arange(width, device=chunks.device) + chunks[:, None] * (chunk // page_size)
        block_table = self.block_table.gather(1, columns.clamp(max=width - 1))
        return Sequences(block_table, self.kv_lens - chunks * chunk, self.cu_seqlens_q)


class Batch(NamedTuple):
    """Packed tokens, with their positions and their slots in the cache. Padding has the slot -1 and no keys.

    Attributes:
        last_tokens: The tokens whose logits are wanted. None in a decode batch, where that is all of them.
        cu_seqlens_k, keys: For a prefill: where each sequence's keys would start if they were packed, and
            their padded count.
        state_slots: Each sequence's slot in the pools of recurrent states. In a decode batch, that of padding
            is -1. In a prefill it is a spare one.
        is_continued: For a prefill: whether a sequence's slot holds its state after earlier tokens.
        longest: For a prefill: the most keys that a sequence has.
    """

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    sequences: Sequences
    last_tokens: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    keys: int = 0
    state_slots: Tensor | None = None
    is_continued: Tensor | None = None
    longest: int = 0


class PositionTables(NamedTuple):
    """A row for each position: float32 tables as the RoPE ops take them, and a factor for the queries."""

    cos: Tensor | None = None
    sin: Tensor | None = None
    query_scale: Tensor | None = None


class State(NamedTuple):
    """What a mixer keeps of a sequence of any length. Its dtype is by default the model's."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None = None


class Cache(NamedTuple):
    """What each layer's mixer declares: tensors of ``(pages, page size, ...)``, and of ``(slots, ...)``."""

    pages: tuple[tuple[Tensor, ...], ...]
    states: tuple[tuple[Tensor, ...], ...]
    tables: Mapping[str, PositionTables]
    page_size: int


class MixerInputs(NamedTuple):
    """A batch as the layers of one kind see it. ``tables.query_scale`` has a row for each token.

    Attributes:
        shared: What a mixer leaves for the later ones of this pass.
    """

    batch: Batch
    tables: PositionTables
    pages: tuple[Tensor, ...]
    last_chunks: Sequences | None
    states: tuple[Tensor, ...] = ()
    shared: dict[str, Any] | None = None
