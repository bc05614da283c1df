"""The contract on ``.backward()``: gradients match torch's autograd through the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tileops.core import Op, accuracy, gradient
from tileops.core.tensors import as_tuple
from tileops.testing.calls import Call
from tileops.testing.subject import Subject, about, require, same_bits

_MOST_VARIANTS = 64


def _gradient_names(op: Op, call: Call) -> set[str]:
    """The gradients that the backward pass takes and gives. A method has them for every float tensor."""
    assert op.spec.backward is not None
    if op.spec.backward.op is not None:
        spec = gradient._backward_class(type(op)).spec
        return {tensor.name for tensor in (*spec.inputs, *spec.outputs)}
    tensors = {**call.binding.inputs, **call.binding.outputs}
    dtypes = {name: meta.dtype for name, meta in tensors.items() if meta is not None}
    floats = {name for name, dtype in dtypes.items() if dtype.is_floating_point or dtype.is_complex}
    return set() if floats.isdisjoint(call.binding.outputs) else {f"grad_{name}" for name in floats}


def differentiable(op: Op, call: Call) -> list[int]:
    """The positions of the inputs that are passed and have a gradient."""
    if op.spec.backward is None:
        return []
    given = _gradient_names(op, call)
    inputs = call.binding.inputs.items()
    return [at for at, (name, meta) in enumerate(inputs) if meta is not None and f"grad_{name}" in given]


def _small_call(subject: Subject, turn: int = 0) -> Call:
    """The first variant from ``turn`` on that has a gradient, which one of integers has not."""
    calls = (subject.call("small", turn + later) for later in range(len(subject.sizes.variants)))
    return next((c for c in calls if differentiable(subject.op(c), c)), None) or subject.call("small", turn)


def gradients_of_a_variant(subject: Subject, turn: int) -> None:
    call = _small_call(subject, turn)
    op = subject.op(call)
    _check(subject, call, op, differentiable(op, call))


def gradients_of_every_variant(subject: Subject) -> None:
    for turn in range(min(len(subject.sizes.variants), _MOST_VARIANTS)):
        gradients_of_a_variant(subject, turn)


def gradients_partial_and_summed(subject: Subject) -> None:
    """One input at a time asks for its gradient; then all do, of a sum, whose gradient has strides of 0."""
    call = _small_call(subject)
    op = subject.op(call)
    wanted = differentiable(op, call)
    for at in wanted:
        _check(subject, call, op, [at])
    _check(subject, call, op, wanted, summed=True)


def gradients_compiled(subject: Subject) -> None:
    call = _small_call(subject)
    op = subject.op(call)
    torch.compiler.reset()
    _check(subject, call, torch.compile(op, fullgraph=True, backend="aot_eager"), differentiable(op, call))


def _check(
    subject: Subject, call: Call, function: Callable[..., Any], wanted: Sequence[int], summed: bool = False
) -> None:
    op, inputs = subject.op(call), call.inputs(subject.device)
    require(wanted, f"no input of {call} has a gradient")
    taken = _gradient_names(op, call)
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
