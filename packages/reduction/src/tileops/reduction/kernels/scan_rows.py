"""A scan along dense rows, with one read and one write.

A thread scans its vectors in registers, a warp scans their totals by shuffles, and the warps meet in shared
memory. With many rows, a team takes one in turns. With few, each block takes one tile and posts its total;
it then adds up those before it in its group of 256, and what the last of the group before has posted. The
order of the sums is thus fixed, and so are the bits. This relies on blocks starting in their order.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels.call_spec import Cut, ScanCall, ScanFwdInterface
from tileops.reduction.kernels.reducers import REDUCERS
from tileops.reduction.kernels.states import THREADS, WARP, WARPS, meet_along, new_states, to_words
from tileops.reduction.kernels.teams import blocks_for, ceil_div, log2_up, row_vector
from tileops.tiles import T, macro, maths, pin
from tileops.tiles.host import dtype_name, storage_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous

# A word travels with the flag that says it is there, so that neither needs a fence.
_PRELUDE = r"""
__device__ __forceinline__ void post_word(uint64_t* slot, unsigned word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" : : "l"(slot), "l"(1ull << 32 | word) : "memory");
}
__device__ __forceinline__ unsigned await_word(const uint64_t* slot) {
  uint64_t posted;
  do asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(posted) : "l"(slot) : "memory");
  while (posted >> 32 == 0);
  return posted;
}
"""
_WORDS = 2


class Variant(NamedTuple):
    """The facts of a call that a scan is compiled for; see `ScanCall`."""

    reducer: str
    dtype: str
    cast: str
    vector: int
    overlap: bool

    @classmethod
    def of(cls, call: ScanCall, vector: int) -> "Variant":
        return cls(call.reducer, storage_name(call.dtype), dtype_name(call.cast), vector, call.arch >= 90)


@dataclass(frozen=True)
class ScanConfig:
    """A thread holds ``depth`` vectors. Long rows are tiled unless there are ``rows_an_sm`` of them."""

    depth: int
    rows_an_sm: int


class ScanRowsKernel(Kernel, ScanFwdInterface):
    """The schedule for an innermost axis."""

    replayable = True

    def __init__(self, variant: Variant, config: ScanConfig, sm_count: int) -> None:
        self.init_config(config)
        self.kernel, self._clear = scan_rows(variant, config.depth), clear_slots(variant.overlap)
        self._variant, self._sm_count = variant, sm_count

    @classmethod
    def refusal(cls, call: ScanCall) -> str | None:
        return None if call.cut.inner == 1 else "takes only an innermost axis"

    @classmethod
    def candidates(cls, call: ScanCall) -> Sequence[ScanConfig]:
        depths = (4, 8) if row_vector(call.dtype, call.cast) > 4 else (8, 4)
        return [ScanConfig(depth, rows) for depth in depths for rows in (32, 4)]

    @classmethod
    def entry_for(cls, call: ScanCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        variant = Variant.of(call, row_vector(call.dtype, call.cast))
        identity = variant, config or cls.candidates(call)[0], call.sm_count
        return identity, partial(cls, *identity)

    def forward(self, x: Tensor, cut: Cut) -> Tensor:
        y, vector = x.new_empty(x.shape, dtype=getattr(torch, self._variant.cast)), self._variant.vector
        # A row that starts inside a vector may touch one more.
        vectors = ceil_div(cut.length, vector) + (cut.length % vector > 0 and cut.outer > 1)
        shift = min(log2_up(ceil_div(vectors, self.config.depth)), log2_up(THREADS))
        turns, tiles, slots = ceil_div(vectors, self.config.depth << shift), 1, None
        if turns > 2 and cut.outer < self.config.rows_an_sm * self._sm_count:
            turns, tiles = 1, turns
            slots = x.new_empty(_WORDS * (cut.outer * tiles + 1), dtype=torch.int64)
            self._clear.on(x)(slots, slots.numel())
        self.kernel.on(x)(x, y, slots, cut.outer, cut.length, shift, turns, tiles)
        return y


@program(EXPLICIT_PASSES, by_address=True)
def clear_slots(overlap: bool) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(address: T.ptr, count: T.int64):  # type: ignore[no-untyped-def]
        slots = vectors_at(address, 1, "uint64")
        with T.Kernel(blocks_for(count, THREADS), threads=THREADS, name="clear_slots") as block:
            at = T.cast(block, "int64") * THREADS + T.get_thread_binding()
            wait_for_previous(overlap)
            if at < count:
                slots[at, 0] = 0

    return main


@program(EXPLICIT_PASSES, by_address=True)
def scan_rows(variant: Variant, depth: int) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        source: T.ptr, result: T.ptr, slots: T.ptr,
        rows: T.int64, length: T.int64, shift: T.int32, turns: T.int32, tiles: T.int32,
    ):
        x = vectors_at(source, variant.vector, variant.dtype)
        y, posted = vectors_at(result, variant.vector, variant.cast), vectors_at(slots, _WORDS, "uint64")
        _schedule(variant, depth, (x, y, posted), (rows, length, shift, turns, tiles))
    # fmt: on

    return main


@macro
def _schedule(variant: Variant, depth: int, tensors: Any, sizes: Any) -> None:
    (x, y, slots), (rows, length, shift, turns, tiles) = tensors, sizes
    vector, steps, arithmetic = variant.vector, tuple(range(depth)), maths.arithmetic_type(variant.cast)
    fold: Any = REDUCERS[variant.reducer](arithmetic)
    blocks = blocks_for(rows, THREADS >> shift) * tiles
    with T.Kernel(blocks, threads=THREADS, prelude=_PRELUDE, name="scan_rows") as block:
        T.annotate_min_blocks_per_sm(4 if depth * vector <= 32 and arithmetic != "int64" else 2)
        thread, nothing = T.get_thread_binding(), fold.empty()[0]
        held, results = T.alloc_local((depth, vector), x.dtype), T.alloc_local((vector,), y.dtype)
        values, before = T.alloc_local((depth, vector), arithmetic), T.alloc_local((depth,), arithmetic)
        carry, total, warps_before = (T.alloc_local((1,), arithmetic) for _ in "ctw")
        shared = T.alloc_shared((2, WARPS), arithmetic, scope="shared")
        team = pin(T.truncdiv(block, tiles))
        tile, row = (
            pin(block - team * tiles),
            pin(T.cast(team, "int64") * (THREADS >> shift) + (thread >> shift)),
        )
        # In elements of the whole tensor. A team past the last row has an empty one.
        begin = pin(T.min(row, rows - 1) * length)
        end = pin(T.Select(row < rows, begin + length, begin))
        # A warp's vectors, or those of a smaller team, are one stretch of the row.
        narrow = pin(T.min(shift, 5))
        lane, warp = pin(thread & ((1 << narrow) - 1)), pin((thread & ((1 << shift) - 1)) >> narrow)
        carry[0] = nothing
        wait_for_previous(variant.overlap)
        for turn in T.serial(turns):
            first = (begin >> log2_up(vector)) + (T.cast(tile + turn, "int64") * depth << shift)
            places = [pin(first + (((warp * depth + step) << narrow) + lane)) for step in steps]
            inside = pin(T.And(places[0] * vector >= begin, (places[-1] + 1) * vector <= end))
            _read(x, held, places, (begin, end), inside, fold.start)
            total[0] = nothing
            for step in steps:
                for v in tuple(range(vector)):
                    value = maths.rounded(held[step, v], variant.cast)
                    values[step, v] = fold.combine(values[step, v - 1], value) if v else value
                before[step] = values[step, vector - 1]
            for level in tuple(range(5)):
                if level < narrow:
                    for step in steps:
                        lower = pin(T.shfl_up(before[step], 1 << level))
                        before[step] = T.Select(
                            lane >= 1 << level, fold.combine(lower, before[step]), before[step]
                        )
            for step in steps:
                whole = pin(T.shfl_sync(before[step], (thread % WARP) | ((1 << narrow) - 1)))
                lower = pin(T.shfl_up(before[step], 1))
                before[step] = T.Select(lane > 0, fold.combine(total[0], lower), total[0])
                total[0] = fold.combine(total[0], whole)
            warps_before[0] = nothing
            if shift > 5:
                if lane == 0:
                    shared[turn & 1, thread // WARP] = total[0]
                T.sync_threads()
                total[0] = nothing
                for other in T.serial(1 << (shift - 5)):
                    if other == warp:
                        warps_before[0] = total[0]
                    total[0] = fold.combine(total[0], shared[turn & 1, thread // WARP - warp + other])
            if tiles > 1:
                _look_back(fold, slots, block, tile, tiles, total[0], carry)
            if places[0] * vector < end:
                for step in steps:
                    lead = pin(fold.combine(fold.combine(carry[0], warps_before[0]), before[step]))
                    for v in tuple(range(vector)):
                        results[v] = maths.convert(fold.combine(lead, values[step, v]), variant.cast)
                    _write(y, results, places[step], (begin, end), inside)
            carry[0] = fold.combine(carry[0], total[0])


@macro
def _read(x: Any, held: Any, places: Any, bounds: Any, inside: Any, nothing: int) -> None:
    (begin, end), vector, steps = bounds, int(held.shape[1]), tuple(range(len(places)))
    if inside:  # With no branch between them, the loads start together.
        for step in steps:
            for v in T.vectorized(vector):
                held[step, v] = x[places[step], v]
    else:
        for step in steps:
            if places[step] * vector >= begin and (places[step] + 1) * vector <= end:
                for v in T.vectorized(vector):
                    held[step, v] = x[places[step], v]
            else:
                for v in T.unroll(vector):
                    held[step, v] = nothing
                    if places[step] * vector + v >= begin and places[step] * vector + v < end:
                        held[step, v] = x[places[step], v]


@macro
def _write(y: Any, results: Any, place: Any, bounds: Any, inside: Any) -> None:
    (begin, end), vector = bounds, int(results.shape[0])
    if inside or (place * vector >= begin and (place + 1) * vector <= end):
        for v in T.vectorized(vector):
            y[place, v] = results[v]
    elif place * vector < end:
        for v in T.unroll(vector):
            if place * vector + v >= begin and place * vector + v < end:
                y[place, v] = results[v]


@macro
def _look_back(fold: Any, slots: Any, block: Any, tile: Any, tiles: Any, total: Any, carry: Any) -> None:
    """Set ``carry`` to the total of the row before this tile. A tile posts in the slot of the next one."""
    thread, place, states = T.get_thread_binding(), tile % THREADS, new_states(fold)
    posts = thread == 0 and tile + 1 < tiles
    if posts and place < THREADS - 1:
        _post(slots, block + 1, total)
    if thread <= place and (tile - place + thread) > 0:
        slot = block - place + thread
        states.set(
            states.unpacked(
                lambda word: T.call_extern("uint32", "await_word", T.access_ptr(slots[slot, word], "r", 1))
            )
        )
    meet_along(states, log2_up(THREADS))
    carry[0] = states.get()[0]
    if posts and place == THREADS - 1:
        _post(slots, block + 1, pin(fold.combine(carry[0], total)))


@macro
def _post(slots: Any, slot: Any, value: Any) -> None:
    words = to_words(value)
    for word in tuple(range(len(words))):
        T.call_extern("void", "post_word", T.access_ptr(slots[slot, word], "w", 1), words[word])
