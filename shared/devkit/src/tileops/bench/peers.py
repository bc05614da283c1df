"""Peers from libraries that may not be installed, and the inputs that peers need."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from types import ModuleType
from typing import Any

import pytest
import torch

from tileops.bench.case import Case
from tileops.core import Op

Function = Callable[..., Any]


@dataclass(frozen=True)
class Specialist:
    """A peer from another library.

    Attributes:
        modules: Where it may be imported from. The first that imports is taken.
        make: Given that module and a case, returns the peer. Plans and repacking belong here, untimed.
    """

    name: str
    modules: tuple[str, ...]
    make: Callable[[ModuleType, Case], Function]


def specialist(name: str, *modules: str) -> Callable[[Callable[[ModuleType, Case], Function]], Specialist]:
    """Return a decorator that turns a function into the ``make`` of a `Specialist`."""
    return lambda make: Specialist(name, modules, make)


def installed(case: Case, specialists: Iterable[Specialist]) -> dict[str, Function]:
    """Return the peers that import, each named with its package and version. With none, skip the test."""
    peers, reasons = {}, {}
    for one in specialists:
        for name in one.modules:
            try:
                module = importlib.import_module(name)
            except ImportError as error:
                reasons[name] = f"{name} ({error})"
            else:
                package = name.partition(".")[0]
                peers[f"{one.name} ({package} {_version(package)})"] = one.make(module, case)
                break
    if not peers:
        pytest.skip(f"no peer can be imported: {', '.join(reasons.values())}")
    return peers


def _version(package: str) -> str:
    if stated := getattr(importlib.import_module(package), "__version__", None):
        return str(stated)
    distributions = metadata.packages_distributions().get(package)
    return metadata.version(distributions[0]) if distributions else "of unknown version"


def per_inputs(prepare: Function) -> Function:
    """Return ``prepare``, run once for each set of inputs, so that a peer's own copies rotate past L2 too.

    A set is known by the address of the first tensor. ``prepare`` must return no view of its arguments.
    """
    kept: dict[int, Any] = {}

    def prepared(first: torch.Tensor, *rest: torch.Tensor) -> Any:
        if first.data_ptr() not in kept:
            kept[first.data_ptr()] = prepare(first, *rest)
        return kept[first.data_ptr()]

    return prepared


def backward_of(case: Case, forward: Function) -> Function:
    """Return a peer of a backward op that takes the first output's gradient, and then ``forward``'s inputs.

    The op must have an output for each float input. Only autograd's backward pass is timed. It runs on the
    stream of the forward pass, so that one runs once for each stream and set of inputs.
    """
    graphs: dict[tuple[int, int], tuple[torch.Tensor, list[torch.Tensor]]] = {}

    def peer(grad: torch.Tensor, *inputs: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        key = grad.data_ptr(), torch.cuda.current_stream().cuda_stream if grad.is_cuda else 0
        if key not in graphs:
            copies = [
                t if t is None or not t.is_floating_point() else t.clone().requires_grad_() for t in inputs
            ]
            with torch.enable_grad():
                graphs[key] = forward(*copies)[0], [t for t in copies if t is not None and t.requires_grad]
        output, leaves = graphs[key]
        found = iter(torch.autograd.grad(output, leaves, grad, retain_graph=True))
        return tuple(None if meta is None else next(found) for meta in case.binding.outputs.values())

    return peer


def training_memory(case: Case, forward: Function) -> int:
    """Return the peak bytes of ``forward`` and its backward pass, beyond the inputs of a backward op's case.

    It is that of a second step, since a peer's autotuner takes memory in the first.
    """
    grad, *inputs = case.inputs()
    leaves = [t.requires_grad_() for t in inputs if t is not None and t.is_floating_point()]
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(forward(*inputs)[0], leaves, grad)
    return torch.cuda.max_memory_allocated() - before


class Filled(Case):
    """A case with other contents than the spec's in some inputs.

    Args:
        contents: Returns those by name, as anything that `torch.as_tensor` takes and that broadcasts to the
            input. Torch's CPU generator is seeded for it, so it draws the same each time.
    """

    def __init__(
        self,
        op_type: type[Op],
        values: Mapping[str, Any],
        contents: Callable[[], Mapping[str, Any]],
        **options: Any,
    ) -> None:
        super().__init__(op_type, values, **options)
        self._contents = contents

    def inputs(self, device: torch.device | str = "cuda") -> list[torch.Tensor | None]:
        inputs = super().inputs(device)
        if torch.device(device).type != "meta":
            given = {name: t for name, t in zip(self.binding.inputs, inputs, strict=True) if t is not None}
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                for name, contents in self._contents().items():
                    given[name].copy_(torch.as_tensor(contents))
        return inputs
