"""The sparse attention of DeepSeek V3.2 and GLM-5: the indexer, and MLA over the keys that it lists.

The two meet as transformers has them meet, so either may run its own ``forward`` beside the other's
replacement: a list has distinct positions, and a short one is filled up with keys that the mask hides.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tileops import attention, rope
from tileops.core import shared_op
from tileops.transformers.decoder.latent_attention import absorbed, split_up_matrix
from tileops.transformers.decoder.sparse_attention import (
    SIZES,
    attention_slices,
    indexer_slices,
    quantize_heads,
    quantize_queries,
)
from tileops.transformers.layers import run
from tileops.transformers.masks import CU_SEQLENS, same_document
from tileops.transformers.parts import probe
from tileops.transformers.parts.base import CachedPart, Replacement, arguments_of, form_of
from tileops.transformers.parts.rotary import tables_for_op
from tileops.transformers.quantized.modules import QuantizedLinear
from tileops.transformers.support import (
    computes_in_half,
    is_plain,
    is_plain_tensor,
    original_forward,
    supports_fp8_and_grouped_gemm,
)
from transformers import cache_utils

_PREVIOUS = "prev_topk_indices"
_INDEXER_ARGUMENTS = (
    "hidden_states",
    "q_resid",
    "position_embeddings",
    "attention_mask",
    "position_ids",
    "past_key_values",
)
_ARGUMENTS = ("hidden_states", "position_embeddings", "attention_mask", "past_key_values", "position_ids")


class Indexer(Replacement):
    """Its form is whether RoPE rotates adjacent pairs. It lists keys by position, and not by score."""

    def forward(
        self: Any,
        hidden_states: Tensor,
        q_resid: Tensor,
        position_embeddings: Any,
        attention_mask: Tensor,
        position_ids: Tensor | None,
        past_key_values: Any = None,
    ) -> Any:
        x, tables, mask, cache = hidden_states, position_embeddings, attention_mask, past_key_values
        if not _is_served(x, mask):
            return original_forward(self)(self, x, q_resid, tables, mask, position_ids, cache)
        with torch.no_grad():
            q = self.wq_b(q_resid).unflatten(2, (-1, self.head_dim))
            k = self.k_norm(self.wk(x))[:, :, None]
            q, k = _rotate(q, k.to(q.dtype), tables, interleaved=form_of(type(self)))
            if cache is not None:
                k = cache.update_indexer(k[:, :, 0], self.layer_idx)[:, :, None].to(q.dtype)
            weights = self.weights_proj(x.to(self.weights_proj.weight.dtype)).float()
            return _select(q, k, weights, mask.expand(*q.shape[:2], -1), min(self.index_topk, k.shape[1]))


class SparseAttention(Replacement):
    """Its form is whether it returns its lists, and without an indexer takes those of the layer before."""

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Any,
        attention_mask: Any,
        past_key_values: Any = None,
        position_ids: Tensor | None = None,
        *given: Any,
        **named: Any,
    ) -> Any:
        x, tables, cache = hidden_states, position_embeddings, past_key_values
        mask = _within_documents(attention_mask, named.get(CU_SEQLENS), len(x))
        indices = given[0] if given else named.get(_PREVIOUS)
        has_lists = self.indexer is not None or indices is not None
        if not (has_lists and _is_served(x, mask) and mask.shape[1] == 1 and _can_absorb(self, cache)):
            _expand_cache(self, cache)
            return original_forward(self)(self, x, tables, mask, cache, position_ids, *given, **named)

        q_latent = self.q_a_layernorm(self.q_a_proj(x))
        q = self.q_b_proj(q_latent).unflatten(2, (-1, self.qk_head_dim))
        q_nope, q_rope = q.split([self.qk_nope_head_dim, self.qk_rope_head_dim], 3)
        latent, k_rope = self.kv_a_proj_with_mqa(x).split([self.kv_lora_rank, self.qk_rope_head_dim], 2)
        q_rope, k_rope = _rotate(q_rope, k_rope[:, :, None], tables, interleaved=True)
        kv = torch.cat([self.kv_a_layernorm(latent).to(q.dtype), k_rope[:, :, 0]], 2)[:, None]
        if cache is not None:  # The latents are the values too, so one channel stands in for those.
            kv, _ = cache.update(kv, kv[..., :1], self.layer_idx)
        if self.indexer is not None:
            indices = self.indexer(x, q_latent, tables, mask[:, 0], position_ids, past_key_values=cache)
        seen = mask[:, 0].expand(*x.shape[:2], -1)
        out = self.o_proj(_attend(self, q_nope, q_rope, kv[:, 0, :, None].to(q.dtype), indices, seen))
        return (out, None, indices) if form_of(type(self)) else (out, None)


def condition(module: Any) -> str:
    """Return when a patched layer of attention will run its own ``forward``, for `patch` to report."""
    if module.config._attn_implementation != "sdpa":
        return "unless attn_implementation is 'sdpa', sparse attention is transformers'"
    if not _has_plain_up_matrix(module):
        return "where kv_b_proj has an adapter, a hook or shards, sparse attention is transformers'"
    return "in float32 on a GPU, off Hopper, or with dropout, sparse attention is transformers'"


def runs_on_ops(x: Tensor) -> bool:
    """Return whether the kernels, or on the CPU their references, take such hidden states."""
    is_float32_on_cpu = x.dtype == torch.float32 and x.device.type == "cpu"
    is_half = computes_in_half(x.dtype, x.device)
    return (is_half or is_float32_on_cpu) and supports_fp8_and_grouped_gemm(x.device)


def _is_served(x: Tensor, mask: Any) -> bool:
    """A mask of floats may have a bias."""
    return runs_on_ops(x) and isinstance(mask, Tensor) and mask.dtype == torch.bool


def _has_plain_up_matrix(module: Any) -> bool:
    """Return whether ``kv_b_proj`` is no more than its matrix, so that it need not be called."""
    layer = module.kv_b_proj
    is_dense = is_plain(layer, nn.Linear) and is_plain_tensor(layer.weight)
    return (is_dense or is_plain(layer, QuantizedLinear)) and layer.bias is None


def _can_absorb(module: Any, cache: Any) -> bool:
    if cache is not None:
        layer = _cache_layer(module, cache)
        if layer is None or (_is_filled(layer) and not _holds_latents(module, layer)):
            return False
    has_dropout = module.training and module.attention_dropout > 0
    return module.config._attn_implementation == "sdpa" and not has_dropout and _has_plain_up_matrix(module)


def _cache_layer(module: Any, cache: Any) -> Any:
    """Return the module's layer of a cache, if that keeps on the device whatever it is given."""
    layers = getattr(cache, "layers", ())
    if module.layer_idx >= len(layers) or cache.offloading:
        return None
    layer = layers[module.layer_idx]
    return layer if type(layer) in (cache_utils.DynamicIndexedLayer, cache_utils.StaticIndexedLayer) else None


