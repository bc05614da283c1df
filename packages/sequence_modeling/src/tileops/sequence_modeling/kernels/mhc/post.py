"""The mixing of the streams with a layer's output, and its gradients, each in one pass over memory.

A thread holds the same vector of channels of every stream, and the token's coefficients, in registers. The
layer's output counts as one more source stream, whose row of the mixing matrix is ``post``. In the backward
pass a CTA takes a whole token, since the coefficients' gradients are sums over its channels.
"""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.sequence_modeling.kernels.call_spec import (
    MHCPostBwdInterface,
    MHCPostFwdInterface,
    MHCPostInputs,
    Streams,
)
from tileops.sequence_modeling.kernels.common import (
    ctas_for,
    flat_thread,
    inside,
    matrix,
    store_rounded,
    token_count,
    widest_vector,
)
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, round_up
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import upcast
from tileops.tiles.reduce import SUM, cta_reduce_array
from tileops.tiles.strided import View
from tileops.tiles.warp import WARP_SIZE

_THREADS = 128
_FORWARD_CTAS_PER_SM = 6
_BACKWARD_CTAS_PER_SM = 4


class MHCPostKernel(Kernel, MHCPostFwdInterface):
    """The forward pass."""

    replayable = True

    def __init__(self, streams: Streams, pdl: bool) -> None:
        self._program = mhc_post(streams, pdl)

    def forward(self, inputs: MHCPostInputs) -> Tensor:
        new_streams = inputs.streams.new_empty(inputs.streams.shape)
        arguments = _ForwardArguments(_Operands(*inputs), new_streams, token_count(new_streams))
        self._program.on(new_streams)(*flatten(arguments))
        return new_streams


