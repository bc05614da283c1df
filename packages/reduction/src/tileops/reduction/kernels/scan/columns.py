"""A scan down columns, with no transpose: a CTA takes a tile of neighbouring columns from top to bottom.

The tiles are as narrow as it takes to give each SM one. In an iteration, each thread scans a few rows of its
vector while it prefetches the next, and the threads of a column scan their totals in shared memory. If the
tiles are still too few, the columns are split, and it becomes reduce-then-scan, which reads the input twice.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels.call_spec import Cut, ScanCall, ScanFwdInterface
from tileops.reduction.kernels.common.indexing import grid_size, locate_column
from tileops.reduction.kernels.common.partition import (
    LOG_THREADS,
    MAX_SPLIT_SIZE,
    THREADS,
    Partition,
    PartitionConfig,
    ceil_log2,
    column_vector,
)
from tileops.reduction.kernels.reduce.columns import reduce_columns
from tileops.reduction.kernels.reduce.parameters import ReduceVariant
from tileops.reduction.kernels.scan.variant import ScanVariant
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, maths, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous

_MAX_UNSPLIT_ITERATIONS = 8  # So few take less time than two more launches.
_REDUCE_UNROLL = 4


class ScanColumnsKernel(Kernel, ScanFwdInterface):
    """The kernel for an outer or a middle axis."""

    tuning_name = "tileops.reduction.kernels.scan_columns.ScanColumnsKernel"
    replayable = True
    by_bucket = True

    def __init__(self, variant: ScanVariant, config: PartitionConfig, sm_count: int) -> None:
        self.init_config(config)
        self.kernel = scan_columns(variant, config.unroll)
        self._variant = variant
        self._sm_count = sm_count
        reducer, dtype, cast, vector, pdl = variant
        accumulator = variant.accumulator_dtype
        self._reduce_splits = reduce_columns(
            ReduceVariant(reducer, dtype, cast, (accumulator,), vector, pdl), _REDUCE_UNROLL
        )
        self._scan_splits = scan_columns(
            ScanVariant(reducer, accumulator, accumulator, 1, pdl), config.unroll
        )

    @classmethod
    def refusal(cls, call: ScanCall) -> str | None:
        return "takes no innermost axis" if call.cut.inner == 1 else None

    @classmethod
    def candidates(cls, call: ScanCall) -> Sequence[PartitionConfig]:
        return [PartitionConfig(unroll, 8, min_group) for unroll in (8, 4) for min_group in (8, 4, 32)]

    @classmethod
    def variant_for(cls, call: ScanCall) -> ScanVariant:
        return ScanVariant.of(call, column_vector(call.cut.inner, call.dtype, call.cast))

    def forward(self, x: Tensor, cut: Cut) -> Tensor:
        y = x.new_empty(x.shape, dtype=getattr(torch, self._variant.cast))
        vectors = Cut(cut.outer, cut.length, cut.inner // self._variant.vector)
        partition = self._partition(vectors, self._variant.vector)
        prefixes = None
        if partition.splits > 1:
            splits = Cut(cut.outer, partition.splits, cut.inner)
            accumulator = getattr(torch, self._variant.accumulator_dtype)
            totals = x.new_empty(splits, dtype=accumulator)
            prefixes = x.new_empty(splits, dtype=accumulator)
            stride = vectors.length * vectors.inner
            self._reduce_splits.on(x)(x, totals, None, None, None, *vectors, stride, *partition, 1, 0, 0.0)
            unsplit = Partition(self._partition(splits, 1).log_group, 1, splits.length)
            self._scan_splits.on(x)(totals, prefixes, None, *splits, *unsplit)
        self.kernel.on(x)(x, y, prefixes, *vectors, *partition)
        return y

    def _partition(self, vectors: Cut, vector: int) -> Partition:
        """Divide a tensor whose ``inner`` axis is counted in vectors."""
        config = self.config
        columns = vectors.outer * vectors.inner
        preferred_width = config.min_group if vector > 1 else 4 * config.min_group
        sector_width = 2 if vector > 1 else 16  # A narrower tile would waste part of each sector.
        width_to_fill_sms = columns * 10 // (9 * self._sm_count)
        width_for_waves = columns // (config.waves * self._sm_count)
        width = max(width_for_waves, min(preferred_width, width_to_fill_sms), sector_width)
        log_group = min(width.bit_length() - 1, ceil_log2(vectors.inner), LOG_THREADS)
        # Short columns have rows for only a few thread groups.
        log_group = max(log_group, LOG_THREADS - ceil_log2(ceil_div(vectors.length, config.unroll)))

        rows_per_iteration = (config.unroll * THREADS) >> log_group
        tiles = ceil_div(columns, 1 << log_group)
        iterations = ceil_div(vectors.length, rows_per_iteration)
        splits = 1
        if 3 * tiles < self._sm_count and iterations > _MAX_UNSPLIT_ITERATIONS:
            splits = min(iterations, 4 * self._sm_count // tiles)
        split_size = min(ceil_div(iterations, splits) * rows_per_iteration, MAX_SPLIT_SIZE)
        return Partition(log_group, ceil_div(vectors.length, split_size), split_size)


@program(EXPLICIT_PASSES, by_address=True)
def scan_columns(variant: ScanVariant, unroll: int) -> Any:
    """With several ``splits``, ``prefixes`` has the inclusive scan of their totals."""

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        x: T.ptr, y: T.ptr, prefixes: T.ptr,
        outer: T.int64, length: T.int64, inner: T.int64,
        log_group: T.int32, splits: T.int32, split_size: T.int32,
    ):
        _kernel(
            variant,
            unroll,
            vectors_at(x, variant.vector, variant.dtype),
            vectors_at(y, variant.vector, variant.cast),
            vectors_at(prefixes, variant.vector, variant.accumulator_dtype),
            outer, length, inner, log_group, splits, split_size,
        )
    # fmt: on

    return main


@macro
def _kernel(
    variant: ScanVariant,
    unroll: int,
    x: Buffer,
    y: Buffer,
    prefixes: Buffer,
    outer: Expr,
    length: Expr,
    inner: Expr,
    log_group: Expr,
    splits: Expr,
    split_size: Expr,
) -> None:
    op = variant.op
    vector = variant.vector
    steps = tuple(range(unroll))
    columns = tuple(range(vector))
    grid = grid_size(outer * inner, 1 << log_group), splits
    with T.Kernel(*grid, threads=THREADS, name="scan_columns") as (block, split):
        thread = T.get_thread_binding()
        prefetched = T.alloc_local((unroll, vector), x.dtype)
        results = T.alloc_local((vector,), y.dtype)
        scanned = T.alloc_local((unroll, vector), op.dtype)  # The inclusive scan of this thread's rows.
        carry = T.alloc_local((vector,), op.dtype)  # What precedes this iteration's rows.
        prefix = T.alloc_local((vector,), op.dtype)  # What precedes this thread's rows.
        total = T.alloc_local((vector,), op.dtype)
        # Double-buffered, so that one barrier a level is enough.
        totals = T.alloc_shared((2, vector, THREADS), op.dtype, scope="shared")

        # Prologue: prefetch the first rows, and start from the total of the splits above.
        column = locate_column(block, outer, inner, log_group)
        split_start = T.cast(split, "int64") * split_size
        rows = pin(T.cast(T.min(length - split_start, split_size), "int32"))
        start = pin((column.outer * length + split_start) * inner + column.inner)
        rows_per_iteration = pin(column.groups * unroll)
        levels = pin(LOG_THREADS - log_group)
        wait_for_previous(variant.pdl)
        _load(x, prefetched, start, inner, column.group * unroll, rows)
        for v in columns:
            carry[v] = op.identity()[0]
            if split > 0:
                carry[v] = prefixes[(column.outer * splits + split - 1) * inner + column.inner, v]

        for iteration in T.serial(T.ceildiv(rows, rows_per_iteration)):
            # Scan this thread's rows, and prefetch its next. Rows past the end come after all that is stored.
            first_row = pin(iteration * rows_per_iteration + column.group * unroll)
            for step in steps:
                for v in columns:
                    value = maths.rounded(prefetched[step, v], variant.cast)
                    scanned[step, v] = op.combine(scanned[step - 1, v], value) if step else value
            if first_row + rows_per_iteration < rows:
                _load(x, prefetched, start, inner, first_row + rows_per_iteration, rows)

            # A Hillis-Steele scan of the thread groups' totals. The extra level only publishes its result.
            for v in columns:
                total[v] = scanned[unroll - 1, v]
            for level in T.serial(levels + 1):
                stage = pin((iteration * (levels + 1) + level) & 1)
                for v in columns:
                    totals[stage, v, thread] = total[v]
                T.sync_threads()  # Wait for the thread groups above.
                if column.group >> level > 0:
                    for v in columns:
                        total[v] = op.combine(totals[stage, v, thread - (1 << (log_group + level))], total[v])
            last_stage = pin((iteration * (levels + 1) + levels) & 1)
            in_group_above = thread - (1 << log_group)
            in_last_group = thread | (THREADS - (1 << log_group))
            for v in columns:
                prefix[v] = carry[v]
                if column.group > 0:
                    prefix[v] = op.combine(carry[v], totals[last_stage, v, in_group_above])
                carry[v] = op.combine(carry[v], totals[last_stage, v, in_last_group])

            # Apply the prefix, and store.
            for step in steps:
                if column.valid and first_row + step < rows:
                    for v in columns:
                        results[v] = maths.convert(op.combine(prefix[v], scanned[step, v]), variant.cast)
                    index = pin(start + inner * (first_row + step))
                    for v in T.vectorized(vector):
                        y[index, v] = results[v]


@macro
def _load(x: Buffer, loaded: Buffer, start: Expr, inner: Expr, first_row: Expr, rows: Expr) -> None:
    """Load consecutive rows. One past the end repeats the last, so that no load has a condition."""
    for step in tuple(range(int(loaded.shape[0]))):
        index = pin(start + inner * T.min(first_row + step, rows - 1))
        for v in T.vectorized(int(loaded.shape[1])):
            loaded[step, v] = x[index, v]
