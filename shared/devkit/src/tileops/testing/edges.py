"""Contracts on awkward inputs, which each kernel has to meet: sizes, views and values."""

import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
from filelock import FileLock

from tileops.core import Op, accuracy, dispatch
from tileops.core.tensors import Inputs, as_tuple
from tileops.testing.calls import Call
from tileops.testing.memory import Watch
from tileops.testing.subject import Subject, about, copies, layouts_for, require

# Sizes past the 65535 blocks that a grid may have on its second and third axes.
_PAST_A_GRID = (70001, 70016, 70144)
_GRID_ELEMENTS, _GRID_FLOPS = 2**27, 2**35  # what a naive reference can afford
_HUGE_BYTES = 24 * 2**30
_END = 16
# Collecting the tests asks this for each kernel of an op, and an answer takes several runs of the reference.
_separable: dict[tuple[type[Op], str, str], bool] = {}


def odd_sizes(subject: Subject, profile: str, turn: int) -> None:
    subject.verify(subject.call(profile, turn))


def views(subject: Subject, layout: str, only: int | None = None) -> None:
    call = subject.call()
    subject.verify(call, layouts=layouts_for(call, layout, only), any_kernel=True)


def ranked(call: Call) -> list[Call]:
    """The call with no axis, and with several, wherever the spec has a run of axes."""
    runs = [index.name for index in call.spec.forall if index.kind == "Shape" and index.name in call.values]
    calls = (replace(call, values={**call.values, name: axes}) for name in runs for axes in ((), (2, 3, 4)))
    return [call for call in calls if call.admitted]


def ranks(subject: Subject) -> None:
    for call in ranked(subject.call("small")):
        for layout in ("contiguous", "transposed", "slice"):
            subject.verify(call, layouts=layouts_for(call, layout), any_kernel=True)


def emptied(subject: Subject, call: Call) -> list[Call]:
    """The call with each size at 0 in turn, where the spec admits that."""
    return [empty for name in subject.sizes.names if (empty := call.resized(**{name: 0})).admitted]


def empty(subject: Subject) -> None:
    for call in emptied(subject, subject.call()):
        op, inputs = subject.op(call), call.inputs(subject.device)
        try:
            op.reference(*copies(inputs))
        except (RuntimeError, ValueError, IndexError):
            with about(call), subject.preferring(), pytest.raises((RuntimeError, ValueError, IndexError)):
                op(*inputs)
        else:
            subject.verify(call, inputs, any_kernel=True)


def spoilable(call: Call) -> list[int]:
    """The positions of the inputs that may hold any float."""
    return [
        at
        for at, (declared, meta) in enumerate(
            zip(call.spec.inputs, call.binding.inputs.values(), strict=True)
        )
        if meta is not None and meta.dtype.is_floating_point and not declared.requires
    ]


