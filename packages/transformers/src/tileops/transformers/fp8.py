"""Quantizing a loaded model to FP8, with a scale for each output channel and for each token."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from tileops import quantization
from tileops.transformers.decoder.experts import Projection, experts_of
from tileops.transformers.quantized import QuantizedModule
from tileops.transformers.quantized.modules import FP8_STORAGES, QuantizedExperts, QuantizedLinear
from tileops.transformers.quantized.quantizer import Quantizer, Settings
from tileops.transformers.quantized.saving import compressed_tensors_settings
from tileops.transformers.quantized.targets import is_experts, targets_of
from tileops.transformers.support import (
    HALF_DTYPES,
    is_plain,
    is_plain_tensor,
    is_unaltered,
    supports_fp8_and_grouped_gemm,
)
from transformers import PreTrainedModel


class FP8Linear(QuantizedLinear):
    """The layers of a model that was pickled by version 0.1.0. Its config does not say that it is in FP8."""

    storage = "row"
    order = None

    def _save_to_state_dict(self, *arguments: Any) -> None:
        # Transformers would load the FP8 values as weights, without their scales.
        raise RuntimeError(
            "a model that version 0.1.0 quantized cannot be saved; quantize its original again"
        )


def quantize_fp8(model: Any) -> None:
    """Replace the linear layers and experts of a model's blocks with FP8 ones, and free their weights.

    Routers, embeddings, the head and the towers of a multimodal model stay as they are.

    Raises:
        TypeError, ValueError: The model is not supported. It is then unchanged.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers PreTrainedModel, got {type(model).__name__}")
    storages: set[Any] = {one.storage for one in model.modules() if isinstance(one, QuantizedModule)}
    if storages and storages <= set(FP8_STORAGES) and getattr(model, "hf_quantizer", None) is not None:
        return
    if storages - {"row"} or getattr(model, "is_quantized", False):
        raise ValueError("quantize_fp8 needs a model that is not yet quantized")
    if model.dtype not in HALF_DTYPES:
        raise ValueError(f"quantize_fp8 needs a model in bfloat16 or float16, got {model.dtype}")
    # Only names are kept, so that each module is freed as soon as it is replaced.
    names = [name for name, module in targets_of(model).items() if not isinstance(module, QuantizedModule)]
    if not (names or storages):
        raise ValueError(
            f"quantize_fp8 finds no linear layers or experts in a {type(model).__name__}'s blocks"
        )
    for name in names:
        _check(name, model.get_submodule(name))
    for name in names:
        model.set_submodule(name, _quantized(model.get_submodule(name)))
    _unshare_config(model)
    Quantizer(Settings(compressed_tensors_settings(model))).attach(model)


def _check(name: str, module: Any) -> None:
    if is_experts(module) and is_unaltered(module):
        try:
            weight = experts_of(module).down.weight
        except ValueError as error:
            raise ValueError(f"quantize_fp8 does not support {name}: {error}") from None
    elif is_plain(module, nn.Linear) and is_plain_tensor(module.weight):
        weight = module.weight
    else:
        raise ValueError(f"quantize_fp8 needs {name} to have no hooks or subclass; merge any adapters")
    if not supports_fp8_and_grouped_gemm(weight.device):
        raise ValueError(f"quantize_fp8 needs a Hopper GPU, and {name} is on another kind")
    if any(size % 16 for size in weight.shape[-2:]):
        raise ValueError(
            f"quantize_fp8 needs the sizes of {name} to be multiples of 16, got {tuple(weight.shape[-2:])}"
        )


@torch.no_grad()
def _quantized(module: Any) -> nn.Module:
    def projection(weight: Tensor, bias: Tensor | None) -> Projection:
        values, scale = quantization.quantize(weight.detach().contiguous())
        return Projection(values, scale, None if bias is None else bias.detach())

    if not is_experts(module):
        return QuantizedLinear(module, "row", projection(module.weight, module.bias))
    experts = experts_of(module)
    gate_up, down = (
        projection(one.weight.mT if experts.storage == "transposed" else one.weight, one.bias)
        for one in (experts.gate_up, experts.down)
    )
    return QuantizedExperts(module, experts._replace(gate_up=gate_up, down=down, storage="row"))


def _unshare_config(model: Any) -> None:
    """Another model that was made from the same config must not come to save itself as quantized."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(vars(module).get("config")) in copies:
            module.config = copies[id(module.config)]
