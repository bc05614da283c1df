"""Contracts on how a kernel runs: streams, graphs, threads, tuning and memory that it keeps."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import pytest
import torch

from tileops.core import accuracy
from tileops.core.tensors import Inputs
from tileops.testing.subject import Subject, about, copies, require

_THREADS, _CALLS_A_THREAD = 4, 8
_DELAY_CYCLES = 100_000_000  # about 50 ms


def _overwrite(tensors: Inputs, values: Inputs) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        if tensor is not None and value is not None:
            tensor.copy_(value)


def side_stream(subject: Subject) -> None:
    """The inputs arrive late on a side stream, so a launch on any other stream reads the old ones."""
    call = subject.call()
    op, inputs, fresh = subject.op(call), call.inputs(subject.device), call.inputs(subject.device, seed=1)
    stream = torch.cuda.Stream()
    with about(call), subject.preferring():
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            op(*inputs)  # loading and a first allocation would outlast the delay
            torch.cuda._sleep(_DELAY_CYCLES)
            _overwrite(inputs, fresh)
            result = op(*inputs)
        torch.cuda.synchronize()
        accuracy.expect(op.reference, fresh, call.mutated).check(result, inputs)


def graph_replay(subject: Subject) -> None:
    """Capture, which also fails on any wait for the device; call a larger shape; replay on new inputs."""
    call = subject.call()
    op, inputs = subject.op(call), call.inputs(subject.device)
    doubled = (call.resized(**{name: 2 * call.size(name)}) for name in subject.sizes.names)
    larger = next(filter(subject.accepts, doubled), call)
    graph = torch.cuda.CUDAGraph()
    with about(call), subject.preferring():
        op(*inputs)
        with torch.cuda.graph(graph):
            result = op(*inputs)
        for seed in (1, 2):
            subject.op(larger)(*larger.inputs(subject.device))
            fresh = call.inputs(subject.device, seed)
            _overwrite(inputs, fresh)
            graph.replay()
            accuracy.expect(op.reference, fresh, call.mutated).check(result, inputs)


def threads(subject: Subject) -> None:
    """One op, whose caches start empty, serves several threads on streams and inputs of their own."""
    call = subject.call()
    op, on_gpu = subject.op(call), subject.device == "cuda"
    values = [call.inputs(subject.device, seed) for seed in range(_THREADS)]
    work = [[copies(inputs) for _ in range(_CALLS_A_THREAD)] for inputs in values]
    together = threading.Barrier(_THREADS, timeout=60)

    def run(calls: list[Any]) -> list[Any]:
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
            together.wait()
            return [op(*inputs) for inputs in calls]

    wait = torch.cuda.synchronize if on_gpu else lambda: None
    with about(call):
        wait()
        with subject.preferring(), ThreadPoolExecutor(_THREADS) as pool:
            results = list(pool.map(run, work))
        wait()
        for inputs, calls, outputs in zip(values, work, results, strict=True):
            expected = accuracy.expect(op.reference, inputs, call.mutated)
            for after, result in zip(calls, outputs, strict=True):
                expected.check(result, after)


def keeps_no_memory(subject: Subject) -> None:
    """Once its outputs are dropped, a call at a size that is new to the process has left nothing behind."""
    base = subject.call()
    others = (base.resized(**{name: base.size(name) + 8}) for name in subject.sizes.names)
    call = next(filter(subject.accepts, others), base)
    op, inputs = subject.op(call), call.inputs(subject.device)
    with about(call), subject.preferring():
        before = torch.cuda.memory_allocated()
        op(*inputs)
        kept = torch.cuda.memory_allocated() - before
        require(kept <= 0, f"{kept} bytes stayed allocated after the call")


def tuning_writes_once(subject: Subject) -> None:
    call = subject.call()
    op, inputs = subject.op(call), call.inputs(subject.device)
    expected = accuracy.expect(op.reference, inputs, call.mutated)
    with about(call), tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEOPS_CACHE_DIR", folder)  # the winner must not outlive the test
        op.request_tune()
        with subject.preferring():
            expected.check(op(*inputs), inputs)
