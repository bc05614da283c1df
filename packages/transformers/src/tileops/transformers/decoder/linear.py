"""The decoder's linear layers, in 16 bits, FP8 and int4, and those that share an input as one."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from tileops import elementwise, gemm, quantization
from tileops.core import is_batch_invariant
from tileops.gemm import reference
from tileops.transformers.decoder.norm import Hidden, Norm
from tileops.transformers.layers import linear
from tileops.transformers.support import HALF_DTYPES, supports_fp8_and_grouped_gemm

_BLOCK = 128
_GEMV_ROWS = 16
_GEMV_LAYERS = 3
_GEMV_MAX_INPUTS = 32768
_GEMV_MIN_DENSE_SIZE = 2048  # With fewer outputs or inputs, the plain GEMV keeps more of the GPU busy.


class Gated(NamedTuple):
    """``activation(gate) * up``, not yet computed: an FP8 layer does that as it quantizes its input."""

    gate_up: Tensor
    activation: str

    def computed(self) -> Tensor:
        if self.activation == "silu":
            return elementwise.silu_and_mul(self.gate_up)
        return elementwise.gelu_and_mul(self.gate_up, "none" if self.activation == "gelu" else "tanh")


class Linear(Protocol):
    """A linear layer, which is a named tuple of tensors and scalars."""

    def __call__(self, x: Tensor) -> Tensor: ...

    def add_to(self, x: Tensor | Gated, residual: Tensor | None) -> Hidden:
        """Return the layer's output plus ``residual``."""

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """Return the ``(outputs, inputs)`` weight, dequantized."""


class Joined(Protocol):
    """Linear layers that share an input, which is the norm of the hidden states."""

    def after_norm(self, norm: Norm, hidden: Hidden) -> tuple[tuple[Tensor, ...], Tensor]:
        """Return each layer's output, and the hidden states."""

    def gated(self, norm: Norm, hidden: Hidden, activation: str) -> tuple[Tensor | Gated, Tensor]:
        """Return the first layer's activation times the second, for `add_to`; and the hidden states."""


