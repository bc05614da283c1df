"""The way of a call that torch's dispatcher has no further part in: check, select, launch.

A plan does all three in a few microseconds. Without one, `check` checks the call, and `direct` runs the op's
``forward``, in which `dispatch` selects a kernel and that launches its `program`.
"""

from typing import Any

from tileops.core import direct, plan, tuning
from tileops.core.base import BaseOp
from tileops.core.check import check, is_plain
from tileops.core.codegen import MISS
from tileops.core.symbolic import tracing
from tileops.core.tensors import Inputs


def run(op: BaseOp, inputs: Inputs) -> Any:
    """Return the outputs, by a plan if one fits."""
    outputs = plan.run(op, inputs)
    return run_unplanned(op, inputs) if outputs is MISS else outputs


def run_unplanned(op: BaseOp, inputs: Inputs) -> Any:
    """`run`, for a call that no plan fits."""
    checked = check(op, inputs)
    if tracing.get() is not None:  # It is a stage of the composition that is being traced.
        return direct.run(op, checked, inputs)
    if op._tune_requested and tuning.is_possible(checked):
        op._tune_requested = False
        tuning.tune(op, checked, inputs)
    outputs = direct.run(op, checked, inputs)
    if checked.traceable and is_plain(inputs):
        plan.consider(op, checked, inputs)
    return outputs
