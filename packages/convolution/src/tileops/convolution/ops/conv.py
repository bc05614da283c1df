"""The two ops that run the kernels, for every rank."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from math import prod
from typing import ClassVar

import torch
from torch import Tensor

from tileops.convolution.kernels.call_spec import (
    ConvBiasBwdInterface,
    ConvCall,
    ConvFwdInterface,
    ConvWeightBwdInterface,
    Epilogue,
    Fused,
    Padding,
    Window,
)
from tileops.convolution.kernels.common.pack import pack_image, vector_of
from tileops.convolution.kernels.common.unfold import (
    fold_weight,
    gains_by_unfolding,
    unfold_image,
    unfold_weight,
)
from tileops.convolution.kernels.forward.depthwise import ConvDepthwiseKernel
from tileops.convolution.kernels.forward.gather import ConvGatherKernel, ConvGatherWgmmaKernel
from tileops.convolution.kernels.forward.persistent import ConvTMAKernel
from tileops.convolution.kernels.weight_grad.depthwise import BiasGradKernel, WeightGradDepthwiseKernel
from tileops.convolution.kernels.weight_grad.gather import WeightGradGatherKernel, WeightGradGatherWgmmaKernel
from tileops.convolution.kernels.weight_grad.split_k import WeightGradTMAKernel
from tileops.convolution.window import paddings
from tileops.core import Kernel, KernelInterface, Op, tensor_core_roof
from tileops.core.symbolic import setting


def _allows_tf32() -> bool:
    """Torch's setting for cuDNN, which is on by default."""
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


class ConvolutionOp(Op):
    """An op whose FLOPs are priced on the unit that its kernels use."""

    def roof_key(self) -> str:
        call = self.last_call
        is_depthwise = call.indices["Cin"] == call.indices["Cout"] == self.params["groups"]
        on_cuda_cores = is_depthwise or (call.indices["T"] == torch.float32 and not _allows_tf32())
        return "fp32" if on_cuda_cores else tensor_core_roof(call.indices["T"])


class _InMemoryOp(ConvolutionOp):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "conv_gather": ConvGatherKernel,
        "conv_gather_wgmma": ConvGatherWgmmaKernel,
        "conv_tma": ConvTMAKernel,
        "conv_depthwise": ConvDepthwiseKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"conv": ConvFwdInterface}
    strided_inputs = ("weight",)

    stride: tuple[int, ...] = (1, 1, 1)
    padding: tuple[int, ...] | str = (0, 0, 0)
    dilation: tuple[int, ...] = (1, 1, 1)
    groups: int = 1
    _: KW_ONLY
    activation: str | None = None
    channels_last: bool = True

    def _channels_second(self, image: Tensor) -> Tensor:
        """Return the view with torch's order of axes, which the kernels take."""
        return image.permute(0, 4, 1, 2, 3) if self.channels_last else image

    def _zeros_before(self, weight: Tensor) -> Padding:
        return tuple(before for before, _ in paddings(self.padding, weight.shape[2:], self.dilation))

    def _windows(self, weight: Tensor, transposed: bool = False) -> tuple[Window, ...]:
        axes = zip(weight.shape[2:], self.stride, self.dilation, strict=True)
        return tuple(Window(size, stride, dilation, transposed) for size, stride, dilation in axes)

    def _describe(
        self, source: Tensor, target: Tensor, windows: tuple[Window, ...], epilogue: Epilogue
    ) -> ConvCall:
        return ConvCall(
            dtype=source.dtype,
            windows=windows,
            groups=self.groups,
            source_channels=source.shape[1] // self.groups,
            target_channels=target.shape[1] // self.groups,
            channels_last=self.channels_last,
            epilogue=epilogue,
            pixels=target.shape[0] * prod(target.shape[2:]),
            tf32=source.dtype == torch.float32 and setting(_allows_tf32),
            device=source.device,
        )

    def _operand(self, x: Tensor, weight: Tensor, y: Tensor) -> tuple[Tensor, tuple[Window, ...], Padding]:
        """Return the image that a GEMM is to read, with its windows and padding: ``x``, or that unfolded."""
        *windows, last = self._windows(weight)
        *padding, before = self._zeros_before(weight)
        if self.groups == 1 and x.shape[1] * y.shape[1] > 1 and gains_by_unfolding(x, last, before):
            return unfold_image(x, last, before, y.shape[4]), (*windows, Window(1, 1, 1)), (*padding, 0)
        return x, (*windows, last), (*padding, before)

    def _convolve(self, x: Tensor, weight: Tensor, fused: Fused, shape: Sequence[int]) -> Tensor:
        """Return the result or, given its gradient, that of the activation's input."""
        x = self._channels_second(x)
        y = x.new_empty(shape)
        target = self._channels_second(y)
        has_bias, has_residual, has_grad = (tensor is not None for tensor in fused)
        epilogue = Epilogue(has_bias, has_residual, self.activation, derivative=has_grad)
        source, windows, padding = self._operand(x, weight, target)
        kernel = self.kernel_for("conv", self._describe(source, target, windows, epilogue))
        kernel(source, weight if source is x else unfold_weight(weight), target, padding, fused)
        return y


