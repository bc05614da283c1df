"""Reductions over the threads of a warp, a CTA or a cluster, and the warp scan.

Every thread of the warp, CTA or cluster must make the call. Each gets the result, and the order of the
operations is fixed, so equal inputs give equal bits. What a thread contributes takes one of three forms:

- One value, with a `ReduceOp`: `warp_reduce`, `cta_reduce`, `cluster_reduce`.
- A local array, whose elements are reduced in place and apart from each other: `warp_reduce_array`,
  `cta_reduce_array`.
- A `State` of several values that merge as one, such as a maximum with its sum of exponentials, Welford's
  moments, or a value with its index: `warp_merge`, `cta_merge`, `cta_merge_strided`, `cluster_merge`.

A program that reduces over a cluster passes `cluster.PRELUDE` to ``T.Kernel``.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from tileops.tiles import cluster, maths
from tileops.tiles.language import Buffer, Expr, T, macro, pin
from tileops.tiles.warp import WARP_SIZE as WARP_SIZE

LOG_WARP_SIZE = 5

Values = Sequence[Expr]


@dataclass(frozen=True)
class ReduceOp:
    """An associative and commutative operator.

    Attributes:
        identity: The value that changes no result; None for an operator, such as max, that may see a value
            twice.
        inline: Whether a shuffle may stand in the operator's expression, without a register of its own.
            The expression must then evaluate each operand exactly once, or the warp would diverge there.
    """

    combine: Callable[[Expr, Expr], Expr]
    identity: float | None
    inline: bool = False


SUM = ReduceOp(operator.add, 0, inline=True)
MAX = ReduceOp(functools.partial(maths.cuda, "fmaxf"), None, inline=True)
"""The maximum of float32 values, which ignores NaN."""
MAX_OR_NAN = ReduceOp(maths.larger, None, inline=True)
"""The maximum of float32 values, or NaN if one is NaN. It needs `maths.PRELUDE`."""


def _distances(lanes: int) -> tuple[int, ...]:
    """Return the shuffle distances that span ``lanes``, nearest first."""
    if lanes not in (1, 2, 4, 8, 16, 32):
        raise ValueError(f"lanes must be a power of two up to {WARP_SIZE}, got {lanes}")
    return tuple(1 << step for step in range(lanes.bit_length() - 1))


def _butterfly_step(value: Expr, op: ReduceOp, distance: int) -> Expr:
    other = T.shfl_xor(value, distance)
    return op.combine(value, other if op.inline else pin(other))


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _warp_to_read(threads: int) -> Expr:
    """Return the warp of its group whose partial result this lane takes. Spare lanes take the last."""
    thread = T.get_thread_binding()
    warps = threads // WARP_SIZE
    return thread // threads * warps + T.min(thread % _next_power_of_two(warps), warps - 1)


def _mask_spare_lanes(partial: Expr, op: ReduceOp, warps: int) -> Expr:
    if op.identity is None:
        return partial
    has_warp = T.get_thread_binding() % _next_power_of_two(warps) < warps
    return T.Select(has_warp, partial, T.cast(op.identity, partial.dtype))


# One value a thread.


def warp_reduce(value: Expr, op: ReduceOp, lanes: int = WARP_SIZE) -> Expr:
    """Return the reduction of ``value`` over this thread's aligned group of ``lanes``, a power of two.

    ``value`` is pinned first, unless it is an element of a local array, such as `pin` returns.
    """
    if not (hasattr(value, "buffer") and value.buffer.scope() == "local"):
        value = pin(value)
    for distance in _distances(lanes):
        value = pin(_butterfly_step(value, op, distance))
    return value


def warp_redux(value: Expr, op: Literal["add", "min", "max"]) -> Expr:
    """Return the reduction of an int32 ``value`` over the whole warp, in one ``redux.sync``."""
    return pin(T.call_extern("int32", f"__reduce_{op}_sync", T.uint32(0xFFFFFFFF), pin(value)))


@macro
def cta_reduce(value: Expr, op: ReduceOp, threads: int, groups: int = 1) -> Expr:
    """Return the reduction of ``value`` over this thread's group, one of ``groups`` that make up the CTA.

    A group has ``threads``: whole warps, or a power of two. Do not call this in a loop, where a warp could
    overwrite a partial result that another still reads; `cta_reduce_array` is safe there.
    """
    thread = T.get_thread_binding()
    warps = threads // WARP_SIZE
    result = T.alloc_local((1,), value.dtype)
    result[0] = warp_reduce(value, op, min(threads, WARP_SIZE))
    if warps > 1:
        partials = T.alloc_shared((groups * warps,), value.dtype, scope="shared")
        if thread % WARP_SIZE == 0:
            partials[thread // WARP_SIZE] = result[0]
        T.sync_threads()  # Wait for every warp's partial result.
        lanes = _next_power_of_two(warps)
        result[0] = warp_reduce(_mask_spare_lanes(partials[_warp_to_read(threads)], op, warps), op, lanes)
    return result[0]


@macro
def cluster_reduce(value: Expr, op: ReduceOp, threads: int, ctas: int) -> Expr:
    """Return the reduction of a 32-bit ``value`` over ``ctas`` CTAs of ``threads``, a power of two.

    Do not call this in a loop. As after `cluster_all_gather`, a CTA must not exit before the others.
    """
    thread = T.get_thread_binding()
    warps = threads // WARP_SIZE
    partials = T.alloc_shared((warps,), "float32", scope="shared")
    of_warp = warp_reduce(value, op)
    if thread % WARP_SIZE == 0:
        partials[thread // WARP_SIZE] = T.reinterpret(of_warp, "float32")
    of_ctas = cluster_all_gather(partials, thread % warps, ctas, str(value.dtype))
    return warp_reduce(pin(functools.reduce(op.combine, of_ctas)), op, warps)


def warp_scan(values: Values, combine: Callable[[Values, Values], Values], lanes: int = WARP_SIZE) -> Values:
    """Return the inclusive scan over this thread's aligned group of ``lanes``, a power of two.

    An element of the scan has one or more ``values``, such as a recurrence's decay and its input.
    ``combine(earlier, later)`` must be associative, and need not be commutative.
    """
    lane = T.get_thread_binding() % lanes
    values = [pin(value) for value in values]
    for distance in _distances(lanes):
        earlier = [pin(T.shfl_up(value, distance)) for value in values]
        pairs = zip(combine(earlier, values), values, strict=True)
        values = [pin(T.Select(lane >= distance, combined, own)) for combined, own in pairs]
    return values


def warp_prefix_sum(value: Expr) -> Expr:
    """Return the sum of ``value`` over this lane and the lower lanes of its warp."""
    return warp_scan([value], lambda earlier, later: [later[0] + earlier[0]])[0]


# A local array a thread, in place.


@macro
def warp_reduce_array(values: Buffer, op: ReduceOp, lanes: int = WARP_SIZE) -> None:
    """`warp_reduce` each element of ``values``. Their shuffles interleave, which hides the latency."""
    for distance in _distances(lanes):
        for i in T.unroll(values.shape[0]):
            values[i] = _butterfly_step(values[i], op, distance)


@macro
def warp_reduce_element(values: Buffer, index: Expr, op: ReduceOp, lanes: int = WARP_SIZE) -> None:
    """Reduce ``values[index]`` alone, starting with the farthest lanes."""
    for distance in reversed(_distances(lanes)):
        values[index] = _butterfly_step(values[index], op, distance)


@macro
def cta_reduce_array(
    values: Buffer, op: ReduceOp, threads: int, groups: int = 1, iteration: Expr = 0
) -> None:
    """`cta_reduce` each element of ``values``, with one barrier. In a loop, pass its ``iteration``."""
    thread = T.get_thread_binding()
    count = int(values.shape[0])
    warps = threads // WARP_SIZE
    warp_reduce_array(values, op, min(threads, WARP_SIZE))
    if warps > 1:
        # The partial results are double-buffered, so that one barrier an iteration is enough.
        partials = T.alloc_shared((2, count, groups * warps), values.dtype, scope="shared")
        if thread % WARP_SIZE == 0:
            for i in T.unroll(count):
                partials[iteration & 1, i, thread // WARP_SIZE] = values[i]
        T.sync_threads()  # Wait for every warp's partial results.
        for i in T.unroll(count):
            partial = partials[iteration & 1, i, _warp_to_read(threads)]
            values[i] = _mask_spare_lanes(partial, op, warps)
        warp_reduce_array(values, op, _next_power_of_two(warps))


@macro
def cluster_reduce_to_first(
    values: Buffer,
    op: ReduceOp,
    partials: Buffer,
    start: int,
    threads: int,
    ctas: int,
    rank: Expr,
    is_used: Callable[[Expr], Expr],
) -> None:
    """Reduce each float32 of ``values`` with that of the same thread in the other CTAs, as split-K needs.

    Only the CTA of ``rank`` 0 gets the result. The first ``threads`` of each CTA make the call, and each
    other thread calls ``T.cluster_sync`` twice.

    Args:
        partials: Shared memory, with room for the values of all ``threads`` from ``start`` on.
        is_used: Whether a vector of four values, given by its index, counts. The others end up undefined.
    """
    count = values.shape[0]
    theirs = T.alloc_local((count,), "float32")
    first = start + T.get_thread_binding() * 4
    for vector in T.unroll(count // 4):
        if is_used(vector):
            for v in T.vectorized(4):
                partials[first + vector * (4 * threads) + v] = values[vector * 4 + v]
    T.cluster_sync()  # Wait for every CTA's values.
    for source in T.unroll(1, ctas):
        for vector in T.unroll(count // 4):
            if T.And(rank == 0, is_used(vector)):
                at = first + vector * (4 * threads)
                cluster.read_from_block(theirs[vector * 4], partials[at], source, 4)
        for i in T.unroll(count):
            values[i] = op.combine(values[i], theirs[i])
    T.cluster_sync()  # Wait until the first CTA has read them.


@macro
def warp_scan_array(
    values: Buffer, combine: Callable[[Expr, Expr], Expr], lane: Expr, log_lanes: Expr
) -> None:
    """Scan each element of ``values``, inclusively, over groups of ``1 << log_lanes``, a run-time value.

    This thread is ``lane`` of its group, and the operator is ``combine(earlier, later)``.
    """
    for step in tuple(range(LOG_WARP_SIZE)):
        if step < log_lanes:
            for i in tuple(range(int(values.shape[0]))):
                earlier = pin(T.shfl_up(values[i], 1 << step))
                values[i] = T.Select(lane >= 1 << step, combine(earlier, values[i]), values[i])


# Reading the partial results of a cluster's CTAs. Shared memory must outlive its readers, so a CTA that has
# taken part in one of these passes another cluster barrier before it exits.


@macro
def cluster_gather(
    target: Callable[[Expr], Expr], source: Buffer, at: Expr, ctas: int, count: int = 1
) -> None:
    """Copy ``count`` (1 or 4) floats at ``source[at]`` of each CTA to the registers at ``target(rank)``.

    It has no barrier: the caller has waited for the CTAs that write ``source``.
    """
    for rank in T.unroll(ctas):
        cluster.read_from_block(target(rank), source[at], rank, count)


@macro
def cluster_all_gather(source: Buffer, at: Expr, ctas: int, dtype: str) -> list[Expr]:
    """Wait for the cluster, and return each CTA's float32 ``source[at]``, reinterpreted as ``dtype``."""
    words = T.alloc_local((ctas,), "float32")
    if ctas == 1:
        T.sync_threads()
        words[0] = source[at]
    else:
        T.cluster_sync()
        cluster_gather(lambda rank: words[rank], source, at, ctas)
    return [T.reinterpret(words[rank], dtype) for rank in range(ctas)]


