"""LongRoPE's choice of table, made on the device so that a CUDA graph serves any positions.

Each of a few CTAs reads all positions, which are small and stay in L2, and then writes its share of the rows.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.rope.kernels.call_spec import LongRowsFwdInterface
from tileops.tiles import Buffer, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Int64, Pointer, flatten, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous

_THREADS = 1024
_MAX_CTAS = 8


class LongRowsArguments(NamedTuple):
    positions: Pointer
    rows: Pointer
    tokens: Int64
    table_rows: Int64
    original_length: Int64
    ctas: Int32


class LongRowsKernel(Kernel, LongRowsFwdInterface):
    """One program for all sizes."""

    general = True
    replayable = True

    def __init__(self, dtype: torch.dtype, arch: int) -> None:
        self.kernel = long_rows(dtype_name(dtype), pdl=arch >= 90)

    def forward(self, positions: Tensor, table_rows: int, original_length: int) -> Tensor:
        rows = positions.new_empty(positions.shape, dtype=torch.int64)
        if tokens := positions.numel():
            ctas = min(ceil_div(tokens, _THREADS), _MAX_CTAS)
            arguments = LongRowsArguments(positions, rows, tokens, table_rows, original_length, ctas)
            self.kernel.on(rows)(*flatten(arguments))
        return rows


@program(EXPLICIT_PASSES, by_address=True)
def long_rows(dtype: str, pdl: bool) -> Any:
    def body(args: LongRowsArguments) -> None:
        _kernel(args, vectors_at(args.positions, 1, dtype), vectors_at(args.rows, 1, "int64"), pdl)

    return prim_func(LongRowsArguments, body)


@macro
def _kernel(args: LongRowsArguments, positions: Buffer, rows: Buffer, pdl: bool) -> None:
    with T.Kernel(args.ctas, threads=_THREADS, name="long_rows") as cta_index:
        thread = T.cast(T.get_thread_binding(), "int64")
        largest = T.alloc_local((1,), "int64")
        iterations = pin(T.cast(ceil_div(args.tokens, _THREADS), "int32"))
        largest[0] = -1
        wait_for_previous(pdl)

        # Find whether any position is past the original length.
        for i in T.unroll(iterations, unroll_factor=8):
            token = T.min(T.cast(i, "int64") * _THREADS + thread, args.tokens - 1)
            largest[0] = T.max(largest[0], T.cast(positions[token, 0], "int64"))
        is_long = pin(T.call_extern("int32", "__syncthreads_or", largest[0] >= args.original_length))

        # Write the rows.
        for i in T.unroll(ceil_div(iterations - cta_index, args.ctas), unroll_factor=1):
            token = pin(T.cast(i * args.ctas + cta_index, "int64") * _THREADS + thread)
            if token < args.tokens:
                position = pin(T.cast(positions[token, 0], "int64"))
                row = T.Select(is_long != 0, position + args.table_rows, position)
                rows[token, 0] = T.Select(T.And(position >= 0, position < args.table_rows), row, T.int64(-1))
