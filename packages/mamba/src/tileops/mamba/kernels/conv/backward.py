"""The convolution's gradients, in one read of ``x`` and ``grad_y`` and one write.

One wave of CTAs shares out the tokens evenly, wherever the sequences start. A thread slides the forward
pass's window over its tokens to redo the activation. It adds each token's gradient to those of the tokens in
the window, in registers, and so walks a few past its own. It also keeps the gradients of its filters. A
second launch adds up those partial sums in a fixed order, so the result is deterministic.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.core.common_programs import column_sum
from tileops.mamba.kernels.call_spec import ConvBwdInterface, ConvCall, ConvForm, ConvInputs
from tileops.mamba.kernels.conv import common
from tileops.mamba.kernels.conv.common import THREADS, Conv, Operands, Window
from tileops.mamba.kernels.sequences import Span, last_sequence
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.activations import backpropagate
from tileops.tiles.arguments import Int32, flatten, prim_func
from tileops.tiles.host import check_count
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.maths import FLUSHING_PRELUDE, flushing_maths_for, upcast
from tileops.tiles.strided import Strided, View, vectorizable

_CTAS_PER_SM = 4
_MIN_SHARE = 32  # Fewer tokens would not pay for the filters' loads and stores.


@dataclass(frozen=True)
class ConvBwdConfig:
    """A thread takes ``vector`` channels, of one of at most ``shares``, ``step`` tokens at a time."""

    vector: int
    step: int
    shares: int


class ConvBwdKernel(Kernel, ConvBwdInterface):
    """The kernel for any batch."""

    replayable = True

    def __init__(self, form: ConvForm, config: ConvBwdConfig, pdl: bool) -> None:
        self.init_config(config)
        self._program = conv_bwd(form, config.vector, config.step, pdl)
        self._sum = column_sum(form.param_dtype, pdl)

    @classmethod
    def candidates(cls, call: ConvCall) -> Sequence[ConvBwdConfig]:
        vector = common.vector_for(call, 4)
        shares = max(1, _CTAS_PER_SM * call.sm_count // max(1, common.blocks_of(call.channels, vector)))
        steps = 6, 4  # More would spill registers.
        return [ConvBwdConfig(vector, step, shares * waves) for step in steps for waves in (1, 2)]

    @classmethod
    def pdl_for(cls, call: ConvCall) -> bool:
        return call.arch >= 90

    def forward(self, grad_y: Tensor, inputs: ConvInputs) -> tuple[Tensor, Tensor, Tensor | None]:
        x = inputs.x
        tokens = x.shape[0] * x.shape[1]
        share = max(_MIN_SHARE, ceil_div(tokens, self.config.shares))
        shares = ceil_div(tokens, share)
        check_count("a convolution's weight", "elements", inputs.weight.numel())
        params = [param for param in (inputs.weight, inputs.bias) if param is not None]
        partials = [x.new_empty((shares, param.numel()), dtype=torch.float32) for param in params]
        grad_x = x.new_empty(x.shape)
        grads = [param.new_empty(param.shape) for param in params]
        if tokens:
            arguments = _Arguments(
                Operands.of(inputs, self.config.vector),
                grad_y=Strided.of(vectorizable(grad_y, self.config.vector)),
                grad_x=Strided.of(grad_x),
                weight_partials=Strided.of(partials[0]),
                bias_partials=Strided.of(None if inputs.bias is None else partials[1]),
                tokens=tokens,
                share=share,
            )
            self._program.on(x)(*flatten(arguments))
        for sums, grad in zip(partials, grads, strict=True):
            self._sum.on(x)(sums, grad, sums, grad, 1, shares, grad.numel())
        return grad_x, grads[0], None if inputs.bias is None else grads[1]


class _Arguments(NamedTuple):
    """A CTA takes a ``share`` of the ``tokens`` of all rows."""

    operands: Operands
    grad_y: Strided
    grad_x: Strided
    weight_partials: Strided
    bias_partials: Strided
    tokens: Int32
    share: Int32


@dataclass(frozen=True)
class _Gradients:
    """The two tensors, and a thread's accumulators, which are laid out as those of its `Window`."""

    y: View
    x: View
    weights: Buffer
    biases: Buffer


@program(EXPLICIT_PASSES, by_address=True)
def conv_bwd(form: ConvForm, vector: int, step: int, pdl: bool) -> Any:
    return prim_func(_Arguments, partial(_kernel, form, vector, step, pdl))


