"""Tiles of B that come from several weights, without a copy that concatenates them.

In a gated GEMM, a tile interleaves rows of ``b`` and of ``up``. In a joint launch, the tiles along N cover
its three weights one after another, and none spans two.
"""

from dataclasses import replace
from typing import NamedTuple

from tileops.gemm.kernels.dense.arguments import GemmArgs
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, tma
from tileops.tiles.mainloop import Mainloop
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS, OperandTile


def count_n_tiles(args: GemmArgs, block_n: Expr) -> Expr:
    """Return how many tiles cover all the weights."""
    first = ceil_div(args.n, args.output_columns(block_n))
    return sum((ceil_div(other.n, block_n) for other in args.further), first)


def select_gemm(launch: GemmArgs, n_tile: Expr, block_n: int) -> tuple[GemmArgs, Expr, Expr]:
    """Return which GEMM of a launch a tile belongs to, the tile's number in it, and that GEMM's index.

    TMA cannot read the ``b`` that this returns, whose address is not a parameter; see `load_joint`.
    """
    if not launch.further:
        return launch, n_tile, 0
    gemms = (launch, *launch.further)
    second_start = pin(ceil_div(gemms[0].n, block_n))
    third_start = pin(ceil_div(gemms[0].n, block_n) + ceil_div(gemms[1].n, block_n))
    index = pin(T.cast(n_tile >= second_start, "int32") + T.cast(n_tile >= third_start, "int32"))

    def select(values: list[Expr]) -> Expr:
        return T.Select(index == 0, values[0], T.Select(index == 1, values[1], values[2]))

    def select_tensor(name: str, shape: tuple[Expr, ...], strides: tuple[Expr, ...] | None = None) -> Buffer:
        addresses = [
            T.call_pure_extern("uint64", "reinterpret_cast<uint64_t>", getattr(gemm, name).data)
            for gemm in gemms
        ]
        return T.make_tensor_from_addr(select(addresses), shape, launch.variant.dtype, strides)

    alignment = launch.variant.store_alignment
    n = pin(select([gemm.n // alignment for gemm in gemms])) * alignment
    selected = launch._replace(
        b=select_tensor("b", (1, n, launch.b.shape[2]), launch.b.strides),
        d=select_tensor("d", (1, launch.m, n), (T.int64(0), T.cast(n, "int64"), 1)),
        bias=None if launch.bias is None else select_tensor("bias", (n,)),
        n=n,
    )
    return selected, pin(n_tile - select([0, second_start, third_start])), index


@macro
def load_joint(
    mainloop: Mainloop,
    launch: GemmArgs,
    gemm_index: Expr,
    weights_at: tuple[Expr, Expr],
    tokens_at: tuple[Expr, Expr],
    k: Expr,
) -> None:
    """`Mainloop.load` under swap-AB, with the weights of GEMM ``gemm_index``."""
    for index, gemm in tuple(enumerate((launch, *launch.further))):
        if gemm_index == index:
            replace(mainloop, a=replace(mainloop.a, tensor=gemm.b)).load(weights_at, tokens_at, k)


class _Box(NamedTuple):
    """One TMA load of a gated tile."""

    tile: OperandTile
    first_row: Expr
    k: Expr


def load_gated(
    mainloop: Mainloop, args: GemmArgs, row: Expr, column: Expr, k: Expr, *, interleave: int, swap_ab: bool
) -> None:
    """`Mainloop.load`, where the weights' tile alternates ``interleave`` rows of ``b`` and of ``up``."""
    pipeline = mainloop.pipeline
    weights = mainloop.a if swap_ab else mainloop.b
    stage = pin(pipeline.stage)
    boxes_per_panel = weights.mn // interleave
    boxes = []
    for panel in range(weights.k // SWIZZLE_ELEMENTS):
        for i in range(boxes_per_panel):
            source = args.up if i % 2 else args.b
            offset = weights.offset + (panel * weights.mn + i * interleave) * SWIZZLE_BYTES
            tile = OperandTile(source, k_major=True, mn=interleave, k=SWIZZLE_ELEMENTS, offset=offset)
            boxes.append(_Box(tile, column + i // 2 * interleave, k + panel * SWIZZLE_ELEMENTS))

    # The mainloop acquires the stage and expects all of its bytes, but loads only one box of the weights.
    box = boxes.pop(boxes_per_panel - 1)
    if swap_ab:
        replace(mainloop, a=box.tile).load((0, box.first_row), (0, row), k)
    else:
        replace(mainloop, b=box.tile).load((0, row), (0, box.first_row), k)
    for box in boxes:
        stage_offset = stage * pipeline.stage_bytes
        tma.load_operand(box.tile, 0, box.first_row, box.k, mainloop.smem, stage_offset, pipeline.full[stage])
