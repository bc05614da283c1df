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

    def __init__(
        self,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        *,
        target: str | None = None,
    ) -> None:
        self.is_causal = is_causal
        self.scale = scale
        self.enable_gqa = enable_gqa
        super().__init__(target=target)
        self._dense = GQADenseLseFwdOp(is_causal, sm_scale=scale, target=target)
        self._unmasked = GQADenseLseFwdOp(sm_scale=scale, target=target)

    def roof_key(self) -> str:
        return tensor_core_roof(self.last_call.indices["T"])

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
        queries, keys, mask = q.shape[1], k.shape[1], attn_mask
        if self.is_causal and keys < queries:  # The later queries see every key.
            parts = ((self._dense, slice(keys)), (self._unmasked, slice(keys, None)))
            mask = None if mask is None else mask.expand(-1, -1, queries, -1)
            outs = [op(q[:, rows], k, v, None if mask is None else mask[:, :, rows])[0] for op, rows in parts]
            return torch.cat(outs, 1).transpose(1, 2)
        if self.is_causal and keys > queries:
            k, v, mask = k[:, :queries], v[:, :queries], None if mask is None else mask[..., :queries]
        out: Tensor = self._dense(q, k, v, mask)[0]
        return out.transpose(1, 2)
