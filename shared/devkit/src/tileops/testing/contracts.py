"""Which contracts each op of a family gets, as a pytest class."""

import importlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pytest
import torch

from tileops.core import Op, catalog
from tileops.core.kernel import Kernel
from tileops.manifest import OpSpec, families, family_specs
from tileops.testing import (
    compiling,
    edges,
    gradients,
    host,
    planning,
    refusals,
    running,
    selection,
    splitting,
    values,
)
from tileops.testing.calls import Sizes
from tileops.testing.distributions import changeable
from tileops.testing.memory import LAYOUTS
from tileops.testing.subject import Subject

_ARCHS = (80, 89, 90, 100, 120)  # what a kernel that names no architecture claims
_EVERYDAY_ARCHS = (80, 90)  # without and with Hopper's instructions
_SCRATCH = 32 * 2**20
_ODD = ("ragged", "sevens", "wide", "past-a-tile", "ones", "one-step")
_ODD_FOR_A_KNOWN_KERNEL = 3


@dataclass(frozen=True)
class Contract:
    """One test: ``check()``, under the pytest id ``test_<kind>[<id>]``."""

    kind: str
    id: str
    check: Callable[[], None]
    marks: tuple[str, ...]

    @property
    def _definition(self) -> str:
        """What a fingerprint takes of it: its arguments, and for a workload the row."""
        given: Any = getattr(self.check, "args", (None,))
        subject, *arguments = given
        return str(subject.sizes.rows[arguments[0]] if self.kind == "workload" else arguments)


def contract_tests(
    family: str,
    *,
    lengths: Collection[str] = (),
    unrepeatable: Collection[str] = (),
    scratch: Mapping[str, int] | None = None,
    axes: Mapping[str, Sequence[str]] | None = None,
    in_full: Collection[str] | None = None,
    at_most: Mapping[str, int] | None = None,
    inert: Mapping[str, str] | None = None,
    spreading: Mapping[str, str] | None = None,
    nightly: Collection[str] = (),
) -> type:
    """Return the contract tests of a family's implemented ops. Assign them to a name that starts with Test.

    Args:
        family: The name of an installed family.
        lengths: The indices that change from call to call. An op that has none of them gets the default,
            which is the leading axis of its first input.
        unrepeatable: The ops, or keys of kernels, whose results may differ in their last bits between runs.
        scratch: By op name, the bytes that a call may allocate beyond its outputs, if not 32 MiB.
        axes: For a ``Shape`` index, names for its axes, which are then sized one by one and may be
            ``lengths``. Equal names are equal sizes. Any other such index is tested as one axis.
        in_full: Where many ops share their kernels, those that get every contract. The others get the ones on
            bad input, selection, memory, workload rows, gradients, magnitudes and params.
        at_most: Sizes that edge cases keep small, such as counts of heads, so that others can be large.
        inert: For each param that cannot change the output, as ``"Op.param"``, the reason.
        spreading: For each op in which a NaN reaches more elements than in its reference, the reason. The
            family then has to test how far it gets.
        nightly: Regular expressions, sought in a test's name, for slow tests that are to wait for that tier.
            They apply only to tests that need no GPU.
    """
    installed = families()
    if family not in installed:
        raise ValueError(f"family must be one of {', '.join(installed)}, got {family!r}")
    specs = family_specs(installed[family])
    module = importlib.import_module(installed[family])
    indices = {index.name for spec in specs.values() for index in spec.forall}
    params = {f"{spec.name}.{param.name}" for spec in specs.values() for param in spec.params}
    implemented = [getattr(module, spec.name) for spec in specs.values() if spec.status == "implemented"]
    keys = {key for op_type in implemented for key in op_type.kernel_types}
    for option, names, known in (
        ("lengths", lengths, indices.union(*(axes or {}).values())),
        ("axes", axes or {}, indices),
        ("at_most", at_most or {}, indices),
        ("in_full", in_full or (), specs.keys()),
        ("unrepeatable", unrepeatable, specs.keys() | keys),
        ("scratch", scratch or {}, specs.keys()),
        ("inert", inert or {}, params),
        ("spreading", spreading or {}, specs.keys()),
    ):
        if unknown := sorted(set(names) - known):
            raise ValueError(f"{option} names {', '.join(unknown)}, which no spec of {family} has")
    subjects = []
    for spec in specs.values():
        if spec.status == "implemented":
            if not spec.workloads:
                raise ValueError(f"{spec.where}: {spec.name} needs a workload row to derive tests from")
            subject = Subject(getattr(module, spec.name), host.facts(), Sizes(spec, lengths, axes, at_most))
            subject = replace(subject, unrepeatable_keys=frozenset(keys.intersection(unrepeatable)))
            subjects.append(
                replace(subject, repeatable=spec.name not in unrepeatable, inert=frozenset(inert or ()))
            )
    brief = set() if in_full is None else specs.keys() - set(in_full)
    contracts = contracts_of(subjects, list(specs.values()), scratch or {}, brief)
    exempt = {(edges.non_finite.__name__, name) for name in spreading or ()}
    kept = (one for one in contracts if (one.kind, one.id.partition("-")[0]) not in exempt)
    return _as_class([_postponed(one, nightly) for one in kept])


