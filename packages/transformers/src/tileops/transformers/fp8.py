"""Linear layers in FP8, with a scale for each output channel and for each token."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tileops import gemm, quantization
from tileops.transformers.support import HALF_DTYPES, architecture_of, is_plain, supports_fp8_and_grouped_gemm

FUSED_PROJECTIONS = {
    "self_attn": (("q_proj", "k_proj", "v_proj"), ("o_proj",)),
    "mlp": (("gate_proj", "up_proj"), ("down_proj",)),
}
"""The layers that share an input. Their weights are adjacent in memory, so that one GEMM can serve them."""


class FP8Weights(NamedTuple):
    """The tensors of one layer, or of several that are concatenated."""

    weight: Tensor
    scale: Tensor
    bias: Tensor | None

    def linear(self, quantized: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """Apply the layer to activations that are quantized, with a scale for each token."""
        return gemm.fp8_linear(quantized, self.weight, scale, self.scale, self.bias, dtype=dtype)


class FP8Linear(nn.Module):
    """A linear layer for inference. Its weight is ``weight * weight_scale``."""

    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None

    def __init__(self, weights: FP8Weights) -> None:
        super().__init__()
        self.out_features, self.in_features = weights.weight.shape
        for name, tensor in zip(("weight", "weight_scale", "bias"), weights, strict=True):
            self.register_buffer(name, tensor)

    def forward(self, input: Tensor) -> Tensor:
        kind = input.device.type
        cast = kind != "meta" and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if cast else input.dtype
        weights = FP8Weights(
            self.weight, self.weight_scale, None if self.bias is None else self.bias.to(dtype)
        )
        return weights.linear(*quantization.quantize(input), dtype)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        # Transformers would load the FP8 values as weights, without their scales.
        raise RuntimeError(
            "a model cannot be saved after quantize_fp8; save it before, and quantize on loading"
        )


def quantize_fp8(model: Any) -> None:
    """Replace the linear layers of a dense model's blocks with FP8 ones, for good, and free their weights.

    Raises:
        TypeError, ValueError: The model is not supported. It is then unchanged.
    """
    architecture_of(model)
    if model.config.model_type == "qwen3_moe" or model.dtype not in HALF_DTYPES:
        found = f"{model.config.model_type} in {model.dtype}"
        raise ValueError(f"quantize_fp8 needs a dense model in bfloat16 or float16, got {found}")
    groups = [
        (f"layers.{at}.{part}", getattr(layer, part), names)
        for at, layer in enumerate(model.base_model.layers)
        for part, sets in FUSED_PROJECTIONS.items()
        for names in sets
    ]
    groups = [
        (path, owner, names)
        for path, owner, names in groups
        if not isinstance(getattr(owner, names[0]), FP8Linear)
    ]
    for path, owner, names in groups:
        for name in names:
            _check(f"{path}.{name}", getattr(owner, name))
    for _, owner, names in groups:
        for name, weights in zip(names, _quantize([getattr(owner, name) for name in names]), strict=True):
            setattr(owner, name, FP8Linear(weights))


def _check(name: str, layer: Any) -> None:
    if not is_plain(layer, nn.Linear) or type(layer.weight) is not nn.Parameter:
        raise ValueError(f"quantize_fp8 needs {name} to be a plain Linear without hooks; merge any adapters")
    if not supports_fp8_and_grouped_gemm(layer.weight.device):
        raise ValueError(f"quantize_fp8 needs a Hopper GPU, and {name} is on another kind")
    if layer.in_features % 16 or layer.out_features % 16:
        raise ValueError(
            f"quantize_fp8 needs the sizes of {name} to be multiples of 16, got {tuple(layer.weight.shape)}"
        )


@torch.no_grad()
def _quantize(layers: Sequence[Any]) -> list[FP8Weights]:
    sizes = [layer.out_features for layer in layers]
    weights, scales = (
        both.split(sizes) for both in quantization.quantize(torch.cat([one.weight for one in layers]))
    )
    if all(layer.bias is None for layer in layers):
        return [FP8Weights(*pair, None) for pair in zip(weights, scales, strict=True)]
    biases = [one.weight.new_zeros(one.out_features) if one.bias is None else one.bias for one in layers]
    return [FP8Weights(*each) for each in zip(weights, scales, torch.cat(biases).split(sizes), strict=True)]


def concatenate(layers: Sequence[FP8Linear]) -> FP8Weights:
    """Return the layers as one. That copies nothing, unless they are no longer adjacent."""
    weight, scale = (
        _concatenate([one.weight for one in layers]),
        _concatenate([one.weight_scale for one in layers]),
    )
    biases = [one.bias for one in layers if one.bias is not None]
    return FP8Weights(weight, scale, _concatenate(biases) if biases else None)


def _concatenate(parts: Sequence[Tensor]) -> Tensor:
    first, ends = parts[0], accumulate((part.numel() for part in parts), initial=parts[0].storage_offset())
    adjacent = (
        part.untyped_storage() is first.untyped_storage()
        and part.storage_offset() == end
        and part.is_contiguous()
        for part, end in zip(parts, ends, strict=False)
    )
    if all(adjacent):
        return first.as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride())
    return torch.cat(list(parts))
