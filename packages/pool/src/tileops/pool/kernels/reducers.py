"""What a thread does with the elements that it gathers, in either pass."""

from collections.abc import Sequence

from tileops.pool.kernels.arguments import Variant
from tileops.pool.kernels.geometry import Place
from tileops.tiles import Buffer, Expr, T, macro, maths, pin
from tileops.tiles.reduce import State, Values, alloc_state
from tileops.tiles.strided import View


class Reducer:
    """A sum, which the others change. An accumulator has one or two values, as have loads and stores."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self._divide = maths.maths_for(variant.dtype).divide

    def padding(self) -> Expr:
        """Return an element that changes no accumulator, to stand for one outside the source."""
        return T.float32(0)

    def initial(self, target: Place) -> Values:
        return [self.padding()]

    def accumulate(self, state: Values, loaded: Values, source: Place, target: Place) -> Values:
        return self.merge(state, [maths.upcast(loaded[0])])

    def merge(self, one: Values, other: Values) -> Values:
        return [one[0] + other[0]]

    def finalize(self, state: Values, target: Place) -> Values:
        return state

    def alloc(self, target: Place) -> State:
        return alloc_state(self.initial(target), self.merge, self.variant.vector)


class _Mean(Reducer):
    def finalize(self, state: Values, target: Place) -> Values:
        return [self._divide(state[0], target.divisor)]


class _MeanBwd(Reducer):
    def accumulate(self, state: Values, loaded: Values, source: Place, target: Place) -> Values:
        return [state[0] + self._divide(maths.upcast(loaded[0]), source.divisor)]


class _Max(Reducer):
    def padding(self) -> Expr:
        return -maths.infinity()

    def merge(self, one: Values, other: Values) -> Values:
        return [maths.larger(one[0], other[0])]


class _Argmax(_Max):
    """As in torch, the first of equal maxima wins, and the last NaN."""

    def initial(self, target: Place) -> Values:
        return [self.padding(), target.first_position]

    def accumulate(self, state: Values, loaded: Values, source: Place, target: Place) -> Values:
        value = pin(maths.upcast(loaded[0]))
        wins = T.Or(value > state[0], T.isnan(value))
        return [maths.larger(state[0], value), T.Select(wins, source.position, state[1])]

    def merge(self, one: Values, other: Values) -> Values:
        (value, position), (rival, place) = one, other
        as_number = T.Or(rival > value, T.And(rival == value, place < position))
        as_nan = T.And(T.isnan(rival), T.Or(T.Not(T.isnan(value)), place > position))
        return [maths.larger(value, rival), T.Select(T.Or(as_number, as_nan), place, position)]


class _MaxBwd(Reducer):
    def accumulate(self, state: Values, loaded: Values, source: Place, target: Place) -> Values:
        grad, index = loaded
        return [
            T.Select(self.variant.as_index(index) == target.position, state[0] + maths.upcast(grad), state[0])
        ]


def reducer_for(variant: Variant) -> Reducer:
    kinds = {"mean": _Mean, "max": _Max, "argmax": _Argmax, "mean_bwd": _MeanBwd, "max_bwd": _MaxBwd}
    return kinds[variant.reduction](variant)


def alloc_vectors(views: Sequence[View]) -> list[Buffer]:
    """Return registers for one vector of each tensor."""
    return [T.alloc_local((int(view.vectors.shape[1]),), view.vectors.dtype) for view in views]


def accumulate_vector(
    reducer: Reducer, state: State, loaded: Sequence[Buffer], start: int, source: Place, target: Place
) -> None:
    """Accumulate the vector of ``inner`` that lies in the registers ``loaded``, from ``start`` on."""
    for column in state.columns:
        elements = [registers[start + column] for registers in loaded]
        state.set(reducer.accumulate(state.get(column), elements, source, target), column)


@macro
def finalize_vector(
    reducer: Reducer, state: State, results: Sequence[Buffer], start: int, target: Place
) -> None:
    """Write the results for a vector of ``inner`` to the registers ``results``, from ``start`` on."""
    for column in state.columns:
        values = reducer.finalize(state.get(column), target)
        for i in tuple(range(len(results))):
            results[i][start + column] = T.cast(values[i], results[i].dtype)


@macro
def load_if(valid: Expr, views: Sequence[View], offset: Expr, padding: Expr) -> list[Buffer]:
    """Return a vector of each tensor, or else of ``padding``. Predicated loads still overlap."""
    loaded = alloc_vectors(views)
    for i in tuple(range(len(views))):
        for v in T.vectorized(loaded[i].shape[0]):
            loaded[i][v] = T.cast(padding, loaded[i].dtype)
        if valid:
            views[i].load((offset,), loaded[i])
    return loaded


@macro
def store_if(valid: Expr, views: Sequence[View], offset: Expr, results: Sequence[Buffer]) -> None:
    if valid:
        for i in tuple(range(len(views))):
            views[i].store((offset,), results[i])
