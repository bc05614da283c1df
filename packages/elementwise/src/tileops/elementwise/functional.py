"""The family as plain functions, with torch's names and arguments. None works in place or takes ``out``."""

from functools import partial
from typing import Any, Literal

from torch import Tensor

from tileops.core import Op, shared_op
from tileops.elementwise.ops import binary, gated, ternary, unary
from tileops.elementwise.ops.pointwise import Scalar


def _call(op_type: type[Op], x: Tensor, *params: Any) -> Tensor:
    y: Tensor = shared_op(op_type, *params)(x)
    return y


def _split(operand: Tensor | Scalar | None) -> tuple[Tensor | None, Any]:
    """Return an operand as the op's input and its param, one of which is None."""
    return (operand, None) if isinstance(operand, Tensor) else (None, operand)


def _binary(op_type: type[Op], x: Tensor, other: Tensor | Scalar, *params: Any) -> Tensor:
    tensor, scalar = _split(other)
    # To the cache of ops, 0.0 and -0.0 are the same key.
    make: Any = op_type if isinstance(scalar, float) and scalar == 0 else partial(shared_op, op_type)
    y: Tensor = make(*params, scalar=scalar)(x, tensor)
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


def relu(input: Tensor) -> Tensor:
    return _call(unary.ReluFwdOp, input)


def gelu(input: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return _call(unary.GeluFwdOp, input, approximate)


def silu(input: Tensor) -> Tensor:
    return _call(unary.SiluFwdOp, input)


def sigmoid(input: Tensor) -> Tensor:
    return _call(unary.SigmoidFwdOp, input)


def tanh(input: Tensor) -> Tensor:
    return _call(unary.TanhFwdOp, input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    return _call(unary.LeakyReluFwdOp, input, negative_slope)


def elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    return _call(unary.EluFwdOp, input, alpha)


def selu(input: Tensor) -> Tensor:
    return _call(unary.SeluFwdOp, input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return _call(unary.SoftplusFwdOp, input, beta, threshold)


def mish(input: Tensor) -> Tensor:
    return _call(unary.MishFwdOp, input)


def hardswish(input: Tensor) -> Tensor:
    return _call(unary.HardswishFwdOp, input)


def hardsigmoid(input: Tensor) -> Tensor:
    return _call(unary.HardsigmoidFwdOp, input)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    return _call(unary.HardtanhFwdOp, input, min_val, max_val)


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


def round(input: Tensor) -> Tensor:
    return _call(unary.RoundFwdOp, input)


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
    first, if_true = _split(input)
    second, if_false = _split(other)
    y: Tensor = shared_op(ternary.WhereFwdOp, if_true=if_true, if_false=if_false)(condition, first, second)
    return y


def clamp(input: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    low, min_scalar = _split(min)
    high, max_scalar = _split(max)
    y: Tensor = shared_op(ternary.ClampFwdOp, min_scalar, max_scalar)(input, low, high)
    return y


def lerp(input: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    tensor, scalar = _split(weight)
    y: Tensor = shared_op(ternary.LerpFwdOp, scalar=scalar)(input, end, tensor)
    return y


def masked_fill(input: Tensor, mask: Tensor, value: Scalar) -> Tensor:
    y: Tensor = shared_op(ternary.MaskedFillFwdOp, value)(input, mask)
    return y
