"""The float32 states that a caller passes, in the gradient of KDA's gates.

Every gate of a chunk gets the product of the chunk's first state with the gradient of its last. So the error
of those two, which `walk` has rounded to 16 bits, adds up over the tokens in the gradient of ``dt_bias``.
A sequence's first state and last gradient are at hand in float32, and may be far larger than the others.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tileops.linear_attention.kernels.chunk.problem import CHUNK, Chunk, Numbers, Sizes
from tileops.linear_attention.kernels.chunk.tiles import Tiles, row_of
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.maths import upcast
from tileops.tiles.warp import lane_id


class GivenStates(NamedTuple):
    """Launch arguments: the initial states and the final ones' gradient, as ``(sequences, heads, K, V)``."""

    first: Numbers
    grad_last: Numbers

    @classmethod
    def of(cls, first: Tensor | None, grad_last: Tensor | None, v_first: bool) -> "GivenStates":
        return cls._make(
            Numbers.of(one.mT if one is not None and v_first else one) for one in (first, grad_last)
        )


@dataclass(frozen=True)
class RoundingCorrection:
    """The correction for one key panel of a head, which is a CTA's part."""

    given: GivenStates
    tiles: Tiles
    sizes: Sizes
    chunk: Chunk
    head: Expr
    panel: Expr

    @macro
    def add_to(self, overlaps: Buffer, value_panel: Expr, state: Expr, grad_state: Expr) -> None:
        """Add to ``overlaps`` what rounding took from the product of the stored tiles at these offsets."""
        has_first = pin(T.And(self.given.first.present, self.chunk.is_first))
        has_last = pin(T.And(self.given.grad_last.present, self.chunk.is_last))
        for i in T.unroll(T.Select(T.Or(has_first, has_last), CHUNK // 4, 0), unroll_factor=1):
            for half in (0, 1):
                at = value_panel, row_of(2 * half), 4 * i + lane_id() % 4
                first, first_error = self._element(self.given.first, has_first, state, *at)
                last, last_error = self._element(self.given.grad_last, has_last, grad_state, *at)
                overlaps[half] += first * last_error + first_error * last

    def _element(
        self, tensor: Numbers, is_given: Expr, offset: Expr, value_panel: Expr, key: Expr, value: Expr
    ) -> tuple[Expr, Expr]:
        """Return an element of a stored tile, and how far the tensor is from it."""
        smem = self.tiles.smem
        byte = self.tiles.tile(offset, stored=True).byte(value, key // 8, value % 8)
        elements = T.view(smem, (smem.shape[0] // 2,), self.tiles.variant.dtype)
        rounded = pin(upcast(elements[pin((byte >> 1) + key % 8)]))
        row, column = self.panel * CHUNK + key, value_panel * CHUNK + value
        wanted = pin(T.And(is_given, T.And(row < self.sizes.key_size, column < self.sizes.value_size)))
        exact = tensor.load((self.chunk.sequence, self.head, row, column), wanted)
        return rounded, T.Select(wanted, exact - rounded, 0.0)
