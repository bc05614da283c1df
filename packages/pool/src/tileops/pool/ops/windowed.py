"""The call of a kernel, which every op of the family makes."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import ClassVar

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.manifest import TensorMeta
from tileops.pool.kernels.call_spec import (
    Axis,
    Extents,
    Operands,
    PoolCall,
    PoolFwdInterface,
    Reduction,
    Sliding,
    Windows,
)
from tileops.pool.kernels.looped import LoopedPoolKernel
from tileops.pool.kernels.unrolled import MAX_TAPS, UnrolledPoolKernel
from tileops.tiles.host import dense

Wanted = Mapping[str, TensorMeta]

_INT32_OFFSETS = 2**30  # It leaves room for padding, and for the threads past the last tile.


class WindowedOp(Op):
    """An op that reduces over windows, or gives the gradient of one."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"looped": LoopedPoolKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"pool": PoolFwdInterface}
    strided_inputs: ClassVar[tuple[str, ...]] = ("x",)

    def _gather(self, reduction: Reduction, windows: Windows, extents: Extents, operands: Operands) -> None:
        windows, extents = _simplified(windows, extents, reduction.endswith("_bwd"))
        offsets = [operands.source.numel(), operands.target.numel()]
        if "adaptive" in windows.axes:
            offsets += [(one + 1) * (other + 1) for one, other in zip(*extents[1:3], strict=True)]
        call = PoolCall(
            reduction=reduction,
            windows=windows,
            dtype=operands.source.dtype,
            planar=extents.inner == 1,
            alignment=next(vector for vector in (8, 4, 2, 1) if extents.inner % vector == 0),
            index_dtype="int32" if all(offset < _INT32_OFFSETS for offset in offsets) else "int64",
            device=operands.source.device,
        )
        self.kernel_for("pool", call)(operands, extents)

    def _pool(self, reduction: Reduction, windows: Windows, x: Tensor, channels_last: bool) -> list[Tensor]:
        """Return the values, and for ``argmax`` the indices too, in the memory format of ``x``."""
        rank = len(windows.axes)
        shape = self.last_call.binding.outputs["y"].shape  # type: ignore[union-attr]
        moves = not channels_last and lies_channels_last(x, rank)
        order = list(range(x.dim()))
        if moves:
            order.append(order.pop(-rank - 1))
            x = x.permute(order)
        dtypes = (x.dtype, torch.int64) if reduction == "argmax" else (x.dtype,)
        targets = [x.new_empty([shape[axis] for axis in order], dtype=dtype) for dtype in dtypes]
        extents = _extents(x, targets[0], rank, channels_last or moves)
        self._gather(reduction, windows, extents, Operands(dense(x), *targets))
        return [y.permute([order.index(axis) for axis in range(y.dim())]) if moves else y for y in targets]

    def _unpool(
        self, windows: Windows, grad_y: Tensor, x: Tensor, indices: Tensor | None, channels_last: bool
    ) -> Tensor:
        """Return the gradient of the maxima at ``indices``, or without those, of the means."""
        grad_x = grad_y.new_empty(x.shape)
        extents = _extents(x, grad_y, len(windows.axes), channels_last)
        reduction: Reduction = "mean_bwd" if indices is None else "max_bwd"
        self._gather(reduction, windows, extents, Operands(grad_y, grad_x, indices))
        return grad_x


SLIDING_KERNELS: Mapping[str, type[Kernel]] = {"unrolled": UnrolledPoolKernel, **WindowedOp.kernel_types}


def lies_channels_last(x: Tensor, rank: int) -> bool:
    """Return whether the channels, which come before the ``rank`` pooled axes, are innermost in memory."""
    return x.dim() > rank and not x.is_contiguous() and x.stride(-rank - 1) == 1


def shaped_like(shape: Sequence[int], grad_y: Tensor) -> Tensor:
    """Return the ``x`` of a backward op, which reads only its shape. It has one element of memory."""
    return grad_y.new_empty(()).expand(*shape)


def _extents(x: Tensor, y: Tensor, rank: int, channels_last: bool) -> Extents:
    end = x.dim() - channels_last
    inputs, outputs = (tuple(tensor.shape[end - rank : end]) for tensor in (x, y))
    return Extents(prod(x.shape[: end - rank]), inputs, outputs, prod(x.shape[end:]))


def _simplified(windows: Windows, extents: Extents, is_backward: bool) -> tuple[Windows, Extents]:
    """Return the same pool over as few axes as it takes."""
    axes = windows.axes
    if ("adaptive" in axes and prod(extents.outputs) == 1) or (is_backward and _is_one_window(axes, extents)):
        whole = Windows(("whole",), windows.divisor)
        return whole, extents._replace(inputs=(prod(extents.inputs),), outputs=(1,))
    while len(axes) > 1 and axes[0] == Sliding(1, 1) and extents.inputs[0] == 1:
        axes = axes[1:]
        extents = extents._replace(inputs=extents.inputs[1:], outputs=extents.outputs[1:])
    return windows._replace(axes=axes), extents


def _is_one_window(axes: Sequence[Axis], extents: Extents) -> bool:
    """Return whether a window that is too large to unroll is exactly a channels-first plane."""
    sizes = [a.kernel for a in axes if isinstance(a, Sliding) and (a.padding, a.dilation) == (0, 1)]
    return extents.inner == 1 and prod(sizes) > MAX_TAPS and tuple(sizes) == extents.inputs
