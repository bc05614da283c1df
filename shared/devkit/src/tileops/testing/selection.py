"""Contracts that need no GPU: ``forward`` runs on meta tensors, so kernels are chosen and none launches."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import pytest

from tileops.core import dispatch
from tileops.core.device import building_for, stated_facts
from tileops.core.program import Program
from tileops.core.tensors import as_tuple
from tileops.testing.calls import Call
from tileops.testing.edges import emptied
from tileops.testing.memory import LAYOUTS, Watch
from tileops.testing.subject import Subject, about, layouts_for, place, require, tensors_of

MAX_BUILDS = 12
EVERY_LENGTH = range(1, 8193)
SOME_LENGTHS = sorted(
    {*range(1, 131), *range(131, 8193, 97), *(2**p + d for p in range(8, 13) for d in (0, 1))}
)
_SWEEP_CALLS = 120


def sweep(subject: Subject, archs: Collection[int]) -> None:
    """Every admitted call has exactly one kernel: selection raises if it has none, or several."""
    calls = [*subject.sizes.rows, *emptied(subject, subject.call()), *subject.sizes.at_random(_SWEEP_CALLS)]
    for call, layout in zip(calls, itertools.cycle(("contiguous", "contiguous", *LAYOUTS))):
        op = subject.op(call)
        inputs = tensors_of(place(call.inputs("meta"), layouts_for(call, layout)))
        has_work = all(0 not in shape for shape in call.shapes.values())
        for arch in archs:
            with about(f"{call}, {layout}, on sm_{arch}"):
                choices = dispatch.explain(op, *inputs, arch=arch)
                require(choices or not has_work or call.spec.composition, "forward asked for no kernel")


def memory(subject: Subject, scratch: int) -> None:
    """A call allocates its outputs and at most ``scratch`` bytes more, and torch computes none of it."""
    rows = filter(subject.accepts, subject.sizes.rows)
    for call in (subject.call(), *rows):
        op, inputs = subject.op(call), call.inputs("meta")
        with about(call):
            with subject.preferring(), building_for(subject.facts, compile=False):
                op(*inputs)
                with dispatch.eager(), Watch() as watch:
                    outputs = as_tuple(op(*inputs))
            require(not watch.arithmetic, f"torch did part of the work: {watch.arithmetic}")
            extra = watch.allocated - sum(output.nbytes for output in outputs if output is not None)
            # Each stage of a composition has its scratch, and hands tensors like the op's to the next.
            stages = len(call.spec.composition)
            allowed = stages * scratch + call.binding.bytes() if stages else scratch
            require(
                extra <= allowed, f"it allocates {extra} bytes beyond its outputs, and may take {allowed}"
            )


def new_lengths(subject: Subject, lengths: Sequence[int]) -> None:
    """At a model's widths, all these lengths together need only a handful of builds."""
    rows = sorted(subject.sizes.rows, key=lambda row: row.elements, reverse=True)
    call = next(filter(subject.accepts, rows), None) or subject.call()
    allowed = MAX_BUILDS * max(1, len(call.spec.composition))
    for name in subject.sizes.lengths:
        with about(f"{call} with {name} from {lengths[0]} to {lengths[-1]}"):
            count = count_builds(subject, (call.resized(**{name: length}) for length in lengths))
            require(count <= allowed, f"that takes {count} builds, and may take {allowed}")


def count_builds(subject: Subject, calls: Iterable[Call]) -> int:
    """How many kernels or programs, whichever are more, these calls would build."""
    programs: set[Program] = set()
    launcher = Program.on

    def spy(program: Program, tensor: Any) -> Any:
        programs.add(program)
        return launcher(program, tensor)

    with (
        pytest.MonkeyPatch.context() as patch,
        subject.preferring(),
        building_for(subject.facts, compile=False),
        dispatch.recording() as choices,
    ):
        patch.setattr(Program, "on", spy)
        op = None
        for call in calls:
            if call.admitted:
                op = op if op is not None and op.params == call.params else subject.op(call)
                op(*call.inputs("meta"))
    return max(len(programs), len({id(choice.kernel) for choice in choices}))


def compiles(subject: Subject, arch: int) -> None:
    """The kernel builds within the architecture's shared memory, for the largest row that it accepts."""
    subject = replace(subject, facts=stated_facts(arch))
    rows = sorted(subject.sizes.rows, key=lambda row: (row.flops, row.elements), reverse=True)
    call = next(filter(subject.accepts, rows), None) or subject.call()
    with about(f"{call} on sm_{arch}"), subject.preferring():
        built = [choice.key for choice in subject.op(call).build(*call.inputs("meta"), arch=arch)]
        require(subject.key in built, f"built {built}, and not {subject.key}")
