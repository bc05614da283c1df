"""Plans: the way of a call, traced once and then run as straight-line code at any token count.

Checking a call, selecting its kernel and working out the launch's arguments takes Python several times as
long as the launch. So when an op is called repeatedly, one call is made again on stand-ins whose sizes are
symbols, and becomes a function of the dynamic sizes. A call that fails its guards goes the direct way.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from tileops.core import direct, dispatch
from tileops.core.base import BaseOp
from tileops.core.check import CheckedCall, check_afresh, is_lazy
from tileops.core.codegen import MISS, Writer, define, listed, size_name
from tileops.core.memo import Bounded, Memo
from tileops.core.stand_in import StandIn
from tileops.core.symbolic import Trace, refuse, tracing
from tileops.core.tensors import ALIGNMENT, Inputs, as_tuple, device_of

_FIRST_PATIENCE = 2
_MOST_PATIENCE = 16  # A trace costs about as much as this many direct calls.
_MOST_GROUPS = 32
_MOST_PLANS_A_KEY = 32

Size = tuple[int, int]
"""An input's position, and one of its axes."""


@dataclass(frozen=True)
class Plan:
    """``run(op, shapes, *tensors, *dynamic sizes)`` returns the outputs, or `MISS`."""

    run: Callable[..., Any]
    static: tuple[Size, ...]


class Group:
    """An op's plans for inputs of the same types, dtypes, ranks and device, by their static sizes.

    Attributes:
        run: Given the op and its inputs, returns what the plan that fits them does, or `MISS`.
    """

    def __init__(self, inputs: Inputs, static: tuple[Size, ...]) -> None:
        self.static = static
        self.plans: Bounded[tuple[int, ...], tuple[Callable[..., Any], ...]] = Bounded()
        self._aliases = _aliases(inputs)
        distinct = _distinct(inputs)
        free: Any = [[None] * tensor.dim() for tensor in distinct.values()]
        # In one call, it compares all but the sizes and strides, and the thread's dispatch state too.
        guards = TensorGuards(*distinct.values(), dynamic_dims_sizes=free, dynamic_dims_strides=free)
        self._fits = guards.check
        names = {
            "fits": self._fits,
            "plans": self.plans,
            "put_first": self._put_first,
            "forward_ad": forward_ad,
            "is_grad_enabled": torch.is_grad_enabled,
            "dispatch_modes": torch._C._len_torch_dispatch_stack,
            "cuda": torch.cuda,
        }
        self.run = define(self._source(inputs), names)

    def takes(self, inputs: Inputs, static: tuple[Size, ...]) -> bool:
        return (static, _aliases(inputs)) == (self.static, self._aliases) and self._fits(
            *_distinct(inputs).values()
        )

    def add(self, plan: Plan, inputs: Sequence[Any]) -> None:
        self._put_first(tuple(inputs[position].shape[axis] for position, axis in self.static), plan.run)

    def _put_first(self, key: tuple[int, ...], plan: Callable[..., Any]) -> None:
        """A model's layers follow each other at one token count, so the next call is likely to fit it."""
        others = [other for other in self.plans.get(key, ()) if other is not plan]
        self.plans.put(key, (plan, *others[: _MOST_PLANS_A_KEY - 1]))

    def _source(self, inputs: Inputs) -> str:
        present = {at: tensor for at, tensor in enumerate(inputs) if tensor is not None}
        refusals = [
            *(f"x{at} is not {'None' if to is None else f'x{to}'}" for at, to in self._aliases if to != at),
            f"not fits({', '.join(f'x{at}' for at in _distinct(inputs))})",
            "op._tune_requested or dispatch_modes() or forward_ad._current_level >= 0",
            *(["is_grad_enabled()"] if any(tensor.requires_grad for tensor in present.values()) else []),
        ]
        sizes = (listed(size_name(at, axis) for axis in range(t.dim())) for at, t in present.items())
        lines = [
            "def run(op, inputs):",
            f"if len(inputs) != {len(inputs)}: return MISS",
            f"{listed(f'x{at}' for at in range(len(inputs)))} = inputs",
            f"if {' or '.join(refusals)}: return MISS",
        ]
        if (device := device_of(inputs)).type == "cuda" and torch.cuda.device_count() > 1:
            lines += [
                f"if cuda.current_device() != {device.index}:",
                f"    with cuda.device({device.index}): return run(op, inputs)",
            ]
        lines += [
            f"{listed(sizes)} = shapes = {listed(f'x{at}.shape' for at in present)}",
            f"key = {listed(size_name(*size) for size in self.static)}",
            "known = plans.get(key, ())",
            "for plan in known:",
            f"    outputs = plan({_parameters(inputs, self.static)})",
            "    if outputs is not MISS:",
            "        if plan is not known[0]: put_first(key, plan)",
            "        return outputs",
            "return MISS",
        ]
        return "\n    ".join(lines)


groups: Memo[Hashable, tuple[Group, ...]] = Memo()
"""By the key of an op, or of a `planned` function."""
_history: Memo[Hashable, tuple[int, int]] = Memo()
"""By that key: the direct calls since it was last traced, and how often it has been."""


def run(op: BaseOp, inputs: Inputs) -> Any:
    """Run the call by a plan, or return `MISS`."""
    for group in groups.get(op._key, ()):
        outputs = group.run(op, inputs)
        if outputs is not MISS:
            return outputs
    return MISS