class MHCPostBwdKernel(Kernel, MHCPostBwdInterface):
    """The backward pass."""

    replayable = True

    def __init__(self, streams: Streams, pdl: bool) -> None:
        self._program = mhc_post_bwd(streams, pdl)

    def forward(self, grad: Tensor, inputs: MHCPostInputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        grads = _Operands(*[tensor.new_empty(tensor.shape) for tensor in inputs])
        arguments = _BackwardArguments(grad, _Operands(*inputs), grads, token_count(grad))
        self._program.on(grad)(*flatten(arguments))
        return grads.layer_output, grads.streams, grads.post, grads.mix


class _Operands(NamedTuple):
    """The inputs, or their gradients."""

    layer_output: Pointer
    streams: Pointer
    post: Pointer
    mix: Pointer


class _ForwardArguments(NamedTuple):
    inputs: _Operands
    new_streams: Pointer
    tokens: Int32


class _BackwardArguments(NamedTuple):
    grad: Pointer
    inputs: _Operands
    grads: _Operands
    tokens: Int32


class _Sources:
    """`_Operands` in a program. Source ``i`` is a stream, or for ``i == count`` the layer's output."""

    def __init__(self, operands: _Operands, streams: Streams) -> None:
        count, channels, dtype = streams
        vector = widest_vector(dtype)
        scalars = count if count != 3 else 1  # A vector's length is a power of two.
        self._count = count
        self._vector = vector
        self._scalars = scalars
        self._streams = matrix(operands.streams, channels, dtype, vector)
        self._layer = matrix(operands.layer_output, channels, dtype, vector)
        self._mix = matrix(operands.mix, count, "float32", scalars)
        self._post = matrix(operands.post, count, "float32", scalars)

    def _row(self, i: int, token: Expr, of_streams: View, of_layer: View) -> tuple[View, Expr]:
        return (of_layer, token) if i == self._count else (of_streams, token * self._count + i)

    def load(self, token: Expr, column: Expr, values: Buffer) -> None:
        for i in range(self._count + 1):
            view, row = self._row(i, token, self._streams, self._layer)
            view.load((row, column), values, i * self._vector)

    def store(self, i: int, token: Expr, column: Expr, values: Buffer) -> None:
        view, row = self._row(i, token, self._streams, self._layer)
        store_rounded(view, (row, column), values)

    def move_coefficients(self, token: Expr, coefficients: Buffer, *, store: bool) -> None:
        """Load or store ``coefficients[i * count + j]``, the share of source ``i`` in new stream ``j``."""
        for i in range(self._count + 1):
            view, row = self._row(i, token, self._mix, self._post)
            for j in range(0, self._count, self._scalars):
                move = view.store if store else view.load
                move((row, j // self._scalars), coefficients, i * self._count + j)


@program(EXPLICIT_PASSES, by_address=True)
def mhc_post(streams: Streams, pdl: bool) -> Any:
    return prim_func(_ForwardArguments, partial(_forward, streams, pdl))


@program(EXPLICIT_PASSES, by_address=True)
def mhc_post_bwd(streams: Streams, pdl: bool) -> Any:
    return prim_func(_BackwardArguments, partial(_backward, streams, pdl))


@macro
def _forward(streams: Streams, pdl: bool, args: _ForwardArguments) -> None:
    count, channels, dtype = streams
    vector = widest_vector(dtype)
    vectors = channels // vector
    sources = _Sources(args.inputs, streams)
    new_streams = matrix(args.new_streams, channels, dtype, vector)
    with T.Kernel(ctas_for(args.tokens, vectors, _THREADS), threads=_THREADS, name="mhc_post") as cta:
        T.annotate_min_blocks_per_sm(_FORWARD_CTAS_PER_SM)
        values = T.alloc_local(((count + 1) * vector,), dtype)
        coefficients = T.alloc_local(((count + 1) * count,), "float32")
        results = T.alloc_local((vector,), "float32")
        token = pin(T.truncdiv(flat_thread(cta, _THREADS), vectors))
        column = pin(flat_thread(cta, _THREADS) - token * vectors)
        wait_for_previous(pdl)
        if token < args.tokens:
            sources.load(token, column, values)
            sources.move_coefficients(token, coefficients, store=False)
            for j in T.unroll(count):
                for v in T.unroll(vector):
                    terms = [
                        coefficients[i * count + j] * upcast(values[i * vector + v]) for i in range(count + 1)
                    ]
                    results[v] = sum(terms[1:], terms[0])
                store_rounded(new_streams, (token * count + j, column), results)


@macro
def _backward(streams: Streams, pdl: bool, args: _BackwardArguments) -> None:
    count, channels, dtype = streams
    vector = widest_vector(dtype)
    vectors = channels // vector
    threads = min(_THREADS, round_up(vectors, WARP_SIZE))
    sources = _Sources(args.inputs, streams)
    source_grads = _Sources(args.grads, streams)
    grad = matrix(args.grad, channels, dtype, vector)
    with T.Kernel(args.tokens, threads=threads, name="mhc_post_bwd") as token:
        T.annotate_min_blocks_per_sm(_BACKWARD_CTAS_PER_SM)
        values = T.alloc_local(((count + 1) * vector,), dtype)
        grads = T.alloc_local((count * vector,), dtype)
        coefficients, accumulator = [T.alloc_local(((count + 1) * count,), "float32") for _ in range(2)]
        results = T.alloc_local((vector,), "float32")

        # Prologue.
        wait_for_previous(pdl)
        sources.move_coefficients(token, coefficients, store=False)
        T.clear(accumulator)

        # Mainloop: store the sources' gradients, and accumulate the coefficients'.
        for iteration in T.unroll(ceil_div(vectors, threads), unroll_factor=1):
            column = iteration * threads + T.get_thread_binding()
            if inside(column, vectors, threads):
                sources.load(token, column, values)
                for j in T.unroll(count):
                    grad.load((token * count + j, column), grads, j * vector)
                for i in tuple(range(count + 1)):
                    for v in T.unroll(vector):
                        terms = [
                            coefficients[i * count + j] * upcast(grads[j * vector + v]) for j in range(count)
                        ]
                        results[v] = sum(terms[1:], terms[0])
                        source = upcast(values[i * vector + v])
                        for j in T.unroll(count):
                            accumulator[i * count + j] += source * upcast(grads[j * vector + v])
                    source_grads.store(i, token, column, results)

        # Epilogue.
        cta_reduce_array(accumulator, SUM, threads)
        if T.get_thread_binding() == 0:
            source_grads.move_coefficients(token, accumulator, store=True)
