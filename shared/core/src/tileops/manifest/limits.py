"""The limits on what a spec's expressions build and on the work that they do, and operations that keep them.

A size may be a ``SymInt`` or another stand-in for an int, so arithmetic never converts or hashes a number.
"""

import math
import operator
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

MAX_ITEMS = 1 << 20
"""In a sequence, counting the items of nested sequences and the characters of text."""
MAX_AXES = 1024
MAX_BITS = 1024
MAX_STEPS = 1 << 23
"""In one evaluation. A step is an operation in a comprehension, or an item that is made or read."""
MAX_LOAD_STEPS = 1 << 24
"""In reading a family's specs, which compiles their expressions and evaluates them for each row."""

ITEMS_AN_ELEMENT, STEPS_AN_ELEMENT = 2, 32
"""What an input's ``values`` may take beyond `MAX_ITEMS` and `MAX_STEPS`, for each element of the tensor."""

_LARGEST = 1 << MAX_BITS
_SEQUENCES = (tuple, list, str)
_SHORT = 8  # Reading this many items counts as a part of the operation that does it.


class LoadLimitError(Exception):
    """Reading specs has passed `MAX_LOAD_STEPS`. No one expression is at fault, so it is no `ValueError`."""


class _Budget(threading.local):
    evaluation: float = MAX_STEPS
    load: float = math.inf
    elements: int = 0


_budget = _Budget()
start_evaluation = partial(setattr, _budget, "evaluation", MAX_STEPS)


@contextmanager
def loading() -> Iterator[None]:
    """Hold the work inside the block to `MAX_LOAD_STEPS`."""
    outer, _budget.load = _budget.load, MAX_LOAD_STEPS
    try:
        yield
    finally:
        _budget.load = outer


@contextmanager
def filling(elements: int) -> Iterator[None]:
    """Widen the limits inside the block, which gives the values of a tensor of this many elements."""
    _budget.elements = elements
    try:
        yield
    finally:
        _budget.elements = 0


def most_items() -> int:
    return MAX_ITEMS + ITEMS_AN_ELEMENT * _budget.elements


def charge_load(steps: int) -> None:
    _budget.load -= steps
    if _budget.load < 0:
        raise LoadLimitError(f"reading the specs takes more than the limit of {MAX_LOAD_STEPS} steps")


def load_steps_left() -> float:
    return _budget.load


def _charge(steps: int) -> None:
    _budget.evaluation -= steps
    if _budget.evaluation < 0 and _budget.evaluation + (extra := STEPS_AN_ELEMENT * _budget.elements) < 0:
        raise ValueError(f"it takes more than the limit of {MAX_STEPS + extra} steps")
    charge_load(steps)


def reserve(items: int) -> None:
    """Account for a sequence of this many items."""
    if items > most_items():
        raise ValueError(f"a sequence is longer than the limit of {most_items()} items")
    if items > _SHORT:
        _charge(items)


def _count(sequence: Any, limit: int) -> int:
    """Return the items at every depth, or any number above ``limit`` if there are more than that."""
    count = len(sequence)
    if not isinstance(sequence, str):
        for item in sequence:
            if isinstance(item, _SEQUENCES):
                if count > limit:
                    break
                count += _count(item, limit - count)
    return count


def built(sequence: Any) -> Any:
    """Check a sequence that has been put together. Its items may be one long sequence many times over."""
    reserve(_count(sequence, most_items()))
    return sequence


def scanned(value: Any, steps: int = 1) -> Any:
    """Account for ``steps`` on each item of ``value``, if it is a sequence."""
    if isinstance(value, _SEQUENCES) and len(value) * steps > _SHORT:
        _charge(len(value) * steps)
    return value


def compared(value: Any) -> Any:
    """Account for a comparison with ``value``, which may read its items at every depth."""
    if isinstance(value, _SEQUENCES) and (count := _count(value, MAX_STEPS)) > _SHORT:
        _charge(count)
    return value


def axes(value: Any) -> Any:
    """Check what is spliced into a shape."""
    if isinstance(value, tuple) and len(value) > MAX_AXES:
        raise ValueError(f"a shape has more than the limit of {MAX_AXES} axes")
    return value


def add(left: Any, right: Any) -> Any:
    if isinstance(left, _SEQUENCES) and isinstance(right, _SEQUENCES):
        reserve(_count(left, most_items()) + _count(right, most_items()))
    return left + right


def multiply(left: Any, right: Any) -> Any:
    if type(left) is int and type(right) is int:
        product = left * right
        if abs(product) > _LARGEST:
            raise ValueError(f"a product is larger than the limit of 2 ** {MAX_BITS}")
        return product
    if isinstance(left, _SEQUENCES):
        return _repeated(left, right)
    return _repeated(right, left) if isinstance(right, _SEQUENCES) else left * right


def _repeated(sequence: Any, times: Any) -> Any:
    times = operator.index(times)  # The length has to be known.
    reserve(_count(sequence, most_items()) * max(times, 1))
    return sequence * times


def prod(factors: Iterable[Any]) -> Any:
    product: Any = 1
    for factor in scanned(factors):
        product = multiply(product, factor)
    return product


def remainder(left: Any, right: Any) -> Any:
    if isinstance(left, str):  # Python would format it, to any width.
        raise TypeError("% takes numbers, not text")
    return left % right


def power(base: Any, exponent: Any) -> Any:
    if not (isinstance(base, int) and isinstance(exponent, int)):
        return base**exponent
    if (base.bit_length() - 1) * exponent > MAX_BITS or abs(result := base**exponent) > _LARGEST:
        raise ValueError(f"a power is larger than the limit of 2 ** {MAX_BITS}")
    return result
