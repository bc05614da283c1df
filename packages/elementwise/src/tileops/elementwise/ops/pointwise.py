"""What the pointwise ops share: type promotion, and the call of the kernel."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.elementwise.kernels.call_spec import Kind, PointwiseCall, PointwiseFwdInterface
from tileops.elementwise.kernels.pointwise import PointwiseKernel
from tileops.manifest.functions import result_type
from tileops.tiles.broadcast import arrange

Scalar = bool | int | float


class PointwiseOp(Op):
    """An op that is one formula. It reads each input in place, whatever its strides."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"pointwise": PointwiseKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"pointwise": PointwiseFwdInterface}

    def _apply(self, formula: str, *arguments: Tensor | Scalar | None) -> Tensor:
        output: Any = self.last_call.binding.outputs["y"]
        kinds: list[Kind] = []
        tensors: list[Tensor] = []
        scalars: list[Scalar] = []
        for argument in arguments:
            if argument is None:
                kinds.append(None)
            elif isinstance(argument, Tensor):
                kinds.append("tensor")
                tensors.append(argument)
            else:
                kinds.append("number")
                scalars.append(argument)
        common_dtype = output.dtype
        if common_dtype == torch.bool:
            common_dtype = result_type(*((t.dtype, t.shape) for t in tensors), *scalars)
        if not common_dtype.is_floating_point and not all(-(2**63) <= scalar < 2**63 for scalar in scalars):
            raise ValueError(
                f"{self.spec.name}: a scalar for an integer tensor must fit in int64, got {scalars}"
            )
        (pattern, sizes), operands = arrange(output.shape, output.dtype, tensors)
        call = PointwiseCall(
            formula=formula,
            kinds=tuple(kinds),
            common=common_dtype,
            dtype=output.dtype,
            pattern=pattern,
            device=tensors[0].device,
        )
        y: Tensor = self.kernel_for("pointwise", call)(output.shape, sizes, operands, scalars)
        return y


def tensor_or_scalar(tensor: Tensor | None, scalar: Scalar | None) -> Tensor | Scalar | None:
    """Return the form in which an operand was given."""
    return scalar if tensor is None else tensor
