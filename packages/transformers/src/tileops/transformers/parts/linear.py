"""Linear layers."""

from typing import Any

import torch
from torch import Tensor, nn

from tileops.transformers import logits
from tileops.transformers.layers import linear
from tileops.transformers.parts.base import Part, Replacement
from tileops.transformers.support import computes_in_half, is_plain, is_plain_tensor, original_class


class Linear(Replacement):
    def forward(self: Any, input: Tensor) -> Any:
        if logits.HEAD in self.__dict__ and (lazy := logits.skipped(self, input)) is not None:
            return lazy
        # A row-parallel bias is to be added once, which torch's own rule sees to.
        if is_plain_tensor(self.weight) or (self.bias is None and hasattr(self.weight, "device_mesh")):
            return linear(input, self.weight, self.bias)
        return nn.functional.linear(input, self.weight, self.bias)


def can_fuse(x: Tensor, *layers: Any) -> bool:
    """The fused GEMMs do not call the layers. They are kept from training, where a gate's costs two more."""
    return (
        not torch.is_grad_enabled()
        and computes_in_half(x.dtype, x.device)
        and all(is_plain(layer, nn.Linear) and is_plain_tensor(layer.weight) for layer in layers)
    )


LINEAR = Part(
    Linear,
    ("Linear", "Conv1D"),
    lambda module: [None] if original_class(module) is nn.Linear else [],
    None,
    "it is not torch's own linear layer",
)
