"""The family in plain torch, in the dtypes of its inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tileops.elementwise import reference_gradients
from tileops.tiles import philox

Scalar = bool | int | float


def silu_and_mul_fwd(x: Tensor) -> Tensor:
    gate, up = x.tensor_split(2, -1)
    return functional.silu(gate) * up


def gelu_and_mul_fwd(x: Tensor, *, approximate: str) -> Tensor:
    gate, up = x.tensor_split(2, -1)
    return functional.gelu(gate, approximate=approximate) * up


def silu_and_mul_bwd(grad_y: Tensor, x: Tensor) -> Tensor:
    gate, up = x.tensor_split(2, -1)
    return torch.cat([torch.ops.aten.silu_backward(grad_y * up, gate), grad_y * functional.silu(gate)], -1)


def gelu_and_mul_bwd(grad_y: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    gate, up = x.tensor_split(2, -1)
    grad_gate = torch.ops.aten.gelu_backward(grad_y * up, gate, approximate=approximate)
    return torch.cat([grad_gate, grad_y * functional.gelu(gate, approximate=approximate)], -1)


def swiglu_fwd(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def swiglu_bwd(grad_y: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(grad_y * up, gate), grad_y * functional.silu(gate)


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, **params: function(x, **params)


def _binary(function: Callable[..., Tensor], *, takes_scalars: bool = True) -> Callable[..., Tensor]:
    def reference(x: Tensor, other: Tensor | None = None, *, scalar: Scalar | None, **params: Any) -> Tensor:
        if other is None and not takes_scalars:
            other = x.new_full((), scalar or 0, dtype=torch.result_type(x, scalar))  # type: ignore[arg-type]
        return function(x, scalar if other is None else other, **params)

    return reference


relu_fwd = _unary(torch.relu)
gelu_fwd = _unary(functional.gelu)
silu_fwd = _unary(functional.silu)
sigmoid_fwd = _unary(torch.sigmoid)
tanh_fwd = _unary(torch.tanh)
leaky_relu_fwd = _unary(functional.leaky_relu)
elu_fwd = _unary(functional.elu)
selu_fwd = _unary(functional.selu)
softplus_fwd = _unary(functional.softplus)
mish_fwd = _unary(functional.mish)
hardswish_fwd = _unary(functional.hardswish)
hardsigmoid_fwd = _unary(functional.hardsigmoid)
hardtanh_fwd = _unary(functional.hardtanh)
exp_fwd = _unary(torch.exp)
expm1_fwd = _unary(torch.expm1)
log_fwd = _unary(torch.log)
log1p_fwd = _unary(torch.log1p)
sqrt_fwd = _unary(torch.sqrt)
rsqrt_fwd = _unary(torch.rsqrt)
reciprocal_fwd = _unary(torch.reciprocal)
abs_fwd = _unary(torch.abs)
neg_fwd = _unary(torch.neg)
sign_fwd = _unary(torch.sign)
sin_fwd = _unary(torch.sin)
cos_fwd = _unary(torch.cos)
erf_fwd = _unary(torch.erf)
floor_fwd = _unary(torch.floor)
ceil_fwd = _unary(torch.ceil)
trunc_fwd = _unary(torch.trunc)
isnan_fwd = _unary(torch.isnan)
isinf_fwd = _unary(torch.isinf)
isfinite_fwd = _unary(torch.isfinite)
nan_to_num_fwd = _unary(torch.nan_to_num)
logical_not_fwd = _unary(torch.logical_not)
bitwise_not_fwd = _unary(torch.bitwise_not)

add_fwd = _binary(torch.add)
sub_fwd = _binary(torch.sub)
mul_fwd = _binary(torch.mul)
div_fwd = _binary(torch.div)
pow_fwd = _binary(torch.pow)
remainder_fwd = _binary(torch.remainder)
floor_divide_fwd = _binary(partial(torch.div, rounding_mode="floor"))
maximum_fwd = _binary(torch.maximum, takes_scalars=False)
minimum_fwd = _binary(torch.minimum, takes_scalars=False)
eq_fwd = _binary(torch.eq)
ne_fwd = _binary(torch.ne)
lt_fwd = _binary(torch.lt)
le_fwd = _binary(torch.le)
gt_fwd = _binary(torch.gt)
ge_fwd = _binary(torch.ge)
logical_and_fwd = _binary(torch.logical_and, takes_scalars=False)
logical_or_fwd = _binary(torch.logical_or, takes_scalars=False)
logical_xor_fwd = _binary(torch.logical_xor, takes_scalars=False)
bitwise_and_fwd = _binary(torch.bitwise_and)
bitwise_or_fwd = _binary(torch.bitwise_or)
bitwise_xor_fwd = _binary(torch.bitwise_xor)


def where_fwd(
    condition: Tensor, x: Any = None, other: Any = None, *, if_true: Scalar | None, if_false: Scalar | None
) -> Tensor:
    chosen = _beside(other, if_true) if x is None else x
    return torch.where(condition, chosen, _beside(x, if_false) if other is None else other)


def _beside(tensor: Tensor | None, scalar: Any) -> Any:
    """Torch rounds a scalar past float16's range on the CPU, and refuses it on a GPU."""
    if tensor is None or tensor.dtype != torch.float16 or abs(scalar) <= torch.finfo(torch.float16).max:
        return scalar
    return tensor.new_full((), scalar, dtype=torch.float64).half()


