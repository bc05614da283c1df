"""What both passes of Engram's convolution share: a thread's filter, and the runs of tokens that it takes."""

from dataclasses import dataclass

from tileops.sequence_modeling.kernels.engram.gate import EngramVariant, InputViews
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.maths import upcast


@dataclass(frozen=True)
class Runs:
    """The sequences, cut into runs of ``size`` tokens that lie ``dilation`` apart. A run may be empty."""

    batch: Expr
    length: Expr
    dilation: int
    size: int

    @property
    def per_sequence(self) -> Expr:
        runs = ceil_div(self.length, self.size * self.dilation) * self.dilation
        # No more than it has tokens, so that the runs can be counted in 32 bits too.
        return min(runs, self.length) if isinstance(self.length, int) else T.min(runs, self.length)

    @property
    def count(self) -> Expr:
        return self.batch * self.per_sequence

    def locate(self, run: Expr) -> tuple[Expr, Expr]:
        """Return the first token of a run's sequence, and the run's first position in that."""
        per_sequence = pin(self.per_sequence)
        sequence = pin(T.truncdiv(run, per_sequence))
        at = pin(T.cast(run - sequence * per_sequence, "int32"))
        first = at // self.dilation * (self.size * self.dilation) + at % self.dilation
        return pin(T.cast(sequence, "int32") * self.length), pin(first)


@dataclass(frozen=True)
class Filter:
    """In registers, the taps and the norm's weights of the vector at ``column`` of a ``stream``."""

    stream: Expr
    column: Expr
    weights: Buffer
    norm: Buffer

    def apply(self, channel: Expr, window: list[Expr]) -> Expr:
        """Return the convolution of one of the channels. The window has the oldest token first."""
        terms = [self.weights[channel * len(window) + tap] * value for tap, value in enumerate(window)]
        return sum(terms[1:], terms[0])


@macro
def load_filter(
    variant: EngramVariant, inputs: InputViews, vector: int, stream: Expr, column: Expr
) -> Filter:
    _, channels, dtype = variant.streams
    taps = variant.form.taps
    stored = T.alloc_local(((taps + 1) * vector,), dtype)
    weights = T.alloc_local((taps * vector,), "float32")
    norm = T.alloc_local((vector,), "float32")
    for at in T.unroll(taps):
        inputs.conv_weight.load((stream * (channels // vector) + column, at), stored, at * vector)
    inputs.conv_norm.load((stream, column), stored, taps * vector)
    for i in T.unroll(taps * vector):
        weights[i] = upcast(stored[i])
    for v in T.unroll(vector):
        norm[v] = variant.norm_weight(stored[taps * vector + v])
    return Filter(stream, column, weights, norm)
