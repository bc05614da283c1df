"""The gradients of Engram's convolution, in one pass over the incoming gradient.

A CTA has a warp for each stream, all on the same 128 channels, and takes runs of tokens in turn. A thread
walks a run backwards with two windows in registers: the convolution's inputs, which it makes again from the
value, and the gradients of its outputs. The warps add up their shares of the value's gradient in shared
memory. The gradients of a token's gate and factor are sums over channels, of which each warp writes its part.
"""

from functools import partial
from typing import Any, NamedTuple

from tileops.core import program
from tileops.sequence_modeling.kernels.common import both, inside, load_if, matrix
from tileops.sequence_modeling.kernels.engram.gate import (
    FACTOR,
    GATE,
    STATISTICS,
    EngramVariant,
    InputPointers,
    InputViews,
)
from tileops.sequence_modeling.kernels.engram.window import Filter, Runs, load_filter
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.activations import backpropagate
from tileops.tiles.arguments import Int32, Pointer, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import FLUSHING_PRELUDE, flushing_maths_for, upcast
from tileops.tiles.reduce import SUM, warp_reduce_array
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

_VECTOR = 4
BLOCK_CHANNELS = WARP_SIZE * _VECTOR
WARPS_PER_SM = 12
_STEPS = 32
_BATCH = 4
"""The tokens that a thread loads at once."""


def runs_of(variant: EngramVariant, batch: Expr, length: Expr) -> Runs:
    """Return the runs. A walk's first steps are past its run, and only fill the window of gradients."""
    return Runs(batch, length, variant.form.dilation, _STEPS - (variant.form.taps - 1))


class ConvBwdArguments(NamedTuple):
    """For each block of channels, ``groups`` CTAs share out the runs.

    Attributes:
        value_sums: The value's gradient, but for what reaches it through its mean square.
        gate_sums: For each token, stream and block, the gradients of GATE and FACTOR, in ``sum_dtype``.
        norm_sums: For each group, the gradient of ``conv_norm``.
        weight_sums: Likewise of ``conv_weight``.
    """

    inputs: InputPointers
    grad_y: Pointer
    statistics: Pointer
    value_sums: Pointer
    gate_sums: Pointer
    norm_sums: Pointer
    weight_sums: Pointer
    batch: Int32
    length: Int32
    groups: Int32


@program(EXPLICIT_PASSES, by_address=True)
def engram_conv_bwd(variant: EngramVariant) -> Any:
    return prim_func(ConvBwdArguments, partial(_conv_backward, variant))


class _Tensors:
    """`ConvBwdArguments` in a program."""

    def __init__(self, variant: EngramVariant, args: ConvBwdArguments) -> None:
        _, channels, dtype = variant.streams
        self.variant = variant
        self.length = args.length
        self.blocks = ceil_div(channels, BLOCK_CHANNELS)
        self.inputs = InputViews(args.inputs, variant, _VECTOR)
        self.grad_y = matrix(args.grad_y, channels, dtype, _VECTOR)
        self.statistics = matrix(args.statistics, STATISTICS, "float32", 2)
        self.value_sums = matrix(args.value_sums, channels, "float32", _VECTOR)
        self.gate_sums = matrix(args.gate_sums, 2 * self.blocks, variant.sum_dtype, 2)
        self.norm_sums = matrix(args.norm_sums, channels, "float32", _VECTOR)
        self.weight_sums = matrix(args.weight_sums, _VECTOR * variant.form.taps, "float32", _VECTOR)


class _Walk:
    """A thread's registers. Place 0 of a window is the latest token, and those after it go back in time."""

    def __init__(self, variant: EngramVariant) -> None:
        dtype = variant.streams.dtype
        taps = variant.form.taps
        self.values = T.alloc_local(((_BATCH + taps - 1) * _VECTOR,), dtype)
        self.gates = T.alloc_local(((_BATCH + taps - 1) * 2,), "float32")
        self.normed = T.alloc_local(((_BATCH + taps - 1) * _VECTOR,), "float32")
        self.grad_y = T.alloc_local((_BATCH * _VECTOR,), dtype)
        self.grad_convolved = T.alloc_local((taps, _VECTOR), "float32")
        self.grad_weight = T.alloc_local((taps * _VECTOR,), "float32")
        self.grad_norm = T.alloc_local((_VECTOR,), "float32")


