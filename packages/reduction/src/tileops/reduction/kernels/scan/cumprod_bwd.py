"""The gradient of a cumulative product, without a division, so that zeros need no case of their own.

It is ``y[i - 1] * s[i]``, where ``s[i] = grad_y[i] + x[i + 1] * s[i + 1]``. A group of threads walks a line
from its end: a warp along a row, which scans those affine maps by shuffles, or one thread down a column.
"""

from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels.call_spec import CumprodBwdInterface, Cut, ScanCall
from tileops.reduction.kernels.common.indexing import grid_size
from tileops.reduction.kernels.common.partition import THREADS
from tileops.tiles import T, ceil_div, pin
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import upcast
from tileops.tiles.reduce import Values, warp_scan
from tileops.tiles.warp import WARP_SIZE


class CumprodBwdKernel(Kernel, CumprodBwdInterface):
    """The kernel for any axis. It does not split a line over CTAs."""

    replayable = True
    by_bucket = True

    def __init__(self, dtype: torch.dtype, cast: torch.dtype, group: int) -> None:
        self.kernel = cumprod_bwd(dtype_name(dtype), dtype_name(cast), group)

    @classmethod
    def group_for(cls, call: ScanCall) -> int:
        return WARP_SIZE if call.cut.inner == 1 else 1

    def forward(self, grad_y: Tensor, x: Tensor, y: Tensor, cut: Cut) -> Tensor:
        grad_x = x.new_empty(x.shape)
        self.kernel.on(x)(grad_y, x, y, grad_x, cut.outer * cut.inner, cut.length, cut.inner)
        return grad_x


def _compose(first: Values, then: Values) -> Values:
    """Each is the scale and the offset of an affine map."""
    return then[0] * first[0], then[0] * first[1] + then[1]


@program(EXPLICIT_PASSES, by_address=True)
def cumprod_bwd(dtype: str, y_dtype: str, group: int) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        incoming: T.ptr, factors: T.ptr, products: T.ptr, result: T.ptr,
        lines: T.int64, length: T.int64, inner: T.int64,
    ):
        grad_y, y = [vectors_at(address, 1, y_dtype) for address in (incoming, products)]
        x, grad_x = [vectors_at(address, 1, dtype) for address in (factors, result)]
        with T.Kernel(grid_size(lines, THREADS // group), threads=THREADS, name="cumprod_bwd") as block:
            # Prologue. Groups past the last line repeat it and store nothing.
            carry = T.alloc_local((1,), "float32")
            lane = pin(T.get_thread_binding() % group)
            own_line = pin(T.cast(block, "int64") * (THREADS // group) + T.get_thread_binding() // group)
            line = pin(T.min(own_line, lines - 1))
            outer = pin(T.truncdiv(line, inner))
            start = pin(outer * length * inner + (line - outer * inner))
            steps = pin(ceil_div(length, group))
            carry[0] = 0.0
            for step in T.serial(steps):
                # Load, with the lanes in reverse. Past the end, the map is the identity.
                i = pin((steps - step) * group - 1 - lane)
                at = pin(start + i * inner)
                scale = pin(T.if_then_else(i + 1 < length, upcast(x[at + inner, 0]), 1.0))
                offset = pin(T.if_then_else(i < length, upcast(grad_y[at, 0]), 0.0))

                # Compose each lane's map with those of the lanes before it, and apply it to the carry.
                composed = warp_scan((scale, offset), _compose, group)
                total = pin(composed[1] + T.Select(step > 0, composed[0] * carry[0], 0.0))
                carry[0] = T.shfl_sync(total, group - 1) if group > 1 else total

                # Store.
                if T.And(own_line < lines, i < length):
                    before = T.if_then_else(i > 0, upcast(y[at - inner, 0]), 1.0)
                    grad_x[at, 0] = T.cast(before * total, dtype)
    # fmt: on

    return main
