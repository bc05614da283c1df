"""Speculative sampling: a thread tests each draft token, and the cluster samples at the first rejection.

So it reads only one row of the draft's probabilities and one of the target's in full.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from tileops.core import Program, program
from tileops.sampling.kernels import gumbel
from tileops.sampling.kernels.call_spec import ChainFwdInterface
from tileops.sampling.kernels.row_cluster import (
    MIN,
    THREADS,
    Row,
    RowCluster,
    RowClusterKernel,
    SamplingVariant,
    launch,
)
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import cuda, upcast


class ChainKernel(RowClusterKernel, ChainFwdInterface):
    """One program for any number of draft tokens."""

    @staticmethod
    def program(variant: SamplingVariant, ctas: int) -> Program:
        return chain(variant, ctas)

    def forward(
        self, draft_probs: Tensor, draft_tokens: Tensor, target_probs: Tensor, seeds: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens = seeds.new_empty(target_probs.shape[:2])
        accepted = seeds.new_empty(seeds.shape)
        # Without draft tokens, any row can stand in for the one that the kernel reads and ignores.
        draft = draft_probs if draft_probs.numel() else target_probs
        self.kernel.on(seeds)(draft, target_probs, draft_tokens, seeds, tokens, accepted, *draft_probs.shape)
        return tokens, accepted


@dataclass(frozen=True)
class _Addresses:
    draft_probs: Expr
    target_probs: Expr
    draft_tokens: Expr
    seeds: Expr
    tokens: Expr
    accepted: Expr


@program(EXPLICIT_PASSES, by_address=True)
def chain(variant: SamplingVariant, ctas: int) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        draft_probs: T.ptr, target_probs: T.ptr, draft_tokens: T.ptr, seeds: T.ptr,
        tokens: T.ptr, accepted: T.ptr, rows: T.int32, drafts: T.int32, width: T.int32,
    ):
        addresses = _Addresses(draft_probs, target_probs, draft_tokens, seeds, tokens, accepted)
        launch("chain", variant, ctas, rows, width, partial(_verify, addresses, drafts))
    # fmt: on

    return main


@macro
def _verify(addresses: _Addresses, drafts: Expr, cluster: RowCluster) -> None:
    variant = cluster.variant
    thread = T.get_thread_binding()
    width = T.cast(cluster.width, "int64")
    row_vectors = width // variant.vector
    draft_probs = vectors_at(addresses.draft_probs, variant.vector, variant.dtype)
    target_probs = vectors_at(addresses.target_probs, variant.vector, variant.dtype)
    draft_tokens = vectors_at(addresses.draft_tokens, 1, variant.index_dtype)
    tokens = vectors_at(addresses.tokens, 1, "int64")
    accepted_counts = vectors_at(addresses.accepted, 1, "int64")
    key = gumbel.key_of(vectors_at(addresses.seeds, 1, "int64")[cluster.row, 0])
    # This sequence's first position in the draft's tensors, and in the target's, which have one more.
    draft_start = pin(cluster.row * T.cast(drafts, "int64"))
    target_start = pin(cluster.row * T.cast(drafts + 1, "int64"))

    # Test each draft token, and find the first that is rejected.
    first_rejected = T.alloc_local((1,), "int32")
    first_rejected[0] = drafts
    for iteration in T.serial(T.truncdiv(drafts - thread + THREADS - 1, THREADS)):
        position = iteration * THREADS + thread
        token = pin(T.cast(draft_tokens[draft_start + position, 0], "int64"))
        clamped = pin(T.max(T.min(token, width - 1), 0))
        draft = _probability(draft_probs, (draft_start + position) * row_vectors, clamped)
        target = _probability(target_probs, (target_start + position) * row_vectors, clamped)
        # The counters below the width are those of the Gumbel noise.
        if T.Not(T.And(clamped == token, gumbel.uniform(key, cluster.width + position) * draft < target)):
            first_rejected[0] = T.min(first_rejected[0], position)
    accepted = cluster.reduce(first_rejected[0], MIN)

    # Sample from the residual distribution there, or the bonus token if all are accepted.
    draft_position = T.max(T.min(accepted, drafts - 1), 0)
    draft_row = Row(draft_probs, pin((draft_start + draft_position) * row_vectors))
    target_row = Row(target_probs, pin((target_start + accepted) * row_vectors))
    sampled = gumbel.sample(cluster, [draft_row, target_row], key, partial(_log_residual, accepted < drafts))

    # Epilogue: store the accepted tokens, the sampled one, and the padding.
    if cluster.rank == 0:
        for iteration in T.serial(T.truncdiv(drafts - thread + THREADS, THREADS)):
            position = iteration * THREADS + thread
            sampled_or_padding = T.cast(T.Select(position == accepted, sampled, -1), "int64")
            tokens[target_start + position, 0] = T.if_then_else(
                position < accepted,
                T.cast(draft_tokens[draft_start + position, 0], "int64"),
                sampled_or_padding,
            )
    if cluster.is_leader:
        accepted_counts[cluster.row, 0] = T.cast(accepted, "int64")


def _probability(probs: Buffer, row_start: Expr, token: Expr) -> Expr:
    vector = int(probs.shape[1])
    return pin(upcast(probs[row_start + token // vector, token % vector]))


def _log_residual(rejected: Expr, draft: Expr, target: Expr) -> Expr:
    """Return a token's log-weight. If no token has a residual, they fall back to the target distribution."""
    residual = pin(T.Select(rejected, target - draft, target))
    penalty = T.Select(residual > 0, 0.0, float(gumbel.FALLBACK_PENALTY))
    return cuda("__logf", T.Select(residual > 0, residual, target)) - penalty
