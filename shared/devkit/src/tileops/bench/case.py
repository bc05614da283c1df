"""What a benchmark times: the workload rows of a spec, or other sizes."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch

from tileops.core import Op, catalog
from tileops.manifest import OpSpec, instantiate, make_inputs


class Case:
    """One call to time.

    Args:
        op_type: The op class.
        values: The spec's indices and params, as in a workload row.
        some: The optional inputs to pass.
        id: Its name in the results; by default, made of ``values``.
        group: Cases of one op and group are summarised together. The spec's rows are in ``workloads``.

    Attributes:
        arguments: The op's params, to construct it with.
        reference: The family's reference at these params. In the op's dtype, it is torch as a peer.
        binding: The indices, and the shape and dtype of each tensor.
    """

    def __init__(
        self,
        op_type: type[Op],
        values: Mapping[str, Any],
        *,
        some: Collection[str] = (),
        id: str | None = None,
        group: str = "other",
    ) -> None:
        spec = _spec_of(op_type)
        params = {param.name: values[param.name] for param in spec.params if param.name in values}
        indices = {name: value for name, value in values.items() if name not in params}
        stated = [*(f"{name}={value}" for name, value in values.items()), *sorted(some)]
        self.op_type = op_type
        self.binding = instantiate(spec, params, indices, some)
        self.arguments = dict(self.binding.params)
        self.id = id or "-".join(stated).replace("torch.", "").replace(" ", "")
        self.group = group
        self.reference = _bound_reference(op_type(**self.arguments))

    def inputs(self, device: torch.device | str = "cuda") -> list[torch.Tensor | None]:
        """Return new inputs in the spec's order, with the same values each time."""
        return list(make_inputs(self.binding, device).values())

    def compiled(self, function: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """Return ``torch.compile`` of the reference, or of ``function``, for this case's sizes alone."""
        torch.compiler.reset()
        return torch.compile(function or self.reference, fullgraph=True, dynamic=False)

    @property
    def _definition(self) -> str:
        """What a fingerprint takes of the case."""
        return str((self.op_type.__name__, self.id, self.group, self.arguments, dict(self.binding.inputs)))

    def __str__(self) -> str:
        return f"{self.op_type.__name__}-{self.id}"

    def __repr__(self) -> str:
        return f"<Case {self.op_type.__name__} {self.id}>"


def cases(op_type: type[Op]) -> list[Case]:
    """Return a case for each workload row of the op's spec, in each of the row's dtypes."""
    spec = _spec_of(op_type)
    if not spec.workloads:
        raise ValueError(f"{spec.where}: {spec.name} has no workload rows to time")
    return [
        Case(op_type, {**row.params, **row.indices}, some=row.some, id=row.id, group="workloads")
        for row in spec.workloads
    ]


def _spec_of(op_type: type[Op]) -> OpSpec:
    if not (isinstance(op_type, type) and issubclass(op_type, Op) and hasattr(op_type, "spec")):
        raise TypeError(f"op_type must be an op class, got {op_type!r}")
    return op_type.spec


def _bound_reference(op: Op) -> Callable[..., Any]:
    if type(op).reference is not Op.reference:
        return op.reference
    # `op.reference` looks the function up on each call, which would count as the peer's host time.
    return partial(catalog.reference_of(type(op)), **op.params)
