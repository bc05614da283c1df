"""The direct way of a checked call: ``forward`` runs, selects its kernels and launches them.

Or else a target serves it. Around that, inputs that a kernel could not read are copied, and written back.
"""

from typing import Any

import torch

from tileops.core import dispatch
from tileops.core.base import BaseOp
from tileops.core.check import CheckedCall, Route
from tileops.core.device import building
from tileops.core.errors import BackendError
from tileops.core.symbolic import refuse, tracing
from tileops.core.tensors import ALIGNMENT, Inputs, as_tuple, blanks, from_tuple
from tileops.manifest import Binding, check_contents


def run(op: BaseOp, checked: CheckedCall, inputs: Inputs) -> Any:
    """Return the outputs of a call that fits ``checked``."""
    device = checked.device
    if checked.other_gpus and torch.cuda.current_device() != device.index:
        with torch.cuda.device(device):
            return run(op, checked, inputs)
    if checked.checks_contents and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        check_contents(checked.binding, dict(zip(op._input_names, inputs, strict=False)))
    handed: list[Any] = list(inputs)
    for at, always in checked.dense:
        if always or handed[at].data_ptr() % ALIGNMENT:
            handed[at] = handed[at].clone(memory_format=torch.contiguous_format)
    if (trace := tracing.get()) is not None:
        if checked.route is Route.NOTHING or op._tune_requested:
            raise refuse("a stage has nothing to compute, or is yet to be tuned")
        trace.written |= {handed[at].memory.position for at in checked.mutated} - {None}
        # A `forward` may read its sizes from `last_call`, so that has the symbols until the trace ends.
        trace.cleanup.callback(setattr, op._last, "call", op._last.call)
        op._last.call = checked, {}, None
        return op.forward(*handed)
    op._last.call = checked, {}, None
    outputs = _compute(op, checked, handed)
    for at in checked.mutated:
        written: Any = inputs[at]
        if handed[at] is not written:
            written.copy_(handed[at])
        torch.autograd.graph.increment_version(written)
    return outputs


def run_stages(op: BaseOp, inputs: Inputs) -> Any:
    """Run the ``forward`` of a composition, whose kernels are those of its sub-ops."""
    with dispatch.recording() as choices:
        outputs = op.forward(*inputs)
    op._last.call[1].update(dict.fromkeys(choices))
    return outputs


def _compute(op: BaseOp, checked: CheckedCall, inputs: Inputs) -> Any:
    binding, is_meta = checked.binding, checked.device.type == "meta"
    if checked.route is Route.NOTHING or (is_meta and building() is None):
        return from_tuple(blanks(binding.outputs.values(), checked.device))
    if checked.function is not None:
        outputs = checked.function(*op._padded(inputs))
        if fault := _mismatch(binding, outputs):
            raise BackendError(f"{op.spec.name}: target {checked.target!r} {fault}")
        return outputs
    outputs = run_stages(op, inputs) if checked.route is Route.STAGES else op.forward(*inputs)
    if is_meta and (fault := _mismatch(binding, outputs)):
        raise RuntimeError(f"{op.spec.name}: forward {fault}")
    return outputs


def _mismatch(binding: Binding, result: Any) -> str | None:
    """Return how ``result`` departs from the outputs that the spec gives, if it does."""
    outputs = as_tuple(result, len(binding.outputs))
    if len(outputs) != len(binding.outputs):
        return f"returned {len(outputs)} outputs, and the spec has {len(binding.outputs)}"
    for (name, meta), output in zip(binding.outputs.items(), outputs, strict=True):
        expected = None if meta is None else (tuple(meta.shape), meta.dtype)
        actual = (tuple(output.shape), output.dtype) if isinstance(output, torch.Tensor) else output
        if actual != expected:
            return f"returned {actual} for {name}, and the spec gives {expected}"
    return None
