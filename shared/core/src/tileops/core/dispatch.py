"""The second step of a call: which kernel serves it, the tables that remember that, and ways to steer it."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import torch

from tileops.core import memo, targets, tuned
from tileops.core.buckets import token_bucket
from tileops.core.device import OLDEST_ARCH, DeviceFacts, building_for, facts_of, stated_facts, too_old
from tileops.core.errors import AmbiguousKernelError, OpNotAvailableError
from tileops.core.invariance import is_batch_invariant
from tileops.core.kernel import CallSpec, Kernel, KernelInterface, with_sizes
from tileops.core.symbolic import Symbol, at_launch, concrete, guard, refuse, tracing, value_of
from tileops.core.tensors import replicas

__all__ = ["Choice", "eager", "explain", "prefer", "recording", "select"]

_NO_GPU = DeviceFacts(0, 0, 0)
_kernels: dict[tuple[type[Kernel], Hashable, int, int, int], Kernel] = {}
_preferred: list[str] = []
_records: ContextVar[tuple[list["Choice"], ...]] = ContextVar("tileops_recording", default=())
forced_eager: ContextVar[bool] = ContextVar("tileops_eager", default=False)
listeners: list[None] = []
"""An item for each open `recording` in any thread, so that a call can see at a glance that there is none."""


@dataclass(frozen=True, eq=False, slots=True)
class Choice:
    """The answer to one ``kernel_for``.

    Attributes:
        call: The op's call spec, with the device facts filled in, and its dynamic sizes as their buckets.
        reasons: For the key of each other implementation, why it does not serve the call.
    """

    op: str
    interface: str
    call: CallSpec
    key: str
    kernel_type: type[Kernel]
    kernel: Kernel
    reasons: Mapping[str, str]


def select(kernel_types: Mapping[str, type[Kernel]], call: CallSpec) -> tuple[str, dict[str, str]]:
    """Return the key of the kernel that serves ``call``, and why each other one does not.

    ``call`` has its device facts filled in; nothing is read from a device, and nothing is built.
    """
    reasons = {}
    for key, kernel in kernel_types.items():
        if (reason := _unavailable(kernel, call) or kernel.refusal(call)) is not None:
            reasons[key] = reason
    able = [key for key in kernel_types if key not in reasons]
    if not able and 0 < call.arch < OLDEST_ARCH:
        raise OpNotAvailableError(too_old(call.arch))
    if not able:
        listed = "".join(f"\n  {key}: {reason}" for key, reason in sorted(reasons.items()))
        raise OpNotAvailableError(f"no kernel serves {call}{listed}")
    if forced := next((key for key in reversed(_preferred) if key in able), None):
        return forced, reasons | {key: f"prefer({forced!r}) is in force" for key in able if key != forced}
    special = [key for key in able if not kernel_types[key].general] or able
    beaten = {loser for key in special for loser in _beaten_by(key, kernel_types)}
    winners = [key for key in special if key not in beaten]
    if len(winners) != 1:
        fault = "none is preferred over the rest" if winners else "their preferred_over form a cycle"
        raise AmbiguousKernelError(f"{', '.join(sorted(winners or special))} can serve {call}, and {fault}")
    return winners[0], reasons | {key: f"{winners[0]} takes precedence" for key in able if key != winners[0]}


def _unavailable(kernel: type[Kernel], call: CallSpec) -> str | None:
    device_type = "cuda" if call.device.type == "meta" else call.device.type
    devices = getattr(kernel, "supported_devices", ("cuda",))
    if device_type not in devices:
        return f"runs on {' or '.join(devices)}, not on {device_type}"
    if kernel.supported_archs is None and 0 < call.arch < OLDEST_ARCH:
        return f"runs on sm_{OLDEST_ARCH} and later, not on sm_{call.arch}"
    if kernel.supported_archs is not None and call.arch not in kernel.supported_archs:
        archs = ", ".join(f"sm_{arch}" for arch in sorted(kernel.supported_archs))
        return f"runs on {archs}, not on sm_{call.arch}"
    return None


def _beaten_by(key: str, kernel_types: Mapping[str, type[Kernel]]) -> set[str]:
    beaten: set[str] = set()
    pending = list(kernel_types[key].preferred_over)
    while pending:
        if (loser := pending.pop()) in kernel_types and loser not in beaten:
            beaten.add(loser)
            pending += kernel_types[loser].preferred_over
    return beaten


class KernelTable:
    """The choices made so far for one interface of one op class."""

    def __init__(
        self, op: str, name: str, interface: type[KernelInterface], kernel_types: Mapping[str, type[Kernel]]
    ) -> None:
        self._op = op
        self._name = name
        self._interface = interface
        self._own = {key: kernel for key, kernel in kernel_types.items() if issubclass(kernel, interface)}
        self._selectors: memo.Memo[CallSpec, Callable[..., Choice]] = memo.Memo()
        targets.reserve_keys(interface, self._own)

    def find(self, call: CallSpec) -> Choice:
        """Return the choice for ``call``. In a trace, hold the plan to calls that get the same kernel."""
        if not isinstance(call, self._interface.request):
            raise TypeError(
                f"{self._op}: interface {self._name!r} takes a {self._interface.request.__name__}, "
                f"got {type(call).__name__}"
            )
        fields = call.dynamic_fields
        static = concrete(_with_facts(with_sizes(call, fields, [0] * len(fields))))
        selector = self._selectors.get(static) or self._selectors.put(static, self._selector(static, fields))
        found = at_launch(selector, *[attrgetter(name)(call) for name in fields])
        choice: Choice = value_of(found)
        if (trace := tracing.get()) is not None:
            if not choice.kernel.replayable:
                raise refuse(f"{choice.key} is not replayable")
            guard(Symbol(True, "{}.kernel is {}", (found, choice.kernel)))
            trace.choices.append(found)
        return choice

    def _selector(self, static: CallSpec, fields: tuple[str, ...]) -> Callable[..., Choice]:
        """Return the function from a call's dynamic sizes to its choice, which it makes once a bucket."""
        kernel_types = targets.added_kernel_types(self._interface) | self._own
        by_bucket = all(kernel.by_bucket for kernel in kernel_types.values())
        exact = {sizes for kernel in kernel_types.values() for sizes in tuned.sizes(kernel, static, fields)}
        choices: memo.Bounded[tuple[int, ...], Choice] = memo.Bounded()

        def selector(*sizes: int) -> Choice:
            if by_bucket and sizes not in exact:
                sizes = tuple(map(token_bucket, sizes))
            choice = choices.get(sizes)
            if choice is None:
                choice = choices.put(sizes, self._choose(kernel_types, with_sizes(static, fields, sizes)))
            return choice

        return selector

    def _choose(self, kernel_types: Mapping[str, type[Kernel]], call: CallSpec) -> Choice:
        try:
            key, reasons = select(kernel_types, call)
        except (OpNotAvailableError, AmbiguousKernelError) as error:
            raise type(error)(f"{self._op}: {error}") from None
        kernel_type = kernel_types[key]
        # A winner of tuning holds for some token counts only.
        config = None if is_batch_invariant() else tuned.config_for(kernel_type, call)
        kernel = shared_kernel(kernel_type, call, config)
        return Choice(self._op, self._name, call, key, kernel_type, kernel, reasons)


