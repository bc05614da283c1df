"""An exact top-k of each row's range, by radix select. A CTA takes a row.

Floats are mapped to integer keys of the same order. Up to three passes over the row each build a histogram of
the next 11 bits in shared memory, and narrow down the k-th key. A last pass writes out, in their order, the
positions above that key and the first of those equal to it. So no result depends on the order of the atomics.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.attention.kernels.call_spec import TopKSelectFwdInterface
from tileops.core import Kernel, program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.reduce import warp_prefix_sum
from tileops.tiles.warp import WARP_SIZE, ballot, lane_id, popcount, rank_in, warp_id

_THREADS = 1024
_BINS = 2 * _THREADS
_FIRST_SHIFT = 21
_RADIX_BITS = 11
_THREAD_KEYS = 8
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
    """Positions ``start`` to ``end`` of a row, whose position ``i`` is ``logits[base + i * stride]``."""

    logits: Buffer
    base: Expr
    stride: Expr
    start: Expr
    end: Expr

    @property
    def chunks(self) -> Expr:
        return ceil_div(self.end - self.start, _CHUNK)

    def position(self, chunk: Expr, j: Expr) -> Expr:
        """Return the position of one of this thread's keys. A warp has consecutive ones."""
        return self.start + chunk * _CHUNK + (warp_id() * _THREAD_KEYS + j) * WARP_SIZE + lane_id()

    @macro
    def load(self, keys: Buffer, chunk: Expr) -> None:
        """Load this thread's keys of a chunk. Past the end they are 0, which is below that of any float."""
        values = T.alloc_local((_THREAD_KEYS,), "float32")
        for j in T.unroll(_THREAD_KEYS):
            at = T.cast(T.min(self.position(chunk, j), self.end - 1), "int64")
            values[j] = self.logits[self.base + at * self.stride, 0]
        for j in T.unroll(_THREAD_KEYS):
            keys[j] = T.Select(self.position(chunk, j) < self.end, _key_of(values[j]), T.uint32(0))


def _key_of(value: Expr) -> Expr:
    """Both zeros have one key, and any NaN has the largest."""
    magnitude = T.reinterpret(value, "uint32") & T.uint32(2**31 - 1)
    ordered = T.Select(value < 0, T.uint32(2**31) - magnitude, T.uint32(2**31) + magnitude)
    return T.Select(magnitude > T.uint32(0x7F800000), T.uint32(2**32 - 1), ordered)


@macro
def _kernel(
    args: TopKArguments, logits: Buffer, starts: Buffer, ends: Buffer, out: Buffer, pdl: bool
) -> None:
    with T.Kernel(args.rows, threads=_THREADS, name="top_k_select") as row_index:
        thread = T.get_thread_binding()
        warp_sums = T.alloc_shared((2, WARP_SIZE), "int32", scope="shared")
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
            row = _Row(logits, base, groups, start, end)
            mask, threshold, ties = _find_threshold(row, args.top_k, warp_sums)
            _write_positions(row, mask, threshold, ties, warp_sums, out, first_out)


@macro
def _sum_of_earlier_warps(of_warp: Expr, warp_sums: Buffer, buffer: Expr) -> tuple[Expr, Expr]:
    """Return the sum of a value over the warps before this one, and over all."""
    if lane_id() == 0:
        warp_sums[buffer, warp_id()] = of_warp
    T.sync_threads()  # Wait for every warp's value.
    through = pin(warp_prefix_sum(pin(warp_sums[buffer, lane_id()])))
    return pin(T.shfl_sync(through, warp_id()) - of_warp), pin(T.shfl_sync(through, WARP_SIZE - 1))


