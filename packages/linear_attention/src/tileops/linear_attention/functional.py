"""The family as plain functions, with the names and arguments of flash-linear-attention.

Each returns the outputs, and the final states or None. The ``chunk`` and ``fused_recurrent`` forms of a layer
run the same op. Further keywords are taken as that library takes them: one that only steers its kernels is
ignored, as is an unknown one where it ignores those. One that asks for something that we lack is refused.
"""

from typing import Any

from torch import Tensor

from tileops.core import Op, shared_op
from tileops.linear_attention.ops.chunk import DeltaNetFwdOp, GDNFwdOp, GLAFwdOp, KDAFwdOp
from tileops.linear_attention.ops.decode import GDNDecodeFwdOp, KDADecodeFwdOp

_Outputs = tuple[Tensor, Tensor | None]
_UNSUPPORTED = (
    "cp_context",
    "gv",
    "head_first",
    "num_accepted_tokens",
    "out",
    "return_intermediate_states",
    "reverse",
    "ssm_state_indices",
)
_OLD_V_FIRST = "transpose_state_layout"


def _run(op: type[Op], *tensors: Tensor | None, others: dict[str, Any], **params: Any) -> _Outputs:
    for name in _UNSUPPORTED:
        if others.get(name) is not None and others[name] is not False:
            raise NotImplementedError(f"{op.spec.name} does not support {name}")
    if others.get(_OLD_V_FIRST):
        params["state_v_first"] = True
    outputs: _Outputs = shared_op(op, **params)(*tensors)
    return outputs


def _check_known(function: str, others: dict[str, Any]) -> None:
    if unknown := sorted(others.keys() - {_OLD_V_FIRST, *_UNSUPPORTED}):
        raise TypeError(f"{function}() got an unexpected keyword argument {unknown[0]!r}")


def _float(state: Tensor | None) -> Tensor | None:
    return None if state is None else state.float()


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **others: Any,
) -> _Outputs:
    """Gated DeltaNet; see `GDNFwdOp`."""
    return _run(
        GDNFwdOp,
        *(q, k, v, g, beta, _float(initial_state), cu_seqlens),
        *((A_log, dt_bias) if use_gate_in_kernel else ()),
        others=others,
        scale=scale,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        use_gate_in_kernel=use_gate_in_kernel,
        output_final_state=output_final_state,
    )


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **others: Any,
) -> _Outputs:
    """Kimi Delta Attention; see `KDAFwdOp`. Any gate is safe, whatever ``safe_gate`` says."""
    return _run(
        KDAFwdOp,
        *(q, k, v, g, beta, _float(initial_state), cu_seqlens),
        *((A_log, dt_bias) if use_gate_in_kernel else ()),
        others=others | {"return_intermediate_states": return_intermediate_states},
        scale=scale,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        use_gate_in_kernel=use_gate_in_kernel,
        lower_bound=lower_bound if use_gate_in_kernel else None,
        output_final_state=output_final_state,
    )


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **others: Any,
) -> _Outputs:
    """Gated linear attention; see `GLAFwdOp`."""
    _check_known("chunk_gla", others)
    return _run(
        GLAFwdOp,
        *(q, k, v, g, _float(initial_state), cu_seqlens),
        others=others,
        scale=scale,
        state_v_first=state_v_first,
        output_final_state=output_final_state,
    )


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **others: Any,
) -> _Outputs:
    """DeltaNet; see `DeltaNetFwdOp`."""
    return _run(
        DeltaNetFwdOp,
        *(q, k, v, beta, _float(initial_state), cu_seqlens),
        others=others,
        scale=scale,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        output_final_state=output_final_state,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> _Outputs:
    """`chunk_gated_delta_rule`, or `chunk_kda` if the gate is ``gk``. By default nothing decays."""
    _check_known("fused_recurrent_gated_delta_rule", others)
    if gk is not None and (g is not None or use_gate_in_kernel):
        raise NotImplementedError("fused_recurrent_gated_delta_rule takes gk only in place of g")
    if g is None and use_gate_in_kernel:
        raise ValueError("fused_recurrent_gated_delta_rule needs g with use_gate_in_kernel")
    gate = gk if gk is not None else v.new_zeros(v.shape[:3]) if g is None else g
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    return (chunk_gated_delta_rule if gk is None else chunk_kda)(
        *(q, k, v, gate, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel),
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        gv=gv,
        **others,
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> _Outputs:
    """`chunk_kda`."""
    return chunk_kda(
        *(q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel),
        *(use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        lower_bound=lower_bound,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        A_log=A_log,
        dt_bias=dt_bias,
        **others,
    )


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> _Outputs:
    """`chunk_gla`. By default nothing decays."""
    gk = v.new_zeros(*v.shape[:3], k.shape[3]) if gk is None else gk
    rest = (scale, initial_state, output_final_state, state_v_first, cu_seqlens)
    return chunk_gla(q, k, v, gk, *rest, gv=gv, reverse=reverse, **others)


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> _Outputs:
    """`chunk_delta_rule`. By default ``beta`` is 1."""
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    rest = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
    return chunk_delta_rule(q, k, v, beta, *rest)


def gated_delta_rule_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    slots: Tensor | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **params: Any,
) -> Tensor:
    """One token of each sequence, on a pool of states. Other keywords are params of `GDNDecodeFwdOp`."""
    o: Tensor = shared_op(GDNDecodeFwdOp, **params)(q, k, v, g, beta, state, slots, A_log, dt_bias)
    return o


def kda_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    slots: Tensor | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **params: Any,
) -> Tensor:
    """One token of each sequence, on a pool of states. Other keywords are params of `KDADecodeFwdOp`."""
    o: Tensor = shared_op(KDADecodeFwdOp, **params)(q, k, v, g, beta, state, slots, A_log, dt_bias)
    return o
