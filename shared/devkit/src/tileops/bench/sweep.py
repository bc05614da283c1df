"""Cases that nobody chose: sizes drawn at random, and those on both sides of a change of kernel."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from tileops.bench.case import Case
from tileops.core import dispatch
from tileops.testing import host

MAX_BYTES = 2**30
MAX_FLOPS = 2**41  # A few milliseconds on Hopper.
SECONDS = 0.03  # To time each implementation for. A cliff is far above the noise of that.
_MAX_DRAWS = 1000

Shape = dict[str, Any]
_Kernels = tuple[str, ...]


@dataclass(frozen=True)
class Size:
    """An axis from ``low`` to ``high``. Three shapes in four have multiples of ``step`` on all their axes."""

    low: int
    high: int
    step: int = 1

    def draw(self, generator: random.Random, aligned: bool) -> int:
        size = round(math.exp(generator.uniform(math.log(self.low), math.log(self.high))))
        return size + -size % self.step if aligned else size


def sweep(
    group: str, make: Callable[..., Case], axes: Mapping[str, Size | Sequence[Any]], count: int
) -> list[Case]:
    """Return ``count`` cases drawn log-uniformly, and then a pair for each threshold in selection.

    A shape of more than `MAX_BYTES` or `MAX_FLOPS` is drawn again. Thresholds are found by bisection along
    each `Size` of each drawn shape, for this GPU or else for Hopper. A change from some kernels to others
    counts once for each axis; one of tile sizes within a kernel does not count.

    Args:
        group: The group of the drawn cases, and their seed. The pairs are in "<group>, thresholds".
        make: Returns the case of a shape, which it takes as keywords.
        axes: For each keyword, a range or the values to choose from.
        count: How many cases to draw.
    """
    shapes = _drawn(random.Random(group), make, axes, count)
    pairs: dict[tuple[str, _Kernels, _Kernels], list[Shape]] = {}
    for shape, (name, axis) in itertools.product(shapes, axes.items()):
        if isinstance(axis, Size):
            for before, after, pair in _thresholds(make, shape, name, axis):
                pairs.setdefault((name, before, after), pair)
    cases: dict[str, Case] = {}
    for its_group, some in ((group, shapes), (f"{group}, thresholds", itertools.chain(*pairs.values()))):
        for shape in some:
            case = make(**shape)
            case.id, case.group = "-".join(f"{name}_{value}" for name, value in shape.items()), its_group
            cases.setdefault(case.id, case)
    return list(cases.values())


def _fits(case: Case) -> bool:
    return case.binding.bytes() <= MAX_BYTES and case.binding.flops() <= MAX_FLOPS


def _drawn(
    generator: random.Random, make: Callable[..., Case], axes: Mapping[str, Size | Sequence[Any]], count: int
) -> list[Shape]:
    shapes: list[Shape] = []
    for _ in range(_MAX_DRAWS * count):
        aligned = len(shapes) % 4 < 3
        shape = {
            name: axis.draw(generator, aligned) if isinstance(axis, Size) else generator.choice(axis)
            for name, axis in axes.items()
        }
        if shape not in shapes and _fits(make(**shape)):
            shapes.append(shape)
        if len(shapes) == count:
            return shapes
    raise ValueError(f"only {len(shapes)} of {count} shapes fit in {MAX_BYTES} bytes and {MAX_FLOPS} FLOPs")


def _thresholds(
    make: Callable[..., Case], shape: Shape, name: str, axis: Size
) -> Iterator[tuple[_Kernels, _Kernels, list[Shape]]]:
    """Go along one axis in whole steps, which keep the shape's alignment."""
    sizes = range(axis.low + (shape[name] - axis.low) % axis.step, axis.high + 1, axis.step)

    @cache
    def kernels(at: int) -> _Kernels | None:
        case = make(**{**shape, name: sizes[at]})
        if not _fits(case):
            return None
        choices = dispatch.explain(case.op_type(**case.arguments), *case.inputs("meta"), arch=host.facts())
        return tuple(choice.key for choice in choices)

    # Every doubling is looked at, since a kernel may serve both ends of a range and not its middle.
    marks = sorted({0, len(sizes) - 1, *(2**power - 1 for power in range(len(sizes).bit_length()))})
    spans = list(itertools.pairwise(marks))
    while spans:
        low, high = spans.pop()
        before, after = kernels(low), kernels(high)
        if before != after and high - low > 1:
            spans += [(low, (low + high) // 2), ((low + high) // 2, high)]
        elif before != after and before is not None and after is not None:
            yield before, after, [{**shape, name: sizes[at]} for at in (low, high)]
