"""The family as plain functions, with torch's names and arguments. None takes ``out``."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from tileops.core import Op, shared_op
from tileops.core.tensors import autocast
from tileops.elementwise.ops import binary, gated, ternary, unary
from tileops.elementwise.ops.dropout import DropoutFwdOp
from tileops.elementwise.ops.pointwise import Scalar
from tileops.tiles import philox


def _call(op_type: type[Op], x: Tensor, *params: Any) -> Tensor:
    y: Tensor = (_op_for(op_type, *params) if params else shared_op(op_type))(x)
    return y


def _activate(op_type: type[Op], x: Tensor, inplace: bool, *params: Any) -> Tensor:
    if not inplace:
        return _call(op_type, x, *params)
    # The backward pass needs the values that are overwritten.
    is_recorded = isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()
    y = _call(op_type, x.clone() if is_recorded else x, *params)
    return x.copy_(y)


def _is_cpu_scalar(operand: Any) -> bool:
    return isinstance(operand, Tensor) and not operand.dim() and operand.is_cpu


def _on_one_device(*operands: Any) -> Sequence[Any]:
    """As in torch, a CPU tensor without axes may stand beside tensors of any device."""
    if not any(_is_cpu_scalar(one) for one in operands):
        return operands
    others = [one for one in operands if isinstance(one, Tensor) and not _is_cpu_scalar(one)]
    return [_moved(one, others) if others and _is_cpu_scalar(one) else one for one in operands]


def _moved(scalar: Tensor, others: list[Tensor]) -> Tensor:
    device, dtype = others[0].device, scalar.dtype
    # A float tensor with axes decides the result's dtype. Without one, that is float64, which the op refuses.
    if dtype == torch.float64 and any(one.dim() and one.is_floating_point() for one in others):
        dtype = torch.float32
    if device.type == "cpu" or scalar.requires_grad or torch.compiler.is_compiling():
        return scalar.to(device, dtype)
    # A fill does not wait for the device as a copy does, and can be captured in a graph.
    return torch.full((), scalar.item(), dtype=dtype, device=device)


def _split(operand: Tensor | Scalar | None) -> tuple[Tensor | None, Any]:
    """Return an operand as the op's input and its param, one of which is None."""
    return (operand, None) if isinstance(operand, Tensor) else (None, operand)


def _op_for(op_type: type[Op], *params: Any, **named: Any) -> Op:
    """`shared_op`, but a new op for a scalar of -0.0, which the cache of ops takes for 0.0."""
    if not torch.compiler.is_compiling():
        for value in (*params, *named.values()):
            if isinstance(value, float) and value == 0 and math.copysign(1, value) < 0:
                return op_type(*params, **named)
    return shared_op(op_type, *params, **named)


def _binary(op_type: type[Op], x: Tensor, other: Tensor | Scalar, *params: Any) -> Tensor:
    tensor, scalar = _split(other)
    if tensor is not None and isinstance(x, Tensor) and (x.is_cpu or tensor.is_cpu):
        x, tensor = _on_one_device(x, tensor)
    y: Tensor = _op_for(op_type, *params, scalar=scalar)(x, tensor)
    return y


def silu_and_mul(input: Tensor) -> Tensor:
    """Return ``silu(input[..., :N]) * input[..., N:]``."""
    return _call(gated.SiLUAndMulFwdOp, input)


