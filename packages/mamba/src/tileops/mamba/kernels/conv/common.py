"""What both passes of the convolution share: a thread's filters, and its sliding window."""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from tileops.mamba.kernels.call_spec import ConvCall, ConvForm, ConvInputs
from tileops.mamba.kernels.sequences import Batch, Sequences, Span
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.activations import activate
from tileops.tiles.arguments import Int32, Pointer
from tileops.tiles.language import vectors_at
from tileops.tiles.maths import flushing_maths_for, upcast
from tileops.tiles.strided import Strided, View, vectorizable

THREADS = 128


def vector_for(call: ConvCall, most: int) -> int:
    """Return how many channels a thread takes: fewer than ``most`` if they are wide or the filter is long."""
    form = call.form
    length = max(form.taps, form.state.length if form.state else 0)
    if form.dtype == "float32":
        most //= 2
    return gcd(call.channels, max(1, most >> (ceil_div(length, 4) - 1).bit_length()))


def access_width(dtype: str, elements: int) -> int:
    """Return how many of a thread's adjacent ``elements`` go in one load or store."""
    return gcd(elements, 4 if dtype == "float32" else 8)


def blocks_of(channels: int, vector: int) -> int:
    """Return how many CTAs cover the channels."""
    return ceil_div(channels, vector * THREADS)


class Operands(NamedTuple):
    """Launch arguments. ``blocks`` CTAs cover the ``columns``, each of which is a vector of channels."""

    batch: Batch
    x: Strided
    weight: Pointer
    bias: Pointer
    seq_idx: Pointer
    columns: Int32
    blocks: Int32

    @classmethod
    def of(cls, inputs: ConvInputs, vector: int) -> "Operands":
        channels = inputs.x.shape[2]
        return cls(
            batch=Batch.of(inputs.x, inputs.cu_seqlens),
            x=Strided.of(vectorizable(inputs.x, vector)),
            weight=inputs.weight,
            bias=inputs.bias,
            seq_idx=inputs.seq_idx,
            columns=channels // vector,
            blocks=blocks_of(channels, vector),
        )


