"""Attention and its masks, as transformers' interfaces take them.

A mask is one of three things. None means what it does to transformers' own SDPA. A 2D mask is the key
padding of a causal call that is aligned at the bottom right; the kernel applies the causal mask itself, and
skips the masked tiles. A 4D mask is complete.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tileops.attention import dense_attention
from tileops.transformers.support import HALF_DTYPES
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "tileops"


def computes_in_half(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether a matmul of such tensors runs in 16 bits, as the ops need."""
    return dtype in HALF_DTYPES or (
        dtype == torch.float32 and device.type != "meta" and torch.is_autocast_enabled(device.type)
    )


def mask(**call: Any) -> Any:
    queries, keys, padding = call["q_length"], call["kv_length"], call.get("attention_mask")
    first, device = call.get("q_offset", 0), torch.device(call["device"])
    if not computes_in_half(call["dtype"], device):
        return sdpa_mask(**call)
    # Transformers allows the skip only if the pattern is no more than causal, with perhaps a window.
    end = call.get("kv_offset", 0) + keys
    bottom_right_aligned = (
        call.get("allow_is_causal_skip", True)
        and not isinstance(first, Tensor)
        and not isinstance(end, Tensor)
        and first + queries == end
    )
    if not bottom_right_aligned or (padding is not None and padding.shape[1] != end):
        return sdpa_mask(**call)
    if padding is not None and (torch.compiler.is_compiling() or _is_capturing(device) or not padding.all()):
        return padding
    if queries == 1 or queries == keys:
        return None
    return torch.ones(call["batch_size"], end, dtype=torch.bool, device=device)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if not computes_in_half(query.dtype, query.device):
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, is_causal)
    if dropout:
        raise ValueError(f"attention_dropout must be 0 to train with the tileops ops, got {dropout}")
    dtype = query.dtype if query.dtype in HALF_DTYPES else torch.get_autocast_dtype(query.device.type)
    q, k, v = (tensor.transpose(1, 2).to(dtype) for tensor in (query, key, value))
    attn_mask = attention_mask
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if attn_mask is None:
        if causal and 1 < q.shape[1] < k.shape[1]:  # The start of a static cache.
            k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    elif attn_mask.dim() == 2:
        causal, attn_mask = True, attn_mask[:, None, None, -k.shape[1] :]
    else:
        causal, attn_mask = False, attn_mask[..., : k.shape[1]]
    window_left = sliding_window - 1 if causal and sliding_window else -1
    return dense_attention(
        q, k, v, attn_mask, is_causal=causal, window_size_left=window_left, sm_scale=scaling
    ), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, mask)
