"""Inputs that show what standard normal ones hide, at magnitudes that an op can bear.

Beside standard normal values ``eps`` is nothing, no exponential overflows, and few lie in an activation's
tail. All values are drawn on the CPU, so that a failure on a GPU can be studied without one.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from tileops.core import Op, accuracy
from tileops.core.tensors import Inputs, as_tuple
from tileops.manifest import check_contents
from tileops.testing.calls import Call
from tileops.testing.subject import copies

# An output stays this many times inside its dtype's normal range, which leaves room for intermediates.
_ROOM = 16
# The error of a float32 truth has to fit this many times into the allowance, since a kernel's adds to it.
# The later margins are for an output that misses the first on ordinary inputs too.
_TRUTH_MARGINS = (4, 2, 1)
_BACK_OFF = 0.75
_LEAST_EXPONENT = 2**-8
_FP8_EXPONENTS = (-3, 5)
_TAIL = (-4.0, -2.5)
_NARROW = (torch.float16, torch.bfloat16)
_WIDE = (torch.float32, torch.float64)


@dataclass(frozen=True)
class Distribution:
    """A change to a call's ordinary inputs.

    Attributes:
        change: Gives an input's values, from its ordinary ones in float32 and an exponent.
        exponent: The power of two by which values are scaled, if the op can bear that much. With 0, the
            change is no scaling, and applies only to inputs for which the spec states no ``values``.
        reach: Which of the `changeable` inputs it changes: all, the first, or those of the first's shape.
    """

    name: str
    change: Callable[[Tensor, float], Tensor]
    exponent: float = 0
    reach: Literal["all", "first", "alike"] = "all"

    def exponents(self) -> Iterator[float]:
        """Yield the exponent, and then ever milder ones."""
        exponent = self.exponent
        yield exponent
        while abs(exponent := exponent * _BACK_OFF) >= _LEAST_EXPONENT:
            yield exponent


def _scaled(values: Tensor, exponent: float) -> Tensor:
    return values * math.pow(2, exponent)


def _graded(values: Tensor, exponent: float) -> Tensor:
    """Shrink the last quarter of the rows, each more than the one before it.

    The others keep the output's mean size near their own, since no row is allowed more than the mean is.
    """
    rows = values.shape[:-1]
    share = torch.linspace(-3, 1, rows.numel()).clamp(min=0)
    return values * (share * exponent).exp2().view(*rows, 1) if rows else values


def _in_the_tail(values: Tensor, exponent: float) -> Tensor:
    """The values have few bits: tensor cores truncate each product, which adds up where all have one sign."""
    low, high = _TAIL
    return ((low + high) / 2 + (high - low) / 2 * torch.erf(values * math.sqrt(0.5))).bfloat16()


def _starting_with(value: float, values: Tensor, exponent: float) -> Tensor:
    return values.flatten().index_fill(0, torch.tensor(0), value).view(values.shape)


DISTRIBUTIONS = (
    Distribution("small", _scaled, -10),
    Distribution("large", _scaled, 4),
    Distribution("outlying", _scaled, 8, "first"),
    Distribution("graded", _graded, -8, "alike"),
    Distribution("tail", _in_the_tail),
)
NON_FINITE = tuple(
    Distribution(str(value), partial(_starting_with, value), reach="first")
    for value in (math.nan, math.inf, -math.inf)
)


@dataclass(frozen=True)
class Draw:
    """The values of a call's inputs: ordinary ones, or those of a distribution at an exponent."""

    inputs: Inputs
    distribution: Distribution | None = None
    exponent: float = 0

    def __str__(self) -> str:
        name = "ordinary" if self.distribution is None else self.distribution.name
        return f"{name} inputs" + (f" (2**{self.exponent:.3g})" if self.exponent else "")


