"""Calls to try, derived from a spec: its variants, its sizes, and sizes that a given kernel accepts."""

import itertools
import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from tileops.manifest import Binding, OpSpec, Workload, instantiate, make_inputs

# Sizes wanted for the lengths, and in turn for the widths. Widths differ, so that a swap of two shows.
PROFILES: Mapping[str, tuple[int, tuple[int, ...]]] = {
    "ragged": (257, (264, 136, 200)),
    "sevens": (7, (7, 9, 5)),
    "ones": (1, (1,)),
    "one-step": (64, (64,)),
    "past-a-tile": (129, (65, 257, 129)),
    "wide": (33, (3420, 1032, 40)),
    "small": (24, (72, 40, 56)),
}
_POOL = (1, 2, 3, 5, 7, 8, 9, 16, 17, 24, 32, 33, 40, 64, 65, 72, 128, 129, 136, 200, 256, 257, 264, 512, 520)
_POOL_LARGE = (1024, 1032, 2048, 2056, 3420, 3424, 4096, 4104, 8192)
_MAX_ELEMENTS = 2**22
_MOST_ON_A_GPU = 2**34
_MAX_VARIANTS = 256


@dataclass(frozen=True)
class Call:
    """One call of an op, by the values of its params and indices and the optional inputs that it passes.

    Attributes:
        axes: For some of the ``Shape`` indices, the names of the sizes that they are made of.
    """

    spec: OpSpec
    values: Mapping[str, Any]
    some: frozenset[str]
    axes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, row: Workload) -> "Call":
        return cls(row.spec, {**row.params, **row.indices}, frozenset(row.some))

    @property
    def params(self) -> dict[str, Any]:
        return {param.name: self.values[param.name] for param in self.spec.params}

    @cached_property
    def binding(self) -> Binding:
        indices = {
            index.name: self.values[index.name] for index in self.spec.forall if index.name in self.values
        }
        return instantiate(self.spec, self.params, indices, self.some)

    @property
    def admitted(self) -> bool:
        try:
            return bool(self.binding)
        except ValueError:
            return False

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each input that is passed, then of each output that is returned."""
        tensors = {**self.binding.inputs, **self.binding.outputs}
        return {name: meta.shape for name, meta in tensors.items() if meta is not None}

    @property
    def elements(self) -> int:
        """The number of elements in the largest tensor."""
        return max(map(math.prod, self.shapes.values()), default=0)

    @property
    def flops(self) -> int:
        return 0 if self.spec.flops is None else self.binding.flops()

    @property
    def mutated(self) -> list[int]:
        """The positions of the inputs that are written."""
        return [at for at, name in enumerate(self.binding.inputs) if name in self.binding.mutated]

    def inputs(self, device: torch.device | str, seed: int = 0) -> list[torch.Tensor | None]:
        return list(make_inputs(self.binding, device, seed).values())

    def size(self, name: str) -> int:
        value = self.values[name] if name in self.values else self._named_axes()[name]
        return math.prod(value) if isinstance(value, tuple) else int(value)

    def resized(self, **sizes: int) -> "Call":
        """The same call at other sizes. A run of axes, such as ``*B``, becomes one axis or its named ones."""
        named = self._named_axes()
        changed: dict[str, Any] = {
            name: (n,) if isinstance(self.values[name], tuple) else n
            for name, n in sizes.items()
            if name not in named
        }
        if named.keys() & sizes.keys():
            changed |= {run: tuple((named | sizes)[axis] for axis in axes) for run, axes in self.axes.items()}
        return replace(self, values={**self.values, **changed})

    def _named_axes(self) -> dict[str, int]:
        """Each name is one of a run's last axes, and the first name stands for all that are left."""
        sizes: dict[str, int] = {}
        for run, (first, *others) in self.axes.items():
            shape = (1,) * len(others) + self.values.get(run, ())
            cut = len(shape) - len(others)
            sizes = {first: math.prod(shape[:cut]), **dict(zip(others, shape[cut:], strict=True)), **sizes}
        return sizes

    def varied(self, variant: Mapping[str, Any]) -> "Call":
        """The same sizes in one of `variants`."""
        optional = {tensor.name for tensor in self.spec.inputs}
        values = {name: value for name, value in variant.items() if name not in optional}
        return replace(self, values={**self.values, **values}, some=frozenset(filter(variant.get, optional)))

    def __str__(self) -> str:
        values = (f"{name}={str(value).removeprefix('torch.')}" for name, value in self.values.items())
        return f"{self.spec.name}({', '.join([*values, *sorted(self.some)])})"


Accepts = Callable[[Call], bool]


def variants(spec: OpSpec) -> list[dict[str, Any]]:
    """Combinations of flags, choices, dtypes and optional inputs. The first passes every optional input."""
    axes: list[list[dict[str, Any]]] = [[dict(case) for case in spec.dtype_cases()]]
    sizes = _sizes_among(spec)
    for param in spec.params:
        if param.name in sizes:
            continue
        options = [row.params[param.name] for row in spec.workloads]
        options += [*param.choices, *([False, True] if "bool" in param.kinds else [])]
        options += [None] if "None" in param.kinds else []
        axes.append([{param.name: option} for option in dict.fromkeys(options)])
    axes += [[{tensor.name: True}, {tensor.name: False}] for tensor in spec.inputs if tensor.optional]
    if math.prod(map(len, axes)) <= _MAX_VARIANTS:
        picks: list[Sequence[dict[str, Any]]] = list(itertools.product(*axes))
    else:
        draw = random.Random(0)
        picks = [[draw.choice(axis) if i else axis[0] for axis in axes] for i in range(_MAX_VARIANTS)]
    return [{name: value for part in pick for name, value in part.items()} for pick in picks]


