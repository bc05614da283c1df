"""How long a call takes on the GPU and on the host.

GPU time comes from replaying a CUDA graph of many calls, so that it holds no launch cost. The calls take
turns over enough copies of the inputs that none finds its data in L2. A GPU slows as it warms, so the
implementations take turns too, in an order that reverses every round.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from tileops.core.tensors import Inputs, as_tuple, device_of, replicas

__all__ = ["Timing", "best_us", "compare"]

Function = Callable[..., Any]

# A kernel that marks its reads as evict-first can keep other data in L2, so a small multiple will not do.
_L2_MULTIPLE = 10
_MAX_CALLS = 256
_GRAPH_US = 1000
_MAX_ROTATION_US = 50_000  # Else a whole model, with its small input and output, would take minutes.
_HOST_CALLS = 40


@dataclass(frozen=True)
class Timing:
    """The cost of one call.

    Attributes:
        median_us: Time on the device, as the median of the rounds.
        spread: The interquartile range of the rounds, as a share of the median.
        host_us: Time that an eager call keeps the host busy.
    """

    median_us: float
    spread: float
    host_us: float


def compare(
    functions: Mapping[str, Function],
    inputs: Inputs,
    *,
    rounds: int = 10,
    seconds: float = 0.1,
    eager: Collection[str] = (),
) -> dict[str, Timing]:
    """Time each ``function(*inputs)``, on copies of ``inputs``. Off a GPU, this goes by the host's clock.

    Args:
        functions: What to time, by name. On a GPU, a CUDA graph must be able to capture each.
        inputs: The arguments of all of them, on one device.
        rounds: How many turns each gets.
        seconds: Device time to spend on each, over all rounds.
        eager: The names of those that no graph can capture. They must take the device longer than the host.
    """
    if rounds < 2 or not functions:
        raise ValueError(f"timing takes a function and two rounds, got {len(functions)} and {rounds}")
    device = device_of(inputs)
    turn_us = 1e6 * seconds / rounds
    with torch.no_grad():
        inputs = replicas(inputs)
        if device.type == "cuda":
            with torch.cuda.device(device):
                times = _replay_times(functions, inputs, rounds, turn_us, eager)
                torch.cuda.empty_cache()  # The pools of the graphs, which no later capture could use.
                host = _host_times(functions, inputs, rounds, times, turn_us, torch.cuda.synchronize)
        else:
            first = {name: [_host_us(function, inputs, 1)] for name, function in functions.items()}
            times = host = _host_times(functions, inputs, rounds, first, turn_us, lambda: None)
    timings = {}
    for name in functions:
        low, median, high = statistics.quantiles(times[name], n=4, method="inclusive")
        timings[name] = Timing(median, (high - low) / median, statistics.median(host[name]))
    return timings


def _turns(functions: Mapping[str, Function], rounds: int) -> Iterator[str]:
    for index in range(rounds):
        yield from reversed(list(functions)) if index % 2 else functions


def _host_us(function: Function, inputs: Inputs, calls: int) -> float:
    function(*inputs)  # The first call after a wait is slow.
    start = time.perf_counter()
    for _ in range(calls):
        function(*inputs)
    return 1e6 * (time.perf_counter() - start) / calls


def _host_times(
    functions: Mapping[str, Function],
    inputs: Inputs,
    rounds: int,
    device_us: Mapping[str, list[float]],
    turn_us: float,
    drain: Callable[[], None],
) -> dict[str, list[float]]:
    # Few calls at a time: they must not fill the launch queue, which would make the host wait.
    slowest = max(min(times) for times in device_us.values())
    calls = max(3, min(_HOST_CALLS, int(turn_us / 4 / slowest)))
    times: dict[str, list[float]] = {name: [] for name in functions}
    for name in _turns(functions, rounds):
        times[name].append(_host_us(functions[name], inputs, calls))
        drain()
    return times


def _replay_times(
    functions: Mapping[str, Function], inputs: Inputs, rounds: int, turn_us: float, eager: Collection[str]
) -> dict[str, list[float]]:
    stream = _side_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), ExitStack() as cleanup:
        # A first call compiles, loads and sets up workspaces, none of which a capture allows.
        written = max(_size(as_tuple(function(*inputs))) for function in functions.values())
        l2 = torch.cuda.get_device_properties(stream.device).L2_cache_size
        count = max(1, min(_MAX_CALLS, math.ceil(_L2_MULTIPLE * l2 / max(_size(inputs) + written, 1))))
        slowest = max(_elapsed_us(_enqueue(partial(function, *inputs), 1)) for function in functions.values())
        count = min(count, max(2, int(_MAX_ROTATION_US / slowest)))
        sets = [inputs, *(replicas(inputs) for _ in range(count - 1))]
        graphs = {}
        for name, function in functions.items():
            for each in sets[1:]:  # What a function prepares for a set of inputs must not be captured.
                function(*each)
            eager_us = _elapsed_us(_enqueue(lambda f=function: f(*inputs), 1))  # type: ignore[misc]
            calls = count * max(1, min(_MAX_CALLS, int(_GRAPH_US / eager_us)) // count)
            replay: Callable[[], None] = partial(_call_in_turn, function, sets, calls)
            if name not in eager:
                graph = _capture(replay)
                cleanup.callback(graph.reset)
                cleanup.callback(stream.synchronize)
                replay = graph.replay
            graphs[name] = replay, calls, max(1, round(turn_us / _elapsed_us(_enqueue(replay, 1))) - 1)
        # All turns are queued before any is read, so that the GPU never idles between them.
        queued = [(name, _enqueue(graphs[name][0], graphs[name][2])) for name in _turns(functions, rounds)]
        times: dict[str, list[float]] = {name: [] for name in functions}
        for name, events in queued:
            _, calls, replays = graphs[name]
            times[name].append(_elapsed_us(events) / (calls * replays))
    return times


def _call_in_turn(function: Function, sets: list[Inputs], calls: int) -> None:
    outputs: deque[Any] = deque(maxlen=len(sets))  # Kept alive, so that their addresses rotate too.
    for index in range(calls):
        outputs.append(function(*sets[index % len(sets)]))


def _capture(work: Callable[[], None]) -> torch.cuda.CUDAGraph:
    # Not torch.cuda.graph, whose garbage collection takes longer than all the timing.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        work()
    finally:
        graph.capture_end()
    return graph


def _enqueue(work: Callable[[], Any], repeats: int) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()  # Untimed: the GPU is busy with it while the rest is launched.
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    return start, end


def _elapsed_us(events: tuple[torch.cuda.Event, torch.cuda.Event]) -> float:
    start, end = events
    end.synchronize()
    return max(1e3 * float(start.elapsed_time(end)), 1.0)


def _size(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    # Always the same one, because cuBLAS keeps a workspace for each stream that it has seen.
    return torch.cuda.Stream(device)


def best_us(work: Callable[[], Any], device: torch.device) -> float:
    """Return the least time of a call that is long enough to need no graph."""
    with torch.cuda.device(device):
        return min(_elapsed_us(_enqueue(work, 3)) for _ in range(4)) / 3
