"""Contracts on the compile boundary: ``torch.compile`` and the generated operator."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from tileops.core import Op, accuracy, memo
from tileops.core.tensors import Inputs
from tileops.manifest import OpSpec, bind
from tileops.testing.gradients import differentiable
from tileops.testing.subject import Subject, copies, require

Example = Callable[[str], tuple[Op, Inputs]]

_BLOCKS = 32
_examples: dict[type[Op], Example] = {}


def register_compile_contract(op_type: type[Op], example: Example) -> None:
    """Choose the call on which the op's cold ``torch.compile(fullgraph=True)`` test runs.

    `contract_tests` registers a small call, derived from the spec, for each op that has none.

    Args:
        op_type: An op with a compile boundary.
        example: Given a device, returns a new op and its inputs.
    """
    if not (isinstance(op_type, type) and issubclass(op_type, Op) and hasattr(op_type, "spec")):
        raise TypeError(f"op_type must be an op class, got {op_type!r}")
    if not callable(example):
        raise TypeError(f"example must be a function of the device, got {example!r}")
    _examples[op_type] = example


def has_boundary(spec: OpSpec) -> bool:
    return bool(spec.inputs) and not spec.composition


def register_default(subject: Subject) -> None:
    def example(device: str) -> tuple[Op, Inputs]:
        call = subject.call("small")
        return subject.op(call), call.inputs(device)

    _examples.setdefault(subject.op_type, example)


def registered(specs: Collection[OpSpec]) -> None:
    """The ops of these specs that have a compile contract are the implemented ones with a boundary."""
    found = {op_type.spec.name for op_type in _examples if op_type.spec in specs}
    wanted = {spec.name for spec in specs if spec.status == "implemented" and has_boundary(spec)}
    require(not wanted - found, f"no compile contract for {sorted(wanted - found)}")
    require(not found - wanted, f"{sorted(found - wanted)}: not implemented, or without a compile boundary")


def _check(function: Callable[..., Any], op: Op, inputs: Inputs) -> None:
    given = copies(inputs)
    result = function(*given)
    _expect(op, inputs).check(result, given)


def _expect(op: Op, inputs: Inputs) -> accuracy.Expectation:
    names = [declared.name for declared in op.spec.inputs]
    mutated = bind(op.spec, op.params, dict(zip(names, inputs, strict=False))).mutated
    return accuracy.expect(op.reference, inputs, [names.index(name) for name in mutated])


class _CountingBackend:
    """aot_eager, which traces as Inductor does and generates no code."""

    def __init__(self) -> None:
        self.graphs = 0
        torch.compiler.reset()

    def __call__(self, graph: Any, example_inputs: Any) -> Any:
        self.graphs += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)


def compile_cold(subject: Subject) -> None:
    """Inductor takes the op whole before any eager call has filled a cache, and again when one has."""
    op, inputs = _examples[subject.op_type](subject.device)
    options: Any = {"fx_graph_cache": False, "compile_threads": 1}
    memo.forget()
    for _ in ("cold", "warm"):
        torch.compiler.reset()
        _check(torch.compile(op, fullgraph=True, options=options), op, inputs)
        op(*copies(inputs))


def compile_dynamic(subject: Subject) -> None:
    """One graph serves every length."""
    call, backend = subject.call("small"), _CountingBackend()
    op = subject.op(call)
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend=backend)
    for extra in (0, 8, 24):
        longer = call.resized(**{name: call.size(name) + extra for name in subject.sizes.lengths})
        if longer.admitted and longer.params == call.params:
            _check(compiled, op, longer.inputs(subject.device))
    require(backend.graphs == 1, f"{call} took {backend.graphs} graphs as its lengths changed")


class _Block(torch.nn.Module):
    def __init__(self, op: Op) -> None:
        super().__init__()
        self.op = op

    def forward(self, *inputs: Any) -> Any:
        return self.op(*inputs)


def compile_equal_blocks(subject: Subject) -> None:
    """The layers of a model, compiled one by one, share a graph."""
    call, backend = subject.call("small"), _CountingBackend()
    inputs = call.inputs(subject.device)
    expected = _expect(subject.op(call), inputs)
    for _ in range(_BLOCKS):
        given = copies(inputs)
        result = torch.compile(_Block(subject.op(call)), fullgraph=True, backend=backend)(*given)
        expected.check(result, given)
        require(backend.graphs == 1, f"an equal block of {call} was compiled again")


def opcheck(subject: Subject) -> None:
    call = subject.call("small")
    op, inputs = subject.op(call), call.inputs(subject.device)
    wanted = differentiable(op, call)
    arguments = [t if t is None else t.requires_grad_(at in wanted) for at, t in enumerate(inputs)]
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # Torch cannot compare 8-bit floats, as its check of the schema would.
    if not any(t is not None and t.is_floating_point() and t.itemsize == 1 for t in inputs):
        checks.append("test_schema")
    torch.library.opcheck(op._operator, (*arguments, op._key), test_utils=checks)
