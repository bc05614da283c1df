"""Discrete Fourier transforms of the last axis, and their gradients."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op, shared_op
from tileops.fft.kernels.call_spec import FFTCall, FFTFwdInterface, Kind, Transform
from tileops.fft.kernels.passes import BluesteinKernel, MixedRadixKernel
from tileops.manifest import TensorMeta

Norm = Literal["backward", "forward", "ortho"]

# The adjoint of a transform runs the other way, at the same scale.
_ADJOINT: dict[Norm, Norm] = {"backward": "forward", "forward": "backward", "ortho": "ortho"}


class _FFTOp(Op):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "mixed_radix": MixedRadixKernel,
        "bluestein": BluesteinKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"fft": FFTFwdInterface}

    def _transform(self, x: Tensor, kind: Kind, inverse: bool, norm: Norm, mirrored: float = 1.0) -> Tensor:
        """``mirrored`` is the weight of a real signal's bins that also stand for their mirror image."""
        output: Any = next(iter(self.last_call.binding.outputs.values()))
        y = x.new_empty(output.shape, dtype=output.dtype)
        length = int((y if kind == "c2r" else x).shape[-1])
        scale = length**-0.5 if norm == "ortho" else 1 / length if inverse == (norm == "backward") else 1.0
        dtype = (y if kind == "r2c" else x).dtype
        call = FFTCall(
            transform=Transform(kind, length, dtype, inverse, scale * mirrored, 1 / mirrored), device=x.device
        )
        self.kernel_for("fft", call)(x.view(-1, x.shape[-1]), y.view(-1, y.shape[-1]))
        return y


class FFTC2CFwdOp(_FFTOp):
    """The transform of complex rows, or its inverse. ``norm`` is as in ``torch.fft``."""

    inverse: bool = False
    norm: Norm = "backward"

    def forward(self, x: Tensor) -> Tensor:
        return self._transform(x, "c2c", self.inverse, self.norm)

    def backward(self, wanted: Mapping[str, TensorMeta], /, grad_y: Tensor) -> dict[str, Tensor]:
        return {
            "x": shared_op(FFTC2CFwdOp, not self.inverse, _ADJOINT[self.norm], target=self.target)(grad_y)
        }


class FFTR2CFwdOp(_FFTOp):
    """The first ``N // 2 + 1`` bins of the transform of real rows of ``N``."""

    norm: Norm = "backward"

    def forward(self, x: Tensor) -> Tensor:
        return self._transform(x, "r2c", False, self.norm)

    def backward(self, wanted: Mapping[str, TensorMeta], /, grad_y: Tensor) -> dict[str, Tensor]:
        return {
            "x": shared_op(FFTR2CBwdOp, int(wanted["x"].shape[-1]), self.norm, target=self.target)(grad_y)
        }


class FFTR2CBwdOp(_FFTOp):
    """The gradient of `FFTR2CFwdOp` for rows of ``n``, which is even unless it is given."""

    n: int | None = None
    norm: Norm = "backward"

    def forward(self, grad_y: Tensor) -> Tensor:
        return self._transform(grad_y, "c2r", True, _ADJOINT[self.norm], mirrored=0.5)


class FFTC2RFwdOp(_FFTOp):
    """The real rows of ``n`` that have these first ``n // 2 + 1`` bins. ``n`` is even unless it is given.

    The imaginary part of the first bin is ignored, and that of the last if ``n`` is even.
    """

    n: int | None = None
    norm: Norm = "backward"

    def forward(self, x: Tensor) -> Tensor:
        return self._transform(x, "c2r", True, self.norm)


class FFTC2RBwdOp(_FFTOp):
    """The gradient of `FFTC2RFwdOp`."""

    norm: Norm = "backward"

    def forward(self, grad_y: Tensor) -> Tensor:
        return self._transform(grad_y, "r2c", False, _ADJOINT[self.norm], mirrored=2.0)
