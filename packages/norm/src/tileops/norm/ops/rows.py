"""What the row norms share: the path from their inputs to a launch."""

from collections.abc import Mapping
from math import prod
from typing import Any, ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.norm.kernels.call_spec import (
    RowForm,
    RowNormBwdCall,
    RowNormBwdInterface,
    RowNormCall,
    RowNormFwdInterface,
)
from tileops.norm.kernels.row.backward import RowNormBwdKernel
from tileops.norm.kernels.row.forward import RowNormKernel
from tileops.norm.ops.params import param_dtype
from tileops.norm.reference import FLOAT32_EPS, Shape, as_shape
from tileops.tiles.host import as_rows, check_count


class _RowParams:
    """The params that `RowOp` reads. They are not on an op class, since no op takes all of them."""

    normalized_shape: Shape
    eps: float | None
    unit_offset = False
    needs_weight: bool
    needs_bias = False


class RowOp(Op, _RowParams):
    """An op on rows of ``normalized_shape``."""

    centered: ClassVar[bool]

    def _width_of(self, x: Tensor) -> int:
        return prod(as_shape(self.normalized_shape))

    def _facts(self, x: Tensor, *params: Tensor | None) -> dict[str, Any]:
        width = self._width_of(x)
        check_count(f"{self.spec.name}: x", "rows", x.numel() // width)
        check_count(f"{self.spec.name}: x", "elements in a row", width)
        eps = FLOAT32_EPS if self.eps is None else self.eps
        return {
            "width": width,
            "dtype": x.dtype,
            "param_dtype": param_dtype(x, *params),
            "eps": eps,
            "device": x.device,
        }

    def _form(self, weight: Tensor | None, bias: bool, addend: Tensor | None) -> RowForm:
        has_weight = weight is not None
        offset = 1 if self.unit_offset and has_weight else 0
        return RowForm(self.centered, has_weight, bias, offset, addend is not None)


class RowFwdOp(RowOp):
    """A forward pass."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"row_norm": RowNormKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"norm": RowNormFwdInterface}

    def _normalise(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Any]:
        call = RowNormCall(
            form=self._form(weight, bias is not None, residual), **self._facts(x, weight, bias)
        )
        residual = None if residual is None else as_rows(residual, call.width)
        y, summed = self.kernel_for("norm", call)(as_rows(x, call.width), residual, weight, bias)
        return y, summed


class RowBwdOp(RowOp):
    """A backward pass."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"row_norm_bwd": RowNormBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"norm": RowNormBwdInterface}
    strided_inputs = ("grad_y", "x", "grad_summed")

    def _gradients(
        self,
        grad_y: Tensor,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        grad_summed: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        call = RowNormBwdCall(
            form=self._form(weight, self.needs_bias and bias is not None, grad_summed),
            needs_weight=self.needs_weight and weight is not None,
            **self._facts(x, weight, bias),
        )
        rows = (None if t is None else as_rows(t, call.width) for t in (grad_y, grad_summed, x))
        grad_x, *param_grads = self.kernel_for("norm", call)(*rows, weight)
        return grad_x, *(None if t is None else t.view(as_shape(self.normalized_shape)) for t in param_grads)
