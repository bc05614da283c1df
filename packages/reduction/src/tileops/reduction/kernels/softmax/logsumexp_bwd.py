"""The gradient of log-sum-exp, as an elementwise kernel of `tileops.tiles.pointwise`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels.call_spec import LogSumExpBwdCall, LogSumExpBwdInterface
from tileops.tiles import Expr, T, pointwise
from tileops.tiles.broadcast import Pattern
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.maths import maths_for, upcast


class LogSumExpBwdKernel(Kernel, LogSumExpBwdInterface):
    """The kernel for any axes."""

    replayable = True

    def __init__(self, dtype: torch.dtype, pattern: Pattern, pdl: bool) -> None:
        self.kernel = logsumexp_bwd(dtype_name(dtype), pattern, pdl)

    @classmethod
    def pdl_for(cls, call: LogSumExpBwdCall) -> bool:
        return call.arch >= 90

    def forward(self, grad_y: Tensor, x: Tensor, y: Tensor, sizes: Sequence[int]) -> Tensor:
        grad_x = x.new_empty(x.shape)
        self.kernel.on(x)(grad_x, grad_y, x, y, 0.0, 0.0, 0.0, *sizes)
        return grad_x


@program(EXPLICIT_PASSES, by_address=True)
def logsumexp_bwd(dtype: str, pattern: Pattern, pdl: bool) -> Any:
    def element(elements: Sequence[Expr], scalars: Sequence[Expr]) -> Expr:
        grad_y, x, y = map(upcast, elements)
        return T.cast(grad_y * maths_for(dtype).exp(x - y), dtype)

    return pointwise.define("logsumexp_bwd", element, pattern, (dtype, "float32"), pointwise.CONFIGS[0], pdl)
