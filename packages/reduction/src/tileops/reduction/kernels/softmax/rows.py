"""Softmax and its relatives along dense rows: one read and one write, with the row cached on chip between.

Each thread issues ``cp.async`` for all of its vectors at once, into shared memory that only it uses, so the
loads need no registers and no barrier. Four vectors or fewer are cached in registers instead. Short rows
share a CTA, and a long one is spread over a cluster. A row that no cluster holds is taken in segments, and
read twice. The length is not compiled in.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels.call_spec import Cut, SoftmaxCall, SoftmaxFwdInterface
from tileops.reduction.kernels.common.indexing import ThreadRow, grid_size, locate_row, trip_count
from tileops.reduction.kernels.common.partition import LOG_THREADS, THREADS, ceil_log2, row_vector
from tileops.reduction.kernels.softmax.forms import FORMS, SoftmaxForm, SoftmaxVariant
from tileops.tiles import Buffer, Expr, T, ceil_div, cluster, macro, maths, pin
from tileops.tiles.host import row_stride
from tileops.tiles.language import EXPLICIT_PASSES, copy_async, vectors_at, wait_for_previous
from tileops.tiles.reduce import State, Values, cluster_merge, cta_merge

_MAX_REGISTER_VECTORS = 4
_REDUCTION_SHARED_BYTES = 1024
_CTAS_PER_SM_REGISTER_CACHE = 4  # 64 registers a thread.
_CTAS_PER_SM_SHARED_CACHE = 5  # 48 registers a thread.


@dataclass(frozen=True)
class SoftmaxRowsConfig:
    """A cluster of ``ctas`` takes a row, and each thread caches ``cached`` vectors of each input."""

    ctas: int
    cached: int

    @property
    def in_registers(self) -> bool:
        return self.cached <= _MAX_REGISTER_VECTORS


class SoftmaxRowsKernel(Kernel, SoftmaxFwdInterface):
    """The kernel for an innermost axis."""

    tuning_name = "tileops.reduction.kernels.softmax_rows.SoftmaxRowsKernel"
    replayable = True
    by_bucket = True

    def __init__(self, variant: SoftmaxVariant, config: SoftmaxRowsConfig, sm_count: int) -> None:
        self.init_config(config)
        self.kernel = softmax_rows(variant, config)
        self._variant = variant
        self._sm_count = sm_count

    @classmethod
    def refusal(cls, call: SoftmaxCall) -> str | None:
        return None if call.cut.inner == 1 else "takes only an innermost axis"

    @classmethod
    def candidates(cls, call: SoftmaxCall) -> Sequence[SoftmaxRowsConfig]:
        """Return the three smallest that cache a row, or else the largest. Small ones hide more latency."""
        sizes = [(1, 4), (1, 8)]
        if cluster.has_clusters(call.arch):
            sizes += [(2, 8), (4, 8), (8, 10), (8, 16), (8, 20), (8, 32)]
        else:
            sizes += [(1, 12)]
        vector = row_vector(call.dtype, call.cast)
        bytes_per_cached = THREADS * vector * call.dtype.itemsize * FORMS[call.form].inputs
        max_cached = (call.smem_budget - _REDUCTION_SHARED_BYTES) // bytes_per_cached
        possible = [SoftmaxRowsConfig(ctas, cached) for ctas, cached in sizes if cached <= max_cached]
        enough = [c for c in possible if c.ctas * c.cached * THREADS >= call.cut.length // vector]
        return enough[:3] or possible[-1:]

    @classmethod
    def variant_for(cls, call: SoftmaxCall) -> SoftmaxVariant:
        return SoftmaxVariant.of(call, row_vector(call.dtype, call.cast))

    def forward(self, inputs: Sequence[Tensor], cut: Cut) -> Tensor:
        first, second = inputs[0], inputs[-1]
        rows, length, _ = cut
        y = first.new_empty(first.shape, dtype=getattr(torch, self._variant.cast))
        strides = row_stride(first, length), row_stride(second, length)
        self.kernel.on(first)(first, second, y, rows, length, *strides, self._log_group(rows, length))
        return y

    def _log_group(self, rows: int, length: int) -> int:
        """Return the log2 of a CTA's threads that share a row."""
        if self.config.ctas > 1:
            return LOG_THREADS
        vectors = length // self._variant.vector
        to_cache_row = ceil_log2(ceil_div(vectors, self.config.cached))
        # A few rows take more threads each, which finish sooner.
        to_fill_gpu = ceil_log2(min(vectors, 2 * self._sm_count * THREADS // rows))
        return min(max(to_cache_row, to_fill_gpu), LOG_THREADS)


@dataclass(frozen=True)
class _Input:
    vectors: Buffer
    stride: Expr


@program(EXPLICIT_PASSES, by_address=True)
def softmax_rows(variant: SoftmaxVariant, config: SoftmaxRowsConfig) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        first: T.ptr, second: T.ptr, result: T.ptr,
        rows: T.int64, length: T.int64, first_stride: T.int64, second_stride: T.int64, log_group: T.int32,
    ):
        given = ((first, first_stride), (second, second_stride))[: variant.inputs]
        inputs = [_Input(vectors_at(x, variant.vector, variant.dtype), stride) for x, stride in given]
        y = vectors_at(result, variant.vector, variant.cast)
        form = FORMS[variant.form](variant)
        _kernel(form, config, inputs, y, rows, length, log_group if config.ctas == 1 else LOG_THREADS)
    # fmt: on

    return main


@dataclass(frozen=True)
class _RowCache:
    """A thread's vectors of its row, and the registers or shared memory that hold one segment of them.

    Attributes:
        buffer: ``(input, slot, thread, element)``, where the registers have only one thread.
        starts: The index of the thread's first vector in each input.
        count: How many vectors the thread has, which lie ``1 << log_step`` apart.
    """

    config: SoftmaxRowsConfig
    buffer: Buffer
    inputs: list[_Input]
    starts: list[Expr]
    count: Expr
    log_step: Expr


@macro
def _kernel(
    form: SoftmaxForm,
    config: SoftmaxRowsConfig,
    inputs: list[_Input],
    y: Buffer,
    rows: Expr,
    length: Expr,
    log_group: Expr,
) -> None:
    variant = form.variant
    ctas = config.ctas
    with T.Kernel(
        grid_size(rows, THREADS >> log_group) * ctas,
        threads=THREADS,
        cluster_dims=ctas if ctas > 1 else None,
        prelude=maths.PRELUDE + (cluster.PRELUDE if ctas > 1 else ""),
        name=variant.form,
    ) as block:
        # Prologue: find this thread's vectors, and start to load their first segment.
        if config.in_registers:
            T.annotate_min_blocks_per_sm(_CTAS_PER_SM_REGISTER_CACHE)
        else:
            T.annotate_min_blocks_per_sm(_CTAS_PER_SM_SHARED_CACHE)
        if ctas > 1:
            T.cluster_arrive_relaxed()  # For `cluster_merge`, which waits until every CTA has started.
        buffer = _alloc_cache(variant, config)
        row = locate_row(block // ctas, rows, length, length, log_group, variant.vector)
        thread_in_row = pin(block % ctas * THREADS + row.lane)
        log_step = log_group + ceil_log2(ctas)
        own_vectors = pin(T.cast(trip_count(row.vectors, thread_in_row, log_step), "int32"))
        starts = [pin(row.first_vector(x.stride) + thread_in_row) for x in inputs]
        cache = _RowCache(config, buffer, inputs, starts, own_vectors, log_step)
        segments = 1 if config.in_registers else pin(T.ceildiv(own_vectors, config.cached))
        own_peeled = trip_count(row.peeled, thread_in_row, log_step)
        wait_for_previous(variant.pdl)
        _load_segment(cache, 0)

        # First pass: the reduction. The peeled elements come first, while the loads are in flight.
        state = form.reducer.alloc()
        for iteration in T.serial(own_peeled):
            column = row.peeled_column(thread_in_row + (iteration << log_step))
            form.reducer.accumulate(state, [form.term(_load_peeled(form, row, inputs, column))])
        for segment in T.serial(segments):
            if segment > 0:
                _load_segment(cache, segment * config.cached)
            _for_each_slot(cache, segment * config.cached, partial(_accumulate, form, state, cache))
        if ctas > 1:
            cluster_merge(state, THREADS, ctas, block % ctas)
        else:
            cta_merge(state, THREADS, log_group)

        # Second pass: the results. It goes backwards, since the last segment is still cached.
        if row.valid:
            statistics = form.statistics(state.get())
            y_start = pin(row.first_vector(length) + thread_in_row)
            for iteration in T.serial(segments):
                first = pin((segments - 1 - iteration) * config.cached)
                if iteration > 0:
                    _load_segment(cache, first)
                _for_each_slot(cache, first, partial(_store, form, statistics, cache, y, y_start, first))
            for iteration in T.serial(own_peeled):
                column = row.peeled_column(thread_in_row + (iteration << log_step))
                values = _load_peeled(form, row, inputs, column)
                index = row.element(length, column)
                y[index[0], index[1]] = T.cast(form.result(values, statistics), variant.cast)


def _alloc_cache(variant: SoftmaxVariant, config: SoftmaxRowsConfig) -> Buffer:
    if config.in_registers:
        return T.alloc_local((variant.inputs, config.cached, 1, variant.vector), variant.dtype)
    return T.alloc_shared((variant.inputs, config.cached, THREADS, variant.vector), variant.dtype)


def _load_peeled(form: SoftmaxForm, row: ThreadRow, inputs: list[_Input], column: Expr) -> Values:
    return form.converted([x.vectors[row.element(x.stride, column)] for x in inputs])


@macro
def _load_segment(cache: _RowCache, first: Expr) -> None:
    """Fill the cache with this thread's vectors from number ``first`` on."""
    vector = int(cache.buffer.shape[3])
    inputs = tuple(range(len(cache.inputs)))
    if not cache.config.in_registers:
        for slot in T.serial(T.min(cache.count - first, cache.config.cached)):
            for i in inputs:
                index = pin(cache.starts[i] + (T.cast(first + slot, "int64") << cache.log_step))
                target = i, slot, T.get_thread_binding(), 0
                copy_async(cache.buffer, target, cache.inputs[i].vectors, (index, 0), vector)
        T.ptx_commit_group()
    elif cache.count > 0:
        # A slot past the end repeats the last vector, so that no load has a condition.
        for slot in T.unroll(cache.config.cached):
            for i in inputs:
                index = pin(cache.starts[i] + (T.min(slot, cache.count - 1) << cache.log_step))
                for v in T.vectorized(vector):
                    cache.buffer[i, slot, 0, v] = cache.inputs[i].vectors[index, v]


@macro
def _for_each_slot(cache: _RowCache, first: Expr, body: Callable[[Expr], None]) -> None:
    """Call ``body`` for each slot that `_load_segment` has filled."""
    remaining = cache.count - first
    if cache.config.in_registers:
        for slot in T.unroll(cache.config.cached):
            if slot < remaining:
                body(slot)
    else:
        T.ptx_wait_group(0)  # Wait for this thread's own copies. It reads no other's.
        for slot in T.serial(T.min(remaining, cache.config.cached)):
            body(slot)


@macro
def _read_slot(form: SoftmaxForm, cache: _RowCache, slot: Expr) -> list[Values]:
    """Return, for each element of a cached vector, its value in each input."""
    vector = form.variant.vector
    inputs = tuple(range(len(cache.inputs)))
    owner = 0 if cache.config.in_registers else T.get_thread_binding()
    loaded = T.alloc_local((len(inputs), vector), cache.buffer.dtype)
    for i in inputs:
        for v in T.vectorized(vector):
            loaded[i, v] = cache.buffer[i, slot, owner, v]
    return [form.converted([loaded[i, v] for i in inputs]) for v in range(vector)]


def _accumulate(form: SoftmaxForm, state: State, cache: _RowCache, slot: Expr) -> None:
    form.reducer.accumulate(state, [form.term(values) for values in _read_slot(form, cache, slot)])


@macro
def _store(
    form: SoftmaxForm, statistics: Values, cache: _RowCache, y: Buffer, y_start: Expr, first: Expr, slot: Expr
) -> None:
    vector = form.variant.vector
    offset = pin(T.cast(first + slot, "int64") << cache.log_step)
    elements = _read_slot(form, cache, slot)
    results = T.alloc_local((vector,), y.dtype)
    for v in tuple(range(vector)):
        results[v] = T.cast(form.result(elements[v], statistics), y.dtype)
    for v in T.vectorized(vector):
        y[y_start + offset, v] = results[v]
