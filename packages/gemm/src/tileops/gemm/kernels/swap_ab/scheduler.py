"""The tile scheduler of the swap-AB GEMM, which every warp runs for itself.

The sizes of groups stay on the GPU. A warp finds its CTA's next tile by a prefix sum over the tile counts of
32 groups at a time. The rows after the last offset are one more group, which has no weight.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tileops.gemm.kernels.call_spec import GROUP
from tileops.gemm.kernels.common.tile_order import rasterize, tile_start
from tileops.gemm.kernels.grouped.offsets import group_end
from tileops.gemm.kernels.swap_ab.arguments import SwapABArgs
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.ptxas import warp_uniform
from tileops.tiles.reduce import WARP_SIZE, warp_prefix_sum
from tileops.tiles.warp import lane_id

_RASTER_SWIZZLE = 8


@dataclass(frozen=True)
class WorkTile:
    """``tokens`` tokens from ``first_token`` on, times a group's weight from output ``first_column`` on.

    ``padded_tokens`` is the N of its WGMMAs, and one of the config's values of block M. ``column_end`` is
    where the outputs end; if the GEMM is unswapped, that is the end of the group's tokens.
    """

    group: Expr
    first_token: Expr
    tokens: Expr
    padded_tokens: Expr
    first_column: Expr
    column_end: Expr


@dataclass(frozen=True)
class KRange:
    """The K steps that a CTA takes of each tile: all, unless its cluster splits K."""

    first: Expr
    steps: Expr

    def steps_of(self, args: SwapABArgs, tile: WorkTile) -> Expr:
        """Return how many stages a tile takes: none for the rows after the last group."""
        if not args.variant.grouped:
            return self.steps
        return pin(T.Select(tile.group < args.groups, self.steps, 0))


def for_each_tile(args: SwapABArgs, cluster: Expr, process: Callable[[WorkTile], None]) -> None:
    """Have a whole warp ``process`` each tile of cluster number ``cluster``."""
    if args.variant.grouped and args.variant.unswapped:
        n_tiles = pin(ceil_div(args.m, args.block_m))
    else:
        n_tiles = pin(ceil_div(args.n, args.config.block_n))
    if args.variant.grouped:
        _for_each_grouped_tile(args, cluster, n_tiles, process)
    else:
        _for_each_dense_tile(args, cluster, n_tiles, process)


@macro
def _for_each_dense_tile(
    args: SwapABArgs, cluster: Expr, n_tiles: Expr, process: Callable[[WorkTile], None]
) -> None:
    block_m = args.block_m
    m_tiles = pin(ceil_div(args.m, block_m))
    for iteration in T.serial(ceil_div(_count_tiles(args, m_tiles, n_tiles) - cluster, args.clusters)):
        index = pin(cluster + iteration * args.clusters)
        batch, m_tile, n_tile = rasterize(index, m_tiles, n_tiles, _RASTER_SWIZZLE)
        # A tile is shifted back only from the edge of the true tokens, since a weight has blocks of scales.
        first_token = pin(m_tile * block_m) if args.variant.unswapped else tile_start(m_tile, block_m, args.m)
        tokens = pin(T.min(args.m - first_token, block_m))
        block_n = args.config.block_n
        first_column = (
            tile_start(n_tile, block_n, args.n) if args.variant.unswapped else pin(n_tile * block_n)
        )
        process(
            WorkTile(batch if args.variant.batched else 0, first_token, tokens, block_m, first_column, args.n)
        )


def _count_tiles(args: SwapABArgs, m_tiles: Expr, n_tiles: Expr) -> Expr:
    return args.groups * m_tiles * n_tiles if args.variant.batched else m_tiles * n_tiles


@macro
def _for_each_grouped_tile(
    args: SwapABArgs, cluster: Expr, n_tiles: Expr, process: Callable[[WorkTile], None]
) -> None:
    """``n_tiles`` cover a weight."""
    tile_in_group = _unswapped_tile_in_group if args.variant.unswapped else _tile_in_group
    index = T.alloc_local((1,), "int32")
    group = T.alloc_local((1,), "int32")
    tiles_before = T.alloc_local((1,), "int32")
    running = T.alloc_local((1,), "int32")
    index[0] = cluster
    group[0] = 0
    tiles_before[0] = 0
    running[0] = 1
    while running[0] != 0:
        start, tokens = _find_group(args, n_tiles, index[0], group, tiles_before)
        if group[0] <= args.groups:
            process(tile_in_group(args, n_tiles, pin(index[0] - tiles_before[0]), group[0], start, tokens))
            index[0] += args.clusters
        else:
            running[0] = 0


@macro
def _find_group(
    args: SwapABArgs, n_tiles: Expr, index: Expr, group: Buffer, tiles_before: Buffer
) -> tuple[Expr, Expr]:
    """Advance ``group`` and ``tiles_before`` to the group of tile ``index``; return its start and size."""
    all_tokens = args.n if args.variant.unswapped else args.m
    tile_tokens = args.config.block_n if args.variant.unswapped else args.block_m
    skipped = T.alloc_local((1,), "int32")
    start = T.alloc_local((1,), "int32")
    tokens = T.alloc_local((1,), "int32")
    skipped[0] = WARP_SIZE
    while T.And(skipped[0] == WARP_SIZE, group[0] <= args.groups):
        # Each lane takes a group, and finds the index after its last tile.
        lane_group = pin(group[0] + lane_id())
        start[0] = group_end(args.offsets, lane_group - 1, args.groups, all_tokens)
        tokens[0] = T.max(group_end(args.offsets, lane_group, args.groups, all_tokens) - start[0], 0)
        tiles_end = pin(tiles_before[0] + warp_prefix_sum(ceil_div(tokens[0], tile_tokens) * n_tiles))

        # Skip the groups that end before the tile.
        skipped[0] = T.cast(T.popcount(T.ballot(tiles_end <= index)), "int32")
        last_skipped_end = pin(T.shfl_sync(tiles_end, T.max(skipped[0] - 1, 0)))
        tiles_before[0] = T.Select(skipped[0] > 0, last_skipped_end, tiles_before[0])
        group[0] += skipped[0]
    return (
        pin(T.shfl_sync(start[0], skipped[0] % WARP_SIZE)),
        pin(T.shfl_sync(tokens[0], skipped[0] % WARP_SIZE)),
    )


def _tile_in_group(
    args: SwapABArgs, n_tiles: Expr, index: Expr, group: Expr, start: Expr, tokens: Expr
) -> WorkTile:
    """A group's TMA boxes are spread evenly over its tiles along M. That leaves none of them empty."""
    m_tiles = pin(ceil_div(tokens, args.block_m))
    boxes = pin(ceil_div(tokens, args.box_m))
    _, m_tile, n_tile = rasterize(index, m_tiles, n_tiles, _RASTER_SWIZZLE)
    boxes_per_tile = pin(T.truncdiv(boxes, m_tiles))
    longer_tiles = pin(boxes - boxes_per_tile * m_tiles)  # The first ones have one box more.
    offset = pin((m_tile * boxes_per_tile + T.min(m_tile, longer_tiles)) * args.box_m)
    padded_tokens = (boxes_per_tile + T.Select(m_tile < longer_tiles, 1, 0)) * args.box_m
    return WorkTile(
        group=warp_uniform(group),
        first_token=warp_uniform(start + offset),
        tokens=warp_uniform(T.min(tokens - offset, padded_tokens)),
        padded_tokens=warp_uniform(padded_tokens),
        first_column=warp_uniform(n_tile * args.config.block_n),
        column_end=args.n,
    )


def _unswapped_tile_in_group(
    args: SwapABArgs, weight_tiles: Expr, index: Expr, group: Expr, start: Expr, tokens: Expr
) -> WorkTile:
    """Under a gate, the tile's ``first_token`` is a row of the gate, which fills half of it."""
    block_n = args.config.block_n
    _, token_tile, weight_tile = rasterize(
        index, pin(ceil_div(tokens, block_n)), weight_tiles, _RASTER_SWIZZLE
    )
    rows = GROUP if args.variant.gated else args.block_m
    first_row = warp_uniform(weight_tile * rows)
    return WorkTile(
        group=warp_uniform(group),
        first_token=first_row,
        tokens=rows if args.variant.gated else T.min(args.m - first_row, rows),
        padded_tokens=args.block_m,
        first_column=warp_uniform(start + token_tile * block_n),
        column_end=warp_uniform(start + tokens),
    )
