"""Warp votes, by which a lane finds its rank among the lanes that meet a condition."""

from tileops.tiles import Expr, T, pin
from tileops.tiles.reduce import WARP_SIZE


def lane_id() -> Expr:
    return T.get_thread_binding() % WARP_SIZE


def warp_id() -> Expr:
    return T.get_thread_binding() // WARP_SIZE


def ballot(condition: Expr) -> Expr:
    """Return a mask with a bit for each lane in which ``condition`` holds. The whole warp must call it."""
    return pin(T.call_extern("uint32", "__ballot_sync", T.uint32(0xFFFFFFFF), condition))


def popcount(mask: Expr) -> Expr:
    return T.call_pure_extern("int32", "__popc", mask)


def rank_in(mask: Expr) -> Expr:
    """Return how many lanes of a `ballot` come before this one."""
    lower_lanes = (T.uint32(1) << T.cast(lane_id(), "uint32")) - T.uint32(1)
    return popcount(mask & lower_lanes)
