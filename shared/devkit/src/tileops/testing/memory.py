"""Watching what a call does to memory: tensors set in poison, and a dispatch mode that sees torch's part."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_POISON = 0xFF  # bytes of this are NaN in every float format that kernels use, and -1 in integers
_GUARD = 4096  # bytes on each side; a multiple of the alignment of torch's allocator

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLED = {
    f"{a}{name}{b}" for name in ("zeros", "ones", "full") for a, b in (("", ""), ("new_", ""), ("", "_like"))
}
_ALLOCATING = _UNINITIALISED | _FILLED | {"clone", "_to_copy", "cat", "constant_pad_nd"}
_HARMLESS = _ALLOCATING | {"copy_", "fill_", "zero_", "_unsafe_view", "record_stream"}

LAYOUTS = ("transposed", "slice", "odd-slice", "offset", "stride-0")


class Poisoned:
    """A tensor of the given layout in a buffer of poison, with guard bytes before and after it."""

    def __init__(self, like: torch.Tensor, strides: Sequence[int], offset: int = 0) -> None:
        reach = sum((size - 1) * stride for size, stride in zip(like.shape, strides, strict=True)) + 1
        size = (offset + reach if like.numel() else 0) * like.element_size()
        self.bytes = torch.full((size + 2 * _GUARD,), _POISON, dtype=torch.uint8, device=like.device)
        start = _GUARD // like.element_size() + offset
        self.tensor = self.bytes.view(like.dtype).as_strided(like.shape, strides, start)

    def guards_hold(self) -> bool:
        return bool((torch.cat([self.bytes[:_GUARD], self.bytes[-_GUARD:]]) == _POISON).all())


def geometry(shape: Sequence[int], layout: str, position: int = 0) -> tuple[list[int], int]:
    """The strides and storage offset of one of `LAYOUTS`, or of ``contiguous``.

    Slices get a width that depends on ``position``, so that no two inputs of a call share a row stride.
    """
    extents, order = [max(size, 1) for size in shape], list(range(len(shape)))
    padding, offset = {"slice": (64 * (position + 1), 32), "odd-slice": (3 + 2 * position, 1)}.get(
        layout, (0, 0)
    )
    if extents:
        extents[-1] += padding
    if layout == "transposed":
        order[-2:] = reversed(order[-2:])
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * extents[axis]
    if layout == "stride-0":
        # The first input is one number, as the gradient of a sum is. The others repeat along one axis.
        strides = [0 if position == 0 or axis == 0 else stride for axis, stride in enumerate(strides)]
    return strides, 1 if layout == "offset" else offset


def laid_out(values: torch.Tensor, layout: str, position: int = 0) -> Poisoned:
    """``values`` in that layout, with poison in every gap. An axis of stride 0 repeats its first slice."""
    placed = Poisoned(values, *geometry(values.shape, layout, position))
    if not values.is_meta:
        distinct = tuple(slice(None) if stride else slice(1) for stride in placed.tensor.stride())
        placed.tensor[distinct].copy_(values[distinct])
    return placed


class Watch(TorchDispatchMode):
    """Poisons and guards what a call allocates, and notes every torch op that does more than move data.

    It sees inside an op only under `tileops.core.dispatch.eager`.

    Attributes:
        allocated: Bytes of all the tensors made, outputs included.
        arithmetic: The torch ops that computed something or read a value on the host.
        moved: Whether torch copied or filled anything.
    """

    def __init__(self) -> None:
        super().__init__()
        self.allocated = 0
        self.arithmetic: list[str] = []
        self.moved = False
        self._planted: list[Poisoned] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name not in _HARMLESS and not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.arithmetic.append(str(func))
        if name in _HARMLESS - _UNINITIALISED - {"_unsafe_view"}:
            self.moved = True
        if name in _ALLOCATING:
            self.allocated += result.nbytes
            if result.numel() and not result.is_meta:
                self._planted.append(Poisoned(result, result.stride()))
                planted = self._planted[-1].tensor
                return planted if name in _UNINITIALISED else planted.copy_(result)
        return result

    def overruns(self) -> Iterator[str]:
        """Describe each allocation whose guard bytes were written."""
        for planted in self._planted:
            if not planted.guards_hold():
                yield f"{planted.tensor.dtype} {tuple(planted.tensor.shape)}"
