"""Token buckets: the counts that share a choice of kernel, a config and their tuning."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from tileops.core.memo import Memo
from tileops.core.symbolic import at_launch, concrete

P = ParamSpec("P")

# By a count's bit length. No step passes a tile of 128 rows until there are 128 of those.
_STEPS = [max(16, min(2**bits // 32, max(128, 2**bits // 256))) for bits in range(65)]


def token_bucket(count: int) -> int:
    """Round up: to a power of two up to 16, then by 16 up to 512, and beyond that by at most a sixteenth."""
    if count <= 16:
        return count if count <= 2 else 1 << (count - 1).bit_length()
    step = _STEPS[(count - 1).bit_length()]
    return (count + step - 1) & -step


def per_bucket(function: Callable[Concatenate[int, P], int]) -> Callable[Concatenate[int, P], int]:
    """Have a costly function of a token count, such as a cost model, run once for each bucket.

    It gets the bucket in place of the count. Its other arguments are positional and hashable. A plan looks
    the result up at each launch, so it is not tied to one outcome of the function's branches.
    """
    lookups: Memo[tuple[Any, ...], Callable[[int], int]] = Memo()

    def new_lookup(others: tuple[Any, ...]) -> Callable[[int], int]:
        results: dict[int, int] = {}

        def lookup(count: int) -> int:
            bucket = token_bucket(count)
            if bucket not in results:
                results[bucket] = function(bucket, *others)  # type: ignore[call-arg]
            return results[bucket]

        return lookup

    @wraps(function)
    def bucketed(count: int, *others: Any) -> Any:
        others = concrete(others)
        return at_launch(lookups.get(others) or lookups.put(others, new_lookup(others)), count)

    return bucketed  # type: ignore[return-value]
