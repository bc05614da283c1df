"""A call as its allocations and launches alone, so that a layout that keeps coming back skips ``forward``.

Choosing a kernel and working out its arguments takes Python longer than the launch itself. So one call is
watched, and if it only allocated, took views and launched, later ones repeat that at their own addresses.
"""

from collections.abc import Callable, Sequence
from ctypes import c_void_p
from typing import Any

import torch
from torch._C._dynamo import guards
from torch.utils._python_dispatch import TorchDispatchMode

from tileops.core import dispatch
from tileops.core.program import Launch, launch_log
from tileops.core.tensors import ALIGNMENT, Inputs, as_tuple

Replay = Callable[[Inputs], Any]
"""Returns what the op would, or `NotImplemented` for inputs that are not aligned."""

_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
_ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class _Origins(TorchDispatchMode):
    """Knows for each tensor of a call which input or allocation it is a view of."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self.roots: list[Any] = list(inputs)
        self.root_of = {id(tensor): at for at, tensor in enumerate(inputs) if tensor is not None}
        self.complete = True
        self._views: list[torch.Tensor] = []  # Kept, so that no other tensor takes one's id.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else the first call would import Dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _ALLOCATING:
            self.root_of[id(result)] = len(self.roots)
            self.roots.append(result)
        elif _made_a_view(func, args, result) and id(args[0]) in self.root_of:
            self.root_of[id(result)] = self.root_of[id(args[0])]
            self._views.append(result)
        else:
            self.complete = False
        return result

    def place_of(self, tensor: torch.Tensor) -> tuple[int, int]:
        """Return a tensor's root and its distance in bytes from that. Raises `KeyError` for a stranger."""
        root = self.root_of[id(tensor)]
        return root, tensor.data_ptr() - self.roots[root].data_ptr()


def _made_a_view(func: Any, args: Any, result: Any) -> bool:
    # Below autograd, reshape and contiguous arrive whole, and are declared views even when they copy.
    declared = func.is_view or func is torch.ops.aten._unsafe_view.default
    return declared and isinstance(result, torch.Tensor) and torch._C._is_alias_of(result, args[0])  # type: ignore[attr-defined]


def can_watch(inputs: Inputs) -> bool:
    """Return whether a record of a call on these inputs would hold for all aligned ones of their layout."""
    tensors = [tensor for tensor in inputs if tensor is not None]
    return len(set(map(id, tensors))) == len(tensors) and not any(t.data_ptr() % ALIGNMENT for t in tensors)


def watch(run: Callable[[], Any], inputs: Inputs, device: torch.device) -> tuple[Any, Replay | None]:
    """Return the result of ``run()``, and a function that repeats it if that can be done."""
    with dispatch.eager(), dispatch.recording() as choices, launch_log() as log, _Origins(inputs) as origins:
        result = run()
    if not (origins.complete and choices and all(choice.kernel.replayable for choice in choices)):
        return result, None
    try:
        return result, _replay(origins, len(inputs), log, result, device)
    except KeyError:
        return result, None


def _replay(
    origins: _Origins, given: int, log: Sequence[Launch], result: Any, device: torch.device
) -> Replay | None:
    made = origins.roots[given:]
    layouts = [_layout(tensor) for tensor in made]
    outputs: list[int | None] = []
    for output in as_tuple(result, 0):
        if output is None:
            outputs.append(None)
            continue
        root, offset = origins.place_of(output)
        whole = origins.roots[root]
        if root < given or root - given in outputs or offset or output.nbytes != whole.nbytes:
            return None
        as_stored = output.permute(sorted(range(output.dim()), key=output.stride, reverse=True))
        if not (as_stored.is_contiguous() and whole.is_contiguous()):
            return None
        layouts[root - given] = _layout(output)
        outputs.append(root - given)
    if any(tensor.device != device for tensor in made):
        return None
    steps = []
    for launch, arguments in log:
        holes = [(at, *origins.place_of(a)) for at, a in enumerate(arguments) if isinstance(a, torch.Tensor)]
        steps.append((launch, [None if isinstance(a, torch.Tensor) else a for a in arguments], holes))
    # What Inductor's code allocates with: it skips the dispatcher, and uses the current device.
    allocate = getattr(guards, f"_empty_strided_{device.type}")
    only = outputs[0] if isinstance(result, torch.Tensor) else None

    def replay(inputs: Inputs) -> Any:
        addresses = []
        for tensor in inputs:
            address = 0 if tensor is None else tensor.data_ptr()
            if address % ALIGNMENT:
                return NotImplemented
            addresses.append(address)
        tensors = []
        for layout in layouts:
            tensor = allocate(*layout)
            tensors.append(tensor)
            addresses.append(tensor.data_ptr())
        for launch, arguments, holes in steps:
            arguments = arguments.copy()
            for at, root, offset in holes:
                arguments[at] = c_void_p(addresses[root] + offset)
            launch(*arguments)
        if only is not None:
            return tensors[only]
        return tuple([None if at is None else tensors[at] for at in outputs]) or None

    return replay


def _layout(tensor: torch.Tensor) -> _Layout:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype
