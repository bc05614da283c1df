"""Reductions over any axes."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.reduction.kernels.call_spec import ReduceCall, ReduceFwdInterface
from tileops.reduction.kernels.reduce import ReduceColumnsKernel, ReduceRowsKernel
from tileops.reduction.ops.axes import Dims, as_stored, axes_of, cuts_of
from tileops.tiles.host import as_rows

_NORMS = {0: "count_nonzero", 1: "norm_1", 2: "norm_2", math.inf: "norm_max", -math.inf: "norm_min"}


class ReduceOp(Op):
    """An op that is one reducer over ``dim``."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "reduce_rows": ReduceRowsKernel,
        "reduce_columns": ReduceColumnsKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"reduce": ReduceFwdInterface}
    strided_inputs: ClassVar[tuple[str, ...]] = ("x",)
    reducer: ClassVar[str]
    dim: Dims

    def forward(self, x: Tensor) -> Any:
        return self._reduce(x, self.reducer)

    def _reduce(self, x: Tensor, reducer: str, cast: torch.dtype | None = None, number: float = 0.0) -> Any:
        outputs: list[Any] = list(self.last_call.binding.outputs.values())
        # To torch, no axes are all of them, except in these two.
        axes = frozenset() if self.dim == () and reducer in ("all", "any") else axes_of(self.dim, x.dim())
        if not (
            reducer.startswith("arg") and len(axes) > 1
        ):  # A position counts in the order that it is given.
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


class _PlainOp(ReduceOp):
    def __init__(self, dim: Dims = None, keepdim: bool = False, *, target: str | None = None) -> None:
        self.dim = dim
        self.keepdim = keepdim
        super().__init__(target=target)


class _TotalOp(ReduceOp):
    """It converts the elements to the result's dtype first."""

    def __init__(
        self,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        target: str | None = None,
    ) -> None:
        self.dim = dim
        self.keepdim = keepdim
        self.dtype = dtype
        super().__init__(target=target)

    def forward(self, x: Tensor) -> Any:
        result: Any = self.last_call.binding.outputs["y"]
        return self._reduce(x, self.reducer, result.dtype)


class _PositionOp(ReduceOp):
    def __init__(self, dim: int | None = None, keepdim: bool = False, *, target: str | None = None) -> None:
        self.dim = dim
        self.keepdim = keepdim
        super().__init__(target=target)


class _SpreadOp(ReduceOp):
    def __init__(
        self, dim: Dims = None, *, correction: float = 1.0, keepdim: bool = False, target: str | None = None
    ) -> None:
        self.dim = dim
        self.correction = correction
        self.keepdim = keepdim
        super().__init__(target=target)

    def forward(self, x: Tensor) -> Any:
        return self._reduce(x, self.reducer, number=self.correction)


class SumFwdOp(_TotalOp):
    """``torch.sum``."""

    reducer = "sum"


class MeanFwdOp(_TotalOp):
    """``torch.mean``."""

    reducer = "mean"


class ProdFwdOp(_TotalOp):
    """``torch.prod``."""

    reducer = "prod"


class AmaxFwdOp(_PlainOp):
    """``torch.amax``."""

    reducer = "amax"


class AminFwdOp(_PlainOp):
    """``torch.amin``."""

    reducer = "amin"


class AllFwdOp(_PlainOp):
    """``torch.all``."""

    reducer = "all"


class AnyFwdOp(_PlainOp):
    """``torch.any``."""

    reducer = "any"


class ArgmaxFwdOp(_PositionOp):
    """``torch.argmax``."""

    reducer = "argmax"


class ArgminFwdOp(_PositionOp):
    """``torch.argmin``."""

    reducer = "argmin"


class VarFwdOp(_SpreadOp):
    """``torch.var``."""

    reducer = "var"


class StdFwdOp(_SpreadOp):
    """``torch.std``."""

    reducer = "std"


class VarMeanFwdOp(_SpreadOp):
    """``torch.var_mean``."""

    reducer = "var"


class CountNonzeroFwdOp(ReduceOp):
    """``torch.count_nonzero``."""

    reducer = "count_nonzero"

    def __init__(self, dim: Dims = None, *, target: str | None = None) -> None:
        self.dim = dim
        super().__init__(target=target)


class VectorNormFwdOp(ReduceOp):
    """``torch.linalg.vector_norm``."""

    def __init__(
        self,
        ord: float = 2.0,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        target: str | None = None,
    ) -> None:
        self.ord = ord
        self.dim = dim
        self.keepdim = keepdim
        self.dtype = dtype
        super().__init__(target=target)

    def forward(self, x: Tensor) -> Any:
        return self._reduce(x, _NORMS.get(self.ord, "norm"), number=self.ord)
