"""Softmax and its relatives down columns: a CTA reads them for the reduction, and again for the results.

The threads are laid out as in `reduce_columns`. The second pass reads from L1 and L2 as far as they reach.
Short columns stay in registers, and are read once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels.call_spec import Cut, SoftmaxCall, SoftmaxFwdInterface
from tileops.reduction.kernels.common.indexing import (
    Strided,
    grid_size,
    locate_column,
    trip_count,
    unrolled_loop,
)
from tileops.reduction.kernels.common.partition import (
    LOG_THREADS,
    THREADS,
    PartitionConfig,
    ceil_log2,
    column_vector,
    partition_columns,
)
from tileops.reduction.kernels.softmax.forms import FORMS, SoftmaxForm, SoftmaxVariant
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, maths, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.reduce import State, Values, cta_merge_strided

_MAX_REGISTER_ROWS = 128  # With more, a thread group would read less than a cache line of each row.

_Rows = list[list[Values]]
"""For each loaded row and each of a thread's columns, its element of each input."""


@dataclass(frozen=True)
class SoftmaxColumnsConfig:
    """How threads divide the columns.

    Attributes:
        in_registers: Whether a column has enough threads that each takes at most ``partition.unroll`` rows.
        max_vector: The most columns that a thread takes.
    """

    partition: PartitionConfig
    in_registers: bool = False
    max_vector: int = 8


class SoftmaxColumnsKernel(Kernel, SoftmaxFwdInterface):
    """The kernel for an outer or a middle axis."""

    tuning_name = "tileops.reduction.kernels.softmax_columns.SoftmaxColumnsKernel"
    replayable = True
    by_bucket = True

    def __init__(self, variant: SoftmaxVariant, config: SoftmaxColumnsConfig, sm_count: int) -> None:
        self.init_config(config)
        self._variant = variant._replace(vector=min(variant.vector, config.max_vector))
        self._sm_count = sm_count
        self.kernel = softmax_columns(self._variant, config.partition.unroll, config.in_registers)

    @classmethod
    def refusal(cls, call: SoftmaxCall) -> str | None:
        return "takes no innermost axis" if call.cut.inner == 1 else None

    @classmethod
    def candidates(cls, call: SoftmaxCall) -> Sequence[SoftmaxColumnsConfig]:
        unroll = 8 if column_vector(call.cut.inner, call.dtype, call.cast) == 1 else 4
        two_reads = [
            SoftmaxColumnsConfig(PartitionConfig(unroll, waves, min_group))
            for waves in (8, 4)
            for min_group in (8, 4, 32)
        ]
        if FORMS[call.form].inputs == 1:
            one_read = SoftmaxColumnsConfig(PartitionConfig(unroll=8), in_registers=True, max_vector=4)
        else:
            one_read = SoftmaxColumnsConfig(PartitionConfig(unroll=4), in_registers=True)
        if one_read.partition.unroll < call.cut.length <= _MAX_REGISTER_ROWS:
            return [one_read, *two_reads]
        return two_reads

    @classmethod
    def variant_for(cls, call: SoftmaxCall) -> SoftmaxVariant:
        return SoftmaxVariant.of(call, column_vector(call.cut.inner, call.dtype, call.cast))

    def forward(self, inputs: Sequence[Tensor], cut: Cut) -> Tensor:
        x = inputs[0]
        vector = self._variant.vector
        y = x.new_empty(x.shape, dtype=getattr(torch, self._variant.cast))
        if self.config.in_registers:
            log_group = LOG_THREADS - ceil_log2(ceil_div(cut.length, self.config.partition.unroll))
        else:
            log_group = partition_columns(cut, vector, self.config.partition, self._sm_count).log_group
        self.kernel.on(x)(*(*inputs, None)[:2], y, cut.outer, cut.length, cut.inner // vector, log_group)
        return y


@program(EXPLICIT_PASSES, by_address=True)
def softmax_columns(variant: SoftmaxVariant, unroll: int, in_registers: bool) -> Any:
    form = FORMS[variant.form](variant)
    name = f"{variant.form}_columns"
    ctas_per_sm = 4 if in_registers and variant.inputs == 1 else 3  # 64 or 80 registers a thread.

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        first: T.ptr, second: T.ptr, result: T.ptr,
        outer: T.int64, length: T.int64, inner: T.int64, log_group: T.int32,
    ):
        inputs = [vectors_at(x, variant.vector, variant.dtype) for x in (first, second)[: variant.inputs]]
        y = vectors_at(result, variant.vector, variant.cast)
        grid = grid_size(outer * inner, 1 << log_group)
        with T.Kernel(grid, threads=THREADS, prelude=maths.PRELUDE, name=name) as block:
            # Prologue: find this thread's rows of its columns.
            column = locate_column(block, outer, inner, log_group)
            state = form.reducer.alloc(variant.vector)
            own_rows = trip_count(length, column.group, LOG_THREADS - log_group)
            first_vector = pin((column.outer * length + column.group) * inner + column.inner)
            vectors = Strided(first_vector, pin(inner * column.groups))
            T.annotate_min_blocks_per_sm(ctas_per_sm)
            wait_for_previous(variant.pdl)

            # First pass: the reduction.
            if in_registers:
                # A row past the end repeats the last, so that no load has a condition.
                indices = [pin(vectors.at(T.min(step, own_rows - 1))) for step in range(unroll)]
                rows = _load(form, inputs, indices)
                _accumulate(form, state, rows, own_rows)
            else:
                unrolled_loop(own_rows, unroll, partial(_load_and_accumulate, form, state, inputs, vectors))
            cta_merge_strided(state, THREADS, log_group, broadcast=True)

            # Second pass: the results.
            if column.valid:
                statistics = [form.statistics(state.get(v)) for v in state.columns]
                if in_registers:
                    _store(form, statistics, rows, y, indices)
                else:
                    # The rows that were read last are the likeliest to be cached.
                    backwards = Strided(vectors.at(own_rows - 1), -vectors.step)
                    body = partial(_load_and_store, form, statistics, inputs, y, backwards)
                    unrolled_loop(own_rows, unroll, body)
    # fmt: on

    return main