class DenseWeights(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def add_to(self, x: Tensor | Gated, residual: Tensor | None) -> Hidden:
        x = _computed(x)
        if _is_one_token(x) and _has_gemv([self]):
            return Hidden(_gemv([self], x, residual=residual)[0])
        return Hidden(linear(x, self.weight, self.bias, residual))

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.weight.to(dtype)

    def in_dtype(self, dtype: torch.dtype) -> Self:
        """Return the layer for inputs of this dtype. One that scores experts or keys may be in float32."""
        return self._replace(weight=self.matrix(dtype))


class FP8Weights(NamedTuple):
    """``scale`` is in float32: ``(outputs, 1)`` per row, or one for each block of 128 by 128.

    The input is quantized with a scale for each token, or for each group of 128.
    """

    weight: Tensor
    scale: Tensor
    bias: Tensor | None = None
    per: Literal["row", "block"] = "row"

    def __call__(self, x: Tensor) -> Tensor:
        return self.add_to(x, None).x

    def add_to(self, x: Tensor | Gated, residual: Tensor | None) -> Hidden:
        if isinstance(x, Gated) and x.activation == "silu" and x.gate_up.dtype in HALF_DTYPES:
            quantized = quantization.silu_and_mul_quantize(x.gate_up, per=self.input_per)
            return Hidden(self.of_quantized(*quantized, x.gate_up.dtype), residual)
        x = _computed(x)
        if _is_one_token(x) and _has_gemv([self]):
            return Hidden(_gemv([self], x, residual=residual)[0])
        return Hidden(self.of_quantized(*quantization.quantize(x, per=self.input_per), x.dtype), residual)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return quantization.dequantize(self.weight, self.scale, per=self.per, dtype=dtype)

    @property
    def input_per(self) -> Literal["row", "group"]:
        return "row" if self.per == "row" else "group"

    def of_quantized(self, x: Tensor, x_scale: Tensor, dtype: torch.dtype) -> Tensor:
        """Apply the layer to an input that is already quantized."""
        apply: Any = gemm.fp8_linear if dtype in HALF_DTYPES else reference.gemm_fp8_fwd
        y: Tensor = apply(x, self.weight, x_scale, self.scale, self.bias, per=self.per, dtype=dtype)
        return y


class Int4Weights(NamedTuple):
    """``packed`` and ``factors`` are `gemm.repack_int4`'s, of a weight that multiplies ``x[..., order]``."""

    packed: Tensor
    factors: Tensor
    out_features: int
    bias: Tensor | None = None
    order: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self.add_to(x, None).x

    def add_to(self, x: Tensor | Gated, residual: Tensor | None) -> Hidden:
        x = _computed(x)
        if self.order is not None:
            x = x.index_select(-1, self.order)
        if _is_one_token(x) and _has_gemv([self._replace(order=None)]):
            return Hidden(_gemv([self], x, residual=residual)[0])
        if x.dtype in HALF_DTYPES:
            return Hidden(gemm.int4_linear(x, self.packed, self.factors, self.bias), residual)
        return Hidden(reference.gemm_w4a16_fwd(x, self.packed, self.factors.to(x.dtype), self.bias), residual)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        identity = torch.eye(64 * self.packed.shape[1], dtype=dtype, device=self.packed.device)
        return self._replace(bias=None, factors=self.factors.to(dtype))(identity).T.contiguous()


class Scaled(NamedTuple):
    """A layer whose output is multiplied by a constant."""

    layer: Linear
    factor: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.add_to(x, None).x

    def add_to(self, x: Tensor | Gated, residual: Tensor | None) -> Hidden:
        y = self.layer.add_to(x, None).x
        if residual is None:
            return Hidden(elementwise.mul(y, self.factor))
        return Hidden(elementwise.add(residual, y, alpha=self.factor))

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.layer.matrix(dtype) * self.factor


def scaled(layer: Linear, factor: float) -> Linear:
    """Return the layer, times a constant."""
    return layer if factor == 1 else Scaled(layer, float(factor))


def halves(layer: Linear) -> Joined:
    """Return the first and the second half of a layer's outputs, as two layers."""
    if isinstance(layer, DenseWeights) and layer.bias is None:
        return join(*map(DenseWeights, layer.weight.detach().chunk(2)))
    return _Halves(join(layer))


def join(*linears: Linear, input_scale: float = 1.0) -> Joined:
    """Return layers that share an input as one. It moves FP8 tensors side by side, in place and once."""
    layers: Any = linears
    if input_scale != 1:
        return _OneByOne(linears, float(input_scale))
    if all(isinstance(one, DenseWeights) for one in layers):
        dense = _JoinedDense(layers)
        sizes = tuple(one.weight.shape[0] for one in layers)
        return _WithGemv(dense, layers, sizes) if _has_gemv(layers) else dense
    if all(isinstance(one, FP8Weights) for one in layers) and _can_concatenate(layers):
        fp8 = _JoinedFP8.of(layers)
        return _WithGemv(fp8, (fp8.whole,), fp8.sizes) if _has_gemv([fp8.whole]) else fp8
    if all(isinstance(one, Int4Weights) for one in layers) and _has_gemv(layers):
        return _WithGemv(_OneByOne(linears), layers, tuple(one.out_features for one in layers))
    return _OneByOne(linears)


class _WithGemv(NamedTuple):
    """Layers that take one token in a launch for each three, with the norm and any gate."""

    otherwise: Joined
    layers: tuple[Linear, ...]
    sizes: tuple[int, ...]

    def after_norm(self, norm: Norm, hidden: Hidden) -> tuple[tuple[Tensor, ...], Tensor]:
        if not (_is_one_token(hidden.x) and _can_fuse(norm, hidden.x)):
            return self.otherwise.after_norm(norm, hidden)
        if len(self.layers) > _GEMV_LAYERS:
            first, rest = (
                self._replace(layers=self.layers[part], sizes=self.sizes[part])
                for part in (slice(_GEMV_LAYERS), slice(_GEMV_LAYERS, None))
            )
            outputs, summed = first.after_norm(norm, hidden)
            return outputs + rest.after_norm(norm, Hidden(summed))[0], summed
        y, summed = self._fused(norm, hidden, None)
        return tuple(y.split_with_sizes(self.sizes, -1)), summed

    def gated(self, norm: Norm, hidden: Hidden, activation: str) -> tuple[Tensor | Gated, Tensor]:
        if not (_is_one_token(hidden.x) and _can_fuse(norm, hidden.x)) or self.sizes[0] % _GEMV_ROWS:
            return self.otherwise.gated(norm, hidden, activation)
        return self._fused(norm, hidden, activation)

    def _fused(self, norm: Norm, hidden: Hidden, activation: str | None) -> tuple[Tensor, Tensor]:
        y, summed = _gemv(
            self.layers,
            hidden.x,
            x_residual=hidden.residual,
            norm_weight=norm.weight,
            eps=norm.eps,
            unit_offset=norm.unit_offset,
            activation=activation,
        )
        return y, hidden.x if summed is None else summed


class _OneByOne(NamedTuple):
    layers: tuple[Linear, ...]
    input_scale: float = 1.0

    def after_norm(self, norm: Norm, hidden: Hidden) -> tuple[tuple[Tensor, ...], Tensor]:
        x, summed = norm.of_sum(hidden)
        x = x if self.input_scale == 1 else elementwise.mul(x, self.input_scale)
        return tuple(layer(x) for layer in self.layers), summed

    def gated(self, norm: Norm, hidden: Hidden, activation: str) -> tuple[Tensor | Gated, Tensor]:
        (gate, up), summed = self.after_norm(norm, hidden)
        if activation == "silu":
            return elementwise.swiglu(gate, up), summed
        return Gated(torch.cat([gate, up], -1), activation), summed


class _Halves(NamedTuple):
    whole: Joined

    def after_norm(self, norm: Norm, hidden: Hidden) -> tuple[tuple[Tensor, ...], Tensor]:
        (y,), summed = self.whole.after_norm(norm, hidden)
        return y.chunk(2, -1), summed

    def gated(self, norm: Norm, hidden: Hidden, activation: str) -> tuple[Tensor | Gated, Tensor]:
        (y,), summed = self.whole.after_norm(norm, hidden)
        return Gated(y, activation), summed


class _JoinedDense(NamedTuple):
    layers: tuple[DenseWeights, ...]

    def after_norm(self, norm: Norm, hidden: Hidden) -> tuple[tuple[Tensor, ...], Tensor]:
        weights, biases = zip(*self.layers, strict=True)
        is_qkv = len(weights) == 3 and weights[1].shape == weights[2].shape
        if not (is_qkv and hidden.x.dtype in HALF_DTYPES and _all_or_none(biases)):
            return _OneByOne(self.layers).after_norm(norm, hidden)
        x, summed = norm.of_sum(hidden)
        return gemm.qkv_linear(x, *weights, *biases), summed

    def gated(self, norm: Norm, hidden: Hidden, activation: str) -> tuple[Tensor | Gated, Tensor]:
        gate, up = self.layers
        if hidden.x.dtype not in HALF_DTYPES or gate.bias is not None or up.bias is not None:
            return _OneByOne(self.layers).gated(norm, hidden, activation)
        x, summed = norm.of_sum(hidden)
        return gemm.gated_linear(x, gate.weight, up.weight, activation=activation), summed


class _JoinedFP8(NamedTuple):
    """The layers as one, and the outputs of each."""

    whole: FP8Weights
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, layers: Sequence[FP8Weights]) -> Self:
        weights, scales, biases, pers = zip(*layers, strict=True)
        bias = None if biases[0] is None else _concatenate_in_place(biases)
        whole = FP8Weights(_concatenate_in_place(weights), _concatenate_in_place(scales), bias, pers[0])
        return cls(whole, tuple(weight.shape[0] for weight in weights))

    def after_norm(self, norm: Norm, hidden: Hidden) -> tuple[tuple[Tensor, ...], Tensor]:
        y, summed = self._project(norm, hidden)
        return tuple(y.split_with_sizes(self.sizes, -1)), summed

    def gated(self, norm: Norm, hidden: Hidden, activation: str) -> tuple[Tensor | Gated, Tensor]:
        gate_up, summed = self._project(norm, hidden)
        return Gated(gate_up, activation), summed

    def _project(self, norm: Norm, hidden: Hidden) -> tuple[Tensor, Tensor]:
        if norm.weight is None or norm.unit_offset or not _can_fuse(norm, hidden.x):
            x, total = norm.of_sum(hidden)
            return self.whole(x), total
        x, scale, summed = quantization.fused_add_rms_norm_quantize(
            hidden.x, norm.weight, hidden.residual, per=self.whole.input_per, eps=norm.eps
        )
        return self.whole.of_quantized(x, scale, hidden.x.dtype), hidden.x if summed is None else summed


