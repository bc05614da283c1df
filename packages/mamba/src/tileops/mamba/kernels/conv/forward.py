"""The convolution: a thread slides a window in its registers over a run of tokens, for a vector of channels.

A warp reads and writes whole cache lines of each token, with several tokens in flight, and no shared memory.
A run lies within one sequence, so the mainloop has no boundaries to test; it starts from the tokens before
it, which come from L2. A sequence's first run starts from its state instead, and is also the one that writes
the new state, so nobody else reads it meanwhile.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.mamba.kernels import maths
from tileops.mamba.kernels.call_spec import ConvCall, ConvForm, ConvFwdInterface, ConvInputs, ConvState
from tileops.mamba.kernels.conv import common
from tileops.mamba.kernels.conv.common import THREADS, Conv, Operands, Window
from tileops.mamba.kernels.sequences import Sequences, Span, last_sequence
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.activations import activate
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.host import check_count, dense
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import upcast
from tileops.tiles.strided import Strided, View, vectorizable


@dataclass(frozen=True)
class ConvConfig:
    """A thread takes ``vector`` channels of a ``run`` of tokens, and loads ``step`` tokens at a time."""

    vector: int
    run: int
    step: int


class ConvKernel(Kernel, ConvFwdInterface):
    """The kernel for training, prefill and decode."""

    replayable = True

    def __init__(self, form: ConvForm, config: ConvConfig, pdl: bool) -> None:
        self.init_config(config)
        self._program = conv_fwd(form, config, pdl)
        self._channels_last = form.state is not None and form.state.channels_last

    @classmethod
    def candidates(cls, call: ConvCall) -> Sequence[ConvConfig]:
        if call.one_token:
            configs = [ConvConfig(common.vector_for(call, most), 1, 1) for most in (8, 4, 2)]
        else:
            shapes = (8, 32), (8, 16), (8, 64), (4, 32)
            configs = [ConvConfig(common.vector_for(call, most), run, 8) for most, run in shapes]
        return list(dict.fromkeys(configs))

    @classmethod
    def pdl_for(cls, call: ConvCall) -> bool:
        return call.arch >= 90

    def forward(self, inputs: ConvInputs) -> Tensor:
        x = inputs.x
        y = x.new_empty(x.shape)
        operands = Operands.of(inputs, self.config.vector)
        batch = operands.batch
        if inputs.cu_seqlens is None:
            runs = batch.sequences * max(1, ceil_div(batch.length, self.config.run))
        else:
            runs = batch.length // self.config.run + batch.sequences + 1
        ctas = runs * operands.blocks
        check_count("a convolution", "CTAs", ctas)
        if not ctas:
            return y
        given = inputs.conv_state
        if given is not None and self._channels_last:
            given = given.mT
        states = None if given is None else self._readable(given)
        capacity = 0 if given is None else given.shape[0]
        check_count("a pool of states", "slots", capacity)
        pool = _Pool(Strided.of(states), inputs.slots, inputs.has_initial_state, capacity)
        self._program.on(x)(*flatten(_Arguments(operands, pool, Strided.of(y), ctas)))
        if given is not None and states is not None and states is not given:
            given.copy_(states)
        return y

    def _readable(self, pool: Tensor) -> Tensor:
        """Return the pool if a thread's part of a slot is whole vectors, and else a copy."""
        if self._channels_last:
            return vectorizable(pool, self.config.vector)
        with suppress(RuntimeError):  # Its channels and tokens may not merge.
            slots = pool.view(pool.shape[0], pool.shape[1] * pool.shape[2])
            if vectorizable(slots, self.config.vector) is slots:
                return pool
        return dense(pool)


class _Pool(NamedTuple):
    states: Strided
    slots: Pointer
    has_initial_state: Pointer
    capacity: Int32


class _Arguments(NamedTuple):
    operands: Operands
    pool: _Pool
    y: Strided
    ctas: Int32


@dataclass(frozen=True)
class _States:
    """The pool in a program. A thread's part of a slot is ``length`` vectors, by slot, column and part."""

    form: ConvState
    vector: int
    parts: View
    slots: Buffer | None
    has_initial_state: Buffer
    capacity: Expr

    @classmethod
    def of(cls, conv: Conv, form: ConvState, pool: _Pool) -> "_States":
        view = pool.states.vectors(conv.form.dtype, 3, conv.vector)
        inner = (1, view.strides[1]) if form.channels_last else (form.length, 1)
        slots = None if form.slot_dtype is None else vectors_at(pool.slots, 1, form.slot_dtype)
        flags = vectors_at(pool.has_initial_state, 1, "uint8")
        return cls(
            form, conv.vector, replace(view, strides=(view.strides[0], *inner)), slots, flags, pool.capacity
        )

    def slot(self, sequence: Expr) -> Expr:
        return sequence if self.slots is None else self.slots[sequence, 0]

    def at(self, token: Expr, channel: Expr) -> Expr:
        """Return where an element lies in a thread's part."""
        return (
            token * self.vector + channel if self.form.channels_last else channel * self.form.length + token
        )


