"""Linear attention over whole sequences, as ``(batch, tokens, heads, head size)``."""

from torch import Tensor

from tileops.linear_attention.kernels.call_spec import Gate, Inputs
from tileops.linear_attention.ops.base import ChunkBackwardOp, ChunkForwardOp, ChunkOp

_Outputs = tuple[Tensor, Tensor | None]
_Gradients = tuple[Tensor | None, ...]


def _inputs(op: ChunkOp, q: Tensor, *tensors: Tensor | None) -> Inputs:
    """Return the kernels' `Inputs`, from its tensors in order and those params that the op has."""
    params = op.params
    bound = params.get("lower_bound")
    gate: Gate = "given"
    if params.get("use_gate_in_kernel"):
        gate = "softplus" if bound is None else "sigmoid"
    beta_scale = 2.0 if params.get("allow_neg_eigval") else 1.0
    return Inputs(q, *tensors)._replace(  # type: ignore[arg-type]
        gate=gate,
        low=bound or 0.0,
        scale=q.shape[3] ** -0.5 if params["scale"] is None else params["scale"],
        l2norm=params.get("use_qk_l2norm_in_kernel", False),
        beta_scale=beta_scale if params.get("use_beta_sigmoid_in_kernel") else 0.0,
        v_first=params["state_v_first"],
    )


class _DeltaRuleOp(ChunkOp):
    scale: float | None = None
    use_qk_l2norm_in_kernel: bool = False
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False
    state_v_first: bool = False


class _GatedFwdOp(_DeltaRuleOp, ChunkForwardOp):
    strided_inputs = ("q", "k", "v", "g", "beta")

    use_gate_in_kernel: bool = False

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        A_log: Tensor | None = None,
        dt_bias: Tensor | None = None,
    ) -> _Outputs:
        inputs = _inputs(self, q, k, v, g, beta, initial_state, cu_seqlens, A_log, dt_bias)
        return self._scan(inputs, self.params["output_final_state"])


class _GatedBwdOp(_DeltaRuleOp, ChunkBackwardOp):
    strided_inputs = ("grad_o", "q", "k", "v", "g", "beta")

    use_gate_in_kernel: bool = False

    def forward(
        self,
        grad_o: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        A_log: Tensor | None = None,
        dt_bias: Tensor | None = None,
        grad_final_state: Tensor | None = None,
    ) -> _Gradients:
        inputs = _inputs(self, q, k, v, g, beta, initial_state, cu_seqlens, A_log, dt_bias)
        return self._differentiate(inputs, grad_o, grad_final_state)[:-1]


class GDNFwdOp(_GatedFwdOp):
    """Gated DeltaNet: ``M = exp(g) M``, then ``M += beta k (v - M^T k)^T``, then ``o = scale M^T q``.

    Each key head serves an equal, consecutive group of value heads, and each value head has a float32 state
    ``M``. With ``cu_seqlens`` the batch is one row, in which sequence ``i`` goes from ``cu_seqlens[i]`` to
    ``cu_seqlens[i + 1]``. Tokens after the last sequence give zeros.

    Args:
        scale: By default, one over the root of the key's size.
        use_qk_l2norm_in_kernel: Whether each head of ``q`` and ``k`` is first scaled to a length of 1.
        use_beta_sigmoid_in_kernel: Whether ``beta`` first goes through a sigmoid.
        allow_neg_eigval: Whether that sigmoid is doubled.
        state_v_first: Whether a state is ``(V, K)``, and not ``(K, V)``.
        use_gate_in_kernel: Whether ``g`` stands for ``-exp(A_log) * softplus(g + dt_bias)``.
        output_final_state: Whether the states after the last token are returned, or None.
    """

    output_final_state: bool = True


class GDNBwdOp(_GatedBwdOp):
    """The gradients of `GDNFwdOp`, which saves only its inputs for them."""


class KDAFwdOp(_GatedFwdOp):
    """Kimi Delta Attention: `GDNFwdOp` with a gate for each row of the state.

    Args:
        lower_bound: If given, the fused gate is ``lower_bound * sigmoid(exp(A_log) * (g + dt_bias))``.
    """

    lower_bound: float | None = None
    output_final_state: bool = True


class KDABwdOp(_GatedBwdOp):
    """The gradients of `KDAFwdOp`."""

    lower_bound: float | None = None


class GLAFwdOp(ChunkForwardOp):
    """Gated linear attention: `KDAFwdOp` with the plain write ``M += k v^T``."""

    strided_inputs = ("q", "k", "v", "g")

    scale: float | None = None
    state_v_first: bool = False
    output_final_state: bool = True

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        initial_state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> _Outputs:
        inputs = _inputs(self, q, k, v, g, None, initial_state, cu_seqlens)
        return self._scan(inputs, self.output_final_state)


class GLABwdOp(ChunkBackwardOp):
    """The gradients of `GLAFwdOp`."""

    strided_inputs = ("grad_o", "q", "k", "v", "g")

    scale: float | None = None
    state_v_first: bool = False

    def forward(
        self,
        grad_o: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        initial_state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        grad_final_state: Tensor | None = None,
    ) -> _Gradients:
        inputs = _inputs(self, q, k, v, g, None, initial_state, cu_seqlens)
        grads = self._differentiate(inputs, grad_o, grad_final_state)
        return grads.q, grads.k, grads.v, grads.g, grads.initial_state


class DeltaNetFwdOp(_DeltaRuleOp, ChunkForwardOp):
    """DeltaNet: `GDNFwdOp` without a gate."""

    strided_inputs = ("q", "k", "v", "beta")

    output_final_state: bool = True

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> _Outputs:
        inputs = _inputs(self, q, k, v, None, beta, initial_state, cu_seqlens)
        return self._scan(inputs, self.output_final_state)


class DeltaNetBwdOp(_DeltaRuleOp, ChunkBackwardOp):
    """The gradients of `DeltaNetFwdOp`."""

    strided_inputs = ("grad_o", "q", "k", "v", "beta")

    def forward(
        self,
        grad_o: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        grad_final_state: Tensor | None = None,
    ) -> _Gradients:
        inputs = _inputs(self, q, k, v, None, beta, initial_state, cu_seqlens)
        grads = self._differentiate(inputs, grad_o, grad_final_state)
        return grads.q, grads.k, grads.v, grads.beta, grads.initial_state