def shared_kernel(kernel_type: type[Kernel], call: CallSpec, config: Any) -> Kernel:
    """Return the process's one kernel of the build identity that ``call`` and ``config`` have."""
    identity, build = kernel_type.entry_for(call) if config is None else kernel_type.entry_for(call, config)
    key = kernel_type, identity, call.arch, call.sm_count, call.smem_budget
    kernel = _kernels.get(key)
    return _kernels.setdefault(key, build()) if kernel is None else kernel


def _with_facts(call: CallSpec) -> CallSpec:
    device = call.device
    facts = facts_of(device) if device.type in ("cuda", "meta") else _NO_GPU
    return dataclasses.replace(
        call,
        arch=facts.arch,
        sm_count=facts.sm_count,
        smem_budget=facts.smem_budget,
        calibration=_gpu_name(device),
    )


@cache
def _gpu_name(device: torch.device) -> str | None:
    if device.type == "meta":
        return None
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def note(*choices: Choice) -> None:
    """Add choices to this thread's open recordings."""
    for record in _records.get():
        record.extend(choices)


@contextmanager
def recording() -> Iterator[list[Choice]]:
    """Collect the choices of the calls that this thread makes, those of sub-ops included."""
    record: list[Choice] = []
    token = _records.set((*_records.get(), record))
    listeners.append(None)
    try:
        yield record
    finally:
        listeners.pop()
        _records.reset(token)


def explain(
    op: Callable[..., Any], *inputs: torch.Tensor | None, arch: int | DeviceFacts = 90
) -> list[Choice]:
    """Return the choices that ``op(*inputs)`` would make on the stated GPU. Nothing compiles or runs."""
    return dry_run(op, inputs, arch, compile=False)


def dry_run(
    op: Callable[..., Any], inputs: tuple[Any, ...], arch: int | DeviceFacts, *, compile: bool
) -> list[Choice]:
    """Call ``op`` on meta tensors, laid out like ``inputs``, that stand for the stated GPU."""
    facts = arch if isinstance(arch, DeviceFacts) else stated_facts(arch)
    stand_ins = [
        replicas([tensor], "meta")[0] if isinstance(tensor, torch.Tensor) else tensor for tensor in inputs
    ]
    with building_for(facts, compile=compile), recording() as choices:
        op(*stand_ins)
    return choices


@contextmanager
def prefer(key: str) -> Iterator[None]:
    """Have the kernel of that key serve each call that it can, whatever the precedence.

    This is for tests and benchmarks. It holds in every thread, since autograd runs backward ops in its own.
    """
    _preferred.append(key)
    memo.forget()
    try:
        yield
    finally:
        del _preferred[len(_preferred) - 1 - _preferred[::-1].index(key)]
        memo.forget()


def preferred() -> tuple[str, ...]:
    """Return the keys of the `prefer` blocks that are open, the innermost last."""
    return tuple(_preferred)


@contextmanager
def eager() -> Iterator[None]:
    """Let this thread's dispatch modes see what an op does inside, in place of its operator."""
    token = forced_eager.set(True)
    try:
        yield
    finally:
        forced_eager.reset(token)