@program(EXPLICIT_PASSES, by_address=True)
def conv_fwd(form: ConvForm, config: ConvConfig, pdl: bool) -> Any:
    return prim_func(_Arguments, partial(_kernel, form, config, pdl))


@macro
def _kernel(form: ConvForm, config: ConvConfig, pdl: bool, args: _Arguments) -> None:
    operands = args.operands
    conv = Conv.of(form, config.vector, operands)
    sequences = conv.sequences
    states = None if form.state is None else _States.of(conv, form.state, args.pool)
    y = args.y.vectors(form.dtype, 3, config.vector)
    with T.Kernel(args.ctas, threads=THREADS, name="conv_fwd", prelude=maths.PRELUDE) as block:
        T.annotate_min_blocks_per_sm(4 if config.step > 1 else 6)

        # Prologue: find this CTA's run, its sequence, and that one's slot.
        run = pin(T.truncdiv(block, operands.blocks))
        column = pin((block - run * operands.blocks) * THREADS + T.get_thread_binding())
        wait_for_previous(pdl)
        sequence, run_in_sequence = _locate(sequences, run, config.run)
        span = Span(sequence, 0, 1) if config.run == 1 else sequences.span(sequence)
        first = pin(span.start + run_in_sequence * config.run)
        last = pin(T.min(first + config.run, span.end))
        slot = (
            0
            if states is None
            else pin(T.if_then_else(sequence < sequences.count, states.slot(sequence), -1))
        )
        is_active = sequence < sequences.count if states is None else T.And(slot >= 0, slot < states.capacity)

        if column < operands.columns:
            if is_active:
                window = common.new_window(conv, column)
                common.fill_before(window, span, first)
                if states is not None:  # noqa: SIM102
                    if run_in_sequence == 0:
                        _exchange_state(states, window, span, sequence, slot)

                # Mainloop: whole steps, and then the tokens that are left.
                steps = pin(T.truncdiv(T.max(last - first, 0), config.step))
                for step in T.serial(steps):
                    _convolve(window, y, span, first + step * config.step, config.step)
                if config.step > 1:
                    for left in T.serial(last - first - steps * config.step):
                        _convolve(window, y, span, first + steps * config.step + left, 1)
            else:
                common.store_zeros(conv, y, span.row, first, last, column)


def _locate(sequences: Sequences, run: Expr, tokens: int) -> tuple[Expr, Expr]:
    """Return the sequence of a run of so many ``tokens``, and which of its runs that is."""
    if tokens == 1:
        return run, 0
    if sequences.offsets is None:
        runs_per_row = T.max(1, ceil_div(sequences.length, tokens))
        sequence = pin(T.truncdiv(run, runs_per_row))
        return sequence, pin(run - sequence * runs_per_row)
    runs_before = partial(sequences.tiles_before, tile=tokens)
    sequence = pin(last_sequence(sequences, runs_before, run))
    return sequence, pin(T.max(run - runs_before(sequence), 0))


@macro
def _convolve(window: Window, y: View, span: Span, first: Expr, count: int) -> None:
    conv = window.conv
    results = T.alloc_local((conv.vector,), conv.form.dtype)
    loaded = common.load_tokens(window, span, first, count, clamped=False)
    for i in T.unroll(count):
        common.slide(window, loaded, i)
        for channel in T.unroll(conv.vector):
            total = window.convolved(channel)
            result = activate("silu", total, maths.maths_for(conv.form.dtype)) if conv.form.silu else total
            results[channel] = T.cast(window.unless_padding(result), conv.form.dtype)
        y.store((span.row, first + i, window.column), results)


@macro
def _exchange_state(states: _States, window: Window, span: Span, sequence: Expr, slot: Expr) -> None:
    """Fill the window from the slot, and then shift the sequence's last tokens into the slot."""
    conv = window.conv
    length = states.form.length
    taps = conv.form.taps
    history = T.alloc_local((length * conv.vector,), conv.form.dtype)
    newest = T.alloc_local((conv.vector,), conv.form.dtype)
    T.clear(history)
    if states.has_initial_state[sequence, 0] != 0 if states.form.optional else True:
        for part in T.unroll(length):
            states.parts.load((slot, window.column, part), history, part * conv.vector)
    for tap in T.unroll(1, taps):
        for channel in T.unroll(conv.vector):
            window.tokens[tap * conv.vector + channel] = upcast(
                history[states.at(length - taps + tap, channel)]
            )
    for back in tuple(range(length, 0, -1)):
        if span.end - back >= span.start:
            conv.x.load((span.row, span.end - back, window.column), newest)
            for channel in T.unroll(conv.vector):
                for token in T.unroll(length - 1):
                    history[states.at(token, channel)] = history[states.at(token + 1, channel)]
                history[states.at(length - 1, channel)] = newest[channel]
    for part in T.unroll(length):
        states.parts.store((slot, window.column, part), history, part * conv.vector)
