"""A layer's experts, each a SwiGLU MLP without biases, with their weights stacked."""

from typing import Any

import torch
from torch import Tensor, nn

from tileops import moe
from tileops.transformers.parts import probe
from tileops.transformers.parts.base import Part, Replacement, arguments_of
from tileops.transformers.support import (
    HALF_DTYPES,
    activation_of,
    is_plain_tensor,
    original_forward,
    supports_fp8_and_grouped_gemm,
)

_MOST_EXPERTS = 1024
_MOST_CHOSEN = 32


class Experts(Replacement):
    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        x, matrices = hidden_states, (self.gate_up_proj, self.down_proj)
        is_served = (
            not torch.is_grad_enabled()
            and x.dtype in HALF_DTYPES
            and all(is_plain_tensor(one) and one.dtype == x.dtype for one in matrices)
            and activation_of(self.act_fn) == "silu"
            and not any(size % 8 for size in self.down_proj.shape[1:])
            and top_k_index.shape[1] <= _MOST_CHOSEN
            and supports_fp8_and_grouped_gemm(x.device)
        )
        if not is_served:
            return original_forward(self)(self, x, top_k_index, top_k_weights)
        return moe.fused_moe_experts(x, top_k_weights.float(), top_k_index.int(), *matrices)


def _forms(module: Any) -> list[None]:
    shapes = {name: weight.shape for name, weight in module.named_parameters(recurse=False)}
    if shapes.keys() != {"gate_up_proj", "down_proj"} or len(shapes["down_proj"]) != 3:
        return []
    count, width, inner = shapes["down_proj"]
    fits = (
        shapes["gate_up_proj"] == (count, 2 * inner, width)
        and count <= _MOST_EXPERTS
        and arguments_of(module) == ("hidden_states", "top_k_index", "top_k_weights")
        and module._modules.keys() == {"act_fn"}
        and activation_of(module.act_fn) == "silu"
    )
    return [None] if fits else []


def _trial(module: Any, form: None) -> Any:
    """The op takes no float32, so its reference stands for it."""
    count, width, inner = module.num_experts, 16, 24
    module.gate_up_proj = nn.Parameter(probe.randn(count, 2 * inner, width, seed=1))
    module.down_proj = nn.Parameter(probe.randn(count, width, inner, seed=2))
    x = probe.activations(width=width)
    weights, ids = probe.randn(probe.TOKENS, count, seed=3).topk(min(count, 2))
    if isinstance(module, Experts):
        own: Any = module
        return moe.FusedMoEExpertsFwdOp().reference(x, weights, ids.int(), own.gate_up_proj, own.down_proj)
    if hasattr(module, "config"):
        module.config._experts_implementation = {"": "eager"}
    return module(x, ids, weights)


EXPERTS = Part(Experts, ("Experts",), _forms, _trial, "its experts are not SwiGLU MLPs without biases")
