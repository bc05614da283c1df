"""The call of a reduction's kernel, which forward and backward ops both make."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tileops.core import Kernel, Op
from tileops.reduction.kernels.call_spec import ReduceCall
from tileops.reduction.kernels.reduce.kernel import ReduceColumnsKernel, ReduceRowsKernel
from tileops.reduction.ops.axes import as_stored, cuts_of
from tileops.tiles.host import as_rows

REDUCE_KERNELS: Mapping[str, type[Kernel]] = {
    "reduce_rows": ReduceRowsKernel,
    "reduce_columns": ReduceColumnsKernel,
}
NORMS = {0: "count_nonzero", 1: "norm_1", 2: "norm_2", math.inf: "norm_max", -math.inf: "norm_min"}
"""The vector norms that have a reducer of their own, by order. The others take ``norm``."""


def reduce_axes(
    op: Op,
    x: Tensor,
    axes: frozenset[int],
    reducer: str,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    cast: torch.dtype | None = None,
    number: float = 0.0,
) -> Sequence[Tensor]:
    """Return a result of ``shape`` for each of ``dtypes``, through the op's interface ``reduce``."""
    # An index over several axes counts in the order that they are given in, so they cannot be permuted.
    if not (reducer.startswith("arg") and len(axes) > 1):
        x, axes = as_stored(x, axes)
    cuts = cuts_of(x.shape, axes)
    call = ReduceCall(
        cut=cuts[0],
        dtype=x.dtype,
        cast=cast or x.dtype,
        reducer=reducer,
        results=dtypes,
        number=number,
        device=x.device,
    )
    rows = as_rows(x, cuts[0].length * cuts[0].inner)
    results: Sequence[Tensor] = op.kernel_for("reduce", call)(rows, cuts, shape)
    return results
