"""Engram's gradients: `gate` again, `conv_backward`, and then the two kernels here.

The first takes the gradient of each gate back to its score, a thread for each token and stream. That leaves
four coefficients, of which the second makes the gradients of the streams, the key and the value, element by
element. There a thread keeps its channels, and so the sum behind the gradients of both norms' weights.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.core.common_programs import column_sum
from tileops.sequence_modeling.kernels.call_spec import (
    ROOT_FLOOR,
    EngramBwdInterface,
    EngramCall,
    EngramInputs,
)
from tileops.sequence_modeling.kernels.common import matrix, store_rounded, widest_vector
from tileops.sequence_modeling.kernels.engram.conv_backward import (
    BLOCK_CHANNELS,
    WARPS_PER_SM,
    ConvBwdArguments,
    engram_conv_bwd,
    runs_of,
)
from tileops.sequence_modeling.kernels.engram.gate import (
    FACTOR,
    GATE,
    GATED_RSTD,
    KEY_RSTD,
    QUERY_RSTD,
    SCORE,
    STATISTICS,
    EngramVariant,
    Gates,
    InputPointers,
    InputViews,
)
from tileops.tiles import Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Float32, Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import upcast

_THREADS = 128
_CTAS_PER_SM = 8
# A row's coefficients: the gradient of its dot product, and the share of the query, the key and the value in
# their own gradients, which comes from their norms.
_OF_DOT, _OF_QUERY, _OF_KEY, _OF_VALUE = range(4)
_COEFFICIENTS = 4


class EngramBwdKernel(Kernel, EngramBwdInterface):
    """The backward pass."""

    replayable = True

    def __init__(self, call: EngramCall) -> None:
        count, channels, dtype = call.streams
        self._variant = EngramVariant.of(call)
        self._gates = Gates(call, for_gradients=True)
        self._conv = engram_conv_bwd(self._variant)
        self._scores = engram_score_bwd(self._variant)
        self._inputs = engram_inputs_bwd(self._variant)
        self._sum = column_sum(dtype, call.pdl)
        self._eps = call.eps
        # Each of the two long kernels is one wave of CTAs.
        self._blocks = ceil_div(channels, BLOCK_CHANNELS)
        self._conv_groups = max(1, call.sm_count * (WARPS_PER_SM // count) // self._blocks)
        self._input_groups = max(1, call.sm_count * _CTAS_PER_SM // _input_blocks(self._variant))

    @classmethod
    def call_for(cls, call: EngramCall) -> EngramCall:
        return call

    def forward(self, grad_y: Tensor, inputs: EngramInputs) -> tuple[Tensor, ...]:
        batch, length, count, channels = grad_y.shape
        tokens = batch * length
        grads = InputPointers(*[tensor.new_empty(tensor.shape) for tensor in inputs[:-1]])
        conv_groups = min(self._conv_groups, runs_of(self._variant, batch, length).count)
        input_groups = min(self._input_groups, tokens)
        scratch = partial(grad_y.new_empty, dtype=torch.float32)
        norm_sums = scratch((conv_groups, count * channels))
        weight_sums = scratch((conv_groups, inputs.conv_weight.numel()))
        query_sums = scratch((input_groups, count * channels))
        key_sums = scratch((input_groups, count * channels))
        if tokens:
            pointers = InputPointers(*inputs)
            statistics = self._gates(inputs)
            value_sums = scratch((tokens, channels))
            gate_sums = scratch(
                (tokens * count, self._blocks, 2), dtype=getattr(torch, self._variant.sum_dtype)
            )
            coefficients = scratch((tokens * count, _COEFFICIENTS))
            sums = value_sums, gate_sums, norm_sums, weight_sums
            conv = ConvBwdArguments(pointers, grad_y, statistics, *sums, batch, length, conv_groups)
            self._conv.on(grad_y)(*flatten(conv))
            scores = _ScoreArguments(statistics, gate_sums, coefficients, tokens * count, self._eps)
            self._scores.on(grad_y)(*flatten(scores))
            sources = pointers, coefficients, value_sums
            last = _InputArguments(*sources, grads, query_sums, key_sums, tokens, input_groups)
            self._inputs.on(grad_y)(*flatten(last))
        add_up = self._sum.on(grad_y)
        add_up(query_sums, grads.query_norm, key_sums, grads.key_norm, 2, input_groups, count * channels)
        for partials, total in ((norm_sums, grads.conv_norm), (weight_sums, grads.conv_weight)):
            add_up(partials, total, partials, total, 1, conv_groups, total.numel())
        return grads[:-1]


class _ScoreArguments(NamedTuple):
    statistics: Pointer
    gate_sums: Pointer
    coefficients: Pointer
    rows: Int32
    eps: Float32


class _InputArguments(NamedTuple):
    """For each block of channels, ``groups`` CTAs take the tokens in turn. The last sums have a row each."""

    inputs: InputPointers
    coefficients: Pointer
    value_sums: Pointer
    grads: InputPointers
    query_sums: Pointer
    key_sums: Pointer
    tokens: Int32
    groups: Int32


@program(EXPLICIT_PASSES, by_address=True)
def engram_score_bwd(variant: EngramVariant) -> Any:
    return prim_func(_ScoreArguments, partial(_score_backward, variant))


@program(EXPLICIT_PASSES, by_address=True)
def engram_inputs_bwd(variant: EngramVariant) -> Any:
    return prim_func(_InputArguments, partial(_inputs_backward, variant))


@macro
def _score_backward(variant: EngramVariant, args: _ScoreArguments) -> None:
    channels = variant.streams.channels
    blocks = ceil_div(channels, BLOCK_CHANNELS)
    statistics = matrix(args.statistics, STATISTICS, "float32")
    gate_sums = matrix(args.gate_sums, 2 * blocks, variant.sum_dtype, 2)
    coefficients = matrix(args.coefficients, _COEFFICIENTS, "float32", _COEFFICIENTS)
    with T.Kernel(T.ceildiv(args.rows, _THREADS), threads=_THREADS, name="engram_score_bwd") as cta:
        loaded, grads = [T.alloc_local((2,), variant.sum_dtype) for _ in range(2)]
        results = T.alloc_local((_COEFFICIENTS,), "float32")
        row = cta * _THREADS + T.get_thread_binding()
        wait_for_previous(variant.pdl)  # Wait for the partial sums.
        if row < args.rows:
            found = [pin(statistics[row, at]) for at in range(STATISTICS)]
            T.clear(grads)
            for block in T.serial(blocks):
                gate_sums.load((row, block), loaded)
                for at in T.unroll(2):
                    grads[at] += loaded[at]

            # Only through eps does the factor depend on the gate.
            rstd = found[GATED_RSTD]
            grad_factor = upcast(grads[FACTOR])
            grad_gate = upcast(grads[GATE]) + grad_factor * (args.eps * rstd * rstd * rstd)
            grad_logit = grad_gate * (found[GATE] * (1 - found[GATE]))
            grad_score = pin(
                _root_backward(found[SCORE], grad_logit) if variant.form.signed_sqrt else grad_logit
            )
            through_norms = grad_score * found[SCORE] * (-1 / channels)
            results[_OF_DOT] = grad_score * found[QUERY_RSTD] * found[KEY_RSTD] * channels**-0.5
            results[_OF_QUERY] = through_norms * (found[QUERY_RSTD] * found[QUERY_RSTD])
            results[_OF_KEY] = through_norms * (found[KEY_RSTD] * found[KEY_RSTD])
            factor = found[FACTOR]
            results[_OF_VALUE] = grad_factor * (factor * factor * factor) * (-1 / channels)
            coefficients.store((row, 0), results)


def _root_backward(score: Expr, grad: Expr) -> Expr:
    return T.Select(T.abs(score) < ROOT_FLOOR, T.float32(0), 0.5 * grad * T.rsqrt(T.abs(score)))


def _input_blocks(variant: EngramVariant) -> int:
    """Return how many CTAs cover a token's streams, and its value as one stream more."""
    count, channels, dtype = variant.streams
    return ceil_div((count + 1) * channels // widest_vector(dtype), _THREADS)


class _InputTensors:
    """`_InputArguments` in a program."""

    def __init__(self, variant: EngramVariant, args: _InputArguments) -> None:
        _, channels, dtype = variant.streams
        self.vector = widest_vector(dtype)
        self.inputs = InputViews(args.inputs, variant, self.vector)
        self.grads = InputViews(args.grads, variant, self.vector)
        self.coefficients = matrix(args.coefficients, _COEFFICIENTS, "float32", _COEFFICIENTS)
        self.value_sums = matrix(args.value_sums, channels, "float32", self.vector)
        self.query_sums = matrix(args.query_sums, channels, "float32", self.vector)
        self.key_sums = matrix(args.key_sums, channels, "float32", self.vector)
        self.groups = args.groups


@macro
def _inputs_backward(variant: EngramVariant, args: _InputArguments) -> None:
    count, channels, _ = variant.streams
    blocks = _input_blocks(variant)
    tensors = _InputTensors(variant, args)
    with T.Kernel(args.groups * blocks, threads=_THREADS, name="engram_inputs_bwd") as cta:
        T.annotate_min_blocks_per_sm(_CTAS_PER_SM)
        at = cta % blocks * _THREADS + T.get_thread_binding()
        stream = pin(at // (channels // tensors.vector))
        column = pin(at % (channels // tensors.vector))
        group = pin(cta // blocks)
        tokens = pin(T.ceildiv(args.tokens - group, args.groups))
        wait_for_previous(variant.pdl)  # Wait for the coefficients.
        if stream < count:
            _query_and_key(variant, tensors, stream, column, group, tokens)
        elif stream == count:
            _value(variant, tensors, column, group, tokens)


@macro
def _query_and_key(
    variant: EngramVariant, tensors: _InputTensors, stream: Expr, column: Expr, group: Expr, tokens: Expr
) -> None:
    count, _, dtype = variant.streams
    vector = tensors.vector
    inputs = tensors.inputs
    query, key, for_query, for_key = [T.alloc_local((vector,), dtype) for _ in range(4)]
    grad_query, grad_key, grad_product, results = [T.alloc_local((vector,), "float32") for _ in range(4)]
    factors = T.alloc_local((_COEFFICIENTS,), "float32")
    inputs.query_norm.load((stream, column), for_query)
    inputs.key_norm.load((stream, column), for_key)
    T.clear(grad_product)

    for iteration in T.unroll(tokens, unroll_factor=1):
        token = pin(iteration * tensors.groups + group)
        row = token * count + stream
        T.clear(grad_query)
        T.clear(grad_key)
        if variant.is_kept(inputs.mask, token):
            inputs.streams.load((row, column), query)
            inputs.key.load((row, column), key)
            tensors.coefficients.load((row, 0), factors)
            for v in T.unroll(vector):
                q = upcast(query[v])
                k = upcast(key[v])
                weighted = factors[_OF_DOT] * (
                    variant.norm_weight(for_query[v]) * variant.norm_weight(for_key[v])
                )
                grad_query[v] = weighted * k + factors[_OF_QUERY] * q
                grad_key[v] = weighted * q + factors[_OF_KEY] * k
                grad_product[v] += factors[_OF_DOT] * (q * k)
        store_rounded(tensors.grads.streams, (row, column), grad_query)
        store_rounded(tensors.grads.key, (row, column), grad_key)

    # Epilogue: store this thread's sums for `column_sum`.
    for sums, other in ((tensors.query_sums, for_key), (tensors.key_sums, for_query)):
        for v in T.unroll(vector):
            results[v] = grad_product[v] * variant.norm_weight(other[v])
        sums.store((group * count + stream, column), results)


@macro
def _value(variant: EngramVariant, tensors: _InputTensors, column: Expr, group: Expr, tokens: Expr) -> None:
    count, _, dtype = variant.streams
    value = T.alloc_local((tensors.vector,), dtype)
    direct, grad_value = [T.alloc_local((tensors.vector,), "float32") for _ in range(2)]
    for iteration in T.unroll(tokens, unroll_factor=1):
        token = pin(iteration * tensors.groups + group)
        T.clear(grad_value)
        if variant.is_kept(tensors.inputs.mask, token):
            tensors.inputs.value.load((token, column), value)
            tensors.value_sums.load((token, column), direct)
            shares = [
                tensors.coefficients.vectors[T.cast(token * count + i, "int64"), _OF_VALUE]
                for i in range(count)
            ]
            through_norm = pin(sum(shares[1:], shares[0]))
            for v in T.unroll(tensors.vector):
                grad_value[v] = direct[v] + through_norm * upcast(value[v])
        store_rounded(tensors.grads.value, (token, column), grad_value)
