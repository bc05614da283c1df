"""A call of an op as one line of text, from which it can be made again on meta tensors.

``GemmFwdOp{"trans_b":false} float16[5,64]:128,1+2 float16[64,8] @gemm_tma`` names the op, the params that are
not its defaults, the inputs, and the kernels that `dispatch.prefer` had named. An input has its dtype, its
shape, its strides unless it is contiguous, and the elements by which it is off alignment.
An absent one is ``-``.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tileops.core import BUILTIN, Op
from tileops.core.catalog import op_class
from tileops.core.tensors import ALIGNMENT, Inputs
from tileops.manifest.functions import DTYPES, dtype_name

_TENSOR = re.compile(r"(\w+)\[([\d,]*)\](?::([\d,]+))?(?:\+(\d+))?")


class MetaCall(NamedTuple):
    op: Op
    inputs: list[torch.Tensor | None]
    preferred: list[str]


def describe(op: Op, inputs: Inputs, preferred: Sequence[str] = ()) -> str:
    given = op.params
    params = {p.name: given[p.name] for p in op.spec.params if p.required or given[p.name] != p.default}
    stated = json.dumps(params, separators=(",", ":"), default=lambda dtype: {"dtype": dtype_name(dtype)})
    tensors = " ".join("-" if tensor is None else _layout(tensor) for tensor in inputs).rstrip(" -")
    return " ".join([op.spec.name + (stated if params else ""), tensors, *(f"@{key}" for key in preferred)])


def _layout(tensor: torch.Tensor) -> str:
    text = f"{dtype_name(tensor.dtype)}[{','.join(map(str, tensor.shape))}]"
    if not tensor.is_contiguous():
        text += f":{','.join(map(str, tensor.stride()))}"
    # Not `data_ptr`, which makes a copy-on-write tensor copy itself.
    start = torch._C._data_address(tensor) // tensor.element_size() + tensor.storage_offset()  # type: ignore[attr-defined]
    lead = start % (ALIGNMENT // tensor.element_size()) if tensor.numel() else 0
    return f"{text}+{lead}" if lead else text


def parse(text: str) -> MetaCall:
    """Raises `LookupError`, `TypeError` or `ValueError` if the installed families have no such call."""
    name, rest = re.split(r"(?=[{ ])", text, maxsplit=1)
    params, end = json.JSONDecoder().raw_decode(rest) if rest.startswith("{") else ({}, 0)
    words = rest[end:].split()
    op = op_class(name)(**{key: _param(value) for key, value in params.items()}, target=BUILTIN)
    inputs = [None if word == "-" else _tensor(word) for word in words if not word.startswith("@")]
    return MetaCall(op, inputs, [word[1:] for word in words if word.startswith("@")])


def _param(value: Any) -> Any:
    return DTYPES[value["dtype"]] if isinstance(value, dict) else value


def _tensor(word: str) -> torch.Tensor:
    if (match := _TENSOR.fullmatch(word)) is None:
        raise ValueError(f"{word!r} is not the layout of a tensor")
    shape, strides = ([int(n) for n in (part or "").split(",") if n] for part in match.group(2, 3))
    strides = strides or list(torch.empty(shape, device="meta").stride())
    lead = int(match[4] or 0)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = torch.empty(lead + max(span, 0), dtype=DTYPES[match[1]], device="meta")
    return memory.as_strided(shape, strides, lead)
