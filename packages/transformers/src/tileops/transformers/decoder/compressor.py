"""DeepSeek V4's compression of each window of tokens into one entry, for packed tokens.

An entry is made by the pass that has its window's last token. The tokens before that may be of earlier
passes, so each sequence keeps the projections of its latest ones in a ring buffer.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops import attention, rope
from tileops.core import shared_op
from tileops.transformers.decoder.batch import Batch, PositionTables, State
from tileops.transformers.decoder.linear import Linear
from tileops.transformers.decoder.norm import Norm
from tileops.transformers.layers import run


class Windows(NamedTuple):
    """The windows that end in a batch. The host does not know their count, so there are spare ones.

    Attributes:
        sequences, numbers: Each window's sequence, and the number of its entry there. A spare one has -1.
        starts: The position of its first token.
        positions: Those of the tokens that its entry pools, which are negative before the sequence.
        batch_rows: Where those tokens are in the batch, or -1.
        ring_rows: Where they are in the ring buffers otherwise.
        ring_slots: For each token of the batch, its row in the ring buffers; -1 if none will need it.
    """

    sequences: Tensor
    numbers: Tensor
    starts: Tensor
    positions: Tensor
    batch_rows: Tensor
    ring_rows: Tensor
    ring_slots: Tensor


class Compressor(NamedTuple):
    """A window has a token for each row of ``position_bias``; see `attention.KVCompressFwdOp`."""

    kv: Linear
    gate: Linear
    position_bias: Tensor
    norm: Norm
    overlap: bool

    @property
    def rate(self) -> int:
        return len(self.position_bias)

    @property
    def state(self) -> State:
        """The ring buffer: ``kv`` and ``gate`` side by side, for as many tokens as an entry pools."""
        return State((self.rate * (2 if self.overlap else 1), 2 * self.position_bias.shape[1]))

    def windows(self, batch: Batch, sequence_of: Tensor) -> Windows:
        """Return the windows that end in a batch, given each token's sequence."""
        rate = self.rate
        span = self.state.shape[0]
        tokens = len(batch.tokens)
        _, kv_lens, cu_seqlens_q = batch.sequences
        state_slots: Any = batch.state_slots
        is_real = batch.slots >= 0
        ring_starts = state_slots.clamp(min=0)[sequence_of] * span
        is_kept = is_real & (kv_lens[sequence_of] - batch.positions <= span)

        # The last token of each window. A sequence may end one window more than its new tokens would fill.
        ended = (is_real & (batch.positions % rate == rate - 1)).cumsum(0)
        order = torch.arange(min(tokens, tokens // rate + len(kv_lens)), device=ended.device)
        last = torch.searchsorted(ended, order, right=True).clamp(max=tokens - 1)
        sequences = sequence_of[last]
        numbers = batch.positions[last] // rate

        back = torch.arange(1 - span, 1, device=ended.device)
        positions = batch.positions[last, None] + back
        batch_rows = last[:, None] + back
        return Windows(
            sequences=sequences,
            numbers=torch.where(order < ended[-1:], numbers, -1),
            starts=numbers * rate,
            positions=positions,
            batch_rows=torch.where(batch_rows >= cu_seqlens_q[sequences, None], batch_rows, -1),
            ring_rows=ring_starts[last, None] + positions % span,
            ring_slots=torch.where(is_kept, ring_starts + batch.positions % span, -1),
        )

    def __call__(self, x: Tensor, windows: Windows, rings: Tensor, tables: PositionTables) -> Tensor:
        """Return each window's entry, and bring the ring buffers up to date."""
        projected = torch.cat([self.kv(x), self.gate(x)], 1)
        earlier = rings.flatten(0, 1)[windows.ring_rows]
        pooled = torch.where(windows.batch_rows[..., None] < 0, earlier, projected[windows.batch_rows])
        write_rows(projected, rings, windows.ring_slots)
        kv, gate = pooled.chunk(2, 2)
        if self.overlap:  # A sequence's first window has none before it.
            is_missing = windows.positions[..., None] < 0
            kv.masked_fill_(is_missing, 0)
            gate.masked_fill_(is_missing, -math.inf)
        entries = shared_op(attention.KVCompressFwdOp, self.overlap)(kv, gate, self.position_bias)[:, -1:]
        return rotate_ends(self.norm(entries), tables, windows.starts)[:, 0]


def rotate_ends(heads: Tensor, tables: PositionTables, positions: Tensor, *, back: bool = False) -> Tensor:
    """Rotate adjacent pairs at the end of each head, in place. The op also wants keys, and gets one head."""
    cos: Any = tables.cos
    ends = heads[..., -2 * cos.shape[1] :]
    op = shared_op(rope.RoPEBwdOp if back else rope.RoPEFwdOp, True)  # A rotation's gradient is its inverse.
    ends.copy_(op(ends, ends[:, :1], cos, tables.sin, positions)[0])
    return heads


def write_rows(rows: Tensor, pages: Tensor, slots: Tensor) -> None:
    """Copy each row to its slot, unless that is -1. The op takes a row in two parts."""
    first, second = rows.chunk(2, 1)
    run(shared_op(attention.MLAKVCacheWriteFwdOp), first, second, pages, slots)
