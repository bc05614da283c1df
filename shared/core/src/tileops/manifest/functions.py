"""The constants and functions of the expression language. The functions accept ``SymInt``."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from . import limits
from .limits import scanned

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for family in (
        "float16 bfloat16 float32 float64 complex64 complex128",
        "float8_e4m3fn float8_e5m2 float8_e8m0fnu",
        "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64",
    )
    for name in family.split()
}


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def holds(condition: Any) -> bool:
    """Decide a check. One on sizes that tracing cannot know yet becomes a run-time assertion."""
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        return False
    torch._check(condition)
    return True


def _is_one(size: Any) -> bool:
    if isinstance(size, int):
        return size == 1
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(size == 1)


def _broadcast(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(scanned(shape), len(result) - len(shape)):
            if _is_one(result[axis]):
                result[axis] = size
            elif not _is_one(size) and not holds(size == result[axis]):
                raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def _reduced(shape: Sequence[Any], dim: int | Sequence[int] | None, keepdim: bool = False) -> tuple[Any, ...]:
    rank = max(len(scanned(shape)), 1)  # as in torch, a scalar has the axes 0 and -1
    dims = (dim,) if isinstance(dim, int) else dim or range(rank)
    axes = {d % rank for d in scanned(dims) if -rank <= d < rank}
    if len(axes) != len(dims):
        raise ValueError(f"expected distinct axes in [{-rank}, {rank - 1}], got {dim}")
    return tuple(1 if i in axes else size for i, size in enumerate(shape) if keepdim or i not in axes)


@cache
def _promote(one: torch.dtype, other: torch.dtype) -> torch.dtype:
    with torch._C._DisableTorchDispatch():  # It is an operator, which a dispatch mode would record.
        return torch.promote_types(one, other)


def result_type(*operands: Any) -> torch.dtype:
    """Torch's promotion. An operand is a tensor as ``(dtype, shape)``, a number, or None."""
    ranks: list[list[torch.dtype]] = [[], [], []]  # Numbers, tensors of no axes, and the other tensors.
    for operand in operands:
        if isinstance(operand, tuple):
            ranks[2 if operand[1] else 1].append(operand[0])
        elif operand is not None:
            ranks[0].append({bool: torch.bool, int: torch.int64}.get(type(operand), torch.float32))

    def join(lower: torch.dtype, higher: torch.dtype) -> torch.dtype:
        counts = higher == torch.bool or lower.is_floating_point > higher.is_floating_point
        return _promote(lower, higher) if counts else higher

    return reduce(join, [reduce(_promote, rank) for rank in ranks if rank])


def _extreme(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*args: Any) -> Any:
        values = limits.compared(tuple(args[0]) if len(args) == 1 else args)
        traced = any(isinstance(v, torch.SymInt | torch.SymFloat) for v in values)
        return reduce(symbolic, values) if traced else plain(values)

    return extreme


def _range(*args: int) -> tuple[int, ...]:
    numbers = range(*args)
    limits.reserve(len(numbers[: limits.most_items() + 1]))  # The length of the whole may not fit 64 bits.
    return tuple(numbers)


def _prefix_sum(items: Sequence[int]) -> tuple[int, ...]:
    limits.reserve(len(items) + 1)
    return tuple(accumulate(items, initial=0))


class Random(NamedTuple):
    """A request, made by an input's ``values``, to fill it at random from ``[low, high)``."""

    kind: str
    low: Any
    high: Any


class Function(NamedTuple):
    call: Callable[..., Any]
    least: int = 1
    most: int = 1


FUNCTIONS = {
    "abs": Function(abs),
    "all": Function(lambda items: all(scanned(items))),
    "any": Function(lambda items: any(scanned(items))),
    "broadcast": Function(_broadcast, 2, 8),
    "ceil_div": Function(lambda a, b: (a + b - 1) // b, 2, 2),
    "is_float": Function(lambda dtype: dtype.is_floating_point),
    "itemsize": Function(lambda dtype: dtype.itemsize),
    "len": Function(len),
    "max": Function(_extreme(max, torch.sym_max), 1, 8),
    "min": Function(_extreme(min, torch.sym_min), 1, 8),
    "prefix_sum": Function(_prefix_sum),
    "prod": Function(limits.prod),
    "promote": Function(_promote, 2, 2),
    "range": Function(_range, 1, 3),
    "reduced": Function(_reduced, 2, 3),
    "repeat": Function(lambda item, times: limits.multiply((item,), times), 2, 2),
    "result_type": Function(result_type, 1, 8),
    "sum": Function(lambda items: sum(scanned(items))),
}

# These have a meaning only under `values`.
FILLS = {
    "distinct": Function(lambda low, high: Random("distinct", low, high), 2, 2),
    "randint": Function(lambda low, high: Random("randint", low, high), 2, 2),
    "uniform": Function(lambda low, high: Random("uniform", low, high), 2, 2),
}

# All that a translated expression can reach.
GLOBALS: dict[str, Any] = {
    "__builtins__": {},
    "_axes": limits.axes,
    "_power": limits.power,
    "_repeat": limits.multiply,
    "_quotient": lambda size, factor: size // factor if factor != 0 else 0,
    "_tuple": tuple,
    **{f"dtype_{name}": dtype for name, dtype in DTYPES.items()},
    **{f"call_{name}": function.call for name, function in (FUNCTIONS | FILLS).items()},
}
