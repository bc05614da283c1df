"""CUDA graphs that outlive a call, and the buffers that they read.

Graphs are captured through the driver. Torch's own capture would claim the default generator, and so fail any
other thread that draws random numbers meanwhile.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch
from cuda.bindings import driver  # type: ignore[import-untyped]
from torch import Tensor

KEPT_BYTES = 2**29
"""More goes back to torch after a call. Its graphs serve again if it comes back at the same addresses."""
_MOST_GRAPHS = 96

capture_lock = threading.RLock()
"""Held during a capture, and by whatever would break one."""

_idle: defaultdict[torch.device, list["Workspace"]] = defaultdict(list)
_in_use: set["Workspace"] = set()
_SYNCHRONIZE = ("_cuda_synchronize", "_accelerator_synchronizeDevice")


class Workspace:
    """What one call at a time uses. The graphs share a memory pool, so they keep nothing in it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffers: dict[Hashable, Tensor] = {}
        self._graphs: OrderedDict[Hashable, Any] = OrderedDict()
        self._pool: Any = None
        self.last_use: torch.cuda.Event | None = None

    def buffer(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return the tensor that had this name before, if it is of this kind, or else a new one."""
        kept = self.buffers.get(name)
        if kept is None or (kept.shape, kept.dtype) != (tuple(shape), dtype):
            with torch.inference_mode(False):  # A later call may write to it outside that mode.
                kept = self.buffers[name] = torch.empty(shape, dtype=dtype, device=self.device)
        return kept

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        """Run a step: eagerly the first time, which loads its kernels, and from then on as a graph.

        ``key`` must change with any address, size or setting that the step's kernels are given.
        """
        if self.device.type != "cuda":
            step()
        elif key not in self._graphs:
            step()
            self._graphs[key] = None
            if (
                len(self._graphs) > _MOST_GRAPHS
                and (oldest := self._graphs.popitem(last=False)[1]) is not None
            ):
                _checked(driver.cuGraphExecDestroy(oldest))
        else:
            if self._graphs[key] is None:
                self._graphs[key] = self._captured(step)
            self._graphs.move_to_end(key)
            _checked(driver.cuGraphLaunch(self._graphs[key], torch.cuda.current_stream().cuda_stream))

    def _captured(self, step: Callable[[], None]) -> Any:
        with capture_lock:
            if self._pool is None:
                self._pool = torch.cuda.MemPool()
            try:
                return _capture(step, self.device, self._pool)
            except torch.OutOfMemoryError:
                pass
            torch.cuda.empty_cache()  # During a capture, torch cannot free its cached blocks to make room.
            return _capture(step, self.device, self._pool)


@contextmanager
def workspace_on(device: torch.device, *, waits: bool = True) -> Iterator[Workspace]:
    """There are as many workspaces as there have been calls at once, whichever threads made them.

    Args:
        waits: Whether the host waits for the device at the end, as it must if it has used ``buffers``.
    """
    if device.type != "cuda":
        yield Workspace(device)
        return
    with capture_lock:
        workspace = _idle[device].pop() if _idle[device] else Workspace(device)
        if not _in_use:
            _defer_synchronize()
        _in_use.add(workspace)
    try:
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream()
            if workspace.last_use is not None:  # That may have been on another stream.
                stream.wait_event(workspace.last_use)
            try:
                yield workspace
            finally:
                workspace.last_use = stream.record_event(workspace.last_use)
                if waits:
                    stream.synchronize()
    finally:
        with capture_lock:
            is_large = sum(tensor.nbytes for tensor in workspace.buffers.values()) > KEPT_BYTES
            for other in _idle[device] + [workspace] * is_large:
                other.buffers.clear()
            _idle[device].append(workspace)
            _in_use.remove(workspace)
            if not _in_use:
                _restore_synchronize()


def _defer_synchronize() -> None:
    """CUDA fails both threads if one synchronizes the device while another captures. So have torch wait."""

    def deferred(synchronize: Callable[..., None]) -> Callable[..., None]:
        @wraps(synchronize)
        def wait(*arguments: Any) -> None:
            with capture_lock:
                synchronize(*arguments)

        return wait

    for name in _SYNCHRONIZE:
        setattr(torch._C, name, deferred(getattr(torch._C, name)))


def _restore_synchronize() -> None:
    for name in _SYNCHRONIZE:
        setattr(torch._C, name, getattr(torch._C, name).__wrapped__)


def _capture(step: Callable[[], None], device: torch.device, pool: Any) -> Any:
    stream = _capture_stream(device)
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    with torch.cuda.stream(stream), torch.cuda.use_mem_pool(pool):
        _checked(driver.cuStreamBeginCapture(stream.cuda_stream, relaxed))
        try:
            step()
        finally:
            graph = _checked(driver.cuStreamEndCapture(stream.cuda_stream))
    try:
        return _checked(driver.cuGraphInstantiate(graph, 0))
    finally:
        _checked(driver.cuGraphDestroy(graph))


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Not one of torch's, which it also hands to other threads, whose work would then be captured."""
    handle = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
    return torch.cuda.ExternalStream(int(handle), device)


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *results = returned
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"a CUDA graph of generate failed with {status.name}")
    return results[0] if results else None