@dataclass(frozen=True)
class Conv:
    """`Operands` in a program."""

    form: ConvForm
    vector: int
    sequences: Sequences
    x: View
    weight: View
    bias: View
    documents: View | None

    @classmethod
    def of(cls, form: ConvForm, vector: int, operands: Operands) -> "Conv":
        documents = None
        if form.document_dtype is not None:
            documents = View(vectors_at(operands.seq_idx, 1, form.document_dtype), (operands.batch.length, 1))
        width = access_width(form.param_dtype, form.taps * vector)
        return cls(
            form,
            vector,
            Sequences.of(operands.batch, form.offset_dtype),
            x=operands.x.vectors(form.dtype, 3, vector),
            weight=View(
                vectors_at(operands.weight, width, form.param_dtype), (form.taps * vector // width, 1)
            ),
            bias=View(vectors_at(operands.bias, vector, form.param_dtype), (1,)),
            documents=documents,
        )


@dataclass(frozen=True)
class Window:
    """A thread's registers for its ``column``, in float32.

    Attributes:
        weights: By channel, then by tap.
        tokens: By tap, then by channel. The newest token is the last.
        document: The newest token's ``seq_idx``.
    """

    conv: Conv
    column: Expr
    weights: Buffer
    biases: Buffer
    tokens: Buffer
    document: Buffer

    def weight(self, tap: Expr, channel: Expr) -> Expr:
        return self.weights[channel * self.conv.form.taps + tap]

    def token(self, tap: Expr, channel: Expr) -> Expr:
        return self.tokens[tap * self.conv.vector + channel]

    def convolved(self, channel: Expr) -> Expr:
        """Return the newest token's output, before the activation."""
        products = [
            self.weight(tap, channel) * self.token(tap, channel) for tap in range(self.conv.form.taps)
        ]
        return pin(sum(products, self.biases[channel] if self.conv.form.bias else 0))

    def unless_padding(self, value: Expr) -> Expr:
        """Return ``value``, or 0 if the newest token has a negative ``seq_idx``."""
        return value if self.conv.documents is None else T.Select(self.document[0] < 0, T.float32(0), value)


@macro
def new_window(conv: Conv, column: Expr) -> Window:
    """Return a window with the column's filters loaded."""
    form = conv.form
    count = form.taps * conv.vector
    loaded = T.alloc_local((count,), form.param_dtype)
    weights, tokens = [T.alloc_local((count,), "float32") for _ in range(2)]
    biases = T.alloc_local((conv.vector,), "float32")
    document = T.alloc_local((1,), form.document_dtype if form.document_dtype is not None else "int32")
    width = access_width(form.param_dtype, count)
    for part in T.unroll(count // width):
        conv.weight.load((column, part), loaded, part * width)
    for i in T.unroll(count):
        weights[i] = upcast(loaded[i])
    if form.bias:
        conv.bias.load((column,), loaded)
        for channel in T.unroll(conv.vector):
            biases[channel] = upcast(loaded[channel])
    document[0] = 0
    return Window(conv, column, weights, biases, tokens, document)


@dataclass(frozen=True)
class Loaded:
    """Some tokens as they lie in memory, with their ``seq_idx``."""

    tokens: Buffer
    documents: Buffer


@macro
def load_tokens(window: Window, span: Span, first: Expr, count: int, clamped: bool) -> Loaded:
    """Load ``count`` tokens, all in flight together. If ``clamped``, they stay inside ``span``."""
    conv = window.conv
    tokens = T.alloc_local((count * conv.vector,), conv.form.dtype)
    documents = T.alloc_local((count,), window.document.dtype)
    for i in T.unroll(count):
        token = T.max(span.start, T.min(first + i, span.end - 1)) if clamped else first + i
        conv.x.load((span.row, token, window.column), tokens, i * conv.vector)
        if conv.documents is not None:
            documents[i] = conv.documents[span.row, token]
    return Loaded(tokens, documents)


@macro
def slide(window: Window, loaded: Loaded, at: Expr) -> None:
    """Take in one of the loaded tokens. If it starts a document, forget those before it."""
    conv = window.conv
    kept = (conv.form.taps - 1) * conv.vector
    for i in T.unroll(kept):
        window.tokens[i] = window.tokens[i + conv.vector]
    if conv.documents is not None:
        for i in T.unroll(kept):
            same = loaded.documents[at] == window.document[0]
            window.tokens[i] = T.Select(same, window.tokens[i], T.float32(0))
        window.document[0] = loaded.documents[at]
    for channel in T.unroll(conv.vector):
        window.tokens[kept + channel] = upcast(loaded.tokens[at * conv.vector + channel])


@macro
def store_output(window: Window, y: View, row: Expr, token: Expr) -> None:
    """Write the output of the window's newest token."""
    form = window.conv.form
    results = T.alloc_local((window.conv.vector,), form.dtype)
    for channel in T.unroll(window.conv.vector):
        total = window.convolved(channel)
        result = activate("silu", total, flushing_maths_for(form.dtype)) if form.silu else total
        results[channel] = T.cast(window.unless_padding(result), form.dtype)
    y.store((row, token, window.column), results)


@macro
def fill_before(window: Window, span: Span, first: Expr) -> None:
    """Fill the window with what precedes token ``first`` in its sequence, and zeros before that."""
    halo = window.conv.form.taps - 1
    T.clear(window.tokens)
    if first > span.start:
        loaded = load_tokens(window, span, first - halo, halo, clamped=True)
        for i in T.unroll(halo):
            if first - halo + i >= span.start:
                slide(window, loaded, i)


@macro
def store_zeros(conv: Conv, target: View, row: Expr, first: Expr, last: Expr, column: Expr) -> None:
    """Write the rows of padding from ``first`` up to ``last``."""
    zeros = T.alloc_local((conv.vector,), conv.form.dtype)
    T.clear(zeros)
    for i in T.serial(last - first):
        target.store((row, first + i, column), zeros)
