"""Reductions over any axes, and their gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op, shared_op
from tileops.manifest import TensorMeta
from tileops.reduction.kernels.call_spec import ReduceFwdInterface
from tileops.reduction.ops.axes import Dims, axes_of, keepdim_shape
from tileops.reduction.ops.reduce_bwd import ReduceBwdOp
from tileops.reduction.ops.reducing import NORMS, REDUCE_KERNELS, reduce_axes

Wanted = Mapping[str, TensorMeta]


class ReduceOp(Op):
    """An op that runs one reducer over some axes."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = REDUCE_KERNELS
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"reduce": ReduceFwdInterface}
    strided_inputs: ClassVar[tuple[str, ...]] = ("x",)
    reducer: ClassVar[str]

    def _reduce(
        self, x: Tensor, dim: Dims, reducer: str, cast: torch.dtype | None = None, number: float = 0.0
    ) -> Any:
        outputs: list[Any] = list(self.last_call.binding.outputs.values())
        # In torch, an empty ``dim`` means all axes, except in these two.
        axes = frozenset() if dim == () and reducer in ("all", "any") else axes_of(dim, x.dim())
        dtypes = tuple(output.dtype for output in outputs)
        results = reduce_axes(self, x, axes, reducer, outputs[0].shape, dtypes, cast, number)
        return results[0] if len(results) == 1 else tuple(results)

    def _gradient(self, grad_y: Tensor, x: Tensor, reduction: str, **params: float) -> dict[str, Tensor]:
        dim = self.params["dim"]
        op = shared_op(ReduceBwdOp, reduction, dim, **params, target=self.target)
        return {"x": op(_with_kept_axes(grad_y, x.shape, dim), x)}


def _with_kept_axes(grad: Tensor, shape: Sequence[int], dim: Dims) -> Tensor:
    return grad.reshape(keepdim_shape(shape, axes_of(dim, len(shape))))


class DimReduceOp(ReduceOp):
    """A reduction whose first param is ``dim``."""

    dim: Dims = None

    def forward(self, x: Tensor) -> Any:
        return self._reduce(x, self.dim, self.reducer)

    def backward(self, wanted: Wanted, /, grad_y: Tensor, x: Tensor) -> dict[str, Tensor]:
        return self._gradient(grad_y, x, self.reducer)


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

    def backward(self, wanted: Wanted, /, grad_y: Tensor, x: Tensor) -> dict[str, Tensor]:
        return self._gradient(grad_y, x, self.reducer, correction=self.correction)


class SumFwdOp(_CastingOp):
    """``torch.sum``."""

    reducer = "sum"

    def backward(self, wanted: Wanted, /, grad_y: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        shape, dtype = wanted["x"].shape, wanted["x"].dtype
        return {"x": _with_kept_axes(grad_y, shape, self.dim).to(dtype).expand(shape)}


class MeanFwdOp(_CastingOp):
    """``torch.mean``."""

    reducer = "mean"

    def backward(self, wanted: Wanted, /, grad_y: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        # Only the shape and dtype of x matter, so it was not saved.
        like_x = grad_y.new_empty((), dtype=wanted["x"].dtype).expand(wanted["x"].shape)
        return self._gradient(grad_y, like_x, self.reducer)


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

    def backward(  # type: ignore[override]
        self, wanted: Wanted, /, grad_var: Tensor, grad_mean: Tensor, x: Tensor
    ) -> dict[str, Tensor]:
        op = shared_op(ReduceBwdOp, "var", self.dim, correction=self.correction, target=self.target)
        grad_var, grad_mean = (_with_kept_axes(grad, x.shape, self.dim) for grad in (grad_var, grad_mean))
        return {"x": op(grad_var, x, grad_mean)}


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
        return self._reduce(x, self.dim, NORMS.get(self.ord, "norm"), number=self.ord)

    def backward(self, wanted: Wanted, /, grad_y: Tensor, x: Tensor) -> dict[str, Tensor]:
        return self._gradient(grad_y, x, "vector_norm", ord=self.ord)
