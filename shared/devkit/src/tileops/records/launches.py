"""What a call launches, found by a dry run on meta tensors, and the fingerprint of that."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tileops.core import DeviceFacts, Program, building_for, dispatch
from tileops.core.program import dry_launches
from tileops.core.tensors import as_tuple
from tileops.records import calls
from tileops.records.ir import program_digest
from tileops.records.sources import digest_of

REFUSED = "a dry run refuses"

_NO_WORK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}


class _TorchWork(TorchDispatchMode):
    """Adds the copies and fills that torch does for an op to the log of its launches."""

    def __init__(self, log: list[Any]) -> None:
        super().__init__()
        self._log = log

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else the first call would import Dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func.overloadpacket.__name__ in _NO_WORK):
            self._log.append((str(func), (*args, result)))
        return result


class _Buffers:
    """Names a tensor by the input or allocation that it is a view of, and by where it starts in that."""

    def __init__(self, inputs: Iterable[torch.Tensor | None]) -> None:
        self._names = {
            tensor.untyped_storage()._cdata: f"input {at}"
            for at, tensor in enumerate(inputs)
            if tensor is not None
        }

    def address(self, tensor: torch.Tensor) -> tuple[str, int]:
        storage = tensor.untyped_storage()
        name = self._names.setdefault(
            storage._cdata, f"buffer {len(self._names)} of {storage.nbytes()} bytes"
        )
        return name, int(tensor.storage_offset()) * tensor.element_size()

    def layout(self, tensor: torch.Tensor) -> str:
        strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
        return f"{self.address(tensor)} {tensor.dtype} {list(tensor.shape)} {strides}"


def dry_run(text: str, facts: DeviceFacts) -> tuple[calls.MetaCall, list[Any], Any]:
    """Return a call, its launches as programs or torch ops with their arguments, and its result."""
    call = calls.parse(text)
    with ExitStack() as stack:
        for key in call.preferred:
            stack.enter_context(dispatch.prefer(key))
        with building_for(facts, compile=False), dispatch.eager(), dry_launches() as log, _TorchWork(log):
            return call, log, call.op(*call.inputs)


def launches_of(text: str, facts: DeviceFacts) -> list[Any]:
    """Return each launch of a call with its arguments, and then the outputs, free of names and addresses."""
    call, log, result = dry_run(text, facts)
    buffers = _Buffers(call.inputs)
    launches: list[Any] = []
    for launched, arguments in log:
        if not isinstance(launched, Program):
            launches.append((launched, tree_map_only(torch.Tensor, buffers.layout, arguments)))
            continue
        digest, used = program_digest(launched)
        if launched.by_address:
            values = [arguments[at] for at in used]
            named = [buffers.address(v) if isinstance(v, torch.Tensor) else _number(v) for v in values]
        else:
            named = [used, tree_map_only(torch.Tensor, buffers.layout, arguments)]
        launches.append((digest, named))
    return [*launches, tree_map_only(torch.Tensor, buffers.layout, as_tuple(result))]


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else value


@cache
def call_fingerprint(text: str, facts: DeviceFacts) -> str:
    """Return the digest of what a call launches, or `REFUSED` and the error that its dry run raises."""
    try:
        return digest_of(launches_of(text, facts))
    except Exception as error:
        return f"{REFUSED} {text}: {error!r:.200}"
