"""DeepSeek V4's attention: over a sliding window of tokens, and over entries that each compress several.

One vector is both key and value. A page has those of its tokens and then the entries that compress them, so
one list of rows names all that a query sees. Prefill and decode go alike, and nothing waits for the device.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops import attention
from tileops.core import shared_op
from tileops.tiles import ceil_div
from tileops.transformers.decoder.batch import Batch, MixerInputs, Sequences, State
from tileops.transformers.decoder.compressor import Compressor, Windows, rotate_ends, write_rows
from tileops.transformers.decoder.latent_attention import by_head
from tileops.transformers.decoder.linear import DenseWeights, Linear
from tileops.transformers.decoder.norm import Hidden, Norm
from tileops.transformers.decoder.sparse_attention import (
    INDEX_HEAD_SIZE,
    attention_slices,
    best_keys,
    index_key_dtype,
    pages_in_use,
    quantize_queries,
)
from tileops.transformers.layers import run

HEAD_SIZE = 512


class Paging(NamedTuple):
    """Of a page's ``page_rows``, ``per_page`` from ``first`` on hold a sequence's items in order."""

    block_table: Tensor
    page_rows: int
    first: int
    per_page: int

    def rows(self, sequences: Tensor, numbers: Tensor) -> Tensor:
        """Return the row in the cache of each item of these numbers, or -1 for a negative one."""
        pages = self.block_table[sequences, numbers.clamp(min=0) // self.per_page]
        return torch.where(numbers < 0, -1, pages * self.page_rows + (numbers % self.per_page + self.first))


class Plan(NamedTuple):
    """What the layers that compress alike share in a pass.

    Attributes:
        sequence_of: Each token's sequence.
        recent: For each token, the rows of its sliding window, which ends with its own.
        entries: Where the entries lie.
        ends: For each token, how many entries it may see.
    """

    sequence_of: Tensor
    recent: Tensor
    windows: Windows | None = None
    entries: Paging | None = None
    ends: Tensor | None = None


class EntryIndexer(NamedTuple):
    """As `Indexer`, with a compressor of its own for the keys. It rotates the end of a head."""

    q: Linear
    compressor: Compressor
    weights: Linear
    top_k: int
    dtype: torch.dtype

    @property
    def cache_shapes(self) -> tuple[tuple[int, ...], ...]:
        """A token's share of a key and of its scale, in elements of the model's dtype."""
        sizes = INDEX_HEAD_SIZE * index_key_dtype(self.dtype).itemsize, torch.float32.itemsize
        return tuple((ceil_div(size, self.compressor.rate * self.dtype.itemsize),) for size in sizes)

    def __call__(self, x: Tensor, q_latent: Tensor, plan: Any, inputs: MixerInputs) -> Tensor:
        """Cache the new keys, and return the numbers of each query's best entries, padded with -1."""
        batch = inputs.batch
        windows = plan.windows
        count = plan.entries.per_page
        _, keys, scales = inputs.pages
        cache = (
            keys.view(index_key_dtype(self.dtype)).view(len(keys), count, INDEX_HEAD_SIZE),
            scales.flatten(1).view(torch.float32)[:, :count],
        )
        slots = plan.entries._replace(page_rows=count, first=0).rows(windows.sequences, windows.numbers)
        k = self.compressor(x, windows, inputs.states[1], inputs.tables)
        run(shared_op(attention.IndexerKCacheWriteFwdOp), k, *cache, slots)

        q = rotate_ends(self.q(q_latent).unflatten(1, (-1, INDEX_HEAD_SIZE)), inputs.tables, batch.positions)
        head_weights = (
            self.weights.in_dtype(x.dtype) if isinstance(self.weights, DenseWeights) else self.weights
        )
        q, weights = quantize_queries(q, head_weights(x).float())
        _, kv_lens, cu_seqlens_q = batch.sequences
        sequences = Sequences(plan.entries.block_table, kv_lens // self.compressor.rate, cu_seqlens_q)
        return best_keys(q, weights, cache, sequences, plan.ends, self.top_k)[:, 0]


class CompressedAttention(NamedTuple):
    """A mixer. With a compressor and no indexer, a query sees all entries that are finished by then.

    Attributes:
        q_down, q_norm, q_up: Give the queries, of which ``head_norm`` then normalizes each head.
        window: How many tokens a query sees, with its own.
        grouped_out: Has a block of rows for each of ``groups`` groups of heads. The layer's ``out`` follows.
    """

    q_down: Linear
    q_norm: Norm
    q_up: Linear
    head_norm: Norm
    kv: Linear
    kv_norm: Norm
    sinks: Tensor
    scale: float
    window: int
    grouped_out: Linear
    groups: int
    compressor: Compressor | None
    indexer: EntryIndexer | None

    @property
    def cache_shapes(self) -> tuple[tuple[int, ...], ...]:
        share = 0 if self.compressor is None else HEAD_SIZE // self.compressor.rate
        return (HEAD_SIZE + share,), *(() if self.indexer is None else self.indexer.cache_shapes)

    @property
    def states(self) -> tuple[State, ...]:
        compressors = self.compressor, None if self.indexer is None else self.indexer.compressor
        return tuple(one.state for one in compressors if one is not None)

    @property
    def mixes_prefill_and_decode(self) -> bool:
        return True

    def __call__(self, norm: Norm, hidden: Hidden, inputs: MixerInputs) -> tuple[Tensor, Tensor]:
        batch = inputs.batch
        tables = inputs.tables
        pages = inputs.pages[0].view(len(inputs.pages[0]), -1, HEAD_SIZE)
        plan = self._shared_plan(inputs, pages.shape[1])
        x, residual = norm.of_sum(hidden)
        q_latent = self.q_norm(self.q_down(x))

        kv = rotate_ends(self.kv_norm(self.kv(x))[:, None], tables, batch.positions)
        write_rows(kv[:, 0], pages, plan.recent[:, -1].contiguous())
        if self.compressor is not None:
            entries = self.compressor(x, plan.windows, inputs.states[0], tables)
            write_rows(entries, pages, plan.entries.rows(plan.windows.sequences, plan.windows.numbers))
        chosen = None if self.indexer is None else self.indexer(x, q_latent, plan, inputs)

        op = shared_op(attention.DSADenseFwdOp, self.scale)
        matrices = self.grouped_out.matrix(x.dtype).unflatten(0, (self.groups, -1)).mT
        out = x.new_empty(len(x), self.groups, matrices.shape[2])
        for rows in attention_slices(len(x)):
            q = self.head_norm(self.q_up(q_latent[rows]).unflatten(1, (-1, HEAD_SIZE)))
            q = rotate_ends(q, tables, batch.positions[rows])
            listed = _listed_rows(plan, chosen, rows)[None, :, None]
            heads = run(op, q[None], pages.view(1, -1, 1, HEAD_SIZE), listed, self.sinks)[0][0]
            # The values were rotated too, so turning back by the query's angle leaves relative positions.
            heads = rotate_ends(heads, tables, batch.positions[rows], back=True)
            out[rows] = by_head(heads.view(len(heads), self.groups, -1), matrices)
        return out.flatten(1), residual

    def _shared_plan(self, inputs: MixerInputs, page_rows: int) -> Any:
        if inputs.shared is None:
            raise ValueError("compressed attention runs only within a Decoder")
        key = f"plan for {self.window}, {page_rows}, {self.states}"
        if key not in inputs.shared:
            inputs.shared[key] = self._plan(inputs.batch, inputs.pages[0].shape[1], page_rows)
        return inputs.shared[key]

    def _plan(self, batch: Batch, page_size: int, page_rows: int) -> Plan:
        block_table = pages_in_use(batch, page_size)
        like: dict[str, Any] = {"dtype": torch.int32, "device": block_table.device}
        order = torch.arange(len(batch.tokens), **like)
        sequence_of = torch.searchsorted(batch.sequences.cu_seqlens_q[1:], order, right=True)
        lengths = torch.where(batch.slots < 0, 0, batch.positions + 1)
        positions = lengths[:, None] + torch.arange(-self.window, 0, **like)
        recent = Paging(block_table, page_rows, 0, page_size).rows(sequence_of[:, None], positions)
        if self.compressor is None:
            return Plan(sequence_of, recent)
        windows = self.compressor.windows(batch, sequence_of)
        entries = Paging(block_table, page_rows, page_size, page_rows - page_size)
        return Plan(sequence_of, recent, windows, entries, lengths // self.compressor.rate)


def _listed_rows(plan: Plan, chosen: Tensor | None, queries: slice) -> Tensor:
    """Return the rows that these queries see: their sliding windows, then the chosen entries or all."""
    if plan.entries is None or plan.ends is None:
        return plan.recent[queries]
    if chosen is None:
        room = plan.entries.block_table.shape[1] * plan.entries.per_page
        every = torch.arange(room, dtype=torch.int32, device=plan.ends.device)
        numbers = torch.where(every < plan.ends[queries, None], every, -1)
    else:
        numbers = chosen[queries]
    return torch.cat([plan.recent[queries], plan.entries.rows(plan.sequence_of[queries, None], numbers)], 1)
