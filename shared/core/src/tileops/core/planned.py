"""Plans for a function that calls several ops, so that the host pays for little but their launches."""

import logging
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tileops.core import boundary, plan
from tileops.core.codegen import MISS
from tileops.core.symbolic import tracing
from tileops.core.tensors import device_of

_CALLS_AFTER_A_FAILURE = 256


class Planned:
    """Decorates ``function(settings, *tensors)``, which returns a tuple of tensors or None.

    It may only call ops and take views, as its hashable ``settings`` and the tensors' layouts decide. A call
    that does more, or that autograd or a compiler has to see, runs as it is written.
    """

    _tune_requested = False  # As a plan asks of an op.

    def __init__(self, function: Callable[..., tuple[Any, ...]]) -> None:
        self._function = function

    def __call__(self, settings: Hashable, *inputs: torch.Tensor | None) -> Any:
        if is_dynamo_compiling() or tracing.get() is not None:  # It becomes part of another's graph or plan.
            return self._function(settings, *inputs)
        key = self, settings
        for group in plan.groups.get(key, ()):
            outputs = group.run(self, inputs)
            if outputs is not MISS:
                return outputs
        outputs = self._function(settings, *inputs)
        if not boundary.is_needed(inputs) and device_of(inputs).type != "meta" and plan.is_due(key, inputs):
            try:
                plan.keep(key, plan.trace_function(partial(self._function, settings), inputs), inputs)
            except Exception:
                plan.postpone(key, _CALLS_AFTER_A_FAILURE)
                logging.getLogger(plan.__name__).debug("%r has no plan", self._function, exc_info=True)
        return outputs
