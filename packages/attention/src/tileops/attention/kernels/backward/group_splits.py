"""The pass for K and V where few KV heads leave it too few tiles, or an almost empty last wave.

The query heads of each group are then split over several tiles. To the pass, split ``j`` of KV head ``h`` is
head ``h * splits + j`` of wider gradients in scratch memory. `sum_group_splits` adds those in order.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from tileops.attention.kernels.call_spec import UNBOUNDED, Inputs
from tileops.attention.kernels.common.arguments import VECTOR, batch_of
from tileops.core import program
from tileops.core.symbolic import at_launch
from tileops.tiles import T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import upcast

_MAX_SCRATCH_BYTES = 24 * 2**20
_THREADS = 256
# For heads of 128 on an H200.
_QUERY_US = 0.026  # For each query head that streams past a tile.
_TILE_US = 3
_SUM_US = 12


def count_splits(inputs: Inputs, tile_rows: int, sm_count: int) -> int:
    """Return into how many parts to split each group, from what the host knows of the lengths."""
    keys, kv_heads, width = inputs.k.shape[-3:]
    queries, heads, _ = inputs.q.shape[-3:]
    nbytes = inputs.k.numel() // width * (width + inputs.value_width) * inputs.k.itemsize
    if heads == kv_heads or not 0 < 2 * nbytes <= _MAX_SCRATCH_BYTES:
        return 1
    batch = batch_of(inputs)
    if inputs.k_offsets is not None:
        keys, queries = ceil_div(keys, batch), ceil_div(queries, batch)
    sides = inputs.left, inputs.right
    splits: int = at_launch(
        _fastest_splits,
        heads // kv_heads,
        _MAX_SCRATCH_BYTES // nbytes,
        batch * kv_heads,
        ceil_div(keys, tile_rows),
        min(ceil_div(queries, tile_rows) * tile_rows, sum(sides) + tile_rows),
        min(sides) < UNBOUNDED <= max(sides),
        sm_count,
    )
    return splits


@lru_cache(maxsize=1024)
def _fastest_splits(
    group: int, most: int, kv_heads: int, tiles: int, queries: int, is_causal: bool, sm_count: int
) -> int:
    """Under a causal mask a pair of tiles takes as long as the first tile alone; see `scheduler`."""

    def time_us(splits: int) -> float:
        heads = ceil_div(kv_heads * splits, 2) if is_causal else kv_heads * splits
        tile_us = group // splits * queries * _QUERY_US + _TILE_US
        return ceil_div(heads * tiles, sm_count) * tile_us + (_SUM_US if splits > 1 else 0)

    return min((splits for splits in range(1, min(group, most) + 1) if group % splits == 0), key=time_us)


def new_parts(gradient: Tensor, splits: int) -> Tensor:
    """Allocate the partial gradients."""
    *tokens, heads, width = gradient.shape
    return gradient.new_empty(*tokens, heads * splits, width)


class SumArguments(NamedTuple):
    """The gradient has ``vectors`` in all, and ``head_vectors`` in a head."""

    gradient: Pointer
    parts: Pointer
    splits: Int32
    vectors: Int32
    head_vectors: Int32

    @staticmethod
    def of(gradient: Tensor, parts: Tensor, splits: int) -> "SumArguments":
        return SumArguments(gradient, parts, splits, gradient.numel() // VECTOR, gradient.shape[-1] // VECTOR)


@program(EXPLICIT_PASSES, by_address=True)
def sum_group_splits(dtype: str, pdl: bool = True) -> Any:
    return prim_func(SumArguments, lambda args: _kernel(args, dtype, pdl))


@macro
def _kernel(args: SumArguments, dtype: str, pdl: bool) -> None:
    """A thread sums one vector."""
    gradient = vectors_at(args.gradient, VECTOR, dtype)
    parts = vectors_at(args.parts, VECTOR, dtype)
    with T.Kernel(ceil_div(args.vectors, _THREADS), threads=_THREADS, name="sum_group_splits") as cta_index:
        values = T.alloc_local((VECTOR,), dtype)
        total = T.alloc_local((VECTOR,), "float32")
        target = pin(cta_index * _THREADS + T.get_thread_binding())
        first = pin(target + T.truncdiv(target, args.head_vectors) * args.head_vectors * (args.splits - 1))
        wait_for_previous(pdl)
        if target < args.vectors:
            for i in T.unroll(VECTOR):
                total[i] = 0
            for split in T.unroll(args.splits, unroll_factor=4):
                source = pin(first + split * args.head_vectors)
                for i in T.vectorized(VECTOR):
                    values[i] = parts[source, i]
                for i in T.unroll(VECTOR):
                    total[i] += upcast(values[i])
            for i in T.unroll(VECTOR):
                values[i] = T.cast(total[i], dtype)
            for i in T.vectorized(VECTOR):
                gradient[target, i] = values[i]