def _is_one_token(x: Tensor) -> bool:
    """Return whether it may go to the fused GEMVs, which do not round where the ops for more tokens do."""
    fits = x.shape[:-1] == (1,) and x.dtype in HALF_DTYPES
    return fits and supports_fp8_and_grouped_gemm(x.device) and not is_batch_invariant()


def _can_fuse(norm: Norm, x: Tensor) -> bool:
    """The ops that include a norm need its weight, in the 16-bit dtype of the input."""
    return norm.weight is not None and norm.weight.dtype == x.dtype and x.dtype in HALF_DTYPES


def _has_gemv(layers: Sequence[Any]) -> bool:
    """Return whether a fused GEMV takes these layers, which are of one kind."""
    first = layers[0]
    if isinstance(first, Int4Weights):
        if any(one.order is not None or one.factors.shape[0] != first.factors.shape[0] for one in layers):
            return False
        sizes = [one.out_features for one in layers]
        inputs = 64 * first.packed.shape[1]
    else:
        sizes = [one.weight.shape[0] for one in layers]
        inputs = first.weight.shape[1]
    is_dense = isinstance(first, DenseWeights)
    if is_dense and min(sum(sizes), inputs) < _GEMV_MIN_DENSE_SIZE:
        return False
    return (
        _all_or_none([one.bias for one in layers])
        and all(size % _GEMV_ROWS == 0 for size in sizes)
        and inputs % (64 if is_dense else 128) == 0
        and inputs <= _GEMV_MAX_INPUTS
    )


