"""The smallest logit that a row's top-k, top-p and min-p keep, found by `radix_select` without a sort."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tileops.sampling.kernels.call_spec import Settings
from tileops.sampling.kernels.gumbel import GOLDEN_RATIO, MIN_TEMPERATURE
from tileops.sampling.kernels.radix_select import radix_select
from tileops.sampling.kernels.row_cluster import MAX, Row, RowCluster, for_each_token
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.language import vectors_at
from tileops.tiles.maths import cuda, infinity, upcast
from tileops.tiles.reduce import ReduceOp

_SUM = ReduceOp(operator.add, 0)
_FIXED_POINT_ONE = float(2**31)  # Top-p adds up probabilities in fixed point.
_FLOAT_ONE_BITS = 0x3F800000


@dataclass(frozen=True)
class FilteredLogits:
    """A row's logits from ``threshold`` to ``maximum`` are kept. Unless ``is_random``, sampling is greedy."""

    threshold: Expr
    maximum: Expr
    inverse_temperature: Expr
    is_random: Expr

    def log_weight(self, x: Expr) -> Expr:
        """Return a logit's unnormalised log-probability, which is -inf or NaN if it is not kept."""
        is_maximum = T.And(x == self.maximum, x > -infinity())  # For +inf, the difference would be NaN.
        scaled = T.Select(is_maximum, T.float32(0), (x - self.maximum) * self.inverse_temperature)
        return T.Select(x >= self.threshold, scaled, -infinity())

    def weight(self, x: Expr) -> Expr:
        """Return its unnormalised probability, which is 0 if it is not kept."""
        return cuda("fmaxf", cuda("exp2f", self.log_weight(x) * math.log2(math.e)), 0)


@macro
def filter_logits(cluster: RowCluster, row: Row, addresses: Settings) -> FilteredLogits:
    """Apply a row's settings, which are given as addresses that may be null, in their order."""
    given_temperature = _load_setting(cluster, addresses.temperature, "float32", default=1)
    top_p = _load_setting(cluster, addresses.top_p, "float32", default=1)
    min_p = _load_setting(cluster, addresses.min_p, "float32", default=0)
    top_k = _load_setting(cluster, addresses.top_k, cluster.variant.index_dtype, default=0)

    # Temperature. Greedy sampling keeps only the maximum.
    is_random = pin(given_temperature >= MIN_TEMPERATURE)
    temperature = pin(T.Select(is_random, T.min(given_temperature, 1 / MIN_TEMPERATURE), T.float32(1)))
    maximum = _reduce_row(cluster, row, MAX, -infinity(), upcast)
    threshold = T.alloc_local((1,), "float32")
    threshold[0] = T.Select(is_random, -infinity(), maximum)
    logits = FilteredLogits(threshold[0], maximum, pin(1 / temperature), is_random)

    # Top-k: each token weighs 1. Conditions are pinned, as TileLang evaluates one anew for each statement.
    if pin(T.And(T.And(top_k > 0, top_k < cluster.width), threshold[0] < maximum)):
        count = T.cast(top_k, "uint32")
        threshold[0] = radix_select(cluster, row, (threshold[0], maximum), count, lambda *_: T.uint32(1))

    # Top-p: each token weighs its probability.
    if pin(T.And(top_p < 1, threshold[0] < maximum)):
        total = _reduce_row(cluster, row, _SUM, T.float32(0), logits.weight)
        # All the logits below this bound together weigh less than what is left out.
        left_out_per_token = (1 - T.max(top_p, 0)) * total / upcast(cluster.width)
        lower_bound = maximum + temperature * (cuda("__logf", left_out_per_token) - 0.01)
        target = T.cast(T.max(top_p * _FIXED_POINT_ONE, 1), "uint32")
        bounds = T.min(cuda("fmaxf", threshold[0], lower_bound), maximum), maximum
        probability = partial(_fixed_point_probability, logits, pin(_FIXED_POINT_ONE / total))
        threshold[0] = radix_select(cluster, row, bounds, target, probability)

    # Min-p.
    if min_p > 0:
        threshold[0] = cuda("fmaxf", threshold[0], maximum + temperature * cuda("logf", T.min(min_p, 1)))
    return logits


def _load_setting(cluster: RowCluster, address: Expr, dtype: str, default: float) -> Expr:
    values = vectors_at(address, 1, dtype)
    return pin(T.if_then_else(T.isnullptr(values.data), T.cast(default, dtype), values[cluster.row, 0]))


def _fixed_point_probability(logits: FilteredLogits, scale: Expr, token: Expr, x: Expr) -> Expr:
    """Round with a dither in [0, 1) that is spread evenly over the tokens, so that the errors cancel."""
    mantissa = (T.cast(token, "uint32") * T.uint32(GOLDEN_RATIO)) >> 9
    dither = T.reinterpret(mantissa | T.uint32(_FLOAT_ONE_BITS), "float32") - 1
    return T.cast(cuda("fmaf", logits.weight(x), scale, dither), "uint32")


@macro
def _reduce_row(
    cluster: RowCluster, row: Row, op: ReduceOp, initial: Expr, transform: Callable[[Expr], Expr]
) -> Expr:
    accumulator = T.alloc_local((1,), "float32")
    accumulator[0] = initial
    for_each_token(cluster, [row], partial(_accumulate, accumulator, op, transform))
    return cluster.reduce(accumulator[0], op)


@macro
def _accumulate(
    accumulator: Buffer, op: ReduceOp, transform: Callable[[Expr], Expr], token: Expr, values: list[Expr]
) -> None:
    accumulator[0] = op.combine(accumulator[0], transform(values[0]))
