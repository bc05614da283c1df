"""Rings of shared-memory slots between those who load tiles and the warps that multiply."""

from dataclasses import dataclass
from typing import Any

from tileops.attention.kernels.sequences import Run
from tileops.tiles import T, macro, pin, wgmma

_WORDS = 8
_NOTES = 4  # So that an item can still be read during the one after it, in a ring of two slots.
NOTE_BYTES = 4 * _WORDS * _NOTES


@dataclass(frozen=True)
class Channel:
    """``stages`` slots of ``size`` bytes from ``start`` on. Each thread counts those it has passed."""

    start: int
    size: int
    stages: int
    full: Any
    empty: Any
    passed: Any

    @property
    def slot(self) -> Any:
        return T.cast(T.truncmod(self.passed[0], T.uint32(self.stages)), "int32")

    @property
    def phase(self) -> Any:
        return T.cast(T.truncdiv(self.passed[0], T.uint32(self.stages)) & T.uint32(1), "int32")

    @property
    def offset(self) -> Any:
        return self.start + self.slot * self.size

    @property
    def barrier(self) -> Any:
        return self.full[self.slot]

    @property
    def end(self) -> int:
        return self.start + self.stages * self.size


@macro
def new_channel(start: int, size: int, stages: int, warps: int, writers: int = 1) -> Channel:
    """Return one whose slots are full once so many ``writers`` have each called `expect`."""
    full = T.alloc_barrier([writers] * stages)
    empty = T.alloc_barrier([warps] * stages)
    passed = T.alloc_local((1,), "uint32")
    passed[0] = 0
    return Channel(start, size, stages, full, empty, passed)


@macro
def claim(channel: Channel) -> None:
    """Wait until the readers have left the slot."""
    T.mbarrier_wait_parity(channel.empty[channel.slot], channel.phase ^ 1)


@macro
def expect(channel: Channel, size: int) -> None:
    """Let the slot count as full once ``size`` bytes have landed in it."""
    T.mbarrier_arrive_expect_tx(channel.barrier, size)


@macro
def advance(channel: Channel) -> None:
    channel.passed[0] += 1


@macro
def wait(channel: Channel) -> None:
    T.mbarrier_wait_parity(channel.barrier, channel.phase)


@macro
def release(channel: Channel) -> None:
    """Have a warp leave the slot, and go on to the next."""
    if T.shuffle_elect(32):
        T.mbarrier_arrive(channel.empty[channel.slot])
    advance(channel)


def in_slot(operand: Any, channel: Channel) -> Any:
    """Return an operand of `wgmma.start`, given for the first slot, in the present one."""
    if not isinstance(operand, tuple):
        return operand
    return operand[0], pin(wgmma.moved(operand[1], channel.slot, channel.size))


@dataclass(frozen=True)
class Item:
    """A tile from ``row`` on meets ``steps`` tiles of columns from ``first`` on. The last has none."""

    index: Any
    start: Any
    length: Any
    columns: Any
    head: Any
    row: Any
    first: Any
    steps: Any

    @property
    def run(self) -> Run:
        return Run(self.index, self.start, self.length)


NOTHING = Item(0, 0, 0, 0, 0, 0, 0, 0)


def _words(arena: Any, notes: int, number: Any) -> tuple[Any, Any]:
    return T.view(arena, (arena.shape[0] // 4,), "int32"), notes // 4 + (
        T.cast(number, "int32") & _NOTES - 1
    ) * _WORDS


@macro
def post(arena: Any, notes: int, number: Any, item: Item) -> None:
    """Leave the item of that ``number``, whose slot is claimed, in the ``notes`` at that offset."""
    words, start = _words(arena, notes, number)
    for i, word in tuple(enumerate(vars(item).values())):
        words[start + i] = word


def read(arena: Any, notes: int, number: Any) -> Item:
    """Return an item whose slot has been waited for. Reading it again is cheaper than holding it."""
    words, start = _words(arena, notes, number)
    # The shuffle tells the compiler that the warp agrees, so the word can live in a uniform register.
    return Item(*[pin(T.shfl_sync(words[start + i], 0)) for i in range(_WORDS)])
