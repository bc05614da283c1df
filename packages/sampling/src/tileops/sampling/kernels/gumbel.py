"""Sampling by the Gumbel-max trick: add Gumbel noise to each token's log-weight, and take the argmax.

The noise comes from a counter-based generator, which hashes the row's seed with the token's id. No sum, and
so no order of summation, enters: a seed gives the same token in any batch.
"""

from collections.abc import Callable
from functools import partial

from tileops.sampling.kernels.row_cluster import MAX, MIN, Row, RowCluster, for_each_token
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.maths import QUICK, cuda, infinity, upcast

HASH_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
GOLDEN_RATIO = 0x9E3779B9
"""Its fraction, in 32 bits."""
MIN_TEMPERATURE = 1e-30
"""Below this, sampling is greedy."""
FALLBACK_PENALTY = 256
"""Subtracted from a log-weight, it leaves a token no chance while any other has a weight."""
_BELOW_ONE = 1 - 2**-24
_INT32_MAX = 2**31 - 1

Key = tuple[Expr, Expr]


def _hash(word: Expr) -> Expr:
    for multiplier in HASH_MULTIPLIERS:
        word = pin((word ^ (word >> 16)) * T.uint32(multiplier))
    return pin(word ^ (word >> 16))


def key_of(seed: Expr) -> Key:
    """Return the generator's key for an int64 seed: two words that are unrelated for neighbouring seeds."""
    seed = pin(seed)
    low, high = T.cast(seed, "uint32"), T.cast(seed >> 32, "uint32")
    first = _hash(low ^ _hash(high + T.uint32(GOLDEN_RATIO)))
    return first, _hash(first + high + T.uint32(GOLDEN_RATIO))


def uniform(key: Key, counter: Expr) -> Expr:
    """Return a number in (0, 1], finely spaced near 0."""
    bits = _hash(_hash(T.cast(counter, "uint32") + key[0]) ^ key[1])
    return pin((upcast(bits) + 0.5) * 2**-32)


@macro
def sample(
    cluster: RowCluster, rows: list[Row], key: Key, log_weight: Callable[..., Expr], is_random: Expr = None
) -> Expr:
    """Return the sampled token, or 0 if none has a weight.

    ``log_weight`` takes a token's value in each of ``rows``. If ``is_random`` is given and false, there is no
    noise, and the first of the heaviest tokens wins.
    """
    best_score = T.alloc_local((1,), "float32")
    best_token = T.alloc_local((1,), "int32")
    best_score[0] = -infinity()
    best_token[0] = 0
    for_each_token(cluster, rows, partial(_update_best, best_score, best_token, key, log_weight, is_random))
    # The argmax across the cluster: the best score, and then the first token that has it.
    score = cluster.reduce(best_score[0], MAX)
    return cluster.reduce(T.Select(best_score[0] == score, best_token[0], _INT32_MAX), MIN)


@macro
def _update_best(
    best_score: Buffer,
    best_token: Buffer,
    key: Key,
    log_weight: Callable[..., Expr],
    is_random: Expr,
    token: Expr,
    values: list[Expr],
) -> None:
    score = T.alloc_local((1,), "float32")
    score[0] = log_weight(*values)
    if score[0] > -infinity():
        # The logarithm of an exponential variate, which is a Gumbel variate negated.
        noise = QUICK.log(pin(-QUICK.log1p(-T.min(uniform(key, token), _BELOW_ONE))))
        score[0] -= noise if is_random is None else T.Select(is_random, noise, T.float32(0))
    best_token[0] = T.Select(score[0] > best_score[0], token, best_token[0])
    best_score[0] = cuda("fmaxf", best_score[0], score[0])
