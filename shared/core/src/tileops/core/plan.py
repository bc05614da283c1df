"""One call on real or meta tensors: checked once for each layout of its inputs, then run from a plan."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch._C._dynamo.guards import TensorGuards

from tileops.core import dispatch, replay, targets
from tileops.core.device import building
from tileops.core.dispatch import Choice
from tileops.core.errors import BackendError, OpNotAvailableError
from tileops.core.memo import Memo
from tileops.core.replay import Replay
from tileops.core.tensors import ALIGNMENT, Inputs, as_tuple, blanks, device_of, from_tuple
from tileops.manifest import Binding, OpSpec, bind, check_contents

if TYPE_CHECKING:
    from tileops.core.op import Op

_PLAIN = (torch.Tensor, torch.nn.Parameter, type(None))
_PLANS_A_KEY = 16
_CALLS_BEFORE_WATCHING = 16  # Watching costs as much as some tens of replays save.


@dataclass(slots=True)
class Plan:
    """All that is the same for equal ops on inputs of the same types, layouts and device.

    Attributes:
        fits: Whether given tensors, and the thread's dispatch state, are those that it was made for.
        serve: What runs in place of the op's ``forward``, if anything does.
        plain: Whether nothing but autograd or a dispatch mode could need torch's dispatcher.
        requires_grad: Whether an input does.
        other_gpus: Whether the current device could be another than the tensors'.
        dense: For each input that may need a copy, its position and whether it does at any address.
        mutated: Positions of the inputs that are written.
        checks_contents: Whether each call waits for the device, to hold its inputs to their ``requires``.
        calls_to_watch: How many more plain calls come before the one that is watched.
        replay: What repeats that call, with the kernels that it chose.
    """

    fits: Callable[..., bool]
    binding: Binding
    device: torch.device
    target: str
    serve: Callable[["Op", Inputs], Any] | None
    plain: bool
    requires_grad: bool
    other_gpus: bool
    dense: tuple[tuple[int, bool], ...]
    mutated: tuple[int, ...]
    checks_contents: bool
    calls_to_watch: int = _CALLS_BEFORE_WATCHING
    replay: tuple[Replay, dict[Choice, None]] | None = None


_plans: Memo[object, tuple[Plan, ...]] = Memo()


def find(key: object, inputs: Inputs, new: Plan | None = None) -> Plan | None:
    """Return the plan of the op with that key for ``inputs``, or None. With ``new``, file that plan."""
    # Each property of a tensor costs 0.1 us to read from Python. So the shapes narrow the search,
    # and a TensorGuards compares everything in one call.
    tensors = []
    try:
        for tensor in inputs:
            if tensor is None:
                key = (key,)
            else:
                key = key, tensor.shape
                tensors.append(tensor)
        plans = _plans.get(key, ())
    except (AttributeError, RuntimeError, TypeError):  # Not a tensor, a nested one, or of symbolic size.
        return None
    if new is not None:
        _plans.put(key, (new, *plans[: _PLANS_A_KEY - 1]))
        return new
    for plan in plans:
        if plan.fits(*tensors):
            return plan
    return None


def make(op: "Op", inputs: Inputs) -> Plan:
    """Check a call, and return its plan."""
    binding, device = checked(op, inputs)
    target = targets.resolve(op.target, device)
    serve, whole = _server(op, binding, device, target)
    names = [declared.name for declared in op.spec.inputs]
    present = {at: tensor for at, tensor in enumerate(inputs) if tensor is not None}
    dense = []
    for at, tensor in present.items():
        lazy = tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()
        if lazy or whole or names[at] not in op.strided_inputs:
            dense.append((at, lazy or not tensor.is_contiguous()))
    mutated = tuple(at for at in present if names[at] in binding.mutated)
    for at in mutated:
        steps = zip(present[at].shape, present[at].stride(), strict=True)
        if present[at].numel() and any(size > 1 and stride == 0 for size, stride in steps):
            raise ValueError(
                f"{op.spec.name}: {names[at]} is written in place, so its elements must not share memory; "
                f"got strides {present[at].stride()}"
            )
    sizes: Any = [list(tensor.shape) for tensor in present.values()]
    strides: Any = [list(tensor.stride()) for tensor in present.values()]
    guards = TensorGuards(*present.values(), dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    plan = Plan(
        fits=guards.check,
        binding=binding,
        device=device,
        target=target,
        serve=serve,
        plain=is_plain(inputs, modes_count=False),
        requires_grad=any(tensor.requires_grad for tensor in present.values()),
        other_gpus=device.type == "cuda" and torch.cuda.device_count() > 1,
        dense=tuple(dense),
        mutated=mutated,
        checks_contents=device.type != "meta" and os.environ.get("TILEOPS_CHECK_CONTENTS") == "1",
    )
    if present:
        find(op._key, inputs, plan)
    return plan


def run(op: "Op", plan: Plan, inputs: Inputs) -> Any:
    """Run a call that fits ``plan``."""
    if plan.other_gpus and torch._C._cuda_getDevice() != plan.device.index:
        with torch.cuda.device(plan.device):
            return run(op, plan, inputs)
    if plan.checks_contents and not (plan.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        check_contents(plan.binding, dict(zip(op._input_names, inputs, strict=False)))
    op._last.call = plan, {}
    handed: Any = inputs
    for at, always in plan.dense:
        if always or handed[at].data_ptr() % ALIGNMENT:
            handed = list(handed)
            handed[at] = handed[at].clone(memory_format=torch.contiguous_format)
    outputs = op.forward(*handed) if plan.serve is None else plan.serve(op, handed)
    for at in plan.mutated:
        written: Any = inputs[at]
        if handed[at] is not written:
            written.copy_(handed[at])
        torch.autograd.graph.increment_version(written)
    return outputs


def run_plain(op: "Op", plan: Plan, inputs: Inputs) -> Any:
    """`run`, for a call that nothing else has to see. After enough of those, later ones are replayed."""
    if plan.other_gpus and torch._C._cuda_getDevice() != plan.device.index:
        with torch.cuda.device(plan.device):
            return run_plain(op, plan, inputs)
    if plan.replay is not None and not dispatch.listeners:
        outputs = plan.replay[0](inputs)
        if outputs is not NotImplemented:
            op._last.call = plan, plan.replay[1]
            for at in plan.mutated:
                torch.autograd.graph.increment_version(inputs[at])  # type: ignore[arg-type]
            return outputs
    plan.calls_to_watch -= 1
    if plan.calls_to_watch != 0 or plan.device.type == "meta" or plan.checks_contents:
        return run(op, plan, inputs)
    if not replay.can_watch(inputs):
        plan.calls_to_watch = _CALLS_BEFORE_WATCHING
        return run(op, plan, inputs)
    outputs, repeat = replay.watch(partial(run, op, plan, inputs), inputs, plan.device)
    plan.replay = None if repeat is None else (repeat, op._last.call[1])
    return outputs


def is_plain(inputs: Inputs, *, modes_count: bool = True) -> bool:
    """Return whether no tensor subclass, tracer, transform or dispatch mode has to see the call."""
    return (
        all(type(tensor) in _PLAIN for tensor in inputs)
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
        and not torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        and not (modes_count and torch._C._len_torch_dispatch_stack())
    )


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


def checked(op: "Op", inputs: Inputs) -> tuple[Binding, torch.device]:
    """Check a call's inputs, whose sizes may be symbolic, and return what they bind and where they are."""
    inputs = op._padded(inputs)
    check_kinds(op.spec, inputs)
    named = {declared.name: tensor for declared, tensor in zip(op.spec.inputs, inputs, strict=True)}
    return bind(op.spec, op.params, named), device_of(inputs)


