"""A ring of shared-memory slots that one thread fills by TMA and other warps read.

Each slot has a ``full`` barrier, which its loads complete, and an ``empty`` one, at which each reading
warp arrives. Every thread keeps its own place in the ring. In a cluster whose blocks load into each other,
a slot is empty only when the readers of all of them have left it.
"""

from dataclasses import dataclass
from typing import Any

from tileops.tiles import tma
from tileops.tiles.language import T, macro

# Roles, barriers and bounds are written out in such a program, so TileLang is to add none of its own.
EXPLICIT_PASSES = {
    "tl.disable_warp_specialized": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_safe_memory_legalize": True,
}


@dataclass(frozen=True)
class Ring:
    """The barriers of a ring, and this thread's place in it."""

    stages: int
    reader_warps: int
    blocks: int
    full: Any
    empty: Any
    place: Any

    @property
    def slot(self) -> Any:
        return self.place[0]

    @property
    def phase(self) -> Any:
        return self.place[1]


@macro
def make_ring(stages: int, reader_warps: int, blocks: int = 1) -> Ring:
    """Allocate a ring that ``reader_warps`` warps read in each of ``blocks`` blocks of a cluster."""
    full = T.alloc_barrier([1] * stages)
    empty = (T.alloc_cluster_barrier if blocks > 1 else T.alloc_barrier)([reader_warps * blocks] * stages)
    place = T.alloc_local((2,), "int32")
    place[0] = 0
    place[1] = 0
    return Ring(stages, reader_warps, blocks, full, empty, place)


@macro
def advance(ring: Ring) -> None:
    """Move on to the next slot."""
    place = ring.place
    place[1] = ring.phase ^ T.cast(ring.slot == ring.stages - 1, "int32")
    place[0] = T.Select(ring.slot == ring.stages - 1, 0, ring.slot + 1)


@macro
def wait_empty(ring: Ring) -> None:
    """Wait until this slot may be loaded."""
    T.mbarrier_wait_parity(ring.empty[ring.slot], ring.phase ^ 1)


@macro
def claim(ring: Ring, *buffers: Any) -> None:
    """Wait for this slot, which is full again once its tile of each of ``buffers`` has landed."""
    wait_empty(ring)
    size = sum([int(tiles.shape[1] * tiles.shape[2]) * tiles.dtype.bytes for tiles in buffers])
    T.mbarrier_arrive_expect_tx(ring.full[ring.slot], size)


def load(ring: Ring, matrices: Any, corner: tuple[Any, Any, Any], tiles: Any, **options: Any) -> None:
    """Start loading this slot of ``tiles``; see `tma.load_tile`."""
    tma.load_tile(matrices, corner, tiles, ring.slot, ring.full[ring.slot], **options)


@macro
def drain(ring: Ring) -> None:
    """Wait until every slot is empty, after which no other block of the cluster will touch this one."""
    for _ in T.serial(ring.stages):
        wait_empty(ring)
        advance(ring)


@macro
def wait_full(ring: Ring) -> None:
    """Wait until this slot's loads have landed."""
    T.mbarrier_wait_parity(ring.full[ring.slot], ring.phase)


@macro
def release_previous(ring: Ring) -> None:
    """Give the slot before this one back to the loader. All of a reading warp calls it."""
    previous = T.Select(ring.slot == 0, ring.stages - 1, ring.slot - 1)
    lane = T.get_thread_binding() % 32
    if lane < ring.blocks:
        if ring.blocks == 1:
            T.mbarrier_arrive(ring.empty[previous])
        else:
            T.mbarrier_arrive(ring.empty[previous], lane)


@macro
def multiply_slots(ring: Ring, steps: Any, left: Any, right: Any, accumulator: Any, **layout: Any) -> None:
    """Set ``accumulator`` to the sum of ``left[slot] @ right[slot]`` over the next ``steps`` > 0 slots.

    One product stays in flight while the next is issued, so the tensor cores never wait for a barrier.
    Warps split the rows. ``layout`` holds ``transpose_A`` and ``transpose_B``.
    """
    registers = int(accumulator.shape[0] * accumulator.shape[1]) // (32 * ring.reader_warps)
    for step in T.serial(steps):
        wait_full(ring)
        slot = ring.slot
        T.wgmma_gemm(
            left[slot, :, :],
            right[slot, :, :],
            accumulator,
            policy=T.GemmWarpPolicy.FullRow,
            clear_accum=step == 0,
            **layout,
        )
        T.wait_wgmma(1)
        if step > 0:
            release_previous(ring)
        advance(ring)
    T.wait_wgmma(0)
    T.warpgroup_fence_operand(accumulator, num_regs=registers)
    release_previous(ring)