@macro
def _find_threshold(row: _Row, top_k: Expr, warp_sums: Buffer) -> tuple[Expr, Expr, Expr]:
    """Return a mask of leading bits, those bits of the k-th key, and how many keys with them are taken."""
    thread = T.get_thread_binding()
    bins = T.alloc_shared((_BINS,), "int32", scope="shared")
    found = T.alloc_shared((3,), "int32", scope="shared")
    keys = T.alloc_local((_THREAD_KEYS,), "uint32")
    mask = T.alloc_local((1,), "uint32")
    threshold = T.alloc_local((1,), "uint32")
    wanted = T.alloc_local((1,), "int32")  # Of the keys whose leading bits are those of the threshold.
    candidates = T.alloc_local((1,), "int32")  # How many such there are.
    next_shift = T.alloc_local((1,), "int32")
    mask[0] = T.uint32(0)
    threshold[0] = T.uint32(0)
    wanted[0] = top_k
    candidates[0] = row.end - row.start
    next_shift[0] = _FIRST_SHIFT
    while T.And(candidates[0] > wanted[0], next_shift[0] > -_RADIX_BITS):
        shift = pin(T.cast(T.max(next_shift[0], 0), "uint32"))

        # The histogram, with the largest keys in the first bin.
        for i in T.unroll(2):
            bins[2 * thread + i] = 0
        T.sync_threads()  # Wait for empty bins.
        for chunk in T.unroll(row.chunks, unroll_factor=1):
            row.load(keys, chunk)
            for j in T.unroll(_THREAD_KEYS):
                index = pin(T.cast(~keys[j] >> shift & T.uint32(_BINS - 1), "int32"))
                if keys[j] & mask[0] == threshold[0]:
                    T.call_extern("int32", "atomicAdd", T.access_ptr(bins[index], "rw", 1), 1)
        T.sync_threads()  # Wait for all counts.

        # The bin in which the wanted keys end. Each thread looks at two.
        counts = [pin(bins[2 * thread + i]) for i in (0, 1)]
        through = pin(warp_prefix_sum(pin(counts[0] + counts[1])))
        earlier, _ = _sum_of_earlier_warps(pin(T.shfl_sync(through, WARP_SIZE - 1)), warp_sums, 0)
        for i in (0, 1):
            before = earlier + through - sum(counts[i:])
            if T.And(before < wanted[0], wanted[0] <= before + counts[i]):
                found[0] = _BINS - 1 - (2 * thread + i)
                found[1] = wanted[0] - before
                found[2] = counts[i]
        T.sync_threads()  # Wait for the thread that has that bin.
        mask[0] = mask[0] | T.uint32(_BINS - 1) << shift
        threshold[0] = threshold[0] | T.cast(found[0], "uint32") << shift
        wanted[0] = found[1]
        candidates[0] = found[2]
        next_shift[0] -= _RADIX_BITS
    return mask[0], threshold[0], wanted[0]


@macro
def _write_positions(
    row: _Row, mask: Expr, threshold: Expr, ties: Expr, warp_sums: Buffer, out: Buffer, first_out: Expr
) -> None:
    """Write the positions above the threshold and the first ``ties`` at it. One scan counts both kinds."""
    keys = T.alloc_local((_THREAD_KEYS,), "uint32")
    ranks = T.alloc_local((_THREAD_KEYS,), "int32")  # Keys above in the low 16 bits, and ties in the high.
    of_warp = T.alloc_local((1,), "int32")
    passed = T.alloc_local((2,), "int32")  # The same two counts, of earlier chunks.
    for i in T.unroll(2):
        passed[i] = 0
    for chunk in T.unroll(row.chunks, unroll_factor=1):
        row.load(keys, chunk)
        of_warp[0] = 0
        for j in T.unroll(_THREAD_KEYS):
            above = ballot(keys[j] & mask > threshold)
            equal = ballot(keys[j] & mask == threshold)
            ranks[j] = of_warp[0] + rank_in(above) + (rank_in(equal) << 16)
            of_warp[0] += popcount(above) + (popcount(equal) << 16)
        earlier, total = _sum_of_earlier_warps(of_warp[0], warp_sums, chunk & 1)
        for j in T.unroll(_THREAD_KEYS):
            above_before = passed[0] + (earlier + ranks[j] & 0xFFFF)
            ties_before = passed[1] + (earlier + ranks[j] >> 16)
            if T.Or(keys[j] & mask > threshold, T.And(keys[j] & mask == threshold, ties_before < ties)):
                rank = T.cast(above_before + T.min(ties_before, ties), "int64")
                out[first_out + rank, 0] = row.position(chunk, j)
        passed[0] += total & 0xFFFF
        passed[1] += total >> 16
