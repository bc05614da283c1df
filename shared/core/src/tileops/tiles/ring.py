"""Compatibility only: the older names of `pipeline` and `mainloop`, which released kernels import."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tileops.tiles.mainloop import Mainloop, make_mainloop
from tileops.tiles.pipeline import MAX_STAGES as MAX_STAGES
from tileops.tiles.pipeline import DynamicPipeline, usable_smem
from tileops.tiles.tile import Tile, _as_operand

largest_arena = usable_smem


@dataclass(frozen=True)
class Ring:
    """A `Mainloop` and its pipeline."""

    arena: Any
    left: Tile
    right: Tile
    stages: Any
    full: Any
    empty: Any
    place: Any
    warp: Any
    descriptors: tuple[Any, Any]

    @property
    def slot(self) -> Any:
        return _pipeline(self).stage

    @property
    def phase(self) -> Any:
        return _pipeline(self).phase

    @property
    def offset(self) -> Any:
        return _pipeline(self).offset


def _pipeline(ring: Ring) -> DynamicPipeline:
    return DynamicPipeline(0, ring.right.end, ring.stages, ring.full, ring.empty, ring.place)


def _mainloop(ring: Ring) -> Mainloop:
    a, b = _as_operand(ring.left), _as_operand(ring.right)
    return Mainloop(ring.arena, a, b, _pipeline(ring), ring.warp, ring.descriptors)


def make_ring(arena: Any, size: Any, left: Tile, right: Tile) -> Ring:
    """`make_mainloop`."""
    made = make_mainloop(arena, size, _as_operand(left), _as_operand(right))
    pipeline = made.pipeline
    barriers = pipeline.full, pipeline.empty
    return Ring(arena, left, right, pipeline.stages, *barriers, pipeline.state, made.warp, made.descriptors)


def fill(ring: Ring, left_at: tuple[Any, Any], right_at: tuple[Any, Any], k: Any) -> None:
    """`Mainloop.load`."""
    _mainloop(ring).load(left_at, right_at, k)


def multiply(
    ring: Ring, steps: Any, sums: Any, widths: Sequence[int], loop: Callable[..., None] | None = None
) -> None:
    """`Mainloop.mma`, whose ``loop`` is given the ring."""
    _mainloop(ring).mma(steps, sums, widths, None if loop is None else lambda _, *rest: loop(ring, *rest))


def skip(ring: Ring, steps: Any) -> None:
    """`Mainloop.skip`."""
    _mainloop(ring).skip(steps)


def advance(ring: Ring) -> None:
    """`Pipeline.advance`."""
    _pipeline(ring).advance()


def release_previous(ring: Ring) -> None:
    """`Pipeline.consumer_release_previous`."""
    _pipeline(ring).consumer_release_previous()