def _postponed(contract: Contract, patterns: Collection[str]) -> Contract:
    name = f"test_{contract.kind}[{contract.id}]"
    if "gpu" in contract.marks or not any(re.search(pattern, name) for pattern in patterns):
        return contract
    return replace(contract, marks=(*contract.marks, "nightly"))


def contracts_of(
    subjects: Sequence[Subject],
    specs: Sequence[OpSpec],
    scratch: Mapping[str, int],
    brief: Collection[str] = (),
) -> Iterator[Contract]:
    """Every contract of these ops, which are the implemented ones among ``specs``."""
    yield Contract(
        "compile_contracts_are_registered", "all", partial(compiling.registered, specs), ("smoke",)
    )
    own = {subject.op_type.spec.name: subject.op_type for subject in subjects}
    seen: set[type[Kernel]] = set()
    for subject in subjects:
        op_type = subject.op_type
        allowance = scratch.get(op_type.spec.name, _SCRATCH)
        if compiling.has_boundary(op_type.spec):
            compiling.register_default(subject)
        if op_type.spec.splits:
            yield _contract(subject, splitting.splits, "", "smoke")
        yield from _of_values(subject)
        if op_type.spec.name in brief:
            yield from _in_brief(subject, allowance, _served(op_type, own))
            continue
        yield from _of_the_op(subject, subject.device)
        if host.card() is None and subject.device != "cpu":
            yield from _of_the_op(subject, "cpu")
        if not (op_type.kernel_types or op_type.spec.composition):
            continue  # only a backend serves it
        yield from _of_selection(subject, _served(op_type, own))
        if op_type.spec.composition:
            yield from _of_a_kernel(subject, allowance, known=True)
        for turn, (key, kernel) in enumerate(op_type.kernel_types.items()):
            if subject.facts.arch in _archs([kernel]) or kernel.supported_archs is None:
                yield from _of_a_kernel(replace(subject, key=key, turn=turn), allowance, known=kernel in seen)
        seen.update(op_type.kernel_types.values())
    # A kernel compiles once an architecture, for the op that passes it the most.
    owners = {
        kernel: replace(subject, key=key)
        for subject in sorted(subjects, key=lambda subject: len(subject.op_type.spec.inputs))
        for key, kernel in subject.op_type.kernel_types.items()
    }
    for kernel, owner in owners.items():
        for arch in _archs([kernel]):
            yield _contract(
                owner,
                selection.compiles,
                f"sm{arch}",
                f"nvcc {'full' if arch in _EVERYDAY_ARCHS else 'nightly'}",
                arch,
            )


def _archs(kernels: Collection[type[Kernel]]) -> list[int]:
    return sorted({arch for kernel in kernels for arch in kernel.supported_archs or _ARCHS})


def _served(op_type: type[Op], own: Mapping[str, type[Op]]) -> list[int]:
    """The architectures that an op claims. A composition claims those that all of its stages do."""
    stages = [own.get(stage.op) or catalog.op_class(stage.op) for stage in op_type.spec.composition]
    if not stages:
        return _archs(op_type.kernel_types.values())
    return sorted(set.intersection(*(set(_served(stage, own)) for stage in stages)))


def _contract(subject: Subject, check: Callable[..., None], detail: str, marks: str, *args: Any) -> Contract:
    name = "-".join(filter(None, (subject.op_type.spec.name, subject.key, detail)))
    return Contract(check.__name__, name, partial(check, subject, *args), tuple(marks.split()))


def workload(subject: Subject, at: int) -> None:
    subject.verify(subject.sizes.rows[at])


def _of_values(subject: Subject) -> Iterator[Contract]:
    op_type = subject.op_type
    if op_type.spec.params:
        yield _contract(subject, values.params_change_the_output, "", "smoke")
    if any(name.startswith(f"{op_type.spec.name}.") for name in subject.inert):
        yield _contract(subject, values.inert_params_change_nothing, "", "nightly")
    if op_type.kernel_types or op_type.spec.composition:
        if any(map(changeable, subject.sizes.rows)):
            yield _contract(subject, values.magnitudes_and_params, "", "gpu full")
        if op_type.spec.params:
            yield _contract(subject, values.params_are_honoured, "", "gpu nightly")


