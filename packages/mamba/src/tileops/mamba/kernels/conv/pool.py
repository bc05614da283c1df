"""The convolution's pool of states, of which a thread holds one slot's tokens for its channels."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from tileops.mamba.kernels.call_spec import ConvForm, ConvInputs, ConvState
from tileops.mamba.kernels.conv.common import Conv, Window, access_width
from tileops.tiles import Buffer, Expr, T, macro
from tileops.tiles.arguments import Int32, Pointer
from tileops.tiles.host import check_count, dense
from tileops.tiles.language import vectors_at
from tileops.tiles.maths import upcast
from tileops.tiles.strided import Strided, View, vectorizable


class Pool(NamedTuple):
    """Launch arguments."""

    states: Strided
    slots: Pointer
    has_initial_state: Pointer
    capacity: Int32


def _width(dtype: str, state: ConvState, vector: int) -> int:
    return vector if state.channels_last else access_width(dtype, state.length * vector)


@contextmanager
def updating(form: ConvForm, vector: int, inputs: ConvInputs) -> Iterator[Pool]:
    """Around a launch. Unless a thread's part of a slot is aligned, the pool is copied and written back."""
    if form.state is None or inputs.conv_state is None:
        yield Pool(Strided.of(None), None, None, 0)
        return
    given = inputs.conv_state.mT if form.state.channels_last else inputs.conv_state
    check_count("a pool of states", "slots", given.shape[0])
    width = _width(form.dtype, form.state, vector)
    states = vectorizable(given, width) if form.state.channels_last else _with_dense_slots(given, width)
    yield Pool(Strided.of(states), inputs.slots, inputs.has_initial_state, given.shape[0])
    if states is not given:
        given.copy_(states)


def _with_dense_slots(pool: Tensor, width: int) -> Tensor:
    with suppress(RuntimeError):  # Its channels and tokens may not merge.
        slots = pool.view(pool.shape[0], pool.shape[1] * pool.shape[2])
        if vectorizable(slots, width) is slots:
            return pool
    return dense(pool)


@dataclass(frozen=True)
class States:
    """The pool in a program. ``parts`` are accesses of ``width`` elements, by slot, column and part."""

    form: ConvState
    vector: int
    width: int
    parts: View
    slots: Buffer | None
    has_initial_state: Buffer
    capacity: Expr

    @classmethod
    def of(cls, conv: Conv, form: ConvState, pool: Pool) -> "States":
        width = _width(conv.form.dtype, form, conv.vector)
        view = pool.states.vectors(conv.form.dtype, 3, width)
        inner = (1, view.strides[1]) if form.channels_last else (form.length * conv.vector // width, 1)
        slots = None if form.slot_dtype is None else vectors_at(pool.slots, 1, form.slot_dtype)
        flags = vectors_at(pool.has_initial_state, 1, "uint8")
        parts = replace(view, strides=(view.strides[0], *inner))
        return cls(form, conv.vector, width, parts, slots, flags, pool.capacity)

    def slot(self, sequence: Expr, count: Expr) -> Expr:
        """Return the slot of one of ``count`` sequences, or -1 past the last."""
        return T.if_then_else(
            sequence < count, sequence if self.slots is None else self.slots[sequence, 0], -1
        )

    def has(self, slot: Expr) -> Expr:
        return T.And(slot >= 0, slot < self.capacity)

    def at(self, token: Expr, channel: Expr) -> Expr:
        """Return where an element lies in a thread's history."""
        return (
            token * self.vector + channel if self.form.channels_last else channel * self.form.length + token
        )

    @macro
    def load(self, sequence: Expr, slot: Expr, column: Expr) -> Buffer:
        """Return a thread's history, or zeros if the sequence has none."""
        history = T.alloc_local((self.form.length * self.vector,), self.parts.vectors.dtype)
        T.clear(history)
        if self.has_initial_state[sequence, 0] != 0 if self.form.optional else True:
            for part in T.unroll(history.shape[0] // self.width):
                self.parts.load((slot, column, part), history, part * self.width)
        return history

    @macro
    def store(self, history: Buffer, slot: Expr, column: Expr) -> None:
        for part in T.unroll(history.shape[0] // self.width):
            self.parts.store((slot, column, part), history, part * self.width)

    @macro
    def fill(self, window: Window, history: Buffer) -> None:
        """Give the window the tokens that precede the next one."""
        taps = window.conv.form.taps
        for tap in T.unroll(1, taps):
            for channel in T.unroll(self.vector):
                earlier = history[self.at(self.form.length - taps + tap, channel)]
                window.tokens[tap * self.vector + channel] = upcast(earlier)

    @macro
    def append(self, history: Buffer, newest: Buffer) -> None:
        """Shift a token in, and the oldest one out."""
        for channel in T.unroll(self.vector):
            for token in T.unroll(self.form.length - 1):
                history[self.at(token, channel)] = history[self.at(token + 1, channel)]
            history[self.at(self.form.length - 1, channel)] = newest[channel]