def clamp_fwd(
    x: Tensor, low: Tensor | None = None, high: Tensor | None = None, *, min: float | None, max: float | None
) -> Tensor:
    return x.clamp(min, max) if low is None and high is None else x.clamp(low, high)


def lerp_fwd(x: Tensor, end: Tensor, weight: Any = None, *, scalar: float | None) -> Tensor:
    return torch.lerp(x, end, scalar if weight is None else weight)  # type: ignore[arg-type]


def masked_fill_fwd(x: Tensor, mask: Tensor, *, value: Scalar) -> Tensor:
    return x.masked_fill(mask, value)


def masked_fill_tensor_fwd(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return torch.where(mask, value, x)  # Given a tensor, masked_fill would wait for the device.


def prelu_fwd(x: Tensor, weight: Tensor) -> Tensor:
    return functional.prelu(x, weight)


def round_fwd(x: Tensor, *, decimals: int) -> Tensor:
    return x.round(decimals=decimals) if decimals else x.round()


def pointwise_bwd(
    grad_y: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    c: Tensor | None = None,
    *,
    formula: str,
    argument: int,
    scalar_a: float,
    scalar_b: float,
    scalar_c: float,
) -> Tensor:
    exact = torch.promote_types(grad_y.dtype, torch.float32)
    scalar_dtype = grad_y.dtype if (formula, argument) == ("clamp", 0) else exact  # As torch compares.
    arguments = [
        grad_y.new_full((), scalar, dtype=exact).to(scalar_dtype).to(exact)
        if tensor is None
        else tensor.to(grad_y.dtype).to(exact)
        for tensor, scalar in ((a, scalar_a), (b, scalar_b), (c, scalar_c))
    ]
    gradients = reference_gradients.BY_FORMULA[formula](
        *torch.broadcast_tensors(grad_y.to(exact), *arguments)
    )
    return gradients[argument].to(grad_y.dtype, memory_format=torch.contiguous_format, copy=True)


def dropout_fwd(x: Tensor, seed: Tensor, *, p: float) -> Tensor:
    counter = torch.arange((x.numel() + philox.DRAWS - 1) // philox.DRAWS, device=x.device)
    zero = torch.zeros_like(counter)
    words = philox.words_in_torch([counter % 2**32, counter >> 32, zero, zero], seed)
    draws = torch.stack(philox.halves(words), -1).flatten()[: x.numel()].view(x.shape)
    threshold, scale = philox.threshold_and_scale(p)
    return x * (draws >= threshold) * scale
