"""What a spec is once it has been read. Everything here is frozen and pickles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import TYPE_CHECKING, Any

import torch

from .expr import Expr
from .params import Param

if TYPE_CHECKING:
    from .binding import Binding


@dataclass(frozen=True)
class Index:
    """A name of ``forall``. ``kind`` is ``Dim``, ``Shape``, ``DType`` or ``Seq``."""

    name: str
    kind: str
    dtypes: tuple[torch.dtype, ...] = ()


@dataclass(frozen=True)
class Term:
    """One entry of a shape: a size or, when spliced, a run of sizes."""

    expr: Expr
    splice: bool
    index: str | None  # the index that the entry consists of, and so gives a value
    inverses: tuple[tuple[str, Expr], ...]  # for a computed size, each index that can be had from it


@dataclass(frozen=True)
class Pattern:
    """A shape as a list of terms, with the positions of the spliced ones."""

    text: str
    terms: tuple[Term, ...] = field(repr=False)
    splices: tuple[int, ...] = field(repr=False)


@dataclass(frozen=True)
class Shape:
    """The first of ``cases`` whose value equals that of ``match``, or else ``otherwise``."""

    otherwise: Pattern | None
    match: Expr | None = None
    cases: tuple[tuple[Any, Pattern], ...] = ()

    def patterns(self) -> list[Pattern]:
        return [pattern for _, pattern in self.cases] + ([self.otherwise] if self.otherwise else [])

    def choose(self, env: Mapping[str, Any]) -> Pattern:
        if self.match is not None:
            value = self.match(env)
            for when, pattern in self.cases:
                if when == value:
                    return pattern
        if self.otherwise is None:
            values = ", ".join(repr(when) for when, _ in self.cases)
            raise ValueError(f"`{self.match}` must be one of {values}, got {value!r}")
        return self.otherwise


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output. Each of the three flags is a bool, or the condition under which it holds."""

    name: str
    dtype: Expr
    shape: Shape
    dtype_index: Index | None = None  # set when the dtype is just an index
    optional: bool | Expr = False
    mutated: bool | Expr = False
    nullable: bool | Expr = False
    values: Expr | None = None
    requires: tuple[Expr, ...] = ()

    @property
    def names(self) -> frozenset[str]:
        """The params and indices that the dtype and the shape depend on."""
        terms = [term.expr.names for pattern in self.shape.patterns() for term in pattern.terms]
        return self.dtype.names.union(*terms, self.shape.match.names if self.shape.match else ())


@dataclass(frozen=True)
class Split:
    """Indices along which a call may be cut together, ``when`` a condition holds.

    With ``sums``, an output that has no such axis is the sum of the parts' outputs.
    """

    indices: tuple[str, ...]
    sums: bool = False
    when: Expr | None = None


@dataclass(frozen=True)
class Stage:
    """One of the ops that a composed op is made of."""

    name: str
    op: str


@dataclass(frozen=True)
class Backward:
    """The op that gives the gradient, and the inputs and outputs that it needs saved.

    Without an ``op``, the method ``backward`` of the op's class gives it.
    """

    op: str | None
    saves: tuple[str, ...]


@dataclass(frozen=True)
class Workload:
    """One workload row in one of its dtype cases. ``some`` names the optional inputs that it passes."""

    id: str
    label: str
    params: Mapping[str, Any] = field(hash=False)
    indices: Mapping[str, Any] = field(hash=False)
    some: tuple[str, ...]
    spec: OpSpec = field(repr=False, compare=False)

    def binding(self) -> Binding:
        from .binding import instantiate

        return instantiate(self.spec, self.params, self.indices, self.some)


@dataclass(frozen=True, repr=False)
class OpSpec:
    """The spec of one op. ``where`` is the ``file:line`` at which it starts."""

    name: str
    family: str
    status: str
    ref_api: str | None
    forall: tuple[Index, ...]
    params: tuple[Param, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    shape_rules: tuple[Expr, ...]
    dtype_combos: tuple[Mapping[str, torch.dtype], ...] = field(hash=False)
    workload_rules: tuple[Expr, ...]  # the shape rules on indices that only a workload row gives
    flops: Expr | None
    bytes: Expr | None
    composition: tuple[Stage, ...]
    backward: Backward | None
    workloads: tuple[Workload, ...] = field(hash=False)
    where: str = field(compare=False)
    splits: tuple[Split, ...] = ()
    lets: tuple[tuple[str, Expr], ...] = ()  # for readers: the other expressions have them substituted

    def __repr__(self) -> str:
        return f"<OpSpec {self.name} at {self.where}>"

    def admits(self, dtypes: Mapping[str, Any]) -> bool:
        """Whether ``dtype_combos`` allows these dtypes together. One that is not given matches any."""
        combos = self.dtype_combos
        return not combos or any(all(dtypes.get(k, v) == v for k, v in combo.items()) for combo in combos)

    def dtype_cases(self) -> list[dict[str, torch.dtype]]:
        """Every assignment of the ``DType`` indices that ``forall`` and ``dtype_combos`` allow."""
        options = {index.name: index.dtypes for index in self.forall if index.kind == "DType"}
        cases = (dict(zip(options, dtypes, strict=True)) for dtypes in product(*options.values()))
        return [case for case in cases if self.admits(case)]
