"""Engram's gates, in one pass over the streams, keys and values. A group of threads reduces each row.

The gated value is the value times one number, and so is its norm. So only a few numbers for each token and
stream are written, and the convolution makes both from the value as it reads that.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import program
from tileops.sequence_modeling.kernels.call_spec import (
    ROOT_FLOOR,
    EngramCall,
    EngramForm,
    EngramInputs,
    Streams,
)
from tileops.sequence_modeling.kernels.common import both, itemsize, load_if, matrix, token_count
from tileops.tiles import Expr, T, macro, pin
from tileops.tiles.arguments import Float32, Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import Precise, cuda, upcast
from tileops.tiles.reduce import SUM, cta_reduce_array
from tileops.tiles.rows import row_layout
from tileops.tiles.strided import View

# What is written for each token and stream. FACTOR times the value is the normalised gated value.
GATE, FACTOR, SCORE, QUERY_RSTD, KEY_RSTD, GATED_RSTD = range(6)
STATISTICS = 6


class EngramVariant(NamedTuple):
    """What each of Engram's programs is compiled for."""

    streams: Streams
    form: EngramForm
    pdl: bool

    @classmethod
    def of(cls, call: EngramCall) -> "EngramVariant":
        return cls(call.streams, call.form, call.pdl)

    @property
    def sum_dtype(self) -> str:
        """The dtype of sums over channels.

        A score or a gate's gradient that nearly cancels scales a whole row of the gradients. In float32
        results, that would show the rounding of a float32 sum.
        """
        return "float64" if self.streams.dtype == "float32" else "float32"

    def norm_weight(self, stored: Expr, dtype: str = "float32") -> Expr:
        weight = T.cast(upcast(stored), dtype)
        return weight + 1 if self.form.unit_offset else weight

    def is_kept(self, mask: View, token: Expr) -> Expr:
        """Return whether a token is no padding. The inputs of padding are read as zeros."""
        return pin(mask[token, 0]) != 0 if self.form.masked else True


class InputPointers(NamedTuple):
    """`EngramInputs`, or their gradients, among a program's arguments."""

    streams: Pointer
    key: Pointer
    value: Pointer
    query_norm: Pointer
    key_norm: Pointer
    conv_norm: Pointer
    conv_weight: Pointer
    mask: Pointer = None


class InputViews:
    """`InputPointers` in a program. ``conv_weight`` has a row for each vector of channels of a stream."""

    def __init__(self, pointers: InputPointers, variant: EngramVariant, vector: int) -> None:
        _, channels, dtype = variant.streams
        rows = partial(matrix, width=channels, dtype=dtype, vector=vector)
        self.streams = rows(pointers.streams)
        self.key = rows(pointers.key)
        self.value = rows(pointers.value)
        self.query_norm = rows(pointers.query_norm)
        self.key_norm = rows(pointers.key_norm)
        self.conv_norm = rows(pointers.conv_norm)
        self.conv_weight = rows(pointers.conv_weight, width=vector * variant.form.taps)
        self.mask = matrix(pointers.mask, 1, "uint8")


class Gates:
    """The program, with its launch."""

    def __init__(self, call: EngramCall, *, for_gradients: bool = False) -> None:
        variant = EngramVariant.of(call)
        # The root's derivative grows without bound as a score cancels, and magnifies a float32 sum's error.
        wide_dot = for_gradients and variant.form.signed_sqrt and variant.sum_dtype == "float32"
        self._program = engram_gate(variant, wide_dot)
        self._eps = call.eps

    def __call__(self, inputs: EngramInputs) -> Tensor:
        """Return the statistics, a row for each token and stream. There must be a token."""
        streams = inputs.streams
        rows = token_count(streams) * streams.shape[2]
        statistics = streams.new_empty((rows, STATISTICS), dtype=torch.float32)
        self._program.on(streams)(*flatten(_Arguments(InputPointers(*inputs), statistics, rows, self._eps)))
        return statistics


class _Arguments(NamedTuple):
    inputs: InputPointers
    statistics: Pointer
    rows: Int32
    eps: Float32


