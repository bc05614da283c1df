"""DeepSeek V4's attention: over a window of tokens, and over entries that each compress several tokens.

One vector is both key and value. The compressor and its indexer are computed here, and not called, since they
answer with a dense mask. The cache stays as transformers keeps it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tileops import attention, rope
from tileops.core import shared_op
from tileops.transformers.attention import HIDDEN
from tileops.transformers.decoder.sparse_attention import indexer_slices
from tileops.transformers.layers import run
from tileops.transformers.masks import can_wait_for
from tileops.transformers.parts import probe
from tileops.transformers.parts.base import CachedPart, Replacement, arguments_of
from tileops.transformers.parts.rotary import table_rows
from tileops.transformers.parts.sparse_attention import has_sizes, joined, runs_on_ops, scorer
from tileops.transformers.support import is_unaltered, original_forward
from transformers import DynamicCache

CONDITION = (
    "in float32 on a GPU, off Hopper, with dropout, a mask of the caller's or a hook on its compressor, "
    "under torch.compile, or if its weights are asked for, sparse attention is transformers'; "
    "with gradients, its compression is torch's"
)

_ARGUMENTS = (
    "hidden_states",
    "position_embeddings",
    "position_ids",
    "attention_mask",
    "past_key_values",
    "kwargs",
)


class CompressedAttention(Replacement):
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Any,
        position_ids: Tensor,
        attention_mask: Any,
        past_key_values: Any = None,
        **named: Any,
    ) -> Any:
        x, mask, cache = hidden_states, attention_mask, past_key_values
        indices = _window(mask, x, self.sliding_window) if _is_served(self, x, named) else None
        if indices is None:
            return original_forward(self)(self, x, position_embeddings, position_ids, mask, cache, **named)

        cos, sin = position_embeddings[self.rope_layer_type]
        q_latent = self.q_a_norm(self.q_a_proj(x))
        q = self.q_b_proj(q_latent).unflatten(2, (-1, self.head_dim))
        q = _rotate(self.q_b_norm(q.transpose(1, 2)).transpose(1, 2).to(q.dtype), cos, sin)
        kv = _rotate(self.kv_norm(self.kv_proj(x))[:, :, None], cos, sin)[:, None, :, 0]
        if cache is not None:
            kv, _ = cache.update(kv, kv, self.layer_idx)
        kv = kv[:, 0]
        if self.compressor is not None:
            layer = None if cache is None else cache.layers[self.layer_idx]
            entries = _entries(self.compressor, x, layer, "compressor")
            listed = _listed_entries(self.compressor, x, q_latent, position_ids, layer, entries.shape[1])
            indices = torch.cat([indices, torch.where(listed < 0, -1, listed + kv.shape[1])], 2)
            kv = torch.cat([kv, entries], 1)
        op = shared_op(attention.DSADenseFwdOp, self.scaling)
        out, _ = run(op, q, kv[:, :, None].to(q.dtype), indices[:, :, None], self.sinks)
        # The values were rotated too, so turning back by the query's angle leaves relative positions.
        groups = _rotate(out, cos, -sin).flatten(2).unflatten(2, (self.config.o_groups, -1))
        return self.o_b_proj(self.o_a_proj(groups).flatten(2)), None


def _is_served(module: Any, x: Tensor, named: dict[str, Any]) -> bool:
    return (
        runs_on_ops(x)
        and module.config._attn_implementation == "eager"
        and not (module.training and module.attention_dropout > 0)
        and not named.get("output_attentions", module.config.output_attentions)
        and all(map(is_unaltered, _never_called(module)))
    )


def _never_called(module: Any) -> list[Any]:
    """Return those that a layer has of a compressor, its indexer, and that one's scorer."""
    found = []
    for name in "compressor", "indexer", "scorer":
        if (module := getattr(module, name, None)) is not None:
            found.append(module)
    return found


