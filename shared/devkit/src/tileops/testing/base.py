"""`TestBase`: the cases that an op's author picks, to reach the branches of its kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import pytest
import torch

from tileops.core import Op, accuracy
from tileops.core.tensors import Inputs
from tileops.manifest import check_params
from tileops.testing import host
from tileops.testing.calls import Call, Sizes
from tileops.testing.subject import Subject, about, copies, require

_CPU_FLOPS, _CPU_ELEMENTS = 2**28, 2**20  # the largest case that the reference is given on the CPU


@dataclass(frozen=True)
class _Case:
    call: Call
    subject: Subject

    @property
    def _definition(self) -> str:
        """What a fingerprint takes of the case."""
        return f"{self.call} {self.subject.key}"


class TestBase:
    """Subclass this with ``op`` and ``PARAMS``, and each case is tested against `ref_program`.

    Attributes:
        op: The op class.
        PARAMS: The cases. Each is a dict of the spec's indices and params, with ``some`` for the optional
            inputs to pass and ``kernel`` for the key of the kernel that has to serve. Wrap one in
            ``pytest.param`` to give it a tier or an id.
    """

    __test__ = False
    op: ClassVar[type[Op]]
    PARAMS: ClassVar[Sequence[Any]]

    def ref_program(self, *inputs: Any, **params: Any) -> Any:
        """Compute the outputs with torch, in the dtype of the inputs. The default is the family's reference.

        Override it with an independent oracle, and the family's reference is tested against that too.
        """
        return self.op(**params).reference(*inputs)

    def make_inputs(self, inputs: Inputs) -> Inputs:
        """Return the inputs of a case, given random ones. Override it to test particular values."""
        return inputs

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.__test__ = hasattr(cls, "PARAMS")
        if not cls.__test__:
            return  # a base class of several tests
        if not (hasattr(cls, "op") and cls.PARAMS):
            raise TypeError(f"{cls.__name__} must set `op`, and at least one case in PARAMS")
        cases = [_parse(cls, entry) for entry in cls.PARAMS]
        calls = [case.values[0].call for case in cases]
        has_oracle = cls.ref_program is not TestBase.ref_program
        tests = {
            "test_matches_ref_program": (_matches_ref_program, [_on_gpu(case) for case in cases]),
            "test_kernel_accepts": (_kernel_accepts, [c for c in cases if c.values[0].subject.key]),
            "test_reference_matches_ref_program": (
                _reference_matches,
                [
                    case
                    for case, call in zip(cases, calls, strict=True)
                    if has_oracle and call.flops <= _CPU_FLOPS and call.elements <= _CPU_ELEMENTS
                ],
            ),
        }
        for name, (check, some) in tests.items():
            setattr(cls, name, _method(check, some) if some else None)


def _parse(cls: type[TestBase], entry: Any) -> Any:
    wrapped: Any = pytest.param(entry) if isinstance(entry, Mapping) else entry
    values, spec = dict(wrapped.values[0]), cls.op.spec
    key, some = values.pop("kernel", None), frozenset(values.pop("some", ()))
    with about(f"{cls.__name__}.PARAMS: {wrapped.values[0]}"):
        if key is not None and not spec.composition and key not in cls.op.kernel_types:
            raise ValueError(f"kernel must be one of {', '.join(cls.op.kernel_types)}, got {key!r}")
        indices = {index.name: values.pop(index.name) for index in spec.forall if index.name in values}
        call = Call(spec, {**indices, **check_params(spec, values)}, some)
        call.binding  # noqa: B018  (raises if the spec refuses the case)
    stated = [f"{name}={value}" for name, value in (indices | values).items()]
    name = wrapped.id or "-".join(filter(None, [key, *stated, *sorted(some)])).replace("torch.", "")
    subject = Subject(cls.op, host.facts(), Sizes(spec), key)
    return pytest.param(_Case(call, subject), id=name, marks=wrapped.marks)


def _on_gpu(case: Any) -> Any:
    return pytest.param(*case.values, id=case.id, marks=[*case.marks, pytest.mark.gpu])


def _method(check: Callable[[TestBase, _Case], None], cases: list[Any]) -> Any:
    @pytest.mark.parametrize("case", cases)
    def test(self: TestBase, case: _Case) -> None:
        try:
            check(self, case)
        finally:
            torch.cuda.empty_cache()  # workers share the GPU

    return test


def _matches_ref_program(test: TestBase, case: _Case) -> None:
    call, subject = case.call, case.subject
    inputs = test.make_inputs(call.inputs(subject.device))
    subject.verify(call, inputs, reference=partial(test.ref_program, **call.params))


def _kernel_accepts(test: TestBase, case: _Case) -> None:
    require(case.subject.accepts(case.call), f"{case.subject.key} does not accept {case.call}")


def _reference_matches(test: TestBase, case: _Case) -> None:
    call = case.call
    inputs = test.make_inputs(call.inputs("cpu"))
    given = copies(inputs)
    result = case.subject.op(call)(*given)
    accuracy.expect(partial(test.ref_program, **call.params), inputs, call.mutated).check(result, given)
