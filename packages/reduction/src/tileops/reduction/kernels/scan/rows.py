"""A single-pass scan along dense rows: one read and one write.

A thread scans its vectors in registers, a warp scans their totals by shuffles, and the warps exchange theirs
through shared memory. With many rows, a thread group loops over the tiles of one. With few, each CTA takes
one tile, and finds its prefix by decoupled `look_back`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels.call_spec import Cut, ScanCall, ScanFwdInterface
from tileops.reduction.kernels.common.indexing import grid_size
from tileops.reduction.kernels.common.partition import LOG_THREADS, THREADS, ceil_log2, row_vector
from tileops.reduction.kernels.scan.look_back import DESCRIPTOR_WORDS, PRELUDE, clear_descriptors, look_back
from tileops.reduction.kernels.scan.variant import ScanVariant
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, maths, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.reduce import LOG_WARP_SIZE, WARP_SIZE, warp_scan_array

_MAX_ITERATIONS_WITHOUT_LOOK_BACK = 2  # So few take less time than the launch that clears the descriptors.


@dataclass(frozen=True)
class ScanRowsConfig:
    """A thread holds ``unroll`` vectors. Long rows use look-back, unless there are ``rows_per_sm``."""

    unroll: int
    rows_per_sm: int


class ScanRowsKernel(Kernel, ScanFwdInterface):
    """The kernel for an innermost axis."""

    tuning_name = "tileops.reduction.kernels.scan_rows.ScanRowsKernel"
    replayable = True
    by_bucket = True

    def __init__(self, variant: ScanVariant, config: ScanRowsConfig, sm_count: int) -> None:
        self.init_config(config)
        self.kernel = scan_rows(variant, config.unroll)
        self._clear = clear_descriptors(variant.pdl)
        self._variant = variant
        self._sm_count = sm_count

    @classmethod
    def refusal(cls, call: ScanCall) -> str | None:
        return None if call.cut.inner == 1 else "takes only an innermost axis"

    @classmethod
    def candidates(cls, call: ScanCall) -> Sequence[ScanRowsConfig]:
        unrolls = (4, 8) if row_vector(call.dtype, call.cast) > 4 else (8, 4)
        return [ScanRowsConfig(unroll, rows_per_sm) for unroll in unrolls for rows_per_sm in (32, 4)]

    @classmethod
    def variant_for(cls, call: ScanCall) -> ScanVariant:
        return ScanVariant.of(call, row_vector(call.dtype, call.cast))

    def forward(self, x: Tensor, cut: Cut) -> Tensor:
        y = x.new_empty(x.shape, dtype=getattr(torch, self._variant.cast))
        vectors = ceil_div(cut.length, self._variant.vector)
        if cut.length % self._variant.vector and cut.outer > 1:
            vectors += 1  # A row that starts inside a vector may touch one more.
        log_group = min(ceil_log2(ceil_div(vectors, self.config.unroll)), LOG_THREADS)
        tiles = ceil_div(vectors, self.config.unroll << log_group)
        if tiles > _MAX_ITERATIONS_WITHOUT_LOOK_BACK and cut.outer < self.config.rows_per_sm * self._sm_count:
            descriptors = x.new_empty(DESCRIPTOR_WORDS * (cut.outer * tiles + 1), dtype=torch.int64)
            self._clear.on(x)(descriptors, descriptors.numel())
            self.kernel.on(x)(x, y, descriptors, cut.outer, cut.length, log_group, 1, tiles)
        else:
            self.kernel.on(x)(x, y, None, cut.outer, cut.length, log_group, tiles, 1)
        return y


@program(EXPLICIT_PASSES, by_address=True)
def scan_rows(variant: ScanVariant, unroll: int) -> Any:
    """A row's tiles are the ``iterations`` of one thread group, or ``ctas_per_row``. The other is 1."""

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        x: T.ptr, y: T.ptr, descriptors: T.ptr,
        rows: T.int64, length: T.int64, log_group: T.int32, iterations: T.int32, ctas_per_row: T.int32,
    ):
        _kernel(
            variant,
            unroll,
            vectors_at(x, variant.vector, variant.dtype),
            vectors_at(y, variant.vector, variant.cast),
            vectors_at(descriptors, DESCRIPTOR_WORDS, "uint64"),
            rows, length, log_group, iterations, ctas_per_row,
        )
    # fmt: on

    return main


def _ctas_per_sm(variant: ScanVariant, unroll: int) -> int:
    """Four CTAs leave a thread 64 registers. Many or wide values need the 128 that two leave."""
    return 4 if unroll * variant.vector <= 32 and variant.accumulator_dtype != "int64" else 2


