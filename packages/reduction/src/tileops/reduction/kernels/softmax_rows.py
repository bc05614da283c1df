"""Softmax and its relatives along dense rows: one read and one write, with the row in shared memory between.

Each thread asks for all of its vectors at once, into slots that only it uses, so the loads need no registers
and no barrier; four or fewer do stay in registers. Short rows share a block, and a long one is spread over a
cluster. A row that no cluster holds is taken in segments, and read twice. The length is not compiled in.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels.call_spec import AxisCall, Cut, SoftmaxCall, SoftmaxFwdInterface
from tileops.reduction.kernels.softmax_forms import FORMS, Form, Variant
from tileops.reduction.kernels.states import THREADS, States, meet_along, meet_in_cluster, new_states
from tileops.reduction.kernels.teams import Row, blocks_for, ceil_div, log2_up, row_vector, shares, start_row
from tileops.tiles import T, cluster, macro, maths, pin
from tileops.tiles.host import dtype_name, row_stride
from tileops.tiles.language import EXPLICIT_PASSES, copy_async, vectors_at, wait_for_previous


@dataclass(frozen=True)
class Residence:
    """``split`` blocks take a row, and each thread keeps ``kept`` vectors of each input."""

    split: int
    kept: int

    @property
    def in_registers(self) -> bool:
        return self.kept <= 4


def residences(call: AxisCall, inputs: int) -> list[Residence]:
    """Return those that hold a row, or else the largest. Small blocks come first: they hide more waits."""
    vector, ladder = row_vector(call.dtype, call.cast), [(1, 4), (1, 8)]
    ladder += (
        [(2, 8), (4, 8), (8, 10), (8, 16), (8, 20), (8, 32)] if cluster.has_clusters(call.arch) else [(1, 12)]
    )
    room = (call.smem_budget - 1024) // (THREADS * vector * call.dtype.itemsize * inputs)
    able = [Residence(split, kept) for split, kept in ladder if kept <= room]
    return [one for one in able if one.split * one.kept * THREADS >= call.cut.length // vector][:3] or able[
        -1:
    ]


class SoftmaxRowsKernel(Kernel, SoftmaxFwdInterface):
    """The schedule for an innermost axis."""

    replayable = True

    def __init__(self, variant: Variant, residence: Residence, sm_count: int) -> None:
        self.init_config(residence)
        self.kernel = softmax_rows(variant, residence)
        self._variant, self._sm_count = variant, sm_count

    @classmethod
    def refusal(cls, call: SoftmaxCall) -> str | None:
        return None if call.cut.inner == 1 else "takes only an innermost axis"

    @classmethod
    def candidates(cls, call: SoftmaxCall) -> Sequence[Residence]:
        return residences(call, FORMS[call.form].inputs)

    @classmethod
    def entry_for(cls, call: SoftmaxCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        dtypes = dtype_name(call.dtype), dtype_name(call.cast)
        variant = Variant(call.form, *dtypes, row_vector(call.dtype, call.cast), overlap=call.arch >= 90)
        identity = variant, config or cls.candidates(call)[0], call.sm_count
        return identity, partial(cls, *identity)

    def forward(self, inputs: Sequence[Tensor], cut: Cut) -> Tensor:
        x, second, (rows, length, _) = inputs[0], inputs[-1], cut
        y = x.new_empty(x.shape, dtype=getattr(torch, self._variant.cast))
        vectors = length // self._variant.vector
        # A few rows take more threads each, which finish sooner.
        to_fill = log2_up(min(vectors, 2 * self._sm_count * THREADS // rows))
        shift = min(max(log2_up(ceil_div(vectors, self.config.kept)), to_fill), log2_up(THREADS))
        shift = log2_up(THREADS) if self.config.split > 1 else shift
        self.kernel.on(x)(
            x, second, y, rows, length, row_stride(x, length), row_stride(second, length), shift
        )
        return y


@program(EXPLICIT_PASSES, by_address=True)
def softmax_rows(variant: Variant, residence: Residence) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        first: T.ptr, second: T.ptr, result: T.ptr,
        rows: T.int64, length: T.int64, first_stride: T.int64, second_stride: T.int64, shift: T.int32,
    ):
        sources = [vectors_at(a, variant.vector, variant.dtype) for a in (first, second)[: variant.inputs]]
        _schedule(
            variant,
            residence,
            list(zip(sources, (first_stride, second_stride), strict=False)),
            vectors_at(result, variant.vector, variant.cast),
            (rows, length, shift if residence.split == 1 else log2_up(THREADS)),
        )
    # fmt: on

    return main


@macro
def _schedule(variant: Variant, residence: Residence, inputs: Any, result: Any, sizes: Any) -> None:
    (rows, length, shift), split, kept, vector = sizes, residence.split, residence.kept, variant.vector
    with T.Kernel(
        blocks_for(rows, THREADS >> shift) * split,
        threads=THREADS,
        cluster_dims=split if split > 1 else None,
        prelude=maths.PRELUDE + (cluster.PRELUDE if split > 1 else ""),
        name=variant.form,
    ) as block:
        T.annotate_min_blocks_per_sm(4 if residence.in_registers else 5)
        if split > 1:
            T.cluster_arrive_relaxed()
        slots = _new_slots(variant, residence)
        row = start_row(block // split, rows, length, length, shift, vector)
        member, spread = pin(block % split * THREADS + row.lane), shift + log2_up(split)
        mine = pin(T.cast(shares(row.vectors, member, spread), "int32"))
        starts = [pin(row.first_vector(stride) + member) for _, stride in inputs]
        segments, loose = (
            1 if residence.in_registers else pin(T.ceildiv(mine, kept)),
            shares(row.loose, member, spread),
        )
        wait_for_previous(variant.overlap)
        _fetch(inputs, starts, slots, 0, mine, spread)
        form = FORMS[variant.form](variant)
        states = new_states(form.reducer)
        for turn in T.serial(loose):
            values = _loose_values(form, row, inputs, row.loose_column(member + (turn << spread)))
            states.set(form.reducer.absorb(states.get(), [form.term(values)], int))
        for segment in T.serial(segments):
            if segment > 0:
                _fetch(inputs, starts, slots, segment * kept, mine, spread)
            _each_slot(slots, mine - segment * kept, partial(_absorb, form, states, slots))
        if split > 1:
            meet_in_cluster(states, split, block % split)
        else:
            meet_along(states, shift)
        if row.real:
            constants = form.constants(states.get())
            start = pin(row.first_vector(length) + member)
            for back in T.serial(segments):  # From the one that is still in its slots.
                done = pin((segments - 1 - back) * kept)
                if back > 0:
                    _fetch(inputs, starts, slots, done, mine, spread)
                walk = (start, done, spread)
                _each_slot(slots, mine - done, partial(_write, form, constants, slots, result, walk))
            for turn in T.serial(loose):
                column = row.loose_column(member + (turn << spread))
                values = _loose_values(form, row, inputs, column)
                place = row.element(length, column)
                result[place[0], place[1]] = T.cast(form.element(values, constants), variant.cast)


def _loose_values(form: Form, row: Row, inputs: Any, column: Any) -> Any:
    return form.values([source[row.element(stride, column)] for source, stride in inputs])


def _new_slots(variant: Variant, residence: Residence) -> Any:
    allocate, owners = (T.alloc_local, 1) if residence.in_registers else (T.alloc_shared, THREADS)
    return allocate((variant.inputs, residence.kept, owners, variant.vector), variant.dtype)


def _are_shared(slots: Any) -> bool:
    return int(slots.shape[2]) > 1


@macro
def _fetch(inputs: Any, starts: Any, slots: Any, done: Any, mine: Any, spread: Any) -> None:
    kept, vector, each = int(slots.shape[1]), int(slots.shape[3]), tuple(range(len(inputs)))
    if _are_shared(slots):
        for slot in T.serial(T.min(mine - done, kept)):
            for at in each:
                place = pin(starts[at] + (T.cast(done + slot, "int64") << spread))
                copy_async(slots, (at, slot, T.get_thread_binding(), 0), inputs[at][0], (place, 0), vector)
        T.ptx_commit_group()
    elif mine > 0:
        for slot in T.unroll(kept):  # One past the end repeats the last, so that no load has a condition.
            for at in each:
                place = pin(starts[at] + (T.min(slot, mine - 1) << spread))
                for v in T.vectorized(vector):
                    slots[at, slot, 0, v] = inputs[at][0][place, v]


@macro
def _each_slot(slots: Any, left: Any, take: Callable[[Any], None]) -> None:
    """Call ``take`` for each slot that `_fetch` has filled."""
    if _are_shared(slots):
        T.ptx_wait_group(0)
        for slot in T.serial(T.min(left, slots.shape[1])):
            take(slot)
    else:
        for slot in T.unroll(slots.shape[1]):
            if slot < left:
                take(slot)


@macro
def _kept_values(form: Form, slots: Any, slot: Any) -> Any:
    """Return, for each element of a kept vector, its value in each input."""
    inputs, vector = tuple(range(int(slots.shape[0]))), int(slots.shape[3])
    held = T.alloc_local((len(inputs), vector), slots.dtype)
    for at in inputs:
        for v in T.vectorized(vector):
            held[at, v] = slots[at, slot, T.get_thread_binding() if _are_shared(slots) else 0, v]
    return [form.values([held[at, v] for at in inputs]) for v in range(vector)]


def _absorb(form: Form, states: States, slots: Any, slot: Any) -> None:
    terms = [form.term(values) for values in _kept_values(form, slots, slot)]
    states.set(form.reducer.absorb(states.get(), terms, int))


@macro
def _write(form: Form, constants: Any, slots: Any, result: Any, walk: Any, slot: Any) -> None:
    (start, done, spread), vector = walk, form.variant.vector
    ahead, elements = pin(T.cast(done + slot, "int64") << spread), _kept_values(form, slots, slot)
    results = T.alloc_local((vector,), result.dtype)
    for v in tuple(range(vector)):
        results[v] = T.cast(form.element(elements[v], constants), result.dtype)
    for v in T.vectorized(vector):
        result[start + ahead, v] = results[v]
