"""What the pointwise ops share: the way from a formula's arguments to a launch."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.elementwise.kernels.call_spec import Kind, PointwiseCall, PointwiseFwdInterface
from tileops.elementwise.kernels.pointwise import PointwiseKernel
from tileops.manifest.functions import result_type
from tileops.tiles.broadcast import arrange

Number = bool | int | float


class PointwiseOp(Op):
    """An op that is one formula. It reads each input where it lies."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"pointwise": PointwiseKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"pointwise": PointwiseFwdInterface}

    def _apply(self, formula: str, *arguments: Tensor | Number | None) -> Tensor:
        result: Any = self.last_call.binding.outputs["y"]
        kinds: list[Kind] = []
        tensors, numbers = [], []
        for argument in arguments:
            if isinstance(argument, Tensor):
                tensors.append(argument)
            elif argument is not None:
                numbers.append(argument)
            kinds.append(None if argument is None else "tensor" if isinstance(argument, Tensor) else "number")
        common = result.dtype
        if common == torch.bool:
            common = result_type(*((t.dtype, t.shape) for t in tensors), *numbers)
        if not common.is_floating_point and not all(-(2**63) <= number < 2**63 for number in numbers):
            raise ValueError(
                f"{self.spec.name}: a number for an integer tensor must fit in int64, got {numbers}"
            )
        (pattern, sizes), operands = arrange(result.shape, result.dtype, tensors)
        call = PointwiseCall(
            formula=formula,
            kinds=tuple(kinds),
            common=common,
            dtype=result.dtype,
            pattern=pattern,
            device=tensors[0].device,
        )
        y: Tensor = self.kernel_for("pointwise", call)(result.shape, sizes, operands, numbers)
        return y


def either(tensor: Tensor | None, number: Number | None) -> Tensor | Number | None:
    """Return the form in which an operand was given."""
    return number if tensor is None else tensor
