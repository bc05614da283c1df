"""Reading ``workloads``. Each row is instantiated as it is read, so a faulty one is reported at its line."""

from __future__ import annotations

import re
from typing import Any

import torch

from .binding import instantiate
from .document import NOTHING, Node
from .expr import parse_expr
from .functions import dtype_name
from .limits import axes, charge_load
from .model import OpSpec, Workload
from .signature import ROW_KEYS, Signature, read_dtype
from .sizes import check_numbers, check_tensors


def parse_workloads(node: Node, spec: OpSpec, signature: Signature, row_steps: int) -> tuple[Workload, ...]:
    """``row_steps`` is what a row counts towards the limit on work, apart from its sequences."""
    workloads: dict[str, Workload] = {}
    names = [*signature.forall, *(param.name for param in spec.params)]
    for row in node.items():
        fields = row.fields(optional=[*names, *ROW_KEYS])
        values = _values({name: entry for name, entry in fields.items() if name in names}, signature)
        optional = [tensor.name for tensor in spec.inputs if tensor.optional]
        some = {entry.word(optional) for entry in fields.get("some", NOTHING).items()}
        items = sum(len(value) for value in values.values() if isinstance(value, tuple))
        label = _label(fields.get("label"), values, some)
        for case in fields.get("dtype_cases", NOTHING).items() or [NOTHING]:
            charge_load(row_steps + items)
            dtypes = _values(case.fields(optional=signature.dtype_options()), signature)
            if both := dtypes.keys() & values.keys():
                raise case.error(f"{min(both)} is given both in the row and in its 'dtype_cases'")
            try:
                workload = _workload(spec, label, values | dtypes, some)
            except (TypeError, ValueError) as error:
                raise row.error(f"the workload '{label}' is not a valid call: {error}") from None
            if workloads.setdefault(workload.id, workload) is not workload:
                raise row.error(f"two workloads have the id '{workload.id}'; give each row its own label")
    return tuple(workloads.values())


def _values(fields: dict[str, Node], signature: Signature) -> dict[str, Any]:
    """Read params and indices. An index may be computed from the params and the indices before it."""
    params = {param.name: param for param in signature.params}
    values = {name: params[name].read(node) for name, node in fields.items() if name in params}
    defaults = {name: param.default for name, param in params.items() if not param.required}
    for name, node in fields.items():
        if name in params:
            continue
        index = signature.forall[name]
        if index.kind == "DType":
            values[name] = read_dtype(node, index.dtypes)
        elif (size := node.as_int()) is not None:
            values[name] = size
        elif isinstance(node.value, list) and None not in (sizes := [i.as_int() for i in node.items()]):
            values[name] = tuple(sizes)
        else:
            known = defaults | values
            expr = parse_expr(node, dict.fromkeys(known, "param"))
            try:
                values[name] = expr(known)
            except ValueError as error:
                raise node.error(str(error)) from None
        try:
            check_numbers({name: axes(values[name]) if index.kind == "Shape" else values[name]})
        except ValueError as error:
            raise node.error(str(error)) from None
    return values


def _label(node: Node | None, values: dict[str, Any], some: set[str]) -> str:
    if node is None:
        parts = [
            f"{name}{value}" for name, value in sorted(values.items()) if not isinstance(value, torch.dtype)
        ]
        return re.sub(r"[^\w.-]+", "_", "-".join([*parts, *sorted(some)])) or "default"
    if not re.fullmatch(r"[\w.+=/-]+( [\w.+=/-]+)*", node.text()):
        raise node.expected("made of letters, digits, single spaces and . + = / _ -")
    return node.text()


def _workload(spec: OpSpec, label: str, values: dict[str, Any], some: set[str]) -> Workload:
    params = {param.name: values[param.name] for param in spec.params if param.name in values}
    indices = {index.name: values[index.name] for index in spec.forall if index.name in values}
    dtypes = [dtype_name(value) for value in (indices | params).values() if isinstance(value, torch.dtype)]
    indices |= {index.name: index.dtypes[0] for index in spec.forall if len(index.dtypes) == 1} | indices
    binding = instantiate(spec, params, indices, some)
    check_tensors(binding)
    binding.bytes()
    if spec.flops is not None:
        binding.flops()
    passed = tuple(tensor.name for tensor in spec.inputs if tensor.name in some)
    return Workload("-".join([label, *dtypes]), label, binding.params, indices, passed, spec)
