"""The streams' projection to logits, and their sum of squares, in one pass and as exact as float32.

The weight stays in registers: a warp holds 64 of its columns as MMA fragments, and a CTA streams tiles of 16
tokens past them. Each thread copies its own part of the next tile with ``cp.async``. The warps add up their
accumulators in shared memory, and the CTA writes partial sums for its split of the channels. The splits do
not depend on the number of tokens, so neither does a token's result.

Tensor cores multiply bfloat16, so any other operand is written as a sum of bfloat16 terms, and each pair of
terms that float32 could show gets an MMA. Both operands are read as whole vectors, which permutes K in the
same way for each.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import program
from tileops.sequence_modeling.kernels.call_spec import MHCPreCall, MHCPreInputs, Streams
from tileops.sequence_modeling.kernels.common import (
    both,
    inside,
    itemsize,
    load_if,
    matrix,
    put,
    token_count,
    widest_vector,
)
from tileops.sequence_modeling.kernels.mhc.routing import (
    COLUMNS,
    DOT,
    LOGITS,
    SQUARES,
    WARP_CHANNELS,
    PreVariant,
    is_logit,
    logit_index,
    splits_per_stream,
)
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, copy_async, wait_for_previous
from tileops.tiles.maths import upcast
from tileops.tiles.reduce import SUM, warp_reduce_array
from tileops.tiles.strided import View
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

_TILE = 16
_STAGES = 2
_N_STEPS = LOGITS // 8
_K_STEPS = WARP_CHANNELS // 16
_HELD = WARP_CHANNELS // 4
"""The channels of a row that a lane holds."""
_TERMS = {"bfloat16": 1, "float16": 2, "float32": 3}
_WARPS_PER_SM = {"bfloat16": 16, "float16": 8, "float32": 8}
"""As many as have registers for the terms."""
_HUGE = 2.0**127


def warp_candidates(call: MHCPreCall, *, backward: bool) -> Sequence[int]:
    """Return the warps that a CTA may have, the most first: those write the fewest partial sums."""
    _, channels, dtype = call.streams
    staged = _STAGES * _TILE * WARP_CHANNELS * itemsize(dtype) * (2 if backward else 1)
    bytes_per_warp = staged + 2 * _TILE * COLUMNS * 4
    useful = 2 * ceil_div(channels, WARP_CHANNELS) - 1
    most = min(_WARPS_PER_SM[dtype], call.smem_budget // bytes_per_warp, useful)
    return [warps for warps in (16, 8, 4, 2, 1) if warps <= most][:3]


class Projection:
    """The program, with its launch."""

    def __init__(self, variant: PreVariant, sm_count: int, *, backward: bool) -> None:
        streams = variant.streams
        self._program = mhc_projection(streams, variant.param_dtype, variant.warps, backward, variant.pdl)
        self._splits = streams.n * splits_per_stream(streams, variant.warps)
        self._groups = max(1, sm_count * (_WARPS_PER_SM[streams.dtype] // variant.warps) // self._splits)

    def __call__(self, inputs: MHCPreInputs, grad_layer_input: Tensor | None) -> Tensor:
        """Return the partial sums, ``[splits, tokens, COLUMNS]``. There must be a token."""
        streams = inputs.streams
        tokens = token_count(streams)
        partials = streams.new_empty((self._splits, tokens, COLUMNS), dtype=torch.float32)
        groups = min(self._groups, ceil_div(tokens, _TILE))
        arguments = _Arguments(streams, inputs.weight, grad_layer_input, partials, tokens, groups)
        self._program.on(streams)(*flatten(arguments))
        return partials


class _Arguments(NamedTuple):
    """For each split, ``groups`` CTAs take the tiles of tokens in turn."""

    streams: Pointer
    weight: Pointer
    grad_layer_input: Pointer
    partials: Pointer
    tokens: Int32
    groups: Int32


@program(EXPLICIT_PASSES, by_address=True)
def mhc_projection(streams: Streams, param_dtype: str, warps: int, backward: bool, pdl: bool) -> Any:
    return prim_func(_Arguments, partial(_project, streams, param_dtype, warps, backward, pdl))


class _Slice:
    """A thread's channels of one stream, as ``count`` vectors. The four lanes of a row take them in turn."""

    def __init__(self, streams: Streams, warps: int, block: Expr) -> None:
        self.vector = widest_vector(streams.dtype)
        self.count = _HELD // self.vector
        self._per_stream = streams.channels // self.vector
        self._per_cta = warps * 4 * self.count
        self._first = pin(block * self._per_cta + warp_id() * (4 * self.count) + lane_id() % 4)

    def column(self, at: Expr) -> Expr:
        return self._first + 4 * at

    def holds(self, at: Expr) -> Expr:
        return inside(self.column(at), self._per_stream, self._per_cta)