def non_finite(subject: Subject) -> None:
    # The first variant is one in which the reference spreads a NaN no further than it must. A kernel that
    # refuses it still gets each of its params that it takes.
    call = subject.call()
    for name in sorted(call.params.keys() & subject.sizes.variants[0].keys()):
        nearer = replace(call, values={**call.values, name: subject.sizes.variants[0][name]})
        call = nearer if subject.accepts(nearer) else call
    for at in spoilable(call):
        for value in (math.nan, math.inf):
            inputs: list[Any] = call.inputs(subject.device)
            # At the start of a row, where a read past the end of the row before would find it.
            place = tuple(size // 2 for size in inputs[at].shape[:-1]) + (0,) * min(inputs[at].dim(), 1)
            inputs[at][place] = value
            with about(f"{call.spec.inputs[at].name}{list(place)} = {value}"):
                subject.verify(call, inputs)


def past_a_grid(subject: Subject, call: Call) -> list[Call]:
    """The call with each size in turn above 65535."""
    calls = (call.resized(**{name: size}) for name in subject.sizes.names for size in _PAST_A_GRID)
    return [c for c in calls if c.admitted and c.elements <= _GRID_ELEMENTS and c.flops <= _GRID_FLOPS]


def large_grid(subject: Subject) -> None:
    calls = past_a_grid(subject, subject.call("sevens", 1))
    accepted = next(filter(subject.accepts, calls), None)
    # A kernel may refuse them all. Then the op still has to be right.
    calls = calls or past_a_grid(subject, replace(subject, key=None).call("sevens", 1))
    subject.verify(accepted or calls[0], any_kernel=accepted is None)


def axes_of(call: Call, name: str) -> dict[str, int]:
    """For each tensor that has the size ``name`` as one of its axes, which axis; empty if it is in a sum."""
    size = call.size(name)
    base, doubled = call.resized(**{name: size}), call.resized(**{name: 2 * size})
    if not (base.admitted and doubled.admitted):
        return {}
    axes: dict[str, int] = {}
    for tensor, shape in base.shapes.items():
        pairs = list(zip(shape, doubled.shapes[tensor], strict=True))
        changed = [axis for axis, (old, new) in enumerate(pairs) if old != new]
        if changed and [pairs[axis] for axis in changed] != [(size, 2 * size)]:
            return {}
        axes |= {tensor: changed[0]} if changed else {}
    return axes


def check_ends(op: Op, call: Call, axes: dict[str, int], before: Inputs, result: Any, after: Inputs) -> None:
    """Check the first and last slices of the outputs that have such an axis, from those of the inputs."""
    outputs = [(at, name) for at, name in enumerate(call.binding.outputs) if name in axes]

    def reference(*inputs: Any) -> Any:
        found = as_tuple(op.reference(*inputs))
        return [found[at] for at, _ in outputs]

    for first in (True, False):

        def end(name: str, tensor: Any, first: bool = first) -> Any:
            return tensor.narrow(axes[name], 0 if first else -_END, _END) if name in axes else tensor

        names = call.binding.inputs
        expected = accuracy.expect(reference, copies(list(map(end, names, before))), call.mutated)
        expected.check(
            [end(name, as_tuple(result)[at]) for at, name in outputs], list(map(end, names, after))
        )


def separable(subject: Subject) -> Iterator[str]:
    """The sizes along which a slice of the outputs follows from the same slice of the inputs.

    The reference shows which they are, on a small case. Only along those can a huge call be checked.
    """
    # At any sizes, but with the params that the kernel takes: an axis that is scanned is not separable.
    params = {name: value for name, value in subject.call().params.items() if name not in subject.sizes.names}
    small = replace(subject, key=None).call("sevens")
    small = replace(small, values={**small.values, **params})
    # Offsets that have to add up to a size would not fit a slice of it.
    bound = {name for tensor in small.spec.inputs for rule in tensor.requires for name in rule.names}
    for name in (name for name in subject.sizes.names if name not in bound):
        options = (small.resized(**{name: size}) for size in (3 * _END, 4 * _END, 8 * _END))
        if (call := next((option for option in options if option.admitted), None)) is None:
            continue
        if (key := (subject.op_type, str(call), name)) not in _separable:
            _separable[key] = _is_separable(subject.op(call), call, axes_of(call, name))
        if _separable[key]:
            yield name


def _is_separable(op: Op, call: Call, axes: dict[str, int]) -> bool:
    written = {*call.binding.outputs, *call.binding.mutated}
    if not written & axes.keys() or not axes.keys() >= set(call.binding.mutated):
        return False
    before = call.inputs("cpu")
    for at in spoilable(call):  # A result that goes by the largest value would else be nearly the same.
        tensor, axis = before[at], axes.get(call.spec.inputs[at].name)
        if tensor is not None and axis is not None and tensor.itemsize > 1:
            tensor.narrow(axis, _END, _END).mul_(4)
    after = copies(before)
    try:
        check_ends(op, call, axes, before, op.reference(*after), after)
    except (AssertionError, RuntimeError, ValueError, IndexError):
        return False
    return True


def _footprint(call: Call) -> int:
    """The bytes of its tensors, and of a copy of each one that is written. It may move far fewer."""
    binding = call.binding
    metas = [*binding.inputs.values(), *binding.outputs.values(), *map(binding.inputs.get, binding.mutated)]
    return sum(math.prod(meta.shape) * meta.dtype.itemsize for meta in metas if meta is not None)


def huge_calls(subject: Subject, limit: int) -> Iterator[tuple[str, Call]]:
    """For each separable size, the call that fits and takes the most tensors past ``limit`` elements."""
    call = subject.call()
    for name in separable(subject):
        slices = sorted(math.prod(call.shapes[tensor]) // call.size(name) for tensor in axes_of(call, name))
        for elements in slices:
            huge = call.resized(**{name: (limit // elements // 256 + 2) * 256})
            if huge.admitted and _footprint(huge) <= _HUGE_BYTES:
                yield name, huge
                break


def past_int32(subject: Subject, limit: int = 2**31) -> None:
    calls = list(huge_calls(subject, limit))
    require(
        calls, f"no call of {subject.op_type.__name__} passes {limit} elements within {_HUGE_BYTES} bytes"
    )
    accepted = [(name, call) for name, call in calls if subject.accepts(call)]
    done: set[str] = set()
    for name, call in accepted or calls[:1]:
        past = {tensor for tensor, shape in call.shapes.items() if math.prod(shape) > limit}
        if not past <= done:
            done |= past
            # Workers share the GPU, and it has room for one of these.
            with about(call), FileLock(Path(tempfile.gettempdir(), f"tileops-huge-{os.getuid()}.lock")):
                try:
                    _run_huge(subject, call, name, bool(accepted))
                finally:
                    torch.cuda.empty_cache()


def _run_huge(subject: Subject, call: Call, name: str, accepted: bool) -> None:
    op, inputs = subject.op(call), call.inputs(subject.device)
    before = [t.clone() if t is not None and at in call.mutated else t for at, t in enumerate(inputs)]
    with subject.preferring(), dispatch.eager(), Watch() as watch:
        result = op(*inputs)
    served = op.last_call.kernels
    require(not accepted or subject.key in (None, *served), f"{served} served, and not {subject.key}")
    require(not (hit := list(watch.overruns())), f"wrote outside the tensors {hit}")
    check_ends(op, call, axes_of(subject.call(), name), before, result, inputs)
