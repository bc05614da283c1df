"""DeepSeek's multi-head latent attention (MLA), whose cache has one latent and one rotated key a token."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tileops import attention, gemm, rope
from tileops.core import is_batch_invariant, shared_op
from tileops.transformers.decoder.batch import MixerInputs, State
from tileops.transformers.decoder.linear import Joined, Linear
from tileops.transformers.decoder.norm import Hidden, Norm
from tileops.transformers.layers import run
from tileops.transformers.support import HALF_DTYPES


class LatentAttention(NamedTuple):
    """A mixer.

    Attributes:
        down: Gives the queries, or with ``q_up`` their latent; and the KV latent beside the rotary key.
        kv_up: From the latent, gives each head's key without its rotary part, and its value.
        nope_size: The part of a query or key that is not rotated.
    """

    down: Joined
    q_up: tuple[Norm, Linear] | None
    kv_norm: Norm
    kv_up: Linear
    heads: int
    latent_size: int
    nope_size: int
    rope_size: int
    scale: float
    interleaved: bool

    @property
    def cache_shapes(self) -> tuple[tuple[int, ...], ...]:
        return ((self.latent_size + self.rope_size,),)

    @property
    def states(self) -> tuple[State, ...]:
        return ()

    @property
    def mixes_prefill_and_decode(self) -> bool:
        """A prefill expands all keys of its batch."""
        return False

    def __call__(self, norm: Norm, hidden: Hidden, inputs: MixerInputs) -> tuple[Tensor, Tensor]:
        q_nope, q_rope, _, residual = self.queries(norm, hidden, inputs)
        attend = self._prefill if inputs.batch.keys and not is_batch_invariant() else self._decode
        return attend(q_nope, q_rope, inputs).flatten(1), residual

    def queries(
        self, norm: Norm, hidden: Hidden, inputs: MixerInputs
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Cache the keys. Return the queries' two parts, their latent, and the summed hidden states."""
        batch = inputs.batch
        (q_latent, kv), residual = self.down.after_norm(norm, hidden)
        q = q_latent
        if self.q_up is not None:
            q_norm, q_up = self.q_up
            q_latent = q_norm(q_latent)
            q = q_up(q_latent)
        q_nope, q_rope = q.view(len(q), self.heads, -1).split_with_sizes([self.nope_size, self.rope_size], 2)
        latent, k_rope = kv.split_with_sizes([self.latent_size, self.rope_size], 1)
        k_rope = k_rope[:, None]
        cos, sin, _ = inputs.tables
        if cos is not None and sin is not None:
            q_rope, k_rope = rope.apply_rope(
                q_rope, k_rope, cos, sin, batch.positions, interleaved=self.interleaved
            )
        write = shared_op(attention.MLAKVCacheWriteFwdOp)
        run(write, self.kv_norm(latent), k_rope[:, 0], inputs.pages[0], batch.slots)
        return q_nope, q_rope, q_latent, residual

    def up_matrices(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return split_up_matrix(self.kv_up.matrix(dtype), self.heads, self.nope_size)

    def _decode(self, q_nope: Tensor, q_rope: Tensor, inputs: MixerInputs) -> Tensor:
        op = shared_op(attention.MLAPagedFwdOp, self.scale, self.latent_size)
        up = self.up_matrices(q_nope.dtype)
        return absorbed(q_nope, q_rope, up, lambda q: run(op, q, *inputs.pages, *inputs.batch.sequences))

    def _prefill(self, q_nope: Tensor, q_rope: Tensor, inputs: MixerInputs) -> Tensor:
        """Expand the latents to keys and values, on which attention takes under a third of the FLOPs."""
        batch = inputs.batch
        (pages,) = inputs.pages
        cached = pages.new_empty(batch.keys, pages.shape[2])
        gather = shared_op(attention.PagedKVCacheGatherFwdOp)
        run(gather, pages, batch.sequences.block_table, batch.cu_seqlens_k, cached)
        kv = self.kv_up(cached[:, : self.latent_size]).view(batch.keys, self.heads, -1)
        k_rope = cached[:, None, self.latent_size :].expand(-1, self.heads, -1)
        q = torch.cat([q_nope, q_rope], 2)
        k = torch.cat([kv[..., : self.nope_size], k_rope], 2)
        op = shared_op(attention.GQAVarlenFwdOp, True, -1, -1, self.scale)
        out: Tensor = run(
            op, q, k, kv[..., self.nope_size :], batch.sequences.cu_seqlens_q, batch.cu_seqlens_k
        )
        return out


def split_up_matrix(kv_up: Tensor, heads: int, nope_size: int) -> tuple[Tensor, Tensor]:
    """Return each head's matrix from a query to the latents, and from those to a value."""
    kv_up = kv_up.unflatten(0, (heads, -1))
    return kv_up[:, :nope_size], kv_up[:, nope_size:].mT


def absorbed(
    q_nope: Tensor, q_rope: Tensor, up: tuple[Tensor, Tensor], attend: Callable[[Tensor], Tensor]
) -> Tensor:
    """Absorb ``kv_up`` into the queries and the output, so that ``attend`` reads the latents themselves."""
    return by_head(attend(torch.cat([by_head(q_nope, up[0]), q_rope], -1)), up[1])


def by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each head of ``(..., heads, size)`` by its own matrix."""
    bmm = gemm.bmm if x.dtype in HALF_DTYPES else torch.bmm
    out = bmm(x.flatten(0, -3).transpose(0, 1), matrices).transpose(0, 1)
    return out.view(*x.shape[:-1], out.shape[2])
