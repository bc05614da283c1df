"""Where recurrent layers keep their weights, and how their projections are laid out.

`patch` and `generate` both read them here. Each function takes the module, and one that makes a callable of a
linear layer of it. The tensors have any leading axes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops import elementwise
from tileops.transformers.decoder.recurrent import Split
from tileops.transformers.decoder.rules import Conv, DeltaRule, Rule, StateSpace

Reader = Callable[[Any], Any]


class Layout(NamedTuple):
    """A layer up to its gate. The ``inputs`` are linear layers of its input times ``input_scale``."""

    inputs: tuple[Any, ...]
    split: Split
    conv: Conv
    rule: Rule | None
    input_scale: float = 1.0

    def unmet_need(self) -> str | None:
        """Return what the ops need that the layer lacks, if anything."""
        return self.conv.unmet_need() or (None if self.rule is None else self.rule.unmet_need())


class _AsGiven(NamedTuple):
    def __call__(self, *projected: Tensor) -> tuple[Tensor, ...]:
        return projected


class _ByKeyHead(NamedTuple):
    """Each key head has its Q and K, and then the V, Z and gates of its value heads."""

    heads: int
    key_size: int
    values: int

    def __call__(self, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
        sizes = [self.key_size, self.key_size, self.values, self.values]
        q, k, v, z = [one.flatten(-2) for one in qkvz.unflatten(-1, (self.heads, -1)).split(sizes, -1)]
        beta, decay = [one.flatten(-2) for one in ba.unflatten(-1, (self.heads, 2, -1)).unbind(-2)]
        return torch.cat([q, k, v], -1), z, beta, decay


class _LowRankGates(NamedTuple):
    decay_up: Callable[[Tensor], Tensor]
    gate_up: Callable[[Tensor], Tensor]

    def __call__(self, *projected: Tensor) -> tuple[Tensor, ...]:
        *qkv, gate, beta, decay = projected
        return torch.cat(qkv, -1), self.gate_up(gate), beta, self.decay_up(decay)


class _GateFirst(NamedTuple):
    """One projection has the output's gate, the convolution's input and the steps, each perhaps scaled."""

    sizes: tuple[int, int, int]
    scales: Tensor | None

    def __call__(self, projected: Tensor) -> tuple[Tensor, ...]:
        if self.scales is not None:
            projected = elementwise.mul(projected, self.scales.flatten().to(projected.dtype))
        z, x, dt = projected.split(list(self.sizes), -1)
        return x, z, dt


class _Thirds(NamedTuple):
    def __call__(self, projected: Tensor) -> tuple[Tensor, ...]:
        before, after, x = projected.chunk(3, -1)
        return elementwise.mul(before, x), after


def gated_delta_net(module: Any, linear: Reader) -> Layout:
    """Qwen3.5's, with four projections."""
    inputs = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
    return Layout(tuple(map(linear, inputs)), _AsGiven(), _conv(module), _delta_rule(module))


def interleaved_delta_net(module: Any, linear: Reader) -> Layout:
    """Qwen3-Next's, with two."""
    split = _ByKeyHead(module.num_k_heads, module.head_k_dim, module.value_dim // module.num_k_heads)
    inputs = linear(module.in_proj_qkvz), linear(module.in_proj_ba)
    return Layout(inputs, split, _conv(module), _delta_rule(module))


def delta_attention(module: Any, linear: Reader) -> Layout:
    """Kimi's, which has a decay for each channel of a key."""
    forget = module.forget_gate
    inputs = module.q_proj, module.k_proj, module.v_proj, module.g_a_proj, module.b_proj, forget.f_a_proj
    split = _LowRankGates(linear(forget.f_b_proj), linear(module.g_b_proj))
    heads = module.num_heads, module.head_dim
    rule = DeltaRule(forget.A_log, forget.dt_bias, *heads, *heads, by_channel=True)
    return Layout(tuple(map(linear, inputs)), split, _conv(module), rule)


def mamba2(module: Any, linear: Reader) -> Layout:
    """With Falcon-H1's multipliers, if it has them."""
    sizes = module.intermediate_size, module.conv_dim, module.num_heads
    least, most = module.time_step_limit
    rule = StateSpace(
        module.A_log,
        module.dt_bias,
        module.D,
        module.head_dim,
        module.n_groups,
        module.ssm_state_size,
        (float(least), float(most)),
    )
    split = _GateFirst(sizes, getattr(module, "mup_vector", None))
    input_scale = getattr(module, "ssm_in_multiplier", 1.0)
    return Layout((linear(module.in_proj),), split, _conv(module), rule, input_scale)


def short_conv(module: Any, linear: Reader) -> Layout:
    """LFM2's convolution between two products, without a recurrence."""
    conv = Conv(module.conv.weight, module.conv.bias, None)
    return Layout((linear(module.in_proj),), _Thirds(), conv, None)


def _conv(module: Any) -> Conv:
    activation = "silu" if module.activation == "swish" else module.activation
    return Conv(module.conv1d.weight, module.conv1d.bias, activation)


def _delta_rule(module: Any) -> DeltaRule:
    sizes = module.num_k_heads, module.head_k_dim, module.num_v_heads, module.head_v_dim
    return DeltaRule(module.A_log, module.dt_bias, *sizes)
