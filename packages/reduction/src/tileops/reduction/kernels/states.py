"""A reducer's states in registers, and how the threads that share a row or a column merge theirs.

Between threads, and between launches, a state travels as 32-bit words.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tileops.reduction.kernels.reducers import Reducer, Values
from tileops.tiles import T, cluster, macro, pin

THREADS = 256
WARP = 32
WARPS = THREADS // WARP


@dataclass(frozen=True)
class States:
    """One thread's states, one for each of its columns."""

    reducer: Reducer
    cells: Sequence[Any]

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple(range(int(self.cells[0].shape[0])))

    @property
    def words(self) -> tuple[int, ...]:
        return tuple(range(sum(cell.dtype.bits // 32 for cell in self.cells)))

    def get(self, column: Any = 0) -> Values:
        return [cell[column] for cell in self.cells]

    def set(self, state: Values, column: Any = 0) -> None:
        for cell, value in zip(self.cells, [pin(value) for value in state], strict=True):
            assign(cell, column, value)

    def packed(self, column: Any = 0) -> Values:
        return [word for value in self.get(column) for word in to_words(value)]

    def unpacked(self, word: Callable[[int], Any]) -> Values:
        words = (pin(word(at)) for at in self.words)
        return [from_words([next(words) for _ in range(c.dtype.bits // 32)], c.dtype) for c in self.cells]

    def merge(self, word: Callable[[int], Any], column: Any = 0) -> None:
        """Merge in the state that has these words."""
        self.set(self.reducer.merge(self.get(column), self.unpacked(word)), column)


def new_states(reducer: Reducer, columns: int = 1) -> States:
    states = States(reducer, [T.alloc_local((columns,), value.dtype) for value in reducer.empty()])
    for column in range(columns):
        states.set(reducer.empty(), column)
    return states


@macro
def assign(target: Any, index: Any, value: Any) -> None:
    target[index] = value


def to_words(value: Any) -> Values:
    if value.dtype.bits == 32:
        return [T.reinterpret(value, "uint32")]
    return [T.cast(value, "uint32"), T.cast(value >> 32, "uint32")]


def from_words(words: Values, dtype: Any) -> Any:
    if len(words) == 1:
        return T.reinterpret(words[0], dtype)
    return T.reinterpret(T.cast(words[0], "uint64") | T.cast(words[1], "uint64") << 32, dtype)


@macro
def _merge_lanes(states: States, shift: Any) -> None:
    for step in tuple(range(5)):
        if step < shift:
            states.merge(lambda word: T.shfl_xor(states.packed()[word], 1 << step))  # noqa: B023


@macro
def meet_along(states: States, shift: Any) -> None:
    """Give each run of ``1 << shift`` threads the merge of its states. The whole block calls this, once."""
    thread = T.get_thread_binding()
    shared = T.alloc_shared((len(states.words), WARPS), "uint32", scope="shared")
    _merge_lanes(states, shift)
    if shift > 5:
        if thread % WARP == 0:
            for word in states.words:
                shared[word, thread // WARP] = states.packed()[word]
        T.sync_threads()
        slot = pin((thread >> shift << (shift - 5)) + (thread & ((1 << (shift - 5)) - 1)))
        states.set(states.unpacked(lambda word: shared[word, slot]))
        _merge_lanes(states, shift - 5)


@macro
def meet_in_cluster(states: States, split: int, rank: Any) -> None:
    """The same for all threads of ``split`` blocks, each of which has called ``T.cluster_arrive_relaxed``.

    Each warp writes its state to every block. That takes one barrier, and a block may leave when it likes.
    """
    thread, slots = T.get_thread_binding(), split * WARPS
    shared = T.alloc_shared((len(states.words), slots), "uint32", scope="shared")
    _merge_lanes(states, 5)
    T.cluster_wait()
    if thread % WARP < split:
        for word in states.words:
            cluster.write_to_block(
                states.packed()[word], shared[word, rank * WARPS + thread // WARP], thread % WARP
            )
    T.cluster_sync()
    states.set(states.unpacked(lambda word: shared[word, thread % min(slots, WARP)]))
    if slots > WARP:
        states.merge(lambda word: shared[word, WARP + thread % WARP])
    _merge_lanes(states, slots.bit_length() - 1)


@macro
def meet_down(states: States, shift: Any, everyone: bool) -> None:
    """Merge the states of threads that are ``1 << shift`` apart, for the first or for ``everyone``."""
    thread, columns = T.get_thread_binding(), states.columns
    shared = T.alloc_shared((len(states.words), len(columns), THREADS), "uint32", scope="shared")
    for level in T.serial(THREADS.bit_length() - 1 - shift):
        half = pin(THREADS >> (level + 1))
        if thread >= half and thread < 2 * half:
            _share(states, shared)
        T.sync_threads()
        if thread < half:
            for column in columns:
                states.merge(lambda word: shared[word, column, thread + half], column)  # noqa: B023
    if everyone and THREADS >> shift > 1:
        if thread >> shift == 0:
            _share(states, shared)
        T.sync_threads()
        first = pin(thread & ((1 << shift) - 1))
        for column in columns:
            states.set(states.unpacked(lambda word: shared[word, column, first]), column)  # noqa: B023


@macro
def _share(states: States, shared: Any) -> None:
    for column in states.columns:
        for word in states.words:
            shared[word, column, T.get_thread_binding()] = states.packed(column)[word]
