"""Attention masks, as transformers' mask interface asks for them.

A mask is what it is to transformers' own SDPA: None, or a 4D tensor. Or else it is a `CausalMask`, which says
the same in a few numbers, so that the kernels skip the masked tiles.
"""

from collections.abc import Iterator
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from transformers.masking_utils import causal_mask_function, sdpa_mask

CU_SEQLENS = "tileops_cu_seqlens"
"""The keyword of a layer for where documents start in the flattened batch, and where the last one ends."""

_CAUSAL_TERMS = {"causal_mask_function", "sliding_window_overlay", "packed_sequence_mask_function"}


class CausalMask(BlockMask):
    """A causal mask that is aligned at the bottom right.

    It is a `BlockMask` by class alone: a model that supports FlexAttention hands those on untouched.

    Attributes:
        sizes: The batch size, the queries and the keys.
        padding: For each sequence and key, whether it is real; None if all are.
        window: How many keys a query sees, with its own; None if all before it.
        cu_seqlens: Where each document starts in the flattened batch, and the last one ends; None if each
            sequence is one document.
        reads_positions: Whether ``position_ids`` are yet to be searched for documents.
    """

    def __init__(self, sizes: tuple[int, int, int], padding: Tensor | None, window: int | None) -> None:
        self.sizes = sizes
        self.padding = padding
        self.window = window
        self.cu_seqlens: Tensor | None = None
        self.reads_positions = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes[0], 1, *self.sizes[1:]

    def __repr__(self) -> str:
        return f"CausalMask(shape={self.shape}, window={self.window})"

    __str__ = __repr__

    def to(self, device: torch.device | str, **options: Any) -> "CausalMask":
        moved = copy(self)
        vars(moved).update({name: t.to(device) for name, t in vars(self).items() if isinstance(t, Tensor)})
        return moved

    def with_documents(self, cu_seqlens: Tensor | None) -> "CausalMask":
        packed = CausalMask(self.sizes, None, self.window)
        packed.cu_seqlens = cu_seqlens
        return packed

    def read_positions(self, position_ids: Any) -> None:
        """Start a document wherever the positions start again at 0. Only a pass's first layer has to wait."""
        batch, queries, keys = self.sizes
        if isinstance(position_ids, Tensor) and can_wait_for(position_ids) and self.reads_positions:
            if queries == keys and position_ids.shape in ((1, keys), (batch, keys)):
                self.cu_seqlens = cu_seqlens_of((position_ids == 0).expand(batch, -1))
            self.reads_positions = False

    def dense(self, device: torch.device) -> Tensor:
        """Return the mask as a tensor of bools, for torch's attention."""
        batch, queries, keys = self.sizes
        distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(
            keys, device=device
        )
        seen = distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)
        if self.padding is not None:
            seen = seen & self.padding[:, None, None, :]
        if self.cu_seqlens is not None:
            seen = seen & same_document(self.cu_seqlens, batch, keys)
        return seen.expand(self.shape)


def same_document(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length, device=cu_seqlens.device).view(batch, 1, length)
    documents = torch.bucketize(tokens, cu_seqlens.long(), right=True)
    return documents[..., None] == documents[..., None, :]


def with_last_document(offsets: Tensor, tokens: int, device: torch.device) -> Tensor:
    """The tokens after the last offset, if there are any, are one more document."""
    end = torch.full((1,), tokens, dtype=torch.int32, device=device)
    return torch.cat([offsets.to(device, torch.int32), end])


def can_wait_for(tensor: Tensor) -> bool:
    """Return whether the host may read a tensor's values, which it may not while a graph is being made."""
    if torch.compiler.is_compiling() or tensor.is_meta or type(tensor) is not Tensor:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def causal_or_dense(**call: Any) -> Any:
    """Return a `CausalMask` if it can say what is asked for, and else SDPA's mask."""
    queries, keys, padding = call["q_length"], call["kv_length"], call.get("attention_mask")
    first, end = call.get("q_offset", 0), call.get("kv_offset", 0) + keys
    window, config = call.get("local_size"), call.get("config")
    if isinstance(first, Tensor) and queries == 1 and call.get("mask_function") is causal_mask_function:
        return _for_a_static_step(call["batch_size"], keys, end, first, padding)
    is_aligned = not isinstance(first, Tensor) and not isinstance(end, Tensor) and first + queries == end
    # A local size is also that of Llama 4's chunks.
    is_window = window is None or (
        window == getattr(config, "sliding_window", None)
        and window != getattr(config, "attention_chunk_size", None)
    )
    if not (is_aligned and is_window) or (padding is not None and padding.shape[1] != end):
        return sdpa_mask(**call)
    is_given = padding is not None
    if padding is not None:
        padding = None if can_wait_for(padding) and padding.all() else padding[:, end - keys :]
    mask = CausalMask((call["batch_size"], queries, keys), padding, window)
    mask.reads_positions = not is_given  # As in transformers, positions mark no documents beside a mask.
    # Transformers allows the skip only if the pattern is no more than causal, with perhaps a window.
    if call.get("allow_is_causal_skip", True):
        return mask
    if not torch.compiler.is_compiling() and padding is None and queries == keys:
        terms = dict(_terms(call["mask_function"]))
        documents = terms.get("packed_sequence_mask_function", {}).get("packed_sequence_mask")
        is_known = (
            "causal_mask_function" in terms and terms.keys() <= _CAUSAL_TERMS and not call.get("use_vmap")
        )
        if is_known and documents is not None and can_wait_for(documents):
            return mask.with_documents(cu_seqlens_of(documents != documents.roll(1, 1)))
    return sdpa_mask(**call)


def _for_a_static_step(batch: int, keys: int, end: int, position: Tensor, padding: Tensor | None) -> Tensor:
    """Return SDPA's mask in a third of its launches, for which the GPU waits at each step."""
    seen = torch.arange(end - keys, end, device=position.device) <= position
    if padding is not None:
        seen = seen & torch.nn.functional.pad(padding, (keys - end, end - padding.shape[1]))
    return seen.view(-1, 1, 1, keys).expand(batch, -1, -1, -1)


def _terms(function: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the conditions that a mask function of transformers joins: who made each, and from what."""
    maker = getattr(function, "__qualname__", "").partition(".")[0]
    cells = getattr(function, "__closure__", None) or ()
    captured = {function.__code__.co_freevars[at]: cell.cell_contents for at, cell in enumerate(cells)}
    if maker == "and_masks":
        for inner in captured["mask_functions"]:
            yield from _terms(inner)
    elif maker == "remap_positions_for_packed_sequence":  # Within a document, distances stay as they are.
        yield from _terms(captured["mask_function"])
    else:
        yield maker, captured


def cu_seqlens_of(is_start: Tensor) -> Tensor | None:
    """Return the offsets of the documents that start at these tokens, if some sequence has several."""
    is_start = is_start.clone()
    is_start[:, 0] = True
    offsets = torch.nn.functional.pad(is_start.flatten(), (0, 1), value=True).nonzero()[:, 0]
    return offsets.int() if len(offsets) > len(is_start) + 1 else None
