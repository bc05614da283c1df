"""The launch arguments of the swap-AB GEMM, and the tensors that its program makes of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tileops.gemm.kernels.swap_ab.config import LONG_GROUP, SwapABConfig, SwapABVariant
from tileops.tiles import Buffer, Expr, T, ceil_div
from tileops.tiles.language import vectors_at


class SwapABArgs(NamedTuple):
    """A program's view of the call ``y = x @ weight.T``, for ``m`` tokens and ``n`` outputs.

    If it is unswapped, ``x`` and ``m`` are the weight's, and ``weight`` and ``n`` the tokens'.

    Attributes:
        y_scale: Under a gate, the scales of the result, which is then in FP8. For W4A8, those of its columns.
        k: The length of a token in 16-bit elements. Two 8-bit values count as one element of an operand.
        groups: How many weights there are; or for a single int4 weight, how many scales a row has.
        block_m: The most tokens in a tile.
        box_m: The tokens in one TMA load.
        clusters: The size of the grid, in clusters of ``config.splits`` CTAs.
        scale_stride: For scales in the epilogue, 1 if each row has its own and else 0. For an int4 weight,
            the size of a group over 64.
    """

    variant: SwapABVariant
    config: SwapABConfig
    x: Buffer
    weight: Buffer
    weight_scale: Buffer
    y: Buffer
    offsets: Buffer
    x_scale: Buffer
    bias: Buffer
    y_scale: Buffer
    groups: Expr
    m: Expr
    n: Expr
    k: Expr
    block_m: Expr
    box_m: Expr
    clusters: Expr
    scale_stride: Expr


def swap_ab_function(
    schedule: Callable[[SwapABArgs], None], variant: SwapABVariant, config: SwapABConfig
) -> Any:
    """Return the ``T.prim_func`` that runs the macro ``schedule``."""
    has_many_x = variant.batched or (variant.grouped and variant.unswapped)

    def matrices(address: Expr, count: Expr, rows: Expr, columns: Expr) -> Buffer:
        row_stride = T.cast(columns, "int64")
        strides = row_stride * rows, row_stride, 1
        return T.make_tensor(address, (count, rows, columns), variant.dtype, strides)

    def weight_and_scales(
        weight: Expr, scales: Expr, groups: Expr, n: Expr, k: Expr, scale_stride: Expr
    ) -> tuple[Buffer, Buffer]:
        if variant.mxfp4:  # The scales are read in pairs.
            return matrices(weight, groups, n, k // 4), vectors_at(scales, 1, "uint16")
        # In int4, each 64 outputs by 16 inputs are 256 elements, and a zero point follows each scale.
        if variant.int4 and variant.grouped:
            group_size = (
                64 * scale_stride if variant.int4_group_size == LONG_GROUP else variant.int4_group_size
            )
            factors = matrices(scales, groups, T.truncdiv(k, group_size), 2 * n)
            return matrices(weight, groups * ceil_div(n, 64), k // 16, 256), factors
        if variant.int4:
            return matrices(weight, ceil_div(n, 64), k // 16, 256), matrices(scales, 1, groups, 2 * n)
        shape = (n, k) if variant.trans_b else (k, n)
        count = 1 if variant.grouped and variant.unswapped else groups
        return matrices(weight, count, *shape), vectors_at(scales, 1, "float32")

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def gemm(  # type: ignore[no-untyped-def]
        x: T.ptr, weight: T.ptr, y: T.ptr, offsets: T.ptr, x_scale: T.ptr, weight_scale: T.ptr, bias: T.ptr,
        y_scale: T.ptr, groups: T.int32, m: T.int32, n: T.int32, k: T.int32,
        block_m: T.int32, box_m: T.int32, clusters: T.int32, scale_stride: T.int32,
    ):
        schedule(SwapABArgs(
            variant,
            config,
            matrices(x, groups if has_many_x else 1, m, k),
            *weight_and_scales(weight, weight_scale, groups, n, k, scale_stride),
            vectors_at(y, 8, variant.dtype),
            vectors_at(offsets, 1, "int32"),
            vectors_at(x_scale, 1, "float32"),
            vectors_at(bias, 1, variant.dtype),
            vectors_at(y_scale, 1, "float32") if variant.gated or variant.w4a8 else None,
            groups, m, n, k, block_m, box_m, clusters, scale_stride,
        ))
    # fmt: on

    return gemm
