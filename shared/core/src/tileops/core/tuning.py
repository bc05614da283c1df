"""Tuning: run the op with each candidate config of its kernels, and store the fastest that is right."""

import copy
import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch

from tileops.core import accuracy, dispatch, memo, timer, tuned
from tileops.core.dispatch import Choice
from tileops.core.errors import OpNotAvailableError
from tileops.core.kernel import CallSpec, Kernel
from tileops.core.plan import Plan, run
from tileops.core.tensors import Inputs, replicas

if TYPE_CHECKING:
    from tileops.core.op import Op

# The default is often compiled already and serves other sizes too, so noise must not unseat it.
_LEAST_GAIN = 1.01
_SECONDS_A_CANDIDATE = 0.03
_one_at_a_time = threading.RLock()


def compile_threads() -> int:
    """Return how many kernels to compile at once."""
    return min(len(os.sched_getaffinity(0)), 16)


def is_possible(plan: Plan) -> bool:
    """Return whether a call runs the op's own kernels, at a time when it may wait for the device."""
    if plan.serve is not None or torch.compiler.is_compiling():
        return False
    if plan.device.type != "cuda":
        return True
    with torch.cuda.device(plan.device):
        return not torch.cuda.is_current_stream_capturing()


def tune(op: "Op", plan: Plan, inputs: Inputs) -> None:
    """Tune each kernel that the call uses. ``inputs`` are only read."""
    with _one_at_a_time, torch.no_grad():
        inputs = [None if t is None else t.detach().resolve_conj().resolve_neg() for t in inputs]
        stand_in = copy.copy(op)
        run(stand_in, plan, replicas(inputs))
        choices = [c for c in stand_in.last_call.choices if len(c.kernel_type.candidates(c.call)) > 1]
        if not choices:
            return
        try:
            expectation = accuracy.expect(op.reference, op._padded(inputs), plan.mutated)
        except OpNotAvailableError as error:
            warnings.warn(f"cannot check candidates, so none is tuned: {error}", RuntimeWarning, stacklevel=2)
            return
        for choice in choices:
            _tune_kernel(op, plan, inputs, choice, expectation)


def _tune_kernel(
    op: "Op", plan: Plan, inputs: Inputs, choice: Choice, expectation: accuracy.Expectation
) -> None:
    configs = {repr(config): config for config in choice.kernel_type.candidates(choice.call)}
    checking = threading.Lock()  # A check takes several times the outputs' memory.

    def attempt(config: Any) -> Callable[..., Any]:
        trial = _with_kernel(
            op, plan, choice, dispatch.shared_kernel(choice.kernel_type, choice.call, config)
        )
        clones = replicas(inputs)
        result = trial(*clones)
        with checking:
            expectation.check(result, clones)
        return trial

    if plan.device.type == "cuda":
        torch.cuda.synchronize(plan.device)  # The threads are not on the caller's stream.
    with ThreadPoolExecutor(compile_threads()) as threads:
        attempts = {name: threads.submit(attempt, config) for name, config in configs.items()}
    trials = {}
    for name, outcome in attempts.items():
        if (error := outcome.exception()) is None:
            trials[name] = outcome.result()
        else:
            message = f"{op.spec.name}: tuning drops {name} of {choice.key}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    if not trials:
        return
    timings = timer.compare(trials, inputs, rounds=6, seconds=_SECONDS_A_CANDIDATE)
    default = next(iter(configs))
    best = min(timings, key=lambda name: timings[name].median_us * (1 if name == default else _LEAST_GAIN))
    tuned.store(choice.kernel_type, choice.call, configs[best], timings[best].median_us)
    memo.forget()


def _with_kernel(op: "Op", plan: Plan, choice: Choice, kernel: Kernel) -> Callable[..., Any]:
    """Return the op with ``kernel`` in place of ``choice``, which no other call gets to see."""
    trial = copy.copy(op)

    def kernel_for(interface: str, call: CallSpec) -> Kernel:
        usual = op._tables[interface].find(call)
        return kernel if (interface, usual.call) == (choice.interface, choice.call) else usual.kernel

    vars(trial)["kernel_for"] = kernel_for
    return lambda *inputs: run(trial, plan, inputs)
