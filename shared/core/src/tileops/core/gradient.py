"""An op's node in the autograd graph, whose backward is the op that the spec names, or the op's method."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.function import _SingleLevelFunction

from tileops.core import catalog, check
from tileops.core.base import BaseOp
from tileops.core.tensors import Inputs, as_tuple, from_tuple
from tileops.manifest import TensorMeta

_defined: dict[tuple[str, str], type[BaseOp]] = {}


def add_op(cls: type[BaseOp]) -> None:
    """Let other ops of the family name ``cls`` as their backward."""
    if "spec" in vars(cls):
        _defined[cls.spec.family, cls.spec.name] = cls


def apply(op: BaseOp, compute: Callable[..., Any], inputs: Inputs) -> Any:
    """Return ``compute(*inputs)``, recorded for autograd as a call of ``op``."""
    spec = op.spec
    written = {}
    if any(declared.mutated for declared in spec.inputs):
        named = dict(zip(op._input_names, inputs, strict=True))
        written = {name: named[name] for name in check.bind_inputs(op, inputs)[0].mutated}
    for name, tensor in written.items():
        owners = () if tensor is None or not torch.is_grad_enabled() else (tensor, tensor._base)
        if any(owner is not None and owner.is_leaf and owner.requires_grad for owner in owners):
            raise ValueError(f"{spec.name}: {name} is written in place, so it must not require grad")
    # Under torch.func this runs once for each transform, which is what a single-level function is for.
    with enable_single_level_autograd_function():
        outputs = _Call.apply(op, compute, torch.is_grad_enabled(), *inputs)
        for name, tensor in written.items():
            # With a backward op, a written input that needs no gradient is a buffer, like a running mean.
            if (
                tensor is not None
                and tensor.is_floating_point()
                and (tensor.requires_grad or not spec.backward)
            ):
                message = f"{spec.name} writes {name} in place, and has no gradient for that"
                _Written.apply(tensor, message, *(other for other in inputs if other is not tensor))
    return from_tuple(outputs)


class _Call(_SingleLevelFunction):
    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    def forward(ctx: Any, op: BaseOp, compute: Callable[..., Any], grad_mode: bool, *inputs: Any) -> Any:
        spec = op.spec
        if torch._C._are_functorch_transforms_active():
            # The transforms around this one have yet to see the call, in the modes that it was made in.
            with torch.set_grad_enabled(grad_mode), torch.autograd.forward_ad._set_fwd_grad_enabled(True):
                result = compute(*inputs)
        else:
            result = compute(*inputs)
        outputs = as_tuple(result, len(spec.outputs))
        ctx.op = op
        ctx.metas = _metas(inputs)
        if spec.backward is not None:
            named_outputs = {declared.name: out for declared, out in zip(spec.outputs, outputs, strict=True)}
            named = dict(zip(op._input_names, inputs, strict=True)) | named_outputs
            ctx.save_for_backward(*(named[name] for name in spec.backward.saves))
        if spec.backward is not None and spec.backward.op is not None:
            taken = _backward_class(type(op))._input_names
            ctx.mark_non_differentiable(
                *(
                    out
                    for name, out in named_outputs.items()
                    if out is not None and f"grad_{name}" not in taken
                )
            )
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        op, needs = ctx.op, ctx.needs_input_grad[3:]
        spec = op.spec
        found: dict[str, Any] = {}
        if spec.backward is not None:
            given = dict(zip(spec.backward.saves, ctx.saved_tensors, strict=True))
            given |= {f"grad_{out.name}": grad for out, grad in zip(spec.outputs, grads, strict=True)}
            if spec.backward.op is None:
                inputs = zip(op._input_names, needs, ctx.metas, strict=True)
                wanted = {name: TensorMeta(*meta) for name, needed, meta in inputs if needed}
                found = {f"grad_{name}": grad for name, grad in op.backward(wanted, **given).items()}
            else:
                backward = _backward_op(op, needs)
                names = [declared.name for declared in backward.spec.outputs]
                results = backward(*(given.get(name) for name in backward._input_names))
                found = dict(zip(names, as_tuple(results, len(names)), strict=True))
        gradients = []
        for name, needed, meta in zip(op._input_names, needs, ctx.metas, strict=True):
            if needed and f"grad_{name}" not in found:
                why = (
                    "its spec has no `backward`"
                    if spec.backward is None
                    else f"{spec.backward.op or 'its backward'} gives none"
                )
                found[f"grad_{name}"] = _refusal(
                    grads, meta, f"{spec.name} has no gradient for {name}: {why}"
                )
            gradients.append(found[f"grad_{name}"] if needed else None)
        return None, None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(f"{ctx.op.spec.name} does not support forward-mode differentiation")


class _Written(_SingleLevelFunction):
    """Makes a backward pass through a written input raise, where it would else pass the write by."""

    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, message: str, *others: Any) -> Any:
        ctx.mark_dirty(tensor)
        ctx.message = message
        ctx.metas = _metas([tensor, None, *others])
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        wanted = zip(ctx.needs_input_grad, ctx.metas, strict=True)
        return tuple(_refusal(grads, meta, ctx.message) if needed else None for needed, meta in wanted)


def _metas(tensors: Inputs) -> list[tuple[torch.Size, torch.dtype] | None]:
    return [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors]


def _backward_class(cls: type[BaseOp]) -> type[BaseOp]:
    assert cls.spec.backward is not None
    assert cls.spec.backward.op is not None
    name = cls.spec.backward.op
    return _defined.get((cls.spec.family, name)) or catalog.op_class(name)


@lru_cache(maxsize=1024)
def _backward_op(op: BaseOp, needs: tuple[bool, ...]) -> BaseOp:
    cls = _backward_class(type(op))
    offered = op.params | {
        f"needs_{name}": needed for name, needed in zip(op._input_names, needs, strict=True)
    }
    construct: Callable[..., BaseOp] = cls
    params = {name: offered[name] for name in cls._param_names if name in offered}
    return construct(**params, target=op.target)


# torch.compile traces the backward pass even where nobody will run it. So a missing gradient is an operator
# that traces, and raises when it runs.
def _refusal(grads: tuple[Any, ...], meta: Any, message: str) -> Any:
    return torch.ops.tileops.no_gradient(next(grad for grad in grads if grad is not None), *meta, message)


def _raise(grad: torch.Tensor, shape: list[int], dtype: torch.dtype, message: str) -> NoReturn:
    raise NotImplementedError(message)


def _blank(grad: torch.Tensor, shape: list[int], dtype: torch.dtype, message: str) -> torch.Tensor:
    return grad.new_empty(shape, dtype=dtype)


_library = torch.library.Library("tileops", "FRAGMENT")
_library.define("no_gradient(Tensor grad, SymInt[] shape, ScalarType dtype, str message) -> Tensor")
_library.impl("no_gradient", _raise, "CompositeExplicitAutograd")
torch.library.register_fake("tileops::no_gradient", _blank, lib=_library)
