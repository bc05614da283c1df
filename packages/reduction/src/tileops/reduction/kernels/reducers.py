"""Each reduction as a state of a few values, which takes in elements and merges with another in any order."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tileops.tiles import T, pin
from tileops.tiles.maths import (
    QUICK,
    Precise,
    convert,
    cuda,
    exp_flushed,
    infinity,
    is_float,
    larger,
    smaller,
    wide,
)

Values = Sequence[Any]
Position = Callable[[int], Any]
"""From which of the values it is, to its int64 position along the axis."""


@dataclass(frozen=True)
class Reducer:
    """A reduction in the type ``arithmetic``, with the number that its launch passes."""

    arithmetic: str
    number: Any = None

    def empty(self) -> Values:
        """Return the state of no elements, which also gives the dtype of each of its values."""
        raise NotImplementedError

    def of(self, values: Values) -> Values:
        """Return the state of a few elements."""
        raise NotImplementedError

    def merge(self, a: Values, b: Values) -> Values:
        raise NotImplementedError

    def absorb(self, state: Values, values: Values, position: Position) -> Values:
        """Return the state after elements that come later than all of its own."""
        return self.merge(state, [pin(part) for part in self.of(values)])

    def finish(self, state: Values, count: Any) -> Values:
        """Return the results, given the number of elements as a float."""
        return state


def pairwise(combine: Callable[[Any, Any], Any], values: Values) -> Any:
    half = len(values) // 2
    return combine(pairwise(combine, values[:half]), pairwise(combine, values[half:])) if half else values[0]


def _bound(arithmetic: str, *, lowest: bool) -> Any:
    if is_float(arithmetic):
        return -infinity() if lowest else infinity()
    return T.min_value(arithmetic) if lowest else T.max_value(arithmetic)


@dataclass(frozen=True)
class Fold(Reducer):
    """``close(combine(lift(x0), lift(x1), ...))``, where ``start`` is a number, ``lowest`` or ``highest``."""

    combine: Callable[[Any, Any], Any] = operator.add
    start: int | str = 0
    lift: Callable[["Fold", Any], Any] | None = None
    close: Callable[["Fold", Any, Any], Any] | None = None
    held_as: str | None = None

    def empty(self) -> Values:
        dtype = self.held_as or self.arithmetic
        if isinstance(self.start, str):
            return (_bound(dtype, lowest=self.start == "lowest"),)
        return (T.cast(self.start, dtype),)

    def of(self, values: Values) -> Values:
        total = pairwise(self.combine, [self.lift(self, v) if self.lift else v for v in values])
        return (T.cast(total, self.held_as or self.arithmetic),)

    def merge(self, a: Values, b: Values) -> Values:
        return (self.combine(a[0], b[0]),)

    def finish(self, state: Values, count: Any) -> Values:
        return (self.close(self, state[0], count),) if self.close else state


@dataclass(frozen=True)
class Extreme(Reducer):
    """The best value and its position. NaN is better than any number, and of equals the first is."""

    lowest: bool = False

    def empty(self) -> Values:
        return _bound(self.arithmetic, lowest=not self.lowest), T.max_value("int64")

    def absorb(self, state: Values, values: Values, position: Position) -> Values:
        if len(values) > 4:  # A position has 64 bits, so among many the best is found first.
            best, which = self._first_best([values[0], T.int32(0)], values[1:], lambda at: T.int32(at + 1))
            return self._first_best(state, [best], lambda at: position(which))
        return self._first_best(state, values, position)

    def _first_best(self, state: Values, values: Values, position: Position) -> Values:
        best, place = state
        for at, value in enumerate(values):
            old, best = best, pin((smaller if self.lowest else larger)(best, value))
            place = pin(T.Select(_either(best == old, _is_nan(old)), place, pin(position(at))))
        return best, place

    def merge(self, a: Values, b: Values) -> Values:
        level = T.Select(_is_nan(a[0]), _is_nan(b[0]), a[0] == b[0])
        better = _either(b[0] < a[0] if self.lowest else b[0] > a[0], _is_nan(b[0]))
        wins = pin(T.Select(pin(level), b[1] < a[1], pin(better)))
        return T.Select(wins, b[0], a[0]), T.Select(wins, b[1], a[1])

    def finish(self, state: Values, count: Any) -> Values:
        # If nothing was better than the bound, all elements equal it.
        return (T.Select(state[1] == T.max_value("int64"), T.int64(0), state[1]),)


def _either(one: Any, other: Any) -> Any:
    """``or``, without the branch that C's has."""
    return (pin(T.cast(one, "int32")) | pin(T.cast(other, "int32"))) != 0


def _is_nan(value: Any) -> Any:
    return T.isnan(value) if is_float(value.dtype) else T.bool(False)


