"""Host time a call when each call has another token count, as it has in serving."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tileops.bench import plugin
from tileops.bench.results import HOST_GROUP, Measured, Row
from tileops.core import memo
from tileops.records import capture

_OURS = "tileops"
_BURST = 32  # Calls between waits for the GPU, so that the launch queue never fills.
_LATER_PASSES = 3
_WARMED_SHARE = 32


def token_counts(count: int, longest: int = 8192) -> list[int]:
    """Return so many distinct token counts, in an order that is the same on every run."""
    return random.Random(0).sample(range(1, longest + 1), count)


def compare(
    op: str,
    case: str,
    ours: Callable[..., Any],
    peers: Mapping[str, Callable[..., Any]],
    calls: Sequence[Any],
) -> None:
    """Report the mean host time over ``calls``, the arguments of each, in a first pass and in later ones.

    The first pass pays for all that a new size costs but compiling: selection, tracing, a peer's heuristics.
    """
    functions = {_OURS: ours, **peers}
    with torch.no_grad():
        for arguments in calls:  # Each kernel is compiled and loaded, and what was chosen is then forgotten.
            ours(*arguments)
        with capture.watching():
            for arguments in calls[:: max(1, len(calls) // _WARMED_SHARE)]:
                result = ours(*arguments).float()
                for name, peer in peers.items():
                    if not (peer(*arguments) - result).norm() <= 0.02 * result.norm():
                        raise AssertionError(f"{name} and tileops disagree on {case}")
        memo.forget()
        passes = [_one_pass(functions, calls) for _ in range(1 + _LATER_PASSES)]
    for label, some in (("first pass", passes[:1]), ("later passes", passes[1:])):
        measured = {name: _measured([one[name] for one in some]) for name in functions}
        plugin.report(Row(op, f"{case}, {label}", HOST_GROUP, (), measured.pop(_OURS), measured, 0.0))


def _one_pass(functions: Mapping[str, Callable[..., Any]], calls: Sequence[Any]) -> dict[str, float]:
    """The functions take turns, each first as often as last."""
    seconds = dict.fromkeys(functions, 0.0)
    order = list(functions)
    for first in range(0, len(calls), _BURST):
        burst = calls[first : first + _BURST]
        order.reverse()
        for name in order:
            function = functions[name]
            torch.cuda.synchronize()
            start = time.perf_counter()
            for arguments in burst:
                function(*arguments)
            seconds[name] += time.perf_counter() - start
    return {name: 1e6 * total / len(calls) for name, total in seconds.items()}


def _measured(times: list[float]) -> Measured:
    median = statistics.median(times)
    return Measured(0.0, round((max(times) - min(times)) / median, 4), round(median, 2))
