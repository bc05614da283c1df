"""From a trace to the Python function that repeats it: guards, then allocations and launches."""

import math
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_void_p
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo import guards

from tileops.core.stand_in import StandIn, Storage
from tileops.core.symbolic import ADDRESS, CALL, SIZE, STRIDE, Symbol, Trace, refuse, value_of

MISS: Any = object()
"""What generated code returns for a call that it was not made for."""

# Weights stay where they are and the allocator reuses its blocks, so most addresses have been seen before.
_pointer = lru_cache(maxsize=4096)(c_void_p)


def size_name(position: int, axis: int) -> str:
    return f"size{position}_{axis}"


def listed(items: Iterable[str]) -> str:
    """Return the code of a tuple."""
    return f"({''.join(f'{item}, ' for item in items)})"


def define(source: str, names: dict[str, Any]) -> Callable[..., Any]:
    """Return the function ``run`` that ``source`` defines, with ``names`` as its globals."""
    names = {**names, "MISS": MISS}
    exec(_compiled(source), names)
    function: Callable[..., Any] = names["run"]
    vars(function)["source"] = source
    return function


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<tileops plan>", "exec")


class Writer:
    """Writes the body of a plan. Input ``i`` is called ``xi``, and its dynamic sizes are parameters.

    Each expression is computed once, where it is first needed. One of static sizes alone is a constant.
    """

    def __init__(self, trace: Trace, device: torch.device) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = {"pointer": _pointer, "allocate": _allocator(device)}
        self._trace = trace
        self._atoms: dict[int, str | None] = {}
        self._variables: dict[str, str] = {}
        self._guarded: set[str] = set()
        self._allocated: dict[Storage, str] = {}

    def write_guards(self) -> None:
        for condition, outcome in self._trace.guards:
            text = self._expression(condition)
            if text is not None and text not in self._guarded:
                self._guarded.add(text)
                self.lines.append(f"if {'not ' if outcome else ''}({text}): return MISS")
            is_equality = condition.form == ("{} == {}" if outcome else "{} != {}")
            if is_equality and all(type(value_of(one)) is int for one in condition.operands):
                self._equate(*condition.operands)

    def _equate(self, one: Any, other: Any) -> None:
        """From here on write two equal numbers alike, which makes later guards constant or repeats."""
        atoms = [self._atoms[id(number)] if type(number) is Symbol else None for number in (one, other)]
        for number in one, other:
            if type(number) is Symbol:
                self._atoms[id(number)] = atoms[1] and atoms[0]

    def write_launches(self, outputs: Sequence[Any]) -> list[str]:
        """Write the allocations and launches, and return the variable of each output."""
        results: dict[Storage, StandIn] = {}
        for output in outputs:
            if output is not None:
                if type(output) is not StandIn or not output.whole:
                    raise refuse("it returns a part of a tensor")
                if results.setdefault(output.memory, output) is not output:
                    raise refuse("it returns two views of one tensor")
        launches = self._trace.launches
        uses = ((one, at) for at, (_, given) in enumerate(launches) for one in given)
        last_use = {one.memory: at for one, at in uses if type(one) is StandIn}
        for at, (launch, given) in enumerate(launches):
            arguments = [self._argument(argument, results) for argument in given]
            self.lines.append(f"{self.atom(launch)}({', '.join(arguments)})")
            if at + 1 < len(launches):  # Scratch goes back to the allocator, which is ordered by the stream.
                done = [m for m in self._allocated if last_use[m] == at and m not in results]
                self.lines += [f"del {self._allocated[memory]}" for memory in done]
        return ["None" if output is None else self._result(output) for output in outputs]

    def atom(self, value: Any) -> str:
        """Return a literal or a variable that holds ``value``."""
        if type(value) is Symbol:
            if id(value) not in self._atoms:
                text = self._expression(value)
                self._atoms[id(value)] = text and self._variable(text)
            return self._atoms[id(value)] or self.atom(value.value)
        if value is None or (type(value) in (int, bool, float) and math.isfinite(value)):
            return f"({value!r})" if value is not None and value < 0 else repr(value)
        name = next((name for name, known in self.names.items() if known is value), f"k{len(self.names)}")
        self.names[name] = value
        return name

    def _expression(self, symbol: Symbol) -> str | None:
        """Return the code of a symbol, or None if it is a constant."""
        form, operands = symbol.form, symbol.operands
        if form == SIZE:
            return None if operands in self._trace.static else size_name(*operands)
        if form == STRIDE:
            return f"{self._variable(f'x{operands[0]}.stride()')}[{operands[1]}]"
        if form == ADDRESS:
            return f"x{operands[0]}.data_ptr()"
        atoms = [self.atom(operand) for operand in operands]
        if form == CALL and len(operands) == 1:  # A `setting`, which may change whatever the sizes are.
            return f"{atoms[0]}()"
        if operands and not any(type(one) is Symbol and self._atoms[id(one)] for one in operands):
            return None
        if form == CALL:
            return f"{atoms[0]}({', '.join(atoms[1:])})"
        if (form == "{} == {}" and atoms[0] == atoms[1]) or (form == "{} * {}" and "0" in atoms):
            return None
        return form.format(*sorted(atoms) if form in ("{} * {}", "{} + {}") else atoms)

    def _variable(self, text: str) -> str:
        if text.isidentifier():
            return text
        if text not in self._variables:
            self._variables[text] = f"v{len(self._variables)}"
            self.lines.append(f"{self._variables[text]} = {text}")
        return self._variables[text]

    def _argument(self, argument: Any, results: dict[Storage, StandIn]) -> str:
        if type(argument) is not StandIn:
            if isinstance(argument, torch.Tensor):
                raise refuse("it launches on a tensor that is neither an input nor new")
            return self.atom(argument)
        memory = argument.memory
        if memory.address is None:
            start = f"{self._allocation(results.get(memory, memory.first))}.data_ptr()"
        else:
            start = self.atom(memory.address)
        offset = self.atom(argument.offset)
        return self._variable(f"pointer({start})" if offset == "0" else f"pointer({start} + {offset})")

    def _allocation(self, like: Any) -> str:
        """An output is allocated in the layout in which it is returned."""
        if like.memory not in self._allocated:
            shape = listed(map(self.atom, like.shape))
            strides = listed(map(self.atom, like.strides))
            name = self._allocated[like.memory] = f"t{len(self._allocated)}"
            self.lines.append(f"{name} = allocate({shape}, {strides}, {self.atom(like.dtype)})")
        return self._allocated[like.memory]

    def _result(self, output: StandIn) -> str:
        if output.memory.position is None:
            return self._allocation(output)
        if output is not output.memory.first:
            raise refuse("it returns a view of an input")
        return f"x{output.memory.position}"


def _allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    # What Inductor's code allocates with: it skips the dispatcher, and uses the current device.
    direct = getattr(guards, f"_empty_strided_{device.type}", None)
    return direct or partial(_empty_strided, device)


def _empty_strided(device: torch.device, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
