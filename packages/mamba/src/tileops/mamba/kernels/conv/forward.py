"""The convolution: a thread slides a window in its registers over a run of tokens, for a vector of channels.

A warp reads and writes whole cache lines of each token, with several tokens in flight, and no shared memory.
A run lies within one sequence, so the mainloop has no boundaries to test; it starts from the tokens before
it, which come from L2. A sequence's first run starts from its state instead, and is also the one that writes
the new state, so nobody else reads it meanwhile.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.mamba.kernels.call_spec import ConvCall, ConvForm, ConvFwdInterface, ConvInputs
from tileops.mamba.kernels.conv import common
from tileops.mamba.kernels.conv.common import THREADS, Conv, Operands, Window
from tileops.mamba.kernels.conv.pool import Pool, States, updating
from tileops.mamba.kernels.sequences import Sequences, Span, last_sequence
from tileops.tiles import Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, flatten, prim_func
from tileops.tiles.host import check_count
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import FLUSHING_PRELUDE
from tileops.tiles.strided import Strided, View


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
        self._form = form

    @classmethod
    def candidates(cls, call: ConvCall) -> Sequence[ConvConfig]:
        if call.one_token:
            configs = [ConvConfig(common.vector_for(call, most), 1, 1) for most in (4, 8, 2)]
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
        if ctas:
            with updating(self._form, self.config.vector, inputs) as pool:
                self._program.on(x)(*flatten(_Arguments(operands, pool, Strided.of(y), ctas)))
        return y


class _Arguments(NamedTuple):
    operands: Operands
    pool: Pool
    y: Strided
    ctas: Int32


@program(EXPLICIT_PASSES, by_address=True)
def conv_fwd(form: ConvForm, config: ConvConfig, pdl: bool) -> Any:
    return prim_func(_Arguments, partial(_kernel, form, config, pdl))


@macro
def _kernel(form: ConvForm, config: ConvConfig, pdl: bool, args: _Arguments) -> None:
    operands = args.operands
    conv = Conv.of(form, config.vector, operands)
    states = None if form.state is None else States.of(conv, form.state, args.pool)
    y = args.y.vectors(form.dtype, 3, config.vector)
    with T.Kernel(args.ctas, threads=THREADS, name="conv_fwd", prelude=FLUSHING_PRELUDE) as block:
        T.annotate_min_blocks_per_sm(4 if config.run > 1 else 6)
        run = pin(T.truncdiv(block, operands.blocks))
        column = pin((block - run * operands.blocks) * THREADS + T.get_thread_binding())
        wait_for_previous(pdl)
        if column < operands.columns:
            if config.run == 1:
                _decode(conv, states, y, run, column)
            else:
                _walk(conv, states, y, run, column, config)


@macro
def _decode(conv: Conv, states: States, y: View, sequence: Expr, column: Expr) -> None:
    """Take a sequence's only token, with all loads in flight before the first store."""
    slot = pin(states.slot(sequence, conv.sequences.count))
    window = common.new_window(conv, column)
    token = common.load_tokens(window, Span(sequence, 0, 1), 0, 1, clamped=False)
    if states.has(slot):
        history = states.load(sequence, slot, column)
        states.fill(window, history)
        states.append(history, token.tokens)
        states.store(history, slot, column)
        common.slide(window, token, 0)
        common.store_output(window, y, sequence, 0)
    else:
        common.store_zeros(conv, y, sequence, 0, 1, column)


@macro
def _walk(conv: Conv, states: States | None, y: View, run: Expr, column: Expr, config: ConvConfig) -> None:
    # Prologue: find this CTA's sequence, and that one's slot.
    sequences = conv.sequences
    sequence, run_in_sequence = _locate(sequences, run, config.run)
    span = sequences.span(sequence)
    first = pin(span.start + run_in_sequence * config.run)
    last = pin(T.min(first + config.run, span.end))
    slot = None if states is None else pin(states.slot(sequence, sequences.count))
    if sequence < sequences.count if states is None else states.has(slot):
        window = common.new_window(conv, column)
        common.fill_before(window, span, first)
        if states is not None:  # noqa: SIM102
            if run_in_sequence == 0:
                _exchange_state(states, window, span, sequence, slot)

        # Mainloop: whole steps, and then the tokens that are left.
        steps = pin(T.truncdiv(T.max(last - first, 0), config.step))
        for step in T.serial(steps):
            _convolve(window, y, span, first + step * config.step, config.step)
        for left in T.serial(last - first - steps * config.step):
            _convolve(window, y, span, first + steps * config.step + left, 1)
    else:
        common.store_zeros(conv, y, span.row, first, last, column)


def _locate(sequences: Sequences, run: Expr, tokens: int) -> tuple[Expr, Expr]:
    """Return the sequence of a run of so many ``tokens``, and which of its runs that is."""
    if sequences.offsets is None:
        runs_per_row = T.max(1, ceil_div(sequences.length, tokens))
        sequence = pin(T.truncdiv(run, runs_per_row))
        return sequence, pin(run - sequence * runs_per_row)
    runs_before = partial(sequences.tiles_before, tile=tokens)
    sequence = pin(last_sequence(sequences, runs_before, run))
    return sequence, pin(T.max(run - runs_before(sequence), 0))


@macro
def _convolve(window: Window, y: View, span: Span, first: Expr, count: int) -> None:
    loaded = common.load_tokens(window, span, first, count, clamped=False)
    for i in T.unroll(count):
        common.slide(window, loaded, i)
        common.store_output(window, y, span.row, first + i)


@macro
def _exchange_state(states: States, window: Window, span: Span, sequence: Expr, slot: Expr) -> None:
    """Fill the window from the slot, and then shift the sequence's last tokens into the slot."""
    conv = window.conv
    newest = T.alloc_local((conv.vector,), conv.form.dtype)
    history = states.load(sequence, slot, window.column)
    states.fill(window, history)
    for back in tuple(range(states.form.length, 0, -1)):
        if span.end - back >= span.start:
            conv.x.load((span.row, span.end - back, window.column), newest)
            states.append(history, newest)
    states.store(history, slot, window.column)
