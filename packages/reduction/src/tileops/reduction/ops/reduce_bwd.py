"""The gradients of the reductions: statistics of ``x`` in float32, and then elementwise steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.reduction.kernels.call_spec import ReduceBwdCall, ReduceBwdInterface, ReduceFwdInterface
from tileops.reduction.kernels.reduce.backward import ReduceBwdKernel
from tileops.reduction.ops.axes import Dims, axes_of, keepdim_shape
from tileops.reduction.ops.reducing import NORMS, REDUCE_KERNELS, reduce_axes
from tileops.tiles.broadcast import arrange


class ReduceBwdOp(Op):
    """The gradient of a reduction. ``grad_y`` has the reduced axes, as with ``keepdim``.

    With ``grad_mean``, the gradient of the mean is added, as ``torch.var_mean`` needs.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"reduce_bwd": ReduceBwdKernel, **REDUCE_KERNELS}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {
        "reduce": ReduceFwdInterface,
        "step": ReduceBwdInterface,
    }
    strided_inputs = ("grad_y", "x", "grad_mean")

    reduction: Literal["var", "std", "mean", "prod", "amax", "amin", "vector_norm"]
    dim: Dims = None
    _: KW_ONLY
    correction: float = 1.0
    ord: float = 2.0

    def forward(self, grad_y: Tensor, x: Tensor, grad_mean: Tensor | None = None) -> Tensor:
        count = math.prod(x.shape[axis] for axis in axes_of(self.dim, x.dim()))
        if self.reduction == "mean":
            grad_x = self._step("share", x, [grad_y], count)
        elif self.reduction in ("var", "std"):
            grad_x = self._of_variance(grad_y, x, count)
        elif self.reduction == "prod":
            grad_x = self._of_product(grad_y, x)
        elif self.reduction == "vector_norm":
            grad_x = self._of_norm(grad_y, x)
        else:
            grad_x = self._of_extreme(grad_y, x, self.reduction, "is_extreme")
        return grad_x if grad_mean is None else self._step("add_share", x, [grad_mean, grad_x], count)

    def _of_variance(self, grad_y: Tensor, x: Tensor, count: int) -> Tensor:
        spread, mean = self._statistics(x, self.reduction, self.correction, results=2)
        if self.reduction == "std":
            grad_y = self._step("through_sqrt", spread, [grad_y, spread])
        return self._step("variance", x, [grad_y, x, mean], count, self.correction)

    def _of_product(self, grad_y: Tensor, x: Tensor) -> Tensor:
        (product,) = self._statistics(self._step("one_for_zero", x, [x]), "prod")
        (zeros,) = self._statistics(self._step("is_zero", x, [x], dtype=torch.int8), "count_nonzero")
        return self._step("product", x, [self._step("multiply", product, [grad_y, product]), x, zeros])

    def _of_norm(self, grad_y: Tensor, x: Tensor) -> Tensor:
        reducer = NORMS.get(self.ord, "norm")
        if math.isinf(self.ord):
            return self._of_extreme(grad_y, x, reducer, "is_extreme_magnitude")
        (norm,) = self._statistics(x, reducer, self.ord)
        return self._step("norm_2" if self.ord == 2 else "norm", x, [grad_y, x, norm], self.ord)

    def _of_extreme(self, grad_y: Tensor, x: Tensor, reducer: str, test: str) -> Tensor:
        """The elements that reach the extreme share its gradient."""
        (extreme,) = self._statistics(x, reducer)
        ties = self._step(test, x, [x, extreme], dtype=torch.int8)
        (tied,) = self._statistics(ties, "count_nonzero")
        return self._step("share_of_ties", x, [grad_y, ties, tied])

    def _statistics(self, x: Tensor, reducer: str, number: float = 0.0, results: int = 1) -> Sequence[Tensor]:
        axes = axes_of(self.dim, x.dim())
        dtypes = (torch.float32,) * results
        return reduce_axes(self, x, axes, reducer, keepdim_shape(x.shape, axes), dtypes, number=number)

    def _step(
        self,
        step: str,
        like: Tensor,
        tensors: list[Tensor],
        *scalars: float,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        dtype = dtype or like.dtype
        (pattern, sizes), operands = arrange(like.shape, dtype, tensors)
        call = ReduceBwdCall(step=step, dtype=dtype, pattern=pattern, device=like.device)
        result: Tensor = self.kernel_for("step", call)(like.shape, sizes, operands, scalars)
        return result
