"""What both passes of the selective scan share: who holds which state, and the staging of a tile of tokens.

Each element of a state has its own decay, so there is no matmul to be had, and the exponentials bound the
speed. A CTA walks one sequence for 32 channels, one a lane. Each warp keeps four states of those channels in
registers, which gives even one sequence enough warps. What depends on no state is worked out
once, by the warps in turn, and reaches the others through shared memory. The next tile's loads are in flight
during the walk.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tileops.mamba.kernels.call_spec import ScanForm, ScanInputs
from tileops.mamba.kernels.sequences import Batch, Sequences, Span
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32
from tileops.tiles.host import check_count
from tileops.tiles.maths import Precise, cuda, upcast
from tileops.tiles.strided import Strided, View
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

HELD = 4
"""The states of a channel that a thread holds."""
CHECKPOINT_TOKENS = 16
"""The tile of the backward pass, whose states all fit in registers."""
PRECISE = Precise()
"""For what goes into the float32 states."""
LOG2_E = math.log2(math.e)


def warps_of(form: ScanForm) -> int:
    return 4 if form.state_size <= 4 * HELD else 8


class Operands(NamedTuple):
    """Launch arguments. Each of the ``groups`` has so many ``channels``, which take ``blocks`` CTAs."""

    batch: Batch
    u: Strided
    delta: Strided
    A: Strided
    B: Strided
    C: Strided
    D: Strided
    z: Strided
    delta_bias: Strided
    initial_states: Strided
    groups: Int32
    channels: Int32
    blocks: Int32

    @classmethod
    def of(cls, inputs: ScanInputs) -> "Operands":
        groups = inputs.B.shape[2]
        channels = inputs.u.shape[2] // groups
        tensors = [Strided.of(tensor) for tensor in inputs[:-1]]
        operands = cls._make(
            [Batch.of(inputs.u, inputs.cu_seqlens), *tensors, groups, channels, ceil_div(channels, WARP_SIZE)]
        )
        check_count("a selective scan", "CTAs", operands.ctas)
        return operands

    @property
    def ctas(self) -> Expr:
        return self.batch.sequences * self.groups * self.blocks


@dataclass(frozen=True)
class Scan:
    """`Operands` in a program, for tiles of ``tokens``."""

    form: ScanForm
    tokens: int
    operands: Operands
    sequences: Sequences
    u: View
    delta: View
    A: View
    B: View
    C: View
    D: View
    z: View
    delta_bias: View
    initial_states: View

    @classmethod
    def of(cls, form: ScanForm, tokens: int, operands: Operands) -> "Scan":
        return cls(
            form,
            tokens,
            operands,
            Sequences.of(operands.batch, form.offset_dtype),
            u=operands.u.elements(form.dtype, 3),
            delta=operands.delta.elements(form.dtype, 3),
            A=operands.A.elements("float32", 2),
            B=operands.B.elements(form.dtype, 4),
            C=operands.C.elements(form.dtype, 4),
            D=operands.D.elements("float32", 1),
            z=operands.z.elements(form.dtype, 3),
            delta_bias=operands.delta_bias.elements("float32", 1),
            initial_states=operands.initial_states.elements("float32", 3),
        )

    @property
    def warps(self) -> int:
        return warps_of(self.form)

    @property
    def staged(self) -> int:
        """The tokens of a tile that each warp stages."""
        return self.tokens // self.warps

    @property
    def padded_states(self) -> int:
        return self.warps * HELD

    def staged_token(self, i: Expr) -> Expr:
        return i * self.warps + warp_id()

    def state(self, j: Expr) -> Expr:
        """Return which of its channel's states this thread holds at ``j``."""
        return warp_id() * HELD + j

    def has_state(self, state: Expr) -> Expr:
        return self.form.state_size == self.padded_states or state < self.form.state_size


@dataclass(frozen=True)
class Place:
    """A thread's work. A lane past the group's last channel repeats that one, and is not ``inside``."""

    sequence: Expr
    span: Span
    group: Expr
    block: Expr
    channel: Expr
    inside: Expr
    tiles: Expr

    def checkpoint(self, scan: Scan, tile: Expr) -> tuple[Expr, Expr]:
        """Return the index of this thread's states before a tile, among the checkpoints."""
        block = self.group * scan.operands.blocks + self.block
        column = block * (scan.warps * WARP_SIZE) + T.get_thread_binding()
        return scan.sequences.tiles_before(self.sequence, CHECKPOINT_TOKENS) + tile, column


def place_of(scan: Scan, cta: Expr) -> Place:
    operands = scan.operands
    outer = pin(T.truncdiv(cta, operands.blocks))
    block = pin(cta - outer * operands.blocks)
    sequence = pin(T.truncdiv(outer, operands.groups))
    group = pin(outer - sequence * operands.groups)
    in_group = block * WARP_SIZE + lane_id()
    channel = pin(group * operands.channels + T.min(in_group, operands.channels - 1))
    span = scan.sequences.span(sequence)
    tiles = pin(ceil_div(span.end - span.start, scan.tokens))
    return Place(sequence, span, group, block, channel, in_group < operands.channels, tiles)


@macro
def load_states(scan: Scan, place: Place, source: View | None, row: tuple[Expr, ...]) -> Buffer:
    """Return this thread's states of a row of ``source``, with zeros for those that do not exist."""
    values = T.alloc_local((HELD,), "float32")
    T.clear(values)
    if source is not None:
        for j in T.unroll(HELD):
            if T.And(place.inside, scan.has_state(scan.state(j))):
                values[j] = source[(*row, place.channel, scan.state(j))]
    return values


