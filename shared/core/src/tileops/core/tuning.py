"""Tuning: run the op with each candidate config of its kernels, and store the fastest that is right."""

import copy
import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from tileops.core import accuracy, dispatch, memo, timer, tuned
from tileops.core.base import BaseOp
from tileops.core.check import CheckedCall, Route
from tileops.core.direct import run
from tileops.core.dispatch import Choice
from tileops.core.errors import OpNotAvailableError
from tileops.core.kernel import CallSpec, Kernel
from tileops.core.tensors import Inputs, replicas

# The default is often compiled already and serves other sizes too, so noise must not unseat it.
_LEAST_GAIN = 1.01
_SECONDS_A_CANDIDATE = 0.03
_one_at_a_time = threading.RLock()


def compile_threads() -> int:
    """Return how many kernels to compile at once."""
    return min(len(os.sched_getaffinity(0)), 16)


def is_possible(checked: CheckedCall) -> bool:
    """Return whether a call runs the op's own kernels, at a time when it may wait for the device."""
    if checked.route is not Route.KERNELS or checked.device.type == "meta" or torch.compiler.is_compiling():
        return False
    if checked.device.type != "cuda":
        return True
    with torch.cuda.device(checked.device):
        return not torch.cuda.is_current_stream_capturing()


def tune(op: BaseOp, checked: CheckedCall, inputs: Inputs) -> None:
    """Tune each kernel that the call uses. ``inputs`` are only read."""
    with _one_at_a_time, torch.no_grad():
        inputs = [None if t is None else t.detach().resolve_conj().resolve_neg() for t in inputs]
        probe = copy.copy(op)
        run(probe, checked, replicas(inputs))
        choices = [c for c in probe._last.call[1] if len(c.kernel_type.candidates(c.call)) > 1]
        if not choices:
            return
        try:
            expectation = accuracy.expect(op.reference, op._padded(inputs), checked.mutated)
        except OpNotAvailableError as error:
            warnings.warn(f"cannot check candidates, so none is tuned: {error}", RuntimeWarning, stacklevel=2)
            return
        for choice in choices:
            _tune_kernel(op, checked, inputs, choice, expectation)


def _tune_kernel(
    op: BaseOp, checked: CheckedCall, inputs: Inputs, choice: Choice, expectation: accuracy.Expectation
) -> None:
    configs = {repr(config): config for config in choice.kernel_type.candidates(choice.call)}
    checking = threading.Lock()  # A check takes several times the outputs' memory.

    def attempt(config: Any) -> Callable[..., Any]:
        trial = _with_kernel(
            op, checked, choice, dispatch.shared_kernel(choice.kernel_type, choice.call, config)
        )
        clones = replicas(inputs)
        result = trial(*clones)
        with checking:
            expectation.check(result, clones)
        return trial

    if checked.device.type == "cuda":
        torch.cuda.synchronize(checked.device)  # The threads are not on the caller's stream.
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


def _with_kernel(op: BaseOp, checked: CheckedCall, choice: Choice, kernel: Kernel) -> Callable[..., Any]:
    """Return the op with ``kernel`` in place of ``choice``, which no other call gets to see."""
    trial = copy.copy(op)

    def kernel_for(interface: str, call: CallSpec) -> Kernel:
        usual = op._tables[interface].find(call)
        return kernel if (interface, usual.call) == (choice.interface, choice.call) else usual.kernel

    vars(trial)["kernel_for"] = kernel_for
    return lambda *inputs: run(trial, checked, inputs)
