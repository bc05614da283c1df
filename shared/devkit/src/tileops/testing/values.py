"""The contracts on values: each op is right on small and large inputs, and each param changes its output."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tileops.core import Program, accuracy, building_for, dispatch
from tileops.core.program import dry_launches
from tileops.manifest import Param
from tileops.testing.calls import Call
from tileops.testing.distributions import DISTRIBUTIONS, NON_FINITE, Draw, Sampler, changeable
from tileops.testing.subject import Subject, about, copies, require

# Each is exact in every float dtype, so it is the same number to a kernel that rounds it.
_FLOATS = (0.5, 0.25, 2.0, 0.0)
_INTEGERS = (1, 0, 2, 3, 4, 5, 6, 7, 8)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MOST_ELEMENTS = 2**22  # in a call's largest tensor
_LENGTHS = (257, 264, 64, 16, 1)  # to which a workload row is cut, in order of preference
_MOST_VARIANTS = 12  # in which a param is tried
_MOST_CALLS_IF_INERT = 4  # The whole search takes minutes, and is left to `inert_params_change_nothing`.


@dataclass(frozen=True)
class Witness:
    """Two calls that differ in one param, and inputs on which the checker tells their results apart."""

    calls: tuple[Call, Call]
    draw: Draw


def magnitudes(subject: Subject) -> None:
    """The subject's kernel is right on each distribution that it can bear."""
    sampler = _sampler(subject, subject.call(), subject.device)
    _verify_all(subject, _of_each_distribution(sampler))


def magnitudes_and_params(subject: Subject) -> None:
    """The op is right on each distribution in a workload's variant, and with another value of each param.

    A value that would compile a program which no workload row has is left to `params_are_honoured`.
    """
    compiled = set().union(*(_programs(subject, row) for row in subject.sizes.rows))
    reusing = (call for call in _short_workloads(subject) if _programs(subject, call) <= compiled)
    call = next(reusing, None) or subject.call()
    compiled |= _programs(subject, call)
    sampler = _sampler(subject, call, subject.device)
    cases = _of_each_distribution(sampler)
    for param in call.spec.params:
        others = [c for c in _on_the_same_inputs(subject, call, param) if _programs(subject, c) <= compiled]
        if found := _witness_among(subject, sampler, others):
            cases += [(one, found.draw) for one in found.calls]
    _verify_all(subject, cases)


def params_change_the_output(subject: Subject) -> None:
    """Each param has a `Witness`, or shapes the inputs, or else is named as inert. This takes no GPU."""
    for param in subject.op_type.spec.params:
        name = _full_name(subject, param)
        matters = _shapes_the_inputs(subject, param) or witness(subject, param) is not None
        require(
            not (matters and name in subject.inert), f"{name} is named as inert, but it changes the output"
        )
        require(
            matters or name in subject.inert,
            f"found no value of {name} that changes the output; add a workload row in which it does, "
            "or give `contract_tests` the reason in `inert`",
        )


def inert_params_change_nothing(subject: Subject) -> None:
    """No call at all is a `Witness` of a param that is named as inert."""
    for param in subject.op_type.spec.params:
        if (name := _full_name(subject, param)) in subject.inert:
            found = witness(replace(subject, inert=frozenset()), param)
            require(found is None, f"{name} is named as inert, but it changes the output")


def params_are_honoured(subject: Subject) -> None:
    """The op is right on both calls of each witness, which it cannot be if it ignores that param."""
    found = filter(None, (witness(subject, param) for param in subject.op_type.spec.params))
    cases = [(call, one.draw) for one in found for call in one.calls]
    # If all params shape the inputs, the op is at least held to one value of each.
    call = subject.call("small")
    _verify_all(subject, cases or [(call, _sampler(subject, call, "cpu").ordinary)])


def witness(subject: Subject, param: Param) -> Witness | None:
    """Search on the CPU for two values of ``param`` that give other results on the same inputs."""
    most = _MOST_CALLS_IF_INERT if _full_name(subject, param) in subject.inert else None
    for call in itertools.islice(_calls_in_turn(subject, param), most):
        others = _on_the_same_inputs(subject, call, param)
        if found := _witness_among(subject, _sampler(subject, call, "cpu"), others):
            return found
    return None