def spread(options: Sequence[Mapping[str, Any]]) -> tuple[list[Mapping[str, Any]], int]:
    """Order variants so that each adds the most values, then pairs of values, not yet seen.

    Also returns how many of them it takes to see every value.
    """
    left = [
        (option, set(option.items()), set(itertools.combinations(option.items(), 2))) for option in options
    ]
    order, needed = [], 0
    while left:  # Each holds the values and pairs that it would add.
        gains = [(len(values), len(pairs)) for _, values, pairs in left]
        best, values, pairs = left.pop(gains.index(max(gains)))
        order.append(best)
        needed += bool(values)
        for _, other_values, other_pairs in left:
            other_values -= values
            other_pairs -= pairs
    return order, max(needed, 1)


def _sizes_among(spec: OpSpec) -> list[str]:
    """The indices and params that set the size of some tensor."""
    in_shapes = {
        name
        for tensor in (*spec.inputs, *spec.outputs)
        for pattern in tensor.shape.patterns()
        for term in pattern.terms
        for name in term.expr.names
    }
    row = Call.of(spec.workloads[0])
    names = [
        index.name for index in spec.forall if index.kind in ("Dim", "Shape") and index.name in in_shapes
    ]
    for name in in_shapes & row.params.keys():
        # An int such as `dim` is in a shape too, but a size is one that a tensor grows with.
        if type(row.values[name]) in (int, tuple) and row.size(name) > 0:
            doubled = row.resized(**{name: 2 * row.size(name)})
            if doubled.admitted and doubled.binding.inputs != row.binding.inputs:
                names.append(name)
    return sorted(names)


class Sizes:
    """An op's sizes: ``lengths``, which change from call to call, and ``widths``, which a model fixes.

    The lengths are those named, or else the size on the leading axis of the first input.

    Attributes:
        variants: The op's `variants`, of which the first ``covering`` show every value.
    """

    def __init__(
        self,
        spec: OpSpec,
        lengths: Collection[str] = (),
        axes: Mapping[str, Sequence[str]] | None = None,
        at_most: Mapping[str, int] | None = None,
    ) -> None:
        self.at_most = at_most or {}
        runs = {index.name: axes[index.name] for index in spec.forall if axes and index.name in axes}
        self.rows = [replace(Call.of(row), axes=runs) for row in spec.workloads]
        names = [name for name in _sizes_among(spec) if all(name in row.values for row in self.rows)]
        names = [name for name in names if name not in runs] + list(
            dict.fromkeys(itertools.chain(*runs.values()))
        )
        self.lengths = [name for name in names if name in lengths]
        if not self.lengths and spec.inputs:
            defaults = {param.name: param.default for param in spec.params if not param.required}
            terms = spec.inputs[0].shape.choose({**self.rows[0].values, **defaults}).terms
            self.lengths = [name for name in names if terms and name in terms[0].expr.names]
        self.widths = [name for name in names if name not in self.lengths]
        self.names = self.lengths + self.widths
        self.variants, self.covering = spread(variants(spec))

    def find(self, variant: Mapping[str, Any], profile: str, accepts: Accepts = bool) -> Call | None:
        """The accepted call of this variant that comes nearest to the profile, if any is accepted."""
        call = next((call for call in self._starts(variant) if call.admitted and accepts(call)), None)
        if call is None:
            return None
        length, widths = PROFILES[profile]
        wanted = [*zip(self.widths, itertools.cycle(widths)), *((name, length) for name in self.lengths)]
        # Shrink everything first, so that the limit on elements holds back only what is left to grow.
        for name, size in [*((name, 1) for name in self.names), *wanted]:
            limit = max(_MAX_ELEMENTS, call.elements)
            options = (
                call.resized(**{name: near}) for near in _nearest(min(size, self.at_most.get(name, size)))
            )
            call = next((c for c in options if c.admitted and c.elements <= limit and accepts(c)), call)
        return call

    def _starts(self, variant: Mapping[str, Any]) -> Iterator[Call]:
        first = self.rows[0].varied(variant)
        yield from (first.resized(**dict.fromkeys(self.names, size)) for size in (64, 8, 1))
        yield from (row.varied(variant) for row in self.rows)
        # A kernel may take only sizes that are small, large or odd.
        yield from (first.resized(**{name: size}) for size in (1, 8, 64, 8192, 65) for name in self.names)

    def at_random(self, count: int) -> Iterator[Call]:
        """Admitted calls of every variant, at sizes from 1 to 2**17, the same ones on every run."""
        draw = random.Random(0)
        # An op with sizes to keep small has so many that their product would pass any GPU's memory.
        most = _MOST_ON_A_GPU if self.at_most else math.inf
        for variant in itertools.islice(itertools.cycle(self.variants), count):
            call = draw.choice(self.rows).varied(variant)
            for name in draw.sample(self.names, len(self.names)):
                size = draw.choice([draw.choice(_POOL + _POOL_LARGE), round(2 ** draw.uniform(0, 17))])
                other = call.resized(**{name: size})
                call = other if other.admitted and other.elements <= most else call
            if call.admitted:
                yield call


def _nearest(size: int) -> list[int]:
    """Sizes to try in place of ``size``: itself, those a little above, then the rest by distance."""
    others = sorted(
        _POOL + _POOL_LARGE, key=lambda n: (not size <= n <= 2 * size + 8, abs(math.log(n / size)))
    )
    return [size, *(n for n in others if n != size)]
