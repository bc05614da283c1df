"""From ``g`` and ``beta`` as they are passed to decays and write strengths, with the derivatives of that."""

import math
from dataclasses import dataclass
from typing import get_args

from tileops.linear_attention.kernels.call_spec import Gate
from tileops.linear_attention.kernels.chunk.problem import CHUNK, Chunk, GateArguments, Sizes
from tileops.linear_attention.kernels.chunk.tiles import Tiles, warp_in_group
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.maths import QUICK, cuda, larger, smaller, upcast
from tileops.tiles.strided import View
from tileops.tiles.warp import lane_id

GATE_KINDS: tuple[Gate, ...] = get_args(Gate)
_SOFTPLUS, _SIGMOID, _STEP = map(GATE_KINDS.index, ("softplus", "sigmoid", "step"))
# In base 2, a gate that leaves nothing of a float32. Lower ones would cost the running sum its precision.
_FORGET = -160.0

PITCH = CHUNK + 8
"""The floats from one token to the next in a panel of gates, padded against bank conflicts."""
PANEL_BYTES = (CHUNK + 4) * PITCH * 4
"""A panel of gates, and after it a row of totals for each warp."""


def exp2(x: Expr) -> Expr:
    return cuda("exp2_flushed", x)


@dataclass(frozen=True)
class Decay:
    """One gate.

    Attributes:
        log2: The decay's logarithm in base 2.
        slope, rate_slope: The derivatives of its natural logarithm in ``g`` and in the rate.
        step, step_slope: Mamba's step, and its derivative in ``g``.
    """

    log2: Expr
    slope: Expr
    rate_slope: Expr
    step: Expr
    step_slope: Expr


def _softplus(x: Expr) -> Expr:
    return T.max(x, 0) + QUICK.log1p(pin(QUICK.exp(-T.abs(x))))


def rate_of(gates: GateArguments, head: Expr) -> Expr:
    rate = gates.rate.load((head,))
    return pin(T.Select(gates.kind == _STEP, rate, cuda("expf", rate)))


@macro
def activate(gates: GateArguments, x: Expr, rate: Expr, valid: Expr, restarts: Expr = None) -> Decay:
    """Return the gate of ``x``, which includes the bias. One that is not ``valid`` changes nothing."""
    log, slope, rate_slope, step, step_slope = [T.alloc_local((1,), "float32") for _ in range(5)]
    log[0] = x
    slope[0] = 1
    rate_slope[0] = 0
    step[0] = 0
    step_slope[0] = 0
    if gates.kind == _SOFTPLUS:
        log[0] = -rate * _softplus(x)
        slope[0] = -rate * QUICK.sigmoid(x)
        rate_slope[0] = log[0]
    elif gates.kind == _SIGMOID:
        log[0] = gates.low * QUICK.sigmoid(rate * x)
        slope[0] = log[0] * rate * QUICK.sigmoid(-rate * x)
        rate_slope[0] = slope[0] * x
    elif restarts is not None and gates.kind == _STEP:
        free = pin(T.Select(gates.softplus != 0, _softplus(x), x))
        step[0] = smaller(larger(free, gates.low), gates.high)
        step_slope[0] = T.Select(step[0] != free, 0.0, T.Select(gates.softplus != 0, QUICK.sigmoid(x), 1.0))
        log[0] = T.Select(restarts, _FORGET, rate * step[0])
        slope[0] = rate * step_slope[0]
        rate_slope[0] = step[0]
    log2 = pin(T.Select(valid, larger(log[0] * math.log2(math.e), T.float32(_FORGET)), 0.0))
    matters = T.And(valid, log2 != _FORGET)
    in_g, in_rate = [T.Select(matters, one[0], 0.0) for one in (slope, rate_slope)]
    return Decay(log2, in_g, in_rate, step[0], step_slope[0])


@dataclass(frozen=True)
class Token:
    """A token's gate, if there is one a head, and the strength of its write.

    Attributes:
        beta_slope: The derivative of ``beta`` in the ``beta`` that was passed.
    """

    decay: Decay
    beta: Expr
    beta_slope: Expr


