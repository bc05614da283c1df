"""A reduction's launches: one over the input, then one over partial states for each split or cut left."""

from abc import abstractmethod
from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from tileops.core import Kernel, Program, is_batch_invariant
from tileops.reduction.kernels.call_spec import Cut, ReduceCall, ReduceFwdInterface
from tileops.reduction.kernels.common.partition import (
    Partition,
    PartitionConfig,
    column_vector,
    partition_columns,
    partition_rows,
    row_vector,
    whole_rows,
)
from tileops.reduction.kernels.common.reducers import LARGE_STATES, MAX_STATE_WORDS
from tileops.reduction.kernels.reduce.columns import reduce_columns
from tileops.reduction.kernels.reduce.parameters import ReduceVariant
from tileops.reduction.kernels.reduce.rows import reduce_rows
from tileops.tiles.host import dtype_name, row_stride, storage_name

_BYTES_IN_FLIGHT = 64  # For each thread.
_MAX_UNROLL = 16
_MERGE_CONFIG = PartitionConfig(waves=2, min_group=8)

Sizes = tuple[int, int, int, int]
"""The ``outer``, ``length``, ``inner`` and ``stride`` of `ReduceParams`."""


class StateMerger:
    """Launches the merges that turn partial states into results."""

    def __init__(self, variant: ReduceVariant, sm_count: int, param: float = 0.0) -> None:
        self._program = reduce_columns(variant._replace(dtype=None, vector=1), _MERGE_CONFIG.unroll)
        self._sm_count = sm_count
        self._param = param

    def launch(
        self,
        program: Program,
        x: Tensor,
        sizes: Sizes,
        partition: Partition,
        cuts: Sequence[Cut],
        results: Sequence[Tensor],
        count: int,
    ) -> None:
        """Run ``program`` along the first of ``cuts``, and merge what it leaves along the others."""
        cut, *remaining = cuts
        if partition.splits > 1:
            remaining.insert(0, Cut(cut.outer, partition.splits, cut.inner))
        workspace = new_workspace(x, cut.outer * partition.splits * cut.inner) if remaining else None
        outputs = (*results, None, None)[:3]
        program.on(x)(x, *outputs, workspace, *sizes, *partition, int(not remaining), count, self._param)
        if workspace is not None:
            self.merge(workspace, remaining, results, count)

    def merge(self, states: Tensor, cuts: Sequence[Cut], results: Sequence[Tensor], count: int) -> None:
        cut = cuts[0]
        partition = partition_columns(cut, 1, _MERGE_CONFIG, self._sm_count)
        self.launch(self._program, states, (*cut, cut.length * cut.inner), partition, cuts, results, count)


def new_workspace(like: Tensor, states: int) -> Tensor:
    """Return room for that many partial states, on the device of ``like``."""
    return like.new_empty(MAX_STATE_WORDS * states, dtype=torch.int32)


class _ReduceKernel(Kernel, ReduceFwdInterface):
    replayable = True
    by_bucket = True

    def __init__(self, variant: ReduceVariant, config: PartitionConfig, sm_count: int, number: float) -> None:
        self.init_config(config)
        self.kernel = self._program(variant, config.unroll)
        self._merger = StateMerger(variant, sm_count, number)
        self._variant = variant
        self._sm_count = sm_count

    @staticmethod
    @abstractmethod
    def _program(variant: ReduceVariant, unroll: int) -> Program: ...

    @staticmethod
    @abstractmethod
    def _vector(call: ReduceCall) -> int: ...

    @abstractmethod
    def _partition(self, cut: Cut, stride: int) -> tuple[Sizes, Partition]: ...

    @classmethod
    def candidates(cls, call: ReduceCall) -> Sequence[PartitionConfig]:
        unroll = min(_BYTES_IN_FLIGHT // (cls._vector(call) * call.dtype.itemsize), _MAX_UNROLL)
        if is_batch_invariant() and call.cut.inner == 1:
            return [whole_rows(unroll)]
        groups = (8, 32) if call.reducer in LARGE_STATES and call.cut.inner == 1 else (32, 8)
        return [PartitionConfig(unroll, waves, min_group) for waves in (1, 2) for min_group in groups]

    @classmethod
    def variant_for(cls, call: ReduceCall) -> ReduceVariant:
        return ReduceVariant(
            reducer=call.reducer,
            dtype=storage_name(call.dtype),
            cast=dtype_name(call.cast),
            results=tuple(map(dtype_name, call.results)),
            vector=cls._vector(call),
            pdl=call.arch >= 90,
        )

    def forward(self, x: Tensor, cuts: Sequence[Cut], shape: tuple[int, ...]) -> Sequence[Tensor]:
        results = [x.new_empty(shape, dtype=getattr(torch, dtype)) for dtype in self._variant.results]
        cut = cuts[0]
        sizes, partition = self._partition(cut, row_stride(x, cut.length * cut.inner))
        self._merger.launch(self.kernel, x, sizes, partition, cuts, results, prod(c.length for c in cuts))
        return results


class ReduceRowsKernel(_ReduceKernel):
    """A reduction along an innermost axis; see `reduce_rows`."""

    tuning_name = "tileops.reduction.kernels.reduce.ReduceRowsKernel"
    _program = staticmethod(reduce_rows)

    @classmethod
    def refusal(cls, call: ReduceCall) -> str | None:
        return None if call.cut.inner == 1 else "takes only an innermost axis"

    @staticmethod
    def _vector(call: ReduceCall) -> int:
        return row_vector(call.dtype)

    def _partition(self, cut: Cut, stride: int) -> tuple[Sizes, Partition]:
        vectors = cut.length // self._variant.vector
        return (*cut, stride), partition_rows(cut.outer, vectors, self.config, self._sm_count)


class ReduceColumnsKernel(_ReduceKernel):
    """A reduction along an outer or a middle axis; see `reduce_columns`."""

    tuning_name = "tileops.reduction.kernels.reduce.ReduceColumnsKernel"
    _program = staticmethod(reduce_columns)

    @classmethod
    def refusal(cls, call: ReduceCall) -> str | None:
        return "takes no innermost axis" if call.cut.inner == 1 else None

    @staticmethod
    def _vector(call: ReduceCall) -> int:
        return min(column_vector(call.cut.inner, call.dtype), 4 if call.reducer in LARGE_STATES else 8)

    def _partition(self, cut: Cut, stride: int) -> tuple[Sizes, Partition]:
        vector = self._variant.vector
        sizes = cut.outer, cut.length, cut.inner // vector, stride // vector
        return sizes, partition_columns(cut, vector, self.config, self._sm_count)
