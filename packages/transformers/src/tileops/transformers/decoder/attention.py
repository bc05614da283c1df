"""Grouped-query attention over a paged cache."""

from typing import Any, NamedTuple

from torch import Tensor

from tileops import attention, elementwise, rope
from tileops.core import shared_op
from tileops.transformers.decoder.batch import MixerInputs, State
from tileops.transformers.decoder.linear import Joined
from tileops.transformers.decoder.norm import Hidden, Norm
from tileops.transformers.layers import run


class Attention(NamedTuple):
    """A mixer.

    Attributes:
        qkv: Gives Q, K and V; or Q and K, which then serves as V too; or Q alone, with ``kv_heads`` of 0.
            Such a layer reads the cache of the last layer of its kind that has one.
        window: How many keys a query sees, with its own.
        chunked: Whether it sees only the keys since the last multiple of the decoder's ``chunk``.
        q_norm, k_norm: Of each head, or of all heads together if the weight is that wide. They precede RoPE.
        normalize_v: Whether each head of V gets an RMS norm without a weight, with the epsilon of ``k_norm``.
        interleaved: Whether RoPE rotates adjacent pairs, and not the two halves.
        gated: Whether each head of Q is followed by one whose sigmoid scales that head's output.
    """

    qkv: Joined
    head_size: int
    kv_heads: int
    scale: float
    window: int | None = None
    chunked: bool = False
    softcap: float | None = None
    sinks: Tensor | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    normalize_v: bool = False
    interleaved: bool = False
    gated: bool = False

    @property
    def cache_shapes(self) -> tuple[tuple[int, ...], ...]:
        return ((self.kv_heads, self.head_size),) * 2 if self.kv_heads else ()

    @property
    def states(self) -> tuple[State, ...]:
        return ()

    @property
    def mixes_prefill_and_decode(self) -> bool:
        return True

    def __call__(self, norm: Norm, hidden: Hidden, inputs: MixerInputs) -> tuple[Tensor, Tensor]:
        q, gate, residual = self.queries(norm, hidden, inputs)
        sequences: Any = inputs.last_chunks if self.chunked else inputs.batch.sequences
        op = shared_op(attention.GQAPagedFwdOp, True, (self.window or 0) - 1, -1, self.scale, self.softcap)
        out = run(op, q, *inputs.pages, *sequences, self.sinks)
        return (out if gate is None else elementwise.mul(out, elementwise.sigmoid(gate))).flatten(1), residual

    def queries(
        self, norm: Norm, hidden: Hidden, inputs: MixerInputs
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Cache the keys and values, and return the queries, any gate, and the summed hidden states."""
        projected, residual = self.qkv.after_norm(norm, hidden)
        gate = None
        if self.gated:
            q, gate = projected[0].unflatten(1, (-1, 2, self.head_size)).unbind(2)
            projected = q, *projected[1:]
        q = self._rotate_and_cache(projected, inputs)
        if inputs.tables.query_scale is not None:
            q = elementwise.mul(q, inputs.tables.query_scale)
        return q, gate, residual

    def _rotate_and_cache(self, projected: tuple[Tensor, ...], inputs: MixerInputs) -> Tensor:
        """Return the queries. In the usual case this is one launch, with the norms."""
        batch = inputs.batch
        cos, sin, _ = inputs.tables
        q, k, v = [x.view(len(x), -1, self.head_size) for x in (*projected, *projected[-1:] * 2)[:3]]
        norms: Any = self.q_norm, self.k_norm
        can_fuse = all(self._is_by_head(norm) and norm.weight.dtype == q.dtype for norm in norms)
        is_fused = can_fuse and self.kv_heads and cos is not None
        if not is_fused:
            q, k = map(self._normalized, norms, (q, k))
            v = Norm(None, norms[1].eps)(v) if self.normalize_v else v
        if cos is None or sin is None:
            if self.kv_heads:
                run(shared_op(attention.PagedKVCacheWriteFwdOp), k, v, *inputs.pages, batch.slots)
            return q
        if not self.kv_heads:
            return rope.apply_rope(q, k[:, :1], cos, sin, batch.positions, interleaved=self.interleaved)[0]
        keys, values = inputs.pages
        options: dict[str, Any] = {"interleaved": self.interleaved}
        if is_fused:
            options |= {
                "q_weight": norms[0].weight,
                "k_weight": norms[1].weight,
                "eps": norms[0].eps,
                "unit_offset": norms[0].unit_offset,
                "normalize_v": self.normalize_v,
            }
        return rope.fused_rope_cache_write(
            q, k, v, keys, values, batch.slots, cos, sin, batch.positions, **options
        )

    def _is_by_head(self, norm: Norm | None) -> bool:
        return norm is not None and norm.weight is not None and len(norm.weight) == self.head_size

    def _normalized(self, norm: Norm | None, heads: Tensor) -> Tensor:
        if norm is None:
            return heads
        is_of_all_heads = norm.weight is not None and not self._is_by_head(norm)
        return norm(heads.flatten(1)).view(heads.shape) if is_of_all_heads else norm(heads)