def token_at(gates: GateArguments, by_row: bool, chunk: Chunk, row: Expr, head: Expr) -> Token:
    valid = pin(row < chunk.length)
    token = chunk.start + row
    given = gates.beta.load((chunk.batch, token, head), valid)
    if by_row:
        decay = Decay(*[T.float32(0)] * 5)
    else:
        x = pin(gates.g.load((chunk.batch, token, head), valid) + gates.bias.load((head,)))
        follows = pin(T.And(valid, T.Or(row > 0, T.Not(chunk.is_first))))
        document, previous = (gates.documents.load_index((chunk.batch, token - i), follows) for i in (0, 1))
        decay = activate(gates, x, rate_of(gates, head), valid, document != previous)
    sigmoid = pin(QUICK.sigmoid(given))
    has_sigmoid = gates.beta_scale != 0
    beta = T.Select(gates.beta.present, T.Select(has_sigmoid, gates.beta_scale * sigmoid, given), 1.0)
    beta = pin(T.Select(valid, T.Select(gates.kind == _STEP, decay.step, beta), 0.0))
    return Token(decay, beta, T.Select(has_sigmoid, beta * (1 - sigmoid), 1.0))


@dataclass(frozen=True)
class RowGates:
    """The gates of one panel of a head whose state has a decay for each row.

    A warp takes 16 tokens, and each lane two columns of them.
    """

    gates: GateArguments
    sizes: Sizes
    g: View
    chunk: Chunk
    head: Expr
    panel: Expr

    @property
    def column(self) -> Expr:
        return self.panel * CHUNK + 2 * lane_id()

    def row(self, i: Expr) -> Expr:
        return 16 * warp_in_group() + i

    def index(self, i: Expr) -> tuple[Expr, ...]:
        """Return the index of this thread's pair in a view like ``g``."""
        return self.chunk.batch, self.chunk.start + self.row(i), self.head, self.column // 2

    def is_valid(self, i: Expr) -> Expr:
        return T.And(self.row(i) < self.chunk.length, self.column < self.sizes.key_size)

    @macro
    def prefetch(self) -> None:
        """Bring this warp's gates to L2, half a token's in each lane."""
        row = self.row(lane_id() // 2)
        column = self.panel * CHUNK + lane_id() % 2 * (CHUNK // 2)
        if T.And(row < self.chunk.length, column < self.sizes.key_size):
            index = self.chunk.batch, self.chunk.start + row, self.head, column // 2
            T.prefetch_l2(self.g.vectors[self.g.offset(index), 0])

    @macro
    def load(self) -> Buffer:
        """Return this thread's 16 pairs of ``g`` plus the bias."""
        pairs = T.alloc_local((32,), self.g.vectors.dtype)
        values = T.alloc_local((32,), "float32")
        biases = T.alloc_local((2,), "float32")
        first = pin(self.g.offset(self.index(0)))
        for i in T.unroll(16):
            for half in (0, 1):
                pairs[2 * i + half] = 0
            at = pin(first + i * self.g.strides[1])
            if self.is_valid(i):
                for half in T.vectorized(2):
                    pairs[2 * i + half] = self.g.vectors[at, half]
        for half in (0, 1):
            at = self.head * self.sizes.key_size + self.column + half
            biases[half] = self.gates.bias.load((at,), self.column < self.sizes.key_size)
        for i in T.unroll(32):
            values[i] = upcast(pairs[i]) + biases[i % 2]
        return values

    @macro
    def accumulate(self, tiles: Tiles, offset: int) -> None:
        """Have the CTA put ``G``, in base 2, at ``offset``. All threads can read it afterwards."""
        values = self.load()
        rate = rate_of(self.gates, self.head)
        for i in T.unroll(32):
            values[i] = activate(self.gates, pin(values[i]), rate, self.is_valid(i // 2)).log2
        scan_tokens(tiles, offset, values, reverse=False)
        pairs = tiles.view("float32", 2)
        for i in T.unroll(16):
            at = pin(offset // 8 + self.row(i) * (PITCH // 2) + lane_id())
            for half in T.vectorized(2):
                pairs[at, half] = values[2 * i + half]
        T.sync_threads()  # Wait for the other warps' tokens.


@macro
def scan_tokens(tiles: Tiles, offset: int, values: Buffer, reverse: bool) -> None:
    """Turn the CTA's `RowGates.load` values into running sums over the chunk, from either end."""
    warp = warp_in_group()
    carried = T.alloc_local((2,), "float32")
    for i in T.unroll(30):
        if reverse:
            values[29 - i] += values[31 - i]
        else:
            values[i + 2] += values[i]
    for half in (0, 1):
        tiles.set_float(
            offset, (CHUNK + warp) * PITCH + 2 * lane_id() + half, values[30 * (not reverse) + half]
        )
    T.sync_threads()  # Wait for each warp's totals, and until the panel's earlier contents have been read.
    for half in (0, 1):
        carried[half] = 0
        for other in (3, 2, 1) if reverse else (0, 1, 2):
            total = tiles.float_at(offset, (CHUNK + other) * PITCH + 2 * lane_id() + half)
            carried[half] += T.Select(other > warp if reverse else other < warp, total, 0.0)
    for i in T.unroll(32):
        values[i] += carried[i % 2]
