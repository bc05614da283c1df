"""The operator behind each op class, through which torch.compile, autograd and dispatch modes see a call.

It takes the op's inputs and its key: the params and the target, as JSON. A graph thus holds no reference
to an instance, and means the same in another process.
"""

import json
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

import torch
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import forward_ad

from tileops.core import call, check, direct, dispatch, gradient, sharding
from tileops.core.base import BaseOp
from tileops.core.catalog import snake_name
from tileops.core.device import building
from tileops.core.tensors import Inputs, as_tuple, blanks, from_tuple
from tileops.manifest.functions import dtype_name

_library = torch.library.Library("tileops", "FRAGMENT")
_names: dict[type, str] = {}
_caller: ContextVar[BaseOp | None] = ContextVar("tileops_caller", default=None)


def define(cls: type[BaseOp]) -> Any:
    """Define ``torch.ops.tileops.<snake case of the class's name>`` and return it."""
    spec = cls.spec
    name, count = snake_name(cls.__name__), 1
    while name in _names.values():
        count += 1
        name = f"{snake_name(cls.__name__)}_{count}"
    _names[cls] = name
    gradient.add_op(cls)
    arguments = [
        f"Tensor{f'(a{at}!)' if declared.mutated else ''}{'?' if declared.optional else ''} {declared.name}"
        for at, declared in enumerate(spec.inputs)
    ]
    # A nullable output is a plain Tensor too, which may be undefined: torch cannot functionalize `Tensor?`.
    results = ", ".join(["Tensor"] * len(spec.outputs))
    schema = f"{name}({', '.join([*arguments, 'str op_key'])}) -> ({results})"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.tileops, name).default
    if spec.composition:
        # Dynamo puts it into its graph unread, and the next tracer replaces it with the stages.
        _library.impl(name, partial(_composite, cls), "CompositeImplicitAutograd")
    else:
        _library.impl(name, partial(_real, cls), "CompositeExplicitAutograd")
        _library.impl(name, partial(_autograd, cls), "Autograd", with_keyset=True)
        torch.library.register_fake(operator, partial(_fake, cls), lib=_library)
    return operator


def key_of(cls: type[BaseOp], params: Mapping[str, Any], target: str | None) -> str:
    """Return the string that equal ops share."""
    value = {"op": f"{cls.__module__}.{_names[cls]}", "params": params, "target": target}
    return json.dumps(value, default=lambda dtype: {"dtype": dtype_name(dtype)})


def is_needed(inputs: Inputs) -> bool:
    """Return whether something has to see the call that a direct launch would hide it from."""
    if not check.is_plain(inputs, modes_count=not dispatch.forced_eager.get()):
        return bool(inputs)
    return _is_differentiated(inputs)


def through_operator(op: BaseOp, inputs: Inputs) -> Any:
    """Call ``op`` through its operator, from eager code; or past it, which takes the host less time."""
    check.check_kinds(op.spec, inputs)
    if sharding.is_distributed(inputs):
        return sharding.call(op, inputs)
    if not op.spec.composition and check.is_plain(inputs):  # Only autograd has to see it.
        return gradient.apply(op, partial(_below_autograd, op), unwrap_dead_wrappers(inputs))  # type: ignore[arg-type]
    token = _caller.set(op)
    try:
        if op.spec.composition:
            return _composite(type(op), *inputs, op._key)
        return op._operator(*inputs, op._key)
    finally:
        _caller.reset(token)


def _op_of(cls: Any, key: str) -> BaseOp:
    # The caller's own instance where there is one, for its `last_call` and its request to tune.
    caller = _caller.get()
    return caller if caller is not None and caller._key == key else _from_key(cls, key)


@lru_cache(maxsize=1024)
def _from_key(cls: type[BaseOp], key: str) -> BaseOp:
    def decoded(value: Any) -> Any:
        if isinstance(value, dict):
            return getattr(torch, value["dtype"])
        return tuple(value) if isinstance(value, list) else value

    stated = json.loads(key)
    construct: Callable[..., BaseOp] = cls
    params = {name: decoded(value) for name, value in stated["params"].items()}
    return construct(**params, target=stated["target"])


def _is_differentiated(inputs: Inputs) -> bool:
    return forward_ad._current_level >= 0 or (
        torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)
    )


def _real(cls: type[BaseOp], *arguments: Any) -> Any:
    return _contiguous(_op_of(cls, arguments[-1]), arguments[:-1])


def _contiguous(op: BaseOp, inputs: Inputs) -> Any:
    """Compiled code relies on the strides of the fake outputs."""
    outputs = as_tuple(call.run(op, inputs), len(op.spec.outputs))
    return from_tuple([None if output is None else output.contiguous() for output in outputs])


def _below_autograd(op: BaseOp, *inputs: torch.Tensor | None) -> Any:
    with torch._C._AutoDispatchBelowADInplaceOrView():  # As in `_autograd`.
        return _contiguous(op, inputs)


def _fake(cls: type[BaseOp], *arguments: Any) -> Any:
    inputs = arguments[:-1]
    if building() is not None and check.is_plain(inputs):
        return _real(cls, *arguments)  # Meta tensors end here too.
    binding, device = check.bind_inputs(_op_of(cls, arguments[-1]), inputs)
    return from_tuple(blanks(binding.outputs.values(), device))


def _autograd(cls: type[BaseOp], keyset: torch.DispatchKeySet, *arguments: Any) -> Any:
    inputs, key = arguments[:-1], arguments[-1]
    if sharding.is_distributed(inputs):
        return sharding.call(_op_of(cls, key), inputs)

    def compute(*inputs: torch.Tensor | None) -> Any:
        # Below ADInplaceOrView as well, so that an output that `forward` reshaped does not count as a view.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return cls._operator.redispatch(keyset & torch._C._after_ADInplaceOrView_keyset, *inputs, key)

    if _is_differentiated(inputs):
        return gradient.apply(_op_of(cls, key), compute, inputs)
    return compute(*inputs)


def _composite(cls: type[BaseOp], *arguments: Any) -> Any:
    op, inputs = _op_of(cls, arguments[-1]), arguments[:-1]
    if not is_needed(inputs):
        return call.run(op, inputs)
    if sharding.is_distributed(inputs):
        return sharding.call(op, inputs)
    if is_plain := check.is_plain(inputs):
        op._last.call = check.check(op, inputs), {}, None
    else:
        check.bind_inputs(op, inputs)

    def compute(*inputs: torch.Tensor | None) -> Any:
        handed = [
            tensor if tensor is None or name in op.strided_inputs else tensor.contiguous()
            for name, tensor in zip(op._input_names, inputs, strict=True)
        ]
        outputs = direct.run_stages(op, handed) if is_plain else op.forward(*handed)
        for declared, given, written in zip(op.spec.inputs, inputs, handed, strict=True):
            if declared.mutated and given is not None and written is not None and written is not given:
                given.copy_(written)
        return outputs

    if op.spec.backward is not None and _is_differentiated(inputs):
        return gradient.apply(op, compute, inputs)
    return compute(*inputs)
