"""Repeating a decode step: on a GPU as one CUDA graph, with the host a step behind the GPU."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class _Retired(NamedTuple):
    """The graph of a finished call, whose memory pool another may reuse once ``done`` has happened."""

    graph: torch.cuda.CUDAGraph
    done: torch.cuda.Event


capture_lock = threading.Lock()
"""Torch takes one capture at a time, and meanwhile no thread may use the GPU's default generator."""

_retired: defaultdict[torch.device, list[_Retired]] = defaultdict(list)


def steps(tokens: Tensor, step: Callable[[], None], count: int) -> Iterator[list[int]]:
    """Yield ``tokens``, and again after each ``step()``, which overwrites them: ``count`` times in all."""
    if tokens.device.type != "cuda":
        for done in range(count):
            if done:
                step()
            yield tokens.tolist()
        return
    host_tokens = torch.empty(2, len(tokens), dtype=tokens.dtype, device="cpu", pin_memory=True)
    copied = torch.cuda.Event()
    # `step` holds the tensors that its graph uses, so it has to live as long as that is replayed.
    replay = step
    with ExitStack() as stack:
        for done in range(count):
            host_tokens[done % 2].copy_(tokens, non_blocking=True)
            copied.record()
            if done + 1 < count and done > 0:
                if done == 1:
                    replay = stack.enter_context(_graph_of(step, tokens.device)).replay
                replay()
            copied.synchronize()
            yield host_tokens[done % 2].tolist()
            if done == 0 and count > 1:
                step()  # Once eagerly, which loads the kernels. The first token has not had to wait for it.


@contextmanager
def _graph_of(step: Callable[[], None], device: torch.device) -> Iterator[torch.cuda.CUDAGraph]:
    """There are as many memory pools as there have been calls at once, whichever threads made them."""
    stream, retired, graph = torch.cuda.current_stream(device), _retired[device], None
    with capture_lock:
        last = retired.pop() if retired else None
        with suppress(torch.OutOfMemoryError):
            graph = _capture(step, device, last)
        if graph is None:  # During a capture, torch cannot give its cached blocks back to make room.
            torch.cuda.empty_cache()
            graph = _capture(step, device, last)
        if last is not None:
            stream.wait_event(last.done)
        del last  # Nor may a graph be destroyed during another's capture.
    try:
        yield graph
    finally:
        retired.append(_Retired(graph, stream.record_event()))


def _capture(step: Callable[[], None], device: torch.device, last: _Retired | None) -> torch.cuda.CUDAGraph:
    # Not torch.cuda.graph, which waits for the device and empties the allocator's cache.
    graph, pool = torch.cuda.CUDAGraph(), None if last is None else last.graph.pool()
    with torch.cuda.stream(_capture_stream(device)):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
    return graph


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
