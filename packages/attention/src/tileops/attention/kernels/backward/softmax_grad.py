"""The elementwise part of the backward pass, between its GEMMs: P from S, and dS from P and dP."""

from collections.abc import Callable, Sequence

from tileops.attention.kernels.backward.base import BackwardProblem
from tileops.attention.kernels.backward.preprocess import DELTA, SHIFT
from tileops.attention.kernels.common.scores import ScoreCoords, apply_mask, apply_softcap
from tileops.attention.kernels.common.sequences import SeqInfo
from tileops.tiles import Buffer, Expr, T, macro, mma
from tileops.tiles.mma import column_of
from tileops.tiles.online_softmax import probability
from tileops.tiles.warp import lane_id

Stats = Callable[[Expr, int], Expr]
"""Returns `SHIFT` or `DELTA` of the query that a register of the scores belongs to."""


@macro
def stats_of_rows(problem: BackwardProblem, queries: SeqInfo, head: Expr, rows: Sequence[Expr]) -> Stats:
    """Where rows are queries, load the statistics of this thread's two into registers."""
    stats = T.alloc_local((2, 2), "float32")
    for half in (0, 1):
        at = queries.index_in(problem.stats, rows[half], head)
        for i in T.vectorized(2):
            stats[half, i] = problem.stats.vectors[at, i]
    return lambda register, which: stats[register // 2 % 2, which]


def stats_of_columns(smem: Buffer, offset: Expr) -> Stats:
    """Where columns are queries, their statistics are streamed to byte ``offset`` of shared memory."""
    floats = T.view(smem, (smem.shape[0] // 4,), "float32")
    own_column = lane_id() % 4 * 2
    return lambda register, which: floats[(offset >> 2) + (own_column + column_of(register)) * 4 + which]


@macro
def recompute_p(
    problem: BackwardProblem,
    acc_s: Buffer,
    coords: ScoreCoords,
    stats: Stats,
    p: Buffer | None,
    factors: Buffer | None = None,
) -> None:
    """Pack P into the fragment ``p``, if given, and leave P times the softcap's derivative in ``acc_s``.

    The ``factors`` of a dropout apply to the fragment alone.
    """
    count = acc_s.shape[0]
    if problem.variant.softcap:
        derivative = T.alloc_local((count,), "float32")
        apply_softcap(problem, acc_s)
        for r in T.unroll(count):
            derivative[r] = 1 - acc_s[r] * acc_s[r]
    apply_mask(problem, acc_s, coords)
    for r in T.unroll(count):
        acc_s[r] = probability(acc_s[r], problem.softmax_scale, stats(r, SHIFT))
    if p is not None and factors is not None:
        for r in T.unroll(count // 2):
            p[r] = mma.pack(problem.variant.dtype, *[acc_s[2 * r + i] * factors[2 * r + i] for i in (0, 1)])
    elif p is not None:
        mma.pack_fragment(problem.variant.dtype, p, acc_s)
    if problem.variant.softcap:
        for r in T.unroll(count):
            acc_s[r] *= derivative[r]


@macro
def compute_ds(problem: BackwardProblem, ds: Buffer, acc_s: Buffer, acc_dp: Buffer, stats: Stats) -> None:
    """After `recompute_p`, pack dS = P (dP - delta) into ``ds``. The epilogue applies the scale."""
    for r in T.unroll(acc_dp.shape[0]):
        acc_dp[r] = acc_s[r] * (acc_dp[r] - stats(r, DELTA))
    mma.pack_fragment(problem.variant.dtype, ds, acc_dp)
