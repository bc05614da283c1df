"""The reduction operators. Each has a state of a few values, which accumulates elements and merges."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tileops.tiles import Expr, T, pin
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
    upcast,
)
from tileops.tiles.reduce import State, Values, alloc_state

IndexOf = Callable[[int], Expr]
"""Maps the number of an element among those passed to its int64 index along the axis."""


@dataclass(frozen=True)
class Reducer:
    """A reduction that computes in ``dtype``. ``param`` is a launch argument, such as the order of a norm."""

    dtype: str
    param: Expr = None

    def identity(self) -> Values:
        """Return the state of no elements, which also gives the dtype of each of its values."""
        raise NotImplementedError

    def state_of(self, elements: Values) -> Values:
        """Return the state of a few elements."""
        raise NotImplementedError

    def merge(self, a: Values, b: Values) -> Values:
        """Return the state of the elements of two states, which may come in either order."""
        raise NotImplementedError

    def update(self, state: Values, elements: Values, index_of: IndexOf) -> Values:
        """Return the state after elements that come later than all of its own."""
        return self.merge(state, [pin(value) for value in self.state_of(elements)])

    def finalize(self, state: Values, count: Expr) -> Values:
        """Return the results, given the number of elements as a float."""
        return state

    def alloc(self, columns: int = 1) -> State:
        """Allocate a thread's accumulator, with an empty state for each of its columns."""
        return alloc_state(self.identity(), self.merge, columns)

    def accumulate(self, state: State, elements: Values, index_of: IndexOf = int, column: int = 0) -> None:
        """`update` an accumulator in place. Only argmax and argmin need ``index_of``."""
        state.set(self.update(state.get(column), elements, index_of), column)


def _tree_reduce(combine: Callable[[Expr, Expr], Expr], values: Values) -> Expr:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(_tree_reduce(combine, values[:half]), _tree_reduce(combine, values[half:]))


def _limit(dtype: str, *, lowest: bool) -> Expr:
    if is_float(dtype):
        return -infinity() if lowest else infinity()
    return T.min_value(dtype) if lowest else T.max_value(dtype)


@dataclass(frozen=True)
class TransformReduce(Reducer):
    """``epilogue(combine(transform(x0), transform(x1), ...))``, with a state of one value.

    Attributes:
        initial: The identity of ``combine``: a number, ``lowest`` or ``highest``.
        transform: A function of an element and ``param``.
        epilogue: A function of the total, the number of elements and ``param``.
        accumulator_dtype: The dtype of the state, where that is not ``dtype``.
    """

    combine: Callable[[Expr, Expr], Expr] = operator.add
    initial: int | str = 0
    transform: Callable[[Expr, Expr], Expr] = lambda x, param: x
    epilogue: Callable[[Expr, Expr, Expr], Expr] = lambda total, count, param: total
    accumulator_dtype: str | None = None

    def identity(self) -> Values:
        dtype = self.accumulator_dtype or self.dtype
        if isinstance(self.initial, str):
            return (_limit(dtype, lowest=self.initial == "lowest"),)
        return (T.cast(self.initial, dtype),)

    def state_of(self, elements: Values) -> Values:
        total = _tree_reduce(self.combine, [self.transform(x, self.param) for x in elements])
        return (T.cast(total, self.accumulator_dtype or self.dtype),)

    def merge(self, a: Values, b: Values) -> Values:
        return (self.combine(a[0], b[0]),)

    def finalize(self, state: Values, count: Expr) -> Values:
        return (self.epilogue(state[0], count, self.param),)


