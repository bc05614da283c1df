"""Attention for transformers' continuous batching, which is behind ``generate_batch``.

A decode step reads the pages where they are, by their block table. For any other batch transformers gathers
the keys, and the varlen kernels take them.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.attention import GQAPagedFwdOp, GQAVarlenFwdOp, PagedKVCacheWriteFwdOp
from tileops.core import shared_op
from tileops.transformers import attention
from tileops.transformers.layers import run
from tileops.transformers.masks import causal_or_dense
from tileops.transformers.support import HALF_DTYPES
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    initialization,
    input_outputs,
)

NAME = "tileops|paged|flash"
"""For a name with these words, transformers builds no masks and captures CUDA graphs."""

# In later versions of transformers the layer updates the paged cache, and not the attention function.
_LAYER_UPDATES_CACHE = hasattr(initialization, "ensure_block_table_is_available")
_CHECK = "ensure_block_table_is_available" if _LAYER_UPDATES_CACHE else "ensure_decode_fast_path_is_available"


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    **kwargs: Any,
) -> Any:
    if "write_index" not in kwargs:
        if not _LAYER_UPDATES_CACHE:  # There it has no masks.
            raise RuntimeError("the model is set for continuous batching; stop its manager before calling it")
        return attention.attend(module, query, key, value, attention_mask, scaling=scaling, **kwargs)
    window = _window(module.config, module.layer_idx)
    params = True, (window or 0) - 1, -1, scaling, kwargs.get("softcap")
    cu_seqlens_k = kwargs["cu_seq_lens_k"]
    if isinstance(cu_seqlens_k, dict):
        cu_seqlens_k = cu_seqlens_k["full_attention" if window is None else "sliding_attention"]
    q, k, v = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]

    if kwargs.get("block_table") is not None:
        k_cache, v_cache, block_table = _pages(module.layer_idx, kwargs)
        step = _step(module.layer_idx, kwargs["cu_seq_lens_q"], cu_seqlens_k, block_table, k_cache.shape[1])
        run(shared_op(PagedKVCacheWriteFwdOp), k, v, k_cache, v_cache, step.slots)
        places = block_table, step.kv_lens, step.cu_seqlens_q
        out = run(shared_op(GQAPagedFwdOp, *params), q, k_cache, v_cache, *places, kwargs.get("s_aux"))
        return out[None], None
    if not _LAYER_UPDATES_CACHE:
        indices = kwargs["read_index"], kwargs["write_index"]
        k, v = kwargs["cache"].update(key, value, module.layer_idx, *indices)
    offsets = kwargs["cu_seq_lens_q"], cu_seqlens_k
    return run(shared_op(GQAVarlenFwdOp, *params), q, k, v, *offsets, kwargs.get("s_aux"))[None], None


def _window(config: Any, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    slides = kinds is None or kinds[layer] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None


def _pages(layer: int, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Return a layer's keys and values as ``(pages, page size, heads, size)``, and its block table."""
    if _LAYER_UPDATES_CACHE:
        return kwargs["k_cache"], kwargs["v_cache"], kwargs["block_table"]
    cache = kwargs["cache"]
    group, index = cache.layer_index_to_group_indices[layer]
    keys, values = (
        one[index].unflatten(0, (-1, cache.block_size)) for one in (cache.key_cache, cache.value_cache)
    )
    return keys, values, kwargs["block_table"][group]


class _Step(NamedTuple):
    """A token for each sequence, as ``layer`` worked it out. Padding has the slot -1 and no keys."""

    layer: int
    slots: Tensor
    kv_lens: Tensor
    cu_seqlens_q: Tensor


def _step(layer: int, holder: Any, cu_seqlens_k: Tensor, block_table: Tensor, page_size: int) -> _Step:
    """The first layer of each pass leaves the result on ``holder``, a tensor that all layers get."""
    is_eager = not torch.compiler.is_compiling()
    known: _Step | None = getattr(holder, "tileops_step", None) if is_eager else None
    if known is not None and known.layer < layer:
        return known
    kv_lens = cu_seqlens_k.diff()
    last = (kv_lens - 1).clamp(min=0)
    pages = block_table.gather(1, last[:, None].long() // page_size)[:, 0].long()
    slots = (pages * page_size + last % page_size).where(kv_lens > 0, -1)
    cu_seqlens_q = torch.arange(len(kv_lens) + 1, dtype=torch.int32, device=kv_lens.device)
    step = _Step(layer, slots, kv_lens, cu_seqlens_q)
    if is_eager:
        holder.tileops_step = step
    return step


def _is_served(model: Any) -> bool:
    sizes = [
        one.head_dim for one in model.modules() if hasattr(one, "is_causal") and hasattr(one, "head_dim")
    ]
    fits = all(map(attention.takes_head_size, sizes))
    return fits and (model.dtype in HALF_DTYPES or (model.dtype, model.device.type) == (torch.float32, "cpu"))


def _for_patched_models(switch: Callable[..., None]) -> Callable[..., None]:
    """Transformers refuses any attention but its own here. The manager switches back when it stops."""

    @wraps(switch)
    def to_paged(manager: Any, model: Any, *given: Any, **named: Any) -> None:
        name = model.config._attn_implementation
        if name not in attention.NAMES:
            switch(manager, model, *given, **named)
            return
        if _is_served(model):
            for config in model.config, model.config.get_text_config():
                config._attn_implementation_internal = NAME
        else:
            model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
            switch(manager, model, *given, **named)
        manager._original_attn_impl = name

    return to_paged


def _with_block_tables(check: Callable[..., None]) -> Callable[..., None]:
    """Transformers allows them only for FlashAttention. A cache of latents has none."""

    @wraps(check)
    def unless_ours(config: Any, *given: Any, **named: Any) -> None:
        if config._attn_implementation != NAME or hasattr(config, "kv_lora_rank"):
            check(config, *given, **named)

    return unless_ours


def _and_wait(reset: Callable[[Any], None]) -> Callable[[Any], None]:
    """Transformers 5.17 clears its inputs on one stream, and copies the first batch over them on another.

    On a busy GPU the clearing comes second, and that batch's requests get wrong tokens.
    """

    @wraps(reset)
    def waiting(buffers: Any) -> None:
        reset(buffers)
        torch.cuda.current_stream(buffers.h2d_stream.device).synchronize()

    return waiting


AttentionInterface.register(NAME, attend)
if _LAYER_UPDATES_CACHE:
    AttentionMaskInterface.register(NAME, causal_or_dense)
# None of these has an extension point. They do as they did for a model that is not patched.
_manager: Any = ContinuousBatchingManager
_manager.switch_to_cb_friendly_attn = _for_patched_models(_manager.switch_to_cb_friendly_attn)
setattr(initialization, _CHECK, _with_block_tables(getattr(initialization, _CHECK)))
_async_buffers: Any = input_outputs.ContinuousBatchingAsyncIOs
_async_buffers.reset = _and_wait(_async_buffers.reset)
