"""ALiBi's bias. A CTA writes the row of one head and one query, and reads the keys' positions from L2."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.rope.kernels.call_spec import AlibiFwdInterface
from tileops.tiles import Buffer, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import convert, upcast

_THREADS = 128


class AlibiArguments(NamedTuple):
    """``first_heads`` is the largest power of two within ``heads``."""

    positions: Pointer
    bias: Pointer
    tokens: Int32
    heads: Int32
    first_heads: Int32


class AlibiKernel(Kernel, AlibiFwdInterface):
    """One program for all sizes."""

    general = True
    replayable = True

    def __init__(self, dtype: torch.dtype, position_dtype: torch.dtype, arch: int) -> None:
        self.kernel = alibi(dtype_name(dtype), dtype_name(position_dtype), pdl=arch >= 90)
        self._dtype = dtype

    def forward(self, positions: Tensor, num_heads: int) -> Tensor:
        tokens = positions.shape[0]
        bias = positions.new_empty((num_heads, tokens, tokens), dtype=self._dtype)
        first_heads = 1 << (num_heads.bit_length() - 1)
        self.kernel.on(bias)(*flatten(AlibiArguments(positions, bias, tokens, num_heads, first_heads)))
        return bias


@program(EXPLICIT_PASSES, by_address=True)
def alibi(dtype: str, position_dtype: str, pdl: bool) -> Any:
    def body(args: AlibiArguments) -> None:
        _kernel(args, vectors_at(args.positions, 1, position_dtype), vectors_at(args.bias, 1, dtype), pdl)

    return prim_func(AlibiArguments, body)


@macro
def _kernel(args: AlibiArguments, positions: Buffer, bias: Buffer, pdl: bool) -> None:
    with T.Kernel(args.heads * args.tokens, threads=_THREADS, name="alibi") as row:
        # The first heads' slopes fall geometrically to 2^-8. Those of the others lie half a step before them.
        head = pin(T.truncdiv(row, args.tokens))
        half_steps = T.Select(head < args.first_heads, 2 * head + 2, 2 * (head - args.first_heads) + 1)
        exponent = T.cast(half_steps, "float64") * -4 / T.cast(args.first_heads, "float64")
        slope = pin(upcast(T.call_pure_extern("float64", "exp2", exponent)))
        wait_for_previous(pdl)

        query = pin(T.cast(positions[row - head * args.tokens, 0], "int64"))
        row_start = pin(T.cast(row, "int64") * args.tokens)
        for i in T.unroll(ceil_div(args.tokens, _THREADS), unroll_factor=4):
            key = pin(i * _THREADS + T.get_thread_binding())
            if key < args.tokens:
                offset = pin(T.cast(positions[key, 0], "int64") - query)
                bias[row_start + key, 0] = convert(slope * upcast(T.min(offset, -offset)), str(bias.dtype))
