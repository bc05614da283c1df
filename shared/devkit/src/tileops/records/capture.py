"""Noting the calls of ops that a test makes on the GPU, without changing the way that they take."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from typing import Any

import pytest
import torch
from torch.compiler import is_dynamo_compiling

from tileops.core import BUILTIN, Op, call, dispatch, plan
from tileops.core.catalog import op_class
from tileops.core.tensors import Inputs
from tileops.records.calls import describe

FILE_VARIABLE = "TILEOPS_TEST_CALLS"
"""Names the file in which a test's child processes leave their calls."""

seen: set[str] = set()
"""The calls so far, of all threads, since autograd has its own."""

_DEVICE = "cuda"


class _Depth(threading.local):
    inside = False


_depth = _Depth()


@contextmanager
def watching() -> Iterator[None]:
    """Add each call that succeeds to `seen`. The stages of a composition follow from it, and are left out."""
    eager, from_operator = Op.__call__, call.run
    for key in [key for key in plan.groups if not isinstance(key, str)]:
        del plan.groups[key]  # That of a `Planned` function would hide all its calls.

    @wraps(eager)
    def called(op: Op, *inputs: Any, **named: Any) -> Any:
        if is_dynamo_compiling():
            return eager(op, *inputs, **named)
        return _noted(op, op._padded(inputs, named), lambda: eager(op, *inputs, **named))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Op, "__call__", called)
        patch.setattr(call, "run", lambda op, inputs: _noted(op, inputs, lambda: from_operator(op, inputs)))
        yield


@contextmanager
def ignoring() -> Iterator[None]:
    """Leave this thread's calls out, as a test must that repeats its ops at thousands of sizes."""
    before, _depth.inside = _depth.inside, True
    try:
        yield
    finally:
        _depth.inside = before


def report_to_the_test() -> None:
    """In a process that a test has started, make the calls from here on count as the test's."""
    if path := os.environ.get(FILE_VARIABLE):
        stack = ExitStack()
        stack.enter_context(watching())

        @atexit.register
        def report() -> None:
            stack.close()
            with open(path, "a", encoding="utf-8") as file:
                file.write("".join(f"{text}\n" for text in seen))


def _noted(op: Op, inputs: Inputs, run: Callable[[], Any]) -> Any:
    if _depth.inside or not _is_repeatable(op, inputs):
        return run()
    _depth.inside = True
    try:
        outputs = run()
    finally:
        _depth.inside = False
    seen.add(describe(op, inputs, dispatch.preferred()))
    return outputs


def _is_repeatable(op: Op, inputs: Inputs) -> bool:
    tensors = [tensor for tensor in inputs if tensor is not None]
    return (
        bool(tensors)
        and all(_has_memory(tensor) and tensor.device.type == _DEVICE for tensor in tensors)
        and op.target in (None, BUILTIN)
        and _is_installed(op.__class__)  # type: ignore[arg-type]
    )


def _has_memory(tensor: object) -> bool:
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        with suppress(RuntimeError):  # It is sparse, or wrapped by a transform.
            return tensor.data_ptr() >= 0 and not tensor.is_nested  # type: ignore[attr-defined]
    return False


@cache
def _is_installed(op_type: Any) -> bool:
    try:
        return op_class(op_type.__name__) is op_type
    except LookupError:
        return False
