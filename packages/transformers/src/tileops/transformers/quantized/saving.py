"""A quantized model's tensors as its checkpoint has them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from tileops.transformers.decoder.experts import Experts
from tileops.transformers.quantized import QuantizedModule
from tileops.transformers.quantized.checkpoint import reversed_conversions, stored_name
from tileops.transformers.quantized.modules import QuantizedLinear
from tileops.transformers.quantized.schemes import FineGrainedFP8, Scheme
from tileops.transformers.quantized.targets import is_experts, is_router
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter


def state_dict_of(model: Any, scheme: Scheme) -> dict[str, Tensor]:
    """Return what ``save_pretrained`` is to write. The quantized tensors are copies on the host."""
    state: dict[str, Tensor] = model.state_dict()
    converters = reversed_conversions(model, WeightConverter)
    roles = _roles_of(model)
    for name, module in model.named_modules():
        if not isinstance(module, QuantizedModule):
            continue
        for buffer, _ in module.named_buffers():
            del state[f"{name}.{buffer}"]
        for field, tensor in _stored_tensors(name, module, scheme, roles):
            key = f"{name}.{field}"
            if any(one.rename_source_key(key)[1] for one in converters):
                raise ValueError(f"the model cannot be saved, as transformers would rearrange {key}")
            state[key] = tensor.to("cpu", copy=True).contiguous()
    return state


def compressed_tensors_settings(model: Any) -> dict[str, Any]:
    """Return the ``quantization_config`` of a model in FP8 by channel: LLM Compressor's ``FP8_DYNAMIC``."""
    ignored = set()
    for parent_name, parent in model.named_modules():
        for name, child in parent.named_children():
            path = f"{parent_name}.{name}".lstrip(".")
            is_linear = isinstance(child, nn.Linear) or is_router(parent, name) or is_experts(child)
            if is_linear and not isinstance(child, QuantizedModule):
                ignored |= {path, stored_name(model, path)}  # Readers go by either.
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": sorted(ignored),
        "kv_cache_scheme": None,
    }


def _roles_of(model: Any) -> tuple[str, str, str]:
    """Return what the model's checkpoints call an expert's gate, up and down projections."""
    patterns = (pattern for one in get_model_conversion_mapping(model) for pattern in one.source_patterns)
    if any("experts.*.w1." in pattern for pattern in patterns):
        return "w1", "w3", "w2"
    return "gate_proj", "up_proj", "down_proj"


def _stored_tensors(
    name: str, module: Any, scheme: Scheme, roles: tuple[str, str, str]
) -> Iterator[tuple[str, Tensor]]:
    fields: tuple[str, ...]
    if module.storage == "mxfp4":
        fields = "_blocks", "_scales", "_bias"
        matrices = dict(zip(("gate_up_proj", "down_proj"), module.weights()[:2], strict=True))
    elif not isinstance(scheme, FineGrainedFP8):
        raise ValueError("an int4 model cannot be saved, as its weights have been repacked for the kernels")
    elif scheme.is_static:
        raise ValueError("the model cannot be saved, as its static activation scales have been dropped")
    elif scheme.strategy(name) == "tensor":
        raise ValueError(f"the model cannot be saved, as the one scale of {name} has become one a channel")
    else:
        fields = ".weight", f".{scheme.scale_name}", ".bias"
        is_linear = isinstance(module, QuantizedLinear)
        matrices = {"": module.projection()} if is_linear else _one_by_one(module.weights(), roles)
    for role, tensors in matrices.items():
        for field, tensor in zip(fields, tensors, strict=False):
            if tensor is not None:
                yield (role + field).lstrip("."), tensor


def _one_by_one(experts: Experts, roles: tuple[str, str, str]) -> dict[str, Any]:
    """Return the weight, scale and bias of each matrix of each expert."""
    gate, up, down = roles
    stacks: dict[str, Any] = {up: experts.gate_up, down: experts.down}
    if experts.activation != "relu2":
        axis, halves = (2, (-1, 2)) if experts.activation == "clamped_swiglu" else (1, (2, -1))
        for half, role in enumerate((gate, up)):
            stacks[role] = [
                None if one is None else one.unflatten(1, halves).select(axis, half)
                for one in experts.gate_up
            ]
    return {
        f"{e}.{role}": [None if one is None else one[e] for one in stack]
        for e in range(len(experts.down.weight))
        for role, stack in stacks.items()
    }
