"""A family's page of the op reference."""

import inspect
import re
from collections.abc import Iterator

from manual.markdown import code, table
from tileops.core.catalog import op_class
from tileops.manifest import family_specs
from tileops.manifest.expr import Expr
from tileops.manifest.functions import dtype_name
from tileops.manifest.model import OpSpec, Shape, TensorSpec
from workspace import Member


def page(family: Member) -> str:
    specs = [spec for spec in family_specs(family.module).values() if spec.status == "implemented"]
    opening = (
        f"Import these from {code(family.module)}. [The family's page](../{family.folder}/README.md) has its "
        "functions and limits, and [specs](../docs/spec.md) the notation."
    )
    parts = [f"# Ops of {family.name}", opening, *(part for spec in specs for part in _op(spec))]
    return "\n\n".join(parts) + "\n"


def _op(spec: OpSpec) -> Iterator[str]:
    yield f"## {spec.name}"
    yield f"```python\n{_signature(spec)}\n```"
    yield _prose(op_class(spec.name).__doc__ or "")
    if spec.params:
        rows = [
            (code(one.name), code(one.type), "" if one.required else code(repr(one.default)))
            for one in spec.params
        ]
        yield table(("Param", "Type", "Default"), rows)
    yield table(
        ("Tensor", "Role", "Dtype", "Shape"),
        (
            (code(one.name), _role(role, one), code(one.dtype), _shape(one.shape))
            for role, tensors in (("input", spec.inputs), ("output", spec.outputs))
            for one in tensors
        ),
    )
    yield "\n".join(f"- {fact}" for fact in _facts(spec))


def _prose(docstring: str) -> str:
    """A docstring as Markdown, with its ``Args:`` as a list."""
    text, _, arguments = inspect.cleandoc(docstring).replace("``", "`").partition("Args:\n")
    return text + re.sub(r"^    (\w[\w, ]*): ", r"- `\1`: ", arguments, flags=re.MULTILINE)


def _signature(spec: OpSpec) -> str:
    """The constructor as `help` shows it, less the types, which the table has; and then a call."""
    params = inspect.signature(op_class(spec.name)).parameters.values()
    constructor = inspect.Signature([one.replace(annotation=inspect.Parameter.empty) for one in params])
    outputs = ", ".join(one.name for one in spec.outputs)
    call = f"op({', '.join(one.name for one in spec.inputs)})"
    return f"op = {spec.name}{constructor}\n{f'{outputs} = {call}' if outputs else call}"


def _role(role: str, tensor: TensorSpec) -> str:
    flags = {"optional": tensor.optional, "written": tensor.mutated, "may be None": tensor.nullable}
    said = [f"{word} if {code(on)}" if isinstance(on, Expr) else word for word, on in flags.items() if on]
    return ", ".join([role, *said])


def _shape(shape: Shape) -> str:
    cases = [f"{code(pattern.text)} if {code(shape.match)} is {code(when)}" for when, pattern in shape.cases]
    last = [f"{'else ' if cases else ''}{code(shape.otherwise.text)}"] if shape.otherwise else []
    return "<br>".join([*cases, *last])


def _facts(spec: OpSpec) -> Iterator[str]:
    for index in spec.forall:
        if index.dtypes:
            yield f"{code(index.name)} is one of {', '.join(map(dtype_name, index.dtypes))}."
    if spec.dtype_combos:
        combos = (", ".join(f"{k}={dtype_name(v)}" for k, v in one.items()) for one in spec.dtype_combos)
        yield f"The dtypes go together as {' or '.join(map(code, combos))}."
    for name, value in spec.lets:
        yield code(f"{name} = {value}")
    for rule in spec.shape_rules:
        yield f"A call must meet {code(rule)}."
    for tensor in spec.inputs:
        for rule in tensor.requires:
            yield f"Each entry of {code(tensor.name)} must meet {code(rule)}, which a call does not check."
    if spec.ref_api:
        yield f"It matches {code(spec.ref_api)}."
    if spec.composition:
        yield f"It is made of {', '.join(code(stage.op) for stage in spec.composition)}."
    else:
        yield f"Its kernels: {', '.join(map(code, op_class(spec.name).kernel_types))}."
    if spec.backward:
        yield (
            f"Its gradients come from {code(spec.backward.op)}." if spec.backward.op else "It has gradients."
        )
