"""Models with quantized weights: their modules, the checkpoints' formats, and loading and saving."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from transformers import PreTrainedModel

_INTEGERS = {1: torch.uint8, 4: torch.int32}


class QuantizedModule(nn.Module):
    """A linear layer or a layer's experts, whose quantized weights are buffers."""

    def weights(self) -> Any:
        """Return the decoder's ``Linear`` or ``Experts``, on this module's own tensors."""
        raise NotImplementedError

    def _fp8_buffers(self) -> list[Tensor]:
        """Return any FP8 weights and their scales."""
        return []

    def _save_to_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        """A model that was quantized only through a part would save these values as plain weights."""
        # A module does not know its parents, but their calls of `state_dict` are on the stack.
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            owner = frame.f_locals["self"] if frame.f_code is nn.Module.state_dict.__code__ else None
            if isinstance(owner, PreTrainedModel) and getattr(owner, "hf_quantizer", None) is None:
                raise ValueError(
                    f"this {type(owner).__name__} cannot be saved, as only a part of it was quantized; "
                    "give the whole model to quantize_fp8 or load_quantized"
                )
        super()._save_to_state_dict(*arguments, **keywords)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """``to(dtype)`` casts all that is floating point, so it is shown the FP8 buffers as integers."""
        kept = self._fp8_buffers()

        def apply(tensor: Tensor) -> Tensor:
            if not any(tensor is one for one in kept):
                return fn(tensor)
            bits = tensor.view(_INTEGERS[tensor.itemsize])
            moved = fn(bits)
            return tensor if moved is bits else moved.view(tensor.dtype)

        super()._apply(apply, recurse)
        return self