@macro
def _project(
    streams: Streams, param_dtype: str, warps: int, backward: bool, pdl: bool, args: _Arguments
) -> None:
    count, channels, dtype = streams
    vector = widest_vector(dtype)
    threads = warps * WARP_SIZE
    blocks = splits_per_stream(streams, warps)
    x_terms = _TERMS[dtype]
    w_terms = 1 if param_dtype == "bfloat16" else 3
    x = matrix(args.streams, channels, dtype, vector)
    grad = matrix(args.grad_layer_input, channels, dtype, vector)
    weight = matrix(args.weight, channels, param_dtype, vector)
    partials = matrix(args.partials, COLUMNS, "float32")
    grid = args.groups * (count * blocks)
    with T.Kernel(grid, threads=threads, prelude=mma.PRELUDE, name="mhc_projection") as cta:
        T.annotate_min_blocks_per_sm(_WARPS_PER_SM[dtype] // warps)
        operands = 2 if backward else 1
        staged = T.alloc_shared((_STAGES, operands, 2, _HELD // vector, threads, vector), dtype)
        of_warps = T.alloc_shared((2, warps, _TILE * COLUMNS), "float32")
        b = T.alloc_local((w_terms * _N_STEPS * _K_STEPS * 2,), "uint32")
        a = T.alloc_local((x_terms * _K_STEPS * 4,), "uint32")
        accumulator = T.alloc_local((_N_STEPS * 4,), "float32")
        moments = T.alloc_local((2 * operands,), "float32")  # For each of two rows, SQUARES and any DOT.

        # Prologue: start on the first tile, and load the weight.
        split = pin(cta % (count * blocks))
        group = pin(cta // (count * blocks))
        stream = pin(split // blocks)
        own = _Slice(streams, warps, split % blocks)
        sources = [(x, count, stream), (grad, 1, 0)][:operands]
        tiles = pin(T.ceildiv(T.ceildiv(args.tokens, _TILE) - group, args.groups))
        wait_for_previous(pdl)
        _stage(staged, 0, sources, own, group * _TILE, args.tokens)
        T.ptx_commit_group()
        _load_weight(b, weight, own, stream, count, w_terms)

        for iteration in T.serial(tiles):
            first = pin((iteration * args.groups + group) * _TILE)
            stage = pin(iteration & 1)
            if iteration + 1 < tiles:
                _stage(staged, 1 - stage, sources, own, first + args.groups * _TILE, args.tokens)
            T.ptx_commit_group()
            T.ptx_wait_group(1)  # Wait for this thread's copies of this tile.
            _read_tile(a, moments, staged, stage, own, x_terms)

            # The smallest terms come first, since tensor cores truncate each sum to the accumulator's size.
            T.clear(accumulator)
            for x_term, w_term in _pairs(x_terms, w_terms):
                for k_step in T.unroll(_K_STEPS):
                    for n_step in T.unroll(_N_STEPS):
                        T.ptx_mma(
                            *("float32", "m16n8k16", "row", "col", "bf16", "bf16", "fp32"),
                            *(a.data, (x_term * _K_STEPS + k_step) * 4),
                            *(b.data, ((w_term * _N_STEPS + n_step) * _K_STEPS + k_step) * 2),
                            *(accumulator.data, n_step * 4, T.bool(False)),
                        )

            # Add up the warps' sums. Their buffers alternate, so one barrier an iteration is enough.
            _publish(of_warps, stage, accumulator, moments)
            T.sync_threads()  # Wait for every warp's sums.
            left = pin(T.min(args.tokens - first, _TILE) * COLUMNS)
            for step in T.unroll(ceil_div(_TILE * COLUMNS, threads)):
                at = step * threads + T.get_thread_binding()
                if at < left:
                    sums = [of_warps[stage, warp, at] for warp in range(warps)]
                    put(partials, (T.cast(split, "int64") * args.tokens + first, at), sum(sums[1:], sums[0]))


def _pairs(x_terms: int, w_terms: int) -> tuple[tuple[int, int], ...]:
    """Return the pairs of terms whose product is at least 2^-16 of the whole, the smallest first."""
    pairs = [(i, j) for i in range(x_terms) for j in range(w_terms) if i + j < 3]
    return tuple(sorted(pairs, key=sum, reverse=True))


def _terms(low: Expr, high: Expr, count: int, excess: tuple[Expr, Expr] | None = None) -> list[Expr]:
    """Return two float32 values as ``count`` packed pairs of bfloat16. The last also has any ``excess``."""
    words = []
    for _ in range(count - 1):
        words.append(pin(mma.pack("bfloat16", low, high)))
        low = pin(low - T.reinterpret(words[-1] << 16, "float32"))
        high = pin(high - T.reinterpret(words[-1] & T.uint32(0xFFFF0000), "float32"))
    if excess is not None:
        low, high = low + excess[0], high + excess[1]
    return [*words, pin(mma.pack("bfloat16", low, high))]


def _weight_terms(low: Expr, high: Expr, count: int) -> list[Expr]:
    """`_terms`, with an infinity in the last alone: that meets only the streams' first, and makes no NaN."""
    if count == 1:
        return _terms(low, high, count)
    zero = T.float32(0)
    ordinary = [pin(T.Select(T.abs(value) < _HUGE, value, zero)) for value in (low, high)]
    return _terms(ordinary[0], ordinary[1], count, (low - ordinary[0], high - ordinary[1]))


@macro
def _load_weight(b: Buffer, weight: View, own: _Slice, stream: Expr, count: int, terms: int) -> None:
    values = T.alloc_local((_N_STEPS * _HELD,), weight.vectors.dtype)
    for n_step in T.unroll(_N_STEPS):
        column = n_step * 8 + lane_id() // 4
        row = pin(logit_index(column, count) * count + stream)
        for at in T.unroll(own.count):
            used = both(is_logit(column, count), own.holds(at))
            load_if(used, weight, (row, own.column(at)), values, n_step * _HELD + at * own.vector)
    for pair in T.unroll(_N_STEPS * _HELD // 2):
        words = _weight_terms(upcast(values[2 * pair]), upcast(values[2 * pair + 1]), terms)
        for term in tuple(range(terms)):
            b[term * (_N_STEPS * _HELD // 2) + pair] = words[term]


@macro
def _stage(
    staged: Buffer, stage: Expr, sources: list[tuple[View, int, Expr]], own: _Slice, first: Expr, tokens: Expr
) -> None:
    """Copy this thread's part of a tile. Rows past the last token repeat it.

    A source is a matrix, with how many rows a token has there, and which of those to read.
    """
    for half in T.unroll(2):
        token = pin(T.min(first + half * 8 + lane_id() // 4, tokens - 1))
        for operand in tuple(range(len(sources))):
            source, rows, row = sources[operand]
            for at in T.unroll(own.count):
                if own.holds(at):
                    target = (stage, operand, half, at, T.get_thread_binding(), 0)
                    offset = source.offset((token * rows + row, own.column(at)))
                    copy_async(staged, target, source.vectors, (offset, 0), own.vector)


@macro
def _read_tile(a: Buffer, moments: Buffer, staged: Buffer, stage: Expr, own: _Slice, terms: int) -> None:
    """Make the A fragments of a staged tile, and sum its rows' products with each operand."""
    operands = int(staged.shape[1])
    values = T.alloc_local((operands, own.vector), staged.dtype)
    T.clear(moments)
    for half in T.unroll(2):
        for at in T.unroll(own.count):
            for operand in T.unroll(operands):
                if own.holds(at):
                    for v in T.vectorized(own.vector):
                        values[operand, v] = staged[stage, operand, half, at, T.get_thread_binding(), v]
                else:
                    for v in T.vectorized(own.vector):
                        values[operand, v] = 0
                for v in T.unroll(own.vector):
                    moments[half * operands + operand] += upcast(values[0, v]) * upcast(values[operand, v])
            for pair in T.unroll(own.vector // 2):
                words = _terms(upcast(values[0, 2 * pair]), upcast(values[0, 2 * pair + 1]), terms)
                for term in tuple(range(terms)):
                    a[term * _HELD + at * own.vector + 2 * pair + half] = words[term]
    warp_reduce_array(moments, SUM, 4)


@macro
def _publish(of_warps: Buffer, stage: Expr, accumulator: Buffer, moments: Buffer) -> None:
    operands = int(moments.shape[0]) // 2
    for half in T.unroll(2):
        row = (half * 8 + lane_id() // 4) * COLUMNS
        for n_step in T.unroll(_N_STEPS):
            column = n_step * 8 + lane_id() % 4 * 2
            for v in T.vectorized(2):
                of_warps[stage, warp_id(), row + column + v] = accumulator[n_step * 4 + half * 2 + v]
        if lane_id() % 4 == 0:
            of_warps[stage, warp_id(), row + SQUARES] = moments[half * operands]
            of_warps[stage, warp_id(), row + DOT] = moments[half * 2 + 1] if operands == 2 else T.float32(0)
