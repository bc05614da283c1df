"""Torch's own layout and causal mask, on top of the dense op."""

from collections.abc import Callable

import torch
from torch import Tensor

from tileops.attention.ops.dense import GQADenseLseFwdOp
from tileops.core import Op, tensor_core_roof

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]


class SDPAFwdOp(Op):
    """Torch's ``scaled_dot_product_attention`` on ``(batch, heads, tokens, head size)``, without dropout.

    A causal mask lines up the first query with the first key. The result lies in memory token by token.
    """

    strided_inputs = ("query", "key", "value", "attn_mask")

    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def __post_init__(self) -> None:
        self._dense = GQADenseLseFwdOp(self.is_causal, sm_scale=self.scale, target=self.target)
        self._unmasked = GQADenseLseFwdOp(sm_scale=self.scale, target=self.target)

    def roof_key(self) -> str:
        return tensor_core_roof(self.last_call.indices["T"])

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
        return in_torch_layout(self._dense, self._unmasked, self.is_causal, query, key, value, attn_mask)


def in_torch_layout(
    dense: Attend,
    unmasked: Attend,
    is_causal: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
) -> Tensor:
    """Compute `SDPAFwdOp` by ``dense``, which is causal if that is, and by ``unmasked``, which is not."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    queries = q.shape[1]
    keys = k.shape[1]
    if is_causal and keys < queries:  # The later queries see every key.
        parts = ((dense, slice(keys)), (unmasked, slice(keys, None)))
        mask = None if mask is None else mask.expand(-1, -1, queries, -1)
        outs = [op(q[:, rows], k, v, None if mask is None else mask[:, :, rows])[0] for op, rows in parts]
        return torch.cat(outs, 1).transpose(1, 2)
    if is_causal and keys > queries:  # No query sees the later keys.
        k = k[:, :queries]
        v = v[:, :queries]
        mask = None if mask is None else mask[..., :queries]
    return dense(q, k, v, mask)[0].transpose(1, 2)