@macro
def store_states(scan: Scan, place: Place, values: Buffer, target: View) -> None:
    for j in T.unroll(HELD):
        if T.And(place.inside, scan.has_state(scan.state(j))):
            store(target, (place.sequence, place.channel, scan.state(j)), values[j])


@macro
def store(target: View, index: tuple[Expr, ...], value: Expr) -> None:
    target.vectors[target.offset(index), 0] = T.cast(value, target.vectors.dtype)


@dataclass(frozen=True)
class Tile:
    """A tile of tokens: in registers as it is fetched, and then in shared memory.

    Attributes:
        by_channel: What is fetched of ``u``, ``delta`` and any further tensors of their shape.
        by_state: What is fetched of ``B`` and ``C``.
        steps: By token and channel, the time step and its product with ``u``.
        projections: ``B`` and ``C``, by token and state.
    """

    sources: tuple[View, ...]
    by_channel: Buffer
    by_state: Buffer
    bias: Expr
    steps: Buffer
    projections: Buffer

    def fetched(self, source: int, i: Expr) -> Expr:
        return upcast(self.by_channel[source, i])


def new_tile(scan: Scan, place: Place, *further: View) -> Tile:
    sources = scan.u, scan.delta, *further
    return Tile(
        sources,
        by_channel=T.alloc_local((len(sources), scan.staged), scan.form.dtype),
        by_state=T.alloc_local((2, scan.tokens * HELD // WARP_SIZE), scan.form.dtype),
        bias=pin(scan.delta_bias[(place.channel,)]) if scan.form.bias else 0,
        steps=T.alloc_shared((scan.tokens, WARP_SIZE * 2), "float32", scope="shared"),
        projections=T.alloc_shared((2, scan.tokens, scan.padded_states), "float32", scope="shared"),
    )


def _projection_element(scan: Scan, i: Expr) -> tuple[Expr, Expr]:
    """Return the token and state of an element of ``B`` or ``C`` that this thread stages."""
    thread = T.get_thread_binding()
    return i * (WARP_SIZE // HELD) + thread // scan.padded_states, thread % scan.padded_states


@macro
def fetch(scan: Scan, place: Place, tile: Tile, first: Expr) -> None:
    """Load the tile that starts at token ``first``. Tokens past the sequence's end repeat its last."""
    span = place.span
    for at, source in tuple(enumerate(tile.sources)):
        for i in T.unroll(scan.staged):
            token = T.min(first + scan.staged_token(i), span.end - 1)
            tile.by_channel[at, i] = source[span.row, token, place.channel]
    for at, source in tuple(enumerate((scan.B, scan.C))):
        for i in T.unroll(tile.by_state.shape[1]):
            token, state = _projection_element(scan, i)
            index = T.min(first + token, span.end - 1), place.group, T.min(state, scan.form.state_size - 1)
            tile.by_state[at, i] = source[(span.row, *index)]


@macro
def stage(scan: Scan, place: Place, tile: Tile) -> None:
    """Put what is fetched into shared memory. The caller has the barriers."""
    pair = T.alloc_local((2,), "float32")
    for i in T.unroll(scan.staged):
        raw = pin(tile.fetched(1, i) + tile.bias)
        step = T.Select(raw > 20, raw, PRECISE.log1p(PRECISE.exp(raw))) if scan.form.softplus else raw
        pair[0] = T.Select(place.inside, step, T.float32(0))
        pair[1] = T.Select(place.inside, pair[0] * tile.fetched(0, i), T.float32(0))
        for v in T.vectorized(2):
            tile.steps[scan.staged_token(i), lane_id() * 2 + v] = pair[v]
    for at in T.unroll(2):
        for i in T.unroll(tile.by_state.shape[1]):
            token, state = _projection_element(scan, i)
            value = T.Select(scan.has_state(state), upcast(tile.by_state[at, i]), T.float32(0))
            tile.projections[at, token, state] = value


@dataclass(frozen=True)
class Token:
    """What a thread needs of one staged token. ``write`` is the time step times ``u``."""

    step: Expr
    write: Expr
    B: Buffer
    C: Buffer

    def decay(self, rates: Buffer, j: Expr) -> Expr:
        """``rates`` is ``A`` in base 2."""
        return cuda("exp2_flushed", self.step * rates[j])


@macro
def read_token(scan: Scan, tile: Tile, token: Expr) -> Token:
    pair = T.alloc_local((2,), "float32")
    B, C = [T.alloc_local((HELD,), "float32") for _ in range(2)]
    for v in T.vectorized(2):
        pair[v] = tile.steps[token, lane_id() * 2 + v]
    for at, target in tuple(enumerate((B, C))):
        for j in T.vectorized(HELD):
            target[j] = tile.projections[at, token, scan.state(j)]
    return Token(pair[0], pair[1], B, C)


@macro
def load_rates(scan: Scan, place: Place) -> Buffer:
    """Return this thread's part of ``A``, in base 2."""
    rates = load_states(scan, place, scan.A, ())
    for j in T.unroll(HELD):
        rates[j] *= LOG2_E
    return rates


def dot(scan: Scan, values: list[Expr], weights: Buffer) -> Expr:
    """Return the sum of products over those of this thread's states that exist."""
    products = [value * weights[j] for j, value in enumerate(values)]
    return sum(T.Select(scan.has_state(scan.state(j)), one, T.float32(0)) for j, one in enumerate(products))


def new_partials(scan: Scan, scope: str = "shared") -> Buffer:
    """Return shared memory for each warp's part of a sum over states, by token."""
    return T.alloc_shared((scan.tokens, scan.warps, WARP_SIZE), "float32", scope=scope)


def total(scan: Scan, partials: Buffer, token: Expr) -> Expr:
    return pin(sum(partials[token, warp, lane_id()] for warp in range(scan.warps)))
