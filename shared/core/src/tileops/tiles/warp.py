"""A thread's lane and warp, and the votes by which it finds its rank among lanes that meet a condition."""

from tileops.tiles.language import Expr, T, pin

WARP_SIZE = 32


def lane_id() -> Expr:
    """Return this thread's index in its warp."""
    return T.get_thread_binding() % WARP_SIZE


def warp_id() -> Expr:
    """Return the index of this thread's warp in its CTA. To choose a role by it, see `ptxas.warp_index`."""
    return T.get_thread_binding() // WARP_SIZE


def ballot(condition: Expr) -> Expr:
    """Return a mask with a bit for each lane in which ``condition`` holds. The whole warp must call it."""
    return pin(T.call_extern("uint32", "__ballot_sync", T.uint32(0xFFFFFFFF), condition))


def popcount(mask: Expr) -> Expr:
    """Return how many lanes a `ballot` holds."""
    return T.call_pure_extern("int32", "__popc", mask)


def rank_in(mask: Expr) -> Expr:
    """Return how many lanes of a `ballot` come before this one."""
    lower_lanes = (T.uint32(1) << T.cast(lane_id(), "uint32")) - T.uint32(1)
    return popcount(mask & lower_lanes)