@program(EXPLICIT_PASSES, by_address=True)
def engram_gate(variant: EngramVariant, wide_dot: bool) -> Any:
    """With ``wide_dot``, the dot product is summed apart from the squares, in float64."""
    return prim_func(_Arguments, partial(_gate, variant, wide_dot))


@macro
def _gate(variant: EngramVariant, wide_dot: bool, args: _Arguments) -> None:
    count, channels, dtype = variant.streams
    layout = row_layout(channels, itemsize(dtype), held_bytes=64, most_held=32, block=128)
    vector = layout.vector
    sum_dtype = variant.sum_dtype
    inputs = InputViews(args.inputs, variant, vector)
    statistics = matrix(args.statistics, STATISTICS, "float32", 2)
    grid = T.ceildiv(args.rows, layout.rows)
    with T.Kernel(grid, threads=layout.threads * layout.rows, name="engram_gate") as cta:
        query, key, value, for_query, for_key = [T.alloc_local((layout.held,), dtype) for _ in range(5)]
        sums = T.alloc_local((4,), sum_dtype)  # The dot product; the squares of the query, key and value.
        dot = T.alloc_local((1,), "float64") if wide_dot else sums
        results = T.alloc_local((STATISTICS,), "float32")

        # Threads past the last row repeat it and store nothing, so that all of them reach the barrier.
        unclamped = cta * layout.rows + layout.row_in_block
        row = pin(T.min(unclamped, args.rows - 1))
        token = pin(row // count)
        stream = pin(row % count)
        wait_for_previous(variant.pdl)
        kept = variant.is_kept(inputs.mask, token)
        T.clear(sums)
        if wide_dot:
            T.clear(dot)
        for segment in T.serial(layout.segments):
            for chunk in T.unroll(layout.chunks):
                column = layout.column(segment, chunk) // vector
                holds = layout.holds(segment, chunk)
                load_if(both(holds, kept), inputs.streams, (row, column), query, chunk * vector)
                load_if(both(holds, kept), inputs.key, (row, column), key, chunk * vector)
                load_if(both(holds, kept), inputs.value, (token, column), value, chunk * vector)
                load_if(holds, inputs.query_norm, (stream, column), for_query, chunk * vector)
                load_if(holds, inputs.key_norm, (stream, column), for_key, chunk * vector)
            for i in T.unroll(layout.held):
                q, k, v = [T.cast(upcast(held[i]), sum_dtype) for held in (query, key, value)]
                weights = [variant.norm_weight(held[i], dot.dtype) for held in (for_query, for_key)]
                dot[0] += T.cast(q * k, dot.dtype) * (weights[0] * weights[1])
                sums[1] += q * q
                sums[2] += k * k
                sums[3] += v * v
        cta_reduce_array(sums, SUM, layout.threads, layout.rows)
        if wide_dot:
            cta_reduce_array(dot, SUM, layout.threads, layout.rows)

        # Epilogue, in one thread of the row.
        if T.And(unclamped < args.rows, T.get_thread_binding() % layout.threads == 0):
            results[QUERY_RSTD] = T.rsqrt(upcast(sums[1]) * (1 / channels) + args.eps)
            results[KEY_RSTD] = T.rsqrt(upcast(sums[2]) * (1 / channels) + args.eps)
            results[SCORE] = upcast(dot[0]) * results[QUERY_RSTD] * results[KEY_RSTD] * channels**-0.5
            logit = _signed_sqrt(results[SCORE]) if variant.form.signed_sqrt else results[SCORE]
            results[GATE] = Precise().sigmoid(logit)
            mean_square = results[GATE] * results[GATE] * (upcast(sums[3]) * (1 / channels))
            results[GATED_RSTD] = T.rsqrt(mean_square + args.eps)
            results[FACTOR] = results[GATE] * results[GATED_RSTD]
            for pair in T.unroll(STATISTICS // 2):
                statistics.store((row, pair), results, 2 * pair)


def _signed_sqrt(score: Expr) -> Expr:
    size = T.Select(T.abs(score) < ROOT_FLOOR, T.float32(ROOT_FLOOR), T.abs(score))
    return T.Select(score == 0, T.float32(0), cuda("copysignf", T.sqrt(size), score))
