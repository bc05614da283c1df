"""What the two backward schedules share: their passes, and the gradient of a tile of scores.

A pass owns rows of queries or of keys, and streams the other side past them. It works the weights out again,
and sums its rows' gradients in registers. So nothing is added up in memory, and equal inputs give equal bits.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tileops.attention.kernels import launch
from tileops.attention.kernels.call_spec import AttentionBwdInterface, AttentionCall, Inputs
from tileops.attention.kernels.problem import VECTOR, Heads, Problem, Variant
from tileops.attention.kernels.row_terms import row_terms, sink_gradient
from tileops.attention.kernels.scores import Place, column_of, lane, restrict, squash
from tileops.attention.kernels.sequences import Run, head_at
from tileops.attention.kernels.softmax import weight_of
from tileops.attention.kernels.strips import pack_all, round_up, tile_bytes
from tileops.core import Program
from tileops.tiles import T, macro
from tileops.tiles.tile import STRIP

TERM_BYTES = 16
_MOST_COLUMNS = 256  # Of gradients that a thread has the registers for.


@dataclass(frozen=True)
class Pass:
    """One launch, which gives the gradients of ``q``, ``k``, ``v`` or ``kv``.

    Attributes:
        rows, columns: Of a tile of scores.
        stages: The slots of the ring through which the columns' side streams.
    """

    gives: str
    rows: int
    columns: int
    stages: int = 2

    @property
    def by_keys(self) -> bool:
        return self.gives != "q"

    @property
    def through_scores(self) -> bool:
        """Whether it needs the gradient of the scores, and not only the weights."""
        return self.gives != "v"

    def own_bytes(self, variant: Variant) -> int:
        return tile_bytes(self.rows, variant.width) + self.through_scores * tile_bytes(
            self.rows, variant.value_width
        )

    def slot_bytes(self, variant: Variant) -> int:
        return tile_bytes(self.columns, variant.width) + tile_bytes(self.columns, variant.value_width)

    def sides(self, p: Problem) -> tuple[list[Heads], list[Heads]]:
        """Return the tensors that it owns and that it streams. The first two give the scores."""
        if self.by_keys:
            return [p.k, p.v][: 1 + self.through_scores], [p.q, p.out]
        return [p.q, p.out], [p.k, p.v]


def terms_of(p: Problem) -> Heads:
    return replace(p.rows, box_columns=VECTOR)


def passes_of(call: AttentionCall) -> tuple[str, ...]:
    together = round_up(call.width, STRIP) + round_up(call.value_width, STRIP) <= _MOST_COLUMNS
    return ("kv", "q") if together else ("k", "v", "q")


class BackwardKernel(launch.AttentionKernel, AttentionBwdInterface):
    """A schedule whose config is a tuple of passes."""

    blocks_per_sm = 1

    def __init__(self, variant: Variant, config: tuple[Pass, ...], sm_count: int) -> None:
        super().__init__(variant, config, sm_count)
        self._terms = row_terms(variant.dtype, variant.value_width, variant.biased, variant.overlap)
        self._passes = [(one, self.program(_for_pass(variant, one), one)) for one in config]

    @staticmethod
    @abstractmethod
    def program(variant: Variant, config: Pass) -> Program:
        """Return the program of a pass."""

    def forward(
        self, inputs: Inputs, grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        variant, (q, k, v), rows = self.variant, inputs[:3], lse.numel()
        grads = {name: tensor.new_empty(tensor.shape) for name, tensor in zip("qkv", (q, k, v), strict=True)}
        terms, grad_sinks = q.new_empty(rows, 4, dtype=torch.float32), None
        if rows:
            self._terms.on(q)(terms, grad_out, grad_lse, out, lse, rows, int(grad_lse is not None))
        arguments = launch.arguments(inputs)
        for one, kernel in self._passes:
            own = k if one.by_keys else q
            if own.numel():
                plan = launch.walk_plan(inputs, own, one.rows, self.sm_count * self.blocks_per_sm)
                kernel.on(q)(
                    grad_out, terms, grads["k" if one.by_keys else "q"], grads["v"], *plan, *arguments
                )
        if inputs.sinks is not None:
            grad_sinks, heads = torch.empty_like(inputs.sinks), len(inputs.sinks)
            if heads:
                sink_gradient(str(variant.sinks)).on(q)(grad_sinks, inputs.sinks, terms, rows // heads, heads)
        return grads["q"], grads["k"], grads["v"], grad_sinks


def _for_pass(variant: Variant, one: Pass) -> Variant:
    return variant._replace(sinks=None, mask_pairs=variant.mask_pairs and not one.by_keys)


Terms = Callable[[Any, int], Any]
"""Gives one of the `row_terms` that belong to a register of scores."""


@macro
def terms_by_row(p: Problem, run: Run, head: Any, rows: Any) -> Terms:
    held = T.alloc_local((2, 2), "float32")
    for half in (0, 1):
        at = head_at(p.rows, run, rows[half], head)
        for i in T.vectorized(2):
            held[half, i] = p.rows.vectors[at, i]
    return lambda r, term: held[r // 2 % 2, term]


def terms_by_column(arena: Any, offset: Any) -> Terms:
    floats = T.view(arena, (arena.shape[0] // 4,), "float32")
    return lambda r, term: floats[(offset >> 2) + (lane() % 4 * 2 + column_of(r)) * 4 + term]


@macro
def weigh_again(p: Problem, scores: Any, place: Place, terms: Terms, weights: Any) -> None:
    """Turn products into weights, times the cap's slope. Pack the plain weights into any ``weights``."""
    count = scores.shape[0]
    slopes: Any = T.alloc_local((count,), "float32") if p.variant.capped else None
    if p.variant.capped:
        squash(p, scores)
        for r in T.unroll(count):
            slopes[r] = 1 - scores[r] * scores[r]
    restrict(p, scores, place)
    for r in T.unroll(count):
        scores[r] = weight_of(p, scores[r], terms(r, 0))
    if weights is not None:
        pack_all(p.variant.dtype, weights, scores)
    if p.variant.capped:
        for r in T.unroll(count):
            scores[r] *= slopes[r]


@macro
def differentiate(p: Problem, words: Any, weights: Any, grads: Any, terms: Terms) -> None:
    """Pack the gradient of the scores into ``words``, from `weigh_again` and the weights' gradients."""
    for r in T.unroll(grads.shape[0]):
        grads[r] = weights[r] * (grads[r] - terms(r, 1))
    pack_all(p.variant.dtype, words, grads)
