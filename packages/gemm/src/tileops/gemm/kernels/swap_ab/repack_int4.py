"""Repacking from GPTQ's or AWQ's layout to that of `int4`.

It runs once for a weight, so it is plain: a thread gathers the eight values of one word.
"""

from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.gemm.kernels.call_spec import RepackFwdInterface
from tileops.gemm.kernels.swap_ab.int4 import packed_coords
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import upcast

_TILE = 64
_TILE_WORDS = _TILE * _TILE // 8


class RepackInt4Kernel(Kernel, RepackFwdInterface):
    """A CTA makes the 512 words of 64 outputs by 64 inputs, and as many factors."""

    def __init__(self, layout: str, stored: torch.dtype, dtype: torch.dtype) -> None:
        self.kernel = repack_int4(layout, dtype_name(stored), dtype_name(dtype))
        self._dtype = dtype

    def forward(self, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> tuple[Tensor, Tensor]:
        groups, n = scales.shape
        k_tiles = qweight.numel() // (8 * n)
        packed = qweight.new_empty(ceil_div(n, _TILE), k_tiles, _TILE_WORDS)
        factors = scales.new_empty((groups, n, 2), dtype=self._dtype)
        self.kernel.on(qweight)(qweight, scales, qzeros, packed, factors, groups, n, k_tiles)
        return packed, factors


@program(EXPLICIT_PASSES, by_address=True)
def repack_int4(layout: str, scale_dtype: str, dtype: str) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        qweight: T.ptr, scales: T.ptr, qzeros: T.ptr, packed: T.ptr, factors: T.ptr,
        groups: T.int32, n: T.int32, k_tiles: T.int32,
    ):
        _schedule(
            layout,
            qweight=vectors_at(qweight, 1, "uint32"),
            scales=vectors_at(scales, 1, scale_dtype),
            qzeros=vectors_at(qzeros, 1, "uint32"),
            packed=vectors_at(packed, 1, "uint32"),
            factors=vectors_at(factors, 2, dtype),
            groups=groups,
            n=n,
            k_tiles=k_tiles,
        )
    # fmt: on

    return main


@macro
def _schedule(
    layout: str,
    qweight: Buffer,
    scales: Buffer,
    qzeros: Buffer,
    packed: Buffer,
    factors: Buffer,
    groups: Expr,
    n: Expr,
    k_tiles: Expr,
) -> None:
    # GPTQ subtracts this from the whole word, so a zero point of 0 borrows from the next one.
    zero_point_offsets = 0x11111111 if layout == "gptq" else 0
    with T.Kernel(ceil_div(n, _TILE) * k_tiles, threads=_TILE_WORDS, name="repack") as cta:
        word = T.alloc_local((1,), "uint32")
        thread = T.get_thread_binding()
        n_tile = pin(T.truncdiv(cta, k_tiles))
        k_tile = cta - n_tile * k_tiles

        # Gather and store one word. Four neighbouring threads make the words of one thread of the GEMM.
        word[0] = 0
        for position in tuple(range(8)):
            row, column = packed_coords(position, thread // 4)
            i = pin(n_tile * _TILE + row)
            j = pin(T.cast(k_tile * _TILE + thread % 4 * 16 + column, "int64"))
            if i < n:
                if layout == "gptq":
                    word[0] |= _unpack(layout, qweight[j // 8 * n + i, 0], j) << 4 * position
                else:
                    word[0] |= _unpack(layout, qweight[j * (n // 8) + i // 8, 0], i) << 4 * position
        index = pin(T.cast(cta, "int64") * _TILE_WORDS + thread)
        packed[index, 0] = word[0]

        # Put a scale and its zero point side by side.
        if index < T.cast(groups, "int64") * n:
            factors[index, 0] = T.cast(upcast(scales[index, 0]), factors.dtype)
            zero_points = qzeros[index // 8, 0] + T.uint32(zero_point_offsets)
            factors[index, 1] = T.cast(upcast(_unpack(layout, zero_points, index)), factors.dtype)


def _unpack(layout: str, word: Expr, index: Expr) -> Expr:
    """Return value ``index % 8`` of a word. AWQ keeps the even ones in the low half."""
    position = index % 8 if layout == "gptq" else index % 8 // 2 + index % 2 * 4
    return word >> T.cast(4 * position, "uint32") & 15