def _window(mask: Any, x: Tensor, size: int) -> Tensor | None:
    """Return the keys that an additive mask shows each query; None if it has a bias, or keys further off."""
    is_additive = isinstance(mask, Tensor) and mask.is_floating_point() and not mask.requires_grad
    if not (is_additive and mask.shape[1:3] == (1, x.shape[1]) and (mask.is_meta or can_wait_for(mask))):
        return None
    queries, keys = mask.shape[2:]
    own = torch.arange(keys - queries, keys, device=mask.device)
    positions = (own[:, None] + torch.arange(1 - size, 1, device=mask.device)).expand(len(mask), -1, -1)
    is_seen = (positions >= 0) & (mask[:, 0].gather(2, positions.clamp(min=0)) == 0)
    if not mask.is_meta and is_seen.count_nonzero() != (mask > HIDDEN).count_nonzero():
        return None
    return torch.where(is_seen, positions, -1).int().expand(len(x), -1, -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate adjacent pairs at the end of each head. The op wants keys too, and gets one head as those."""
    kept, end = x.tensor_split([x.shape[3] - 2 * cos.shape[2]], 3)
    tables = cos.flatten(0, 1), sin.flatten(0, 1), table_rows(cos, len(x))
    return torch.cat([kept, rope.apply_rope(end, end[:, :, :1].detach(), *tables, interleaved=True)[0]], 3)


def _entries(module: Any, x: Tensor, layer: Any, name: str) -> Tensor:
    """Return all entries of a compressor or an indexer so far. ``layer`` caches them under ``name``."""
    kv, gate, first = module.kv_proj(x), module.gate_proj(x), 0
    if layer is not None:
        kv, gate, first = layer.store_compression_weights(name, kv, gate)
    rate = module.compress_rate
    entries: Tensor = kv.new_zeros(len(x), 0, module.head_dim)
    if count := kv.shape[1] // rate:
        entries = module.kv_norm(_compress(module, kv, gate, layer, name))
        positions = torch.arange(first, first + count * rate, rate, device=x.device).expand(len(x), -1)
        tables = module.rotary_emb(entries, position_ids=positions, layer_type=module.rope_layer_type)
        entries = _rotate(entries[:, :, None], *tables)[:, :, 0]
    if layer is not None:
        entries = layer.update_compressor_states(name, entries)
    return entries


def _compress(module: Any, kv: Tensor, gate: Tensor, layer: Any, name: str) -> Tensor:
    bias, size, rate = module.position_bias, module.head_dim, module.compress_rate
    overlap = kv.shape[2] > size
    before = None
    if overlap and layer is not None:  # It keeps what the last window gives the next, with the bias added.
        last = kv[:, None, -rate:], gate[:, None, -rate:] + bias
        before, biased = layer.update_overlap_state(name, *last, size)
    if before is not None:
        kv, gate = [
            torch.cat([nn.functional.pad(old.to(new.dtype), (0, size)), new], 1)
            for old, new in ((before, kv), (biased - bias[:, :size], gate))
        ]
    op: Any = shared_op(attention.KVCompressFwdOp, overlap)
    needs_gradients = torch.is_grad_enabled() and any(one.requires_grad for one in (kv, gate, bias))
    bias = bias if bias.dtype == kv.dtype else bias.float()
    entries: Tensor = (op.reference if needs_gradients else op)(kv, gate, bias)  # The op has no gradients.
    return entries if before is None else entries[:, 1:]


@torch.no_grad()
def _listed_entries(
    compressor: Any, x: Tensor, q_latent: Tensor, positions: Tensor, layer: Any, count: int
) -> Tensor:
    """Return each query's list of entries: all that are finished by then, or the indexer's choice of them."""
    indexer = getattr(compressor, "indexer", None)
    ends = ((positions + 1) // compressor.compress_rate).clamp(0, count).int().expand(len(x), -1)
    k: Any = None if indexer is None else _entries(indexer, x, layer, "indexer")
    if indexer is None or not count:
        every = torch.arange(count, dtype=torch.int32, device=x.device).expand(*x.shape[:2], -1)
        # As in transformers, a single query sees all entries, even if padding has set its position back.
        return every if x.shape[1] == 1 else torch.where(every < ends[..., None], every, -1)
    tables = indexer.rotary_emb(x, position_ids=positions, layer_type=indexer.rope_layer_type)
    q = _rotate(indexer.q_b_proj(q_latent).unflatten(2, (-1, indexer.head_dim)), *tables)
    score = scorer(q, k[:, :, None].to(q.dtype), indexer.scorer.weights_proj(x).float())

    def select(rows: slice) -> Tensor:
        ranges = torch.zeros_like(ends[:, rows]), ends[:, rows]
        top_k = min(indexer.index_topk, count)
        return attention.top_k_select(score(rows, *ranges), *ranges, top_k)[:, :, 0]

    return joined(select, indexer_slices(x.shape[1], len(x) * count))


def _forms(module: Any) -> list[None]:
    if not (hasattr(module, "compressor") and has_sizes(module, kv_lora_rank="head_dim")):
        return []
    indexer = getattr(module.compressor, "indexer", None)
    is_taken = indexer is None or has_sizes(indexer, index_head_dim="head_dim", index_n_heads="num_heads")
    return [None] if is_taken and arguments_of(module) == _ARGUMENTS else []


def _trial(module: Any, form: None) -> Any:
    """A padded sequence with its gradient, and then its pieces in turn, with short windows and lists."""
    window, rate, config = 3, 2, module.config
    config._attn_implementation = {"": "eager"}
    config.output_attentions = False
    config.compress_rates = dict.fromkeys(config.compress_rates, rate)
    config.sliding_window = module.sliding_window = window
    module.attention_dropout = 0.0
    module.o_b_proj = nn.Identity()  # The stand-in for the grouped layer gives each group all its outputs.
    for one in _never_called(module)[:2]:
        one.compress_rate, one.index_topk = rate, 3
        one.position_bias = nn.Parameter(one.position_bias[:rate].detach())
    x = probe.activations(2, 3, width=module.q_a_proj.in_features, decades=1).flatten(1, 2)
    tokens = x.shape[1]
    order = torch.arange(tokens)
    positions = torch.stack([order, (order - 3).clamp(min=0)])
    distances = order[:, None] - order
    is_seen = (distances >= 0) & (distances < window) & (order >= torch.tensor([0, 3])[:, None, None, None])
    mask = torch.where(is_seen, 0, torch.finfo(torch.float32).min)
    angles = probe.randn(2, tokens, config.qk_rope_head_dim // 2, seed=1)

    def call(start: int, end: int, cache: Any) -> Any:
        rows, keys = slice(start, end), slice(max(start + 1 - window, 0), end)
        tables = {module.rope_layer_type: (angles[:, rows].cos(), angles[:, rows].sin())}
        return module(x[:, rows], tables, positions[:, rows], mask[:, :, rows, keys], cache)[0]

    cache = DynamicCache(config=config)
    with torch.no_grad():
        pieces = [call(*piece, cache) for piece in ((0, 1), (1, 9), (9, 19), (19, 20), (20, tokens))]
    return probe.with_gradient(call(0, tokens, None), x), pieces, vars(cache.layers[module.layer_idx])


ATTENTION = CachedPart(
    CompressedAttention,
    ("V4Attention",),
    _forms,
    _trial,
    "it is no attention like DeepSeek V4's in transformers 5.17, in sizes that the kernels take",
)
