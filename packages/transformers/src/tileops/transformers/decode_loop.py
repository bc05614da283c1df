"""Repeating a decode step: on a GPU as one CUDA graph, with the host a step behind the GPU."""

import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


class _CaptureState(threading.local):
    """By device, this thread's capture stream and last graph, whose memory pool the next one reuses."""

    def __init__(self) -> None:
        self.by_device: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph | None]] = {}


_capture_state = _CaptureState()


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
    for done in range(count):
        host_tokens[done % 2].copy_(tokens, non_blocking=True)
        copied.record()
        if done + 1 < count and done > 0:
            replay = _capture(step, tokens.device) if done == 1 else replay
            replay()
        copied.synchronize()
        yield host_tokens[done % 2].tolist()
        if done == 0 and count > 1:
            step()  # Once eagerly, which loads the kernels. The first token has not had to wait for it.


def _capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    # Not torch.cuda.graph, which waits for the device and empties the allocator's cache.
    stream, last = _capture_state.by_device.get(device) or (torch.cuda.Stream(device), None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool=None if last is None else last.pool(), capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
    _capture_state.by_device[device] = stream, graph
    return graph.replay