def _full_name(subject: Subject, param: Param) -> str:
    return f"{subject.op_type.spec.name}.{param.name}"


def _sampler(subject: Subject, call: Call, device: str) -> Sampler:
    return Sampler(subject.op(call), call, device)


def _of_each_distribution(sampler: Sampler) -> list[tuple[Call, Draw]]:
    with about(sampler.call):
        draws = list(filter(None, map(sampler.draw, DISTRIBUTIONS)))
        require(draws or not changeable(sampler.call), "the reference bears no inputs but ordinary ones")
    return [(sampler.call, draw) for draw in (sampler.ordinary, *draws)]


def _verify_all(subject: Subject, cases: Iterable[tuple[Call, Draw]]) -> None:
    """Report every case that fails, and those that pass: the pattern says more than the first failure."""
    faults = []
    passed = []
    for name, (call, draw) in {f"{draw} of {call}": (call, draw) for call, draw in cases}.items():
        try:
            with about(draw):
                subject.verify(call, [t if t is None else t.to(subject.device) for t in draw.inputs])
        except AssertionError as error:
            faults.append(f"wrong on {name}: {error}")
        else:
            passed.append(f"right on {name}")
    require(not faults, "\n\n".join([*faults, "\n".join(passed)]))


def _programs(subject: Subject, call: Call) -> set[Program]:
    """The programs that the call launches. Nothing compiles."""
    with about(call), building_for(subject.facts, compile=False), dispatch.eager(), dry_launches() as log:
        subject.op(call)(*call.inputs("meta"))
    return {program for program, _ in log}


def _variant_of(subject: Subject, row: Call) -> dict[str, Any]:
    """A workload row's params, dtypes and optional inputs, without its sizes."""
    chosen = {
        name: value
        for name, value in row.values.items()
        if isinstance(value, torch.dtype) or (name in row.params and name not in subject.sizes.names)
    }
    return chosen | {tensor.name: tensor.name in row.shapes for tensor in row.spec.inputs if tensor.optional}


def _short_workloads(subject: Subject) -> Iterator[Call]:
    """The workload rows that have inputs to change, at sizes that are quick to check."""
    sizes = subject.sizes
    for row in filter(changeable, sizes.rows):
        narrow = sizes.find(_variant_of(subject, row), "ragged")
        widths = {name: row.size(name) for name in sizes.widths if name not in sizes.at_most}
        shortened = (
            row.resized(
                **{name: min(row.size(name), sizes.at_most.get(name, length)) for name in sizes.lengths}
            )
            for length in _LENGTHS
        )
        for call in (*([narrow, narrow.resized(**widths)] if narrow else ()), *shortened):
            if call.admitted and call.elements <= _MOST_ELEMENTS:
                yield call


def _calls_in_turn(subject: Subject, param: Param) -> Iterator[Call]:
    """Small calls in which to try ``param``, starting with the first workload's variant."""
    sizes = subject.sizes
    yield sizes.find(_variant_of(subject, sizes.rows[0]), "small") or subject.call("small")
    variants = list(itertools.islice(_variants_for(subject, param), _MOST_VARIANTS))
    # Equal sizes let a layout flag change while the shapes stay. Wide rows hold several groups.
    for profile in ("small", "one-step" if _is_in_an_input(subject, param) else "ragged"):
        yield from filter(None, (sizes.find(variant, profile) for variant in variants))


def _variants_for(subject: Subject, param: Param) -> Iterator[Mapping[str, Any]]:
    """The workloads' variants, then the others: in the first row's dtypes, unless ``param`` is a dtype."""
    rows = [_variant_of(subject, row) for row in subject.sizes.rows]
    kept = {
        name: value for name, value in rows[0].items() if name == param.name or isinstance(value, torch.dtype)
    }
    others = [{**variant, **({} if "dtype" in param.kinds else kept)} for variant in subject.sizes.variants]
    # A number may stand in place of an optional input, and have no value in any workload.
    settings = [{}, *({param.name: value} for value in _other_values(subject, param, None))]
    for variant in {frozenset(variant.items()): variant for variant in rows + others}.values():
        options = (variant | setting for setting in settings)
        yield from itertools.islice((option for option in options if _is_admitted(subject, option)), 1)


