"""How the host divides the rows or columns of a `Cut` among threads and CTAs. No size is compiled in."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from tileops.reduction.kernels.call_spec import Cut
from tileops.tiles import ceil_div
from tileops.tiles.host import VECTOR_BYTES
from tileops.tiles.reduce import WARP_SIZE

THREADS = 256
"""The threads of a CTA, in every kernel of the family."""
LOG_THREADS = THREADS.bit_length() - 1
THREADS_PER_SM = 2048
MAX_SPLIT_SIZE = 2**30
"""A CTA counts within its split in 32 bits."""
_MAX_UNSPLIT_ITERATIONS = 4  # So few take less time than the launch that merges the splits.


class Partition(NamedTuple):
    """The launch arguments that divide the work.

    Attributes:
        log_group: The log2 of the threads that read neighbouring vectors. Such a thread group takes one row,
            or lies across a tile of columns.
        splits: Into how many pieces the axis is split, each with CTAs of its own.
        split_size: The length of a piece: in vectors along a row, and in rows down a column.
    """

    log_group: int
    splits: int
    split_size: int


@dataclass(frozen=True)
class PartitionConfig:
    """How much parallelism a kernel asks for.

    Attributes:
        unroll: Vector loads that a thread has in flight.
        waves: How many times over a launch should have the threads to fill the GPU.
        min_group: The fewest threads that read neighbouring vectors, where there are that many.
        min_splits: The fewest splits of a row that are worth the launch that merges them.
    """

    unroll: int = 4
    waves: int = 1
    min_group: int = WARP_SIZE
    min_splits: int = 2


def whole_rows(unroll: int = 4) -> PartitionConfig:
    """Return the config for batch invariance: it makes no effort to fill the GPU, so no row count enters."""
    return PartitionConfig(unroll, waves=0, min_group=THREADS)


def ceil_log2(count: int) -> int:
    return max(count - 1, 0).bit_length()


def row_vector(*dtypes: torch.dtype) -> int:
    """Return how many elements of a row a thread loads or stores at once."""
    return VECTOR_BYTES // max(dtype.itemsize for dtype in dtypes)


def column_vector(inner: int, *dtypes: torch.dtype) -> int:
    """Return how many columns a thread takes. Each needs an accumulator, so they are at most 8."""
    vector = min(row_vector(*dtypes), 8)
    return 1 if inner % vector else vector


def partition_rows(rows: int, vectors: int, config: PartitionConfig, sm_count: int) -> Partition:
    """Give each row a thread group. Small groups have less to merge, so they grow only to fill the GPU."""
    target_threads = config.waves * sm_count * THREADS_PER_SM
    log_smallest = ceil_log2(min(config.min_group, ceil_div(vectors, config.unroll)))
    log_largest = ceil_log2(min(vectors, THREADS))
    log_group = max(log_smallest, min(log_largest, ceil_log2(target_threads // rows)))
    splits = target_threads // (rows << log_group)
    if splits < config.min_splits:
        splits = 1
    return _split(log_group, vectors, config.unroll << log_group, splits, sm_count)


def partition_columns(cut: Cut, vector: int, config: PartitionConfig, sm_count: int) -> Partition:
    """Lay a thread group across neighbouring columns. The CTA's groups take interleaved rows."""
    target_threads = sm_count * THREADS_PER_SM * config.waves // 2
    inner = cut.inner // vector
    columns = cut.outer * inner
    log_smallest = ceil_log2(min(inner, config.min_group))
    log_groups = max(ceil_log2(config.min_group) - log_smallest, ceil_log2(target_threads // columns))
    log_groups = min(log_groups, ceil_log2(ceil_div(cut.length, config.unroll)), LOG_THREADS - log_smallest)
    log_group = LOG_THREADS - log_groups
    threads = ceil_div(columns, 1 << log_group) * THREADS
    return _split(log_group, cut.length, config.unroll << log_groups, target_threads // threads, sm_count)


def _split(log_group: int, length: int, per_iteration: int, splits: int, sm_count: int) -> Partition:
    """Divide an axis into at most ``splits`` pieces of whole iterations, or more if a piece is too long."""
    iterations = max(ceil_div(length, per_iteration), 1)
    if iterations > _MAX_UNSPLIT_ITERATIONS:
        max_splits = sm_count * THREADS_PER_SM // THREADS  # So that one CTA merges them in a few iterations.
        splits = max(1, min(splits, iterations, max_splits))
    else:
        splits = 1
    split_size = min(ceil_div(iterations, splits) * per_iteration, MAX_SPLIT_SIZE)
    return Partition(log_group, max(ceil_div(length, split_size), 1), split_size)