def gelu_and_mul(input: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """Return ``gelu(input[..., :N], approximate) * input[..., N:]``."""
    return _call(gated.GELUAndMulFwdOp, input, approximate)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return ``silu(gate) * up``."""
    y: Tensor = shared_op(gated.SwiGLUFwdOp)(gate, up)
    return y


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate(unary.ReluFwdOp, input, inplace)


def gelu(input: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return _call(unary.GeluFwdOp, input, approximate)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate(unary.SiluFwdOp, input, inplace)


def sigmoid(input: Tensor) -> Tensor:
    return _call(unary.SigmoidFwdOp, input)


def tanh(input: Tensor) -> Tensor:
    return _call(unary.TanhFwdOp, input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _activate(unary.LeakyReluFwdOp, input, inplace, negative_slope)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    if isinstance(weight, Tensor) and weight.dim() == 0:
        weight = weight.unsqueeze(0)
    y: Tensor = shared_op(binary.PReLUFwdOp)(*autocast(input, weight))
    return y


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _activate(unary.EluFwdOp, input, inplace, alpha)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate(unary.SeluFwdOp, input, inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return _call(unary.SoftplusFwdOp, input, beta, threshold)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate(unary.MishFwdOp, input, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate(unary.HardswishFwdOp, input, inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate(unary.HardsigmoidFwdOp, input, inplace)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    return _activate(unary.HardtanhFwdOp, input, inplace, min_val, max_val)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """It draws one seed from torch's generator, so ``manual_seed``, checkpointing and CUDA graphs work."""
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must be from 0 to 1, got {p}")
    if not isinstance(input, Tensor):
        raise TypeError(f"dropout: input must be a tensor, got {type(input).__name__}")
    if not training or p == 0:
        return input
    y: Tensor = shared_op(DropoutFwdOp, p)(input, philox.new_seed(input))
    return input.copy_(y) if inplace else y


def exp(input: Tensor) -> Tensor:
    return _call(unary.ExpFwdOp, input)


def expm1(input: Tensor) -> Tensor:
    return _call(unary.Expm1FwdOp, input)


def log(input: Tensor) -> Tensor:
    return _call(unary.LogFwdOp, input)


def log1p(input: Tensor) -> Tensor:
    return _call(unary.Log1pFwdOp, input)


def sqrt(input: Tensor) -> Tensor:
    return _call(unary.SqrtFwdOp, input)


def rsqrt(input: Tensor) -> Tensor:
    return _call(unary.RsqrtFwdOp, input)


def reciprocal(input: Tensor) -> Tensor:
    return _call(unary.ReciprocalFwdOp, input)


def abs(input: Tensor) -> Tensor:
    return _call(unary.AbsFwdOp, input)


def neg(input: Tensor) -> Tensor:
    return _call(unary.NegFwdOp, input)


def sign(input: Tensor) -> Tensor:
    return _call(unary.SignFwdOp, input)


def sin(input: Tensor) -> Tensor:
    return _call(unary.SinFwdOp, input)


def cos(input: Tensor) -> Tensor:
    return _call(unary.CosFwdOp, input)


def erf(input: Tensor) -> Tensor:
    return _call(unary.ErfFwdOp, input)


def floor(input: Tensor) -> Tensor:
    return _call(unary.FloorFwdOp, input)


def ceil(input: Tensor) -> Tensor:
    return _call(unary.CeilFwdOp, input)


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    y: Tensor = shared_op(unary.RoundFwdOp, decimals=decimals)(input)
    return y


def trunc(input: Tensor) -> Tensor:
    return _call(unary.TruncFwdOp, input)


def isnan(input: Tensor) -> Tensor:
    return _call(unary.IsnanFwdOp, input)


def isinf(input: Tensor) -> Tensor:
    return _call(unary.IsinfFwdOp, input)


def isfinite(input: Tensor) -> Tensor:
    return _call(unary.IsfiniteFwdOp, input)


def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    return _call(unary.NanToNumFwdOp, input, nan, posinf, neginf)


def logical_not(input: Tensor) -> Tensor:
    return _call(unary.LogicalNotFwdOp, input)


def bitwise_not(input: Tensor) -> Tensor:
    return _call(unary.BitwiseNotFwdOp, input)


def add(input: Tensor, other: Tensor | Scalar, *, alpha: float = 1) -> Tensor:
    return _binary(binary.AddFwdOp, input, other, alpha)


def sub(input: Tensor, other: Tensor | Scalar, *, alpha: float = 1) -> Tensor:
    return _binary(binary.SubFwdOp, input, other, alpha)


def mul(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.MulFwdOp, input, other)


def div(
    input: Tensor, other: Tensor | Scalar, *, rounding_mode: Literal["trunc", "floor"] | None = None
) -> Tensor:
    return _binary(binary.DivFwdOp, input, other, rounding_mode)


def pow(input: Tensor, exponent: Tensor | Scalar) -> Tensor:
    return _binary(binary.PowFwdOp, input, exponent)


def remainder(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.RemainderFwdOp, input, other)


def floor_divide(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.FloorDivideFwdOp, input, other)


def maximum(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.MaximumFwdOp, input, other)


def minimum(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.MinimumFwdOp, input, other)


def eq(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.EqFwdOp, input, other)


def ne(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.NeFwdOp, input, other)


def lt(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.LtFwdOp, input, other)


def le(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.LeFwdOp, input, other)


def gt(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.GtFwdOp, input, other)


def ge(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.GeFwdOp, input, other)


def logical_and(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.LogicalAndFwdOp, input, other)


def logical_or(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.LogicalOrFwdOp, input, other)


def logical_xor(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.LogicalXorFwdOp, input, other)


def bitwise_and(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.BitwiseAndFwdOp, input, other)


def bitwise_or(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.BitwiseOrFwdOp, input, other)


def bitwise_xor(input: Tensor, other: Tensor | Scalar) -> Tensor:
    return _binary(binary.BitwiseXorFwdOp, input, other)


def where(condition: Tensor, input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    condition, input, other = _on_one_device(condition, input, other)
    first, if_true = _split(input)
    second, if_false = _split(other)
    y: Tensor = _op_for(ternary.WhereFwdOp, if_true=if_true, if_false=if_false)(condition, first, second)
    return y


def clamp(input: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    input, min, max = _on_one_device(input, min, max)
    low, min_scalar = _split(min)
    high, max_scalar = _split(max)
    y: Tensor = _op_for(ternary.ClampFwdOp, min_scalar, max_scalar)(input, low, high)
    return y


def lerp(input: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    input, end, weight = _on_one_device(input, end, weight)
    tensor, scalar = _split(weight)
    y: Tensor = shared_op(ternary.LerpFwdOp, scalar=scalar)(input, end, tensor)
    return y


def masked_fill(input: Tensor, mask: Tensor, value: Tensor | Scalar) -> Tensor:
    if isinstance(value, Tensor) and isinstance(input, Tensor):
        if value.dim():
            raise ValueError(f"masked_fill: value must have no axes, got the shape {tuple(value.shape)}")
        value = value.to(input.dtype)
        if value.device != input.device:  # `where` takes one on the CPU as a scalar.
            return where(mask, value, input)
        filled: Tensor = shared_op(ternary.MaskedFillTensorFwdOp)(input, mask, value)
        return filled
    y: Tensor = _op_for(ternary.MaskedFillFwdOp, value)(input, mask)
    return y
