"""What happens to the accumulator of Q K^T around the softmax: softcap, mask or bias, window, and sinks.

A thread holds part of two rows, its halves 0 and 1; `tileops.tiles.mma` has the layout. Where it can be, the
scale is left for the softmax to fold into its exponent; see `Problem.softmax_scale`.
"""

from dataclasses import dataclass
from functools import reduce

from tileops.attention.kernels.common.problem import ForwardProblem, Problem
from tileops.attention.kernels.common.sequences import Window
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.maths import cuda, infinity, upcast
from tileops.tiles.online_softmax import Normalizer, merge
from tileops.tiles.warp import lane_id

# tanh(x) / x in powers of x * x, which is good to float32 up to the limit. Scores seldom pass half their cap.
_TANH_SERIES = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075)
_TANH_SERIES_LIMIT = 0.5


@dataclass(frozen=True)
class ScoreCoords:
    """Where a thread's accumulator lies in the score matrix of sequence ``seq_index``.

    Attributes:
        rows, heads: Of its two halves. With a mask tensor, the rows must be inside the sequence.
        warp_rows: Bounds on the rows of its warp, the first and the last.
        first_column: Of the accumulator.
        rows_are_keys: Whether the accumulator is K Q^T.
    """

    window: Window
    seq_index: Expr
    rows: tuple[Expr, ...]
    heads: tuple[Expr, ...]
    warp_rows: tuple[Expr, Expr]
    first_column: Expr
    rows_are_keys: bool = False


def apply_softcap_and_mask(problem: Problem, scores: Buffer, coords: ScoreCoords) -> None:
    """Make ``scores`` ready for the softmax, with -inf where a row does not see a column."""
    if problem.variant.softcap:
        apply_softcap(problem, scores)
    apply_mask(problem, scores, coords)


@macro
def apply_softcap(problem: Problem, scores: Buffer) -> None:
    """Set each score to ``tanh(score * scale / softcap)``. The hardware's tanh is too coarse for that."""
    count = scores.shape[0]
    largest = T.alloc_local((2,), "float32")  # Two independent chains.
    for i in T.unroll(2):
        largest[i] = 0
    for r in T.unroll(count):
        scores[r] *= problem.scale / problem.softcap
        largest[r % 2] = cuda("fmaxf", largest[r % 2], T.abs(scores[r]))
    # The whole warp takes one way, so under batch invariance that is always the general one.
    if (
        problem.variant.batch_invariant
        or T.any_sync(cuda("fmaxf", largest[0], largest[1]) > _TANH_SERIES_LIMIT) != 0
    ):
        for r in T.unroll(count):
            scores[r] = cuda("tanhf", scores[r])
    else:
        for r in T.unroll(count):
            scores[r] *= _tanh_series(pin(scores[r] * scores[r]))


def _tanh_series(square: Expr) -> Expr:
    return reduce(lambda total, term: cuda("fmaf", total, square, term), reversed(_TANH_SERIES))


@macro
def apply_mask(problem: Problem, scores: Buffer, coords: ScoreCoords) -> None:
    """Apply the mask tensor, if there is one. In a block that crosses the window's edge, apply that too."""
    window = coords.window
    own_column = coords.first_column + lane_id() % 4 * 2
    if problem.variant.mask_dtype is not None:
        for half in (0, 1):
            _apply_mask_tensor(problem, scores, coords, half, pin(own_column))
    if window.needs_mask(*coords.warp_rows, coords.first_column, 2 * scores.shape[0]):
        for half in (0, 1):
            # A bit for each of the thread's scores in this row takes the place of two comparisons for each.
            begin = coords.rows[half] + window.low
            end = T.min(coords.rows[half] + window.high + 1, window.length)
            visible = pin(_bits_before(end - own_column) & ~_bits_before(begin - own_column))
            for i in tuple(range(int(scores.shape[0]) // 2)):
                r = i // 2 * 4 + half * 2 + i % 2
                scores[r] = T.Select(visible & T.uint32(1 << i) != 0, scores[r], -infinity())


def _bits_before(column: Expr) -> Expr:
    """Return a bit for each of a thread's scores in a row, up to 32, whose `column_of` is below that."""
    column = pin(T.max(column, 0))
    count = T.cast((column >> 3) * 2 + T.min(column & 7, 2), "uint32")
    return T.call_pure_extern("uint32", "__funnelshift_lc", T.uint32(2**32 - 1), T.uint32(0), count)


@macro
def _apply_mask_tensor(
    problem: Problem, scores: Buffer, coords: ScoreCoords, half: int, own_column: Expr
) -> None:
    """Columns past the end repeat the last one's load, and the window masks them afterwards."""
    variant = problem.variant
    mask = problem.mask
    last_column = coords.window.length - 1
    row = T.cast(coords.rows[half], "int64")
    head = T.cast(coords.heads[half], "int64")
    matrix = T.cast(coords.seq_index, "int64") * mask.batch_stride + head * mask.head_stride
    start = pin(matrix + (row if coords.rows_are_keys else row * mask.query_stride))
    entries = T.alloc_local((2,), variant.mask_dtype)
    for pair in T.unroll(scores.shape[0] // 4):
        if variant.mask_pairs:
            at = pin((start >> 1) + T.cast(T.min(own_column + pair * 8, last_column) >> 1, "int64"))
            for i in T.vectorized(2):
                entries[i] = mask.data[at, i]
        else:
            for i in T.unroll(2):
                column = T.cast(T.min(own_column + pair * 8 + i, last_column), "int64")
                offset = column * mask.query_stride if coords.rows_are_keys else column
                entries[i] = mask.data[start + offset, 0]
        for i in T.unroll(2):
            r = pair * 4 + half * 2 + i
            if variant.has_bias:
                scale = problem.softcap if variant.softcap else problem.scale
                scores[r] = scores[r] * scale + upcast(entries[i])
            else:
                scores[r] = T.Select(entries[i] != 0, scores[r], -infinity())


def add_sink(
    problem: ForwardProblem, of_keys: Normalizer, head: Expr, counts: Expr = True
) -> tuple[Normalizer, Expr]:
    """Return a row's normalizer with the head's sink, if it has one that ``counts``, and the keys' weight."""
    if problem.variant.sinks_dtype is None:
        return of_keys, 1
    sink = pin(T.Select(counts, upcast(problem.sinks[head, 0]), -infinity()))
    joint, weights = merge([of_keys, Normalizer(sink, 1)])
    return joint, weights[0]