class ConvFwdOp(_InMemoryOp):
    """`Conv3dFwdOp` on tensors whose shapes are their order in memory. It has no gradient of its own.

    Args:
        channels_last: Whether ``x``, ``residual`` and the result are ``[B, D, H, W, C]``, and not
            ``[B, C, D, H, W]``. The weight has torch's shape in either case.
    """

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = self.last_call.binding.outputs["y"]
        assert y is not None
        return self._convolve(x, weight, Fused(bias, residual), y.shape)


class ConvBwdOp(_InMemoryOp):
    """The gradients of `ConvFwdOp`; None for one that is not needed.

    With an activation it recomputes that one's input ``z``, and returns ``grad_z``, which is the gradient
    of the residual. Without one that is ``grad_y``, and ``bias`` and ``residual`` are not read.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        **_InMemoryOp.kernel_types,
        "weight_grad_gather": WeightGradGatherKernel,
        "weight_grad_gather_wgmma": WeightGradGatherWgmmaKernel,
        "weight_grad_tma": WeightGradTMAKernel,
        "weight_grad_depthwise": WeightGradDepthwiseKernel,
        "bias_grad": BiasGradKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {
        "conv": ConvFwdInterface,
        "weight_grad": ConvWeightBwdInterface,
        "bias_grad": ConvBiasBwdInterface,
    }

    _: KW_ONLY
    needs_x: bool = True
    needs_weight: bool = True
    needs_bias: bool = False

    def forward(
        self,
        grad_y: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        grad_x = x.new_empty(x.shape) if self.needs_x else None
        if x.shape[0] == 0:
            return (
                grad_x,
                x.new_zeros(weight.shape) if self.needs_weight else None,
                x.new_zeros(weight.shape[0]) if self.needs_bias else None,
                grad_y.new_empty(grad_y.shape) if self.activation else None,
            )
        grad_z = (
            self._convolve(x, weight, Fused(bias, residual, grad_y), grad_y.shape)
            if self.activation
            else None
        )
        grad = self._channels_second(grad_y if grad_z is None else grad_z)
        x = self._channels_second(x)
        call = self._describe(x, grad, self._windows(weight), Epilogue())
        if not call.is_depthwise and call.target_channels % vector_of(grad.dtype) == 0:
            grad = pack_image(grad, 1).permute(0, 4, 1, 2, 3)  # Once, for all three kernels.
        if grad_x is not None:
            target = self._channels_second(grad_x)
            windows = self._windows(weight, transposed=True)
            kernel = self.kernel_for("conv", self._describe(grad, target, windows, Epilogue()))
            kernel(grad, weight, target, self._zeros_before(weight), Fused())
        return (
            grad_x,
            self._weight_grad(grad, x, weight) if self.needs_weight else None,
            self.kernel_for("bias_grad", call)(grad) if self.needs_bias else None,
            grad_z,
        )

    def _weight_grad(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        source, windows, padding = self._operand(x, weight, grad)
        kernel = self.kernel_for("weight_grad", self._describe(source, grad, windows, Epilogue()))
        found: Tensor = kernel(grad, source, padding)
        return found if source is x else fold_weight(found, weight.shape[1], weight.shape[4])
