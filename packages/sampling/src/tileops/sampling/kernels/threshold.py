"""The smallest logit that a row's top-k, top-p and min-p keep, found by `radix_select` without a sort."""

import math
from dataclasses import dataclass, replace
from functools import partial

from tileops.sampling.kernels.call_spec import Settings
from tileops.sampling.kernels.gumbel import GOLDEN_RATIO, MIN_TEMPERATURE
from tileops.sampling.kernels.radix_select import Weight, radix_select
from tileops.sampling.kernels.row_cluster import (
    MAX,
    MIN,
    SUM,
    Row,
    RowCluster,
    mark_candidates,
    reduce_own,
    reduce_row,
)
from tileops.tiles import Expr, T, macro, pin
from tileops.tiles.language import vectors_at
from tileops.tiles.maths import cuda, infinity, upcast

_FIXED_POINT_ONE = float(2**31)  # Top-p adds up probabilities in fixed point.
_FLOAT_ONE_BITS = 0x3F800000


@dataclass(frozen=True)
class FilteredLogits:
    """A row's logits from ``threshold`` to ``maximum`` are kept. Unless ``is_random``, sampling is greedy."""

    threshold: Expr
    maximum: Expr
    temperature: Expr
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


@dataclass(frozen=True)
class Nucleus:
    """Top-p keeps a logit from ``lowest`` on if the larger ones weigh less than ``target``."""

    lowest: Expr
    target: Expr
    weight: Weight


@macro
def filter_logits(cluster: RowCluster, row: Row, addresses: Settings) -> FilteredLogits:
    """Apply a row's settings, which are given as addresses that may be null, in their order."""
    logits, top_p, min_p_threshold = apply_temperature_and_top_k(cluster, row, addresses)
    threshold = T.alloc_local((1,), "float32")
    threshold[0] = logits.threshold
    if needs_top_p(logits, top_p):
        nucleus = nucleus_of(cluster, logits, top_p, total_weight(cluster, row, logits))
        bounds = nucleus.lowest, logits.maximum
        threshold[0] = radix_select(cluster, row, bounds, nucleus.target, nucleus.weight)
    filtered: FilteredLogits = replace(logits, threshold=pin(cuda("fmaxf", threshold[0], min_p_threshold)))
    return filtered


@macro
def apply_temperature_and_top_k(
    cluster: RowCluster, row: Row, addresses: Settings
) -> tuple[FilteredLogits, Expr, Expr]:
    """Return the logits that these leave, the row's top-p, and the smallest logit that its min-p keeps.

    The row is one `with_marks`.
    """
    given_temperature = _load_setting(cluster, addresses.temperature, "float32", default=1)
    top_p = _load_setting(cluster, addresses.top_p, "float32", default=1)
    min_p = _load_setting(cluster, addresses.min_p, "float32", default=0)
    top_k = _load_setting(cluster, addresses.top_k, cluster.variant.index_dtype, default=0)

    # Temperature. Greedy sampling keeps only the maximum.
    is_random = pin(given_temperature >= MIN_TEMPERATURE)
    temperature = pin(T.Select(is_random, T.min(given_temperature, 1 / MIN_TEMPERATURE), T.float32(1)))
    own_maximum = pin(reduce_own(cluster, row, MAX, -infinity(), lambda _, x: x))
    maximum = cluster.reduce(own_maximum, MAX)
    threshold = T.alloc_local((1,), "float32")
    threshold[0] = T.Select(is_random, -infinity(), maximum)

    # Top-k: each token weighs 1. Conditions are pinned, as TileLang evaluates one anew for each statement.
    if pin(T.And(T.And(top_k > 0, top_k < cluster.width), threshold[0] < maximum)):
        count = pin(T.cast(top_k, "uint32"))
        lowest = _top_k_bound(cluster, count, own_maximum)
        if lowest > -infinity():
            mark_candidates(cluster, row, lowest, own_maximum)
        threshold[0] = radix_select(cluster, row, (lowest, maximum), count, lambda *_: T.uint32(1))

    min_p_threshold = T.Select(min_p > 0, maximum + temperature * cuda("logf", T.min(min_p, 1)), -infinity())
    logits = FilteredLogits(pin(threshold[0]), maximum, temperature, pin(1 / temperature), is_random)
    return logits, top_p, pin(min_p_threshold)


def _top_k_bound(cluster: RowCluster, count: Expr, own_maximum: Expr) -> Expr:
    """Return a value that at least ``count`` logits reach, and as a rule only a few times as many.

    It is the least of the maxima of at least that many groups of threads, or -inf if the threads are fewer.
    """
    of_group = own_maximum
    for lanes in (1, 2, 4, 8, 16):
        joined = MAX.combine(of_group, pin(T.shfl_xor(of_group, lanes)))
        of_group = pin(T.Select(count <= cluster.threads // (2 * lanes), joined, of_group))
    return pin(cluster.reduce(T.Select(count <= cluster.threads, of_group, -infinity()), MIN))


def needs_top_p(logits: FilteredLogits, top_p: Expr) -> Expr:
    return pin(T.And(top_p < 1, logits.threshold < logits.maximum))


def total_weight(cluster: RowCluster, row: Row, logits: FilteredLogits) -> Expr:
    return reduce_row(cluster, row, SUM, T.float32(0), lambda _, x: logits.weight(x))


def nucleus_of(cluster: RowCluster, logits: FilteredLogits, top_p: Expr, total: Expr) -> Nucleus:
    """Each token weighs its probability."""
    # All the logits below this bound together weigh less than what is left out.
    left_out_per_token = (1 - T.max(top_p, 0)) * total / upcast(cluster.width)
    lower_bound = logits.maximum + logits.temperature * (cuda("__logf", left_out_per_token) - 0.01)
    return Nucleus(
        lowest=pin(T.min(cuda("fmaxf", logits.threshold, lower_bound), logits.maximum)),
        target=pin(T.cast(T.max(top_p * _FIXED_POINT_ONE, 1), "uint32")),
        weight=partial(_fixed_point_probability, logits, pin(_FIXED_POINT_ONE / total)),
    )


def _load_setting(cluster: RowCluster, address: Expr, dtype: str, default: float) -> Expr:
    values = vectors_at(address, 1, dtype)
    return pin(T.if_then_else(T.isnullptr(values.data), T.cast(default, dtype), values[cluster.row, 0]))


def _fixed_point_probability(logits: FilteredLogits, scale: Expr, token: Expr, x: Expr) -> Expr:
    """Round with a dither in [0, 1) that is spread evenly over the tokens, so that the errors cancel."""
    mantissa = (T.cast(token, "uint32") * T.uint32(GOLDEN_RATIO)) >> 9
    dither = T.reinterpret(mantissa | T.uint32(_FLOAT_ONE_BITS), "float32") - 1
    return T.cast(cuda("fmaf", logits.weight(x), scale, dither), "uint32")
