"""The functions that take one total along an axis and then make each element from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tileops.reduction.kernels.reducers import Exponentials, Fold, Reducer, Values
from tileops.tiles import T, pin
from tileops.tiles.maths import QUICK, exp_flushed, maths_for, not_a_number, rounded, wide


class Variant(NamedTuple):
    """The facts of a call that a program is compiled for; see `SoftmaxCall`.

    Attributes:
        labels: For cross-entropy, the dtypes of the classes and the loss, and the reduction.
    """

    form: str
    dtype: str
    cast: str
    vector: int
    overlap: bool
    labels: tuple[str, str, str] | None = None

    @property
    def inputs(self) -> int:
        return FORMS[self.form].inputs


@dataclass(frozen=True)
class Form:
    """Softmax. The others change the term of the total, what is worked out from it, or the element."""

    variant: Variant
    inputs: ClassVar[int] = 1
    reducer: ClassVar[Reducer] = Exponentials("float32")

    def values(self, elements: Values) -> Values:
        # Every 16-bit float is a float32 as it stands.
        return [
            pin(wide(e) if self.variant.cast == "float32" else rounded(e, self.variant.cast))
            for e in elements
        ]

    def term(self, values: Values) -> Any:
        return values[0]

    def constants(self, total: Values) -> Values:
        return total[0], pin(QUICK.divide(1, total[1]))

    def element(self, values: Values, constants: Values, at: Callable[[Any], Any]) -> Any:
        """Return one element. ``at(column)`` says whether it is in that column."""
        return exp_flushed(values[0] - constants[0]) * constants[1]


class _LogSoftmax(Form):
    def constants(self, total: Values) -> Values:
        return total[0], pin(maths_for(self.variant.cast).log(total[1]))

    def element(self, values: Values, constants: Values, at: Callable[[Any], Any]) -> Any:
        return pin(values[0] - constants[0]) - constants[1]


class _SoftmaxBwd(Form):
    inputs = 2
    reducer = Fold("float32")

    def term(self, values: Values) -> Any:
        return values[0] * values[1]

    def constants(self, total: Values) -> Values:
        return total

    def element(self, values: Values, constants: Values, at: Callable[[Any], Any]) -> Any:
        return values[1] * (values[0] - constants[0])


class _LogSoftmaxBwd(_SoftmaxBwd):
    def term(self, values: Values) -> Any:
        return values[0]

    def element(self, values: Values, constants: Values, at: Callable[[Any], Any]) -> Any:
        return values[0] - exp_flushed(values[1]) * constants[0]


@dataclass(frozen=True)
class CrossEntropyBwd(Form):
    """``scale`` times the softmax less the smoothed one-hot row of ``label``."""

    label: Any = None
    scale: Any = None
    smoothing: Any = None
    classes: Any = None

    def constants(self, total: Values) -> Values:
        level = pin(self.scale * self.smoothing / wide(self.classes))
        return total[0], pin(self.scale / total[1]), level, pin(level + self.scale * (1 - self.smoothing))

    def element(self, values: Values, constants: Values, at: Callable[[Any], Any]) -> Any:
        wanted = T.Select(at(self.label), constants[3], constants[2])
        return exp_flushed(values[0] - constants[0]) * constants[1] - wanted


def for_label(label: Any, classes: Any, ignore_index: Any, value: Any) -> Any:
    """Return ``value``; but 0 for a row that is ignored, and NaN for one whose class is out of range."""
    known = T.Select(T.And(label >= 0, label < classes), value, not_a_number())
    return T.Select(label == ignore_index, T.float32(0), known)


FORMS: dict[str, type[Form]] = {
    "softmax": Form,
    "log_softmax": _LogSoftmax,
    "softmax_bwd": _SoftmaxBwd,
    "log_softmax_bwd": _LogSoftmaxBwd,
    "cross_entropy_bwd": CrossEntropyBwd,
}