def consider(op: BaseOp, checked: CheckedCall, inputs: Inputs) -> None:
    """Note a call that has just gone the direct way, and make a plan of it if its time has come."""
    choices = op._last.call[1]
    if not (checked.traceable and choices and all(choice.kernel.replayable for choice in choices)):
        return
    if is_due(op._key, inputs):
        try:
            add(op, checked, inputs)
        except Exception:  # Its code does something that a stand-in cannot. The direct way serves it.
            checked.traceable = False
            logging.getLogger(__name__).debug("%r has no plan for this call", op, exc_info=True)


def is_due(key: Hashable, inputs: Inputs) -> bool:
    """Count a direct call, and return whether it is to be traced."""
    if any(tensor is not None and tensor.data_ptr() % ALIGNMENT for tensor in inputs):
        return False  # It may be copied where the others of its layout are not.
    # Most ops need a few plans. One that keeps needing more gains less from each, and waits longer.
    calls, traces = _history.get(key, (0, 0))
    due = calls + 1 >= min(_FIRST_PATIENCE + traces, _MOST_PATIENCE)
    _history.put(key, (0, traces + 1) if due else (calls + 1, traces))
    return due


def postpone(key: Hashable, calls: int) -> None:
    """Let that many more direct calls pass before the next trace."""
    _history.put(key, (-calls, _history.get(key, (0, 0))[1]))


def add(op: BaseOp, checked: CheckedCall, inputs: Inputs) -> None:
    """Trace a call, and keep its plan for later ones."""
    keep(op._key, trace(op, checked, inputs), inputs)


def keep(key: Hashable, plan: Plan, inputs: Inputs) -> None:
    """Put the plan that was traced from ``inputs`` in its group."""
    known = groups.get(key, ())
    group = next((group for group in known if group.takes(inputs, plan.static)), None)
    if group is None:
        group = Group(inputs, plan.static)
        groups.put(key, (*known[1 - _MOST_GROUPS :], group))
    group.add(plan, inputs)


def trace(op: BaseOp, checked: CheckedCall, inputs: Inputs) -> Plan:
    """Make the call on stand-ins, and return its plan. Raises `Untraceable`, or whatever ``forward`` does."""

    def call(*stand_ins: torch.Tensor | None) -> tuple[Any, ...]:
        return as_tuple(direct.run(op, check_afresh(op, stand_ins), stand_ins), len(op.spec.outputs))

    return trace_function(call, inputs, checked)


def trace_function(
    function: Callable[..., Sequence[Any]], inputs: Inputs, checked: CheckedCall | None = None
) -> Plan:
    """Return the plan of ``function(*inputs)``. With ``checked``, it is that call of an op."""
    tensors = [tensor for tensor in inputs if tensor is not None]
    if any(not tensor.numel() or is_lazy(tensor) for tensor in tensors):
        raise refuse("an input is empty, or has to be copied")
    if len({tensor.device for tensor in tensors}) > 1:
        raise refuse("the inputs are on several devices")
    record = Trace()
    with record.cleanup:
        record.cleanup.callback(tracing.reset, tracing.set(record))
        result = function(*[None if t is None else StandIn.of(t, at) for at, t in enumerate(inputs)])
    if not (record.complete and record.launches):
        raise refuse("it does more than allocate and launch")
    static = tuple(sorted(record.static))
    writer = Writer(record, device_of(inputs))
    if dynamic := _dynamic(inputs, static):
        writer.lines.append(f"if not ({' and '.join(dynamic)}): return MISS")
    writer.write_guards()
    outputs = writer.write_launches(result)
    choices = "".join(f"{writer.atom(choice)}: None, " for choice in record.choices)
    bump = writer.atom(torch.autograd.graph.increment_version)
    writer.lines += [f"{bump}(x{at})" for at in sorted(record.written)]
    if checked is None:
        noted, returned = f"{{{choices}}}", listed(outputs)
    else:
        writer.lines.append(f"op._last.call = {writer.atom(checked)}, {{{choices}}}, shapes")
        noted, returned = "op._last.call[1]", ", ".join(outputs) or "None"
    writer.lines += [
        f"if {writer.atom(dispatch.listeners)}: {writer.atom(dispatch.note)}(*{noted})",
        f"return {returned}",
    ]
    source = "\n    ".join([f"def run({_parameters(inputs, static)}):", *writer.lines])
    return Plan(define(source, writer.names), static)


def _dynamic(inputs: Inputs, static: tuple[Size, ...]) -> list[str]:
    sizes = [(at, axis) for at, t in enumerate(inputs) if t is not None for axis in range(t.dim())]
    return [size_name(*size) for size in sizes if size not in static]


def _parameters(inputs: Inputs, static: tuple[Size, ...]) -> str:
    tensors = [f"x{at}" for at, tensor in enumerate(inputs) if tensor is not None]
    return ", ".join(["op", "shapes", *tensors, *_dynamic(inputs, static)])


def _aliases(inputs: Inputs) -> list[tuple[int, int | None]]:
    """Pair each input with the first that is the same tensor. `TensorGuards` takes none twice."""
    identities = list(map(id, inputs))
    return [(at, None if t is None else identities.index(id(t))) for at, t in enumerate(inputs)]


def _distinct(inputs: Sequence[Any]) -> dict[int, torch.Tensor]:
    return {at: inputs[at] for at, first in _aliases(inputs) if first == at}
