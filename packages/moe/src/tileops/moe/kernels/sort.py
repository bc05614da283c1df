"""A stable counting sort of the pairs by expert, with a CTA for each expert and one for other ranks' pairs.

Each warp scans its own range of the ids, and counts the pairs of earlier experts and those of its CTA's.
After one barrier it knows where its pairs start, and a second pass gives each its place. CTAs share nothing,
so there is no scratch memory, and the ids come from L2.
"""

from dataclasses import dataclass
from typing import Any

from tileops.core import program
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.reduce import WARP_SIZE, warp_redux
from tileops.tiles.warp import ballot, lane_id, popcount, rank_in, warp_id

_WARPS = WARP_SIZE  # So that each lane can read the counts of one warp.
_THREADS = _WARPS * WARP_SIZE
_LOADS_PER_LANE = 8
CHUNK = _LOADS_PER_LANE * WARP_SIZE
"""How many ids a warp loads in one iteration."""


@dataclass(frozen=True)
class Pairs:
    """The ``count`` ids of a call, on a rank that holds ``experts`` experts from ``first_expert`` on."""

    ids: Buffer
    count: Expr
    experts: Expr
    first_expert: Expr

    def local_expert(self, pair: Expr) -> Expr:
        """Return a pair's expert, counted on this rank; ``experts`` for another rank's, or past the end."""
        expert = pin(self.ids[T.cast(T.min(pair, self.count - 1), "int64"), 0])
        on_rank = T.And(expert >= self.first_expert, expert < self.first_expert + self.experts)
        return pin(T.Select(T.And(pair < self.count, on_rank), expert - self.first_expert, self.experts))

    def load_chunk(self, start: Expr) -> tuple[tuple[Expr, Expr], ...]:
        """Return the index and the `local_expert` of each of this lane's pairs in the chunk at ``start``."""
        pairs = [pin(start + step * WARP_SIZE + lane_id()) for step in range(_LOADS_PER_LANE)]
        return tuple((pair, self.local_expert(pair)) for pair in pairs)


@program(EXPLICIT_PASSES, by_address=True)
def sort_pairs(pdl: bool) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        ids: T.ptr, offsets: T.ptr, places: T.ptr, count: T.int32, experts: T.int32, first_expert: T.int32
    ):
        pairs = Pairs(vectors_at(ids, 1, "int32"), count, experts, first_expert)
        _schedule(pdl, pairs, vectors_at(offsets, 1, "int32"), vectors_at(places, 1, "int32"))

    return main


@macro
def _schedule(pdl: bool, pairs: Pairs, offsets: Buffer, places: Buffer) -> None:
    with T.Kernel(pairs.experts + 1, threads=_THREADS, name="sort_pairs") as cta_expert:
        warp_counts = T.alloc_shared((2, _WARPS), "int32", scope="shared")
        earlier = T.alloc_local((1,), "int32")
        own = T.alloc_local((1,), "int32")
        next_place = T.alloc_local((1,), "int32")
        chunks = pin(T.ceildiv(pairs.count, _WARPS * CHUNK))
        start = pin(warp_id() * chunks * CHUNK)
        earlier[0] = 0
        own[0] = 0
        wait_for_previous(pdl)

        # First pass: count the pairs of earlier experts, and those of this one.
        for chunk in T.unroll(chunks, unroll_factor=1):
            for _, expert in pairs.load_chunk(start + chunk * CHUNK):
                earlier[0] += T.Select(expert < cta_expert, 1, 0)
                own[0] += T.Select(expert == cta_expert, 1, 0)
        counts = warp_redux(earlier[0], "add"), warp_redux(own[0], "add")
        if lane_id() == 0:
            warp_counts[0, warp_id()] = counts[0]
            warp_counts[1, warp_id()] = counts[1]
        T.sync_threads()  # Wait for every warp's counts.

        # This warp's pairs follow those of all earlier experts, and this expert's in earlier warps.
        in_earlier_warp = T.Select(lane_id() < warp_id(), warp_counts[1, lane_id()], 0)
        next_place[0] = warp_redux(warp_counts[0, lane_id()] + in_earlier_warp, "add")

        # Second pass: give each pair its place.
        for chunk in T.unroll(chunks, unroll_factor=1):
            for pair, expert in pairs.load_chunk(start + chunk * CHUNK):
                matches = ballot(expert == cta_expert)
                if T.And(expert == cta_expert, pair < pairs.count):
                    place = next_place[0] + rank_in(matches)
                    places[T.cast(pair, "int64"), 0] = T.Select(cta_expert < pairs.experts, place, -1)
                next_place[0] += popcount(matches)

        # The last warp has reached the end of the expert's rows.
        if T.And(T.get_thread_binding() == _THREADS - 1, cta_expert < pairs.experts):
            offsets[T.cast(cta_expert, "int64"), 0] = next_place[0]
