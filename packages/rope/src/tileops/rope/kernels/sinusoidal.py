"""The sinusoidal position embedding. A thread writes the sine and the cosine of one angle.

It computes in float64, for the reason that `tileops.rope.tables` gives.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.rope.kernels.call_spec import SinusoidalFwdInterface
from tileops.tiles import Buffer, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int64, Pointer, flatten, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import convert

_THREADS = 256


class SinusoidalArguments(NamedTuple):
    positions: Pointer
    table: Pointer
    angles: Int64


class SinusoidalKernel(Kernel, SinusoidalFwdInterface):
    """One program for all numbers of positions."""

    general = True
    replayable = True

    def __init__(
        self, dim: int, base: float, dtype: torch.dtype, position_dtype: torch.dtype, arch: int
    ) -> None:
        self.kernel = sinusoidal(
            dim // 2, base, dtype_name(dtype), dtype_name(position_dtype), pdl=arch >= 90
        )
        self._dim = dim
        self._dtype = dtype

    def forward(self, positions: Tensor) -> Tensor:
        table = positions.new_empty((*positions.shape, self._dim), dtype=self._dtype)
        angles = positions.numel() * (self._dim // 2)
        self.kernel.on(table)(*flatten(SinusoidalArguments(positions, table, angles)))
        return table


@program(EXPLICIT_PASSES, by_address=True)
def sinusoidal(frequencies: int, base: float, dtype: str, position_dtype: str, pdl: bool) -> Any:
    def body(args: SinusoidalArguments) -> None:
        positions = vectors_at(args.positions, 1, position_dtype)
        _kernel(args, positions, vectors_at(args.table, 2, dtype), frequencies, base, pdl)

    return prim_func(SinusoidalArguments, body)


@macro
def _kernel(
    args: SinusoidalArguments, positions: Buffer, table: Buffer, frequencies: int, base: float, pdl: bool
) -> None:
    with T.Kernel(
        T.cast(ceil_div(args.angles, _THREADS), "int32"), threads=_THREADS, name="sinusoidal"
    ) as cta:
        index = pin(T.cast(cta, "int64") * _THREADS + T.get_thread_binding())
        token = pin(T.truncdiv(index, frequencies))
        exponent = T.cast(index - token * frequencies, "float64") * T.float64(-math.log2(base) / frequencies)
        frequency = pin(T.call_pure_extern("float64", "exp2", exponent))
        wait_for_previous(pdl)

        if index < args.angles:
            # In multiples of pi, an angle of any size is reduced exactly.
            angle = pin(T.cast(positions[token, 0], "float64") * frequency * T.float64(1 / math.pi))
            table[index, 0] = convert(T.call_pure_extern("float64", "sinpi", angle), str(table.dtype))
            table[index, 1] = convert(T.call_pure_extern("float64", "cospi", angle), str(table.dtype))
