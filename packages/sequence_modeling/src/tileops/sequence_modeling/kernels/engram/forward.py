"""Engram's convolution, after `gate`. It reads only the values and the gates, and writes the result.

A dilated convolution is an ordinary one on each phase of a sequence: the tokens that lie a dilation apart. A
thread slides a window in registers along 16 tokens of one phase, for a vector of one stream's channels.

With a state, another kernel keeps a vector's whole state in registers, and takes one token after another. It
serves the tokens that see the state, which at decode are all, and leaves the last tokens in it. So no thread
reads a part of the state that another writes.
"""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.sequence_modeling.kernels.call_spec import EngramCall, EngramFwdInterface, EngramInputs
from tileops.sequence_modeling.kernels.common import (
    ctas_for,
    flat_thread,
    load_if,
    matrix,
    store_rounded,
    widest_vector,
)
from tileops.sequence_modeling.kernels.engram.gate import (
    FACTOR,
    GATE,
    STATISTICS,
    EngramVariant,
    Gates,
    InputPointers,
    InputViews,
)
from tileops.sequence_modeling.kernels.engram.window import Filter, Runs, load_filter
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.activations import activate
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import FLUSHING_PRELUDE, flushing_maths_for, upcast

_THREADS = 128
_CTAS_PER_SM = 4
_RUN = 16
_BATCH = 4
"""The tokens that a thread loads at once."""
_STATE_THREADS = 64


class EngramKernel(Kernel, EngramFwdInterface):
    """The forward pass."""

    replayable = True

    def __init__(self, call: EngramCall) -> None:
        variant = EngramVariant.of(call)
        self._gates = Gates(call)
        self._conv = engram_conv(variant)
        self._from_state = engram_conv_state(variant)

    @classmethod
    def call_for(cls, call: EngramCall) -> EngramCall:
        return call

    def forward(self, inputs: EngramInputs, conv_state: Tensor | None) -> Tensor:
        y = inputs.streams.new_empty(inputs.streams.shape)
        batch, length, _, _ = y.shape
        if not y.numel():
            return y
        arguments = _Arguments(InputPointers(*inputs), self._gates(inputs), conv_state, y, batch, length)
        if conv_state is None or length > conv_state.shape[-1]:
            self._conv.on(y)(*flatten(arguments))
        if conv_state is not None:
            self._from_state.on(y)(*flatten(arguments))
        return y


class _Arguments(NamedTuple):
    inputs: InputPointers
    statistics: Pointer
    conv_state: Pointer
    y: Pointer
    batch: Int32
    length: Int32


@program(EXPLICIT_PASSES, by_address=True)
def engram_conv(variant: EngramVariant) -> Any:
    return prim_func(_Arguments, partial(_conv, variant))


@program(EXPLICIT_PASSES, by_address=True)
def engram_conv_state(variant: EngramVariant) -> Any:
    return prim_func(_Arguments, partial(_conv_state, variant))


