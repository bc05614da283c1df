"""Online softmax over the rows of a tensor-core accumulator, and the merging of partial softmaxes.

The scores are in the layout of `mma`: a thread has part of two rows, its halves 0 and 1, and the four threads
of a quad share those rows. Rescaling is conditional: a row's running maximum is raised only for a score far
above it, so in most iterations there is no shuffle and the output accumulator needs no correction.

A program that uses this module passes `maths.PRELUDE` to ``T.Kernel``.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tileops.tiles.language import Buffer, Expr, T, macro, pin
from tileops.tiles.maths import cuda, exp_flushed, infinity
from tileops.tiles.reduce import MAX, SUM, warp_reduce

LOG2E = math.log2(math.e)
_QUAD = 4
_RESCALE_THRESHOLD = 6  # A probability may grow to 2**6 before its row's maximum is raised.
_MAX_EXACT_SHIFT = 2**14  # Above this, the rounding of a scaled maximum would show in the probabilities.


@dataclass(frozen=True)
class Normalizer:
    """A sum of exponentials, as ``sum * exp(max)``. As one logarithm, a large ``max`` would drown ``sum``."""

    max: Expr
    sum: Expr

    @property
    def lse(self) -> Expr:
        """The log-sum-exp."""
        return self.max + cuda("__logf", self.sum)


@dataclass(frozen=True)
class OnlineSoftmax:
    """The running state of a thread's two rows.

    Attributes:
        scale: The positive factor from a score to its logit, which is folded into the exponent's FMA. None
            if the scores are logits that may be too large to be multiplied by `LOG2E`, as with a bias.
        row_max: The score whose probability is 1, which may lag behind the largest so far.
        row_sum: This thread's part of the sum of the probabilities.
        correction: What the last `update` multiplied earlier probabilities by, if ``corrected`` is not 0.
        corrected: Whether the last `update` may have raised a maximum anywhere in the warp.
    """

    scale: Expr | None
    row_max: Buffer
    row_sum: Buffer
    correction: Buffer
    corrected: Buffer

    @macro
    def reset(self) -> None:
        """Start two rows afresh."""
        for half in (0, 1):
            self.row_max[half] = -infinity()
            self.row_sum[half] = 0

    @macro
    def update(self, scores: Buffer, first: bool = False) -> None:
        """Turn a tile of scores into unnormalized probabilities in place, and add them to the row sums.

        A tile that is known to be the ``first`` skips the test for a new maximum. Do not `rescale` after it.
        """
        shifts = T.alloc_local((2,), "float32")
        if first:
            _raise_max(self, scores, shifts)
        else:
            for half in (0, 1):
                shifts[half] = _shift(self.scale, self.row_max[half])
            self.corrected[0] = T.any_sync(T.Or(*[_may_raise_max(self, scores, half) for half in (0, 1)]))
            if self.corrected[0] != 0:
                _raise_max(self, scores, shifts)
        for r in T.unroll(scores.shape[0]):
            scores[r] = probability(scores[r], self.scale, shifts[r // 2 % 2])
        # Each row is summed in two chains, so that no addition waits for the one before.
        chains = T.alloc_local((4,), "float32")
        for r in T.unroll(4):
            chains[r] = scores[r]
        for r in T.unroll(4, scores.shape[0]):
            chains[r % 4] += scores[r]
        for half in (0, 1):
            self.row_sum[half] += chains[2 * half] + chains[2 * half + 1]

    @macro
    def rescale(self, acc: Buffer) -> None:
        """Bring an accumulator of earlier probabilities to the maxima of the last `update`."""
        if self.corrected[0] != 0:
            for r in T.unroll(acc.shape[0]):
                acc[r] *= self.correction[r // 2 % 2]

    def finalize(self, half: int) -> tuple[Normalizer, Expr]:
        """Return a row's normalizer, and the factor for its accumulator, which is 0 if all was masked."""
        row_sum = warp_reduce(pin(self.row_sum[half]), SUM, _QUAD)
        return Normalizer(pin(self.row_max[half] * _or_one(self.scale)), row_sum), _inverse(row_sum)


def make_softmax(scale: Expr | None) -> OnlineSoftmax:
    """Allocate the state of an `OnlineSoftmax`, and reset it."""
    row_max, row_sum, correction = (T.alloc_local((2,), "float32") for _ in range(3))
    softmax = OnlineSoftmax(scale, row_max, row_sum, correction, T.alloc_local((1,), "int32"))
    softmax.reset()
    return softmax


