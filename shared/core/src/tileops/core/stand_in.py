"""The tensor that a traced ``forward`` gets: symbols for its sizes, strides and address, and no memory.

It can be asked about its layout, viewed, and used to allocate. Whatever else is done to it ends the trace.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from tileops.core.symbolic import ADDRESS, SIZE, STRIDE, Symbol, guard, refuse

_ALLOCATOR_ALIGNMENT = 512
_NOTHING = torch.empty(0, device="meta")


class Shape(tuple[Any, ...]):
    """`torch.Size`, which cannot hold symbols."""

    def numel(self) -> Any:
        return prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if isinstance(index, slice) else found


@dataclass(eq=False)
class Storage:
    """The memory of the input at ``position``, or with None, of an allocation."""

    device: torch.device
    position: int | None = None
    address: Any = None
    first: "StandIn | None" = None


@dataclass(eq=False)
class _AllocatedAddress:
    """Nothing is allocated until all guards hold, so only the alignment of such an address can be asked."""

    offset: Any

    def __mod__(self, alignment: int) -> Any:
        if _ALLOCATOR_ALIGNMENT % alignment:
            raise refuse("it needs the address of an allocation")
        return self.offset % alignment

    def __eq__(self, other: object) -> bool:
        raise refuse("it needs the address of an allocation")


def _dense_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


def _sizes(given: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], tuple | list) else given


_Tensor: Any = torch.Tensor  # So that its methods can be overridden with ones that give symbols.


class StandIn(_Tensor):  # type: ignore[misc]
    """A view of ``memory``, ``offset`` bytes into it. It is ``whole`` if it has each byte of that once."""

    layout = torch.strided
    is_nested = requires_grad = False
    shape: Any = None
    dtype: Any = None

    def __new__(
        cls,
        memory: Storage,
        dtype: torch.dtype,
        shape: Sequence[Any],
        strides: Sequence[Any] | None = None,
        offset: Any = 0,
        whole: bool = True,
    ) -> "StandIn":
        """Without ``strides`` it is contiguous."""
        self: StandIn = torch.Tensor._make_subclass(cls, _NOTHING)
        self.memory = memory
        self.dtype = dtype
        self.shape = Shape(shape)
        self.strides = _dense_strides(shape) if strides is None else tuple(strides)
        self.known_contiguous = strides is None
        self.offset = offset
        self.whole = whole
        if memory.first is None:
            memory.first = self
        return self

    @classmethod
    def of(cls, tensor: torch.Tensor, position: int) -> "StandIn":
        """Return the stand-in for an input, which has elements."""
        memory = Storage(tensor.device, position, Symbol(tensor.data_ptr(), ADDRESS, (position,)))
        shape = [
            Symbol(size, SIZE, (position, axis), positive=True) for axis, size in enumerate(tensor.shape)
        ]
        if tensor.is_contiguous():
            guard(Symbol(True, f"x{position}.is_contiguous()", ()))
            return cls(memory, tensor.dtype, shape)
        strides = [Symbol(stride, STRIDE, (position, axis)) for axis, stride in enumerate(tensor.stride())]
        return cls(memory, tensor.dtype, shape, strides)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty_like and args[0].is_contiguous():
            options = {name: value for name, value in (kwargs or {}).items() if name != "memory_format"}
            if (kwargs or {}).get("memory_format") in (None, torch.contiguous_format):
                return args[0].new_empty(args[0].shape, **options)
        if func is torch.ops.aten._unsafe_view:
            return args[0].view(args[1])
        raise refuse(f"it calls {getattr(func, '__name__', func)}")

    # Its layout.

    device = property(lambda self: self.memory.device)
    is_meta = property(lambda self: self.device.type == "meta")
    is_cuda = property(lambda self: self.device.type == "cuda")
    ndim = property(lambda self: len(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.numel() * self.itemsize)

    def get_device(self) -> int:
        return -1 if self.device.index is None else int(self.device.index)

    def dim(self) -> int:
        return len(self.shape)

    def __len__(self) -> Any:
        return self.shape[0]

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def numel(self) -> Any:
        return self.shape.numel()

    def element_size(self) -> Any:
        return self.itemsize

    def is_floating_point(self) -> Any:
        return self.dtype.is_floating_point

    def is_neg(self) -> bool:
        return False

    is_conj = _is_zerotensor = is_neg

    def data_ptr(self) -> Any:
        address = self.memory.address
        return _AllocatedAddress(self.offset) if address is None else address + self.offset

    def is_contiguous(self) -> bool:
        if self.known_contiguous or self.numel() == 0:
            return True
        axes = zip(self.shape, self.strides, _dense_strides(self.shape), strict=True)
        return all(stride == dense or size == 1 for size, stride, dense in reversed(list(axes)))

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> "StandIn":
        return StandIn(Storage(self.device), dtype or self.dtype, _sizes(shape))

    # Its views.

    def contiguous(self) -> "StandIn":
        if not self.is_contiguous():
            raise refuse("it copies a tensor")
        return self

    def _viewed(self, shape: Sequence[Any], strides: Any, skipped: Any = 0, whole: bool = True) -> "StandIn":
        offset = self.offset + skipped * self.itemsize
        return StandIn(self.memory, self.dtype, shape, strides, offset, self.whole and whole)

    def as_strided(self, shape: Sequence[Any], strides: Sequence[Any]) -> "StandIn":
        return self._viewed(shape, strides, whole=False)

    def permute(self, *order: Any) -> "StandIn":
        axes = _sizes(order)
        return self._viewed([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def transpose(self, one: int, other: int) -> "StandIn":
        order = list(range(self.dim()))
        order[one], order[other] = order[other], order[one]
        return self.permute(order)

    mT = property(lambda self: self.transpose(-2, -1))
    T = property(lambda self: self.permute(list(reversed(range(self.dim())))))

    def unsqueeze(self, axis: int) -> "StandIn":
        return self[(*[slice(None)] * (axis % (self.dim() + 1)), None)]

    def expand(self, *shape: Any) -> "StandIn":
        sizes = list(_sizes(shape))
        strides = [0] * len(sizes)
        for axis in range(-self.dim(), 0):
            if sizes[axis] == -1 or sizes[axis] == self.shape[axis]:
                sizes[axis], strides[axis] = self.shape[axis], self.strides[axis]
            elif self.shape[axis] != 1:
                raise RuntimeError("only an axis of one element can be expanded")
        return self._viewed(sizes, strides, whole=False)

    def __getitem__(self, index: Any) -> "StandIn":
        items = list(index) if isinstance(index, tuple) else [index]
        rest = [slice(None)] * (self.dim() - sum(item is not None and item is not ... for item in items))
        gap = next((at for at, item in enumerate(items) if item is ...), len(items))
        items[gap : gap + 1] = rest
        axes = iter(zip(self.shape, self.strides, strict=True))
        shape, strides, skipped, whole = [], [], 0, True
        for item in items:
            size, stride = (1, 1) if item is None else next(axes)
            if isinstance(item, slice) and item.step is None:
                start = 0 if item.start is None else _clamped(item.start, size)
                stop = size if item.stop is None else max(_clamped(item.stop, size), start)
                whole = whole and item.start is None and item.stop is None
                size, skipped = stop - start, skipped + start * stride
            elif isinstance(item, int) and not isinstance(item, bool) and -size <= item < size:
                whole, skipped = False, skipped + (item + size if item < 0 else item) * stride
                continue
            elif item is not None:
                raise refuse("it indexes a tensor")
            shape.append(size)
            strides.append(stride)
        return self._viewed(shape, None if whole and self.known_contiguous else strides, skipped, whole)

    def view(self, *shape: Any) -> "StandIn":
        if len(shape) == 1 and isinstance(shape[0], torch.dtype):
            return self._reinterpreted(shape[0])
        sizes = list(_sizes(shape))
        if (free := next((at for at, size in enumerate(sizes) if size == -1), None)) is not None:
            sizes[free] = self.numel() // prod(sizes[:free] + sizes[free + 1 :])
        if prod(sizes) != self.numel():
            raise RuntimeError("a view must have as many elements as its tensor")
        return self._viewed(sizes, None if self.is_contiguous() else self._strides_as(sizes))

    def reshape(self, *shape: Any) -> "StandIn":
        try:
            return self.view(*shape)
        except RuntimeError:
            raise refuse("it copies a tensor") from None

    def flatten(self, first: int = 0, last: int = -1) -> "StandIn":
        first, last = first % max(self.dim(), 1), last % max(self.dim(), 1) + 1
        return self.reshape(*self.shape[:first], self.shape[first:last].numel(), *self.shape[last:])

    def _strides_as(self, shape: list[Any]) -> list[Any]:
        """Cut the axes into evenly spaced runs. Each axis of the view has to lie within one of those."""
        runs: list[tuple[Any, Any]] = []
        for size, stride in reversed(list(zip(self.shape, self.strides, strict=True))):
            if runs and (size == 1 or stride == runs[-1][0] * runs[-1][1]):
                runs[-1] = runs[-1][0] * size, runs[-1][1]
            else:
                runs.append((size, stride))
        strides: list[Any] = []
        for length, stride in runs:
            taken = 1
            while len(strides) < len(shape) and (taken < length or shape[-1 - len(strides)] == 1):
                strides.append(taken * stride)
                taken *= shape[-len(strides)]
            if taken != length:
                raise RuntimeError("these axes cannot be merged without a copy")
        return strides[::-1]

    def _reinterpreted(self, dtype: torch.dtype) -> "StandIn":
        shape, strides = list(self.shape), list(self.strides)
        if dtype.itemsize != self.itemsize:
            spans = [count * self.itemsize for count in (*strides[:-1], shape[-1])]
            if strides[-1] != 1 or any(span % dtype.itemsize for span in (*spans, self.data_ptr())):
                raise refuse("it views a tensor as a dtype that does not fit it")
            *strides[:-1], shape[-1] = (span // dtype.itemsize for span in spans)
        kept = None if self.known_contiguous else strides
        return StandIn(self.memory, dtype, shape, kept, self.offset, self.whole)


def _clamped(bound: Any, size: Any) -> Any:
    return max(bound + size, 0) if bound < 0 else min(bound, size)