def _server(
    op: "Op", binding: Binding, device: torch.device, target: str
) -> tuple[Callable[["Op", Inputs], Any] | None, bool]:
    """Return what runs in place of ``forward``, and whether that is a target."""
    spec = op.spec
    written = [*binding.outputs.values(), *(binding.inputs[name] for name in binding.mutated)]
    if all(meta is None or 0 in meta.shape for meta in written):
        return partial(_allocate, binding, device), False
    if device.type == "meta":
        return partial(_rehearse, binding, device, bool(spec.composition) or target == targets.BUILTIN), False
    build = targets.builder(target, spec.name)
    if spec.composition and build is None:
        return run_stages, False
    if target == targets.BUILTIN:
        if not op.interfaces:
            raise OpNotAvailableError(f"{spec.name} has no kernel of its own, and no target claims {device}")
        return None, False
    if (build := build or targets.builder(target, targets.EVERY_OP)) is None:
        raise OpNotAvailableError(f"{spec.name}: target {target!r} does not serve this op")
    return partial(_run_target, binding, target, build(op, binding, device)), True


def _allocate(binding: Binding, device: torch.device, op: "Op", inputs: Inputs) -> Any:
    return from_tuple(blanks(binding.outputs.values(), device))


def _rehearse(binding: Binding, device: torch.device, in_tree: bool, op: "Op", inputs: Inputs) -> Any:
    if building() is None or not in_tree:
        return _allocate(binding, device, op, inputs)
    outputs = run_stages(op, inputs) if op.spec.composition else op.forward(*inputs)
    if fault := _breach(binding, outputs):
        raise RuntimeError(f"{op.spec.name}: forward {fault}")
    return outputs


def run_stages(op: "Op", inputs: Inputs) -> Any:
    """Run the ``forward`` of a composition, whose kernels are those of its sub-ops."""
    with dispatch.recording() as choices:
        outputs = op.forward(*inputs)
    op._last.call[1].update(dict.fromkeys(choices))
    return outputs


def _run_target(binding: Binding, target: str, function: Callable[..., Any], op: "Op", inputs: Inputs) -> Any:
    outputs = function(*op._padded(inputs))
    if fault := _breach(binding, outputs):
        raise BackendError(f"{op.spec.name}: target {target!r} {fault}")
    return outputs


def _breach(binding: Binding, result: Any) -> str | None:
    """Return how ``result`` departs from the outputs that the spec gives, if it does."""
    outputs = as_tuple(result, len(binding.outputs))
    if len(outputs) != len(binding.outputs):
        return f"returned {len(outputs)} outputs, and the spec has {len(binding.outputs)}"
    for (name, meta), output in zip(binding.outputs.items(), outputs, strict=True):
        expected = None if meta is None else (tuple(meta.shape), meta.dtype)
        actual = (tuple(output.shape), output.dtype) if isinstance(output, torch.Tensor) else output
        if actual != expected:
            return f"returned {actual} for {name}, and the spec gives {expected}"
    return None