def probability(score: Expr, scale: Expr | None, shift: Expr) -> Expr:
    """Return ``exp2(score * scale * LOG2E - shift)``; or, without a ``scale``, ``exp(score - shift)``."""
    if scale is None:
        return _exp2((score - shift) * LOG2E)
    return _exp2(cuda("fmaf", score, scale * LOG2E, -shift))


def merge(parts: Sequence[Normalizer]) -> tuple[Normalizer, list[Expr]]:
    """Return the normalizer of a softmax over all the parts together, and each part's weight in it."""
    joint_max = pin(functools.reduce(MAX.combine, [part.max for part in parts]))
    origin = pin(_finite_or_zero(joint_max))
    sums = [pin(exp_flushed(part.max - origin) * part.sum) for part in parts]
    joint_sum = pin(sum(sums[1:], sums[0]))
    factor = _inverse(joint_sum)
    return Normalizer(joint_max, joint_sum), [pin(one * factor) for one in sums]


def weighted(value: Expr, part: Normalizer, weight: Expr) -> Expr:
    """Return a part's output times its weight from `merge`. An empty part gives 0, even if it holds NaN."""
    return T.Select(part.max == -infinity(), T.float32(0), value * weight)


def _may_raise_max(softmax: OnlineSoftmax, scores: Buffer, half: int) -> Expr:
    """Return False only if this thread's scores of a row can all do with the maximum as it stands.

    Positive floats compare as their bits do, and Hopper finds the largest of three integers in one
    instruction. That misorders negative scores, which cannot matter unless the maximum is far below zero.
    """
    scale_log2 = _or_one(softmax.scale) * LOG2E
    shift = pin(softmax.row_max[half] * scale_log2)
    words = [T.reinterpret(score, "int32") for score in _row(scores, half)]
    while len(words) > 2:
        words = [*words[3:], T.call_pure_extern("int32", "__vimax3_s32", *words[:3])]
    largest = T.reinterpret(T.max(words[0], words[-1]), "float32")
    is_close = cuda("fmaf", largest, scale_log2, -shift) <= _RESCALE_THRESHOLD
    is_ordinary = T.And(shift >= -_RESCALE_THRESHOLD, shift <= _MAX_EXACT_SHIFT)
    return T.Not(T.And(is_close, is_ordinary))


@macro
def _raise_max(softmax: OnlineSoftmax, scores: Buffer, shifts: Buffer) -> None:
    """Raise each maximum that the tile's own exceeds by the threshold, and set ``shifts`` to match."""
    scale_log2 = _or_one(softmax.scale) * LOG2E
    row_max = softmax.row_max
    for half in (0, 1):
        tile_max = warp_reduce(_largest(_row(scores, half)), MAX, _QUAD)
        rises = pin((tile_max - row_max[half]) * scale_log2 > _RESCALE_THRESHOLD)
        softmax.correction[half] = T.Select(
            rises, _exp2((row_max[half] - tile_max) * scale_log2), T.float32(1)
        )
        row_max[half] = T.Select(rises, tile_max, row_max[half])
        softmax.row_sum[half] *= softmax.correction[half]
        shifts[half] = _shift(softmax.scale, _finite_or_zero(row_max[half]))
    if softmax.scale is not None:
        # A huge maximum is subtracted exactly, before the scale is applied.
        is_huge = pin(T.any_sync(T.max(T.abs(shifts[0]), T.abs(shifts[1])) > _MAX_EXACT_SHIFT))
        if is_huge != 0:
            for r in T.unroll(scores.shape[0]):
                scores[r] -= _finite_or_zero(row_max[r // 2 % 2])
            for half in T.unroll(2):
                shifts[half] = 0


def _shift(scale: Expr | None, row_max: Expr) -> Expr:
    """Return a maximum as `probability` takes it."""
    return row_max if scale is None else row_max * (scale * LOG2E)


def _or_one(scale: Expr | None) -> Expr:
    return T.float32(1) if scale is None else scale


def _row(scores: Buffer, half: int) -> list[Expr]:
    return [scores[r] for r in range(int(scores.shape[0])) if r // 2 % 2 == half]


def _largest(values: list[Expr]) -> Expr:
    return MAX.combine(*[functools.reduce(MAX.combine, values[chain::2]) for chain in (0, 1)])


def _finite_or_zero(row_max: Expr) -> Expr:
    """Return what to subtract from the scores of a row that may be masked altogether."""
    return T.Select(row_max == -infinity(), T.float32(0), row_max)


def _exp2(value: Expr) -> Expr:
    return cuda("exp2_flushed", value)


def _inverse(row_sum: Expr) -> Expr:
    return pin(T.Select(row_sum == 0, T.float32(0), cuda("__fdividef", 1, row_sum)))
