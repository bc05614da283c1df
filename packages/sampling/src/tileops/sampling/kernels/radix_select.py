"""A weighted radix select: the value down to which a row's largest values weigh a given target.

Floats are mapped to integer keys of the same order. A pass builds a histogram of a range of keys in 1024
bins, and the bin in which the target is reached is the next range: two passes for 16 bits, up to four for 32.
Bins hold integers, so the order of the atomic additions changes nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tileops.sampling.kernels.row_cluster import THREADS, Row, RowCluster, for_each_token
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.reduce import WARP_SIZE, cluster_all_gather, warp_prefix_sum

_BINS = THREADS  # Each thread owns one.
_RADIX_BITS = _BINS.bit_length() - 1
_UNUSED_BITS = {"float32": 0, "float16": 13, "bfloat16": 16}  # The low bits of a value upcast to float32.

Weight = Callable[[Expr, Expr], Expr]
"""Maps a token and its value to a uint32."""


def _to_key(dtype: str, x: Expr) -> Expr:
    """Return the rank of a value among those of its dtype, counted from zero. Negative ones wrap around."""
    magnitude = T.reinterpret(T.abs(x), "int32") >> _UNUSED_BITS[dtype]
    return T.cast(T.Select(x < 0, -magnitude, magnitude), "uint32")


def _from_key(dtype: str, key: Expr) -> Expr:
    signed = pin(T.cast(key, "int32"))
    magnitude = T.reinterpret(T.max(signed, -signed) << _UNUSED_BITS[dtype], "float32")
    return pin(T.Select(signed < 0, -magnitude, magnitude))


@dataclass(frozen=True)
class _Histogram:
    """One pass's bins, from ``bins[start]`` on, of the values from ``highest`` down to ``lowest``.

    The first bin begins at ``high_key``, and each has ``1 << shift`` keys.
    """

    bins: Buffer
    start: Expr
    high_key: Expr
    shift: Expr
    lowest: Expr
    highest: Expr


@macro
def radix_select(
    cluster: RowCluster, row: Row, bounds: tuple[Expr, Expr], target: Expr, weight: Weight
) -> Expr:
    """Return the largest value in ``bounds`` down to which the weights reach ``target``, else the lowest."""
    dtype = cluster.variant.dtype
    thread = T.get_thread_binding()
    # Double-buffered, since other CTAs may still be reading the previous pass's bins.
    bins = T.alloc_shared((2 * _BINS,), "uint32", scope="shared")
    next_start = T.alloc_local((1,), "uint32")
    # The keys still in question are those from high_key - span to high_key.
    high_key = T.alloc_local((1,), "uint32")
    span = T.alloc_local((1,), "uint32")
    remaining = T.alloc_local((1,), "uint32")
    high_key[0] = _to_key(dtype, bounds[1])
    span[0] = high_key[0] - _to_key(dtype, pin(bounds[0]))
    remaining[0] = target
    next_start[0] = 0
    while span[0] > 0:
        # Build this CTA's histogram.
        shift = pin(
            T.cast(T.max(32 - _RADIX_BITS - T.call_pure_extern("int32", "__clz", span[0]), 0), "uint32")
        )
        start = pin(T.cast(next_start[0], "int32"))
        bins[start + thread] = 0
        T.sync_threads()  # Wait until every bin is cleared.
        lowest = _from_key(dtype, high_key[0] - span[0])
        highest = _from_key(dtype, high_key[0])
        histogram = _Histogram(bins, start, high_key[0], shift, lowest, highest)
        for_each_token(cluster, [row], partial(_add_to_histogram, histogram, dtype, weight))

        # Wait for the cluster's histograms, and add up this thread's bin of each.
        of_ctas = cluster_all_gather(
            T.view(bins, bins.shape, "float32"), start + thread, cluster.ctas, "uint32"
        )
        bin_weight = pin(sum(of_ctas, T.uint32(0)))

        # Narrow the range to the bin in which the target is reached.
        chosen_bin, weight_before = _find_bin(bin_weight, remaining[0])
        skipped = pin(T.min(chosen_bin << shift, span[0]))
        high_key[0] -= skipped
        span[0] = T.min(span[0] - skipped, (T.uint32(1) << shift) - 1)
        remaining[0] -= weight_before
        next_start[0] = _BINS - next_start[0]
    return _from_key(dtype, high_key[0])


@macro
def _add_to_histogram(
    histogram: _Histogram, dtype: str, weight: Weight, token: Expr, values: list[Expr]
) -> None:
    high_key, x = histogram.high_key, values[0]
    if T.And(x >= histogram.lowest, x <= histogram.highest):
        index = histogram.start + T.cast((high_key - _to_key(dtype, x)) >> histogram.shift, "int32")
        T.call_extern("uint32", "atomicAdd", T.access_ptr(histogram.bins[index], "rw", 1), weight(token, x))


@macro
def _find_bin(bin_weight: Expr, target: Expr) -> tuple[Expr, Expr]:
    """Return the bin at which the prefix sum reaches ``target``, or else the last, and the sum before it."""
    thread = T.get_thread_binding()
    warps = THREADS // WARP_SIZE
    shared = T.alloc_shared((warps + 2,), "uint32", scope="shared")  # The warps' totals, and the two results.
    in_warp = warp_prefix_sum(bin_weight)
    if thread % WARP_SIZE == WARP_SIZE - 1:
        shared[thread // WARP_SIZE] = in_warp
    T.sync_threads()  # Wait for every warp's total.
    warp_total = pin(shared[thread % WARP_SIZE])
    before = pin(
        T.shfl_sync(warp_prefix_sum(warp_total) - warp_total, thread // WARP_SIZE) + in_warp - bin_weight
    )
    if T.And(before < target, T.Or(before + bin_weight >= target, thread == THREADS - 1)):
        shared[warps] = T.cast(thread, "uint32")
        shared[warps + 1] = before
    T.sync_threads()  # Wait for the thread that owns that bin.
    return pin(shared[warps]), pin(shared[warps + 1])
