"""Torch's own layout and causal mask, on top of the dense op."""

import torch
from torch import Tensor

from tileops.attention.ops.dense import GQADenseLseFwdOp
from tileops.core import Op, tensor_core_roof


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
        q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
        queries = q.shape[1]
        keys = k.shape[1]
        mask = attn_mask
        if self.is_causal and keys < queries:  # The later queries see every key.
            parts = ((self._dense, slice(keys)), (self._unmasked, slice(keys, None)))
            mask = None if mask is None else mask.expand(-1, -1, queries, -1)
            outs = [op(q[:, rows], k, v, None if mask is None else mask[:, :, rows])[0] for op, rows in parts]
            return torch.cat(outs, 1).transpose(1, 2)
        if self.is_causal and keys > queries:  # No query sees the later keys.
            k = k[:, :queries]
            v = v[:, :queries]
            mask = None if mask is None else mask[..., :queries]
        out: Tensor = self._dense(q, k, v, mask)[0]
        return out.transpose(1, 2)