def _is_filled(layer: Any) -> bool:
    return bool(layer.is_initialized and layer.keys.dim() == 4)


def _holds_latents(module: Any, layer: Any) -> bool:
    width = module.kv_lora_rank + module.qk_rope_head_dim
    return _is_filled(layer) and layer.keys.shape[3] == width and layer.values.shape[3] == 1


def _expand_cache(module: Any, cache: Any) -> None:
    """Turn cached latents into each head's keys and values, which the module's own ``forward`` expects."""
    layer = _cache_layer(module, cache)
    if layer is not None and _holds_latents(module, layer):
        parts = layer.keys.split([module.kv_lora_rank, module.qk_rope_head_dim], 3)
        layer.keys, layer.values = module.expand_kv(*parts)


def _within_documents(mask: Any, cu_seqlens: Tensor | None, batch: int) -> Any:
    """Transformers' mask keeps a packed batch's documents apart only by positions, and without a cache."""
    if cu_seqlens is None or not isinstance(mask, Tensor) or mask.shape[2] != mask.shape[3]:
        return mask
    together = same_document(cu_seqlens.to(mask.device), batch, mask.shape[3])
    return torch.where(together, mask, False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min)


def _rotate(q: Tensor, k: Tensor, tables: Any, *, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Rotate the start of each head. Adjacent pairs end up in its halves, as transformers caches them."""
    cos, sin = tables
    size = cos.shape[-1]
    if interleaved:
        q, k = [torch.cat([x[..., :size:2], x[..., 1:size:2], x[..., size:]], 3) for x in (q, k)]
    return rope.apply_rope(q, k, *tables_for_op(cos, sin, len(q)))


def scorer(q: Tensor, k: Tensor, weights: Tensor) -> Callable[[slice, Tensor, Tensor], Tensor]:
    """Return a function from a slice of an indexer's queries, and their ranges of keys, to their logits."""
    op: Any = shared_op(attention.FP8LightningIndexerFwdOp)
    score = op.reference if q.dtype == torch.float32 else op
    k, k_scale = (k, None) if q.dtype == torch.float32 else quantize_heads(k)
    q, weights = quantize_queries(q, weights)
    return lambda rows, starts, ends: score(q[:, rows], k, weights[:, rows], starts, ends, k_scale)


def _select(q: Tensor, k: Tensor, weights: Tensor, seen: Tensor, top_k: int) -> Tensor:
    """Return the positions of each query's best keys. Those that are not ``seen`` rank last."""
    batch, keys = k.shape[:2]
    score = scorer(q, k, weights)

    def select(rows: slice) -> Tensor:
        flags = seen[:, rows].to(torch.uint8)
        # The indexer skips the keys before the first that is seen, and after the last.
        starts = flags.argmax(2).int()
        ends = keys - flags.flip(2).argmax(2).int()
        logits = score(rows, starts, ends)
        logits.masked_fill_(~seen[:, rows, :, None], -math.inf)
        whole_row = torch.zeros_like(starts), torch.full_like(ends, keys)
        return attention.top_k_select(logits, *whole_row, top_k)[:, :, 0]

    return joined(select, indexer_slices(q.shape[1], batch * keys))


def _attend(module: Any, q_nope: Tensor, q_rope: Tensor, kv: Tensor, indices: Any, seen: Tensor) -> Tensor:
    """Attend to the listed keys that are ``seen``, and return the heads side by side."""
    batch, queries, heads, nope_size = q_nope.shape
    layer = module.kv_b_proj
    matrix = layer.weights().matrix(kv.dtype) if isinstance(layer, QuantizedLinear) else layer.weight
    up = split_up_matrix(matrix.to(kv.dtype), heads, nope_size)
    op = shared_op(attention.DSADenseFwdOp, module.scaling)

    def attend(rows: slice) -> Tensor:
        listed = indices[:, rows]
        listed = torch.where(seen[:, rows].gather(2, listed.long()), listed, -1).int()[:, :, None]
        return absorbed(q_nope[:, rows], q_rope[:, rows], up, lambda q: run(op, q, kv, listed)[0]).flatten(2)

    # Autograd would keep every slice, and compute a gradient of all keys for each.
    needs_gradients = q_nope.requires_grad or kv.requires_grad
    return joined(attend, [slice(None)] if needs_gradients else attention_slices(queries, batch))


def joined(function: Callable[[slice], Tensor], slices: list[slice]) -> Tensor:
    return function(slices[0]) if len(slices) == 1 else torch.cat([function(rows) for rows in slices], 1)


def has_sizes(module: Any, **attributes: str) -> bool:
    """Return whether the kernels take a module's sizes, given the attribute for each name in `SIZES`."""
    return all(vars(module).get(attribute) in SIZES[name] for name, attribute in attributes.items())


def _indexer_forms(module: Any) -> list[bool]:
    is_alike = (
        has_sizes(module, index_head_dim="head_dim", index_n_heads="n_heads")
        and has_sizes(module, qk_rope_head_dim="qk_rope_head_dim")
        and arguments_of(module) == _INDEXER_ARGUMENTS
    )
    return [False, True] if is_alike else []


def _forms(module: Any) -> list[bool]:
    is_taken = has_sizes(module, kv_lora_rank="kv_lora_rank", qk_rope_head_dim="qk_rope_head_dim")
    if not (is_taken and hasattr(module, "indexer") and hasattr(module, "expand_kv")):
        return []
    endings = {False: ("kwargs",), True: (_PREVIOUS, "kwargs")}
    return [form for form, ending in endings.items() if arguments_of(module) == _ARGUMENTS + ending]


def _trial_calls(module: Any, x: Tensor) -> Iterator[tuple[slice, Any, Tensor, Any]]:
    """Yield the tokens, tables, mask and cache of a whole sequence, and then of its pieces in turn."""
    module.layer_idx = 0
    angles = probe.randn(len(x), probe.TOKENS, module.qk_rope_head_dim // 2, seed=1).repeat(1, 1, 2)
    mask = torch.ones(len(x), probe.TOKENS, probe.TOKENS, dtype=torch.bool).tril()
    mask[0, 2:, 1] = mask[1, 2:, 0] = False
    cache = cache_utils.Cache(layers=[cache_utils.DynamicIndexedLayer()])
    for start, end, kept in (0, probe.TOKENS, None), (0, 4, cache), (4, 6, cache), (6, 7, cache):
        rows = slice(start, end)
        yield rows, (angles[:, rows].cos(), angles[:, rows].sin()), mask[:, rows, :end], kept


def _indexer_trial(module: Any, form: bool) -> Any:
    """Lists of every length show the whole ranking. Their order, and their hidden keys, do not count."""
    module.weights_proj = probe.with_weight(module.weights_proj)
    x = probe.activations(2, width=module.wk.in_features)
    q_latent = probe.randn(2, probe.TOKENS, module.wq_b.in_features, seed=1)
    results = []
    for top_k in range(1, probe.TOKENS):
        module.index_topk = top_k
        for rows, tables, mask, cache in _trial_calls(module, x):
            indices = module(x[:, rows], q_latent[:, rows], tables, mask, None, cache)
            is_listed = torch.zeros_like(mask).scatter(2, indices.long(), True)
            results.append((is_listed & mask, indices.dtype, indices.shape))
    return results, cache.layers[0].indexer_keys


def _trial(module: Any, shares_lists: bool) -> Any:
    module.config._attn_implementation = {"": "sdpa"}
    module.attention_dropout = 0.0
    module.kv_b_proj = probe.with_weight(module.kv_b_proj)
    if module.indexer is not None:
        module.indexer.index_topk = 3
        module.indexer.weights_proj = probe.with_weight(module.indexer.weights_proj)
    # With larger inputs the softmax picks one key, and leaves only rounding errors as the gradient.
    x = probe.activations(2, width=module.q_a_proj.in_features, decades=1) / 8
    results = []
    for rows, tables, mask, cache in _trial_calls(module, x):
        previous = probe.randn(*mask.shape).abs().masked_fill(~mask, -1).topk(3).indices.int()
        named = {_PREVIOUS: previous} if shares_lists else {}
        with torch.set_grad_enabled(cache is None):
            out, *rest = module(x[:, rows], tables, mask[:, None], cache, **named)
        results.append((probe.with_gradient(out, x) if cache is None else out, rest))
    _expand_cache(module, cache)
    return results, cache.layers[0].keys, cache.layers[0].values


INDEXER = CachedPart(
    Indexer,
    ("V32Indexer", "DsaIndexer"),
    _indexer_forms,
    _indexer_trial,
    "it is no indexer like DeepSeek V3.2's in transformers 5.17, in sizes that the kernels take",
)
ATTENTION = CachedPart(
    SparseAttention,
    ("V32Attention", "DsaAttention"),
    _forms,
    _trial,
    "it is no sparse attention like DeepSeek V3.2's in transformers 5.17, in sizes that the kernels take",
)
