"""Attention over a batch of equally long sequences, as ``(batch, tokens, heads, head size)``."""

from torch import Tensor

from tileops.attention.ops.base import BackwardOp, ForwardOp, OutputOp, TrainableOp

_STRIDED = ("q", "k", "v", "mask")


class GQADenseLseFwdOp(ForwardOp, TrainableOp):
    """`GQADenseFwdOp`, and the log-sum-exp of each query's scores as ``(batch, queries, heads)``."""

    strided_inputs = _STRIDED

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, sinks: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._attend("dense", q, k, v, mask, sinks=sinks)


class GQADenseFwdOp(OutputOp, TrainableOp):
    """Grouped-query attention; `AttentionOp` and `TrainableOp` have the params.

    ``mask`` is ``(batch, heads, queries, keys)``, where each of the first three may be 1. A bool says whether
    the key is seen; a float is added to the score. ``sinks`` gives each head a further score with no value.
    """

    stage = GQADenseLseFwdOp
    strided_inputs = _STRIDED

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        return self._output(q, k, v, mask, sinks)


class GQADenseBwdOp(BackwardOp):
    """The gradients of `GQADenseLseFwdOp` for q, k, v and any sinks."""

    strided_inputs = _STRIDED

    def forward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_lse: Tensor | None = None,
        mask: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        return self._differentiate((grad_out, grad_lse, out, lse), "dense", q, k, v, mask, sinks=sinks)
