"""Holding a replacement to a module's own ``forward``, on the CPU, in float32, with random weights.

A class's name proves nothing, and neither do its real weights: a norm's may all be 0 or 1.
"""

import copy
import warnings
from collections.abc import Callable, Hashable, Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from tileops.transformers.support import original_class

TOKENS = 7
_TOLERANCE = 1e-3
_RANK = 4
_MOST_ELEMENTS = 2**20
_MODULE_STATE = {*vars(nn.Module()), "forward", "_compiled_call_impl"}


class _LowRank(nn.Module):
    """Stands for a linear layer of any kind, at little cost whatever its sizes."""

    def __init__(self, in_features: int, out_features: int, seed: int) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.down = randn(in_features, _RANK, seed=seed) / in_features**0.5
        self.up = randn(_RANK, out_features, seed=seed)

    def forward(self, input: Tensor) -> Tensor:
        return torch.matmul(input @ self.down, self.up)


def with_weight(stand_in: Any) -> nn.Linear:
    """Return the stand-in for a linear layer as torch's own, for a module that reads its weight."""
    layer = nn.Linear(stand_in.in_features, stand_in.out_features, bias=False, device="meta")
    layer.weight = nn.Parameter(stand_in.up.T @ stand_in.down.T, requires_grad=False)
    return layer


def randn(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def activations(*batch: int, width: int, decades: int = 3) -> Tensor:
    """Return `TOKENS` rows, from so small that an epsilon counts to so large that any clamp does."""
    scales = torch.logspace(-decades, decades, TOKENS, dtype=torch.float32)[:, None]
    return ((randn(*batch, TOKENS, width) + 0.5) * scales).requires_grad_()


def with_gradient(output: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    return output, *torch.autograd.grad(output, x, randn(*output.shape, seed=1).to(output.dtype))


def agree(
    module: nn.Module, replacement: type[nn.Module], trial: Callable[[Any, Any], Any], form: Any
) -> bool:
    """Return whether a trial goes alike with either class, in training and out of it."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),  # The module may have a dropout.
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            for training in (False, True):
                pair = (_stand_in(module, kind, count(2)) for kind in (original_class(module), replacement))
                if not _are_alike(*(trial(one.train(training), form) for one in pair)):
                    return False
        except Exception:  # It takes other inputs, or reads what a stand-in lacks.
            return False
    return True


def likeness(module: nn.Module) -> Hashable:
    """Return what is equal for two modules of which one trial speaks for both."""
    plain = str, float, int, tuple, torch.dtype
    attributes = [
        (name, repr(value) if isinstance(value, plain) else id(value))
        for name, value in vars(module).items()
        if name not in _MODULE_STATE
    ]
    return (
        type(module),
        *attributes,
        *((name, weight.shape) for name, weight in module.named_parameters(recurse=False)),
        *((name, id(buffer)) for name, buffer in module.named_buffers(recurse=False)),
        *((name, likeness(child)) for name, child in module.named_children()),
    )


def scalars(owner: Any) -> Hashable:
    """Return the numbers and strings that a module or a config has, but for a layer's index."""
    values = vars(owner).items() if owner is not None else ()
    return tuple(item for item in values if isinstance(item[1], str | float | int) and item[0] != "layer_idx")


def with_attributes_of(module: nn.Module, kind: type[nn.Module]) -> nn.Module:
    """Return a module of this class with another's attributes, but none of its tensors, children or hooks."""
    bare = object.__new__(kind)
    nn.Module.__init__(bare)
    vars(bare).update({name: value for name, value in vars(module).items() if name not in _MODULE_STATE})
    return bare


def _stand_in(module: Any, kind: type[nn.Module], seeds: Iterator[int]) -> nn.Module:
    """Return a module of this class with the same attributes, no hooks, and random weights."""
    result = with_attributes_of(module, kind)
    if "config" in vars(result):
        vars(result)["config"] = copy.copy(module.config)
    for name, weight in module._parameters.items():
        # A trial on a large parameter makes its own, in sizes that suit it.
        is_small = weight is not None and weight.numel() <= _MOST_ELEMENTS
        result._parameters[name] = nn.Parameter(randn(*weight.shape, seed=next(seeds))) if is_small else None
    for name, buffer in module._buffers.items():
        if buffer is not None:
            buffer = randn(*buffer.shape) if buffer.is_meta else buffer.to("cpu", copy=True)
        result._buffers[name] = buffer
    for name, child in module._modules.items():
        if hasattr(child, "in_features") and hasattr(child, "out_features"):
            result._modules[name] = _LowRank(child.in_features, child.out_features, next(seeds))
        else:
            result._modules[name] = None if child is None else _stand_in(child, original_class(child), seeds)
    return result


def _are_alike(expected: Any, found: Any) -> bool:
    (wanted, structure), (leaves, other) = tree_flatten(expected), tree_flatten(found)
    return structure == other and all(map(_is_close, wanted, leaves))


def _is_close(expected: Any, found: Any) -> bool:
    """Tensors are compared row by row, since the rows differ in size."""
    if not (isinstance(expected, Tensor) and isinstance(found, Tensor)):
        return type(expected) is type(found) and bool(expected == found)
    if (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return False
    if expected.dtype != torch.float32:
        return torch.equal(expected, found)
    return bool(((found - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)).all())
