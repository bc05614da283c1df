"""The first step of a call: its inputs against the spec, and the target that serves it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from tileops.core import targets
from tileops.core.base import BaseOp
from tileops.core.errors import OpNotAvailableError
from tileops.core.memo import Memo
from tileops.core.stand_in import StandIn
from tileops.core.symbolic import refuse, tracing
from tileops.core.tensors import Inputs, device_of
from tileops.manifest import Binding, OpSpec, bind

_PLAIN = (torch.Tensor, torch.nn.Parameter, StandIn, type(None))
_LAYOUTS_A_SHAPE = 16


class Route(Enum):
    """What computes a call's outputs."""

    KERNELS = auto()
    STAGES = auto()
    TARGET = auto()
    NOTHING = auto()  # Its outputs have no elements, or are meta tensors that no dry run asks for.


@dataclass(slots=True)
class CheckedCall:
    """All that is the same for equal ops on inputs of the same types, layouts and device.

    Attributes:
        function: What the target has built, on that route.
        other_gpus: Whether the current device could be another than the tensors'.
        dense: For each input that may need a copy, its position and whether it does at any address.
        mutated: Positions of the inputs that are written.
        checks_contents: Whether each call waits for the device, to hold its inputs to their ``requires``.
        traceable: Whether a plan might be made of it.
    """

    binding: Binding
    device: torch.device
    target: str
    route: Route
    function: Callable[..., Any] | None
    other_gpus: bool
    dense: tuple[tuple[int, bool], ...]
    mutated: tuple[int, ...]
    checks_contents: bool
    traceable: bool


_checked: Memo[object, tuple[tuple[Callable[..., bool], CheckedCall], ...]] = Memo()


def check(op: BaseOp, inputs: Inputs) -> CheckedCall:
    """Raise unless the call is valid. The outcome is kept for later calls of the same layout."""
    # A TensorGuards takes no tensor twice.
    tensors = list({id(tensor): tensor for tensor in inputs if tensor is not None}.values())
    if not tensors or tracing.get() is not None:
        return check_afresh(op, inputs)
    try:
        place = list(map(id, tensors)).index
        key = op._key, *[None if t is None else (place(id(t)), t.shape) for t in inputs]
        known = _checked.get(key, ())
    except (AttributeError, RuntimeError, TypeError):  # Not a tensor, a nested one, or of symbolic size.
        return check_afresh(op, inputs)
    # Each property of a tensor costs 0.1 us to read from Python, and a TensorGuards compares all in one call.
    for fits, checked in known:
        if fits(*tensors):
            return checked
    checked = check_afresh(op, inputs)
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    fits = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    _checked.put(key, ((fits, checked), *known[: _LAYOUTS_A_SHAPE - 1]))
    return checked


def check_afresh(op: BaseOp, inputs: Inputs) -> CheckedCall:
    binding, device = bind_inputs(op, inputs)
    target = targets.resolve(op.target, device)
    route, function = _route(op, binding, device, target)
    names = op._input_names
    present = {at: tensor for at, tensor in enumerate(inputs) if tensor is not None}
    dense = []
    for at, tensor in present.items():
        if is_lazy(tensor) or route is Route.TARGET or names[at] not in op.strided_inputs:
            dense.append((at, is_lazy(tensor) or not tensor.is_contiguous()))
    mutated = tuple(at for at in present if names[at] in binding.mutated)
    for at in mutated:
        axes = zip(present[at].shape, present[at].stride(), strict=True)
        if present[at].numel() and any(stride == 0 and size > 1 for size, stride in axes):
            raise ValueError(
                f"{op.spec.name}: {names[at]} is written in place, so its elements must not share memory; "
                f"got strides {present[at].stride()}"
            )
    is_meta = device.type == "meta"
    checks_contents = not is_meta and os.environ.get("TILEOPS_CHECK_CONTENTS") == "1"
    copies = any(always for _, always in dense)
    return CheckedCall(
        binding=binding,
        device=device,
        target=target,
        route=route,
        function=function,
        other_gpus=device.type == "cuda" and torch.cuda.device_count() > 1,
        dense=tuple(dense),
        mutated=mutated,
        checks_contents=checks_contents,
        traceable=bool(present) and not (is_meta or checks_contents or copies),
    )


def bind_inputs(op: BaseOp, inputs: Inputs) -> tuple[Binding, torch.device]:
    """Check a call's inputs, whose sizes may be symbolic, and return what they bind and where they are."""
    inputs = op._padded(inputs)
    check_kinds(op.spec, inputs)
    return bind(op.spec, op.params, dict(zip(op._input_names, inputs, strict=True))), device_of(inputs)


def check_kinds(spec: OpSpec, inputs: Inputs) -> None:
    """Raise unless the inputs are ordinary tensors on one device."""
    first: tuple[str, torch.device] | None = None
    for declared, tensor in zip(spec.inputs, inputs, strict=False):
        name = declared.name
        if tensor is None and declared.optional:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{spec.name}: {name} must be a tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            kind = "a nested one" if tensor.is_nested else f"layout {tensor.layout}"
            raise TypeError(f"{spec.name}: {name} must be a dense tensor, got {kind}")
        if first is None:
            first = name, tensor.device
        elif tensor.device != first[1]:
            raise ValueError(
                f"{spec.name}: {name} must be on {first[1]}, as {first[0]} is, got {tensor.device}"
            )


def is_plain(inputs: Inputs, *, modes_count: bool = True) -> bool:
    """Return whether no tensor subclass, tracer, transform or dispatch mode has to see the call."""
    return (
        all(type(tensor) in _PLAIN for tensor in inputs)
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
        and not torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        and not (modes_count and torch._C._len_torch_dispatch_stack())
    )


def is_lazy(tensor: torch.Tensor) -> bool:
    """Return whether its memory does not hold its values."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def _route(
    op: BaseOp, binding: Binding, device: torch.device, target: str
) -> tuple[Route, Callable[..., Any] | None]:
    spec = op.spec
    written = [*binding.outputs.values(), *(binding.inputs[name] for name in binding.mutated)]
    if all(meta is None or 0 in meta.shape for meta in written):
        return Route.NOTHING, None
    build = None if device.type == "meta" else targets.builder(target, spec.name)
    if spec.composition and build is None:
        return Route.STAGES, None
    if device.type == "meta":
        return (Route.KERNELS if target == targets.BUILTIN else Route.NOTHING), None
    if target == targets.BUILTIN:
        if not op.interfaces:
            raise OpNotAvailableError(f"{spec.name} has no kernel of its own, and no target claims {device}")
        return Route.KERNELS, None
    if tracing.get() is not None:
        raise refuse("a target serves it")
    if (build := build or targets.builder(target, targets.EVERY_OP)) is None:
        raise OpNotAvailableError(f"{spec.name}: target {target!r} does not serve this op")
    return Route.TARGET, build(op, binding, device)