@macro
def _kernel(form: ConvForm, vector: int, step: int, pdl: bool, args: _Arguments) -> None:
    operands = args.operands
    conv = Conv.of(form, vector, operands)
    sequences = conv.sequences
    grad_y, grad_x = [tensor.vectors(form.dtype, 3, vector) for tensor in (args.grad_y, args.grad_x)]
    weight_partials = args.weight_partials.vectors("float32", 2, vector)
    bias_partials = args.bias_partials.vectors("float32", 2, vector)
    grid = operands.blocks, T.ceildiv(args.tokens, args.share)
    with T.Kernel(*grid, threads=THREADS, name="conv_bwd", prelude=FLUSHING_PRELUDE) as (block, share):
        T.annotate_min_blocks_per_sm(_CTAS_PER_SM)
        grad_weights = T.alloc_local((form.taps * vector,), "float32")
        grad_biases = T.alloc_local((vector,), "float32")
        grads = _Gradients(grad_y, grad_x, grad_weights, grad_biases)

        # Prologue: find this CTA's tokens, and the sequences that have the first and the last of them.
        column = pin(block * THREADS + T.get_thread_binding())
        begin = pin(share * args.share)
        stop = pin(begin + T.min(args.share, args.tokens - begin))
        if pdl:
            T.pdl_sync()  # Wait for the stream's previous kernel.
        if column < operands.columns:
            first_sequence = _sequence_of(conv, begin)
            window = common.new_window(conv, column)
            T.clear(grad_weights)
            T.clear(grad_biases)

            # Mainloop: this CTA's part of each of them.
            for later in T.serial(_sequence_of(conv, stop - 1) - first_sequence + 1):
                span = sequences.span(first_sequence + later)
                first = pin(T.max(span.start, begin - span.row * sequences.length))
                last = pin(T.min(span.end, stop - span.row * sequences.length))
                if first_sequence + later == sequences.count:
                    common.store_zeros(conv, grad_x, span.row, first, last, column)
                elif first < last:
                    _walk(window, grads, span, first, last, step)

            # Epilogue: store the partial sums.
            for part in T.unroll(form.taps):
                weight_partials.store((share, column * form.taps + part), grad_weights, part * vector)
            if form.bias:
                bias_partials.store((share, column), grad_biases)


def _sequence_of(conv: Conv, token: Expr) -> Expr:
    sequences = conv.sequences
    if sequences.offsets is None:
        return pin(T.truncdiv(token, sequences.length))
    return pin(last_sequence(sequences, sequences.tokens_before, token))


@dataclass(frozen=True)
class _Run:
    """A thread's own tokens go up to ``last``, and it sees a few more.

    Attributes:
        pending: The gradients of the window's tokens so far.
        position: How many tokens of its document were taken before the newest.
    """

    seen: Span
    last: Expr
    pending: Buffer
    position: Buffer


@macro
def _walk(window: Window, grads: _Gradients, span: Span, first: Expr, last: Expr, step: int) -> None:
    """Take the tokens of a sequence from ``first`` up to ``last``."""
    conv = window.conv
    halo = conv.form.taps - 1
    pending = T.alloc_local(((conv.form.taps + 1) * conv.vector,), "float32")
    position = T.alloc_local((1,), "int32")
    common.fill_before(window, span, first)
    T.clear(pending)
    position[0] = -1
    run = _Run(Span(span.row, first, pin(T.min(span.end, last + halo))), last, pending, position)
    for iteration in T.unroll(ceil_div(last - first + halo, step), unroll_factor=1):
        base = pin(first + iteration * step)
        # The lanes of a cache line each bring another token of the next step to L2.
        token = T.min(base + step + T.get_thread_binding() % 16 % step, run.seen.end - 1)
        for source in (conv.x, grads.y):
            T.prefetch_l2(source.vectors[source.offset((span.row, token, window.column)), 0])
        if T.And(base >= first + halo, base + step <= last):
            _take(window, grads, run, base, step, at_an_end=False)
        else:
            _take(window, grads, run, base, step, at_an_end=True)


@macro
def _take(window: Window, grads: _Gradients, run: _Run, base: Expr, count: int, at_an_end: bool) -> None:
    """Take ``count`` tokens. Only at an end of the run are some of them not the thread's own."""
    conv = window.conv
    form = conv.form
    vector = conv.vector
    halo = form.taps - 1
    seen = run.seen
    pending = run.pending
    incoming = T.alloc_local((count * vector,), form.dtype)
    results = T.alloc_local((vector,), form.dtype)
    loaded = common.load_tokens(window, seen, base, count, clamped=at_an_end)
    for i in T.unroll(count):
        token = T.min(base + i, seen.end - 1) if at_an_end else base + i
        grads.y.load((seen.row, token, window.column), incoming, i * vector)
    for i in T.unroll(count):
        is_seen = base + i < seen.end if at_an_end else True
        is_own = base + i < run.last if at_an_end else True
        if conv.documents is not None:
            run.position[0] = T.Select(loaded.documents[i] == window.document[0], run.position[0] + 1, 0)
        common.slide(window, loaded, i)
        for channel in T.unroll(vector):
            grad = _through_activation(window, channel, upcast(incoming[i * vector + channel]))
            inside = pin(T.Select(is_seen, window.unless_padding(grad), T.float32(0)))
            for tap in T.unroll(form.taps):
                reaches = True if conv.documents is None else run.position[0] >= halo - tap
                term = window.weight(tap, channel) * T.Select(reaches, inside, T.float32(0))
                pending[tap * vector + channel] = pending[(tap + 1) * vector + channel] + term
                _add_if(is_own, grads.weights, channel * form.taps + tap, inside * window.token(tap, channel))
            if form.bias:
                _add_if(is_own, grads.biases, channel, inside)
            results[channel] = T.cast(pending[channel], form.dtype)
        # The oldest token has now had all of its terms.
        if T.And(base + i - halo >= seen.start, base + i - halo < run.last) if at_an_end else True:
            grads.x.store((seen.row, base + i - halo, window.column), results)


def _through_activation(window: Window, channel: Expr, grad: Expr) -> Expr:
    form = window.conv.form
    if not form.silu:
        return grad
    return backpropagate("silu", window.convolved(channel), grad, flushing_maths_for(form.dtype))


@macro
def _add_if(condition: Expr, accumulator: Buffer, at: Expr, term: Expr) -> None:
    accumulator[at] = T.Select(condition, accumulator[at] + term, accumulator[at])
