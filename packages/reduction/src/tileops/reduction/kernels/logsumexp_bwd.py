"""The gradient of log-sum-exp, on the schedule of `tileops.tiles.pointwise`."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels.call_spec import LogSumExpBwdCall, LogSumExpBwdInterface
from tileops.tiles import T, pointwise
from tileops.tiles.broadcast import Pattern
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.maths import maths_for, wide


class LogSumExpBwdKernel(Kernel, LogSumExpBwdInterface):
    """The schedule for any axes."""

    replayable = True

    def __init__(self, dtype: str, pattern: Pattern, overlap: bool) -> None:
        self.kernel = logsumexp_bwd(dtype, pattern, overlap)

    @classmethod
    def entry_for(cls, call: LogSumExpBwdCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        identity = dtype_name(call.dtype), call.pattern, call.arch >= 90
        return identity, partial(cls, *identity)

    def forward(self, grad_y: Tensor, x: Tensor, y: Tensor, sizes: Sequence[int]) -> Tensor:
        grad_x = x.new_empty(x.shape)
        self.kernel.on(x)(grad_x, grad_y, x, y, 0.0, 0.0, 0.0, *sizes)
        return grad_x


@program(EXPLICIT_PASSES, by_address=True)
def logsumexp_bwd(dtype: str, pattern: Pattern, overlap: bool) -> Any:
    def element(elements: Sequence[Any], numbers: Sequence[Any]) -> Any:
        grad_y, x, y = map(wide, elements)
        return T.cast(grad_y * maths_for(dtype).exp(x - y), dtype)

    return pointwise.define(
        "logsumexp_bwd", element, pattern, (dtype, "float32"), pointwise.CONFIGS[0], overlap
    )
