"""Attention, as transformers' interface takes it. To a model it is SDPA, with a cap and sinks as well."""

import inspect
import re
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tileops.attention import dense_attention, varlen_attention
from tileops.core import is_batch_invariant
from tileops.transformers.masks import (
    CU_SEQLENS,
    CausalMask,
    can_wait_for,
    causal_or_dense,
    same_document,
    with_last_document,
)
from tileops.transformers.support import HALF_DTYPES, computes_in_half
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.utils import logging

NAME = "tileops"
WITH_DENSE_MASKS = "tileops_dense_masks"
"""The same attention, for a model that has no FlexAttention, and so may compute with its masks."""
NAMES = (NAME, WITH_DENSE_MASKS)

MOST_HEAD_SIZE = 512
_MOST_SOFTCAP = 1e4
_MIN_TOKENS_FOR_ATOMICS = 2048  # From here on, the backward pass is faster with atomics.
HIDDEN = -1e4  # What an additive mask has for a key that is not to be seen is at most this.
_TORCH_SDPA = torch._C._nn.scaled_dot_product_attention
_logger = logging.get_logger("transformers.tileops")


def takes_head_size(size: int) -> bool:
    return size % 8 == 0 and size <= MOST_HEAD_SIZE


def obstacle(model: Any) -> str | None:
    """Return why a model cannot take this attention in place of its own, if it cannot."""
    if getattr(model.config, "output_attentions", False):
        return "the config asks for output_attentions"
    kind = _defining_class(type(model))
    source = _source_of(kind)
    if not (
        source and kind._can_set_attn_implementation() and (kind._supports_sdpa or kind._supports_flex_attn)
    ):
        return f"{kind.__name__} does not take other attention through transformers' interface"
    if re.search(r"""(==|!=| in ).*["']sdpa["']|isinstance\(.*BlockMask""", source):
        return f"{kind.__name__} computes something else for each attention that it knows"
    return None


def _defining_class(kind: type[PreTrainedModel]) -> Any:
    """Skip the subclasses that have no source, such as those that FSDP makes."""
    return next((one for one in kind.__mro__ if "__init__" in vars(one)), kind)


@cache
def _source_of(kind: type[PreTrainedModel]) -> str:
    """Return the files of a model's class and of its bases, or nothing if one cannot be read."""
    bases = [one for one in kind.__mro__ if issubclass(one, PreTrainedModel) and one is not PreTrainedModel]
    try:
        return "\n".join({inspect.getsource(sys.modules[one.__module__]) for one in bases})
    except (KeyError, OSError, TypeError):
        return ""


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> Any:
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    # Torch's context parallelism takes the place of its SDPA. This rank then has only a part of the keys.
    is_sharded = nn.functional.scaled_dot_product_attention is not _TORCH_SDPA
    mask = _without_trivial(attention_mask) if is_sharded or not causal else attention_mask
    cu_seqlens = None
    # A vision tower is also handed the text's offsets, and a mask that is a tensor says all by itself.
    is_causal_lm = isinstance(mask, CausalMask) or (mask is None and causal)
    if is_causal_lm and not is_sharded and query.shape[2] == key.shape[2] > 1:
        cu_seqlens = _documents(mask, query, kwargs)

    reason = "torch's SDPA has been replaced" if is_sharded else _refusal(query, key, value, scaling, kwargs)
    needs_eager = kwargs.get("output_attentions") or _hides_a_row(mask, query, key, value)
    if reason or needs_eager:
        if not torch.compiler.is_compiling():
            reason = reason or "its weights are asked for, or a finite mask hides all keys of a query"
            _logger.warning_once(f"tileops leaves attention to torch where {reason}.")
        options = {"dropout": dropout, "scaling": scaling, **kwargs}
        return _by_torch(module, query, key, value, mask, cu_seqlens, causal, bool(needs_eager), options)

    dtype = query.dtype if query.dtype in HALF_DTYPES else torch.get_autocast_dtype(query.device.type)
    q, k, v = [(one if one.dtype == dtype else one.to(dtype)).transpose(1, 2) for one in (query, key, value)]
    params: dict[str, Any] = {
        "is_causal": bool(causal),
        "sm_scale": scaling,
        "softcap": kwargs.get("softcap"),
    }
    dense = None
    if isinstance(mask, CausalMask):
        params |= {"is_causal": True, "window_size_left": (mask.window or 0) - 1}
        is_plain = mask.window is None and cu_seqlens is None and not dropout
        if mask.padding is not None and is_plain and is_batch_invariant():
            return _without_padding(q, k, v, mask.padding, kwargs.get("s_aux"), params), None
        dense = None if mask.padding is None else mask.padding[:, None, None, :]
    elif mask is not None:
        params["is_causal"] = False
        dense = mask[(None,) * (4 - mask.dim())][..., : k.shape[1]]
        dense = dense.expand(-1, -1, -1, k.shape[1])
    elif causal and 1 < q.shape[1] < k.shape[1]:  # The start of a static cache.
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    if cu_seqlens is not None and (dense is not None or dropout):  # The varlen kernels take neither.
        together = same_document(cu_seqlens, q.shape[0], q.shape[1])
        dense = together if dense is None else dense & together
    # The op that returns it is a stage of the one that does not, and takes less host time under autograd.
    params["return_lse"] = True
    # Under torch.export a dynamic length is no int, and the comparison would become a constraint on it.
    if isinstance(q.shape[1], int) and q.shape[1] >= _MIN_TOKENS_FOR_ATOMICS and torch.is_grad_enabled():
        params["deterministic"] = torch.are_deterministic_algorithms_enabled() or is_batch_invariant()
    if cu_seqlens is None or dense is not None:
        return dense_attention(q, k, v, dense, kwargs.get("s_aux"), dropout_p=dropout, **params)[0], None
    packed = [tensor.flatten(0, 1) for tensor in (q, k, v)]
    out, _ = varlen_attention(
        packed[0], packed[1], packed[2], cu_seqlens, cu_seqlens, kwargs.get("s_aux"), **params
    )
    return out.unflatten(0, q.shape[:2]), None


