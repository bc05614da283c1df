"""The gradients of the streams and of the weight, in one pass over the streams.

A thread keeps four columns of the weight, and of its gradient, in registers, and walks over tokens. Both
products run on CUDA cores in float32. Tiles of 8 tokens arrive by ``cp.async``, with their coefficients,
which all threads read as broadcasts. Several groups of CTAs share out the tiles, and a second kernel adds up
their few, long partial sums in a fixed order.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import program
from tileops.sequence_modeling.kernels.call_spec import MHCPreCall, MHCPreInputs, Streams
from tileops.sequence_modeling.kernels.common import flat_thread, inside, matrix, store_rounded
from tileops.sequence_modeling.kernels.mhc.routing import LOGITS, POST, PRE, SIDE
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, copy_async, wait_for_previous
from tileops.tiles.maths import upcast
from tileops.tiles.strided import View

# A token's coefficients. Those before OF_GRAD multiply rows of the weight, in the order of `routing`.
OF_GRAD = LOGITS
"""For each stream, the factor of the gradient of the layer's input."""
OF_STREAM = OF_GRAD + SIDE
"""The factor of the stream itself, which comes from the norm. It is repeated to the end."""
COEFFICIENTS = OF_STREAM + SIDE

_THREADS = 128
_CTAS_PER_SM = 2
_VECTOR = 4
_TILE = 8


