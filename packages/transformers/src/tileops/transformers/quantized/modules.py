"""Quantized linear layers and experts. Their weights are frozen, and their inputs get gradients."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from tileops import quantization
from tileops.gemm import reference
from tileops.transformers import layers
from tileops.transformers.decoder.experts import Experts, Projection, Storage, takes_sorted_rows
from tileops.transformers.decoder.linear import FP8Weights, Int4Weights, Linear
from tileops.transformers.quantized import QuantizedModule
from tileops.transformers.support import HALF_DTYPES, is_autocast_enabled

FP8_STORAGES = ("row", "block")

_SUFFIXES = ("", "_scale", "_bias", "_order")


class QuantizedLinear(QuantizedModule, nn.Linear):
    """It is an `nn.Linear` so that PEFT gives it adapters."""

    compute_dtype = None  # Else PEFT gives those the dtype of `weight`.
    weight_scale: Tensor
    order: Tensor | None

    def __init__(self, original: Any, storage: Storage, projection: Projection) -> None:
        nn.Module.__init__(self)
        self.training = original.training
        self.in_features = original.in_features
        self.out_features = original.out_features
        self.storage = storage
        for name, tensor in zip(("weight", "weight_scale", "bias", "order"), projection, strict=True):
            self.register_buffer(name, tensor)

    def projection(self) -> Projection:
        return Projection(self.weight, self.weight_scale, self.bias, self.order)

    def weights(self) -> Linear:
        return linear_of(self.storage, self.projection())

    def forward(self, input: Tensor) -> Tensor:
        x = _in_compute_dtype(input)
        projection = _cast(self.storage, self.projection(), x.dtype)
        if torch.is_grad_enabled() and x.requires_grad:
            y: Tensor = _LinearFunction.apply(x, self.storage, *projection)
            return y
        return linear_of(self.storage, projection)(x)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, storage={self.storage}"

    def _fp8_buffers(self) -> list[Tensor]:
        return [self.weight, self.weight_scale] if self.storage in FP8_STORAGES else []


class QuantizedExperts(QuantizedModule):
    """It takes the arguments of the module whose place it has."""

    def __init__(self, original: nn.Module, experts: Experts) -> None:
        super().__init__()
        # Its parent may read such attributes as `num_experts`.
        vars(self).update({name: one for name, one in vars(original).items() if isinstance(one, int)})
        self.activation = experts.activation
        self.storage = experts.storage
        self.takes_sorted_rows = takes_sorted_rows(original)
        for name, projection in ("gate_up_proj", experts.gate_up), ("down_proj", experts.down):
            for suffix, tensor in zip(_SUFFIXES, projection, strict=True):
                self.register_buffer(name + suffix, tensor)

    def weights(self) -> Experts:
        gate_up, down = (
            Projection(*[getattr(self, name + suffix) for suffix in _SUFFIXES])
            for name in ("gate_up_proj", "down_proj")
        )
        return Experts(gate_up, down, self.activation, self.storage)

    def forward(self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None) -> Tensor:
        x = _in_compute_dtype(hidden_states)
        if self.takes_sorted_rows:
            count = self.weights().down.weight.shape[0]
            x = x.flatten(0, -2)
            top_k_index = torch.arange(count, device=x.device).repeat_interleave(x.shape[0] // count)[:, None]
            top_k_weights = torch.ones_like(top_k_index)
        inputs = x, top_k_weights.float(), top_k_index.int()
        needs_gradients = torch.is_grad_enabled() and (x.requires_grad or top_k_weights.requires_grad)
        y: Tensor = self._with_gradients(*inputs) if needs_gradients else self._in_dtype(x.dtype)(*inputs)
        return y.to(hidden_states.dtype)

    def _in_dtype(self, dtype: torch.dtype) -> Experts:
        gate_up, down, activation, storage = self.weights()
        return Experts(_cast(storage, gate_up, dtype), _cast(storage, down, dtype), activation, storage)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _with_gradients(self, x: Tensor, weights: Tensor, ids: Tensor) -> Any:
        """Its backward pass reads the ids on the host, which cannot be traced."""
        return _ExpertsFunction.apply(x, weights, ids, self._in_dtype(x.dtype))

    def extra_repr(self) -> str:
        return f"activation={self.activation}, storage={self.storage}"

    def _fp8_buffers(self) -> list[Tensor]:
        gate_up, down = self.weights()[:2]
        both: list[Any] = [*gate_up[:2], *down[:2]]
        return both if self.storage in FP8_STORAGES else []


def linear_of(storage: Any, projection: Projection) -> Linear:
    weight, scale, bias, order = projection
    assert scale is not None
    if storage == "int4":
        return Int4Weights(weight, scale, scale.shape[1], bias, order)
    return FP8Weights(weight, scale, bias, storage)


def _in_compute_dtype(x: Tensor) -> Tensor:
    if is_autocast_enabled(x.device):
        return x.to(torch.get_autocast_dtype(x.device.type))
    if x.dtype not in HALF_DTYPES and (x.dtype != torch.float32 or x.is_cuda):
        raise ValueError(f"a quantized layer on {x.device} needs bfloat16 or float16, got {x.dtype}")
    return x


def _cast(storage: Storage, projection: Projection, dtype: torch.dtype) -> Projection:
    """Biases and int4's factors have the model's dtype, which is not that of autocast."""
    weight, scale, bias, order = projection
    if storage == "int4" and scale is not None:
        scale = scale.to(dtype)
    return Projection(weight, scale, None if bias is None else bias.to(dtype), order)


def _dequantized(storage: Any, stack: Projection, dtype: torch.dtype) -> Projection:
    weight, scale, bias, order = stack
    assert scale is not None
    if storage == "mxfp4":
        return Projection(reference.dequantize_mxfp4(weight, scale, dtype), bias=bias)
    if storage in FP8_STORAGES:
        return Projection(quantization.dequantize(weight, scale, per=storage, dtype=dtype), bias=bias)
    orders = [None] * len(weight) if order is None else order
    each = zip(weight, scale, [None] * len(weight), orders, strict=True)
    matrices = [linear_of(storage, Projection(*one)).matrix(dtype) for one in each]
    return Projection(torch.stack(matrices), bias=bias)


class _LinearFunction(torch.autograd.Function):
    """The backward pass dequantizes the weight. It passes straight through the rounding of an FP8 input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, storage: Storage, *projection: Any) -> Tensor:
        ctx.storage = storage
        ctx.save_for_backward(*projection)
        return linear_of(storage, Projection(*projection))(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight = linear_of(ctx.storage, Projection(*ctx.saved_tensors)).matrix(grad.dtype)
        return layers.linear(grad, weight.T, None), None, None, None, None, None


class _ExpertsFunction(torch.autograd.Function):
    """The quantized ops have no gradients, so torch recomputes the layer from its dequantized weights."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        ctx.experts = experts
        ctx.save_for_backward(x, weights, ids)
        return experts(x, weights, ids)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weights, ids = (one.detach() for one in ctx.saved_tensors)
        *stacks, activation, storage = ctx.experts
        gate_up, down = (_dequantized(storage, stack, x.dtype) for stack in stacks)
        op, tensors = Experts(gate_up, down, activation).op_and_weights()
        with torch.enable_grad():
            y = op.reference(x.requires_grad_(), weights.requires_grad_(), ids, *tensors)
        return *torch.autograd.grad(y, (x, weights), grad), None, None