@macro
def _kernel(
    variant: ScanVariant,
    unroll: int,
    x: Buffer,
    y: Buffer,
    descriptors: Buffer,
    rows: Expr,
    length: Expr,
    log_group: Expr,
    iterations: Expr,
    ctas_per_row: Expr,
) -> None:
    op = variant.op
    vector = variant.vector
    steps = tuple(range(unroll))
    grid = grid_size(rows, THREADS >> log_group) * ctas_per_row
    with T.Kernel(grid, threads=THREADS, prelude=PRELUDE, name="scan_rows") as block:
        T.annotate_min_blocks_per_sm(_ctas_per_sm(variant, unroll))
        thread = T.get_thread_binding()
        identity = op.identity()[0]
        loaded = T.alloc_local((unroll, vector), x.dtype)
        results = T.alloc_local((vector,), y.dtype)
        scanned = T.alloc_local((unroll, vector), op.dtype)  # The inclusive scan within each vector.
        vector_prefix = T.alloc_local((unroll,), op.dtype)  # What precedes each vector in its warp.
        warp_prefix = T.alloc_local((1,), op.dtype)  # What precedes the warp in its tile.
        tile_prefix = T.alloc_local((1,), op.dtype)  # What precedes the tile in its row.
        total = T.alloc_local((1,), op.dtype)
        # Double-buffered, so that one barrier an iteration is enough.
        warp_totals = T.alloc_shared((2, THREADS // WARP_SIZE), op.dtype, scope="shared")

        # Prologue: find the row's bounds, in elements of the whole tensor. A row past the last is empty.
        row_block = pin(T.truncdiv(block, ctas_per_row))
        tile = pin(block - row_block * ctas_per_row)
        row = pin(T.cast(row_block, "int64") * (THREADS >> log_group) + (thread >> log_group))
        begin = pin(T.min(row, rows - 1) * length)
        end = pin(T.Select(row < rows, begin + length, begin))
        # The vectors of a warp, or of a smaller thread group, are one contiguous part of the row.
        log_lanes = pin(T.min(log_group, LOG_WARP_SIZE))
        lane = pin(thread & ((1 << log_lanes) - 1))
        warp = pin((thread & ((1 << log_group) - 1)) >> log_lanes)
        tile_prefix[0] = identity
        wait_for_previous(variant.pdl)

        for iteration in T.serial(iterations):
            # Load the tile, and scan each vector.
            first = (begin >> ceil_log2(vector)) + (T.cast(tile + iteration, "int64") * unroll << log_group)
            indices = [pin(first + (((warp * unroll + step) << log_lanes) + lane)) for step in steps]
            all_inside = pin(T.And(indices[0] * vector >= begin, (indices[-1] + 1) * vector <= end))
            _load(x, loaded, indices, begin, end, all_inside, op.initial)
            total[0] = identity
            for step in steps:
                for v in tuple(range(vector)):
                    value = maths.rounded(loaded[step, v], variant.cast)
                    scanned[step, v] = op.combine(scanned[step, v - 1], value) if v else value
                vector_prefix[step] = scanned[step, vector - 1]

            # Scan the vectors' totals across the warp, make that exclusive, and chain the steps.
            warp_scan_array(vector_prefix, op.combine, lane, log_lanes)
            for step in steps:
                last_lane = (thread % WARP_SIZE) | ((1 << log_lanes) - 1)
                step_total = pin(T.shfl_sync(vector_prefix[step], last_lane))
                exclusive = pin(T.shfl_up(vector_prefix[step], 1))
                vector_prefix[step] = T.Select(lane > 0, op.combine(total[0], exclusive), total[0])
                total[0] = op.combine(total[0], step_total)

            # Scan the warps' totals across the thread group.
            warp_prefix[0] = identity
            if log_group > LOG_WARP_SIZE:
                if lane == 0:
                    warp_totals[iteration & 1, thread // WARP_SIZE] = total[0]
                T.sync_threads()  # Wait for every warp's total.
                total[0] = identity
                first_warp = thread // WARP_SIZE - warp
                for other in T.serial(1 << (log_group - LOG_WARP_SIZE)):
                    if other == warp:
                        warp_prefix[0] = total[0]
                    total[0] = op.combine(total[0], warp_totals[iteration & 1, first_warp + other])
            if ctas_per_row > 1:
                look_back(op, descriptors, block, tile, ctas_per_row, total[0], tile_prefix)

            # Apply the prefixes, and store.
            if indices[0] * vector < end:
                for step in steps:
                    prefix = pin(op.combine(op.combine(tile_prefix[0], warp_prefix[0]), vector_prefix[step]))
                    for v in tuple(range(vector)):
                        results[v] = maths.convert(op.combine(prefix, scanned[step, v]), variant.cast)
                    _store(y, results, indices[step], begin, end, all_inside)
            tile_prefix[0] = op.combine(tile_prefix[0], total[0])


@macro
def _load(
    x: Buffer, loaded: Buffer, indices: list[Expr], begin: Expr, end: Expr, all_inside: Expr, identity: Expr
) -> None:
    """Load the vectors at ``indices``, with the identity for each element outside the row."""
    vector = int(loaded.shape[1])
    steps = tuple(range(len(indices)))
    if all_inside:  # With no branch between them, the loads are in flight together.
        for step in steps:
            for v in T.vectorized(vector):
                loaded[step, v] = x[indices[step], v]
    else:
        for step in steps:
            if indices[step] * vector >= begin and (indices[step] + 1) * vector <= end:
                for v in T.vectorized(vector):
                    loaded[step, v] = x[indices[step], v]
            else:
                for v in T.unroll(vector):
                    loaded[step, v] = identity
                    if indices[step] * vector + v >= begin and indices[step] * vector + v < end:
                        loaded[step, v] = x[indices[step], v]


@macro
def _store(y: Buffer, results: Buffer, index: Expr, begin: Expr, end: Expr, all_inside: Expr) -> None:
    """Store the elements of the vector at ``index`` that lie inside the row."""
    vector = int(results.shape[0])
    if all_inside or (index * vector >= begin and (index + 1) * vector <= end):
        for v in T.vectorized(vector):
            y[index, v] = results[v]
    elif index * vector < end:
        for v in T.unroll(vector):
            if index * vector + v >= begin and index * vector + v < end:
                y[index, v] = results[v]