@macro
def _load(form: SoftmaxForm, inputs: list[Buffer], indices: list[Expr]) -> _Rows:
    vector = form.variant.vector
    steps = tuple(range(len(indices)))
    loaded = T.alloc_local((len(inputs), len(indices), vector), form.variant.dtype)
    for step in steps:
        for i in tuple(range(len(inputs))):
            for v in T.vectorized(vector):
                loaded[i, step, v] = inputs[i][indices[step], v]
    return [[[loaded[i, step, v] for i in range(len(inputs))] for v in range(vector)] for step in steps]


def _accumulate(form: SoftmaxForm, state: State, rows: _Rows, count: Expr = None) -> None:
    """Accumulate the loaded rows, or only the first ``count`` of them."""
    for column in state.columns:
        terms = [form.term(form.converted(row[column])) for row in rows]
        if count is not None:
            identity = form.reducer.identity()[0]
            terms = [pin(T.Select(step < count, term, identity)) for step, term in enumerate(terms)]
        form.reducer.accumulate(state, terms, column=column)


@macro
def _store(form: SoftmaxForm, statistics: list[Values], rows: _Rows, y: Buffer, indices: list[Expr]) -> None:
    vector = form.variant.vector
    results = T.alloc_local((vector,), y.dtype)
    for step in tuple(range(len(indices))):
        for v in tuple(range(vector)):
            results[v] = T.cast(form.result(form.converted(rows[step][v]), statistics[v]), y.dtype)
        for v in T.vectorized(vector):
            y[indices[step], v] = results[v]


def _load_and_accumulate(
    form: SoftmaxForm, state: State, inputs: list[Buffer], vectors: Strided, done: Expr, count: int
) -> None:
    indices = [pin(vectors.at(done + step)) for step in range(count)]
    _accumulate(form, state, _load(form, inputs, indices))


def _load_and_store(
    form: SoftmaxForm,
    statistics: list[Values],
    inputs: list[Buffer],
    y: Buffer,
    vectors: Strided,
    done: Expr,
    count: int,
) -> None:
    indices = [pin(vectors.at(done + step)) for step in range(count)]
    _store(form, statistics, _load(form, inputs, indices), y, indices)