@dataclass(frozen=True)
class ArgReduce(Reducer):
    """Argmax or argmin: the best value and its index. NaN beats any number, and the first of equals wins."""

    minimum: bool = False

    def identity(self) -> Values:
        return _limit(self.dtype, lowest=not self.minimum), T.max_value("int64")

    def update(self, state: Values, elements: Values, index_of: IndexOf) -> Values:
        if len(elements) > 4:  # An index has 64 bits, so the best of many is first found with 32-bit ones.
            best, number = self._first_best([elements[0], T.int32(0)], elements[1:], lambda i: T.int32(i + 1))
            return self._first_best(state, [best], lambda _: index_of(number))
        return self._first_best(state, elements, index_of)

    def _first_best(self, state: Values, elements: Values, index_of: IndexOf) -> Values:
        best, index = state
        better_of = smaller if self.minimum else larger
        for i, element in enumerate(elements):
            previous = best
            best = pin(better_of(best, element))
            unchanged = _branchless_or(best == previous, _is_nan(previous))
            index = pin(T.Select(unchanged, index, pin(index_of(i))))
        return best, index

    def merge(self, a: Values, b: Values) -> Values:
        value_a, index_a = a
        value_b, index_b = b
        tie = T.Select(_is_nan(value_a), _is_nan(value_b), value_a == value_b)
        b_is_better = _branchless_or(
            value_b < value_a if self.minimum else value_b > value_a, _is_nan(value_b)
        )
        b_wins = pin(T.Select(pin(tie), index_b < index_a, pin(b_is_better)))
        return T.Select(b_wins, value_b, value_a), T.Select(b_wins, index_b, index_a)

    def finalize(self, state: Values, count: Expr) -> Values:
        # If nothing was better than the identity, all elements equal it.
        _, index = state
        return (T.Select(index == T.max_value("int64"), T.int64(0), index),)


def _branchless_or(a: Expr, b: Expr) -> Expr:
    return (pin(T.cast(a, "int32")) | pin(T.cast(b, "int32"))) != 0


def _is_nan(value: Expr) -> Expr:
    return T.isnan(value) if is_float(value.dtype) else T.bool(False)


@dataclass(frozen=True)
class Welford(Reducer):
    """A count, a mean, and M2, the sum of squares about that mean, so that a large mean cancels nothing.

    The results are the variance, or with ``sqrt`` its root, and the mean. ``param`` is Bessel's correction.
    """

    sqrt: bool = False

    def identity(self) -> Values:
        return (T.float32(0),) * 3

    def state_of(self, elements: Values) -> Values:
        # There are a power of two of them, so the mean of equal values is exact.
        mean = pin(_tree_reduce(operator.add, elements) * (1 / len(elements)))
        return T.float32(len(elements)), mean, sum((x - mean) * (x - mean) for x in elements)

    def merge(self, a: Values, b: Values) -> Values:
        count_a, mean_a, m2_a = a
        count_b, mean_b, m2_b = b
        count = pin(count_a + count_b)
        delta = pin(mean_b - mean_a)
        step = pin(delta * T.Select(count_a == 0, T.float32(1), QUICK.divide(count_b, count)))
        mean = T.Select(T.abs(delta) < infinity(), mean_a + step, mean_a + mean_b)
        return count, mean, m2_a + m2_b + step * (delta * count_a)

    def finalize(self, state: Values, count: Expr) -> Values:
        _, mean, m2 = state
        degrees_of_freedom = T.Select(count > 0, larger(count - self.param, T.float32(0)), count)
        variance = Precise().divide(m2, degrees_of_freedom)
        # The variance of no elements is NaN, and so is their mean.
        return cuda("sqrtf", variance) if self.sqrt else variance, T.Select(count > 0, mean, variance)


@dataclass(frozen=True)
class OnlineSoftmax(Reducer):
    """The running maximum, and the sum of ``exp(x - maximum)``. The result is the log-sum-exp."""

    def identity(self) -> Values:
        return -infinity(), T.float32(0)

    def update(self, state: Values, elements: Values, index_of: IndexOf) -> Values:
        old_max, old_sum = state[:2]
        new_max, safe_max = _maximum([old_max, *elements])
        added = _tree_reduce(operator.add, [exp_flushed(x - safe_max) for x in elements])
        return new_max, old_sum * exp_flushed(old_max - safe_max) + added

    def merge(self, a: Values, b: Values) -> Values:
        max_a, sum_a = a[:2]
        max_b, sum_b = b[:2]
        new_max, safe_max = _maximum([max_a, max_b])
        return new_max, sum_a * exp_flushed(max_a - safe_max) + sum_b * exp_flushed(max_b - safe_max)

    def finalize(self, state: Values, count: Expr) -> Values:
        maximum, exp_sum = state
        return (T.Select(T.abs(maximum) == infinity(), maximum, maximum + cuda("logf", exp_sum)),)


