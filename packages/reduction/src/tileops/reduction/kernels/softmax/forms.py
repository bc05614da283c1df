"""The arithmetic of softmax, log-softmax and their gradients: a reduction, and then each element."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tileops.reduction.kernels.call_spec import SoftmaxCall
from tileops.reduction.kernels.common.reducers import OnlineSoftmax, Reducer, TransformReduce
from tileops.tiles import Expr, pin
from tileops.tiles.host import dtype_name
from tileops.tiles.maths import QUICK, exp_flushed, maths_for, rounded, upcast
from tileops.tiles.reduce import Values


class SoftmaxVariant(NamedTuple):
    """What a softmax kernel is compiled for; see `SoftmaxCall`.

    Attributes:
        vector: The elements that a thread loads at once.
        pdl: Whether it uses programmatic dependent launch.
    """

    form: str
    dtype: str
    cast: str
    vector: int
    pdl: bool

    @classmethod
    def of(cls, call: SoftmaxCall, vector: int) -> "SoftmaxVariant":
        return cls(call.form, dtype_name(call.dtype), dtype_name(call.cast), vector, pdl=call.arch >= 90)

    @property
    def inputs(self) -> int:
        return FORMS[self.form].inputs


@dataclass(frozen=True)
class SoftmaxForm:
    """Softmax itself, which the other forms override. ``values`` have one element of each input."""

    variant: SoftmaxVariant
    inputs: ClassVar[int] = 1
    reducer: ClassVar[Reducer] = OnlineSoftmax("float32")

    def converted(self, elements: Values) -> Values:
        """Return the ``values`` of elements as they were loaded."""
        cast = self.variant.cast
        return [pin(upcast(x) if cast == "float32" else rounded(x, cast)) for x in elements]

    def term(self, values: Values) -> Expr:
        """Return what the reduction accumulates."""
        return values[0]

    def statistics(self, state: Values) -> Values:
        """Return what `result` needs of the reduction, worked out once for the axis."""
        maximum, exp_sum = state
        return maximum, pin(QUICK.divide(1, exp_sum))

    def result(self, values: Values, statistics: Values) -> Expr:
        maximum, inverse_sum = statistics
        return exp_flushed(values[0] - maximum) * inverse_sum


class _LogSoftmax(SoftmaxForm):
    def statistics(self, state: Values) -> Values:
        maximum, exp_sum = state
        return maximum, pin(maths_for(self.variant.cast).log(exp_sum))

    def result(self, values: Values, statistics: Values) -> Expr:
        maximum, log_sum = statistics
        return pin(values[0] - maximum) - log_sum


class _SoftmaxBwd(SoftmaxForm):
    inputs = 2
    reducer = TransformReduce("float32")

    def term(self, values: Values) -> Expr:
        grad_y, y = values
        return grad_y * y

    def statistics(self, state: Values) -> Values:
        return state

    def result(self, values: Values, statistics: Values) -> Expr:
        grad_y, y = values
        return grad_y * y - y * statistics[0]


class _LogSoftmaxBwd(_SoftmaxBwd):
    def term(self, values: Values) -> Expr:
        grad_y, _ = values
        return grad_y

    def result(self, values: Values, statistics: Values) -> Expr:
        grad_y, y = values
        return grad_y - exp_flushed(y) * statistics[0]


FORMS: dict[str, type[SoftmaxForm]] = {
    "softmax": SoftmaxForm,
    "log_softmax": _LogSoftmax,
    "softmax_bwd": _SoftmaxBwd,
    "log_softmax_bwd": _LogSoftmaxBwd,
}
