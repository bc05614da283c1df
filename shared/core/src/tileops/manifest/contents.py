"""What is inside a call's tensors: filling them by ``values``, and checking them against ``requires``."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import product
from typing import Any

import torch

from . import limits
from .binding import Binding, TensorMeta, environment
from .functions import Random, dtype_name

MAX_DISTINCT = 1 << 26


def make_inputs(
    binding: Binding, device: torch.device | str, seed: int = 0
) -> dict[str, torch.Tensor | None]:
    """Return new inputs for a call, in the spec's order. The same seed and device give the same values.

    An input with ``values`` is filled by them. Otherwise floats are standard normal, bools are fair coins,
    and integers are uniform in [-100, 100), or [0, 100) when unsigned. Torch's global generator is untouched.
    """
    device = torch.device(device)
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
    env = environment(binding)
    tensors: dict[str, torch.Tensor | None] = {}
    for tensor in binding.spec.inputs:
        meta = binding.inputs[tensor.name]
        if meta is None:
            tensors[tensor.name] = None
        elif generator is None:
            tensors[tensor.name] = torch.empty(meta.shape, dtype=meta.dtype, device=device)
        else:
            try:
                with limits.filling(math.prod(meta.shape)):
                    values = tensor.values(env) if tensor.values else _default(meta.dtype)
                tensors[tensor.name] = fill(meta, values, generator)
            except ValueError as error:
                raise ValueError(f"{binding.spec.name}: the values of '{tensor.name}': {error}") from None
    return tensors


def _default(dtype: torch.dtype) -> Random:
    if dtype.is_floating_point or dtype.is_complex:
        return Random("normal", 0, 1)
    return Random("randint", -100 if dtype.is_signed else 0, 2 if dtype == torch.bool else 100)


def fill(meta: TensorMeta, values: Any, generator: torch.Generator) -> torch.Tensor:
    """Make one tensor from what its ``values`` gave: a random fill, a number, or a sequence."""
    shape, dtype = meta
    count, device = math.prod(shape), generator.device
    inexact = dtype.is_floating_point or dtype.is_complex
    if count == 0:
        return torch.empty(shape, dtype=dtype, device=device)
    if not isinstance(values, Random):
        try:
            stated = torch.tensor(values, dtype=torch.float64 if inexact else None)
            if not inexact and (
                stated.is_floating_point() or not stated.to(dtype).long().equal(stated.long())
            ):
                raise ValueError(f"they are not all {dtype_name(dtype)} values")
            stated = stated.reshape(shape) if stated.numel() == count else stated.expand(shape)
        except (RuntimeError, TypeError):
            raise ValueError(f"{values!r:.80} does not fill the shape {shape}") from None
        return torch.empty(shape, dtype=dtype, device=device).copy_(stated)

    kind, low, high = values
    if kind == "normal":
        drawn = dtype if dtype.itemsize > 1 else torch.float16  # torch has no sampler for 8-bit floats
        return torch.randn(shape, dtype=drawn, device=device, generator=generator).to(dtype)
    if not low < high:
        raise ValueError(f"{kind}({low}, {high}) is an empty range")
    if kind == "uniform":
        if not inexact:
            raise ValueError(f"uniform() gives floats, not {dtype_name(dtype)}; use randint()")
        return torch.empty(shape, device=device).uniform_(low, high, generator=generator).to(dtype)
    if not (isinstance(low, int) and isinstance(high, int)):
        raise ValueError(f"{kind}() takes ints, got {low} and {high}")
    if not inexact:
        least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if low < least or high - 1 > most:
            raise ValueError(f"{kind}({low}, {high}) does not fit {dtype_name(dtype)}")
    if kind == "randint":
        drawn = dtype if dtype in (torch.int8, torch.uint8, torch.int32) else torch.int64
        return torch.randint(low, high, shape, dtype=drawn, device=device, generator=generator).to(dtype)
    if high - low < count:
        raise ValueError(f"distinct({low}, {high}) has fewer than the {count} values needed")
    if high - low > MAX_DISTINCT:  # They are all shuffled.
        raise ValueError(f"distinct({low}, {high}) draws from more than the limit of {MAX_DISTINCT} values")
    return (
        (torch.randperm(high - low, device=device, generator=generator)[:count] + low)
        .reshape(shape)
        .to(dtype)
    )


def check_contents(binding: Binding, tensors: Mapping[str, torch.Tensor | None]) -> None:
    """Raise ``ValueError`` at the first entry that does not meet its input's ``requires``.

    This copies the tensors concerned to the host and waits for the device: it is for tests and debugging.
    """
    spec, env = binding.spec, environment(binding)
    read = {name for tensor in spec.inputs for rule in tensor.requires for name in (tensor.name, *rule.names)}
    for name in read & binding.inputs.keys():
        value = tensors.get(name)
        env[name] = None if value is None else value.tolist()
    for tensor in spec.inputs:
        value = tensors.get(tensor.name)
        if value is None or not tensor.requires:
            continue
        for at, entry in zip(product(*map(range, value.shape)), value.flatten().tolist(), strict=True):
            env["at"], env["entry"] = at, entry
            for rule in tensor.requires:
                if not rule(env):
                    where = f"{tensor.name}[{', '.join(map(str, at))}]"
                    raise ValueError(f"{spec.name}: {where} = {entry} does not meet `{rule}`")
