"""The kernel ``pairs``, for rows of two: a thread loads one, and stores its sum and its difference."""

from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.tiles import T
from tileops.tiles.host import dtype_name
from tileops.transform.kernels.call_spec import HadamardTransformCall, HadamardTransformFwdInterface


class PairsKernel(Kernel, HadamardTransformFwdInterface):
    replayable = True

    def __init__(self, dtype: torch.dtype, scale: float) -> None:
        self._program = pairs(dtype_name(dtype))
        self._scale = scale

    @classmethod
    def refusal(cls, call: HadamardTransformCall) -> str | None:
        return None if call.n == 2 else f"takes rows of 2, not of {call.n}"

    def forward(self, x: Tensor) -> Tensor:
        y = x.new_empty(x.shape)
        self._program.on(x)(x, y, x.numel() // 2, self._scale)
        return y


@program(by_address=True)
def pairs(dtype: str) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(x_ptr: T.ptr, y_ptr: T.ptr, rows: T.int64, scale: T.float32):  # type: ignore[no-untyped-def]
        x = T.make_tensor(x_ptr, (rows, 2), dtype)
        y = T.make_tensor(y_ptr, (rows, 2), dtype)
        with T.Kernel(T.cast(T.ceildiv(rows, 256), "int32"), threads=256) as cta:
            row = T.cast(cta, "int64") * 256 + T.get_thread_binding()
            if row < rows:
                first = T.cast(x[row, 0], "float32")
                second = T.cast(x[row, 1], "float32")
                y[row, 0] = T.cast((first + second) * scale, dtype)
                y[row, 1] = T.cast((first - second) * scale, dtype)

    return main
