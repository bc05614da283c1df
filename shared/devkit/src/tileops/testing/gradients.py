"""The contract on ``.backward()``: gradients match torch's autograd through the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tileops.core import Op, accuracy, gradient
from tileops.core.tensors import as_tuple
from tileops.manifest import OpSpec
from tileops.testing.calls import Call
from tileops.testing.subject import Subject, about, require, same_bits

_VARIANTS_ON_CPU = 64


def _backward_spec(op: Op) -> OpSpec:
    return gradient._backward_class(type(op)).spec


def differentiable(op: Op, call: Call) -> list[int]:
    """The positions of the inputs that are passed and have a gradient."""
    if op.spec.backward is None:
        return []
    given = {output.name for output in _backward_spec(op).outputs}
    inputs = call.binding.inputs.items()
    return [at for at, (name, meta) in enumerate(inputs) if meta is not None and f"grad_{name}" in given]


def gradients_of_a_variant(subject: Subject, turn: int) -> None:
    call = subject.call("small", turn)
    op = subject.op(call)
    _check(subject, call, op, differentiable(op, call))


def gradients_of_every_variant(subject: Subject) -> None:
    for turn in range(min(len(subject.sizes.variants), _VARIANTS_ON_CPU)):
        gradients_of_a_variant(subject, turn)


def gradients_partial_and_summed(subject: Subject) -> None:
    """One input at a time asks for its gradient; then all do, of a sum, whose gradient has strides of 0."""
    call = subject.call("small")
    op = subject.op(call)
    wanted = differentiable(op, call)
    for at in wanted:
        _check(subject, call, op, [at])
    _check(subject, call, op, wanted, summed=True)


def gradients_compiled(subject: Subject) -> None:
    call = subject.call("small")
    op = subject.op(call)
    torch.compiler.reset()
    _check(subject, call, torch.compile(op, fullgraph=True, backend="aot_eager"), differentiable(op, call))


def _check(
    subject: Subject, call: Call, function: Callable[..., Any], wanted: Sequence[int], summed: bool = False
) -> None:
    op, inputs = subject.op(call), call.inputs(subject.device)
    require(wanted, f"no input of {call} has a gradient")
    taken = {declared.name for declared in _backward_spec(op).inputs}
    outputs = {
        at: meta
        for at, (name, meta) in enumerate(call.binding.outputs.items())
        if meta is not None and f"grad_{name}" in taken
    }
    draw = torch.Generator(subject.device).manual_seed(1)
    incoming = [
        torch.randn(() if summed else meta.shape, generator=draw, dtype=meta.dtype, device=subject.device)
        for meta in outputs.values()
    ]

    def gradients(forward: Callable[..., Any], tensors: Sequence[Any]) -> Any:
        leaves: list[Any] = [
            t if t is None else t.clone().requires_grad_(at in wanted) for at, t in enumerate(tensors)
        ]
        with torch.enable_grad():
            results = as_tuple(forward(*leaves[: len(inputs)]))
        # An output may not depend on the inputs that are asked for.
        pairs = zip((results[at] for at in outputs), leaves[len(inputs) :], strict=True)
        ends, grads = zip(
            *[(end, grad.expand_as(end)) for end, grad in pairs if end.requires_grad], strict=True
        )
        kept = [grad.clone() for grad in grads]
        found = torch.autograd.grad(ends, [leaves[at] for at in wanted], grads)
        require(all(map(torch.equal, grads, kept)), "the incoming gradient was overwritten")
        return found

    with about(f"the gradients of {call} for {[call.spec.inputs[at].name for at in wanted]}"):
        tensors = [*inputs, *incoming]
        if summed and subject.repeatable:
            # The gradient of a normalised sum is 0, so a reference would give only its own rounding.
            dense = [
                grad.expand(meta.shape).contiguous()
                for grad, meta in zip(incoming, outputs.values(), strict=True)
            ]
            same = map(same_bits, gradients(function, tensors), gradients(function, [*inputs, *dense]))
            require(all(same), "a gradient with strides of 0 gave another result than a contiguous one")
        else:
            expected = accuracy.expect(lambda *tensors: gradients(op.reference, tensors), tensors)
            expected.check(gradients(function, tensors))
