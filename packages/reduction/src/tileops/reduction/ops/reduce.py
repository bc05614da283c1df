"""Reductions over any axes."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.reduction.kernels.call_spec import ReduceCall, ReduceFwdInterface
from tileops.reduction.kernels.reduce.kernel import ReduceColumnsKernel, ReduceRowsKernel
from tileops.reduction.ops.axes import Dims, as_stored, axes_of, cuts_of
from tileops.tiles.host import as_rows

_NORMS = {0: "count_nonzero", 1: "norm_1", 2: "norm_2", math.inf: "norm_max", -math.inf: "norm_min"}


class ReduceOp(Op):
    """An op that runs one reducer over some axes."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "reduce_rows": ReduceRowsKernel,
        "reduce_columns": ReduceColumnsKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"reduce": ReduceFwdInterface}
    strided_inputs: ClassVar[tuple[str, ...]] = ("x",)
    reducer: ClassVar[str]

    def _reduce(
        self, x: Tensor, dim: Dims, reducer: str, cast: torch.dtype | None = None, number: float = 0.0
    ) -> Any:
        outputs: list[Any] = list(self.last_call.binding.outputs.values())
        # In torch, an empty ``dim`` means all axes, except in these two.
        axes = frozenset() if dim == () and reducer in ("all", "any") else axes_of(dim, x.dim())
        # An index over several axes counts in the order that they are given in, so they cannot be permuted.
        if not (reducer.startswith("arg") and len(axes) > 1):
            x, axes = as_stored(x, axes)
        cuts = cuts_of(x.shape, axes)
        call = ReduceCall(
            cut=cuts[0],
            dtype=x.dtype,
            cast=cast or x.dtype,
            reducer=reducer,
            results=tuple(output.dtype for output in outputs),
            number=number,
            device=x.device,
        )
        rows = as_rows(x, cuts[0].length * cuts[0].inner)
        results = self.kernel_for("reduce", call)(rows, cuts, outputs[0].shape)
        return results[0] if len(results) == 1 else tuple(results)


class DimReduceOp(ReduceOp):
    """A reduction whose first param is ``dim``."""

    dim: Dims = None

    def forward(self, x: Tensor) -> Any:
        return self._reduce(x, self.dim, self.reducer)


class _KeepdimOp(DimReduceOp):
    keepdim: bool = False


class _CastingOp(DimReduceOp):
    """It converts the elements to the result's dtype first."""

    keepdim: bool = False
    _: KW_ONLY
    dtype: torch.dtype | None = None

    def forward(self, x: Tensor) -> Any:
        result: Any = self.last_call.binding.outputs["y"]
        return self._reduce(x, self.dim, self.reducer, result.dtype)


class _ArgReduceOp(DimReduceOp):
    dim: int | None = None
    keepdim: bool = False


class _VarianceOp(DimReduceOp):
    _: KW_ONLY
    correction: float = 1.0
    keepdim: bool = False

    def forward(self, x: Tensor) -> Any:
        return self._reduce(x, self.dim, self.reducer, number=self.correction)


class SumFwdOp(_CastingOp):
    """``torch.sum``."""

    reducer = "sum"


class MeanFwdOp(_CastingOp):
    """``torch.mean``."""

    reducer = "mean"


class ProdFwdOp(_CastingOp):
    """``torch.prod``."""

    reducer = "prod"


class AmaxFwdOp(_KeepdimOp):
    """``torch.amax``."""

    reducer = "amax"


class AminFwdOp(_KeepdimOp):
    """``torch.amin``."""

    reducer = "amin"


class AllFwdOp(_KeepdimOp):
    """``torch.all``."""

    reducer = "all"


class AnyFwdOp(_KeepdimOp):
    """``torch.any``."""

    reducer = "any"


class ArgmaxFwdOp(_ArgReduceOp):
    """``torch.argmax``."""

    reducer = "argmax"


class ArgminFwdOp(_ArgReduceOp):
    """``torch.argmin``."""

    reducer = "argmin"


class VarFwdOp(_VarianceOp):
    """``torch.var``."""

    reducer = "var"


class StdFwdOp(_VarianceOp):
    """``torch.std``."""

    reducer = "std"


class VarMeanFwdOp(_VarianceOp):
    """``torch.var_mean``."""

    reducer = "var"


class CountNonzeroFwdOp(DimReduceOp):
    """``torch.count_nonzero``."""

    reducer = "count_nonzero"


class VectorNormFwdOp(ReduceOp):
    """``torch.linalg.vector_norm``."""

    ord: float = 2.0
    dim: Dims = None
    keepdim: bool = False
    _: KW_ONLY
    dtype: torch.dtype | None = None

    def forward(self, x: Tensor) -> Any:
        return self._reduce(x, self.dim, _NORMS.get(self.ord, "norm"), number=self.ord)
