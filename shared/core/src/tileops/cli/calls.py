"""Calls of ops, as a command line states them: ``GemmFwdOp M=1..8192 N=4096 K=4096 dtype=bfloat16``."""

import ast
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from tileops.core import Op
from tileops.core.catalog import op_class
from tileops.manifest import Binding, OpSpec, instantiate
from tileops.manifest.sizes import check_numbers, check_tensors

MOST_CALLS = 2**20
_WORDS = {"true": True, "false": False, "none": None}
_OVERFLOW = re.compile("multiplication overflow|calculation overflowed|Overflow when unpacking")
_RANGE = re.compile(r"(\d+)\.\.(\d+)(?::(\d+))?")


@dataclass(frozen=True)
class Calls:
    """Each combination of some values of an op's params and indices. ``some`` are the optional inputs."""

    spec: OpSpec
    params: Mapping[str, Sequence[Any]]
    indices: Mapping[str, Sequence[Any]]
    some: Collection[str]

    def __len__(self) -> int:
        return math.prod(map(len, (*self.params.values(), *self.indices.values())))

    def __iter__(self) -> Iterator[Binding]:
        """Yield those that the spec admits, such as the multiples of 8 in a range. Raise if none is.

        A size that no tensor can have is a mistake, and raises wherever in a range it comes.
        """
        runs = {index.name for index in self.spec.forall if index.kind in ("Shape", "Seq")}
        whole = {param.name for param in self.spec.params if "float" not in param.kinds}
        refusal, admitted = None, False
        for params in _combinations(self.params):
            for given in _combinations(self.indices):
                indices = {k: (v,) if k in runs and type(v) is int else v for k, v in given.items()}
                check_numbers({k: v for k, v in params.items() if k in whole} | indices)
                try:
                    binding = instantiate(self.spec, params, indices, self.some)
                except ValueError as error:
                    refusal = refusal or error
                    continue
                check_tensors(binding)
                admitted = True
                yield binding
        if refusal and not admitted:
            raise refusal


@contextmanager
def scratch_must_fit(binding: Binding) -> Iterator[None]:
    """Blame the sizes if the op's own views or scratch tensors are too large for torch to describe."""
    try:
        yield
    except (RuntimeError, TypeError) as error:
        if not _OVERFLOW.search(str(error)):
            raise
        raise ValueError(
            f"{binding.spec.name}: these sizes need a tensor past the limit of 2 ** 63 - 1 bytes"
        ) from None


def one_call(spec: OpSpec, settings: Sequence[str]) -> Binding:
    calls = _stated(spec, settings)
    if len(calls) > 1:
        raise ValueError("this takes one call, so it takes no range")
    return next(iter(calls))


def by_op(words: Sequence[str]) -> list[tuple[type[Op], Calls]]:
    """Read names of ops, each with its settings. One without any stands for its workload rows."""
    groups: list[list[str]] = []
    for word in words:
        if "=" not in word:
            groups.append([])
        elif not groups:
            raise ValueError(f"expected the name of an op before {word}")
        groups[-1].append(word)
    found = []
    for name, *settings in groups:
        cls = op_class(name)
        found += [(cls, calls) for calls in ([_stated(cls.spec, settings)] if settings else _rows(cls.spec))]
    return found


def _rows(spec: OpSpec) -> Iterator[Calls]:
    if not spec.workloads:
        raise ValueError(f"{spec.name} has no workload rows; state its sizes as NAME=VALUE")
    for row in spec.workloads:
        params, indices = ({k: [v] for k, v in values.items()} for values in (row.params, row.indices))
        yield Calls(spec, params, indices, row.some)


def _stated(spec: OpSpec, settings: Sequence[str]) -> Calls:
    kinds = {index.name: index.kind for index in spec.forall}
    param_names = [param.name for param in spec.params]
    optional = [tensor.name for tensor in spec.inputs if tensor.optional]
    dtype_names = [name for name, kind in kinds.items() if kind == "DType"]
    params: dict[str, Sequence[Any]] = {}
    indices: dict[str, Sequence[Any]] = {}
    some, seen = [], set()
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not (name and equals and text):
            raise ValueError(f"expected NAME=VALUE, got {setting!r}")
        if name in seen:
            raise ValueError(f"{name} is given twice; for more calls, name {spec.name} again")
        seen.add(name)
        values = _values(text)
        if name in param_names:
            params[name] = values
        elif name in kinds:
            indices[name] = values
        elif name == "dtype" and dtype_names:
            indices[dtype_names[0]] = values
        elif name in optional:
            if not isinstance(values[0], bool):
                raise ValueError(f"{name} is an optional input, so it takes true or false, got {text!r}")
            some += [name] * values[0]
        else:
            known = ", ".join([*kinds, *param_names, *optional])
            raise ValueError(f"{spec.name} has no {name!r}; it has {known}")
    # Dtypes that are not given come from the first case that agrees with those that are.
    cases = (case for case in spec.dtype_cases() if all(v in indices.get(k, [v]) for k, v in case.items()))
    indices = {name: [dtype] for name, dtype in next(cases, {}).items()} | indices
    needed = {name for t in spec.inputs if not t.optional or t.name in some for name in t.names}
    if missing := [name for name in kinds if name in needed - indices.keys()]:
        raise ValueError(f"{spec.name} needs a value for {', '.join(missing)}, as in {missing[0]}=64")
    if (total := math.prod(map(len, (*params.values(), *indices.values())))) > MOST_CALLS:
        raise ValueError(
            f"the ranges of {spec.name} make {total} calls, and may make {MOST_CALLS}; "
            "give one a step, as in 64..8192:64"
        )
    return Calls(spec, params, indices, some)


def _combinations(options: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(options, values, strict=True)) for values in itertools.product(*options.values()))


def _values(text: str) -> Sequence[Any]:
    if ".." in text:
        match = _RANGE.fullmatch(text)
        first, last, step = map(int, match.groups("1")) if match else (0, 0, 0)
        if not (step and first <= last < 2**62):
            raise ValueError(f"a range rises, as in 1..8192 or with a step 64..8192:64, got {text!r}")
        return range(first, last + 1, step)
    if text.lower() in _WORDS:
        return [_WORDS[text.lower()]]
    if isinstance(dtype := vars(torch).get(text.removeprefix("torch.")), torch.dtype):
        return [dtype]
    try:
        return [ast.literal_eval(text)]
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return [text]