@macro
def cluster_gather_to_lanes(values: Buffer, gathered: Buffer, ctas: int) -> None:
    """Wait for the cluster, and set the local array ``gathered`` to the ``values`` of CTA ``lane % ctas``.

    The float32 ``values`` are the same in all threads of a CTA, as after `cta_reduce_array`. A
    `warp_reduce_array` over ``ctas`` lanes then completes a reduction over the cluster.
    """
    thread = T.get_thread_binding()
    count = int(values.shape[0])
    published = T.alloc_shared((count,), "float32", scope="shared")
    if thread == 0:
        for i in T.unroll(count):
            published[i] = values[i]
    T.cluster_sync()
    for i in T.unroll(count):
        cluster.read_from_block(gathered[i], published[i], thread % ctas, 1)


# A state of several values a thread.


@dataclass(frozen=True)
class State:
    """A thread's partial results in registers: one for each of its ``columns``, and usually only one.

    A partial result is a few values of 32 or 64 bits. Between threads it travels as 32-bit words.

    Attributes:
        merge: An associative and commutative function of two partial results.
        registers: For each value, a local array with an element for each column.
    """

    merge: Callable[[Values, Values], Values]
    registers: Sequence[Buffer]

    @property
    def columns(self) -> tuple[int, ...]:
        """The column indices, as a tuple, which a macro's loop unrolls while it is traced."""
        return tuple(range(int(self.registers[0].shape[0])))

    @property
    def words(self) -> tuple[int, ...]:
        """The indices of a partial result's words."""
        return tuple(range(sum(array.dtype.bits // 32 for array in self.registers)))

    def get(self, column: int = 0) -> Values:
        return [array[column] for array in self.registers]

    def set(self, values: Values, column: int = 0) -> None:
        pinned = [pin(value) for value in values]  # All first, since they may depend on the old values.
        for array, value in zip(self.registers, pinned, strict=True):
            _assign(array, column, value)

    def pack(self, column: int = 0) -> Values:
        return [word for value in self.get(column) for word in to_words(value)]

    def unpack(self, read_word: Callable[[int], Expr]) -> Values:
        words = (pin(read_word(index)) for index in self.words)
        return [
            _from_words([next(words) for _ in range(array.dtype.bits // 32)], array.dtype)
            for array in self.registers
        ]

    def merge_words(self, read_word: Callable[[int], Expr], column: int = 0) -> None:
        """Merge in the partial result whose words ``read_word`` returns."""
        self.set(self.merge(self.get(column), self.unpack(read_word)), column)


def alloc_state(initial: Values, merge: Callable[[Values, Values], Values], columns: int = 1) -> State:
    """Return a state whose columns all start as ``initial``, which also gives the dtypes."""
    state = State(merge, [T.alloc_local((columns,), value.dtype) for value in initial])
    for column in range(columns):
        state.set(initial, column)
    return state


def to_words(value: Expr) -> Values:
    """Return a value of 32 or 64 bits as uint32 words, the low one first."""
    if value.dtype.bits == 32:
        return [T.reinterpret(value, "uint32")]
    bits = T.reinterpret(value, "uint64") if maths.is_float(value.dtype) else value
    return [T.cast(bits, "uint32"), T.cast(bits >> 32, "uint32")]


def _from_words(words: Values, dtype: str) -> Expr:
    if len(words) == 1:
        return T.reinterpret(words[0], dtype)
    return T.reinterpret(T.cast(words[0], "uint64") | T.cast(words[1], "uint64") << 32, dtype)


@macro
def _assign(target: Buffer, index: Expr, value: Expr) -> None:
    target[index] = value


@macro
def warp_merge(state: State, log_lanes: Expr = LOG_WARP_SIZE) -> None:
    """Merge column 0 over aligned groups of ``1 << log_lanes`` lanes, which may be a run-time value."""
    for step in tuple(range(LOG_WARP_SIZE)):
        if step < log_lanes:
            state.merge_words(lambda word: T.shfl_xor(state.pack()[word], 1 << step))  # noqa: B023


@macro
def cta_merge(state: State, threads: int, log_group: Expr) -> None:
    """Merge column 0 over aligned groups of ``1 << log_group`` of the CTA's ``threads``.

    ``log_group`` may be a run-time value. Between two iterations of a loop, the CTA must pass a barrier.
    """
    thread = T.get_thread_binding()
    partials = T.alloc_shared((len(state.words), threads // WARP_SIZE), "uint32", scope="shared")
    warp_merge(state, log_group)
    if log_group > LOG_WARP_SIZE:
        if thread % WARP_SIZE == 0:
            for word in state.words:
                partials[word, thread // WARP_SIZE] = state.pack()[word]
        T.sync_threads()  # Wait for every warp's partial result.
        log_warps = log_group - LOG_WARP_SIZE
        warp = pin((thread >> log_group << log_warps) + (thread & ((1 << log_warps) - 1)))
        state.set(state.unpack(lambda word: partials[word, warp]))
        warp_merge(state, log_warps)


@macro
def cta_merge_strided(state: State, threads: int, log_stride: Expr, *, broadcast: bool) -> None:
    """Merge each column over the threads that lie ``1 << log_stride`` apart, as a tree in shared memory.

    ``threads`` is a power of two. Without ``broadcast``, only the first of a set gets the result.
    """
    thread = T.get_thread_binding()
    partials = T.alloc_shared((len(state.words), len(state.columns), threads), "uint32", scope="shared")
    for level in T.serial(threads.bit_length() - 1 - log_stride):
        half = pin(threads >> (level + 1))
        if thread >= half and thread < 2 * half:
            _publish(state, partials)
        T.sync_threads()  # The lower half waits for the upper half.
        if thread < half:
            for column in state.columns:
                state.merge_words(lambda word: partials[word, column, thread + half], column)  # noqa: B023
    if broadcast and threads >> log_stride > 1:
        if thread >> log_stride == 0:
            _publish(state, partials)
        T.sync_threads()  # All wait for the threads that have the results.
        owner = pin(thread & ((1 << log_stride) - 1))
        for column in state.columns:
            state.set(state.unpack(lambda word: partials[word, column, owner]), column)  # noqa: B023


@macro
def _publish(state: State, partials: Buffer) -> None:
    for column in state.columns:
        for word in state.words:
            partials[word, column, T.get_thread_binding()] = state.pack(column)[word]


@macro
def cluster_merge(state: State, threads: int, ctas: int, rank: Expr) -> None:
    """Merge column 0 over ``ctas`` CTAs of ``threads``, both powers of two. This CTA has ``rank``.

    Each CTA has called ``T.cluster_arrive_relaxed`` at its start. Every warp pushes its partial result to
    every CTA, so no CTA reads another's shared memory, and each may exit when it likes. Call this only once.
    """
    thread = T.get_thread_binding()
    lane = thread % WARP_SIZE
    warps = threads // WARP_SIZE
    cluster_warps = ctas * warps
    partials = T.alloc_shared((len(state.words), cluster_warps), "uint32", scope="shared")
    warp_merge(state)
    T.cluster_wait()  # Wait until every CTA has started, so that its shared memory exists.
    if lane < ctas:
        for word in state.words:
            cluster.write_to_block(
                state.pack()[word], partials[word, rank * warps + thread // WARP_SIZE], lane
            )
    T.cluster_sync()  # Wait for every warp's partial result.
    state.set(state.unpack(lambda word: partials[word, thread % min(cluster_warps, WARP_SIZE)]))
    for first in tuple(range(WARP_SIZE, cluster_warps, WARP_SIZE)):
        state.merge_words(lambda word: partials[word, first + lane])  # noqa: B023
    warp_merge(state, cluster_warps.bit_length() - 1)