@dataclass(frozen=True)
class Sampler:
    """Draws the inputs of one call."""

    op: Op
    call: Call
    device: str
    _draws: dict[Distribution, Draw | None] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def ordinary(self) -> Draw:
        return Draw([t if t is None else t.to(self.device) for t in self._on_cpu])

    def draw(self, distribution: Distribution) -> Draw | None:
        """Return the most extreme inputs of that distribution that the op can bear, if there are any."""
        if distribution not in self._draws:
            draws = (self.changed(distribution, exponent) for exponent in distribution.exponents())
            self._draws[distribution] = next(filter(self.bears, filter(None, draws)), None)
        return self._draws[distribution]

    def changed(self, distribution: Distribution, exponent: float) -> Draw | None:
        """Return inputs of that distribution, unless it changes none or breaks what the spec requires."""
        positions = changeable(self.call, scaling=exponent != 0)
        if distribution.reach == "first":
            positions = positions[:1]
        elif distribution.reach == "alike":
            positions = [at for at in positions if self._on_cpu[at].shape == self._on_cpu[positions[0]].shape]
        inputs = list(self.ordinary.inputs)
        for at in positions:
            inputs[at] = _changed(self._on_cpu[at], distribution, exponent).to(self.device)
        if not positions or (
            any(self.call.spec.inputs[at].requires for at in positions) and not self.meets(inputs)
        ):
            return None
        return Draw(inputs, distribution, exponent)

    def meets(self, inputs: Inputs) -> bool:
        """Whether the inputs meet the spec's ``requires``."""
        try:
            check_contents(self.call.binding, dict(zip(self.call.binding.inputs, inputs, strict=True)))
        except ValueError:
            return False
        return True

    def bears(self, draw: Draw) -> bool:
        """Whether a sound kernel can be held to the truth on these inputs.

        An output has to stay in its dtype's range, if it does on ordinary inputs. And the truth has to be
        true: float32 cannot resolve, for example, the softmax of scores in the tens of thousands.
        """
        if draw.distribution in NON_FINITE:
            return True
        inputs, shrunk = draw.inputs, draw.exponent < 0
        owns = self.results(inputs)
        if any(
            _in_range(ordinary, shrunk) and not _in_range(own, shrunk)
            for own, ordinary in zip(owns, self._ordinary_results, strict=True)
        ):
            return False
        return all(map(operator.ge, self._margins(inputs, owns), self._ordinary_margins))

    def results(self, inputs: Inputs) -> list[Any]:
        """Return the reference's outputs, and then the inputs that it writes."""
        given = copies(inputs)
        with accuracy.without_tf32():
            return [*as_tuple(self.op.reference(*given), 0), *(given[at] for at in self.call.mutated)]

    def _margins(self, inputs: Inputs, owns: list[Any]) -> list[int]:
        """For each result, the largest of `_TRUTH_MARGINS` that its truth has, or else 0."""
        if any(t is not None and t.dtype in _NARROW for t in inputs):  # Else the truth is in float64.
            # Some of torch's functions refuse float64 beside a narrower `dtype`.
            with suppress(RuntimeError):
                truths, exacts = (self.results(_widened(inputs, wide)) for wide in _WIDE)
                return list(map(_margin, owns, truths, exacts))
        return [_TRUTH_MARGINS[0]] * len(owns)

    @cached_property
    def _on_cpu(self) -> list[Any]:
        return self.call.inputs("cpu")

    @cached_property
    def _ordinary_results(self) -> list[Any]:
        return self.results(self.ordinary.inputs)

    @cached_property
    def _ordinary_margins(self) -> list[int]:
        return self._margins(self.ordinary.inputs, self._ordinary_results)


def changeable(call: Call, *, scaling: bool = True) -> list[int]:
    """The positions of the inputs that a distribution changes: the floats of which the spec says nothing.

    Scaling keeps a sign, so it also applies to a first float whose ``values`` are stated, such as that of a
    logarithm; and to the integers of a call without floats.
    """
    dtypes = {at: meta.dtype for at, meta in enumerate(call.binding.inputs.values()) if meta is not None}
    free = [at for at in dtypes if not (call.spec.inputs[at].values or call.spec.inputs[at].requires)]
    floats = [at for at, dtype in dtypes.items() if dtype.is_floating_point]
    if floats or not scaling:
        return [at for at in floats if at in free or (scaling and at == floats[0])]
    return [at for at in free if dtypes[at] != torch.bool and not dtypes[at].is_complex]


def _changed(tensor: Tensor, distribution: Distribution, exponent: float) -> Tensor:
    if not tensor.is_floating_point():  # Ordinary integers are below 100.
        return tensor * (torch.iinfo(tensor.dtype).max // 100) if exponent > 0 else tensor.sign()
    if tensor.itemsize == 1:
        exponent = min(max(exponent, _FP8_EXPONENTS[0]), _FP8_EXPONENTS[1])
    return distribution.change(tensor.float(), exponent).to(tensor.dtype)


def _widened(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return [t.to(dtype) if t is not None and t.dtype in (*_NARROW, torch.float32) else t for t in inputs]


def _in_range(output: Tensor | None, shrunk: bool) -> bool:
    """Whether the largest element is well below overflow and, if the inputs were shrunk, above underflow."""
    if output is None or not output.is_floating_point() or output.itemsize == 1 or not output.numel():
        return True
    info = torch.finfo(output.dtype)
    return (info.tiny * _ROOM if shrunk else 0) <= float(output.abs().max()) <= info.max / _ROOM


def _margin(own: Tensor | None, truth: Any, exact: Any) -> int:
    if own is None or exact.dtype != torch.float64:
        return _TRUTH_MARGINS[0]
    error = (exact - truth).nan_to_num(0.0, 0.0, 0.0)
    for margin in _TRUTH_MARGINS:
        with suppress(accuracy.AccuracyError):
            accuracy.check((truth + margin * error).to(own.dtype), truth, own)
            return margin
    return 0
