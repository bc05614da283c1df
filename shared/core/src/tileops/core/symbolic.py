"""Numbers that remember how they were computed, so that host code can be traced once for all sizes.

A `Symbol` acts as the number that it has in the traced call. Arithmetic on it gives another symbol. A
comparison gives a plain bool and adds a guard: the trace holds for the sizes that compare the same way. Code
that needs the number itself, to hash it or to loop over it, makes the sizes that it came from static.
"""

import dataclasses
import operator
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

Launch = tuple[Callable[..., None], tuple[Any, ...]]

# The forms of symbols that are read from a tensor, or are given by a function that runs at each launch.
SIZE, STRIDE, ADDRESS, CALL = "size", "stride", "address", "call"
_FEW_VALUES = ("{} % {}", "{} & {}", "{}.bit_length()")


class Untraceable(Exception):
    """The call does something that a plan cannot repeat."""


@dataclasses.dataclass
class Trace:
    """What a traced call has done so far.

    Attributes:
        guards: Conditions in the order in which they were met, each with its outcome.
        static: The input and axis of each size whose value was needed.
        choices: What each ``kernel_for`` gave; a symbol where that depends on a token count.
        written: The inputs that it has written in place.
        complete: False once something was refused, even if the traced code caught the error.
    """

    guards: list[tuple["Symbol", bool]] = dataclasses.field(default_factory=list)
    static: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    launches: list[Launch] = dataclasses.field(default_factory=list)
    choices: list[Any] = dataclasses.field(default_factory=list)
    written: set[int] = dataclasses.field(default_factory=set)
    complete: bool = True
    cleanup: ExitStack = dataclasses.field(default_factory=ExitStack)


tracing: ContextVar[Trace | None] = ContextVar("tileops_tracing", default=None)


def refuse(what: str) -> Untraceable:
    if (trace := tracing.get()) is not None:
        trace.complete = False
    return Untraceable(what)


class Symbol:
    """A value, and the expression ``form.format(*operands)`` that gives it. ``positive`` is known for all."""

    __slots__ = ("form", "operands", "positive", "value")

    def __init__(self, value: Any, form: str, operands: tuple[Any, ...], positive: bool = False) -> None:
        self.value = value
        self.form = form
        self.operands = operands
        self.positive = positive

    # It passes `isinstance(x, int)` without being one: C code would read an int's value unseen.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __neg__(self) -> Any:
        return 0 - self  # type: ignore[operator]

    def __abs__(self) -> Any:
        return -self if self < 0 else self  # type: ignore[operator]

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def bit_length(self) -> Any:
        return Symbol(self.value.bit_length(), "{}.bit_length()", (self,))

    def __index__(self) -> int:
        return operator.index(concrete(self))

    def __int__(self) -> int:
        return int(concrete(self))

    def __float__(self) -> float:
        return float(concrete(self))

    def __hash__(self) -> int:
        return hash(concrete(self))

    def __repr__(self) -> str:
        return repr(concrete(self))


def value_of(number: Any) -> Any:
    """Return a number's value in the traced call, and add no guard."""
    return number.value if type(number) is Symbol else number


def _is_positive(number: Any) -> bool:
    return bool(number.positive if type(number) is Symbol else number > 0)


def _arithmetic(function: Callable[[Any, Any], Any], sign: str, reflected: bool) -> Callable[..., Any]:
    form = f"{{}} {sign} {{}}"
    neutral = {"+": 0, "*": 1}.get(sign) if reflected else {"+": 0, "-": 0, "*": 1, "//": 1}.get(sign)

    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        if type(other) is int and other == neutral and type(self.value) is int:
            return self
        left, right = (other, self) if reflected else (self, other)
        positive = sign in ("+", "*") and self.positive and _is_positive(other)
        return Symbol(function(value_of(left), value_of(right)), form, (left, right), positive)

    return method


def _comparison(function: Callable[[Any, Any], bool], sign: str) -> Callable[..., Any]:
    form = f"{{}} {sign} {{}}"

    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        outcome = function(self.value, value_of(other))
        known = other is self or (self.positive and type(other) is int and other <= 0)
        if not known:
            guard(Symbol(outcome, form, (self, other)))
        return outcome

    return method


for _name, _sign in {
    "add": "+", "sub": "-", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%", "pow": "**",
    "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^",
}.items():  # fmt: skip
    _function = getattr(operator, f"__{_name}__")
    setattr(Symbol, f"__{_name}__", _arithmetic(_function, _sign, reflected=False))
    setattr(Symbol, f"__r{_name}__", _arithmetic(_function, _sign, reflected=True))
for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    setattr(Symbol, f"__{_name}__", _comparison(getattr(operator, _name), _sign))


def guard(condition: Symbol) -> None:
    """Hold the trace to calls in which ``condition`` comes out as it does in this one."""
    if (trace := tracing.get()) is not None:
        trace.guards.append((condition, bool(condition.value)))


def concrete(value: Any) -> Any:
    """Return ``value`` without symbols, also in tuples and dataclasses, and hold the trace to them."""
    if type(value) is Symbol:
        _specialize(value)
        return value.value
    if tracing.get() is None:
        return value
    if isinstance(value, tuple):
        items = [concrete(item) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: concrete(getattr(value, name)) for name in fields})
    return value


def _specialize(symbol: Symbol) -> None:
    if (trace := tracing.get()) is None:
        return
    if symbol.form == ADDRESS:
        raise refuse("it needs the value of an address")
    if symbol.form == SIZE:
        trace.static.add(symbol.operands)
    elif symbol.form in (STRIDE, CALL, *_FEW_VALUES):
        guard(Symbol(True, "{} == {}", (symbol, symbol.value)))
    else:
        for operand in symbol.operands:
            if type(operand) is Symbol:
                _specialize(operand)


def at_launch(function: Callable[..., Any], *numbers: Any) -> Any:
    """Return ``function(*numbers)``. A plan calls it at each launch, where it would else trace through it."""
    if not any(type(number) is Symbol for number in numbers):
        return function(*numbers)
    token = tracing.set(None)
    try:
        return Symbol(function(*map(value_of, numbers)), CALL, (function, *numbers))
    finally:
        tracing.reset(token)


def setting(read: Callable[[], bool]) -> bool:
    """Return a global switch, such as torch's for TF32. A plan reads it at each call, as a guard."""
    value = read()
    guard(Symbol(value, CALL, (read,)))
    return value
