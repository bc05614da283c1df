"""Each row's columns in the order of its expert, as GPTQ's ``desc_act`` needs them.

A CTA takes one row. Each warp finds its expert by counting the offsets up to the row. A thread then gathers
the elements of one vector at a time, through L1.
"""

from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.moe.kernels.call_spec import ReorderFwdInterface, RowsCall
from tileops.tiles import T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.reduce import WARP_SIZE, warp_redux
from tileops.tiles.warp import lane_id

_THREADS = 256
_VECTOR = 4


class _Arguments(NamedTuple):
    rows: Pointer
    offsets: Pointer
    order: Pointer
    y: Pointer
    row_count: Int32
    experts: Int32
    row_vectors: Int32


class ReorderKernel(Kernel, ReorderFwdInterface):
    """The schedule for both 16-bit dtypes, which it moves as bits."""

    replayable = True
    by_bucket = True

    def __init__(self, pdl: bool) -> None:
        self.kernel = reorder(pdl)

    @classmethod
    def pdl_for(cls, call: RowsCall) -> bool:
        return call.arch >= 90

    def forward(self, rows: Tensor, offsets: Tensor, order: Tensor) -> Tensor:
        y = rows.new_empty(rows.shape)
        experts, width = order.shape
        self.kernel.on(rows)(rows, offsets, order, y, rows.shape[0], experts, width // _VECTOR)
        return y


@program(EXPLICIT_PASSES, by_address=True)
def reorder(pdl: bool) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(pdl, args))


@macro
def _schedule(pdl: bool, args: _Arguments) -> None:
    rows = vectors_at(args.rows, 1, "uint16")
    offsets = vectors_at(args.offsets, 1, "int32")
    order = vectors_at(args.order, _VECTOR, "int32")
    y = vectors_at(args.y, _VECTOR, "uint16")
    with T.Kernel(args.row_count, threads=_THREADS, name="moe_reorder") as row:
        ended = T.alloc_local((1,), "int32")
        columns = T.alloc_local((_VECTOR,), "int32")
        result = T.alloc_local((_VECTOR,), "uint16")
        last_expert = args.experts - 1
        wait_for_previous(pdl)

        # Find the expert. The last one also takes the rows after its own.
        ended[0] = 0
        for step in T.unroll(ceil_div(last_expert, WARP_SIZE), unroll_factor=1):
            expert = pin(step * WARP_SIZE + lane_id())
            end = pin(offsets[T.cast(T.min(expert, last_expert), "int64"), 0])
            ended[0] += T.Select(T.And(expert < last_expert, end <= row), 1, 0)
        order_start = pin(T.cast(warp_redux(ended[0], "add"), "int64") * args.row_vectors)
        row_start = pin(T.cast(row, "int64") * args.row_vectors)

        # Gather. Past the end a thread takes the last vector again, and a column outside the row is clamped.
        for step in T.unroll(ceil_div(args.row_vectors, _THREADS), unroll_factor=1):
            vector = pin(
                T.cast(T.min(step * _THREADS + T.get_thread_binding(), args.row_vectors - 1), "int64")
            )
            for v in T.vectorized(_VECTOR):
                columns[v] = order[order_start + vector, v]
            for i in tuple(range(_VECTOR)):
                column = pin(T.min(T.max(columns[i], 0), args.row_vectors * _VECTOR - 1))
                result[i] = rows[row_start * _VECTOR + T.cast(column, "int64"), 0]
            for v in T.vectorized(_VECTOR):
                y[row_start + vector, v] = result[v]
