"""An exact top-k of each row's range, by radix select. A CTA takes a row.

Floats are mapped to integer keys of the same order. Up to three passes each build a histogram of the next 11
bits in shared memory, and narrow down the k-th key. A last pass writes out, in their order, the positions
above that key and the first of those equal to it. So no result depends on the order of the atomics.

A chunk of keys fits the CTA's registers. A longer row is read again for each pass, but only until the keys
that can still win fit one chunk: those are then listed, and gathered.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.attention.kernels.call_spec import TopKSelectFwdInterface
from tileops.core import Kernel, program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import cuda
from tileops.tiles.reduce import warp_prefix_sum, warp_redux
from tileops.tiles.warp import WARP_SIZE, lane_id, popcount, warp_id

_THREADS = 512
_WARPS = _THREADS // WARP_SIZE
_CTAS_PER_SM = 2
_FIRST_SHIFT = 21
_RADIX_BITS = 11
_BINS = 2**_RADIX_BITS
_THREAD_BINS = _BINS // _THREADS
_VECTOR = 4
_THREAD_KEYS = 16
_CHUNK = _THREADS * _THREAD_KEYS


class TopKArguments(NamedTuple):
    logits: Pointer
    starts: Pointer
    ends: Pointer
    out: Pointer
    rows: Int32
    length: Int32
    groups: Int32
    top_k: Int32


class TopKSelectKernel(Kernel, TopKSelectFwdInterface):
    """One program for all sizes."""

    general = True
    replayable = True

    def __init__(self, arch: int) -> None:
        self.kernel = top_k_select(pdl=arch >= 90)

    def forward(self, logits: Tensor, starts: Tensor, ends: Tensor, top_k: int) -> Tensor:
        batch, queries, length, groups = logits.shape
        out = logits.new_empty(batch, queries, groups, top_k, dtype=torch.int32)
        arguments = TopKArguments(logits, starts, ends, out, batch * queries * groups, length, groups, top_k)
        self.kernel.on(out)(*flatten(arguments))
        return out


@program(EXPLICIT_PASSES, by_address=True)
def top_k_select(pdl: bool) -> Any:
    def body(args: TopKArguments) -> None:
        starts, ends, out = (
            vectors_at(address, 1, "int32") for address in (args.starts, args.ends, args.out)
        )
        _kernel(args, vectors_at(args.logits, 1, "float32"), starts, ends, out, pdl)

    return prim_func(TopKArguments, body)


@dataclass(frozen=True)
class _Row:
    """Positions ``start`` to ``end`` of a row, whose position ``i`` is ``logits[base + i * stride]``.

    Attributes:
        origin: Where the first chunk begins: at ``start`` or just before, to align a thread's keys.
        keys: This thread's consecutive keys of a chunk. Outside the range they are 0, below any float's.
    """

    logits: Buffer
    base: Expr
    stride: Expr
    start: Expr
    end: Expr
    origin: Expr
    keys: Buffer

    def first_position(self, chunk: Expr) -> Expr:
        return self.origin + chunk * _CHUNK + T.get_thread_binding() * _THREAD_KEYS

    @macro
    def load(self, chunk: Expr) -> None:
        values = T.alloc_local((_THREAD_KEYS,), "float32")
        vectors = T.view(self.logits, (self.logits.shape[0] // _VECTOR, _VECTOR), "float32")
        first = pin(self.first_position(chunk))
        if T.And(self.stride == 1, T.And(first >= self.start, first + _THREAD_KEYS <= self.end)):
            at = pin((self.base + T.cast(first, "int64")) >> 2)
            for i in T.unroll(_THREAD_KEYS // _VECTOR):
                for v in T.vectorized(_VECTOR):
                    values[i * _VECTOR + v] = vectors[at + i, v]
            for j in T.unroll(_THREAD_KEYS):
                self.keys[j] = _key_of(values[j])
        else:
            self.gather(first < self.end, lambda j: first + j)

    @macro
    def gather(self, has_any: Expr, position_of: Callable[[Expr], Expr]) -> None:
        for j in T.unroll(_THREAD_KEYS):
            self.keys[j] = T.uint32(0)
        if has_any:
            for j in T.unroll(_THREAD_KEYS):
                position = pin(position_of(j))
                inside = pin(T.max(T.min(position, self.end - 1), self.start))
                key = _key_of(self.logits[self.base + T.cast(inside, "int64") * self.stride, 0])
                self.keys[j] = T.Select(position == inside, key, T.uint32(0))


def _key_of(value: Expr) -> Expr:
    """Adding 0 gives both zeros one key, and any NaN the largest."""
    bits = pin(T.reinterpret(cuda("__fadd_rn", value, 0), "int32"))
    return T.reinterpret(pin(bits ^ (bits >> 31 | T.int32(-(2**31)))), "uint32")


@dataclass(frozen=True)
class _Threshold:
    """What is known of the k-th key: a ``mask`` of its leading bits, and those ``bits``.

    There are ``ties`` keys with such bits, of which ``wanted`` are taken. Each is a register.
    """

    mask: Buffer
    bits: Buffer
    ties: Buffer
    wanted: Buffer


@macro
def _kernel(
    args: TopKArguments, logits: Buffer, starts: Buffer, ends: Buffer, out: Buffer, pdl: bool
) -> None:
    with T.Kernel(args.rows, threads=_THREADS, name="top_k_select") as row_index:
        T.annotate_min_blocks_per_sm(_CTAS_PER_SM)
        thread = T.get_thread_binding()
        keys = T.alloc_local((_THREAD_KEYS,), "uint32")
        query = pin(T.truncdiv(row_index, args.groups))
        groups = T.cast(args.groups, "int64")
        in_query = T.cast(row_index - query * args.groups, "int64")
        base = pin(T.cast(query, "int64") * T.cast(args.length, "int64") * groups + in_query)
        first_out = pin(T.cast(row_index, "int64") * T.cast(args.top_k, "int64"))
        wait_for_previous(pdl)
        start = pin(T.min(T.max(starts[query, 0], 0), args.length))
        end = pin(T.min(T.max(ends[query, 0], start), args.length))
        if end - start <= args.top_k:
            for iteration in T.unroll(ceil_div(args.top_k - thread, _THREADS), unroll_factor=1):
                rank = iteration * _THREADS + thread
                out[first_out + T.cast(rank, "int64"), 0] = T.Select(rank < end - start, start + rank, -1)
        else:
            origin = pin(start - (T.cast(base, "int32") + start & _VECTOR - 1))
            _select(_Row(logits, base, groups, start, end, origin, keys), args.top_k, out, first_out)


@macro
def _select(row: _Row, top_k: Expr, out: Buffer, first_out: Expr) -> None:
    listed = T.alloc_shared((_CHUNK,), "int32", scope="shared")
    warp_sums = T.alloc_shared((2, _WARPS), "int32", scope="shared")
    threshold = _Threshold(*[T.alloc_local((1,), dtype) for dtype in ("uint32", "uint32", "int32", "int32")])
    chunks, next_shift, is_listed = [T.alloc_local((1,), "int32") for _ in range(3)]
    first_entry = T.get_thread_binding() * _THREAD_KEYS
    threshold.mask[0] = T.uint32(0)
    threshold.bits[0] = T.uint32(0)
    threshold.ties[0] = row.end - row.start
    threshold.wanted[0] = top_k
    chunks[0] = ceil_div(row.end - row.origin, _CHUNK)
    next_shift[0] = _FIRST_SHIFT
    is_listed[0] = 0
    if chunks[0] == 1:
        row.load(0)

    while T.And(threshold.ties[0] > threshold.wanted[0], next_shift[0] > -_RADIX_BITS):
        # List the keys that can still win, once they fit a chunk.
        left = pin(top_k - threshold.wanted[0] + threshold.ties[0])
        if T.And(T.And(chunks[0] > 1, left <= _CHUNK), next_shift[0] < _FIRST_SHIFT):
            _compact(row, chunks[0], threshold, threshold.ties[0], warp_sums, partial(_list, row, listed))
            T.sync_threads()  # Wait for the whole list.
            row.gather(first_entry < left, partial(_entry, listed, left))
            chunks[0] = 1
            is_listed[0] = 1
        _narrow(row, chunks[0], threshold, pin(T.cast(T.max(next_shift[0], 0), "uint32")), warp_sums)
        next_shift[0] -= _RADIX_BITS

    write = partial(_write, row, listed, is_listed[0], out, first_out)
    _compact(row, chunks[0], threshold, threshold.wanted[0], warp_sums, write)


@macro
def _list(row: _Row, listed: Buffer, rank: Expr, chunk: Expr, j: Expr) -> None:
    listed[rank] = row.first_position(chunk) + j


def _entry(listed: Buffer, count: Expr, j: Expr) -> Expr:
    at = T.get_thread_binding() * _THREAD_KEYS + j
    return T.if_then_else(at < count, listed[at], -1)


@macro
def _write(
    row: _Row, listed: Buffer, is_listed: Expr, out: Buffer, first_out: Expr, rank: Expr, chunk: Expr, j: Expr
) -> None:
    entry = T.get_thread_binding() * _THREAD_KEYS + j
    position = T.if_then_else(is_listed != 0, listed[entry], row.first_position(chunk) + j)
    out[first_out + T.cast(rank, "int64"), 0] = position


@macro
def _scan(value: Expr, warp_sums: Buffer, buffer: Expr) -> tuple[Expr, Expr]:
    """Return the sum of a value over the threads before this one, and over all."""
    in_warp = pin(warp_prefix_sum(value))
    if lane_id() == WARP_SIZE - 1:
        warp_sums[buffer, warp_id()] = in_warp
    T.sync_threads()  # Wait for every warp's sum.
    of_warp = pin(T.if_then_else(lane_id() < _WARPS, warp_sums[buffer, lane_id()], 0))
    earlier = warp_redux(pin(T.Select(lane_id() < warp_id(), of_warp, 0)), "add")
    return pin(earlier + in_warp - value), warp_redux(of_warp, "add")


@macro
def _narrow(row: _Row, chunks: Expr, threshold: _Threshold, shift: Expr, warp_sums: Buffer) -> None:
    """Find the bits of the k-th key from ``shift`` on."""
    thread = T.get_thread_binding()
    bins = T.alloc_shared((_BINS,), "int32", scope="shared")
    found = T.alloc_shared((3,), "int32", scope="shared")
    counts = T.alloc_local((_THREAD_BINS,), "int32")

    # The histogram, with the largest keys in the first bin.
    for i in T.vectorized(_THREAD_BINS):
        bins[_THREAD_BINS * thread + i] = 0
    T.sync_threads()  # Wait for empty bins.
    for chunk in T.unroll(chunks, unroll_factor=1):
        if chunks > 1:
            row.load(chunk)
        if T.Or(row.keys[0] != T.uint32(0), thread == 0):  # Or else it has no keys.
            for j in T.unroll(_THREAD_KEYS):
                index = pin(T.cast(~row.keys[j] >> shift & T.uint32(_BINS - 1), "int32"))
                if row.keys[j] & threshold.mask[0] == threshold.bits[0]:
                    T.call_extern("int32", "atomicAdd", T.access_ptr(bins[index], "rw", 1), 1)
    T.sync_threads()  # Wait for all counts.

    # The bin in which the wanted keys end.
    for i in T.vectorized(_THREAD_BINS):
        counts[i] = bins[_THREAD_BINS * thread + i]
    own = [counts[i] for i in tuple(range(_THREAD_BINS))]
    earlier, _ = _scan(pin(sum(own)), warp_sums, 1)
    for i in tuple(range(_THREAD_BINS)):
        before = earlier + sum(own[:i])
        if T.And(before < threshold.wanted[0], threshold.wanted[0] <= before + own[i]):
            found[0] = _BINS - 1 - (_THREAD_BINS * thread + i)
            found[1] = threshold.wanted[0] - before
            found[2] = own[i]
    T.sync_threads()  # Wait for the thread that has that bin.
    threshold.mask[0] = threshold.mask[0] | T.uint32(_BINS - 1) << shift
    threshold.bits[0] = threshold.bits[0] | T.cast(found[0], "uint32") << shift
    threshold.wanted[0] = found[1]
    threshold.ties[0] = found[2]


@macro
def _compact(
    row: _Row, chunks: Expr, threshold: _Threshold, ties: Expr, warp_sums: Buffer, emit: Callable[..., None]
) -> None:
    """Call ``emit(rank, chunk, j)`` for the keys above the threshold and the first ``ties`` at it."""
    taken, equal = [T.alloc_local((1,), "uint32") for _ in range(2)]  # A bit for each of this thread's keys.
    passed = T.alloc_local((2,), "int32")  # The keys above and at the threshold, in earlier chunks.
    rank, room = [T.alloc_local((1,), "int32") for _ in range(2)]
    highest = pin(threshold.bits[0] | ~threshold.mask[0])
    for i in T.unroll(2):
        passed[i] = 0
    for chunk in T.unroll(chunks, unroll_factor=1):
        if chunks > 1:
            row.load(chunk)
        taken[0] = T.uint32(0)
        equal[0] = T.uint32(0)
        for j in tuple(range(_THREAD_KEYS)):
            if row.keys[j] > highest:
                taken[0] |= T.uint32(1 << j)
            if row.keys[j] >= threshold.bits[0]:
                equal[0] |= T.uint32(1 << j)
        equal[0] ^= taken[0]

        # One scan counts both kinds, in the halves of a word.
        earlier, total = _scan(pin(popcount(taken[0]) + (popcount(equal[0]) << 16)), warp_sums, chunk & 1)
        ties_before = pin(passed[1] + (earlier >> 16))
        rank[0] = passed[0] + (earlier & 0xFFFF) + T.min(ties_before, ties)
        room[0] = ties - ties_before
        while T.And(equal[0] != T.uint32(0), room[0] > 0):
            others = pin(equal[0] & equal[0] - T.uint32(1))
            taken[0] |= equal[0] ^ others
            equal[0] = others
            room[0] -= 1
        while taken[0] != T.uint32(0):
            emit(rank[0], chunk, pin(T.call_pure_extern("int32", "__ffs", taken[0]) - 1))
            taken[0] &= taken[0] - T.uint32(1)
            rank[0] += 1
        passed[0] += total & 0xFFFF
        passed[1] += total >> 16
