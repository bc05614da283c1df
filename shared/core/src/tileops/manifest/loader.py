"""Spec files to ``OpSpec``s."""

from __future__ import annotations

import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from .document import NOTHING, Node, parse_documents, read_text
from .errors import SpecError
from .expr import parse_expr
from .limits import LoadLimitError, load_steps_left, loading
from .model import Backward, OpSpec, Stage
from .rows import parse_workloads
from .signature import Signature

FORMAT = 1
_COMPILE_TO_EVALUATE = 64


def load_specs(path: str | PathLike[str]) -> dict[str, OpSpec]:
    """Read a spec file, or every ``*.yaml`` and ``*.yml`` file of a folder. Raises ``SpecError``."""
    path = Path(path)
    files = [path]
    if path.is_dir():
        files = sorted(f for f in path.iterdir() if f.suffix in (".yaml", ".yml") and f.name[0] != ".")
    return _specs([root for file in files for root in parse_documents(read_text(file), str(file))], str(path))


def parse_specs(text: str, source: str = "<string>") -> dict[str, OpSpec]:
    """Read specs from text; messages name ``source`` as the file. Raises ``SpecError``."""
    return _specs(parse_documents(text, source), source)


@loading()
def _specs(documents: Iterable[Node], source: str) -> dict[str, OpSpec]:
    specs: dict[str, OpSpec] = {}
    for document in documents:
        entries = dict(document.entries())
        version = entries.pop("format", None)
        if version is not None and version.as_int() != FORMAT:
            raise version.expected(f"{FORMAT}, the spec format that this version of tileops-core reads")
        for name, node in entries.items():
            if name.startswith("_"):  # a place for anchors
                continue
            if name in specs:
                raise node.error(f"duplicate op '{name}', first given at {specs[name].where}")
            try:
                specs[name] = _spec(name, node)
            except LoadLimitError as error:
                raise node.error(str(error)) from None
    if not specs:
        raise SpecError(f"{source}:1: there is no op spec here")
    return specs


def _spec(name: str, node: Node) -> OpSpec:
    if not re.fullmatch(r"[A-Z][A-Za-z0-9]*", name):
        raise node.error(f"a top-level key is the class name of an op, such as GemmFwdOp; got {name!r}")
    fields = node.fields(
        ["family", "status", "signature"], ["ref_api", "workloads", "roofline", "composition", "backward"]
    )
    steps_before = load_steps_left()
    signature = Signature(fields["signature"])
    roofline = fields["roofline"].fields(["flops"], ["bytes"]) if "roofline" in fields else {}
    amounts = {key: parse_expr(entry, signature.scope) for key, entry in roofline.items()}
    ref_api = fields.get("ref_api", NOTHING)
    spec = OpSpec(
        name=name,
        family=_name(fields["family"]),
        status=fields["status"].word(("spec-only", "implemented")),
        ref_api=None if ref_api.is_null else _name(ref_api, dotted=True),
        forall=tuple(signature.forall.values()),
        params=signature.params,
        inputs=signature.inputs,
        outputs=signature.outputs,
        shape_rules=signature.shape_rules,
        dtype_combos=signature.dtype_combos,
        workload_rules=signature.workload_rules,
        flops=amounts.get("flops"),
        bytes=amounts.get("bytes"),
        composition=_composition(fields.get("composition", NOTHING)),
        backward=_backward(fields["backward"], signature) if "backward" in fields else None,
        workloads=(),
        where=node.where,
        splits=signature.splits,
        lets=tuple(signature.lets.items()),
    )
    # Each row evaluates the op's expressions, which is far less work than it was to compile them.
    row_steps = int(steps_before - load_steps_left()) // _COMPILE_TO_EVALUATE
    # A workload points back at its spec, so the rows come last.
    workloads = parse_workloads(fields.get("workloads", NOTHING), spec, signature, row_steps)
    object.__setattr__(spec, "workloads", workloads)
    return spec


def _name(node: Node, *, dotted: bool = False) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.]*" if dotted else r"[A-Za-z_][A-Za-z0-9_]*", node.text()):
        raise node.expected("a dotted Python name, such as torch.matmul" if dotted else "a Python name")
    return node.text()


def _composition(node: Node) -> tuple[Stage, ...]:
    stages: dict[str, Stage] = {}
    for entry in node.items():
        fields = entry.fields(["name", "op"])
        stage = Stage(fields["name"].text(), _name(fields["op"]))
        if stages.setdefault(stage.name, stage) is not stage:
            raise entry.error(f"two stages are named '{stage.name}'")
    return tuple(stages.values())


def _backward(node: Node, signature: Signature) -> Backward:
    fields = node.fields([], ["op", "saves"])
    tensors = [tensor.name for tensor in (*signature.inputs, *signature.outputs)]
    saves = [entry.word(tensors) for entry in fields.get("saves", NOTHING).items()]
    if len(set(saves)) != len(saves):
        raise fields["saves"].error("'saves' names a tensor twice")
    return Backward(_name(fields["op"]) if "op" in fields else None, tuple(saves))
