"""Pools whose windows slide at a fixed stride, and their gradient."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from math import prod
from typing import Any, ClassVar

from torch import Tensor

from tileops.core import Kernel, Op, shared_op
from tileops.pool.kernels.call_spec import Sliding, Windows
from tileops.pool.ops.windowed import SLIDING_KERNELS, Wanted, WindowedOp, shaped_like

Ints = int | tuple[int, ...]


class _SlidingOp(WindowedOp):
    """The params that an op lacks have the defaults of `PoolBwdOp`."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = SLIDING_KERNELS
    rank: ClassVar[int]

    def _axes(self) -> tuple[Sliding, ...]:
        params = self.params
        kernel = params["kernel_size"]
        given = kernel, params["stride"] or kernel, params["padding"], params.get("dilation", 1)
        return tuple(
            map(Sliding, *[(ints,) * self.rank if isinstance(ints, int) else ints for ints in given])
        )

    def _windows(self, is_mean: bool) -> Windows:
        axes = self._axes()
        if not is_mean:
            return Windows(axes)
        params = self.params
        counts_padding = params["count_include_pad"] or not any(axis.padding for axis in axes)
        divisor = params.get("divisor_override")
        if divisor is None and counts_padding and not params["ceil_mode"]:
            divisor = prod(axis.kernel for axis in axes)
        return Windows(axes, divisor, counts_padding and divisor is None)


class PoolBwdOp(_SlidingOp):
    """The gradient of a max pool that gave ``indices``, or without those, of an average pool.

    It has three pooled axes, of which a lower rank leaves the first at 1. Of ``x`` it reads only the shape.
    """

    rank = 3

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...] = (0, 0, 0)
    dilation: tuple[int, ...] = (1, 1, 1)
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None
    _: KW_ONLY
    channels_last: bool = False

    def forward(self, grad_y: Tensor, x: Tensor, indices: Tensor | None = None) -> Tensor:
        return self._unpool(self._windows(indices is None), grad_y, x, indices, self.channels_last)


class _SlidingFwdOp(_SlidingOp):
    kernel_size: Ints
    stride: Ints | None = None
    padding: Ints = 0
    _: KW_ONLY
    channels_last: bool = False

    def _gradient(self, wanted: Wanted, grad_y: Tensor, indices: Tensor | None = None) -> dict[str, Tensor]:
        missing = PoolBwdOp.rank - self.rank
        axes = (*[Sliding(1, 1)] * missing, *self._axes())
        window = zip(("kernel_size", "stride", "padding", "dilation"), zip(*axes, strict=True), strict=True)
        op = shared_op(PoolBwdOp, **self.params | dict(window), target=self.target)
        at = grad_y.dim() - self.rank - self.channels_last

        def lifted(tensor: Tensor) -> Tensor:
            return tensor[(*[slice(None)] * at, *[None] * missing)]

        x = shaped_like(wanted["x"].shape, grad_y)
        return {
            "x": op(lifted(grad_y), lifted(x), None if indices is None else lifted(indices)).view(x.shape)
        }


class _AvgPoolOp(_SlidingFwdOp):
    ceil_mode: bool = False
    count_include_pad: bool = True

    def forward(self, x: Tensor) -> Tensor:
        return self._pool("mean", self._windows(is_mean=True), x, self.channels_last)[0]

    def backward(self, wanted: Wanted, /, grad_y: Tensor) -> dict[str, Tensor]:
        return self._gradient(wanted, grad_y)


class _MaximumOp(_SlidingFwdOp):
    dilation: Ints = 1
    ceil_mode: bool = False


class _MaxPoolIndicesOp(_MaximumOp):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y, indices = self._pool("argmax", self._windows(is_mean=False), x, self.channels_last)
        return y, indices

    def backward(self, wanted: Wanted, /, grad_y: Tensor, indices: Tensor, **_: Any) -> dict[str, Tensor]:
        return self._gradient(wanted, grad_y, indices)


class _MaxPoolOp(_MaximumOp):
    with_indices: ClassVar[type[Op]]

    def forward(self, x: Tensor) -> Tensor:
        return self._pool("max", self._windows(is_mean=False), x, self.channels_last)[0]

    def backward(self, wanted: Wanted, /, grad_y: Tensor, x: Tensor) -> dict[str, Tensor]:
        _, indices = shared_op(self.with_indices, **self.params, target=self.target)(x.detach())
        return self._gradient(wanted, grad_y, indices)


class AvgPool1dFwdOp(_AvgPoolOp):
    """The mean of each window along one axis."""

    rank = 1


class AvgPool2dFwdOp(_AvgPoolOp):
    """The mean of each window along two axes."""

    rank = 2
    divisor_override: int | None = None


class AvgPool3dFwdOp(_AvgPoolOp):
    """The mean of each window along three axes."""

    rank = 3
    divisor_override: int | None = None


class MaxPool1dIndicesFwdOp(_MaxPoolIndicesOp):
    """The maximum of each window along one axis, and its position in the channel."""

    rank = 1


class MaxPool2dIndicesFwdOp(_MaxPoolIndicesOp):
    """The maximum of each window along two axes, and its position in the channel."""

    rank = 2


class MaxPool3dIndicesFwdOp(_MaxPoolIndicesOp):
    """The maximum of each window along three axes, and its position in the channel."""

    rank = 3


class MaxPool1dFwdOp(_MaxPoolOp):
    """The maximum of each window along one axis."""

    rank = 1
    with_indices = MaxPool1dIndicesFwdOp


class MaxPool2dFwdOp(_MaxPoolOp):
    """The maximum of each window along two axes."""

    rank = 2
    with_indices = MaxPool2dIndicesFwdOp


class MaxPool3dFwdOp(_MaxPoolOp):
    """The maximum of each window along three axes."""

    rank = 3
    with_indices = MaxPool3dIndicesFwdOp
