"""From a token's partial projections to its coefficients: a warp a token, and a lane a logit.

The lanes have the order of the columns that `projection` writes. ``mix`` is padded to 4 by 4, so that its row
and column sums are two shuffles each, and Sinkhorn's iterations never leave the registers.
"""

from collections.abc import Callable
from typing import NamedTuple

from tileops.sequence_modeling.kernels.call_spec import MHCPreCall, Streams
from tileops.sequence_modeling.kernels.common import matrix
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Float32, Int32, Pointer
from tileops.tiles.maths import QUICK, Precise, infinity, upcast
from tileops.tiles.reduce import MAX, SUM, warp_reduce
from tileops.tiles.warp import lane_id

SIDE = 4
"""The most streams."""
# The first column of each part, after those of `mix`.
PRE = SIDE * SIDE
POST = PRE + SIDE
LOGITS = POST + SIDE
SQUARES = LOGITS
"""The column with the sum of the streams' squares."""
DOT = SQUARES + 1
"""In the backward pass, the column with the stream's dot product with the gradient of the layer's input."""
COLUMNS = DOT + 1
WARP_CHANNELS = 64
"""The channels that one warp projects."""


class PreVariant(NamedTuple):
    """What both passes are compiled for. A CTA of `projection` has ``warps``."""

    streams: Streams
    param_dtype: str
    sinkhorn_iters: int
    warps: int
    pdl: bool

    @classmethod
    def of(cls, call: MHCPreCall, warps: int) -> "PreVariant":
        return cls(call.streams, call.param_dtype, call.sinkhorn_iters, warps, call.pdl)


def splits_per_stream(streams: Streams, warps: int) -> int:
    """Return among how many CTAs `projection` shares out a stream's channels."""
    return ceil_div(streams.channels, warps * WARP_CHANNELS)


def is_logit(column: Expr, count: int) -> Expr:
    """Return whether a column stands for a logit, with ``count`` streams."""
    if count == SIDE:
        return column < LOGITS
    in_row = T.Or(column < count * SIDE, T.And(column >= PRE, column < LOGITS))
    return T.And(in_row, column % SIDE < count)


def logit_index(column: Expr, count: int) -> Expr:
    """Return the row of the weight for a column that `is_logit`."""
    row = T.Select(column < PRE, column // SIDE + 2, (column - PRE) // SIDE)
    return row * count + column % SIDE


def part_of(column: Expr) -> Expr:
    """Return the index of a column's scale."""
    return T.Select(column < PRE, 2, T.Select(column < POST, 0, 1))


class RoutingArguments(NamedTuple):
    """``partials`` is what `projection` wrote."""

    partials: Pointer
    scale: Pointer
    base: Pointer
    tokens: Int32
    eps: Float32
    norm_eps: Float32


class Logit(NamedTuple):
    """A lane's logit, ``projected * scale + base``, and what the backward pass needs.

    Attributes:
        of_streams: For each stream, the sum of this lane's column over that stream's channels.
    """

    value: Expr
    projected: Expr
    scale: Expr
    rstd: Expr
    of_streams: Buffer


class Normalisation(NamedTuple):
    """A step of Sinkhorn, on the ``rows`` or on the columns, and its result."""

    rows: bool
    divisor: Expr
    mix: Expr


class Router:
    """`RoutingArguments` in a program. The whole warp must call each method."""

    def __init__(self, variant: PreVariant, args: RoutingArguments) -> None:
        self._variant = variant
        self._args = args
        self._partials = matrix(args.partials, COLUMNS, "float32")
        self._scale = matrix(args.scale, 1, variant.param_dtype)
        self._base = matrix(args.base, 1, variant.param_dtype)

    def logit(self, token: Expr) -> Logit:
        """Add up the token's partial sums, and apply the norm. Spare lanes get values of no use."""
        count, channels, _ = self._variant.streams
        lane = lane_id()
        index = T.Select(is_logit(lane, count), logit_index(lane, count), 0)
        scale = pin(upcast(self._scale[part_of(lane), 0]))
        base = pin(upcast(self._base[index, 0]))
        splits = splits_per_stream(self._variant.streams, self._variant.warps)

        def partial_sum(split: Expr) -> Expr:
            return self._partials[T.cast(split, "int64") * self._args.tokens + token, T.min(lane, DOT)]

        of_streams = T.alloc_local((count,), "float32")
        _sum_splits(of_streams, partial_sum, splits)
        total = pin(sum((of_streams[i] for i in range(1, count)), of_streams[0]))
        squares = pin(T.shfl_sync(total, SQUARES))
        rstd = pin(T.rsqrt(squares * (1 / (count * channels)) + self._args.norm_eps))
        projected = pin(total * rstd)
        return Logit(pin(projected * scale + base), projected, scale, rstd, of_streams)

    def sigmoid(self, logit: Logit) -> Expr:
        return pin(Precise().sigmoid(logit.value))

    def softmax(self, logit: Logit) -> Expr:
        """Return the softmax along the rows of ``mix``."""
        value = pin(self.unpadded(logit.value, -infinity()))
        weight = pin(Precise().exp(value - warp_reduce(value, MAX, SIDE)))
        return pin(self.unpadded(Precise().divide(weight, line_sum(weight, rows=True))))

    def sinkhorn(self, softmax: Expr) -> list[Normalisation]:
        """Return all of its steps. The softmax stands for the first on the rows."""
        mix = pin(self.unpadded(softmax + self._args.eps))
        steps = []
        for rows in [False, True] * (self._variant.sinkhorn_iters - 1) + [False]:
            divisor = pin(line_sum(mix, rows=rows) + self._args.eps)
            # A fast reciprocal's error is the same along the line, so a later step divides it out.
            mix = pin(self.unpadded(QUICK.divide(mix, divisor)))
            steps.append(Normalisation(rows, divisor, mix))
        return steps

    def unpadded(self, value: Expr, padding: Expr = 0) -> Expr:
        """Return ``value``, or ``padding`` where ``mix`` is padded."""
        count = self._variant.streams.n
        return value if count == SIDE else T.Select(is_logit(lane_id(), count), value, upcast(padding))


def line_sum(value: Expr, *, rows: bool) -> Expr:
    """Return the sum over this lane's row of ``mix``, or over its column."""
    if rows:
        return warp_reduce(value, SUM, SIDE)
    value = pin(value)
    for distance in (SIDE, 2 * SIDE):
        value = pin(value + T.shfl_xor(value, distance))
    return value


@macro
def _sum_splits(of_streams: Buffer, partial_sum: Callable[[Expr], Expr], splits: int) -> None:
    T.clear(of_streams)
    for split in T.serial(splits):
        for i in T.unroll(of_streams.shape[0]):
            of_streams[i] += partial_sum(i * splits + split)