@macro
def _conv_backward(variant: EngramVariant, args: ConvBwdArguments) -> None:
    count, channels, _ = variant.streams
    taps = variant.form.taps
    dilation = variant.form.dilation
    vectors = channels // _VECTOR
    tensors = _Tensors(variant, args)
    runs = runs_of(variant, args.batch, args.length)
    grid = args.groups * tensors.blocks
    with T.Kernel(grid, threads=count * WARP_SIZE, prelude=FLUSHING_PRELUDE, name="engram_conv_bwd") as cta:
        T.annotate_min_blocks_per_sm(WARPS_PER_SM // count)
        shares = T.alloc_shared((2, _BATCH, count, BLOCK_CHANNELS), "float32")
        walk = _Walk(variant)

        # Prologue. Lanes past the last channel repeat it, and count for nothing.
        group = pin(cta // tensors.blocks)
        block = pin(cta % tensors.blocks)
        holds = inside(block * WARP_SIZE + lane_id(), vectors, WARP_SIZE)
        column = pin(T.min(block * WARP_SIZE + lane_id(), vectors - 1))
        wait_for_previous(variant.pdl)  # Wait for the gates.
        own = load_filter(variant, tensors.inputs, _VECTOR, warp_id(), column)
        T.clear(walk.grad_weight)
        T.clear(walk.grad_norm)

        for walked in T.serial(pin(T.ceildiv(runs.count - group, args.groups))):
            # Start a walk, at the first batch of steps that has a token.
            start, first = runs.locate(walked * args.groups + group)
            batches = pin(
                T.ceildiv(T.min(T.ceildiv(T.max(args.length - first, 0), dilation), _STEPS), _BATCH)
            )
            T.clear(walk.grad_convolved)
            _load_values(tensors, own, walk, start, first + (batches * _BATCH - 1) * dilation, 0, taps - 1)

            for iteration in T.unroll(batches, unroll_factor=1):
                step = pin((batches - iteration) * _BATCH - 1)
                position = pin(first + step * dilation)
                stage = pin(iteration & 1)
                for i in T.unroll(_BATCH):
                    row = (start + position - i * dilation) * count + own.stream
                    exists = position - i * dilation < args.length
                    load_if(exists, tensors.grad_y, (row, column), walk.grad_y, i * _VECTOR)
                _load_values(tensors, own, walk, start, position, taps - 1, _BATCH)
                owned = [
                    T.And(position - i * dilation < args.length, step - i < runs.size) for i in range(_BATCH)
                ]
                for i in tuple(range(_BATCH)):
                    _convolved_gradient(variant, own, walk, i, position - i * dilation < args.length)
                    if owned[i]:
                        token = start + position - i * dilation
                        _own_token(tensors, own, walk, i, token, block, holds, shares, stage)
                _slide(walk, taps)

                # The buffers of the shares alternate, so one barrier an iteration is enough.
                T.sync_threads()  # Wait for every stream's shares.
                for i in tuple(range(_BATCH)):
                    if both(holds, T.And(owned[i], own.stream == i % count)):
                        _store_value_sum(tensors, shares, stage, i, start + position - i * dilation, column)
            T.sync_threads()  # The next walk starts with the first buffer.

        # Epilogue: store this CTA's sums for `column_sum`.
        if holds:
            tensors.norm_sums.store((group * count + own.stream, column), walk.grad_norm)
            for at in T.unroll(taps):
                row = (group * count + own.stream) * vectors + column
                tensors.weight_sums.store((row, at), walk.grad_weight, at * _VECTOR)


@macro
def _load_values(
    tensors: _Tensors, own: Filter, walk: _Walk, start: Expr, latest: Expr, first: int, count: int
) -> None:
    """Fill ``count`` places of the window from ``first`` on. Place 0 has the position ``latest``."""
    variant = tensors.variant
    positions = [latest - at * variant.form.dilation for at in range(first + count)]
    for at in tuple(range(first, first + count)):
        token = pin(start + T.max(T.min(positions[at], tensors.length - 1), 0))
        kept = variant.is_kept(tensors.inputs.mask, token)
        load_if(kept, tensors.inputs.value, (token, own.column), walk.values, at * _VECTOR)
        tensors.statistics.load((token * variant.streams.n + own.stream, 0), walk.gates, 2 * at)
    for at in tuple(range(first, first + count)):
        for v in T.unroll(_VECTOR):
            normed = walk.gates[2 * at + FACTOR] * upcast(walk.values[at * _VECTOR + v]) * own.norm[v]
            walk.normed[at * _VECTOR + v] = T.Select(positions[at] >= 0, normed, T.float32(0))


@macro
def _convolved_gradient(variant: EngramVariant, own: Filter, walk: _Walk, at: int, exists: Expr) -> None:
    """Push the gradient of a token's convolution into its window, whose last place is the earliest token."""
    taps = variant.form.taps
    for v in T.unroll(_VECTOR):
        window = [walk.normed[(at + lag) * _VECTOR + v] for lag in reversed(range(taps))]
        incoming = upcast(walk.grad_y[at * _VECTOR + v])
        grad = backpropagate(
            "silu", pin(own.apply(v, window)), incoming, flushing_maths_for(variant.streams.dtype)
        )
        for tap in T.unroll(taps - 1):
            walk.grad_convolved[tap, v] = walk.grad_convolved[tap + 1, v]
        walk.grad_convolved[taps - 1, v] = T.Select(exists, grad, T.float32(0))


@macro
def _own_token(
    tensors: _Tensors,
    own: Filter,
    walk: _Walk,
    at: int,
    token: Expr,
    block: Expr,
    holds: Expr,
    shares: Buffer,
    stage: Expr,
) -> None:
    """Take the gradients of a token of the run. The whole warp calls this."""
    taps = tensors.variant.form.taps
    gate = walk.gates[2 * at + GATE]
    factor = walk.gates[2 * at + FACTOR]
    sums = T.alloc_local((2,), tensors.variant.sum_dtype)
    share = T.alloc_local((_VECTOR,), "float32")
    T.clear(sums)
    for v in T.unroll(_VECTOR):
        value = upcast(walk.values[at * _VECTOR + v])
        incoming = upcast(walk.grad_y[at * _VECTOR + v])
        for tap in T.unroll(taps):
            seen = walk.normed[(at + taps - 1 - tap) * _VECTOR + v]
            walk.grad_weight[v * taps + tap] += walk.grad_convolved[taps - 1, v] * seen
        grad_normed = pin(own.apply(v, [walk.grad_convolved[tap, v] for tap in range(taps)]))
        walk.grad_norm[v] += grad_normed * (factor * value)
        sums[GATE] += T.cast(incoming, sums.dtype) * T.cast(value, sums.dtype)
        sums[FACTOR] += T.cast(grad_normed * own.norm[v], sums.dtype) * T.cast(value, sums.dtype)
        share[v] = gate * incoming + factor * (grad_normed * own.norm[v])
    for v in T.vectorized(_VECTOR):
        shares[stage, at, own.stream, lane_id() * _VECTOR + v] = share[v]
    if holds is not True:
        for i in T.unroll(2):
            sums[i] = T.Select(holds, sums[i], T.cast(0, sums.dtype))
    warp_reduce_array(sums, SUM)
    if lane_id() == 0:
        tensors.gate_sums.store((token * tensors.variant.streams.n + own.stream, block), sums)


@macro
def _slide(walk: _Walk, taps: int) -> None:
    """Move the places that the next batch starts with to the front."""
    for i in T.unroll((taps - 1) * _VECTOR):
        walk.values[i] = walk.values[_BATCH * _VECTOR + i]
        walk.normed[i] = walk.normed[_BATCH * _VECTOR + i]
    for i in T.unroll((taps - 1) * 2):
        walk.gates[i] = walk.gates[_BATCH * 2 + i]


@macro
def _store_value_sum(
    tensors: _Tensors, shares: Buffer, stage: Expr, at: int, token: Expr, column: Expr
) -> None:
    share, total = [T.alloc_local((_VECTOR,), "float32") for _ in range(2)]
    T.clear(total)
    for stream in T.unroll(tensors.variant.streams.n):
        for v in T.vectorized(_VECTOR):
            share[v] = shares[stage, at, stream, lane_id() * _VECTOR + v]
        for v in T.unroll(_VECTOR):
            total[v] += share[v]
    tensors.value_sums.store((token, column), total)