@dataclass(frozen=True)
class Spread(Reducer):
    """A count, a mean, and the squares about that mean, so that a large mean cancels nothing."""

    root: bool = False

    def empty(self) -> Values:
        return (T.float32(0),) * 3

    def of(self, values: Values) -> Values:
        # There are a power of two of them, so the mean of equal values is exact.
        mean = pin(pairwise(operator.add, values) * (1 / len(values)))
        return T.float32(len(values)), mean, sum((value - mean) * (value - mean) for value in values)

    def merge(self, a: Values, b: Values) -> Values:
        count, apart = pin(a[0] + b[0]), pin(b[1] - a[1])
        shift = pin(apart * T.Select(a[0] == 0, T.float32(1), QUICK.divide(b[0], count)))
        mean = T.Select(T.abs(apart) < infinity(), a[1] + shift, a[1] + b[1])
        return count, mean, a[2] + b[2] + shift * (apart * a[0])

    def finish(self, state: Values, count: Any) -> Values:
        divide = Precise().divide
        variance = divide(state[2], T.Select(count > 0, larger(count - self.number, T.float32(0)), count))
        return cuda("sqrtf", variance) if self.root else variance, T.Select(count > 0, state[1], variance)


@dataclass(frozen=True)
class Exponentials(Reducer):
    """The peak, and the sum of exp(x - peak). Its result is the logarithm of the sum of exp(x)."""

    def empty(self) -> Values:
        return -infinity(), T.float32(0)

    def absorb(self, state: Values, values: Values, position: Position) -> Values:
        peak, origin = self._peak([state[0], *values])
        terms = pairwise(operator.add, [exp_flushed(value - origin) for value in values])
        return peak, state[1] * exp_flushed(state[0] - origin) + terms

    def merge(self, a: Values, b: Values) -> Values:
        peak, origin = self._peak([a[0], b[0]])
        return peak, a[1] * exp_flushed(a[0] - origin) + b[1] * exp_flushed(b[0] - origin)

    def finish(self, state: Values, count: Any) -> Values:
        return (T.Select(T.abs(state[0]) == infinity(), state[0], state[0] + cuda("logf", state[1])),)

    def _peak(self, values: Values) -> tuple[Any, Any]:
        peak = pin(pairwise(larger, values))
        return peak, pin(T.Select(peak == -infinity(), T.float32(0), peak))


@dataclass(frozen=True)
class Logits(Exponentials):
    """The peak, the logarithm of the sum of exp(x - peak), and if it ``smooths`` the mean."""

    smooths: bool = False

    def empty(self) -> Values:
        return (*super().empty(), T.float32(0))[: 2 + self.smooths]

    def absorb(self, state: Values, values: Values, position: Position) -> Values:
        return (
            *super().absorb(state, values, position),
            *(s + pairwise(operator.add, values) for s in state[2:]),
        )

    def merge(self, a: Values, b: Values) -> Values:
        return (*super().merge(a, b), *map(operator.add, a[2:], b[2:]))

    def finish(self, state: Values, count: Any) -> Values:
        return state[0], cuda("logf", state[1]), *(total / count for total in state[2:])


@dataclass(frozen=True)
class Losses(Reducer):
    """A sum of losses and how many of them count. It only merges states."""

    averages: bool = False

    def empty(self) -> Values:
        return (T.float32(0),) * 2

    def merge(self, a: Values, b: Values) -> Values:
        return a[0] + b[0], a[1] + b[1]

    def finish(self, state: Values, count: Any) -> Values:
        return (state[0] / state[1], state[1]) if self.averages else (state[0],)


def _is_set(fold: Fold, value: Any) -> Any:
    return T.cast(convert(value, "bool"), "int32")


def _size(fold: Fold, value: Any) -> Any:
    return T.abs(value)


_COUNT = partial(Fold, lift=_is_set, held_as="int64")

REDUCERS: dict[str, Callable[..., Reducer]] = {
    "sum": Fold,
    "mean": partial(Fold, close=lambda fold, total, count: total / count),
    "prod": partial(Fold, combine=operator.mul, start=1),
    "amax": partial(Fold, combine=larger, start="lowest"),
    "amin": partial(Fold, combine=smaller, start="highest"),
    "count_nonzero": _COUNT,
    "any": partial(_COUNT, close=lambda fold, found, count: T.Select(found == 0, 0, 1)),
    "all": partial(
        _COUNT,
        lift=lambda fold, v: 1 - _is_set(fold, v),
        close=lambda fold, zeros, count: T.Select(zeros == 0, 1, 0),
    ),
    "norm_1": partial(Fold, lift=_size),
    "norm_2": partial(
        Fold, lift=lambda fold, v: v * v, close=lambda fold, total, count: cuda("sqrtf", total)
    ),
    "norm_max": partial(Fold, combine=larger, lift=_size),
    "norm_min": partial(Fold, combine=smaller, start="highest", lift=_size),
    "norm": partial(
        Fold,
        lift=lambda fold, v: cuda("powf", T.abs(v), fold.number),
        close=lambda fold, total, count: cuda("powf", wide(total), 1 / fold.number),
    ),
    "argmax": Extreme,
    "argmin": partial(Extreme, lowest=True),
    "var": Spread,
    "std": partial(Spread, root=True),
    "logsumexp": Exponentials,
    "logits": Logits,
    "smoothed_logits": partial(Logits, smooths=True),
    "loss_sum": Losses,
    "loss_mean": partial(Losses, averages=True),
}

COSTLY = frozenset({"argmax", "argmin", "var", "std"})
"""Their states are large and slow to merge, so a thread takes fewer columns and more of each."""

MOST_WORDS = 3
"""The size of the largest state, in 32-bit words."""
