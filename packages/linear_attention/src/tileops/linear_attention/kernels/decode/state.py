"""The schedule of every decode step: one read and one write of the state, which stays in registers between.

The values of a head do not depend on each other. So a warp takes a few of them with all their keys, needs no
shared memory or barrier, and sums over the keys by shuffles. A thread holds four values by up to 32 keys,
as 16-byte vectors along the pool's last axis, and has all of its loads in flight before the first use.
Of the lanes that hold the same four values, each loads the inputs and stores the output of one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer
from tileops.tiles.host import REGISTERS_PER_SM, check_count, dense
from tileops.tiles.language import vectors_at, wait_for_previous
from tileops.tiles.maths import Precise, upcast
from tileops.tiles.strided import Strided, View, vectorizable
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

VECTOR = 4
"""The values that a thread holds, and the length of each run of its keys."""
MATHS = Precise()
"""The state is float32, and an error in its decay builds up over the tokens."""


@dataclass(frozen=True)
class StateLayout:
    """How warps, ``warps`` to a CTA, hold a state of ``keys`` by ``values``.

    Attributes:
        v_first: Whether the pool has the keys last.
        key_lanes: Among how many lanes the keys are shared out.
    """

    keys: int
    values: int
    v_first: bool
    key_lanes: int
    warps: int

    @property
    def chunks(self) -> int:
        """A thread's runs of keys."""
        return ceil_div(self.keys, VECTOR * self.key_lanes)

    @property
    def held(self) -> int:
        """A thread's keys."""
        return self.chunks * VECTOR

    @property
    def value_lanes(self) -> int:
        return WARP_SIZE // self.key_lanes

    @property
    def lane_stride(self) -> int:
        """The distance between lanes that hold neighbouring keys."""
        return 1 if self.v_first else self.value_lanes

    @property
    def warps_per_head(self) -> int:
        return ceil_div(self.values, VECTOR * self.value_lanes)

    @property
    def occupancy(self) -> int:
        """The CTAs that an SM is to hold."""
        registers = min(256, max(80, self.held * 10))
        return min(16, REGISTERS_PER_SM // (registers * WARP_SIZE * self.warps))

    def key_lane(self) -> Expr:
        """Neighbouring lanes are neighbours along the pool's last axis, so that accesses coalesce."""
        return lane_id() % self.key_lanes if self.v_first else lane_id() // self.value_lanes

    def value_lane(self) -> Expr:
        return lane_id() // self.key_lanes if self.v_first else lane_id() % self.value_lanes

    def key_run(self, chunk: Expr) -> Expr:
        """Return which run of the head's keys is this thread's ``chunk``."""
        return chunk * self.key_lanes + self.key_lane()

    def has_keys(self, chunk: Expr) -> Expr:
        return self.held * self.key_lanes == self.keys or self.key_run(chunk) < self.keys // VECTOR

    def has_value(self, value: Expr) -> Expr:
        return self.values % (VECTOR * self.value_lanes) == 0 or value < self.values

    def at(self, key: Expr, value: Expr) -> Expr:
        """Return the register of one of this thread's keys and values."""
        return value * self.held + key if self.v_first else key * VECTOR + value


def layouts(keys: int, values: int, v_first: bool, is_small: bool = False) -> list[StateLayout]:
    """Return the layouts worth timing, the default first.

    A thread has 8 keys, which gives a small step the most warps. But with the values last, a large step needs
    each warp to read whole cache lines, and so up to 32.
    """
    helds = (8, 16) if v_first or is_small else (32, 16)
    lanes = [1 << (ceil_div(keys, held) - 1).bit_length() for held in helds]
    options = [(min(WARP_SIZE, max(VECTOR, count)), warps) for count in lanes for warps in (4, 2)]
    return [StateLayout(keys, values, v_first, *option) for option in dict.fromkeys(options)]


class Pool(NamedTuple):
    """Launch arguments: ``capacity`` slots of ``heads`` states, and the slots of ``batch`` sequences."""

    state: Strided
    slots: Pointer
    batch: Int32
    heads: Int32
    capacity: Int32


@contextmanager
def updating(layout: StateLayout, state: Tensor, slots: Tensor | None, batch: int) -> Iterator[Pool]:
    """Around a launch. Unless each head's state is dense, the pool is copied and written back."""
    is_dense = state.stride(2) == state.shape[3] or state.shape[2] == 1
    pool = vectorizable(state, VECTOR) if is_dense else dense(state)
    check_count("a decode step", "warps", batch * state.shape[1] * layout.warps_per_head)
    check_count("a pool of states", "slots", state.shape[0])
    yield Pool(Strided.of(pool), slots, batch, state.shape[1], state.shape[0])
    if pool is not state:
        state.copy_(pool)


@dataclass(frozen=True)
class Tile:
    """A thread's part of a state: its keys of the `VECTOR` values from ``value`` on, in float32."""

    layout: StateLayout
    sequence: Expr
    head: Expr
    value: Expr
    state: Buffer

    def clamped(self, j: Expr) -> Expr:
        """Return the index of this thread's value ``j``, or past the head's end that of its last."""
        value = self.value + j
        return value if self.layout.has_value(value) is True else T.min(value, self.layout.values - 1)

    @property
    def own(self) -> Expr:
        """The value whose inputs this lane loads."""
        return self.clamped(self.layout.key_lane() % VECTOR)

    def of_value(self, number: Expr, j: Expr) -> Expr:
        """Return ``number`` as the lane that owns this thread's value ``j`` has it."""
        lane = lane_id() + (j - self.layout.key_lane() % VECTOR) * self.layout.lane_stride
        return pin(T.shfl_sync(number, lane))


@macro
def decode_kernel(
    layout: StateLayout,
    pool: Pool,
    dtypes: tuple[str, str | None],
    out: View,
    step: Callable[[Tile], Expr],
    pdl: bool,
    name: str,
) -> None:
    """The kernel, for the ``dtypes`` of the state and of any slots.

    ``step(tile)`` updates the tile, and returns the output for the value that the lane owns.
    """
    states = _dense_heads(layout, pool.state.vectors(dtypes[0], 4, VECTOR))
    slots = vectors_at(pool.slots, 1, dtypes[1]) if dtypes[1] is not None else None
    items = pool.batch * pool.heads * layout.warps_per_head
    with T.Kernel(T.ceildiv(items, layout.warps), threads=WARP_SIZE * layout.warps, name=name) as block:
        T.annotate_min_blocks_per_sm(layout.occupancy)
        stored = T.alloc_local((layout.held * VECTOR,), dtypes[0])
        state = T.alloc_local((layout.held * VECTOR,), "float32")
        result = T.alloc_local((1,), "float32")

        # Prologue: find this warp's sequence, head and values.
        item = pin(block * layout.warps + warp_id())
        sequence = pin(T.truncdiv(item // layout.warps_per_head, pool.heads))
        head = pin(item // layout.warps_per_head - sequence * pool.heads)
        run = pin(item % layout.warps_per_head * layout.value_lanes + layout.value_lane())
        wait_for_previous(pdl)
        if item < items:
            slot = pin(sequence if slots is None else slots[sequence, 0])
            if T.And(slot >= 0, slot < pool.capacity):
                # Read, update and write the state.
                T.clear(stored)
                _transfer(layout, states.load, (slot, head), run, stored)
                for i in T.unroll(layout.held * VECTOR):
                    state[i] = upcast(stored[i])
                result[0] = step(Tile(layout, sequence, head, run * VECTOR, state))
                for i in T.unroll(layout.held * VECTOR):
                    stored[i] = T.cast(state[i], dtypes[0])
                _transfer(layout, states.store, (slot, head), run, stored)
            else:
                result[0] = 0

            # Epilogue: store the outputs.
            value = run * VECTOR + layout.key_lane()
            if T.And(layout.key_lane() < VECTOR, layout.has_value(value)):
                out.vectors[out.offset((sequence, head, value)), 0] = result[0]


def _dense_heads(layout: StateLayout, states: View) -> View:
    """With a constant stride within a head, a thread needs only one address."""
    row = (layout.keys if layout.v_first else layout.values) // VECTOR
    return replace(states, strides=(*states.strides[:2], row, 1))


@macro
def _transfer(
    layout: StateLayout, move: Callable[..., None], head: tuple[Expr, Expr], run: Expr, registers: Buffer
) -> None:
    """Load or store each vector of a tile that lies inside the state."""
    for chunk in T.unroll(layout.chunks):
        for j in T.unroll(VECTOR):
            keys = layout.key_run(chunk)
            if layout.v_first:
                if T.And(layout.has_keys(chunk), layout.has_value(run * VECTOR + j)):
                    move((*head, run * VECTOR + j, keys), registers, layout.at(chunk * VECTOR, j))
            elif T.And(layout.has_keys(chunk), layout.has_value(run * VECTOR)):
                move((*head, keys * VECTOR + j, run), registers, layout.at(chunk * VECTOR + j, 0))


@macro
def load_keys(layout: StateLayout, source: View, row: tuple[Expr, ...]) -> Buffer:
    """Return this thread's keys of a row of ``source``, in float32, with zeros past its end."""
    loaded = T.alloc_local((layout.held,), source.vectors.dtype)
    keys = T.alloc_local((layout.held,), "float32")
    T.clear(loaded)
    for chunk in T.unroll(layout.chunks):
        if layout.has_keys(chunk):
            source.load((*row, layout.key_run(chunk)), loaded, chunk * VECTOR)
    for i in T.unroll(layout.held):
        keys[i] = upcast(loaded[i])
    return keys


@macro
def sum_over_keys(layout: StateLayout, sums: Buffer) -> None:
    """Add up each element of ``sums`` over the lanes that share out the keys."""
    for level in tuple(range(layout.key_lanes.bit_length() - 1)):
        for i in T.unroll(sums.shape[0]):
            sums[i] += T.shfl_xor(sums[i], layout.lane_stride << level)


@macro
def read(tile: Tile, query: Buffer) -> Expr:
    """Return the product of the state with ``query``, for the value that this lane owns."""
    layout = tile.layout
    sums = T.alloc_local((VECTOR,), "float32")
    T.clear(sums)
    for i in T.unroll(layout.held):
        for j in T.unroll(VECTOR):
            sums[j] += _if_inside(layout, i, tile.state[layout.at(i, j)] * query[i])

    # Each of the first two shuffles halves the sums that a lane keeps.
    for level in (0, 1):
        is_upper = (layout.key_lane() >> level) % 2 == 1
        for j in tuple(range(2 - level)):
            given = T.shfl_xor(T.Select(is_upper, sums[2 * j], sums[2 * j + 1]), layout.lane_stride << level)
            sums[j] = T.Select(is_upper, sums[2 * j + 1], sums[2 * j]) + pin(given)
    for level in tuple(range(2, layout.key_lanes.bit_length() - 1)):
        sums[0] += T.shfl_xor(sums[0], layout.lane_stride << level)
    return sums[0]


def _if_inside(layout: StateLayout, key: Expr, value: Expr) -> Expr:
    """Past the last key, an infinite input leaves NaN in the registers."""
    inside = layout.has_keys(key // VECTOR)
    return value if inside is True else T.Select(inside, value, T.float32(0))


def softplus(x: Expr) -> Expr:
    return T.Select(x > 20, x, MATHS.log1p(MATHS.exp(x)))
