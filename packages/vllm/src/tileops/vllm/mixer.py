"""What a recurrent layer does between its projections, on vLLM's pools of states."""

from typing import NamedTuple

import torch
from torch import Tensor

from tileops.core import shared_op
from tileops.linear_attention import GDNDecodeFwdOp, GDNFwdOp, KDADecodeFwdOp, KDAFwdOp
from tileops.mamba import Mamba2FwdOp, SSDRecurrentFwdOp
from tileops.transformers.decoder import rules
from tileops.vllm.states import Prefills, Step

_DELTA_PARAMS = dict.fromkeys(
    ("state_v_first", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "use_qk_l2norm_in_kernel"), True
)


class DeltaRule(rules.DeltaRule):
    """With vLLM's states, whose values come before their keys."""

    def prefill(
        self, x: Tensor, gates: list[Tensor], cu_seqlens: Tensor, initial: Tensor
    ) -> tuple[Tensor, Tensor]:
        op = shared_op(KDAFwdOp if self.by_channel else GDNFwdOp, **_DELTA_PARAMS)
        y, final = op(*self._inputs(x, gates), initial, cu_seqlens, self.A_log, self.dt_bias)
        return y, final

    def decode(self, x: Tensor, gates: list[Tensor], pool: Tensor, slots: Tensor) -> Tensor:
        op = shared_op(KDADecodeFwdOp if self.by_channel else GDNDecodeFwdOp, **_DELTA_PARAMS)
        y: Tensor = op(*self._inputs(x, gates), pool, slots, self.A_log, self.dt_bias)
        return y


class StateSpace(rules.StateSpace):
    """With vLLM's parameter, which is the rate ``-exp(A_log)`` itself, in the place of ``A_log``."""

    def prefill(
        self, x: Tensor, gates: list[Tensor], cu_seqlens: Tensor, initial: Tensor
    ) -> tuple[Tensor, Tensor]:
        rate, dt_bias, D = self[:3]
        x, B, C = self._inputs(x)
        op = shared_op(Mamba2FwdOp, dt_softplus=True)
        y, final = op(x, *gates, rate, B, C, dt_bias, initial, D, cu_seqlens)
        return y, final

    def decode(self, x: Tensor, gates: list[Tensor], pool: Tensor, slots: Tensor) -> Tensor:
        rate, dt_bias, D = self[:3]
        op = shared_op(SSDRecurrentFwdOp, dt_softplus=True)
        y: Tensor = op(rate, *gates, *self._inputs(x), pool, D, None, dt_bias, slots)
        return y


class Mixer(NamedTuple):
    """A convolution and any recurrence. Each has a pool, the first of ``(blocks, channels, tokens)``."""

    conv: rules.Conv
    rule: DeltaRule | StateSpace | None

    def run(self, x: Tensor, gates: list[Tensor], pools: list[Tensor], step: Step, out: Tensor) -> None:
        """Write the rows of ``out`` that the step has. Any others are the padding of a CUDA graph."""
        if count := len(step.decode_slots):
            y = self._decode(x[:count], [gate[:count] for gate in gates], pools, step.decode_slots)
            out[:count] = y.view(count, *out.shape[1:])
        for prefills in step.prefills:
            rows = slice(prefills.start, prefills.stop)
            y = self._prefill(x[None, rows], [gate[None, rows] for gate in gates], pools, prefills)
            out[rows] = y.view(y.shape[1], *out.shape[1:])

    def _decode(self, x: Tensor, gates: list[Tensor], pools: list[Tensor], slots: Tensor) -> Tensor:
        x = self.conv.update(x[:, None], pools[0][1:], slots)[:, 0]
        return x if self.rule is None else self.rule.decode(x, gates, pools[1][1:], slots)

    def _prefill(self, x: Tensor, gates: list[Tensor], pools: list[Tensor], prefills: Prefills) -> Tensor:
        x = self.conv.update(x, pools[0][1:], prefills.slots, prefills.cu_seqlens, prefills.is_continued)
        if self.rule is None:
            return x
        pool = pools[1]
        initial = pool[prefills.blocks].to(torch.float32).masked_fill_(prefills.is_new, 0)
        y, final = self.rule.prefill(x, gates, prefills.cu_seqlens, initial)
        # Padding, which fills vLLM's dummy steps, leaves block 0 the zeros that it holds.
        pool[prefills.blocks] = final.masked_fill_(prefills.is_padding, 0).to(pool.dtype)
        return y
