"""The functions that take one total along an axis and then make each element from it."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tileops.reduction.kernels.reducers import Exponentials, Fold, Reducer, Values
from tileops.tiles import pin
from tileops.tiles.maths import QUICK, exp_flushed, maths_for, rounded, wide


class Variant(NamedTuple):
    """The facts of a call that a program is compiled for; see `SoftmaxCall`."""

    form: str
    dtype: str
    cast: str
    vector: int
    overlap: bool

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

    def element(self, values: Values, constants: Values) -> Any:
        return exp_flushed(values[0] - constants[0]) * constants[1]


class _LogSoftmax(Form):
    def constants(self, total: Values) -> Values:
        return total[0], pin(maths_for(self.variant.cast).log(total[1]))

    def element(self, values: Values, constants: Values) -> Any:
        return pin(values[0] - constants[0]) - constants[1]


class _SoftmaxBwd(Form):
    inputs = 2
    reducer = Fold("float32")

    def term(self, values: Values) -> Any:
        return values[0] * values[1]

    def constants(self, total: Values) -> Values:
        return total

    def element(self, values: Values, constants: Values) -> Any:
        return values[0] * values[1] - values[1] * constants[0]


class _LogSoftmaxBwd(_SoftmaxBwd):
    def term(self, values: Values) -> Any:
        return values[0]

    def element(self, values: Values, constants: Values) -> Any:
        return values[0] - exp_flushed(values[1]) * constants[0]


FORMS: dict[str, type[Form]] = {
    "softmax": Form,
    "log_softmax": _LogSoftmax,
    "softmax_bwd": _SoftmaxBwd,
    "log_softmax_bwd": _LogSoftmaxBwd,
}
