"""Compiling a training step's kernels side by side, before the first step would compile them one by one.

A hook runs the step on a copy of the model on the meta device, once for each power of two of tokens.
"""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tileops.core import DeviceFacts
from tileops.core.device import facts_of
from tileops.core.program import building_together
from tileops.transformers import hooks
from tileops.transformers.parts.probe import with_attributes_of
from tileops.transformers.support import is_autocast_enabled
from transformers.utils.logging import tqdm

_built: WeakKeyDictionary[nn.Module, set[int]] = WeakKeyDictionary()


class Unpadded(TorchFunctionMode):
    """Answers for a meta tensor, when transformers asks whether all tokens are real, or of one document."""

    def __init__(self, answer: bool) -> None:
        self._answer = answer

    def __torch_function__(self, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        if function is torch.Tensor.__bool__ and given[0].is_meta:
            return self._answer
        return function(*given, **named or {})


def add_hook(model: nn.Module) -> None:
    hooks.add_pre_hook(model, _before_a_step)


def remove_hook(model: nn.Module) -> None:
    hooks.remove(model, _before_a_step)


def _before_a_step(model: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> None:
    if torch.compiler.is_compiling() or not (model.training and torch.is_grad_enabled()):
        return
    first = next(
        (one for one in (*given, *named.values()) if isinstance(one, Tensor) and one.dim() > 1), None
    )
    if first is None or not first.is_cuda:
        return
    size = first.shape[:2].numel().bit_length()
    if size not in _built.get(model, ()):
        for module in model.modules():  # The base model has the hook too, for a wrapper that skips this one.
            _built.setdefault(module, set()).add(size)
        dtype = torch.get_autocast_dtype("cuda") if is_autocast_enabled(first.device) else None
        build_step(model, given, named, facts_of(first.device), dtype)


def build_step(
    model: nn.Module,
    given: tuple[Any, ...],
    named: dict[str, Any],
    facts: DeviceFacts,
    dtype: torch.dtype | None,
) -> None:
    """Compile what a call and its backward pass launch, with floats in ``dtype`` if that is given."""

    def blank(value: Any) -> Any:
        if not isinstance(value, Tensor):  # A cache, for one, is not to see the dry run.
            return value if isinstance(value, str | int | float) else None
        own = dtype if dtype is not None and value.is_floating_point() else value.dtype
        return torch.empty(value.shape, dtype=own, device="meta", requires_grad=value.requires_grad)

    # Without a compiler, it is for the step to say so: it may need fewer kernels than the dry run.
    with suppress(RuntimeError), building_together(facts, _with_progress):
        try:
            copy = _meta_copy(model, blank)
            for is_unpadded in (True, False) if named.get("attention_mask") is not None else (True,):
                # The caller's hooks, such as those of a checkpoint around the model, are not to see it.
                with saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                    with Unpadded(is_unpadded):
                        outputs = copy(*map(blank, given), **{key: blank(one) for key, one in named.items()})
                    first = next(one for one in tree_leaves(outputs) if isinstance(one, Tensor))
                    first.backward(torch.empty_like(first))
        except Exception:  # The model reads a tensor's values. The step itself compiles the rest.
            logging.getLogger(__name__).debug("the dry run of a step has ended early", exc_info=True)


def _meta_copy(module: Any, blank: Any) -> Any:
    """Return the module with blank tensors, and of its hooks only those that a step needs."""
    copy = with_attributes_of(module, type(module))
    copy.training = module.training
    for name, weight in module._parameters.items():
        copy._parameters[name] = None if weight is None else nn.Parameter(blank(weight), weight.requires_grad)
    copy._buffers.update({name: blank(buffer) for name, buffer in module._buffers.items()})
    copy._modules.update(
        {name: None if one is None else _meta_copy(one, blank) for name, one in module._modules.items()}
    )
    hooks.copy(module, copy)
    return copy


def _with_progress(done: Iterator[Any], programs: Collection[Any]) -> Iterable[Any]:
    bar: Iterable[Any] = tqdm(done, "tileops: compiling kernels", len(programs), leave=False, delay=1)
    return bar
