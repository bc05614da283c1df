"""The contract on bad input: an error that names the op and the argument, before any kernel is chosen."""

import re
from collections.abc import Iterator

import torch

from tileops.core import dispatch
from tileops.manifest import TensorMeta, bind
from tileops.testing.subject import Subject, about, require


def _damaged(meta: TensorMeta) -> Iterator[TensorMeta]:
    shape, dtype = meta
    for other in (torch.complex64, torch.float64, torch.float16, torch.bfloat16, torch.int32):
        yield TensorMeta(shape, other)
    yield TensorMeta((2, *shape), dtype)
    yield TensorMeta(shape[1:], dtype)
    yield TensorMeta((), dtype)
    for axis in range(len(shape)):
        yield TensorMeta((*shape[:axis], shape[axis] + 1, *shape[axis + 1 :]), dtype)


def bad_inputs(subject: Subject) -> None:
    call = subject.call("small")
    op, inputs, metas = subject.op(call), call.inputs(subject.device), call.binding.inputs

    def refused(at: int, name: str, bad: object, what: str) -> None:
        with about(f"{call} with {name} {what}"), dispatch.recording() as choices:
            try:
                op(*inputs[:at], bad, *inputs[at + 1 :])  # type: ignore[arg-type]
            except (TypeError, ValueError) as error:
                named = re.search(rf"'{name}'|\b{name} (must|is)\b", str(error))
                require(
                    named and op.spec.name in str(error), f"the error does not name op and argument: {error}"
                )
                require(not choices, "a kernel was chosen before the error")
            else:
                raise AssertionError("the op took it")

    passed = [(at, name, meta) for at, (name, meta) in enumerate(metas.items()) if meta is not None]
    for at, name, meta in passed:
        refused(at, name, 1.0, "as a number")
        if len(passed) > 1:
            elsewhere = "meta" if subject.device == "cpu" else "cpu"
            refused(at, name, torch.zeros(meta.shape, dtype=meta.dtype, device=elsewhere), f"on {elsewhere}")
        for bad in _damaged(meta):
            try:
                bind(op.spec, op.params, {**metas, name: bad})
            except (TypeError, ValueError):
                refused(at, name, torch.zeros(bad.shape, dtype=bad.dtype, device=subject.device), f"as {bad}")
