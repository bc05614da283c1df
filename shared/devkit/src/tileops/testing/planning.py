"""The contract on plans, which needs no GPU: they launch what ``forward`` would, at every length."""

from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any

import pytest
import torch

from tileops.core import Op, building_for, codegen, dispatch, plan
from tileops.core.check import check
from tileops.core.kernel import CallSpec, with_sizes
from tileops.core.program import dry_launches
from tileops.core.tensors import Inputs, as_tuple
from tileops.testing.calls import Call
from tileops.testing.memory import Watch, geometry
from tileops.testing.subject import Subject, about, layouts_for, require

MAX_PLANS = 16
LENGTHS = (*range(1, 10), 16, 17, 31, 33, 64, 65, 100, 129, 200, 255, 513, 777, 1025, 1500, 3000, 4097, 8191)
_VIEW_LENGTHS = (1, 24, 25, 300)
_APART = 2**44  # Meta tensors have addresses that count from 0. Each gets a range of its own.


def plans(subject: Subject) -> None:
    """Plans are right at every length and for views, and a few serve all lengths at a model's widths.

    A length that the call spec holds in a field that is not dynamic has a plan for each value.
    """
    call = max(subject.sizes.rows, key=lambda row: row.elements)
    for name in subject.sizes.lengths:
        calls = [call.resized(**{name: length}) for length in LENGTHS]
        count = _count_plans(subject, calls, "contiguous")
        require(
            count <= MAX_PLANS or _count_static_calls(subject, calls) > MAX_PLANS,
            f"{call} takes {count} plans for {len(LENGTHS)} values of {name}",
        )
    call = subject.call()
    calls = [call.resized(**dict.fromkeys(subject.sizes.lengths, length)) for length in _VIEW_LENGTHS]
    for layout in ("slice", "transposed"):
        _count_plans(subject, calls, layout)


def _count_static_calls(subject: Subject, calls: Sequence[Call]) -> int:
    def static(call: CallSpec) -> CallSpec:
        return with_sizes(call, call.dynamic_fields, [0] * len(call.dynamic_fields))

    admitted = (call for call in calls if call.admitted)
    choices = (dispatch.explain(subject.op(c), *c.inputs("meta"), arch=subject.facts) for c in admitted)
    return len({tuple(static(choice.call) for choice in each) for each in choices})


def _count_plans(subject: Subject, calls: Sequence[Call], layout: str) -> int:
    made: list[tuple[Op, plan.Plan, Inputs]] = []
    with building_for(subject.facts, compile=False), pytest.MonkeyPatch.context() as patch:
        allocations = _Allocations()
        patch.setattr(codegen, "_allocator", lambda device: allocations)
        for call in (call for call in calls if call.admitted):
            op, inputs = subject.op(call), _placed(call, layout)
            with about(f"{call}, {layout}"):
                with dry_launches() as log:
                    expected = _described(op(*inputs), log, inputs, allocations)
                known = (_run(one, op, inputs, first) for its_op, one, first in made if its_op == op)
                found = next((run for run in known if run[0] is not codegen.MISS), None)
                if found is None and (new := _traced(op, inputs)):
                    made.append((op, new, inputs))
                    found = _run(new, op, inputs, inputs)
                    require(found[0] is not codegen.MISS, "the plan refuses the call that it was traced from")
                if found is not None:
                    actual = _described(*found, inputs, allocations)
                    require(actual == expected, f"a plan gives {actual}, and forward {expected}")
    return len(made)


def _traced(op: Op, inputs: Inputs) -> plan.Plan | None:
    """Return None for a call that needs torch, or a kernel that is not replayable."""
    try:
        return plan.trace(op, check(op, inputs), inputs)
    except Exception:
        with dispatch.eager(), dispatch.recording() as choices, Watch() as watch:
            op(*inputs)
        is_empty = any(tensor is not None and not tensor.numel() for tensor in inputs)
        if watch.moved or is_empty or not (choices and all(one.kernel.replayable for one in choices)):
            return None
        raise


def _run(one: plan.Plan, op: Op, inputs: Sequence[Any], first: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Do what the plan's group would, which takes no meta tensors."""
    tensors = {at: tensor for at, tensor in enumerate(inputs) if tensor is not None}
    sizes = {(at, axis): size for at, tensor in tensors.items() for axis, size in enumerate(tensor.shape)}
    ranks = [[tensor is not None and tensor.dim() for tensor in each] for each in (inputs, first)]
    if ranks[0] != ranks[1] or any(sizes[at, axis] != first[at].shape[axis] for at, axis in one.static):
        return codegen.MISS, []
    dynamic = [size for place, size in sizes.items() if place not in one.static]
    with dry_launches() as log:
        return one.run(op, None, *tensors.values(), *dynamic), log


def _placed(call: Call, layout: str) -> Inputs:
    metas = zip(call.binding.inputs.values(), layouts_for(call, layout), strict=True)
    return [
        meta and _in_range(at + 1, meta.shape, *geometry(meta.shape, its_layout, at), meta.dtype)
        for at, (meta, its_layout) in enumerate(metas)
    ]


def _in_range(number: int, shape: Any, strides: Any, offset: int, dtype: torch.dtype) -> torch.Tensor:
    start = number * _APART // dtype.itemsize
    memory = torch.empty(start + _APART // dtype.itemsize, dtype=dtype, device="meta")
    return memory.as_strided(shape, strides, start + offset)


class _Allocations:
    """Allocates for a plan, and knows the bytes in each range."""

    def __init__(self) -> None:
        self.bytes: dict[int, int] = {}

    def __call__(self, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        number = 100 + len(self.bytes)
        tensor = _in_range(number, shape, strides, 0, dtype)
        self.bytes[number] = tensor.nbytes
        return tensor


def _described(result: Any, log: list[Any], inputs: Inputs, allocations: _Allocations) -> list[Any]:
    """Return the launches and outputs, with each address as a buffer, that buffer's size, and an offset."""
    order: dict[object, int] = {}

    def described(value: Any) -> Any:
        if not isinstance(value, torch.Tensor | c_void_p):
            return value
        number, offset = divmod(
            value.data_ptr() if isinstance(value, torch.Tensor) else value.value or 0, _APART
        )
        if 0 < number <= len(inputs):
            return f"input {number - 1} + {offset}"
        if number:
            key, size = number, allocations.bytes[number]
        else:
            storage = value.untyped_storage()  # type: ignore[union-attr]
            key, size = storage._cdata, storage.nbytes()
        return f"buffer {order.setdefault(key, len(order))} of {size} bytes + {offset}"

    launches = [(program, *map(described, arguments)) for program, arguments in log]
    outputs = [y if y is None else (described(y), y.dtype, y.shape, _strides(y)) for y in as_tuple(result)]
    return [*launches, *outputs]


def _strides(tensor: torch.Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
