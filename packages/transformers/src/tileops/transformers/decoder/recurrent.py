"""The mixer of a recurrent layer: projections, a short convolution, a recurrence, and a gate."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from tileops import elementwise
from tileops.core import shared_op
from tileops.norm import GatedRMSNormFwdOp
from tileops.transformers.decoder.batch import MixerInputs, State
from tileops.transformers.decoder.linear import Joined
from tileops.transformers.decoder.norm import Hidden, Norm
from tileops.transformers.decoder.rules import Conv, Rule


class Split(Protocol):
    def __call__(self, *projected: Any, **none: Any) -> tuple[Tensor, ...]:
        """Return the convolution's input, the output's gate, and the gates of the rule."""


class GatedNorm(NamedTuple):
    """An RMS norm of each ``group_size`` channels, and a gate that precedes it or follows it.

    The weight has an entry for each channel, or is that of one head.
    """

    weight: Tensor
    eps: float
    group_size: int | None = None
    activation: str = "silu"
    gate_first: bool = False

    @staticmethod
    def of(module: Any, gate_first: bool) -> "GatedNorm":
        """Read a module that may have a ``group_size``, ``n_groups`` or an ``activation``."""
        weight = module.weight
        size = getattr(module, "group_size", len(weight) // getattr(module, "n_groups", 1))
        activation = "sigmoid" if getattr(module, "activation", None) == "sigmoid" else "silu"
        eps = module.variance_epsilon
        return GatedNorm(weight, eps, None if size == len(weight) else size, activation, gate_first)

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        op = shared_op(
            GatedRMSNormFwdOp,
            self.eps,
            activation=self.activation,
            norm_before_gate=not self.gate_first,
            group_size=self.group_size,
        )
        weight = self.weight if self.weight.dtype == x.dtype else self.weight.float()
        y: Tensor = op(x.unflatten(-1, (-1, len(weight))), gate.unflatten(-1, (-1, len(weight))), weight)
        return y.flatten(-2)


class Gate(NamedTuple):
    """A gate without a norm."""

    has_silu: bool

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        return elementwise.swiglu(gate, x) if self.has_silu else elementwise.mul(gate, x)


class Recurrent(NamedTuple):
    """A mixer. Its cache has the convolution's last inputs, and any state of the rule, for each sequence."""

    project: Joined
    split: Split
    conv: Conv
    rule: Rule | None
    gate: GatedNorm | Gate

    @property
    def cache_shapes(self) -> tuple[tuple[int, ...], ...]:
        return ()

    @property
    def states(self) -> tuple[State, ...]:
        return (self.conv.state,) if self.rule is None else (self.conv.state, self.rule.state)

    @property
    def mixes_prefill_and_decode(self) -> bool:
        """A prefill copies each state out of the pool and back, where a decode step updates it in place."""
        return False

    def __call__(self, norm: Norm, hidden: Hidden, inputs: MixerInputs) -> tuple[Tensor, Tensor]:
        projected, residual = self.project.after_norm(norm, hidden)
        x, z, *gates = self.split(*projected)
        mix = self._prefill if inputs.batch.keys else self._decode
        return self.gate(mix(x, gates, inputs), z), residual

    def _decode(self, x: Tensor, gates: list[Tensor], inputs: MixerInputs) -> Tensor:
        slots = inputs.batch.state_slots
        x = self.conv.update(x[:, None], inputs.states[0], slots)[:, 0]
        return x if self.rule is None else self.rule.step(x, gates, inputs.states[1], slots)

    def _prefill(self, x: Tensor, gates: list[Tensor], inputs: MixerInputs) -> Tensor:
        batch: Any = inputs.batch
        cu_seqlens = batch.sequences.cu_seqlens_q
        x = self.conv.update(x[None], inputs.states[0], batch.state_slots, cu_seqlens, batch.is_continued)
        if self.rule is None:
            return x[0]
        pool = inputs.states[1]
        initial = pool.index_select(0, batch.state_slots).where(batch.is_continued[:, None, None, None], 0)
        y, final = self.rule.scan(x, [one[None] for one in gates], cu_seqlens, initial, True)
        pool[batch.state_slots] = final
        return y[0]
