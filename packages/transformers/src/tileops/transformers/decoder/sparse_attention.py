"""DeepSeek's sparse attention (DSA): MLA over the keys that an indexer scores highest for each query.

Prefill and decode go alike, by slices of the queries. That bounds the indexer's logits, and the queries and
outputs that are as wide as a latent. The slices follow from shapes alone, so nothing waits for the device.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops import attention, elementwise, norm, quantization, rope
from tileops.core import is_batch_invariant, shared_op
from tileops.tiles import ceil_div
from tileops.transformers.decoder.batch import Batch, MixerInputs, Sequences, State
from tileops.transformers.decoder.latent_attention import LatentAttention, absorbed
from tileops.transformers.decoder.linear import DenseWeights, Linear
from tileops.transformers.decoder.norm import Hidden, Norm
from tileops.transformers.layers import run

INDEX_HEAD_SIZE = 128
# The sizes that the kernels take, by their names in a config.
SIZES: dict[str, Sequence[int]] = {
    "kv_lora_rank": (512,),
    "qk_rope_head_dim": range(8, 65, 8),
    "index_head_dim": (INDEX_HEAD_SIZE,),
    "index_n_heads": (8, 16, 32, 64, 128),
}
_MOST_LOGITS = 2**27  # Of one call of the indexer: 512 MiB.
_MOST_QUERIES = 1024  # Of one call of attention.
_SELECTION = "selection"


class LayerNorm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return norm.layer_norm(x, x.shape[-1], self.weight, self.bias, self.eps)


class Selection(NamedTuple):
    """Each token as a sequence of its own that ends with it, and the positions of the keys that it sees."""

    block_table: Tensor
    kv_lens: Tensor
    indices: Tensor


class Indexer(NamedTuple):
    """Scores a key as the sum over heads of ``weight * relu(q . k)``, and keeps the ``top_k`` best.

    Attributes:
        q: From the latent of attention's queries, gives the heads.
        k, weights: From the layer's normalized input, give the key and each head's weight.
        interleaved: Whether RoPE rotates adjacent pairs. It rotates the start of a head.
        dtype: The model's. In 16 bits the queries and keys are quantized to FP8, with a scale for each head.
    """

    q: Linear
    k: Linear
    k_norm: LayerNorm
    weights: DenseWeights
    top_k: int
    interleaved: bool
    dtype: torch.dtype

    @property
    def cache_shapes(self) -> tuple[tuple[int, ...], ...]:
        """A key and its scale, which are views of pages that have the model's dtype."""
        sizes = INDEX_HEAD_SIZE * index_key_dtype(self.dtype).itemsize, torch.float32.itemsize
        return tuple((size // self.dtype.itemsize,) for size in sizes)

    def __call__(self, x: Tensor, q_latent: Tensor, inputs: MixerInputs) -> Selection:
        batch = inputs.batch
        _, keys, scales = inputs.pages
        cache = keys.view(index_key_dtype(self.dtype)), scales.view(torch.float32)[..., 0]
        q, weights = self._queries(x, q_latent, cache, inputs)
        block_table = pages_in_use(batch, keys.shape[1])
        ends = torch.where(batch.slots < 0, 0, batch.positions + 1)
        sequences = batch.sequences._replace(block_table=block_table)
        indices = best_keys(q, weights, cache, sequences, ends, self.top_k)
        return Selection(_by_token(block_table, batch), ends, indices[:, None])

    def _queries(
        self, x: Tensor, q_latent: Tensor, cache: tuple[Tensor, Tensor], inputs: MixerInputs
    ) -> tuple[Tensor, Tensor]:
        """Cache the keys, and return the queries and their weights, without any constant factor."""
        tables: Any = inputs.tables
        q = self.q(q_latent).unflatten(1, (-1, INDEX_HEAD_SIZE))
        k = self.k_norm(self.k(x))[:, None]
        q, k = rope.apply_rope(
            q, k, tables.cos, tables.sin, inputs.batch.positions, interleaved=self.interleaved
        )
        run(shared_op(attention.IndexerKCacheWriteFwdOp), k[:, 0], *cache, inputs.batch.slots)
        return quantize_queries(q, self.weights.in_dtype(x.dtype)(x).float())


class SparseLatentAttention(NamedTuple):
    """A mixer. Without an indexer, it attends to the keys that the last layer with one has chosen."""

    latent: LatentAttention
    indexer: Indexer | None

    @property
    def cache_shapes(self) -> tuple[tuple[int, ...], ...]:
        return self.latent.cache_shapes + (() if self.indexer is None else self.indexer.cache_shapes)

    @property
    def states(self) -> tuple[State, ...]:
        return ()

    @property
    def mixes_prefill_and_decode(self) -> bool:
        return True

    def __call__(self, norm: Norm, hidden: Hidden, inputs: MixerInputs) -> tuple[Tensor, Tensor]:
        latent, shared = self.latent, inputs.shared
        if shared is None:
            raise ValueError("sparse attention runs only within a Decoder")
        q_nope, q_rope, q_latent, residual = latent.queries(norm, hidden, inputs)
        if self.indexer is not None:
            shared[_SELECTION] = self.indexer(norm(residual), q_latent, inputs)
        up = latent.up_matrices(q_nope.dtype)
        op = shared_op(attention.DSAPagedFwdOp, latent.scale)
        out = q_nope.new_empty(len(q_nope), latent.heads, up[1].shape[2])

        def attend(rows: slice) -> Tensor:
            keys = inputs.pages[0], *(one[rows] for one in shared[_SELECTION])
            return absorbed(q_nope[rows], q_rope[rows], up, lambda q: run(op, q[:, None], *keys)[0][:, 0])

        for rows in attention_slices(len(out)):
            out[rows] = attend(rows)
        return out.flatten(1), residual


def index_key_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of an indexer's cached keys in a model of this one."""
    return torch.float32 if dtype == torch.float32 else torch.float8_e4m3fn


def pages_in_use(batch: Batch, page_size: int) -> Tensor:
    """Return the block table. That of a prefill ends with the longest sequence."""
    block_table = batch.sequences.block_table
    return block_table[:, : ceil_div(batch.longest, page_size)].contiguous() if batch.longest else block_table


def best_keys(
    q: Tensor, weights: Tensor, cache: tuple[Tensor, Tensor], sequences: Sequences, ends: Tensor, top_k: int
) -> Tensor:
    """Return the positions of each query's best keys before its end, as ``(queries, 1, count)``.

    A query has a logit for each key that the block table has room for.
    """
    block_table, kv_lens, cu_seqlens_q = sequences
    room = block_table.shape[1] * cache[0].shape[1]
    top_k = top_k if is_batch_invariant() else min(top_k, room)
    starts = torch.zeros_like(ends)
    op: Any = shared_op(attention.FP8LightningIndexerPagedFwdOp)
    score = op.reference if q.dtype == torch.float32 else op

    def select(rows: slice) -> Tensor:
        offsets = cu_seqlens_q
        if rows.stop - rows.start < len(q):
            offsets = offsets.clamp(rows.start, rows.stop) - rows.start
        logits = score(q[rows], *cache, weights[rows], block_table, kv_lens, ends[rows], offsets)
        ranges = starts[None, rows], ends[None, rows]
        return attention.top_k_select(logits[None, ..., None], *ranges, top_k)[0]

    found = [select(rows) for rows in indexer_slices(len(q), room)]
    return found[0] if len(found) == 1 else torch.cat(found)


def quantize_heads(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``(..., heads, size)`` in FP8, and each head's scale."""
    quantized, scales = quantization.quantize(x.flatten(0, -2))
    return quantized.view(x.shape), scales.view(x.shape[:-1])


def quantize_queries(q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return an indexer's 16-bit queries in FP8, and their weights times their scales. Float32 stays."""
    if q.dtype == torch.float32:
        return q, weights
    quantized, scales = quantize_heads(q)
    return quantized, elementwise.mul(weights, scales)


def indexer_slices(queries: int, logits_per_query: int) -> list[slice]:
    return _slices(queries, _MOST_LOGITS // logits_per_query)


def attention_slices(queries: int, batch: int = 1) -> list[slice]:
    return _slices(queries, _MOST_QUERIES // batch)


def _slices(count: int, most: int) -> list[slice]:
    """Return slices of a power of two of rows, which keeps their starts aligned, and then the rest."""
    size = 1
    while size < count and 2 * size <= most:  # Under torch.compile these are symbols, with no `bit_length`.
        size *= 2
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _by_token(block_table: Tensor, batch: Batch) -> Tensor:
    """Return the row of each token's sequence."""
    if not batch.longest:  # A decode step.
        return block_table
    counts = batch.sequences.cu_seqlens_q.diff()
    return block_table.repeat_interleave(counts, 0, output_size=len(batch.tokens))
