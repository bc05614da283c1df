"""A call on DTensors: for each axis of the mesh, the spec's cut that moves the fewest bytes, or none.

Each rank then calls the op on its own parts. Autograd sees that local call, so a backward op needs no rules.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tileops.core import check
from tileops.core.base import BaseOp
from tileops.core.tensors import Inputs, as_tuple, from_tuple
from tileops.manifest.splits import Cut, cuts_of

_WHOLE = Cut({}, ())


def is_distributed(inputs: Inputs) -> bool:
    # Importing the module takes a second, and nobody has such a tensor without it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(isinstance(tensor, module.DTensor) for tensor in inputs)


def call(op: BaseOp, inputs: Inputs) -> Any:
    """Return the op's outputs as DTensors. All inputs must be DTensors on one mesh."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    given: dict[str, Any] = {n: t for n, t in zip(op._input_names, inputs, strict=True) if t is not None}
    first, mesh = next((name, t.device_mesh) for name, t in given.items() if isinstance(t, DTensor))
    for name, tensor in given.items():
        if not isinstance(tensor, DTensor):
            raise TypeError(f"{op.spec.name}: {name} must be a DTensor, as {first} is, got a plain tensor")
        if tensor.device_mesh != mesh:
            raise ValueError(
                f"{op.spec.name}: {name} must be on {mesh}, as {first} is, got {tensor.device_mesh}"
            )
    binding, _ = check.bind_inputs(op, inputs)
    cuts = _choose(list(cuts_of(binding)), given, mesh.shape)

    def placements(name: str, *, summed: bool) -> list[Any]:
        others = [Partial() if summed and cut.axes else Replicate() for cut in cuts]
        return [
            Shard(cut.axes[name]) if name in cut.axes else other
            for cut, other in zip(cuts, others, strict=True)
        ]

    moved = {}
    for name, tensor in given.items():
        wanted = placements(name, summed=False)
        moved[name] = tensor if list(tensor.placements) == wanted else tensor.redistribute(mesh, wanted)
    # What every part gets whole has the sum of the parts' gradients.
    parts = {
        name: tensor.to_local(grad_placements=placements(name, summed=True)) for name, tensor in moved.items()
    }
    results = as_tuple(op(*map(parts.get, op._input_names)), len(binding.outputs))
    for name in binding.mutated:
        if moved[name] is not given[name]:
            given[name].copy_(moved[name].redistribute(mesh, given[name].placements))
    outputs = []
    for (name, meta), result in zip(binding.outputs.items(), results, strict=True):
        if meta is not None:
            layout: Any = {"shape": torch.Size(meta.shape), "stride": _dense_strides(meta.shape)}
            result = DTensor.from_local(result.contiguous(), mesh, placements(name, summed=True), **layout)
        outputs.append(result)
    return from_tuple(outputs)


def _choose(options: Sequence[Cut], given: Mapping[str, Any], mesh: Sequence[int]) -> list[Cut]:
    chosen: list[Cut] = []
    for axis, ranks in enumerate(mesh):
        fitting = [
            cut
            for cut in options
            if _fits(
                cut, given, [ranks, *(n for n, other in zip(mesh, chosen, strict=False) if other is cut)]
            )
            and all(other is cut or not cut.axes.items() & other.axes.items() for other in chosen)
        ]
        costs = [
            sum(_moved(t, t.placements[axis], cut.axes.get(name)) for name, t in given.items())
            for cut in (_WHOLE, *fitting)
        ]
        chosen.append((_WHOLE, *fitting)[costs.index(min(costs))])
    return chosen


def _fits(cut: Cut, given: Mapping[str, Any], ranks: list[int]) -> bool:
    """Return whether every rank gets a part, with the same share of each tensor."""
    if all(size % math.prod(ranks) == 0 for size in cut.sizes):
        return True
    size, *others = {
        *cut.sizes,
        *(tensor.shape[cut.axes[name]] for name, tensor in given.items() if name in cut.axes),
    }
    return not others and len(ranks) == 1 and -(-size // ranks[0]) * (ranks[0] - 1) < size


def _moved(tensor: Any, placement: Any, axis: int | None) -> float:
    """Return about how many bytes it takes to have a tensor cut along ``axis``, or whole."""
    if placement.is_replicate() or (axis is not None and placement.is_shard(axis)):
        return 0
    return float(
        tensor.numel() * tensor.element_size() * (1 + placement.is_partial()) / (1 + (axis is not None))
    )


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[at + 1 :]) for at in range(len(shape)))
