"""Boxes of pixels, which one TMA load brings into a tile, a pixel a row.

A tap of the filter is the same box, shifted. TMA's zero fill beyond the image is the padding.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from tileops.convolution.kernels.call_spec import ConvCall
from tileops.convolution.kernels.common.multistage import gemm_refusal
from tileops.tiles import Buffer, Expr, T, tma
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS

BLOCK_M = 128
CONSUMER_WARPS = BLOCK_M // 16
THREADS = 32 * CONSUMER_WARPS + 128  # The producer is a whole warpgroup, so that it can give up registers.
PRODUCER_REGISTERS = 40
CONSUMER_REGISTERS = 232
MAX_SIDE = 256
"""The most pixels that a box may span on an axis, with those that a stride skips."""
_MAX_STRIDE = 4  # So that 64 pixels fit.


def tma_refusal(call: ConvCall, takes_tf32: bool = False) -> str | None:
    if call.source_channels <= SWIZZLE_ELEMENTS // 2:
        return f"needs over 32 channels in a group of the source, got {call.source_channels}"
    if (stride := max(window.source_stride for window in call.windows)) > _MAX_STRIDE:
        return f"takes strides up to {_MAX_STRIDE}, got {stride}"
    return gemm_refusal(call, use_wgmma=not (takes_tf32 and call.tf32))


def image_map(
    image: Buffer, shape: Sequence[Expr], box: Sequence[Expr], strides: Sequence[int] = (1, 1, 1)
) -> Expr:
    """Return the descriptor of a packed image, for 128 bytes of each of some pixels, ``strides`` apart."""
    steps = (1, *strides, 1)
    spans = list(map(mul, (*box, SWIZZLE_BYTES // image.dtype.bytes), steps))
    pitches = accumulate((T.cast(size, "int64") for size in shape[:0:-1]), mul, initial=image.dtype.bytes)
    return tma.tensor_map(image.data, str(image.dtype), shape, list(pitches)[::-1], spans, steps)