def _in_brief(subject: Subject, scratch: int, archs: Collection[int]) -> Iterator[Contract]:
    """What an op adds to kernels that are tested in full under another."""
    yield _contract(replace(subject, device="cpu"), refusals.bad_inputs, "cpu", "smoke")
    yield _contract(subject, selection.sweep, "", "smoke", archs)
    yield _contract(subject, planning.plans, "", "smoke")
    yield _contract(subject, selection.memory, "", "smoke", scratch)
    for at, row in enumerate(subject.op_type.spec.workloads):
        yield _contract(subject, workload, row.id, "gpu full", at)
    if subject.op_type.spec.backward is not None:
        yield _contract(subject, gradients.gradients_partial_and_summed, subject.device, "gpu smoke")


def _of_the_op(subject: Subject, device: str) -> Iterator[Contract]:
    """What holds whichever kernel or target serves."""
    spec, subject = subject.op_type.spec, replace(subject, device=device)
    gpu = "" if device == "cpu" else "gpu"
    yield _contract(subject, refusals.bad_inputs, device, f"{gpu} smoke")
    if compiling.has_boundary(spec):
        for check in (
            compiling.compile_cold,
            compiling.compile_dynamic,
            compiling.compile_equal_blocks,
            compiling.opcheck,
        ):
            yield _contract(subject, check, device, f"{gpu} full")
    if spec.backward is not None:
        yield _contract(subject, gradients.gradients_partial_and_summed, device, f"{gpu} smoke")
        yield _contract(subject, gradients.gradients_compiled, device, f"{gpu} full")
        yield _contract(subject, gradients.gradients_of_every_variant, device, f"{gpu} nightly")
        for turn in range(subject.sizes.covering):
            yield _contract(
                subject, gradients.gradients_of_a_variant, f"{device}-{turn}", f"{gpu} full", turn
            )


def _of_selection(subject: Subject, archs: Collection[int]) -> Iterator[Contract]:
    """What holds of the op's own kernels together."""
    spec = subject.op_type.spec
    yield _contract(subject, selection.sweep, "", "smoke", archs)
    yield _contract(subject, planning.plans, "", "smoke")
    if subject.sizes.lengths:
        yield _contract(subject, selection.new_lengths, "sampled", "full", selection.SOME_LENGTHS)
        yield _contract(subject, selection.new_lengths, "all", "nightly", selection.EVERY_LENGTH)
    if edges.ranked(subject.call("small")):
        yield _contract(subject, edges.ranks, "", "gpu full")
    for at, row in enumerate(spec.workloads):
        yield _contract(subject, workload, row.id, "gpu full", at)


def _of_a_kernel(subject: Subject, scratch: int, *, known: bool) -> Iterator[Contract]:
    """What holds of one kernel. If an earlier op has it too, some sizes are left to the nightly tier."""
    free = replace(subject, key=None)
    call = free.call()
    yield _contract(subject, selection.memory, "", "smoke", scratch)
    if subject.sizes.lengths:
        yield _contract(subject, selection.new_lengths, "some", "full", selection.SOME_LENGTHS)
    for turn, profile in enumerate(_ODD):
        tier = "smoke" if turn == 0 else "nightly" if known and turn >= _ODD_FOR_A_KNOWN_KERNEL else "full"
        yield _contract(subject, edges.odd_sizes, profile, f"gpu {tier}", profile, turn)
    for turn in range(1, min(len(subject.sizes.variants), 16)):
        yield _contract(subject, edges.odd_sizes, f"ragged-{turn}", "gpu nightly", "ragged", turn)
    for layout in LAYOUTS:
        yield _contract(subject, edges.views, layout, "gpu full", layout)
        for at, declared in enumerate(call.spec.inputs if len(call.spec.inputs) > 1 else ()):
            yield _contract(subject, edges.views, f"{layout}-{declared.name}", "gpu nightly", layout, at)
    checks: dict[Callable[..., None], object] = {
        edges.empty: edges.emptied(free, call),
        edges.non_finite: edges.spoilable(call),
        values.magnitudes: subject.key,
        edges.large_grid: edges.past_a_grid(free, free.call("sevens", 1)),
        edges.past_int32: all(any(edges.huge_calls(one, 2**31)) for one in (free, subject)),
        running.side_stream: True,
        running.graph_replay: True,
        running.threads: True,
        running.keeps_no_memory: True,
        running.tuning_writes_once: call.mutated,
    }
    for check, applies in checks.items():
        if applies:
            yield _contract(subject, check, "", "gpu full")


def _as_class(contracts: Sequence[Contract]) -> type:
    cases: dict[str, list[Any]] = {}
    for contract in contracts:
        marks = [getattr(pytest.mark, name) for name in contract.marks]
        cases.setdefault(contract.kind, []).append(pytest.param(contract, id=contract.id, marks=marks))
    return type("TestContracts", (), {f"test_{kind}": _method(some) for kind, some in cases.items()})


def _method(cases: list[Any]) -> Any:
    @pytest.mark.parametrize("contract", cases)
    def test(self: object, contract: Contract) -> None:
        try:
            contract.check()
        finally:
            torch.cuda.empty_cache()  # Workers share the GPU.

    return test