def _maximum(values: Values) -> tuple[Expr, Expr]:
    """Return the maximum, and the same with 0 for -inf, which can be subtracted without giving NaN."""
    maximum = pin(_tree_reduce(larger, values))
    return maximum, pin(T.Select(maximum == -infinity(), T.float32(0), maximum))


@dataclass(frozen=True)
class LogitStatistics(OnlineSoftmax):
    """What cross-entropy needs of a row: its maximum, and the log of its sum of ``exp(x - maximum)``."""

    def finalize(self, state: Values, count: Expr) -> Values:
        maximum, exp_sum = state[:2]
        return maximum, cuda("logf", exp_sum)


@dataclass(frozen=True)
class SmoothedLogitStatistics(LogitStatistics):
    """The same, and the row's mean, for label smoothing."""

    def identity(self) -> Values:
        return *super().identity(), T.float32(0)

    def update(self, state: Values, elements: Values, index_of: IndexOf) -> Values:
        return *super().update(state, elements, index_of), state[2] + _tree_reduce(operator.add, elements)

    def merge(self, a: Values, b: Values) -> Values:
        return *super().merge(a, b), a[2] + b[2]

    def finalize(self, state: Values, count: Expr) -> Values:
        return *super().finalize(state, count), state[2] / count


@dataclass(frozen=True)
class LossSum(Reducer):
    """A sum of losses, and the number of rows that are not ignored. It only merges states."""

    mean: bool = False

    def identity(self) -> Values:
        return (T.float32(0),) * 2

    def merge(self, a: Values, b: Values) -> Values:
        return a[0] + b[0], a[1] + b[1]

    def finalize(self, state: Values, count: Expr) -> Values:
        total, rows = state
        return (total / rows, rows) if self.mean else (total,)


def _is_nonzero(x: Expr, param: Expr) -> Expr:
    return T.cast(convert(x, "bool"), "int32")


def _magnitude(x: Expr, param: Expr) -> Expr:
    return T.abs(x)


_Count = partial(TransformReduce, transform=_is_nonzero, accumulator_dtype="int64")

REDUCERS: dict[str, Callable[..., Reducer]] = {
    "sum": TransformReduce,
    "mean": partial(TransformReduce, epilogue=lambda total, count, param: total / count),
    "prod": partial(TransformReduce, combine=operator.mul, initial=1),
    "amax": partial(TransformReduce, combine=larger, initial="lowest"),
    "amin": partial(TransformReduce, combine=smaller, initial="highest"),
    "count_nonzero": _Count,
    "any": partial(_Count, epilogue=lambda nonzeros, count, param: T.Select(nonzeros == 0, 0, 1)),
    "all": partial(
        _Count,
        transform=lambda x, param: 1 - _is_nonzero(x, param),
        epilogue=lambda zeros, count, param: T.Select(zeros == 0, 1, 0),
    ),
    "norm_1": partial(TransformReduce, transform=_magnitude),
    "norm_2": partial(
        TransformReduce,
        transform=lambda x, order: x * x,
        epilogue=lambda total, count, order: cuda("sqrtf", total),
    ),
    "norm_max": partial(TransformReduce, combine=larger, transform=_magnitude),
    "norm_min": partial(TransformReduce, combine=smaller, initial="highest", transform=_magnitude),
    "norm": partial(
        TransformReduce,
        transform=lambda x, order: cuda("powf", T.abs(x), order),
        epilogue=lambda total, count, order: cuda("powf", upcast(total), 1 / order),
    ),
    "argmax": ArgReduce,
    "argmin": partial(ArgReduce, minimum=True),
    "var": Welford,
    "std": partial(Welford, sqrt=True),
    "logsumexp": OnlineSoftmax,
    "logits": LogitStatistics,
    "smoothed_logits": SmoothedLogitStatistics,
    "loss_sum": LossSum,
    "loss_mean": partial(LossSum, mean=True),
}

LARGE_STATES = frozenset({"argmax", "argmin", "var", "std"})
"""The reducers whose states are large and slow to merge, so a thread takes fewer columns and more of each."""

MAX_STATE_WORDS = 3
"""The size of the largest state, in 32-bit words."""
