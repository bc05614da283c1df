"""Adaptive layer norm, with a scale, a shift and perhaps a gate for each sample; and its gradients."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface
from tileops.norm.kernels.call_spec import (
    AdaNormBwdCall,
    AdaNormBwdInterface,
    AdaNormZeroFwdInterface,
    RowNormCall,
)
from tileops.norm.kernels.row.adaptive import AdaNormBwdKernel, AdaNormZeroKernel
from tileops.norm.ops.rows import RowFwdOp, RowOp
from tileops.tiles.host import as_rows


class _AdaptiveOp(RowOp):
    centered = True
    unit_offset = True

    eps: float = 1e-6

    def _width_of(self, x: Tensor) -> int:
        return x.shape[-1]


class AdaLayerNormFwdOp(_AdaptiveOp, RowFwdOp):
    """``layer_norm(x) * (1 + scale) + shift`` over the last axis, with a row of each for each sample."""

    strided_inputs = ("x",)

    def forward(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return self._normalise(x, None, scale, shift)[0]


class AdaLayerNormZeroFwdOp(_AdaptiveOp):
    """`AdaLayerNormFwdOp` times a ``gate``, which has a row for each sample too."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"ada_norm_zero": AdaNormZeroKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"norm": AdaNormZeroFwdInterface}
    strided_inputs = ("x",)

    def forward(self, x: Tensor, scale: Tensor, shift: Tensor, gate: Tensor) -> Tensor:
        call = RowNormCall(form=self._form(scale, True, None), **self._facts(x, scale))
        y: Tensor = self.kernel_for("norm", call)(as_rows(x, call.width), scale, shift, gate)
        return y


class _AdaptiveBwdOp(_AdaptiveOp):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"ada_norm_bwd": AdaNormBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"norm": AdaNormBwdInterface}
    strided_inputs = ("grad_y", "x")

    def _gradients(
        self, grad_y: Tensor, x: Tensor, scale: Tensor, shift: Tensor | None, gate: Tensor | None
    ) -> tuple[Tensor, ...]:
        form = self._form(scale, True, None)
        call = AdaNormBwdCall(form=form, needs_weight=True, gated=gate is not None, **self._facts(x, scale))
        rows = as_rows(grad_y, call.width), as_rows(x, call.width)
        return tuple(self.kernel_for("norm", call)(*rows, scale, shift, gate))


class AdaLayerNormBwdOp(_AdaptiveBwdOp):
    """The gradients of `AdaLayerNormFwdOp`."""

    def forward(self, grad_y: Tensor, x: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        return self._gradients(grad_y, x, scale, None, None)


class AdaLayerNormZeroBwdOp(_AdaptiveBwdOp):
    """The gradients of `AdaLayerNormZeroFwdOp`."""

    def forward(
        self, grad_y: Tensor, x: Tensor, scale: Tensor, shift: Tensor, gate: Tensor
    ) -> tuple[Tensor, ...]:
        return self._gradients(grad_y, x, scale, shift, gate)