def _gemv(layers: Sequence[Any], x: Tensor, **fused: Any) -> tuple[Tensor, Tensor | None]:
    first = layers[0]
    if isinstance(first, FP8Weights):
        return gemm.fused_gemv_fp8(x, first.weight, first.scale, first.bias, per=first.per, **fused)
    if isinstance(first, Int4Weights):
        return gemm.fused_gemv_int4(x, *((one.packed, one.factors, one.bias) for one in layers), **fused)
    return gemm.fused_gemv(x, *layers, **fused)


def _computed(x: Tensor | Gated) -> Tensor:
    return x.computed() if isinstance(x, Gated) else x


def _all_or_none(tensors: Sequence[Tensor | None]) -> bool:
    return len({tensor is None for tensor in tensors}) == 1


def _can_concatenate(layers: Sequence[FP8Weights]) -> bool:
    if len({one.per for one in layers}) > 1 or not _all_or_none([one.bias for one in layers]):
        return False
    return layers[0].per == "row" or all(one.weight.shape[0] % _BLOCK == 0 for one in layers[:-1])


def _concatenate_in_place(parts: Sequence[Tensor]) -> Tensor:
    """Return the tensors' concatenation, of which they are views from then on."""
    first = parts[0]
    sizes = [part.shape[0] for part in parts]
    starts = accumulate((part.numel() for part in parts), initial=first.storage_offset())
    adjacent = all(
        part.untyped_storage() is first.untyped_storage()
        and part.storage_offset() == start
        and part.is_contiguous()
        for part, start in zip(parts, starts, strict=False)
    )
    if adjacent:
        shape = (sum(sizes), *first.shape[1:])
        return first.detach().as_strided((torch.Size(shape).numel(),), (1,)).view(shape)
    with torch.inference_mode(first.is_inference()):
        whole = torch.cat([part.detach() for part in parts])
        for part, view in zip(parts, whole.split(sizes), strict=True):
            part.data = view
    return whole