def _is_admitted(subject: Subject, variant: Mapping[str, Any]) -> bool:
    """Whether the spec admits the variant as it stands, without asking for an input that it leaves out."""
    return any(
        call.admitted
        and all(call.binding.inputs.get(name) is None for name, on in variant.items() if on is False)
        for call in (row.varied(variant) for row in subject.sizes.rows)
    )


def _other_values(subject: Subject, param: Param, value: Any) -> list[Any]:
    """Values to try in place of ``value``. A near one comes first, so that the inputs must resolve it."""
    options: list[Any] = [2 * value] if type(value) is float else []
    options += [row.params[param.name] for row in subject.sizes.rows]
    options += param.choices
    for kind, some in (("float", _FLOATS), ("int", _INTEGERS), ("bool", (False, True))):
        options += some if kind in param.kinds else ()
    if "dtype" in param.kinds:
        # An optional dtype is the one to compute in, and a narrow one would spoil the truth.
        options += [torch.float32] if "None" in param.kinds else _DTYPES
    options += [None] if "None" in param.kinds else []
    return [option for option in dict.fromkeys(options) if option != value]


def _with_other_values(subject: Subject, call: Call, param: Param) -> Iterator[Call]:
    for value in _other_values(subject, param, call.params[param.name]):
        if (other := replace(call, values={**call.values, param.name: value})).admitted:
            yield other


def _on_the_same_inputs(subject: Subject, call: Call, param: Param) -> list[Call]:
    others = _with_other_values(subject, call, param)
    return [other for other in others if other.binding.inputs == call.binding.inputs]


def _is_in_an_input(subject: Subject, param: Param) -> bool:
    return any(param.name in tensor.names for tensor in subject.op_type.spec.inputs)


def _shapes_the_inputs(subject: Subject, param: Param) -> bool:
    """Whether another value asks for other shapes or dtypes, so that the spec refuses the same inputs."""
    return _is_in_an_input(subject, param) and any(
        other.binding.inputs != call.binding.inputs
        for call in _calls_in_turn(subject, param)
        for other in _with_other_values(subject, call, param)
    )


def _witness_among(subject: Subject, sampler: Sampler, others: Sequence[Call]) -> Witness | None:
    """Try finite inputs, and then those with a NaN or an infinity, which is all that some params act on."""
    finite = itertools.chain([sampler.ordinary], map(sampler.draw, DISTRIBUTIONS))
    non_finite = (sampler.changed(one, 0) for one in NON_FINITE)
    return _told_apart(subject, sampler, others, filter(None, finite)) or _told_apart(
        subject, sampler, others, filter(None, non_finite)
    )


def _told_apart(
    subject: Subject, sampler: Sampler, others: Sequence[Call], draws: Iterable[Draw]
) -> Witness | None:
    """Find the first of ``others`` whose result fails the sampler's check, on inputs that both bear."""
    call = sampler.call
    checks = ((draw, accuracy.expect(sampler.op.reference, draw.inputs, call.mutated)) for draw in draws)
    for other, same_checks in zip(others, itertools.tee(checks, len(others)), strict=True):
        rival = _sampler(subject, other, sampler.device)
        for draw, expected in same_checks:
            finite = sampler.ordinary if draw.distribution in NON_FINITE else draw
            if _fails(rival, draw, expected) and rival.meets(draw.inputs) and rival.bears(finite):
                return Witness((call, other), draw)
    return None


def _fails(rival: Sampler, draw: Draw, expected: accuracy.Expectation) -> bool:
    given = copies(draw.inputs)
    result = rival.op.reference(*given)
    try:
        expected.check(result, given)
    except accuracy.AccuracyError:
        return True
    return False
