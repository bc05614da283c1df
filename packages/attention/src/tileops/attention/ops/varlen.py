"""Attention over sequences that are packed end to end, as ``(tokens, heads, head size)``."""

from torch import Tensor

from tileops.attention.ops.base import BackwardOp, ForwardOp, OutputOp, TrainableOp

_STRIDED = ("q", "k", "v")


class GQAVarlenLseFwdOp(ForwardOp, TrainableOp):
    """`GQAVarlenFwdOp`, and the log-sum-exp of each query's scores as ``(tokens, heads)``."""

    strided_inputs = _STRIDED

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self._attend("packed", q, k, v, sinks=sinks, q_offsets=cu_seqlens_q, k_offsets=cu_seqlens_k)


class GQAVarlenFwdOp(OutputOp, TrainableOp):
    """`GQADenseFwdOp` of each sequence. Number ``i`` goes from ``cu_seqlens[i]`` to ``cu_seqlens[i + 1]``."""

    stage = GQAVarlenLseFwdOp
    strided_inputs = _STRIDED

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return self._output(q, k, v, cu_seqlens_q, cu_seqlens_k, sinks)


class GQAVarlenBwdOp(BackwardOp):
    """The gradients of `GQAVarlenLseFwdOp` for q, k, v and any sinks."""

    strided_inputs = _STRIDED

    def forward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        grad_lse: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        saved = (grad_out, grad_lse, out, lse)
        return self._differentiate(
            saved, "packed", q, k, v, sinks=sinks, q_offsets=cu_seqlens_q, k_offsets=cu_seqlens_k
        )