class StreamGradients:
    """Both programs, with their launches."""

    def __init__(self, call: MHCPreCall) -> None:
        count, channels, _ = call.streams
        self._program = mhc_stream_gradients(call.streams, call.param_dtype, call.pdl)
        self._sum = mhc_weight_sum(call.streams, call.param_dtype, call.pdl)
        self._groups = max(1, _CTAS_PER_SM * call.sm_count // ceil_div(count * channels, _THREADS * _VECTOR))

    def __call__(
        self, inputs: MHCPreInputs, grad_layer: Tensor, coefficients: Tensor
    ) -> tuple[Tensor, Tensor]:
        streams, weight, _, _ = inputs
        tokens = coefficients.shape[0]
        groups = min(self._groups, ceil_div(tokens, _TILE))
        grad_streams = streams.new_empty(streams.shape)
        grad_weight = weight.new_empty(weight.shape)
        sums = weight.new_empty((groups, *weight.shape), dtype=torch.float32)
        if tokens:
            arguments = _Arguments(
                streams, weight, grad_layer, coefficients, grad_streams, sums, tokens, groups
            )
            self._program.on(streams)(*flatten(arguments))
        self._sum.on(streams)(*flatten(_SumArguments(sums, grad_weight, groups)))
        return grad_streams, grad_weight


class _Arguments(NamedTuple):
    streams: Pointer
    weight: Pointer
    grad_layer_input: Pointer
    coefficients: Pointer
    grad_streams: Pointer
    sums: Pointer
    tokens: Int32
    groups: Int32


class _SumArguments(NamedTuple):
    sums: Pointer
    grad_weight: Pointer
    groups: Int32


@program(EXPLICIT_PASSES, by_address=True)
def mhc_stream_gradients(streams: Streams, param_dtype: str, pdl: bool) -> Any:
    return prim_func(_Arguments, partial(_stream_gradients, streams, param_dtype, pdl))


@program(EXPLICIT_PASSES, by_address=True)
def mhc_weight_sum(streams: Streams, param_dtype: str, pdl: bool) -> Any:
    return prim_func(_SumArguments, partial(_weight_sum, streams, param_dtype, pdl))


def _first_coefficients(count: int) -> tuple[int, ...]:
    """Return where the coefficients of each run of ``count`` rows of the weight start."""
    return (PRE, POST, *range(0, count * SIDE, SIDE))


@macro
def _stream_gradients(streams: Streams, param_dtype: str, pdl: bool, args: _Arguments) -> None:
    count, channels, dtype = streams
    width = count * channels
    rows = count * (count + 2)
    blocks = ceil_div(width, _THREADS * _VECTOR)
    x = matrix(args.streams, width, dtype, _VECTOR)
    grad = matrix(args.grad_layer_input, channels, dtype, _VECTOR)
    weight = matrix(args.weight, width, param_dtype, _VECTOR)
    coefficients = matrix(args.coefficients, COEFFICIENTS, "float32", SIDE)
    grad_x = matrix(args.grad_streams, width, dtype, _VECTOR)
    sums = matrix(args.sums, width, "float32", _VECTOR)
    with T.Kernel(args.groups * blocks, threads=_THREADS, name="mhc_stream_gradients") as cta:
        T.annotate_min_blocks_per_sm(_CTAS_PER_SM)
        staged = T.alloc_shared((2, 2, _TILE, _THREADS, _VECTOR), dtype)
        factors = T.alloc_shared((2, _TILE, COEFFICIENTS), "float32")
        loaded = T.alloc_local((rows * _VECTOR,), param_dtype)
        weights, accumulator = [T.alloc_local((rows * _VECTOR,), "float32") for _ in range(2)]
        values, grads = [T.alloc_local((_VECTOR,), dtype) for _ in range(2)]
        run = T.alloc_local((SIDE,), "float32")
        total = T.alloc_local((_VECTOR,), "float32")

        # Prologue. Threads past the last column repeat it, and store nothing.
        thread = T.get_thread_binding()
        group = pin(cta // blocks)
        unclamped = cta % blocks * _THREADS + thread
        stores = inside(unclamped, width // _VECTOR, _THREADS)
        column = pin(T.min(unclamped, width // _VECTOR - 1))
        stream = pin(column // (channels // _VECTOR))
        sources = (x, column), (grad, pin(column % (channels // _VECTOR)))
        tiles = pin(T.ceildiv(T.ceildiv(args.tokens, _TILE) - group, args.groups))
        wait_for_previous(pdl)  # Wait for the coefficients.
        _stage(staged, factors, 0, sources, coefficients, group * _TILE, args.tokens)
        for row in T.unroll(rows):
            weight.load((row, column), loaded, row * _VECTOR)
        for i in T.unroll(rows * _VECTOR):
            weights[i] = upcast(loaded[i])
        T.clear(accumulator)

        for iteration in T.serial(tiles):
            first = pin((iteration * args.groups + group) * _TILE)
            stage = pin(iteration & 1)
            T.ptx_wait_group(0)
            T.sync_threads()  # Wait for all copies of this tile, and until no thread reads the one before.
            if iteration + 1 < tiles:
                _stage(
                    staged,
                    factors,
                    1 - stage,
                    sources,
                    coefficients,
                    first + args.groups * _TILE,
                    args.tokens,
                )
            for token in T.unroll(pin(T.min(args.tokens - first, _TILE)), unroll_factor=1):
                for v in T.vectorized(_VECTOR):
                    values[v] = staged[stage, 0, token, thread, v]
                for v in T.vectorized(_VECTOR):
                    grads[v] = staged[stage, 1, token, thread, v]
                of_grad = pin(factors[stage, token, OF_GRAD + stream])
                of_stream = pin(factors[stage, token, OF_STREAM])
                for v in T.unroll(_VECTOR):
                    total[v] = of_grad * upcast(grads[v]) + of_stream * upcast(values[v])
                for at, start in tuple(enumerate(_first_coefficients(count))):
                    for j in T.vectorized(SIDE):
                        run[j] = factors[stage, token, start + j]
                    for j in T.unroll(count):
                        for v in T.unroll(_VECTOR):
                            total[v] += run[j] * weights[(at * count + j) * _VECTOR + v]
                            accumulator[(at * count + j) * _VECTOR + v] += run[j] * upcast(values[v])
                if stores:
                    store_rounded(grad_x, (first + token, column), total)

        # Epilogue.
        if stores:
            for row in T.unroll(rows):
                sums.store((group * rows + row, column), accumulator, row * _VECTOR)


@macro
def _stage(
    staged: Buffer,
    factors: Buffer,
    stage: Expr,
    sources: tuple[tuple[View, Expr], ...],
    coefficients: View,
    first: Expr,
    tokens: Expr,
) -> None:
    """Copy a tile: this thread's column of each source, and a share of the coefficients."""
    thread = T.get_thread_binding()
    for token in T.unroll(_TILE):
        if first + token < tokens:
            for operand in tuple(range(len(sources))):
                source, column = sources[operand]
                offset = source.offset((first + token, column))
                copy_async(staged, (stage, operand, token, thread, 0), source.vectors, (offset, 0), _VECTOR)
    row = thread // (COEFFICIENTS // SIDE)
    run = thread % (COEFFICIENTS // SIDE)
    if row < T.min(tokens - first, _TILE):
        start = coefficients.offset((first + row, run))
        copy_async(factors, (stage, row, run * SIDE), coefficients.vectors, (start, 0), SIDE)
    T.ptx_commit_group()


@macro
def _weight_sum(streams: Streams, param_dtype: str, pdl: bool, args: _SumArguments) -> None:
    count, channels, _ = streams
    size = count * (count + 2) * count * channels
    sums = matrix(args.sums, size, "float32", _VECTOR)
    grad_weight = matrix(args.grad_weight, size, param_dtype, _VECTOR)
    with T.Kernel(ceil_div(size, _THREADS * _VECTOR), threads=_THREADS, name="mhc_weight_sum") as cta:
        loaded, total = [T.alloc_local((_VECTOR,), "float32") for _ in range(2)]
        column = pin(flat_thread(cta, _THREADS))
        wait_for_previous(pdl)  # Wait for the partial sums.
        if column < size // _VECTOR:
            T.clear(total)
            for group in T.serial(args.groups):
                sums.load((group, column), loaded)
                for v in T.unroll(_VECTOR):
                    total[v] += loaded[v]
            store_rounded(grad_weight, (0, column), total)
