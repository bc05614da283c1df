"""What a recurrent layer does along the sequence: a short convolution, and a rule that updates a state."""

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tileops import linear_attention, mamba
from tileops.core import shared_op
from tileops.transformers.decoder.batch import State
from tileops.transformers.layers import run

_MOST_TAPS = 8
_MOST_KEY_SIZE = 256
_MOST_KDA_KEY_SIZE = 128
_MOST_VALUE_SIZE = 512
_FUSED_GATES = dict.fromkeys(
    ("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "use_gate_in_kernel"), True
)


class Conv(NamedTuple):
    """A causal convolution of ``(batch, tokens, channels)``, with the weights of a depthwise `nn.Conv1d`."""

    weight: Tensor
    bias: Tensor | None
    activation: str | None

    @property
    def state(self) -> State:
        channels, _, taps = self.weight.shape
        return State((channels, taps - 1))

    def unmet_need(self) -> str | None:
        fits = 2 <= self.weight.shape[2] <= _MOST_TAPS and self.activation in ("silu", None)
        return None if fits else f"a convolution of 2 to {_MOST_TAPS} taps, with a SiLU or no activation"

    def __call__(self, x: Tensor, cu_seqlens: Tensor | None = None, seq_idx: Tensor | None = None) -> Tensor:
        op = shared_op(mamba.CausalConv1dFwdOp, self.activation)
        y: Tensor = op(x, self.weight.squeeze(1), self.bias, cu_seqlens, seq_idx)
        return y

    def update(
        self,
        x: Tensor,
        pool: Tensor,
        slots: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        is_continued: Tensor | None = None,
    ) -> Tensor:
        """Continue sequences whose last inputs are in ``pool``, and keep the new ones there."""
        op = shared_op(mamba.CausalConv1dUpdateFwdOp, self.activation)
        y: Tensor = op(x, self.weight.squeeze(1), pool, self.bias, slots, cu_seqlens, is_continued)
        return y


class Rule(Protocol):
    """A recurrence over the convolution's output. Its results have the heads side by side."""

    @property
    def state(self) -> State: ...

    def unmet_need(self) -> str | None:
        """Return what the ops need that this lacks, if anything."""

    def scan(
        self, x: Tensor, gates: list[Tensor], cu_seqlens: Tensor | None, initial: Tensor | None, keep: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs for ``(batch, tokens, channels)``, and with ``keep`` the final states."""

    def step(self, x: Tensor, gates: list[Tensor], pool: Tensor, slots: Tensor | None) -> Tensor:
        """Return the outputs for one token of each sequence, and update the states in place."""


class DeltaRule(NamedTuple):
    """Gated DeltaNet; or Kimi Delta Attention, which decays ``by_channel``. The gates are beta and decay."""

    A_log: Tensor
    dt_bias: Tensor
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    by_channel: bool = False

    @property
    def state(self) -> State:
        return State((self.value_heads, self.key_size, self.value_size), torch.float32)

    def unmet_need(self) -> str | None:
        return _unmet_sizes(
            self.key_size, self.value_size, _MOST_KDA_KEY_SIZE if self.by_channel else _MOST_KEY_SIZE
        )

    def scan(
        self, x: Tensor, gates: list[Tensor], cu_seqlens: Tensor | None, initial: Tensor | None, keep: bool
    ) -> tuple[Tensor, Tensor]:
        kind = linear_attention.KDAFwdOp if self.by_channel else linear_attention.GDNFwdOp
        op = shared_op(kind, output_final_state=keep, **_FUSED_GATES)
        y, final = run(op, *self._inputs(x, gates), initial, cu_seqlens, self.A_log.flatten(), self.dt_bias)
        return y.flatten(2), final

    def step(self, x: Tensor, gates: list[Tensor], pool: Tensor, slots: Tensor | None) -> Tensor:
        kind = linear_attention.KDADecodeFwdOp if self.by_channel else linear_attention.GDNDecodeFwdOp
        op = shared_op(kind, **_FUSED_GATES)
        y: Tensor = op(*self._inputs(x, gates), pool, slots, self.A_log.flatten(), self.dt_bias)
        return y.flatten(1)

    def _inputs(self, x: Tensor, gates: list[Tensor]) -> tuple[Tensor, ...]:
        keys = self.key_heads, self.key_size
        beta, decay = gates
        decay = decay.unflatten(-1, (self.value_heads, -1)) if self.by_channel else decay
        return *_split_heads(x, keys, keys, (self.value_heads, self.value_size)), decay, beta


class StateSpace(NamedTuple):
    """Mamba-2. Its one gate is the step, which is clamped to ``limits`` after its softplus."""

    A_log: Tensor
    dt_bias: Tensor
    D: Tensor
    head_size: int
    groups: int
    state_size: int
    limits: tuple[float, float] = (0.0, math.inf)

    @property
    def state(self) -> State:
        return State((len(self.A_log), self.head_size, self.state_size), torch.float32)

    def unmet_need(self) -> str | None:
        return _unmet_sizes(self.state_size, self.head_size, _MOST_KEY_SIZE)

    def scan(
        self, x: Tensor, gates: list[Tensor], cu_seqlens: Tensor | None, initial: Tensor | None, keep: bool
    ) -> tuple[Tensor, Tensor]:
        x, B, C = self._inputs(x)
        op = shared_op(mamba.Mamba2FwdOp, output_final_states=keep, **self._params())
        A = -self.A_log.float().exp()
        y, final = run(op, x, *gates, A, B, C, self.dt_bias, initial, self.D, cu_seqlens, None)
        return y.flatten(2), final

    def step(self, x: Tensor, gates: list[Tensor], pool: Tensor, slots: Tensor | None) -> Tensor:
        op = shared_op(mamba.SSDRecurrentFwdOp, A_is_log=True, **self._params())
        y: Tensor = op(self.A_log, *gates, *self._inputs(x), pool, self.D, None, self.dt_bias, slots)
        return y.flatten(1)

    def _params(self) -> dict[str, Any]:
        least, most = self.limits
        return {"dt_softplus": True, "dt_min": least, "dt_max": None if most == math.inf else most}

    def _inputs(self, x: Tensor) -> list[Tensor]:
        projection = self.groups, self.state_size
        return _split_heads(x, (len(self.A_log), self.head_size), projection, projection)


def _split_heads(x: Tensor, *shapes: tuple[int, int]) -> list[Tensor]:
    parts = x.split_with_sizes([heads * size for heads, size in shapes], -1)
    return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _unmet_sizes(key_size: int, value_size: int, most_key_size: int) -> str | None:
    if key_size % 8 or value_size % 8 or key_size > most_key_size or value_size > _MOST_VALUE_SIZE:
        return f"a state of multiples of 8, up to {most_key_size} for keys and {_MOST_VALUE_SIZE} for values"
    return None
