"""The shape of a block of the Hopper forward pass: its tiles, shared memory and registers."""

from dataclasses import dataclass
from typing import Any

from tileops.attention.kernels import boxes, channels, widening
from tileops.attention.kernels.channels import Channel, Item
from tileops.attention.kernels.problem import Problem, Variant
from tileops.attention.kernels.strips import tile_bytes
from tileops.tiles import T, wgmma

PAGE_PIECE = 16


@dataclass(frozen=True)
class ForwardConfig:
    """The warpgroups that multiply, and the keys of a tile.

    Attributes:
        held: Whether queries stay in registers, which spares shared memory half of its reads.
        piece: The keys that one load takes from a page.
        query_stages, key_stages: The slots of the rings.
        staged: The strips that a warp can be storing at once.
    """

    groups: int
    keys: int
    held: bool
    piece: int = 0
    query_stages: int = 1
    key_stages: int = 2
    staged: int = 1

    @property
    def rows(self) -> int:
        return self.groups * wgmma.ROWS

    def registers(self, variant: Variant) -> tuple[int, int]:
        """Return those of a thread that loads, and of one that multiplies."""
        if variant.coded:
            return 104, 200
        return (32, 160) if self.groups == 3 else (40, 232) if self.piece == PAGE_PIECE else (24, 240)

    def notes(self, variant: Variant) -> int:
        """Return the offset of the last part of shared memory."""
        pair = tile_bytes(self.keys, variant.width) + tile_bytes(self.keys, variant.value_width)
        queries = self.query_stages * tile_bytes(self.rows, variant.width)
        codes = variant.coded * widening.code_bytes(variant, self.keys)
        return queries + self.key_stages * pair + 4 * self.groups * self.staged * boxes.STAGING + codes

    def shared_bytes(self, variant: Variant) -> int:
        return self.notes(variant) + channels.NOTE_BYTES


@dataclass(frozen=True)
class Block:
    """What all threads of a block share. ``scales`` has the factors of a cache of codes."""

    p: Problem
    config: ForwardConfig
    arena: Any
    warp: Any
    queries: Channel
    keys: Channel
    values: Channel
    scales: Any

    def post(self, number: Any, item: Item) -> None:
        channels.post(self.arena, self.config.notes(self.p.variant), number, item)

    def item(self, number: Any) -> Item:
        return channels.read(self.arena, self.config.notes(self.p.variant), number)


def first_rows(config: ForwardConfig, length: Any) -> Any:
    """Return the rows of a sequence's first tile. A causal mask makes it the cheapest to leave short."""
    if config.rows % config.keys == 0:  # The others would no longer end where tiles of keys do.
        return config.rows
    return (T.truncmod(T.truncdiv(length - 1, wgmma.ROWS), config.groups) + 1) * wgmma.ROWS


def end_of(config: ForwardConfig, item: Item) -> Any:
    """Return the row from which on a tile's results are not its own."""
    if config.rows % config.keys == 0:
        return item.length
    return T.Select(item.row == 0, T.min(first_rows(config, item.length), item.length), item.length)
