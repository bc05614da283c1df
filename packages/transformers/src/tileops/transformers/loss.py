"""The loss of a patched causal model."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from tileops import reduction
from tileops.transformers.logits import LazyLogits
from tileops.transformers.support import FLOAT_DTYPES
from transformers.loss.loss_utils import ForCausalLMLoss

_address = torch._C._data_address  # type: ignore[attr-defined]


def causal_loss(
    logits: Tensor | LazyLogits,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Transformers' loss of a causal model, without its float32 copies of the logits."""
    # Torch's loss_parallel keeps the vocabulary in shards.
    if isinstance(logits, Tensor) and (hasattr(logits, "device_mesh") or logits.dtype not in FLOAT_DTYPES):
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    options: dict[str, Any] = {
        "ignore_index": ignore_index,
        "reduction": "mean" if num_items_in_batch is None else "sum",
    }
    targets = shift_labels.reshape(-1)
    loss = logits.loss(targets, vocab_size, **options) if isinstance(logits, LazyLogits) else None
    if loss is None:
        rows = logits.reshape(-1, vocab_size)
        with _saved_copy_on_write(rows):
            loss = reduction.cross_entropy(rows, targets.to(rows.device), **options, dtype=torch.float32)
    if num_items_in_batch is None:
        return loss
    return loss / (
        num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
    )


def _saved_copy_on_write(logits: Tensor) -> AbstractContextManager[Any]:
    """The backward pass needs the logits, which the caller also gets, and may overwrite before it."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return nullcontext()
    if not logits.requires_grad or type(logits) is not Tensor or logits.is_meta:
        return nullcontext()
    shape = logits.shape
    return torch.autograd.graph.saved_tensors_hooks(
        lambda saved: _Saved(saved, with_copy=saved.shape == shape), _Saved.take
    )


class _Saved:
    """A tensor for the backward pass, and perhaps a copy that takes no memory until either is written."""

    def __init__(self, tensor: Tensor, *, with_copy: bool) -> None:
        self._tensor = tensor.detach()
        self._version = tensor._version
        self._copy = torch._lazy_clone(self._tensor) if with_copy else None

    def take(self) -> Tensor:
        # A write gives one of the two other memory, also through `.data`, where it changes no version.
        if self._copy is not None and _address(self._copy) != _address(self._tensor):
            return self._copy
        if self._tensor._version != self._version:
            raise RuntimeError("a tensor that the loss needs for its gradient has been modified in place")
        self._copy = None  # Else taking the tensor's address for a kernel would count as a write.
        return self._tensor
