"""What the pointwise ops share: type promotion, the call of the kernel, and the backward pass."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op, shared_op
from tileops.elementwise.kernels.call_spec import Kind, PointwiseCall, PointwiseFwdInterface
from tileops.elementwise.kernels.formulas import derivative_of, passes_through
from tileops.elementwise.kernels.pointwise import PointwiseKernel
from tileops.manifest import TensorMeta
from tileops.manifest.functions import result_type
from tileops.tiles.broadcast import OPERANDS, arrange

Scalar = bool | int | float
Operand = Tensor | Scalar | None
Application = tuple[Any, ...]
"""The name of a formula, and then its arguments."""


class _FormulaOp(Op):
    """It reads each input in place, whatever its strides."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"pointwise": PointwiseKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"pointwise": PointwiseFwdInterface}

    def _apply(self, formula: str, *arguments: Operand) -> Tensor:
        output: Any = next(iter(self.last_call.binding.outputs.values()))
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


class PointwiseOp(_FormulaOp):
    """An op that is one formula. Its gradients follow from that formula's derivatives."""

    def _application(self, *inputs: Any, **named: Any) -> Application:
        """Return what the op computes of these inputs. The backward pass leaves out those not saved."""
        raise NotImplementedError

    def _argument_of(self, name: str) -> int:
        """Return which of the formula's arguments an input is."""
        return self._input_names.index(name)

    def backward(
        self, wanted: Mapping[str, TensorMeta], /, grad_y: Tensor, **saved: Any
    ) -> dict[str, Tensor]:
        formula, *arguments = self._application(**dict.fromkeys(self._input_names) | saved)
        return {name: self._gradient(grad_y, formula, self._argument_of(name), arguments) for name in wanted}

    def _gradient(self, grad_y: Tensor, formula: str, argument: int, arguments: list[Operand]) -> Tensor:
        if passes_through(formula, argument):
            return grad_y
        read = {at: arguments[at] for at in derivative_of(formula, argument)[1]}
        tensors = [value if isinstance(value := read.get(at), Tensor) else None for at in range(3)]
        scalars = {
            f"scalar_{'abc'[at]}": float(value)
            for at, value in read.items()
            if isinstance(value, int | float)
        }
        op = shared_op(PointwiseBwdOp, formula, argument, **scalars, target=self.target)
        gradient: Tensor = op(grad_y, *tensors)
        return gradient


class PointwiseBwdOp(_FormulaOp):
    """The gradient of any of the pointwise ops, in the shape and dtype of its result.

    Args:
        formula: What the forward op computes of its arguments ``a``, ``b`` and ``c``.
        argument: The position of the one whose gradient this gives.
        scalar_a: That argument, if no tensor is passed for it. Likewise ``scalar_b`` and ``scalar_c``.
    """

    strided_inputs = ("grad_y", "a", "b", "c")

    formula: str
    argument: int = 0
    _: KW_ONLY
    scalar_a: float = 0.0
    scalar_b: float = 0.0
    scalar_c: float = 0.0

    def forward(
        self, grad_y: Tensor, a: Tensor | None = None, b: Tensor | None = None, c: Tensor | None = None
    ) -> Tensor:
        given = [*map(tensor_or_scalar, (a, b, c), (self.scalar_a, self.scalar_b, self.scalar_c))]
        derivative, read = derivative_of(self.formula, self.argument)
        arguments = [given[at] for at in read]
        if sum(isinstance(argument, Tensor) for argument in arguments) < OPERANDS:
            return self._apply(derivative, grad_y, *arguments)
        # The kernel cannot take the gradient as well, so it finds the slope first.
        slope = self._apply(derivative, 1.0, *arguments)
        return self._apply("chain", grad_y, slope)


def tensor_or_scalar(tensor: Tensor | None, scalar: Scalar | None) -> Operand:
    """Return the form in which an operand was given."""
    return scalar if tensor is None else tensor
