"""Mamba-2 over whole sequences, on the chunked kernels of linear attention."""

import math

from torch import Tensor

from tileops.linear_attention.kernels.call_spec import Inputs
from tileops.linear_attention.ops.base import ChunkBackwardOp, ChunkForwardOp, ChunkOp


class _Mamba2Op(ChunkOp):
    dt_softplus: bool = True
    dt_min: float = 0.0
    dt_max: float | None = None

    def _inputs(self, *tensors: Tensor | None) -> Inputs:
        """Return the kernels' `Inputs`, from the forward op's in order."""
        names = ("v", "g", "rate", "k", "q", "dt_bias", "initial_state", "skip", "offsets", "documents")
        return Inputs(
            **dict(zip(names, tensors, strict=True)),  # type: ignore[arg-type]
            gate="step",
            low=self.dt_min,
            high=math.inf if self.dt_max is None else self.dt_max,
            softplus=self.dt_softplus,
            v_first=True,
        )


class Mamba2FwdOp(_Mamba2Op, ChunkForwardOp):
    """Mamba-2: ``h = exp(step A) h + step x B^T`` and ``y = h C + D x``, where ``step`` is ``dt + dt_bias``.

    Each group of ``B`` and ``C`` serves an equal, consecutive run of heads, and each head has a float32 state
    ``h``. With ``cu_seqlens`` the batch is one row, in which sequence ``i`` goes from ``cu_seqlens[i]`` to
    ``cu_seqlens[i + 1]`` and has a state of its own. Tokens after the last sequence give zeros. ``seq_idx``
    only clears the state at each token where it changes.

    Args:
        dt_softplus: Whether the step goes through a softplus.
        dt_min, dt_max: The limits to which it is then clamped.
        output_final_states: Whether the states after the last token are returned, or None.
    """

    strided_inputs = ("x", "dt", "B", "C")

    output_final_states: bool = True

    def forward(
        self,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        dt_bias: Tensor | None = None,
        initial_states: Tensor | None = None,
        D: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        seq_idx: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        inputs = self._inputs(x, dt, A, B, C, dt_bias, initial_states, D, cu_seqlens, seq_idx)
        return self._scan(inputs, self.output_final_states)


class Mamba2BwdOp(_Mamba2Op, ChunkBackwardOp):
    """The gradients of `Mamba2FwdOp`, which saves only its inputs for them."""

    strided_inputs = ("grad_y", "x", "dt", "B", "C")

    def forward(
        self,
        grad_y: Tensor,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        dt_bias: Tensor | None = None,
        initial_states: Tensor | None = None,
        D: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        seq_idx: Tensor | None = None,
        grad_final_states: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        inputs = self._inputs(x, dt, A, B, C, dt_bias, initial_states, D, cu_seqlens, seq_idx)
        grads = self._differentiate(inputs, grad_y, grad_final_states)
        return grads.v, grads.g, grads.rate, grads.k, grads.q, grads.dt_bias, grads.initial_state, grads.skip
