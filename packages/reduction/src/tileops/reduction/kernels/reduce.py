"""A reduction's launches: one over the input, then one over the states for each cut or split left."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, Program
from tileops.reduction.kernels.call_spec import Cut, ReduceCall, ReduceFwdInterface
from tileops.reduction.kernels.reduce_columns import reduce_columns
from tileops.reduction.kernels.reduce_launch import Variant
from tileops.reduction.kernels.reduce_rows import reduce_rows
from tileops.reduction.kernels.reducers import COSTLY, MOST_WORDS
from tileops.reduction.kernels.teams import Effort, Teams, along_rows, column_vector, down_columns, row_vector
from tileops.tiles.host import dtype_name, row_stride, storage_name

_BYTES_IN_FLIGHT = 64
_MERGING = Effort(waves=2, lanes=8)


class Merger:
    """Takes states to results."""

    def __init__(self, variant: Variant, sm_count: int, number: float = 0.0) -> None:
        self._program = reduce_columns(variant._replace(dtype=None, vector=1, depth=_MERGING.depth))
        self._sm_count, self._number = sm_count, number

    def launch(
        self,
        program: Program,
        source: Tensor,
        geometry: tuple[int, int, int, int],
        teams: Teams,
        cuts: Sequence[Cut],
        results: Sequence[Tensor],
        count: int,
    ) -> None:
        """Run ``program`` along the first of ``cuts``, and merge what it leaves along the others."""
        (outer, _, inner), *left = cuts
        if teams.parts > 1:
            left.insert(0, Cut(outer, teams.parts, inner))
        scratch = new_scratch(source, outer * teams.parts * inner) if left else None
        outputs = (*results, None, None)[:3]
        program.on(source)(source, *outputs, scratch, *geometry, *teams, int(not left), count, self._number)
        if scratch is not None:
            self.merge(scratch, left, results, count)

    def merge(self, states: Tensor, cuts: Sequence[Cut], results: Sequence[Tensor], count: int) -> None:
        cut = cuts[0]
        teams = down_columns(cut, 1, _MERGING, self._sm_count)
        self.launch(self._program, states, (*cut, cut.length * cut.inner), teams, cuts, results, count)


def new_scratch(beside: Tensor, states: int) -> Tensor:
    return beside.new_empty(MOST_WORDS * states, dtype=torch.int32)


class _ReduceKernel(Kernel, ReduceFwdInterface):
    replayable = True

    def __init__(self, variant: Variant, effort: Effort, sm_count: int, number: float) -> None:
        self.init_config(effort)
        self.kernel = self._program(variant)
        self._merger = Merger(variant, sm_count, number)
        self._variant, self._sm_count = variant, sm_count

    @staticmethod
    @abstractmethod
    def _program(variant: Variant) -> Program: ...

    @staticmethod
    @abstractmethod
    def _vector(call: ReduceCall) -> int: ...

    @abstractmethod
    def _arrange(self, cut: Cut, stride: int) -> tuple[tuple[int, int, int, int], Teams]: ...

    @classmethod
    def candidates(cls, call: ReduceCall) -> Sequence[Effort]:
        depth = min(_BYTES_IN_FLIGHT // (cls._vector(call) * call.dtype.itemsize), 16)
        widths = (8, 32) if call.reducer in COSTLY and call.cut.inner == 1 else (32, 8)
        return [Effort(depth, waves, lanes) for waves in (1, 2) for lanes in widths]

    @classmethod
    def variant_of(cls, call: ReduceCall, effort: Effort) -> Variant:
        results = tuple(map(dtype_name, call.results))
        dtypes = storage_name(call.dtype), dtype_name(call.cast)
        return Variant(
            call.reducer, *dtypes, results, cls._vector(call), effort.depth, overlap=call.arch >= 90
        )

    @classmethod
    def entry_for(cls, call: ReduceCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        effort = config or cls.candidates(call)[0]
        identity = cls.variant_of(call, effort), effort, call.sm_count, call.number
        return identity, partial(cls, *identity)

    def forward(self, x: Tensor, cuts: Sequence[Cut], shape: tuple[int, ...]) -> Sequence[Tensor]:
        results = [x.new_empty(shape, dtype=getattr(torch, dtype)) for dtype in self._variant.results]
        cut = cuts[0]
        geometry, teams = self._arrange(cut, row_stride(x, cut.length * cut.inner))
        self._merger.launch(self.kernel, x, geometry, teams, cuts, results, prod(c.length for c in cuts))
        return results


class ReduceRowsKernel(_ReduceKernel):
    """The schedule of `reduce_rows`."""

    _program = staticmethod(reduce_rows)

    @classmethod
    def refusal(cls, call: ReduceCall) -> str | None:
        return None if call.cut.inner == 1 else "takes only an innermost axis"

    @staticmethod
    def _vector(call: ReduceCall) -> int:
        return row_vector(call.dtype)

    def _arrange(self, cut: Cut, stride: int) -> tuple[tuple[int, int, int, int], Teams]:
        vectors = cut.length // self._variant.vector
        return (*cut, stride), along_rows(cut.outer, vectors, self.config, self._sm_count)


class ReduceColumnsKernel(_ReduceKernel):
    """The schedule of `reduce_columns`."""

    _program = staticmethod(reduce_columns)

    @classmethod
    def refusal(cls, call: ReduceCall) -> str | None:
        return "takes no innermost axis" if call.cut.inner == 1 else None

    @staticmethod
    def _vector(call: ReduceCall) -> int:
        return min(column_vector(call.cut.inner, call.dtype), 4 if call.reducer in COSTLY else 8)

    def _arrange(self, cut: Cut, stride: int) -> tuple[tuple[int, int, int, int], Teams]:
        vector = self._variant.vector
        geometry = cut.outer, cut.length, cut.inner // vector, stride // vector
        return geometry, down_columns(cut, vector, self.config, self._sm_count)
