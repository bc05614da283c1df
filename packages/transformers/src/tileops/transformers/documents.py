"""Telling a model's recurrent layers and sparse attention where the documents of a packed batch start.

Transformers hands the former no positions, and the latter a mask that may not know of documents. So a hook of
the model finds them, once a pass, and adds them to the keywords that reach each layer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tileops.transformers import hooks
from tileops.transformers.masks import CU_SEQLENS, can_wait_for, cu_seqlens_of, with_last_document
from tileops.transformers.parts.base import arguments_of


def add_hook(model: nn.Module) -> None:
    hooks.add_pre_hook(model, _add_documents)


def remove_hook(model: nn.Module) -> None:
    hooks.remove(model, _add_documents)


def _add_documents(model: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    call = dict(zip(arguments_of(model), given, strict=False)) | named if given else named
    inputs = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
    if not isinstance(inputs, Tensor) or inputs.dim() < 2 or inputs.shape[1] <= 1:
        return None
    batch, tokens = inputs.shape[:2]
    offsets = _offsets(call, batch, tokens, inputs.device)
    if offsets is None:
        return None
    # Some layers hand their mixer this keyword alone.
    flat = torch.arange(batch * tokens, dtype=torch.int32, device=offsets.device)
    seq_idx = torch.bucketize(flat, offsets, right=True, out_int32=True).view(batch, tokens)
    return given, named | {CU_SEQLENS: offsets, "seq_idx": seq_idx}


def _offsets(call: dict[str, Any], batch: int, tokens: int, device: torch.device) -> Tensor | None:
    if call.get("cu_seq_lens_q") is not None and batch == 1:
        return with_last_document(call["cu_seq_lens_q"], tokens, device)
    positions = call.get("position_ids")
    if positions is None or call.get("attention_mask") is not None or not can_wait_for(positions):
        return None
    if positions.dim() == 3 and len(positions) == 4:  # Those of the text come before M-RoPE's three.
        positions = positions[0]
    if positions.shape not in ((1, tokens), (batch, tokens)):
        return None
    return cu_seqlens_of((positions == 0).expand(batch, -1))