def _without_padding(
    q: Tensor, k: Tensor, v: Tensor, is_real: Tensor, sinks: Tensor | None, params: dict[str, Any]
) -> Tensor:
    """Attend to the real tokens packed, since padding would move the keys against the kernels' tiles."""

    def packing(is_real: Tensor) -> tuple[Tensor, Tensor]:
        order = is_real.flatten().argsort(descending=True, stable=True)
        return order, nn.functional.pad(is_real.sum(1).cumsum(0), (1, 0)).int()

    queries, cu_seqlens_q = packing(is_real[:, -q.shape[1] :])
    keys, cu_seqlens_k = packing(is_real)
    packed = q.flatten(0, 1)[queries], k.flatten(0, 1)[keys], v.flatten(0, 1)[keys]
    out: Tensor = varlen_attention(*packed, cu_seqlens_q, cu_seqlens_k, sinks, **params)
    return out[queries.argsort()].view(*q.shape[:3], -1)


def _without_trivial(mask: Any) -> Any:
    """Return None where SDPA would have been given no mask, and would go by the layer's ``is_causal``."""
    if not isinstance(mask, CausalMask) or mask.padding is not None or mask.cu_seqlens is not None:
        return mask
    _, queries, keys = mask.sizes
    return None if queries in (1, keys) and (mask.window is None or keys < mask.window) else mask


def _documents(mask: Any, query: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
    """Return the offsets of a packed batch's documents, for a `CausalMask` or none."""
    batch, _, tokens, _ = query.shape
    offsets: Tensor | None = kwargs.get(CU_SEQLENS)
    if offsets is not None:
        return offsets.to(query.device)
    if kwargs.get("cu_seq_lens_q") is not None and batch == 1:
        return with_last_document(kwargs["cu_seq_lens_q"], tokens, query.device)
    if not isinstance(mask, CausalMask):
        return None
    mask.read_positions(kwargs.get("position_ids"))
    return mask.cu_seqlens


def _refusal(q: Tensor, k: Tensor, v: Tensor, scale: Any, kwargs: dict[str, Any]) -> str | None:
    """Return why the kernels do not take a call, if they do not."""
    if not computes_in_half(q.dtype, q.device):
        return "it is not in 16 bits"
    if not (takes_head_size(q.shape[-1]) and takes_head_size(v.shape[-1])):
        return f"the head size is not a multiple of 8 up to {MOST_HEAD_SIZE}"
    if kwargs.get("position_bias") is not None:
        return "it has a position bias"
    if q.dim() != 4 or q.shape[0] != k.shape[0] or k.shape[:3] != v.shape[:3] or q.shape[1] % k.shape[1]:
        return "its inputs are broadcast"
    cap = kwargs.get("softcap")
    if not (scale is None or (isinstance(scale, float | int) and scale > 0)) or not (
        cap is None or 0 < cap <= _MOST_SOFTCAP
    ):
        return "its scale or cap is out of range"
    return None


def _hides_a_row(mask: Any, *inputs: Tensor) -> bool:
    """Return whether gradients may pass through a query whose scores are all huge, or are a mask's to have.

    The backward kernels rebuild the probabilities from the log-sum-exp, in which such scores leave no digits.
    """
    if not (isinstance(mask, Tensor) and mask.is_floating_point() and torch.is_grad_enabled()):
        return False
    if mask.requires_grad or not any(tensor.requires_grad for tensor in inputs):
        return mask.requires_grad
    if not can_wait_for(mask):
        return True
    largest = mask.amax(-1)
    return bool(((largest <= HIDDEN) & largest.isfinite()).any())


def _by_torch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    cu_seqlens: Tensor | None,
    causal: bool,
    needs_eager: bool,
    options: dict[str, Any],
) -> Any:
    """Attend by transformers' SDPA, or by the model's own eager function for what that lacks."""
    batch, _, queries, _ = query.shape
    keys, device = key.shape[2], query.device
    needs_eager = needs_eager or options.get("softcap") is not None or options.get("s_aux") is not None
    eager = _eager_function(module) if needs_eager else None
    if eager is None and cu_seqlens is None and causal:
        mask = _without_trivial(mask)
    if isinstance(mask, CausalMask):
        mask = mask.dense(device)
    elif mask is None and causal and queries > 1 and (eager is not None or cu_seqlens is not None):
        mask = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).tril()
    if cu_seqlens is not None:
        together = same_document(cu_seqlens, batch, keys)
        mask = together if mask is None else mask & together
    if eager is None:
        return sdpa_attention_forward(module, query, key, value, mask, is_causal=causal, **options)
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
    return eager(module, query, key, value, mask, **options)


def _eager_function(module: nn.Module) -> Any:
    for kind in type(module).__mro__:
        if function := getattr(sys.modules.get(kind.__module__), "eager_attention_forward", None):
            return function
    return None


AttentionInterface.register(NAME, attend)
AttentionInterface.register(WITH_DENSE_MASKS, attend)
AttentionMaskInterface.register(NAME, causal_or_dense)
AttentionMaskInterface.register(WITH_DENSE_MASKS, sdpa_mask)