class _Tensors:
    """`_Arguments` in a program. Each thread takes one vector of channels of an ``item``."""

    def __init__(self, variant: EngramVariant, args: _Arguments) -> None:
        count, channels, dtype = variant.streams
        self.variant = variant
        self.vector = widest_vector(dtype)
        self.vectors = count * channels // self.vector
        self.inputs = InputViews(args.inputs, variant, self.vector)
        self.statistics = matrix(args.statistics, STATISTICS, "float32", 2)
        self.y = matrix(args.y, channels, dtype, self.vector)

    def place(self, cta: Expr, threads: int) -> tuple[Expr, Expr, Expr]:
        """Return this thread's item, its stream, and its vector there."""
        per_stream = self.vectors // self.variant.streams.n
        item = pin(T.truncdiv(flat_thread(cta, threads), self.vectors))
        at = pin(T.cast(flat_thread(cta, threads) - item * self.vectors, "int32"))
        return item, pin(at // per_stream), pin(at % per_stream)


@macro
def _load_token(tensors: _Tensors, own: Filter, token: Expr, values: Buffer, gates: Buffer, at: Expr) -> None:
    """Load a token's value, and its GATE and FACTOR, to place ``at`` of those arrays."""
    kept = tensors.variant.is_kept(tensors.inputs.mask, token)
    load_if(kept, tensors.inputs.value, (token, own.column), values, at * tensors.vector)
    tensors.statistics.load((token * tensors.variant.streams.n + own.stream, 0), gates, 2 * at)


def _result(variant: EngramVariant, gated: Expr, convolved: Expr) -> Expr:
    return gated + activate("silu", pin(convolved), flushing_maths_for(variant.streams.dtype))


@macro
def _conv(variant: EngramVariant, args: _Arguments) -> None:
    count, _, dtype = variant.streams
    taps = variant.form.taps
    dilation = variant.form.dilation
    tensors = _Tensors(variant, args)
    vector = tensors.vector
    runs = Runs(args.batch, args.length, dilation, _RUN)
    grid = ctas_for(runs.count, tensors.vectors, _THREADS)
    with T.Kernel(grid, threads=_THREADS, prelude=FLUSHING_PRELUDE, name="engram_conv") as cta:
        T.annotate_min_blocks_per_sm(_CTAS_PER_SM)
        values = T.alloc_local((_BATCH * vector,), dtype)
        gates = T.alloc_local((_BATCH * 2,), "float32")
        window = T.alloc_local((taps, vector), "float32")
        results = T.alloc_local((vector,), "float32")

        run, stream, column = tensors.place(cta, _THREADS)
        start, first = runs.locate(T.min(run, runs.count - 1))
        wait_for_previous(variant.pdl)  # Wait for the gates.
        if T.And(run < runs.count, first < args.length):
            # Prologue: the filter, and the tokens before the run.
            own = load_filter(variant, tensors.inputs, vector, stream, column)
            for tap in T.unroll(1, taps):
                position = first - (taps - tap) * dilation
                _load_token(tensors, own, start + T.max(position, 0), values, gates, tap)
            for tap in T.unroll(1, taps):
                for v in T.unroll(vector):
                    normed = gates[2 * tap + FACTOR] * upcast(values[tap * vector + v]) * own.norm[v]
                    window[tap, v] = T.Select(first >= (taps - tap) * dilation, normed, T.float32(0))

            # Mainloop. Tokens past the end repeat the last one, and store nothing.
            steps = pin(T.min(T.ceildiv(args.length - first, dilation), _RUN))
            for iteration in T.unroll(T.ceildiv(steps, _BATCH), unroll_factor=1):
                for i in T.unroll(_BATCH):
                    token = pin(start + first + T.min(iteration * _BATCH + i, steps - 1) * dilation)
                    _load_token(tensors, own, token, values, gates, i)
                for i in T.unroll(_BATCH):
                    for v in T.unroll(vector):
                        value = upcast(values[i * vector + v])
                        for tap in T.unroll(taps - 1):
                            window[tap, v] = window[tap + 1, v]
                        window[taps - 1, v] = gates[2 * i + FACTOR] * value * own.norm[v]
                        convolved = own.apply(v, [window[tap, v] for tap in range(taps)])
                        results[v] = _result(variant, gates[2 * i + GATE] * value, convolved)
                    if iteration * _BATCH + i < steps:
                        row = (start + first + (iteration * _BATCH + i) * dilation) * count + stream
                        store_rounded(tensors.y, (row, column), results)


@macro
def _conv_state(variant: EngramVariant, args: _Arguments) -> None:
    count, _, dtype = variant.streams
    taps = variant.form.taps
    dilation = variant.form.dilation
    kept = (taps - 1) * dilation
    tensors = _Tensors(variant, args)
    vector = tensors.vector
    conv_state = matrix(args.conv_state, vector * kept, dtype, vector)
    grid = ctas_for(args.batch, tensors.vectors, _STATE_THREADS)
    with T.Kernel(grid, threads=_STATE_THREADS, prelude=FLUSHING_PRELUDE, name="engram_conv_state") as cta:
        stored = T.alloc_local((vector * kept,), dtype)
        state = T.alloc_local((vector * kept,), "float32")
        values = T.alloc_local((vector,), dtype)
        results = T.alloc_local((vector,), "float32")
        gates = T.alloc_local((2,), "float32")

        sequence, stream, column = tensors.place(cta, _STATE_THREADS)
        wait_for_previous(variant.pdl)  # Wait for the gates, and for the results that this kernel replaces.
        if sequence < args.batch:
            # Prologue.
            for at in T.unroll(kept):
                conv_state.load((flat_thread(cta, _STATE_THREADS), at), stored, at * vector)
            own = load_filter(variant, tensors.inputs, vector, stream, column)
            for i in T.unroll(vector * kept):
                state[i] = upcast(stored[i])

            # Mainloop: the first tokens, which see the state, and then the last ones, which only enter it.
            steps = pin(T.min(args.length, 2 * kept))
            for step in T.unroll(steps, unroll_factor=1):
                token = pin(sequence * args.length + T.Select(step < kept, step, args.length - steps + step))
                _load_token(tensors, own, token, values, gates, 0)
                for v in T.unroll(vector):
                    normed = pin(gates[FACTOR] * upcast(values[v]) * own.norm[v])
                    seen = [*[state[v * kept + at] for at in range(0, kept, dilation)], normed]
                    results[v] = _result(variant, gates[GATE] * upcast(values[v]), own.apply(v, seen))
                    for at in T.unroll(kept - 1):
                        state[v * kept + at] = state[v * kept + at + 1]
                    state[v * kept + kept - 1] = normed
                if step < kept:
                    store_rounded(tensors.y, (token * count + stream, column), results)

            # Epilogue.
            for i in T.unroll(vector * kept):
                stored[i] = T.cast(state[i], dtype)
            for at in T.unroll(kept):
                conv_state.store((flat_thread(cta, _STATE_THREADS), at), stored, at * vector)
